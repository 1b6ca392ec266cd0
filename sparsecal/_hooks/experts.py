"""Reaches the two products inside transformers' fused experts, which are not modules.

Such a module looks up its forward function under a name that it reads from its config. While
visitors are attached, it holds a stand-in config that names the function here.
"""

from typing import Any

import torch
from torch import Tensor

from sparsecal._hooks.fused import Handle, StandIn
from sparsecal._hooks.stacked import StackedForward
from sparsecal._hooks.visitor import Visitor
from sparsecal._model.positions import Positions, Rows
from sparsecal._model.sites import Site


class _Redirect(StandIn):
    _experts_implementation = "sparsecal"

    def __init__(self, module: Any) -> None:
        from transformers.integrations import moe

        moe.ALL_EXPERTS_FUNCTIONS.register(self._experts_implementation, _forward)
        super().__init__(module, "config")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.original]),)  # a copy of the model gets the plain config


def attach(site: Site, visitor: Visitor, positions: Positions) -> Handle:
    present = (each for each in vars(site.module).values() if isinstance(each, StandIn))
    stand_in = next(present, None) or (StackedForward if site.stacked else _Redirect)(site.module)
    return stand_in.attach(site, visitor, positions)


def _multiply(module: Any, product: str, x: Tensor, expert: Tensor, ends: Tensor) -> Tensor:
    """Rows sorted by expert, times each one's matrix, the way that the model was set up to."""
    from transformers.integrations import moe

    weight = getattr(module, product)
    bias = getattr(module, f"{product}_bias")[expert] if module.has_bias else None
    if module.config.original._experts_implementation not in ("eager", "batched_mm", None):
        return moe._grouped_linear(x, weight, ends, bias, module.is_transposed)
    matrices = weight if module.is_transposed else weight.mT
    shares = x.tensor_split(ends[:-1].tolist())
    y = torch.cat([share @ matrix for share, matrix in zip(shares, matrices, strict=True)])
    return y if bias is None else y + bias


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    tokens, top_k = top_k_index.shape
    expert, order = top_k_index.flatten().sort()  # [tokens * top_k]
    token = order // top_k
    experts = torch.arange(len(module.down_proj), device=expert.device)
    ends = torch.searchsorted(expert, experts, right=True, out_int32=True)

    def rows_of(handle: Handle) -> Rows:
        rows = handle.positions.rows(handle.site, hidden_states)
        real, dense = (None if each is None else each[token] for each in (rows.real, rows.dense))
        return Rows(real, dense, expert, rows.unmatched, rows.is_prompt)

    def visit(product: str, x: Tensor) -> Tensor:
        return module.config.visit(
            product, x, rows_of, lambda x: _multiply(module, product, x, expert, ends)
        )

    if module.has_gate:
        middle = module._apply_gate(visit("gate_up_proj", hidden_states[token]))
    else:
        middle = module.act_fn(visit("up_proj", hidden_states[token]))
    y = visit("down_proj", middle)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, expert)
    y = y[order.argsort()].view(tokens, top_k, y.shape[-1])
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
