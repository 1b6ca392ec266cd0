"""Runs unquantized linear layers and experts on the kernels, and lays their weights out for that.

A kernel can skip the weights of a masked input only if they are adjacent in memory. That layout is
the transpose of the one that torch uses. A weight in the kernels' layout keeps its shape and values
and changes only its strides, so any code still reads it correctly.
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

# For each weight, weak references to the tensors that `state_dict` has returned for it. They move
# with the weight into another layout, so that an edit through an older state dict still works.
_ALIASES: WeakIdKeyDictionary = WeakIdKeyDictionary()


def weight_rows(module: nn.Module) -> Tensor:
    """Return a view of a layer's weight as [inputs, outputs], which is how Conv1D stores it."""
    weight: Any = module.weight
    return weight.T if isinstance(module, nn.Linear) else weight


def linear_forward(layer: Any, input: Tensor | None = None, x: Tensor | None = None) -> Tensor:
    """Compute the forward of a Linear or Conv1D layer, with its mask, on the fastest kernel.

    This keeps nothing between calls, so it is correct whatever has been done to the layer. Linear
    calls its argument `input` and Conv1D calls it `x`, so both keywords are accepted.
    """
    x, rows = x if input is None else input, weight_rows(layer)
    assert x is not None
    return multiply(x, Matrix(rows.shape[0], rows, None, layer.bias), take_deferred_mask(layer))


def experts_forward(experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Compute the forward of fused experts. Hooks mask the inputs, and kernels skip the zeros."""
    if torch.compiler.is_compiling() or not experts.down_proj.is_cpu:
        return type(experts).forward(experts, *args, **kwargs)

    def project(projection: str, x: Tensor, _: Tensor, ends: Tensor) -> Tensor:
        rows = getattr(experts, projection).mT
        return map_experts(x, ends, lambda i, part: multiply(part, Matrix(rows.shape[1], rows[i])))

    return run_experts(experts, len(experts.down_proj), project, *args, **kwargs)


def map_experts(x: Tensor, ends: Tensor, project: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Apply `project(expert, tokens)` for each expert that has tokens, and join the results.

    Args:
        x: The routed tokens [tokens, inputs], sorted by expert.
        ends: [experts], the index in `x` at which each expert's tokens end.
        project: Takes an expert's index and tokens, and returns their outputs.

    Returns:
        The outputs [tokens, outputs].
    """
    spans = enumerate(pairwise([0, *ends.tolist()]))
    outputs = [project(expert, x[start:end]) for expert, (start, end) in spans if end > start]
    return torch.cat(outputs) if outputs else project(0, x)


def kernel_forward(module: nn.Module) -> Any:
    """Return the `forward` that runs a plain layer, or plain experts, on the kernels."""
    if has_usual_form(module):
        return partial(experts_forward, module)
    forward: Any = partial(linear_forward, module)
    # This tells the mask's hook to leave the masking to the kernel.
    forward.takes_mask = True
    return forward


def custom_forward(module: nn.Module) -> Any:
    """Return the `forward` that other code, such as accelerate, set on this instance, or None."""
    forward = vars(module).get("forward")
    known = linear_forward, experts_forward, type(module).forward
    return None if type(forward) is partial and forward.func in known else forward


def is_plain_linear(module: nn.Module) -> bool:
    """Say whether this is a Linear or Conv1D that only multiplies, by a float weight in memory."""
    cls, weight = type(module), module._parameters.get("weight")
    return (
        (cls.forward is nn.Linear.forward or (is_conv1d(module) and cls.__name__ == "Conv1D"))
        and is_stock(cls.forward)
        and type(weight) is nn.Parameter
        and weight.layout is torch.strided
        and weight.is_floating_point()
        and weight.itemsize > 1
        and not (weight.is_meta or hasattr(module, "parametrizations"))
    )


def is_plain_experts(module: nn.Module) -> bool:
    """Say whether these are fused experts of Mixtral's form, with weights that are in memory."""
    weights: list[Any] = [module._parameters.get(name) for name in PROJECTIONS]
    return (
        has_usual_form(module)
        and all(type(weight) is nn.Parameter and not weight.is_meta for weight in weights)
        and weights[0].dtype == weights[1].dtype
    )


def float_weights_in(module: Any) -> list[Tensor]:
    """List the float weights of a module that the kernels can read.

    Args:
        module: Any module.

    Returns:
        The weight of a plain linear layer, or the two [experts, outputs, inputs] weights of plain
        fused experts. For any other module the list is empty.
    """
    if is_plain_linear(module):
        return [module.weight]
    return [getattr(module, name) for name in PROJECTIONS] if is_plain_experts(module) else []


def _switch_layout(weight: Tensor) -> None:
    """Move a weight into its other layout. It stays the same parameter, with the same values."""
    with torch.inference_mode(weight.is_inference()):
        old = weight.detach()
        if not old.is_contiguous():
            new = old.contiguous()
        elif old.is_cpu:
            new = allocate(old.mT.shape, old.dtype).copy_(old.mT).mT
        else:
            new = old.mT.contiguous().mT
        aliases = (reference() for reference in _ALIASES.get(weight, ()))
        for tensor in (weight, *(t for t in aliases if t is not None and t.is_set_to(old))):
            tensor.data = new


def lay_out_for_kernels(module: nn.Module) -> None:
    """Store a module's weights with one contiguous row for each input."""
    for weight in float_weights_in(module):
        if not (weight if is_conv1d(module) else weight.mT).is_contiguous():
            _switch_layout(weight)


def restore_layouts(model: nn.Module) -> None:
    """Store every plain layer's weight as torch does. A model under FSDP is left as it is."""
    for module in () if is_under_fsdp(model) else model.modules():
        for weight in float_weights_in(module):
            if not weight.is_contiguous() and weight.mT.is_contiguous():
                _switch_layout(weight)
                weight.grad = None if weight.grad is None else weight.grad.contiguous()


def contiguous_state(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """Restore torch's layout in a model and in its state dict. This is a hook of `state_dict`.

    Code that saves the state needs contiguous tensors, and code that edits the state needs tensors
    that share the weights' memory. So the weights themselves move, and no copies are returned.
    """
    by_address = {w.data_ptr(): w for module in model.modules() for w in float_weights_in(module)}
    for tensor in state.values():
        weight = by_address.get(tensor.data_ptr()) if type(tensor) is Tensor else None
        if weight is not None:
            alive = [reference for reference in _ALIASES.get(weight, ()) if reference() is not None]
            _ALIASES[weight] = [*alive, ref(tensor)]
    restore_layouts(model)


# Pickles refer to these functions by a module path that never changes.
linear_forward.__module__ = experts_forward.__module__ = "sparsecal.hf"
contiguous_state.__module__ = "sparsecal.hf"
