"""Attaches visitors to a model's linear products, and removes them again."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparsecal._model import experts
from sparsecal._model.experts import Handle
from sparsecal._model.hook_points import HookPoint, refuse_tensor_parallel
from sparsecal._model.layer_hook import HookCallable, LayerHook, layer_hook_of
from sparsecal._model.tokens import RowInfo, TokenTracker
from sparsecal._utils import is_a


def _is_sharded(weight: Tensor | None) -> bool:
    return not torch.compiler.is_compiling() and is_a(weight, "torch.distributed.tensor.DTensor")


def forget_compiled_graphs() -> None:
    """A graph that `torch.compile` has already made would go on with the hooks it was made with."""
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        torch.compiler.reset()


class AttachedHooks:
    """The hooks of some visitors, until `remove` or the end of a `with` block."""

    def __init__(
        self,
        tokens: TokenTracker,
        layer_hooks: Mapping[HookPoint, LayerHook],
        follows_calls: bool = True,
    ) -> None:
        """Without `follows_calls`, the caller tells `tokens` of each call that begins and ends."""
        self.handles: list[RemovableHandle] = []
        self._links: list[RemovableHandle | Handle] = []
        self._link(tokens, layer_hooks)
        for module, owner in tokens.owners.items() if follows_calls else ():
            self._hook_entry(module, is_first=owner.reads_values)
        for hook_point, layer_hook in layer_hooks.items():
            if not hook_point.projection:
                self._hook_layer(hook_point.module, layer_hook)

    def _link(self, tokens: TokenTracker, layer_hooks: Mapping[HookPoint, LayerHook]) -> None:
        """Tell the visitors where to ask about their rows. Fused experts take no hooks."""
        self._unlink()
        self.tokens = tokens
        for hook_point, layer_hook in layer_hooks.items():
            layer_hook.rows_of = partial(_rows_at, tokens, hook_point)
            if hook_point.projection:
                self._links.append(experts.attach(hook_point, layer_hook))

    def _unlink(self) -> None:
        while self._links:
            self._links.pop().remove()

    def _as_hook(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return HookCallable(method)

    def _hook_entry(self, module: nn.Module, is_first: bool = False) -> None:
        enter, leave = self._as_hook(self.enter), self._as_hook(self.leave)
        self.handles += [
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=is_first),
            module.register_forward_hook(leave, always_call=True),
        ]

    def _hook_layer(self, layer: nn.Module, layer_hook: LayerHook) -> None:
        before, after = (
            self._as_hook(layer_hook.before_layer),
            self._as_hook(layer_hook.after_layer),
        )
        self.handles.append(layer.register_forward_pre_hook(before, with_kwargs=True))
        for key, hook in list(layer._forward_pre_hooks.items()):
            if (other := layer_hook_of(hook)) is not None and other.order > layer_hook.order:
                layer._forward_pre_hooks.move_to_end(key)  # type: ignore[attr-defined]
        if layer_hook.changes_output:
            self.handles.append(layer.register_forward_hook(after, with_kwargs=True, prepend=True))

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.tokens.enter(module, args, kwargs)

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self.tokens.leave(module, output)

    def remove(self) -> None:
        self._unlink()
        while self.handles:
            self.handles.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _rows_at(tokens: TokenTracker, hook_point: HookPoint, x: Tensor) -> RowInfo:
    # FSDP2 has gathered its weight by now; tensor parallelism never does.
    weight = hook_point.module._parameters.get("weight")
    if weight is not None and type(weight) is not nn.Parameter and _is_sharded(weight):
        refuse_tensor_parallel(hook_point.layers[0].name)
    return tokens.rows(hook_point, x)
