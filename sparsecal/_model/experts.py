"""Runs layer hooks at the projections of fused experts.

Fused experts keep the matrices of all experts in one 3-D parameter for each projection. Those
projections are not modules and take no PyTorch hooks, so the experts' forward is replaced for as
long as any layer hook is attached.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.tokens import RowInfo
from sparsecal._model.transformers_facts import project_experts, register_forward, through_experts


class ExpertHandle(NamedTuple):
    """One layer hook at one projection of fused experts. It is removed like a PyTorch hook."""

    projection: str | None
    hook: LayerHook
    patch: "_ExpertsPatch"

    def remove(self) -> None:
        self.patch.detach(self)


class _ExpertsPatch:
    """An object that replaces one attribute of the experts' module while the module has hooks.

    Attributes:
        original: The instance attribute that was replaced, or None if there was none.
        handles: The attached hooks, in the order in which they run.
    """

    def __init__(self, module: Any, attribute: str) -> None:
        self.module, self.attribute = module, attribute
        self.original = vars(module).get(attribute)
        self.handles: list[ExpertHandle] = []
        setattr(module, attribute, self)

    def detach(self, handle: ExpertHandle) -> None:
        """Remove one hook, and restore the module's attribute if that hook was the last."""
        self.handles = [other for other in self.handles if other is not handle]
        if not self.handles and self.original is None:
            delattr(self.module, self.attribute)
        elif not self.handles:
            setattr(self.module, self.attribute, self.original)

    def run_hooked(
        self,
        projection: str,
        x: Tensor,
        rows_of: Callable[[LayerHook], RowInfo],
        matmul: Callable[..., Tensor],
    ) -> Tensor:
        """Compute one projection of all the experts, with its hooks before and after the matmul.

        Args:
            projection: The name of the experts' 3-D parameter.
            x: The input [rows, in_features].
            rows_of: Returns what a hook should know about the rows of x.
            matmul: Multiplies x by the experts' matrices, and takes the hooks' `arguments`.
        """
        hooks = [(h.hook, rows_of(h.hook)) for h in self.handles if h.projection == projection]
        arguments: dict[str, Tensor] = {}
        for hook, rows in hooks:
            x = hook.before(x, rows)
            arguments |= hook.arguments(x, rows)
        y = matmul(x, **arguments)
        for hook, rows in hooks:
            y = hook.after(y, rows) if hook.changes_output else y
        return y


def attach(point: HookPoint, hook: LayerHook) -> ExpertHandle:
    """Attach a hook to one projection of fused experts, and return the handle that removes it."""
    patches = [value for value in vars(point.module).values() if isinstance(value, _ExpertsPatch)]
    patch_class = _StackedForward if point.stacked else _ConfigPatch
    patch = patches[0] if patches else patch_class(point.module)
    handle = ExpertHandle(point.projection, hook, patch)
    patch.handles = sorted([*patch.handles, handle], key=lambda other: other.hook.order)
    return handle


def layer_hooks_at(module: Any) -> list[LayerHook]:
    """Return the layer hooks that are attached to a module of fused experts.

    Args:
        module: Any module.

    Returns:
        The hooks of all its projections. The list is empty for any other kind of module.
    """
    values = (vars(module).get(name) for name in ("config", "forward", "_old_forward"))
    return [h.hook for patch in values if isinstance(patch, _ExpertsPatch) for h in patch.handles]


class _ConfigPatch(_ExpertsPatch):
    """A config that sends transformers' fused experts to `_hooked_forward`.

    Such a module looks up its forward function under a name that it reads from its config. This
    object gives sparsecal's name, and takes every other attribute from the original config.
    """

    _experts_implementation = "sparsecal"

    def __init__(self, module: Any) -> None:
        register_forward(self._experts_implementation, _hooked_forward)
        super().__init__(module, "config")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the model gets the original config.
        return next, (iter([self.original]),)


def _hooked_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    count, matmul = len(module.down_proj), partial(project_experts, module, module.config.original)
    return run_experts(module, count, matmul, hidden_states, top_k_index, top_k_weights)


