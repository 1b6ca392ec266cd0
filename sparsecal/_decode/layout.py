"""Working with a weight that is stored input-major, as the kernels need it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sparsecal._checkpoints.placement import is_emulated
from sparsecal._decode.long_product import widened_product
from sparsecal._kernels.cpu.product import transposed
from sparsecal._transformers.models import is_conv1d


def weight_rows(module: nn.Module) -> Tensor:
    """The weight as [inputs, outputs], which is how Conv1D stores it."""
    weight: Any = module.weight
    return weight.T if isinstance(module, nn.Linear) else weight


def own_forward(module: nn.Module) -> Any:
    """The forward that was set on this very module, as accelerate does to load weights, or None.

    What a copy of a sparse model has in place of our forwards does not count.
    """
    forward = vars(module).get("forward")
    return (
        None if getattr(forward, "func", None) in (dense_forward, type(module).forward) else forward
    )


def is_plain_linear(module: nn.Module) -> bool:
    """Whether this is a Linear or Conv1D that only multiplies, by a weight that is in memory."""
    kind, weight = type(module), module._parameters.get("weight")
    return (
        (kind.forward is nn.Linear.forward or (is_conv1d(module) and kind.__name__ == "Conv1D"))
        and own_forward(module) is None
        and type(weight) is nn.Parameter
        and weight.layout is torch.strided
        and weight.is_floating_point()
        and weight.itemsize > 1
        and not (weight.is_meta or hasattr(module, "parametrizations"))
    )


def is_plain_bias(
    bias: Tensor | None, dtype: torch.dtype, device: torch.device, outputs: int
) -> bool:
    """Whether a kernel, which checks nothing, can read this bias."""
    wanted = dtype, device, (outputs,), (1,)
    return bias is None or (bias.dtype, bias.device, bias.shape, bias.stride()) == wanted


def _flip(weight: Tensor) -> None:
    """Change between the two layouts of a matrix, keeping the parameter, its shape and values."""
    with torch.inference_mode(weight.is_inference()):
        old = weight.detach()
        weight.data = transposed(old).T if old.is_contiguous() else old.contiguous()
        if weight.grad is not None:
            weight.grad = torch.empty_like(weight).copy_(weight.grad)


@contextmanager
def input_major(module: Any) -> Iterator[None]:
    """Inside this block, the layer's `weight_rows` are contiguous."""
    if flips := not weight_rows(module).is_contiguous():
        _flip(module.weight)
    try:
        yield
    finally:
        if flips and weight_rows(module).is_contiguous():
            _flip(module.weight)


def restore_layouts(model: nn.Module) -> None:
    """Store every plain layer's weight as torch does."""
    for module in () if is_sharded(model) else filter(is_plain_linear, model.modules()):
        weight: Any = module.weight
        if not weight.is_contiguous():
            _flip(weight)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP manages any of its weights. During a call, those look like plain ones."""
    return any("_is_fsdp_managed_module" in vars(module) for module in model.modules())


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


_EMULATED = {dtype for dtype in (torch.bfloat16, torch.float16) if is_emulated(dtype)}


def dense_forward(module: nn.Module, input: Tensor) -> Tensor:
    """The layer's own product.

    Where torch emulates 16-bit floats, it is some 70 times slower on an input-major weight.
    """
    x, weight, bias = input, weight_rows(module).T, module._parameters.get("bias")
    autocast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocast else weight.dtype
    if not x.is_cpu or dtype not in _EMULATED:
        return linear(x, weight, bias)
    is_plain = x.dtype == dtype and not x.is_nested and x.shape[-1] == weight.shape[1]
    if autocast or not is_plain or needs_gradient(x, weight, bias):
        return linear(x, weight.contiguous(), bias)
    return widened_product(x, weight.T, bias)


def contiguous_state(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    """A state_dict hook, since savers need the usual layout."""
    copies: dict[tuple[Any, ...], Tensor] = {}  # so that tied weights stay tied
    for name, value in state.items():
        is_matrix = type(value) is Tensor and value.layout is torch.strided and value.dim() == 2
        flipped = is_matrix and not value.is_meta and value.stride() == (1, len(value))
        if flipped and name.startswith(prefix):
            key = value.data_ptr(), value.shape
            if key not in copies:
                copies[key] = value.contiguous()
            state[name] = copies[key]


dense_forward.__module__ = contiguous_state.__module__ = "sparsecal.hf"  # what pickle stores
