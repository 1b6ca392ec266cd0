"""Working with a weight that is stored input-major, as the kernels need it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sparsecal._checkpoints.placement import is_emulated
from sparsecal._decode.long_product import needs_gradient, widened_product
from sparsecal._kernels.cpu.product import transposed
from sparsecal._transformers.experts import PRODUCTS, has_usual_form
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


def is_plain_experts(module: nn.Module) -> bool:
    """Whether these are fused experts of the usual form, with weights that are in memory."""
    weights: list[Any] = [module._parameters.get(name) for name in PRODUCTS]
    return (
        has_usual_form(module)
        and own_forward(module) is None
        and all(type(each) is nn.Parameter and not each.is_meta for each in weights)
        and weights[0].dtype == weights[1].dtype
    )


def _matrices_in(module: Any) -> list[Tensor]:
    """The weights of a plain layer, or of plain experts."""
    return [getattr(module, name) for name in (PRODUCTS if has_usual_form(module) else ["weight"])]


def _is_input_major(module: nn.Module, weight: Tensor) -> bool:
    return (weight if is_conv1d(module) else weight.mT).is_contiguous()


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
        weight.data = transposed(old).mT if old.is_contiguous() else old.contiguous()
        if weight.grad is not None:
            weight.grad = torch.empty_like(weight).copy_(weight.grad)


@contextmanager
def input_major(module: Any) -> Iterator[None]:
    """Inside this block, each of the module's inputs has one contiguous row of weights."""
    flipped = []
    try:
        for weight in _matrices_in(module):
            if not _is_input_major(module, weight):
                _flip(weight)
                flipped.append(weight)
        yield
    finally:
        for weight in flipped:
            if _is_input_major(module, weight):
                _flip(weight)


def restore_layouts(model: nn.Module) -> None:
    """Store every plain layer's weight as torch does."""
    for module in () if is_sharded(model) else model.modules():
        if is_plain_linear(module) or is_plain_experts(module):
            for weight in _matrices_in(module):
                if not weight.is_contiguous():
                    _flip(weight)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP manages any of its weights. During a call, those look like plain ones."""
    return any("_is_fsdp_managed_module" in vars(module) for module in model.modules())


_EMULATED = {dtype for dtype in (torch.bfloat16, torch.float16) if is_emulated(dtype)}


def dense_forward(module: nn.Module, input: Tensor) -> Tensor:
    """The layer's own product."""
    return dense_product(input, weight_rows(module), module._parameters.get("bias"))


def dense_product(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """Where torch emulates 16-bit floats, its own is some 70 times slower on contiguous rows."""
    weight = rows.T
    autocast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocast else weight.dtype
    if not x.is_cpu or dtype not in _EMULATED:
        return linear(x, weight, bias)
    is_plain = x.dtype == dtype and not x.is_nested and x.shape[-1] == weight.shape[1]
    if autocast or not is_plain or needs_gradient(x, weight, bias):
        return linear(x, weight.contiguous(), bias)
    return widened_product(x, rows, bias)


def contiguous_state(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    """A state_dict hook, since savers need the usual layout."""
    copies: dict[tuple[Any, ...], Tensor] = {}  # so that tied weights stay tied
    for name, value in state.items():
        is_matrix = type(value) is Tensor and value.layout is torch.strided and value.dim() > 1
        flipped = is_matrix and not value.is_meta and value.mT.is_contiguous()
        if flipped and name.startswith(prefix):
            key = value.data_ptr(), value.shape
            if key not in copies:
                copies[key] = value.contiguous()
            state[name] = copies[key]


dense_forward.__module__ = contiguous_state.__module__ = "sparsecal.hf"  # what pickle stores
