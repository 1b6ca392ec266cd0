"""Layers of floats behind the kernels: their forwards, and the layout that their weights need.

A kernel skips an input's weights only if they lie side by side, which is the transpose of how torch
stores them. Such a weight keeps its shape and values, so any code still reads it rightly.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsecal._engine.decoder import Matrix
from sparsecal._hf.families import is_stock
from sparsecal._hf.quantization.matmul import multiply
from sparsecal._hf.quantization.packing import allocate
from sparsecal._masking.mask import take_deferred_mask
from sparsecal._model.experts import run_experts
from sparsecal._model.transformers_facts import PROJECTIONS, has_usual_form, is_conv1d
from sparsecal._model.wrappers import is_under_fsdp

# For each weight, the tensors of it that state dicts hold, which follow it into another layout.
_SHARED: WeakIdKeyDictionary = WeakIdKeyDictionary()


def weight_rows(module: nn.Module) -> Tensor:
    """The weight as [inputs, outputs], which is how Conv1D stores it."""
    weight: Any = module.weight
    return weight.T if isinstance(module, nn.Linear) else weight


def linear_forward(layer: Any, input: Tensor | None = None, x: Tensor | None = None) -> Tensor:
    """It keeps nothing between calls, so it is right whatever has been done to the layer."""
    x, rows = x if input is None else input, weight_rows(layer)  # Conv1D's name for it, or Linear's
    assert x is not None
    return multiply(x, Matrix(rows.shape[0], rows, None, layer.bias), take_deferred_mask(layer))


def experts_forward(experts: Any, *routed: Tensor, **named: Tensor) -> Tensor:
    """Their masks are visitors, and each product skips the zeros that those leave."""
    if torch.compiler.is_compiling() or not experts.down_proj.is_cpu:
        return type(experts).forward(experts, *routed, **named)

    def projection(name: str, x: Tensor, _: Tensor, ends: Tensor) -> Tensor:
        rows = getattr(experts, name).mT
        return by_expert(x, ends, lambda at, own: multiply(own, Matrix(rows.shape[1], rows[at])))

    return run_experts(experts, len(experts.down_proj), projection, *routed, **named)


def by_expert(x: Tensor, ends: Tensor, projection: Callable[[int, Tensor], Tensor]) -> Tensor:
    """`product(expert, its rows)` for each expert that has any. `ends` says where its rows end."""
    spans = enumerate(pairwise([0, *ends.tolist()]))
    parts = [projection(expert, x[first:last]) for expert, (first, last) in spans if last > first]
    return torch.cat(parts) if parts else projection(0, x)


def forward_for(module: nn.Module) -> Any:
    if has_usual_form(module):
        return partial(experts_forward, module)
    forward: Any = partial(linear_forward, module)
    forward.takes_mask = True
    return forward


def own_forward(module: nn.Module) -> Any:
    """The forward that someone else has set on this very module, as accelerate does, or None."""
    forward = vars(module).get("forward")
    usual = linear_forward, experts_forward, type(module).forward
    return None if type(forward) is partial and forward.func in usual else forward


def is_plain_linear(module: nn.Module) -> bool:
    """Whether this is a Linear or Conv1D that only multiplies, by a weight that is in memory."""
    kind, weight = type(module), module._parameters.get("weight")
    return (
        (kind.forward is nn.Linear.forward or (is_conv1d(module) and kind.__name__ == "Conv1D"))
        and is_stock(kind.forward)
        and type(weight) is nn.Parameter
        and weight.layout is torch.strided
        and weight.is_floating_point()
        and weight.itemsize > 1
        and not (weight.is_meta or hasattr(module, "parametrizations"))
    )


def is_plain_experts(module: nn.Module) -> bool:
    """Whether these are fused experts of the usual form, with weights that are in memory."""
    weights: list[Any] = [module._parameters.get(name) for name in PROJECTIONS]
    return (
        has_usual_form(module)
        and all(type(each) is nn.Parameter and not each.is_meta for each in weights)
        and weights[0].dtype == weights[1].dtype
    )


def weights_in(module: Any) -> list[Tensor]:
    """Those of a plain layer, or of plain experts. Any other module has none."""
    if is_plain_linear(module):
        return [module.weight]
    return [getattr(module, name) for name in PROJECTIONS] if is_plain_experts(module) else []


def _flip(weight: Tensor) -> None:
    """Change between the two layouts of a matrix, keeping the parameter, its shape and values."""
    with torch.inference_mode(weight.is_inference()):
        old = weight.detach()
        if not old.is_contiguous():
            new = old.contiguous()
        elif old.is_cpu:
            new = allocate(old.mT.shape, old.dtype).copy_(old.mT).mT
        else:
            new = old.mT.contiguous().mT
        shared = (each() for each in _SHARED.get(weight, ()))
        for tensor in (weight, *(t for t in shared if t is not None and t.is_set_to(old))):
            tensor.data = new


def lay_out_for_kernels(module: nn.Module) -> None:
    for weight in weights_in(module):
        if not (weight if is_conv1d(module) else weight.mT).is_contiguous():
            _flip(weight)


def restore_layouts(model: nn.Module) -> None:
    """Store every plain layer's weight as torch does."""
    for module in () if is_under_fsdp(model) else model.modules():
        for weight in weights_in(module):
            if not weight.is_contiguous() and weight.mT.is_contiguous():
                _flip(weight)
                weight.grad = None if weight.grad is None else weight.grad.contiguous()


def contiguous_state(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """A hook of `state_dict`. Savers need the usual layout, and editors the weights' own memory."""
    weights = {each.data_ptr(): each for module in model.modules() for each in weights_in(module)}
    for tensor in state.values():
        weight = weights.get(tensor.data_ptr()) if type(tensor) is Tensor else None
        if weight is not None:
            _SHARED[weight] = [
                *(t for t in _SHARED.get(weight, ()) if t() is not None),
                ref(tensor),
            ]
    restore_layouts(model)


for _stored in (linear_forward, experts_forward, contiguous_state):
    _stored.__module__ = "sparsecal.hf"  # the name that pickle stores
