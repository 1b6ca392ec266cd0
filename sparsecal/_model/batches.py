"""Calling any model on any batch, reading batches again, and taking them apart."""

import copy
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from inspect import Parameter, Signature, signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sparsecal._errors import InputError
from sparsecal._model.hook_points import device_of
from sparsecal._model.modes import own_calls
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.transformers_facts import cache_in, is_transformers_model
from sparsecal._model.wrappers import unwrap
from sparsecal._utils import is_a, name_some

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


def sequence_length(model: nn.Module, batch: Batch) -> int | None:
    """How many tokens each sequence of the output has, padding included, if the batch tells."""
    tokens = TokenTracker(model).tokens(*arguments_of(model, batch))
    return None if tokens is None else tokens.shape[1]


def real_tokens(model: nn.Module, batch: Batch, output: Tensor) -> Tensor | None:
    """[batch, tokens] for an output with those axes: False at padding. None if there is none."""
    real = TokenTracker(model).real_tokens(*arguments_of(model, batch))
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
