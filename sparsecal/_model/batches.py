"""Calling any model on any batch, and reading what comes back."""

import copy
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from inspect import Parameter, signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sparsecal._errors import InputError
from sparsecal._imports import is_a
from sparsecal._model.positions import Positions
from sparsecal._model.scopes import IGNORED_LABEL
from sparsecal._model.sites import device_of
from sparsecal._model.wrappers import unwrap
from sparsecal._transformers.caches import cache_in
from sparsecal._transformers.models import is_transformers_model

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
    args, kwargs = _arguments(model, _copied(to_device(model, batch)))
    if "position_ids" in kwargs and is_transformers_model(unwrap(model)):
        # With a cache, transformers lets each packed document attend to those before it.
        makes_cache = getattr(unwrap(model).config, "use_cache", False) and cache_in(kwargs) is None
        kwargs = {"use_cache": False, **kwargs} if makes_cache else kwargs
    return model(*args, **kwargs)


def _copied(batch: Any) -> Any:
    """A model may write into what it is given, which would spoil the batch for the next pass."""
    if isinstance(batch, Tensor):
        return batch.clone()
    if isinstance(batch, UserDict):  # as a tokenizer returns, and `tree_map_only` does not enter
        twin = copy.copy(batch)
        twin.data = _copied(batch.data)
        return twin
    return tree_map_only((Tensor, UserDict), _copied, batch)


def _arguments(model: nn.Module, batch: Batch) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if isinstance(batch, Mapping):
        return (), batch
    if isinstance(batch, Tensor):
        return (batch,), {}
    if not isinstance(batch, tuple | list):
        kind = type(batch).__name__
        raise InputError(f"a batch is a tensor, a tuple of arguments or a mapping, not a {kind}")
    # What the model has no parameter for, such as a DataLoader's labels, is for a loss or metric.
    kinds = [each.kind for each in signature(unwrap(model, peft=False).forward).parameters.values()]
    if Parameter.VAR_POSITIONAL in kinds:
        return tuple(batch), {}
    return tuple(batch[: sum(kind < Parameter.VAR_POSITIONAL for kind in kinds)]), {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients; every module gets its own mode back.

    Compiled code runs eagerly, so that it sees hooks come and go with no recompiling.
    """
    may_be_compiled = "torch._dynamo" in sys.modules
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(),
        ):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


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
    tokens = Positions(model).tokens(*_arguments(model, batch))
    return None if tokens is None else tokens.shape[1]


def real_tokens(model: nn.Module, batch: Batch, output: Tensor) -> Tensor | None:
    """[batch, tokens] for an output with those axes: False at padding. None if there is none."""
    real = Positions(model).real_tokens(*_arguments(model, batch))
    fits = real is not None and output.dim() >= 3 and real.shape == output.shape[:2]
    return real.to(output.device) if real is not None and fits else None


class Replay(NamedTuple):
    """How whole sequences stand for a generation whose prompt is dense. Each is [batch, tokens]."""

    decoded: Tensor  # the tokens that are masked
    counted: Tensor  # the positions whose output may be scored


def replay_of(model: nn.Module, batch: Batch) -> Replay:
    """The decoded tokens are the labelled ones, as a chat's replies are, or all of a decoder's.

    A sequence whose labels leave nothing out has no prompt of its own, so its first half is one.
    """
    positions, arguments = Positions(model), _arguments(model, batch)
    tokens, real = positions.tokens(*arguments), positions.real_tokens(*arguments)
    if tokens is None:
        raise InputError("a batch needs token ids or embeddings, to tell its prompt from the rest")
    real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if real is None else real
    if getattr(getattr(unwrap(model), "config", None), "is_encoder_decoder", False):
        return Replay(real, real)
    second_half = real & (real.cumsum(1) > real.sum(1, keepdim=True) // 2)
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.shape != real.shape:
        return Replay(second_half, second_half)
    is_labelled = labels != IGNORED_LABEL
    # Nothing predicts a first token, so some collators leave out its label.
    has_prompt = (real & ~is_labelled & (real.cumsum(1) > 1)).any(1, keepdim=True)
    return Replay(
        torch.where(has_prompt, real & is_labelled, second_half), has_prompt | second_half
    )


def token_ids(batch: Batch) -> Tensor | None:
    if isinstance(batch, Mapping):
        ids = batch.get("input_ids")
    else:
        ids = batch if isinstance(batch, Tensor) else batch[0]
    is_ids = isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point()
    return ids if is_ids else None
