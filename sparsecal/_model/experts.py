"""Runs visitors at the products of fused experts, which are no modules and take no hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsecal._model.sites import Site
from sparsecal._model.tokens import Rows
from sparsecal._model.transformers import multiply, register_forward, through_experts
from sparsecal._model.visitor import Visitor


class Handle(NamedTuple):
    site: Site
    visitor: Visitor
    stand_in: "StandIn"

    def remove(self) -> None:
        self.stand_in.detach(self)


class StandIn:
    """Takes the place of one attribute of the experts' module, while it has visitors."""

    def __init__(self, module: Any, attribute: str) -> None:
        self.module, self.attribute = module, attribute
        self.original = vars(module).get(attribute)
        self.handles: list[Handle] = []
        setattr(module, attribute, self)

    def attach(self, site: Site, visitor: Visitor) -> Handle:
        handle = Handle(site, visitor, self)
        self.handles = sorted([*self.handles, handle], key=lambda each: each.visitor.order)
        return handle

    def detach(self, handle: Handle) -> None:
        self.handles = [each for each in self.handles if each is not handle]
        if not self.handles and self.original is None:
            delattr(self.module, self.attribute)
        elif not self.handles:
            setattr(self.module, self.attribute, self.original)

    def visit(
        self,
        product: str,
        x: Tensor,
        rows_of: Callable[[Handle], Rows],
        multiply: Callable[..., Tensor],
    ) -> Tensor:
        """One product of all the experts, with its visitors before and after it."""
        visits = [(h.visitor, rows_of(h)) for h in self.handles if h.site.product == product]
        arguments: dict[str, Tensor] = {}
        for visitor, rows in visits:
            x = visitor.before(x, rows)
            arguments |= visitor.arguments(x, rows)
        y = multiply(x, **arguments)
        for visitor, rows in visits:
            y = visitor.after(y, rows) if visitor.changes_output else y
        return y


# Reaches the two products inside transformers' fused experts, which are not modules.
# Such a module looks up its forward function under a name that it reads from its config. While
# visitors are attached, it holds a stand-in config that names the function here.


class _Redirect(StandIn):
    _experts_implementation = "sparsecal"

    def __init__(self, module: Any) -> None:
        register_forward(self._experts_implementation, _forward)
        super().__init__(module, "config")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.original]),)  # a copy of the model gets the plain config


def attach(site: Site, visitor: Visitor) -> Handle:
    present = (each for each in vars(site.module).values() if isinstance(each, StandIn))
    stand_in = next(present, None) or (StackedForward if site.stacked else _Redirect)(site.module)
    return stand_in.attach(site, visitor)


def visitors_at(module: Any) -> list[Visitor]:
    places = (vars(module).get(name) for name in ("config", "forward", "_old_forward"))
    return [h.visitor for each in places if isinstance(each, StandIn) for h in each.handles]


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
        rows = handle.visitor.rows(hidden_states)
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


# Reaches the two products of Llama 4's experts, by standing in for their forward.
# Every expert gets every token, as [experts * tokens, width]. The rows of the tokens that were
# routed elsewhere are zero, and are neither counted nor masked.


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
    rows = handle.visitor.rows(tokens)
    real = routed if rows.real is None else routed & rows.real
    dense = ~routed if rows.dense is None else ~routed | rows.dense  # so that it gets no bias
    expert = torch.arange(len(routed), device=routed.device).repeat_interleave(len(tokens))
    return Rows(real.flatten(), dense.flatten(), expert, rows.unmatched)
