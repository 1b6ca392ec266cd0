"""Calls any model on a batch of any supported form, and reads the tokens of a batch."""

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
from sparsecal._model.modes import internal_calls
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.transformers_facts import cache_in, is_transformers_model
from sparsecal._model.wrappers import unwrap
from sparsecal._utils import is_a, name_some

# A batch is the model's only argument, its positional arguments, or its keyword arguments.
Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
# `progress(items, label)` wraps one sweep over the items. The command line shows a bar with it.
Progress = Callable[[Iterable[Any], str], Iterable[Any]]


def silent(items: Iterable[Any], _: str) -> Iterable[Any]:
    """Return the items unchanged. This is the `Progress` that shows nothing."""
    return items


def check_batches(batches: Iterable[Batch]) -> None:
    """Raise `InputError` if `batches` is a single mapping or string, or cannot be iterated over."""
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise InputError(f"batches must be an iterable of batches, not a {type(batches).__name__}")


def to_device(model: nn.Module, batch: Batch) -> Batch:
    """Move a batch's tensors to the device of the model's first weight.

    Args:
        model: The model that will get the batch.
        batch: The batch, which is not changed.

    Returns:
        The moved batch, in which any mapping has become a dict. For a model that is on the CPU or
        offloaded, it is the batch itself.
    """
    device = device_of(model)
    if device.type == "cpu":
        return batch
    plain = dict(batch) if isinstance(batch, Mapping) else batch
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), plain)


def forward(model: nn.Module, batch: Batch) -> Any:
    """Call the model on a copy of the batch, on the model's device.

    Args:
        model: Any module, which may be wrapped.
        batch: A tensor, a tuple or list of positional arguments, or a mapping.

    Returns:
        The model's output.

    Raises:
        InputError: If the batch does not fit the signature of the model's `forward`.
    """
    # DDP broadcasts buffers on every call, which hangs when ranks have unequal batch counts.
    if is_a(model, "torch.nn.parallel.DistributedDataParallel"):
        model = model.get_submodule("module")
    args, kwargs = arguments_of(model, _copy_batch(to_device(model, batch)))
    if "position_ids" in kwargs and is_transformers_model(unwrap(model)):
        # With a cache, transformers lets each packed document attend to those before it.
        makes_cache = getattr(unwrap(model).config, "use_cache", False) and cache_in(kwargs) is None
        kwargs = {"use_cache": False, **kwargs} if makes_cache else kwargs
    try:
        return model(*args, **kwargs)
    except (TypeError, ValueError, RuntimeError) as error:
        _explain_arguments(error, model, args, kwargs)
        raise


def _explain_arguments(error: Exception, model: nn.Module, args: Any, kwargs: Any) -> None:
    """Raise if the arguments do not fit the model, or else note on `error` how they were bound."""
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


def _copy_batch(batch: Any) -> Any:
    """Clone a batch, since a model that writes into its inputs would spoil the next sweep."""
    if isinstance(batch, Tensor):
        return batch.clone()
    # A tokenizer returns a UserDict, and `tree_map_only` does not look inside one.
    if isinstance(batch, UserDict):
        clone = copy.copy(batch)
        clone.data = _copy_batch(batch.data)
        return clone
    return tree_map_only((Tensor, UserDict), _copy_batch, batch)


def arguments_of(model: nn.Module, batch: Batch) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Return the positional and keyword arguments that a batch stands for."""
    if isinstance(batch, Tensor):
        return (batch,), {}
    if not isinstance(batch, Mapping | tuple | list):
        name = type(batch).__name__
        raise InputError(f"a batch is a tensor, a tuple of arguments or a mapping, not a {name}")
    parameters = _signature(model).parameters.values()
    positional = [p for p in parameters if p.kind < Parameter.VAR_POSITIONAL]
    if isinstance(batch, Mapping):
        # A model such as a SentenceTransformer takes the whole mapping as its one argument.
        required = [p.name for p in positional if p.default is p.empty]
        is_one_argument = len(required) == 1 and all(p.name not in batch for p in parameters)
        return ((batch,), {}) if is_one_argument else ((), batch)
    if any(p.kind == Parameter.VAR_POSITIONAL for p in parameters):
        return tuple(batch), {}
    # Items that the model has no parameter for, such as a DataLoader's labels, are left out. They
    # are meant for a loss or a metric.
    count = len(positional)
    if is_transformers_model(unwrap(model)) and min(count, len(batch)) > 1:
        # These models have many optional parameters, but only `labels` takes one class per example.
        is_label = isinstance(batch[1], Tensor) and batch[1].dim() == 1
        count = 1 if is_label and positional[1].name != "labels" else count
    return tuple(batch[:count]), {}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run sparsecal's own forward calls in eval mode, without gradients, and unseen by Calibrators.

    Compiled code runs eagerly inside the block, so that hooks can come and go without recompiling.

    Args:
        model: The model to put in eval mode. Each of its modules gets its own mode back afterwards.
    """
    may_be_compiled = "torch._dynamo" in sys.modules
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        eager = torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext()
        with eager, internal_calls(), torch.no_grad():
            yield
    finally:
        # A module may do more in `train` than set its flag, as when transformers swaps its kernels.
        # `train` also sets the children's mode, which is harmless because parents come first here.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Enable gradients inside the block, but compute none for the model's parameters.

    Args:
        model: The model to freeze. Its trainable parameters are trainable again afterwards.
    """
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
    """Return how many tokens each sequence of the model's output has, padding included.

    Args:
        model: The model that will get the batch. It is not called.
        batch: One batch.

    Returns:
        The length, or None if the batch has neither token ids nor embeddings.
    """
    tokens = TokenTracker(model).token_tensor(*arguments_of(model, batch))
    return None if tokens is None else tokens.shape[1]


def non_padding_tokens(model: nn.Module, batch: Batch, output: Tensor) -> Tensor | None:
    """Find the positions of a model's output that are not padding.

    Args:
        model: The model that got the batch.
        batch: One batch.
        output: The model's output for the batch, usually [batch, tokens, ...].

    Returns:
        A bool tensor [batch, tokens] on the output's device, which is False at padding. None if
        the batch has no padding, or if the output has no such axes.
    """
    non_padding = TokenTracker(model).non_padding(*arguments_of(model, batch))
    if non_padding is None or output.dim() < 3 or non_padding.shape != output.shape[:2]:
        return None
    return non_padding.to(output.device)


def input_ids_of(model: nn.Module, batch: Batch) -> Tensor | None:
    """Return a batch's token ids [batch, tokens], which a plain module may take under any name."""
    if isinstance(batch, Mapping) and "input_ids" not in batch:
        first_parameter = next(iter(_signature(model).parameters), "")
        return token_ids([batch.get(first_parameter)])
    return token_ids(batch)


def token_ids(batch: Batch) -> Tensor | None:
    """Return the token ids of a batch.

    Args:
        batch: A tensor of ids, a mapping with `input_ids`, or a tuple that starts with the ids.

    Returns:
        An integer tensor [batch, tokens], or None if the batch has no such tensor in that place.
    """
    if isinstance(batch, Mapping):
        ids = batch.get("input_ids")
    else:
        ids = batch if isinstance(batch, Tensor) else batch[0]
    is_ids = isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point()
    return ids if is_ids else None
