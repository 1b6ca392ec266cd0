"""Reaches the two products of Llama 4's experts, by standing in for their forward.

Every expert gets every token, as [experts * tokens, width]. The rows of the tokens that were
routed elsewhere are zero, and are neither counted nor masked.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsecal._hooks.stand_in import Handle, StandIn
from sparsecal._model.positions import Rows


class StackedForward(StandIn):
    def __init__(self, module: Any) -> None:
        # accelerate's own forward loads offloaded weights, and then calls the one that it kept.
        super().__init__(module, "_old_forward" if "_old_forward" in vars(module) else "forward")

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module = self.module
        x = hidden_states.view(len(module.gate_up_proj), -1, module.hidden_size)
        rows_of = partial(_rows, x[0], (x != 0).any(-1))

        def visit(product: str, x: Tensor) -> Tensor:
            return self.visit(product, x, rows_of, partial(_multiply, getattr(module, product)))

        gate, up = visit("gate_up_proj", x.flatten(0, 1)).chunk(2, dim=-1)
        return visit("down_proj", up * module.act_fn(gate))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self.module).forward, self.module)  # a copy of the model is plain


def _multiply(weight: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(x.view(len(weight), -1, x.shape[-1]), weight).flatten(0, 1)


def _rows(tokens: Tensor, routed: Tensor, handle: Handle) -> Rows:
    """`tokens` is [tokens, width], and `routed` is [experts, tokens]."""
    rows = handle.positions.rows(handle.site, tokens)
    real = routed if rows.real is None else routed & rows.real
    dense = ~routed if rows.dense is None else ~routed | rows.dense  # so that it gets no bias
    expert = torch.arange(len(routed), device=routed.device).repeat_interleave(len(tokens))
    return Rows(real.flatten(), dense.flatten(), expert, rows.unmatched)
