"""Caches the batches of a one-shot iterator, so that calibration can sweep over them again."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sparsecal._errors import InputError
from sparsecal._machine import free_memory
from sparsecal._model.batches import Batch


def rereadable(batches: Iterable[Batch]) -> Iterable[Batch]:
    """Make a source of batches safe to iterate over more than once.

    Args:
        batches: Any iterable of batches, including one that can be read only once.

    Returns:
        An iterable that yields the batches on every sweep. It raises `InputError` on the second
        sweep if the source cannot restart and its batches were too large to cache.
    """
    if isinstance(batches, Sequence | Tensor):
        return batches
    if isinstance(batches, Iterator):
        return list(batches)
    # The cache may turn out to be needless, so it gets only a small part of the free memory.
    return _CachedBatches(batches, max_bytes=free_memory() // 8)


class _CachedBatches:
    """A source that may hide a one-shot generator, as a progress bar or a DataLoader can.

    Only a second sweep shows whether the source restarts. Until then the batches are cached, as
    long as they fit in `max_bytes`.
    """

    def __init__(self, source: Iterable[Batch], max_bytes: int) -> None:
        self._source, self._bytes_left = source, max_bytes
        self._first_sweep = iter(source)
        # The cache becomes None once it has outgrown its memory, or the source has restarted.
        self._cache: list[Batch] | None = []
        self._first_sweep_is_done = False

    def __iter__(self) -> Iterator[Batch]:
        if self._first_sweep_is_done or self._cache is None:
            yield from self._read_again()
            return
        # An earlier reader may have taken a few batches for a trial, and then stopped.
        yield from self._cache
        for batch in self._first_sweep:
            self._add_to_cache(batch)
            yield batch
        self._first_sweep_is_done = True

    def _add_to_cache(self, batch: Batch) -> None:
        leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        self._bytes_left -= sum(x.numel() * x.itemsize for x in filter(torch.is_tensor, leaves))
        if self._cache and self._bytes_left < 0:
            self._cache = None
        elif self._cache is not None:
            self._cache.append(batch)

    def _read_again(self) -> Iterable[Batch]:
        """Restart the source if it allows that, and otherwise return the cached batches."""
        try:
            restarted = iter(self._source)
            first = next(restarted)
        # An exhausted source is either empty, or raises an error of its own choice.
        except Exception as error:
            if self._cache is not None:
                return self._cache
            raise InputError(
                "these batches cannot be read again, and take too much memory to keep for the "
                "next sweep over the data: give fewer, or a source that starts afresh each time"
            ) from error
        self._cache = None
        return chain([first], restarted)
