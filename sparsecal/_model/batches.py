"""Calling any model on any batch, reading batches again, and taking them apart."""

import copy
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from inspect import Parameter, Signature, signature
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from sparsecal._errors import InputError, is_a, name_some
from sparsecal._machine import free_memory
from sparsecal._model.modes import own_calls
from sparsecal._model.scopes import real_in_packed
from sparsecal._model.sites import device_of
from sparsecal._model.tokens import Tokens
from sparsecal._model.transformers import cache_in, is_transformers_model
from sparsecal._model.wrappers import unwrap

Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
# Wraps one pass over the batches, given a word for it. The command line puts a bar here.
Progress = Callable[[Iterable[Any], str], Iterable[Any]]


def silent(items: Iterable[Any], _: str) -> Iterable[Any]:
    return items


def check_batches(batches: Iterable[Batch]) -> None:
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise InputError(f"batches must be an iterable of batches, not a {type(batches).__name__}")


def to_device(model: nn.Module, batch: Batch) -> Batch:
    device = device_of(model)
    if device.type == "cpu":
        return batch
    plain = dict(batch) if isinstance(batch, Mapping) else batch
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), plain)


def forward(model: nn.Module, batch: Batch) -> Any:
    # DDP broadcasts buffers on every call, which hangs when ranks have unequal batch counts.
    if is_a(model, "torch.nn.parallel.DistributedDataParallel"):
        model = model.get_submodule("module")
    args, kwargs = arguments_of(model, copy_of_batch(to_device(model, batch)))
    if "position_ids" in kwargs and is_transformers_model(unwrap(model)):
        # With a cache, transformers lets each packed document attend to those before it.
        makes_cache = getattr(unwrap(model).config, "use_cache", False) and cache_in(kwargs) is None
        kwargs = {"use_cache": False, **kwargs} if makes_cache else kwargs
    try:
        return model(*args, **kwargs)
    except (TypeError, ValueError, RuntimeError) as error:
        _explain_how_it_was_passed(error, model, args, kwargs)
        raise


def _explain_how_it_was_passed(error: Exception, model: nn.Module, args: Any, kwargs: Any) -> None:
    expected = _signature(model)
    try:
        names = list(expected.bind(*args, **kwargs).arguments)
    except TypeError as mismatch:
        raise InputError(
            f"a batch does not fit {type(unwrap(model)).__name__}.forward: {mismatch}. Give a "
            "tensor, a tuple of its arguments, or a mapping with the keys "
            + name_some(expected.parameters, 8)
        ) from error
    if len(args) > 1:
        error.add_note(f"sparsecal gave the batch's items to the model as {', '.join(names)}.")


def _signature(model: nn.Module) -> Signature:
    return signature(unwrap(model, peft=False).forward)


def copy_of_batch(batch: Any) -> Any:
    """A model may write into what it is given, which would spoil the batch for the next pass."""
    if isinstance(batch, Tensor):
        return batch.clone()
    if isinstance(batch, UserDict):  # as a tokenizer returns, and `tree_map_only` does not enter
        twin = copy.copy(batch)
        twin.data = copy_of_batch(batch.data)
        return twin
    return tree_map_only((Tensor, UserDict), copy_of_batch, batch)


