"""transformers' fused experts, which keep the matrices of all the experts in one tensor."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from sparsecal._imports import is_a

Features = tuple[int, int]  # inputs, outputs
PRODUCTS = "gate_up_proj", "down_proj"  # of experts that have the usual form


def is_stacked(module: nn.Module) -> bool:
    """Llama 4's experts, which all get every token, and are outside the experts interface."""
    return is_a(module, "transformers.models.llama4.modeling_llama4.Llama4TextExperts")


def _is_unquantised(weight: object) -> TypeGuard[Tensor]:
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.itemsize > 1


def fused_products(module: Any) -> dict[str, Features]:
    """The 3-D parameters of fused experts whose inputs can be reached, and each expert's shape."""
    if is_stacked(module):
        has_gate = is_transposed = True
    elif all(hasattr(module, flag) for flag in ("has_gate", "is_transposed", "config")):
        has_gate, is_transposed = module.has_gate, module.is_transposed
    else:
        return {}
    products = {}
    for product in ("gate_up_proj" if has_gate else "up_proj", "down_proj"):
        weight = getattr(module, product, None)
        if not _is_unquantised(weight) or weight.dim() != 3:
            return {}
        _, rows, columns = weight.shape
        products[product] = (rows, columns) if is_transposed else (columns, rows)
    return products


def has_usual_form(module: Any) -> bool:
    """Whether each expert is `down(act_fn(gate(x)) * up(x))`, with no bias, as in Mixtral."""
    flags, gate = vars(module), getattr(type(module), "_apply_gate", None)
    return (
        getattr(gate, "__name__", None) == "_default_apply_gate"
        and tuple(fused_products(module)) == PRODUCTS
        and flags.get("is_concatenated", True)
        and not any(map(flags.get, ("has_bias", "is_transposed", "has_post_expert_norm")))
        and set(module._parameters) == set(PRODUCTS)
        and hasattr(module, "act_fn")
    )


def packed_products(module: Any) -> dict[str, Features]:
    """The products of quantised fused experts, each as one matrix of all the experts' outputs.

    The sizes come from the module: its packed weights are smaller, and may not even be tensors.
    """

    def size(*names: str) -> int:
        return next((n for name in names if isinstance(n := getattr(module, name, None), int)), 0)

    experts, hidden = size("num_experts"), size("hidden_size", "hidden_dim")
    middle = size("intermediate_size", "intermediate_dim", "expert_dim")
    if not (experts and hidden and middle):
        return {}
    held = [*vars(module), *module._parameters, *module._buffers]
    shapes = {
        "gate_up_proj": (hidden, experts * 2 * middle),
        "gate_proj": (hidden, experts * middle),
        "up_proj": (hidden, experts * middle),
        "down_proj": (middle, experts * hidden),
    }
    if any(_is_unquantised(getattr(module, name, None)) for name in shapes):
        return {}
    return {name: each for name, each in shapes.items() if any(k.startswith(name) for k in held)}


def register_forward(name: str, forward: Callable[..., Tensor]) -> None:
    """Experts call it if their config's `_experts_implementation` is this name."""
    from transformers.integrations import moe

    moe.ALL_EXPERTS_FUNCTIONS.register(name, forward)


def multiply(
    module: Any, config: Any, product: str, x: Tensor, expert: Tensor, ends: Tensor
) -> Tensor:
    """Rows sorted by expert, times each one's matrix, in the way that the config asks for."""
    from transformers.integrations import moe

    weight = getattr(module, product)
    bias = getattr(module, f"{product}_bias")[expert] if module.has_bias else None
    if config._experts_implementation not in ("eager", "batched_mm", None):
        return moe._grouped_linear(x, weight, ends, bias, module.is_transposed)
    matrices = weight if module.is_transposed else weight.mT
    shares = x.tensor_split(ends[:-1].tolist())
    y = torch.cat([share @ matrix for share, matrix in zip(shares, matrices, strict=True)])
    return y if bias is None else y + bias


def through_experts(
    module: Any, x: Tensor, expert: Tensor, product: Callable[[str, Tensor], Tensor]
) -> Tensor:
    """Each row through its own expert. `product(name, rows)` multiplies."""
    if module.has_gate:
        middle = module._apply_gate(product("gate_up_proj", x))
    else:
        middle = module.act_fn(product("up_proj", x))
    y = product("down_proj", middle)
    if getattr(module, "has_post_expert_norm", False):
        return module._apply_post_expert_norm(y, expert)
    return y
