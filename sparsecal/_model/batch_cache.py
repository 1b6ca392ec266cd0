"""Keeps the batches of a one-time iterator, so that they can be read again."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sparsecal._errors import InputError
from sparsecal._machine import free_memory
from sparsecal._model.batches import Batch


def rereadable(batches: Iterable[Batch]) -> Iterable[Batch]:
    if isinstance(batches, Sequence | Tensor):
        return batches
    if isinstance(batches, Iterator):
        return list(batches)
    return _KeptBatches(batches, room=free_memory() // 8)


class _KeptBatches:
    """For a source that may hide a generator, as a progress bar or a DataLoader can.

    Only a second reading tells. Until then the batches are kept, if they fit in `room` bytes.
    """

    def __init__(self, source: Iterable[Batch], room: int) -> None:
        self._source, self._room = source, room
        self._first_pass = iter(source)
        self._kept: list[Batch] | None = []  # None once they have been let go
        self._is_read = False

    def __iter__(self) -> Iterator[Batch]:
        if self._is_read or self._kept is None:
            yield from self._read_again()
            return
        yield from self._kept  # those that a short trial has taken
        for batch in self._first_pass:
            self._keep(batch)
            yield batch
        self._is_read = True

    def _keep(self, batch: Batch) -> None:
        leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        self._room -= sum(each.numel() * each.itemsize for each in filter(torch.is_tensor, leaves))
        if self._kept and self._room < 0:
            self._kept = None
        elif self._kept is not None:
            self._kept.append(batch)

    def _read_again(self) -> Iterable[Batch]:
        try:
            again = iter(self._source)
            first = next(again)
        except Exception as error:  # a spent source is empty, or says so in its own way
            if self._kept is not None:
                return self._kept
            raise InputError(
                "these batches cannot be read again, and take too much memory to keep for the "
                "next pass: give fewer, or a source that starts afresh each time"
            ) from error
        self._kept = None
        return chain([first], again)
