"""Runs visitors at the products of fused experts, which are no modules and take no hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.tokens import RowInfo
from sparsecal._model.transformers_facts import project_experts, register_forward, through_experts


class Handle(NamedTuple):
    hook_point: HookPoint
    layer_hook: LayerHook
    stand_in: "PatchedForward"

    def remove(self) -> None:
        self.stand_in.detach(self)


class PatchedForward:
    """Takes the place of one attribute of the experts' module, while it has visitors."""

    def __init__(self, module: Any, attribute: str) -> None:
        self.module, self.attribute = module, attribute
        self.original = vars(module).get(attribute)
        self.handles: list[Handle] = []
        setattr(module, attribute, self)

    def attach(self, hook_point: HookPoint, layer_hook: LayerHook) -> Handle:
        handle = Handle(hook_point, layer_hook, self)
        self.handles = sorted([*self.handles, handle], key=lambda each: each.layer_hook.order)
        return handle

    def detach(self, handle: Handle) -> None:
        self.handles = [each for each in self.handles if each is not handle]
        if not self.handles and self.original is None:
            delattr(self.module, self.attribute)
        elif not self.handles:
            setattr(self.module, self.attribute, self.original)

    def visit(
        self,
        projection: str,
        x: Tensor,
        rows_of: Callable[[Handle], RowInfo],
        project_experts: Callable[..., Tensor],
    ) -> Tensor:
        """One product of all the experts, with its visitors before and after it."""
        visits = [
            (h.layer_hook, rows_of(h))
            for h in self.handles
            if h.hook_point.projection == projection
        ]
        arguments: dict[str, Tensor] = {}
        for layer_hook, rows in visits:
            x = layer_hook.before(x, rows)
            arguments |= layer_hook.arguments(x, rows)
        y = project_experts(x, **arguments)
        for layer_hook, rows in visits:
            y = layer_hook.after(y, rows) if layer_hook.changes_output else y
        return y


# Reaches the two products inside transformers' fused experts, which are not modules.
# Such a module looks up its forward function under a name that it reads from its config. While
# visitors are attached, it holds a stand-in config that names the function here.


class _Redirect(PatchedForward):
    _experts_implementation = "sparsecal"

    def __init__(self, module: Any) -> None:
        register_forward(self._experts_implementation, _forward)
        super().__init__(module, "config")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.original]),)  # a copy of the model gets the plain config


def attach(hook_point: HookPoint, layer_hook: LayerHook) -> Handle:
    present = (
        each for each in vars(hook_point.module).values() if isinstance(each, PatchedForward)
    )
    stand_in = next(present, None) or (StackedForward if hook_point.stacked else _Redirect)(
        hook_point.module
    )
    return stand_in.attach(hook_point, layer_hook)


def layer_hooks_at(module: Any) -> list[LayerHook]:
    places = (vars(module).get(name) for name in ("config", "forward", "_old_forward"))
    return [
        h.layer_hook for each in places if isinstance(each, PatchedForward) for h in each.handles
    ]


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    own = partial(project_experts, module, module.config.original)
    return run_experts(
        module, len(module.down_proj), own, hidden_states, top_k_index, top_k_weights
    )


def run_experts(
    module: Any,
    count: int,
    project_experts: Callable[..., Tensor],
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

    def rows_of(handle: Handle) -> RowInfo:
        rows = handle.layer_hook.rows(hidden_states)
        real, dense = (None if each is None else each[token] for each in (rows.real, rows.dense))
        return RowInfo(real, dense, expert, rows.unmatched, rows.is_prompt)

    def visit(projection: str, x: Tensor) -> Tensor:
        def own(x: Tensor, **arguments: Tensor) -> Tensor:
            return project_experts(projection, x, expert, ends, **arguments)

        has_layer_hooks = isinstance(module.config, PatchedForward)
        return module.config.visit(projection, x, rows_of, own) if has_layer_hooks else own(x)

    y = through_experts(module, hidden_states[token], expert, visit)
    y = y[order.argsort()].view(tokens, top_k, y.shape[-1])
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


# Reaches the two products of Llama 4's experts, by standing in for their forward.
# Every expert gets every token, as [experts * tokens, width]. The rows of the tokens that were
# routed elsewhere are zero, and are neither counted nor masked.


class StackedForward(PatchedForward):
    def __init__(self, module: Any) -> None:
        # accelerate's own forward loads offloaded weights, and then calls the one that it kept.
        super().__init__(module, "_old_forward" if "_old_forward" in vars(module) else "forward")

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module = self.module
        x = hidden_states.view(len(module.gate_up_proj), -1, module.hidden_size)
        rows_of = partial(_rows, x[0], (x != 0).any(-1))

        def visit(projection: str, x: Tensor) -> Tensor:
            return self.visit(
                projection, x, rows_of, partial(_multiply, getattr(module, projection))
            )

        gate, up = visit("gate_up_proj", x.flatten(0, 1)).chunk(2, dim=-1)
        return visit("down_proj", up * module.act_fn(gate))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self.module).forward, self.module)  # a copy of the model is plain


def _multiply(weight: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(x.view(len(weight), -1, x.shape[-1]), weight).flatten(0, 1)


def _rows(tokens: Tensor, routed: Tensor, handle: Handle) -> RowInfo:
    """`tokens` is [tokens, width], and `routed` is [experts, tokens]."""
    rows = handle.layer_hook.rows(tokens)
    real = routed if rows.real is None else routed & rows.real
    dense = ~routed if rows.dense is None else ~routed | rows.dense  # so that it gets no bias
    expert = torch.arange(len(routed), device=routed.device).repeat_interleave(len(tokens))
    return RowInfo(real.flatten(), dense.flatten(), expert, rows.unmatched)