def run_experts(
    module: Any,
    num_experts: int,
    grouped_matmul: Callable[..., Tensor],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Compute the forward of fused experts, and run any hooks that are attached to them.

    Args:
        module: The experts' module.
        num_experts: How many experts the module has.
        grouped_matmul: `grouped_matmul(projection, x, expert, ends, **arguments)` multiplies each
            row by its expert's matrix. `x` [rows, in_features] is sorted by expert, `expert` [rows]
            has each row's expert, and `ends` [experts] has the index at which each expert's rows
            end. `arguments` come from `LayerHook.arguments`.
        hidden_states: The input [tokens, hidden_size].
        top_k_index: The experts that each token is routed to, [tokens, top_k].
        top_k_weights: The router's weights for those experts, [tokens, top_k].

    Returns:
        The weighted sum of the experts' outputs, [tokens, hidden_size].
    """
    tokens, top_k = top_k_index.shape
    # There is one row for each pair of a token and one of its experts.
    expert, order = top_k_index.flatten().sort()
    token = order // top_k
    experts = torch.arange(num_experts, device=expert.device)
    ends = torch.searchsorted(expert, experts, right=True, out_int32=True)

    def rows_of(hook: LayerHook) -> RowInfo:
        rows = hook.rows(hidden_states)
        non_padding, dense = (
            None if m is None else m[token] for m in (rows.non_padding, rows.dense)
        )
        return RowInfo(non_padding, dense, expert, rows.has_unmatched_padding, rows.is_prompt)

    def project(projection: str, x: Tensor) -> Tensor:
        def matmul(x: Tensor, **arguments: Tensor) -> Tensor:
            return grouped_matmul(projection, x, expert, ends, **arguments)

        has_hooks = isinstance(module.config, _ExpertsPatch)
        return module.config.run_hooked(projection, x, rows_of, matmul) if has_hooks else matmul(x)

    y = through_experts(module, hidden_states[token], expert, project)
    y = y[order.argsort()].view(tokens, top_k, y.shape[-1])
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class _StackedForward(_ExpertsPatch):
    """A replacement for the forward of Llama 4's experts.

    Every expert gets every token, as [experts * tokens, hidden_size]. The rows of the tokens that
    were routed to other experts are zero, and are neither counted nor masked.
    """

    def __init__(self, module: Any) -> None:
        # The forward that accelerate installs loads offloaded weights, then calls `_old_forward`.
        super().__init__(module, "_old_forward" if "_old_forward" in vars(module) else "forward")

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module = self.module
        x = hidden_states.view(len(module.gate_up_proj), -1, module.hidden_size)
        rows_of = partial(_stacked_rows, x[0], (x != 0).any(-1))

        def project(projection: str, x: Tensor) -> Tensor:
            matmul = partial(_stacked_matmul, getattr(module, projection))
            return self.run_hooked(projection, x, rows_of, matmul)

        gate, up = project("gate_up_proj", x.flatten(0, 1)).chunk(2, dim=-1)
        return project("down_proj", up * module.act_fn(gate))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the model gets the class's own forward.
        return partial, (type(self.module).forward, self.module)


def _stacked_matmul(weight: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(x.view(len(weight), -1, x.shape[-1]), weight).flatten(0, 1)


def _stacked_rows(tokens: Tensor, routed: Tensor, hook: LayerHook) -> RowInfo:
    """Describe the [experts * tokens] rows of stacked experts to a hook.

    Args:
        tokens: One expert's input, [tokens, hidden_size].
        routed: True where a token is routed to an expert, [experts, tokens].
        hook: The hook that knows which tokens are padding, and which stay dense.
    """
    rows = hook.rows(tokens)
    non_padding = routed if rows.non_padding is None else routed & rows.non_padding
    # A row that was routed elsewhere counts as dense, so that it gets no learned bias.
    dense = ~routed if rows.dense is None else ~routed | rows.dense
    expert = torch.arange(len(routed), device=routed.device).repeat_interleave(len(tokens))
    return RowInfo(non_padding.flatten(), dense.flatten(), expert, rows.has_unmatched_padding)