def arguments_of(model: nn.Module, batch: Batch) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Return the positional and keyword arguments that a batch stands for."""
    if isinstance(batch, Tensor):
        return (batch,), {}
    if not isinstance(batch, Mapping | tuple | list):
        kind = type(batch).__name__
        raise InputError(f"a batch is a tensor, a tuple of arguments or a mapping, not a {kind}")
    parameters = _signature(model).parameters.values()
    positional = [p for p in parameters if p.kind < Parameter.VAR_POSITIONAL]
    if isinstance(batch, Mapping):
        # A model such as a SentenceTransformer takes the whole mapping as its one argument.
        required = [p.name for p in positional if p.default is p.empty]
        is_argument = len(required) == 1 and all(p.name not in batch for p in parameters)
        return ((batch,), {}) if is_argument else ((), batch)
    if any(p.kind == Parameter.VAR_POSITIONAL for p in parameters):
        return tuple(batch), {}
    # What the model has no parameter for, such as a DataLoader's labels, is for a loss or metric.
    count = len(positional)
    if is_transformers_model(unwrap(model)) and min(count, len(batch)) > 1:
        # These models have many optional parameters, and none but `labels` takes one class a row.
        is_label = isinstance(batch[1], Tensor) and batch[1].dim() == 1
        count = 1 if is_label and positional[1].name != "labels" else count
    return tuple(batch[:count]), {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run sparsecal's own forward calls: in eval mode, with no gradients, and uncounted.

    Every module gets its own mode back. Compiled code runs eagerly, so that it sees hooks come and
    go with no recompiling.
    """
    may_be_compiled = "torch._dynamo" in sys.modules
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with (
            own_calls(),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(),
        ):
            yield
    finally:
        # A module may do more in `train` than set its flag, as transformers swaps its kernels.
        for module, training in modes.items():  # outer modules come first
            if module.training != training:
                module.train(training)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Gradients on, but none for the weights."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def length_of(model: nn.Module, batch: Batch) -> int | None:
    """How many tokens each sequence of the output has, padding included, if the batch tells."""
    tokens = Tokens(model).tokens(*arguments_of(model, batch))
    return None if tokens is None else tokens.shape[1]


def real_tokens(model: nn.Module, batch: Batch, output: Tensor) -> Tensor | None:
    """[batch, tokens] for an output with those axes: False at padding. None if there is none."""
    real = Tokens(model).real_tokens(*arguments_of(model, batch))
    fits = real is not None and output.dim() >= 3 and real.shape == output.shape[:2]
    return real.to(output.device) if real is not None and fits else None


def input_ids_of(model: nn.Module, batch: Batch) -> Tensor | None:
    """Return a batch's token ids, which a plain module may take under any name."""
    if isinstance(batch, Mapping) and "input_ids" not in batch:
        return token_ids([batch.get(next(iter(_signature(model).parameters), ""))])
    return token_ids(batch)


def token_ids(batch: Batch) -> Tensor | None:
    if isinstance(batch, Mapping):
        ids = batch.get("input_ids")
    else:
        ids = batch if isinstance(batch, Tensor) else batch[0]
    is_ids = isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point()
    return ids if is_ids else None


# What tells attention where packed documents begin, or where the padding is.
_LAYOUT = {"attention_mask", "position_ids", "seq_idx"}
_LAYOUT |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def _places(batch: Mapping[str, Any], ids: Tensor) -> list[list[Tensor]]:
    """For each row, the places of each document's tokens. A document's positions restart."""
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    real = real_in_packed(ids, positions, ()) if mask is None else mask
    real = torch.ones_like(ids) if real is None else real
    found = []
    for row in range(len(ids)):
        places, starts = real[row].nonzero()[:, 0], []
        if positions is not None:
            own = positions.expand_as(ids)[row, places]
            starts = ((own[1:] <= own[:-1]).nonzero()[:, 0] + 1).tolist()
        found.append(list(places.tensor_split(starts)) if len(places) else [])
    return found


def is_plain_text(batch: Mapping[str, Any]) -> bool:
    """Whether it has token ids, and no mask or positions of another form than theirs."""
    if (ids := token_ids(batch)) is None:
        return False
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    return (mask is None or getattr(mask, "shape", None) == ids.shape) and (
        positions is None or positions.shape in (ids.shape, (1, ids.shape[1]))
    )


def sequences_of(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each as a batch of its own, with no padding. The batch is `is_plain_text`."""
    ids = batch["input_ids"]
    for row, documents in enumerate(_places(batch, ids)):
        for places in documents:
            yield {
                name: value[row, places][None] if _is_per_token(value, ids) else value
                for name, value in batch.items()
                if name not in _LAYOUT
            }


def _is_per_token(value: Any, ids: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == ids.shape


def unpacked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, with each that packs several documents into a row replaced by those."""
    for batch in batches:
        if (
            isinstance(batch, Mapping)
            and batch.get("position_ids") is not None
            and is_plain_text(batch)
            and any(len(row) > 1 for row in _places(batch, batch["input_ids"]))
        ):
            # A lone token, as where a row ends, has nothing to predict and no loss.
            yield from (own for own in sequences_of(batch) if own["input_ids"].numel() > 1)
        else:
            yield batch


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
