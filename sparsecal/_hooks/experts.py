"""Reaches the two products inside transformers' fused experts, which are not modules.

Such a module looks up its forward function under a name that it reads from its config. While
visitors are attached, it holds a stand-in config that names the function here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsecal._hooks.stacked import StackedForward
from sparsecal._hooks.stand_in import Handle, StandIn
from sparsecal._hooks.visitor import Visitor
from sparsecal._model.positions import Positions, Rows
from sparsecal._model.sites import Site
from sparsecal._transformers.experts import multiply, register_forward, through_experts


class _Redirect(StandIn):
    _experts_implementation = "sparsecal"

    def __init__(self, module: Any) -> None:
        register_forward(self._experts_implementation, _forward)
        super().__init__(module, "config")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.original]),)  # a copy of the model gets the plain config


def attach(site: Site, visitor: Visitor, positions: Positions) -> Handle:
    present = (each for each in vars(site.module).values() if isinstance(each, StandIn))
    stand_in = next(present, None) or (StackedForward if site.stacked else _Redirect)(site.module)
    return stand_in.attach(site, visitor, positions)


def visitors_at(module: Any) -> list[Visitor]:
    config = module.config
    return [handle.visitor for handle in config.handles] if isinstance(config, StandIn) else []


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    own = partial(multiply, module, module.config.original)
    return run_experts(
        module, len(module.down_proj), own, hidden_states, top_k_index, top_k_weights
    )


def run_experts(
    module: Any,
    count: int,
    multiply: Callable[..., Tensor],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The forward of `count` experts, with any visitors.

    `multiply(product, rows, expert, ends)` gets the rows in the order of their experts, each row's
    expert, and where each expert's rows end.
    """
    tokens, top_k = top_k_index.shape
    expert, order = top_k_index.flatten().sort()  # [tokens * top_k]
    token = order // top_k
    experts = torch.arange(count, device=expert.device)
    ends = torch.searchsorted(expert, experts, right=True, out_int32=True)

    def rows_of(handle: Handle) -> Rows:
        rows = handle.positions.rows(handle.site, hidden_states)
        real, dense = (None if each is None else each[token] for each in (rows.real, rows.dense))
        return Rows(real, dense, expert, rows.unmatched, rows.is_prompt)

    def visit(product: str, x: Tensor) -> Tensor:
        def own(x: Tensor, **arguments: Tensor) -> Tensor:
            return multiply(product, x, expert, ends, **arguments)

        has_visitors = isinstance(module.config, StandIn)
        return module.config.visit(product, x, rows_of, own) if has_visitors else own(x)

    y = through_experts(module, hidden_states[token], expert, visit)
    y = y[order.argsort()].view(tokens, top_k, y.shape[-1])
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
