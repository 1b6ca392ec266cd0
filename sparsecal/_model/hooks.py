"""Attaches layer hooks to the hook points of a model, and removes them again."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparsecal._model import experts
from sparsecal._model.hook_points import HookPoint, refuse_tensor_parallel
from sparsecal._model.layer_hook import HookCallable, LayerHook, layer_hook_of
from sparsecal._model.tokens import RowInfo, TokenTracker
from sparsecal._utils import is_a


def _is_sharded(weight: Tensor | None) -> bool:
    return not torch.compiler.is_compiling() and is_a(weight, "torch.distributed.tensor.DTensor")


def forget_compiled_graphs() -> None:
    """Clear the cache of `torch.compile`, whose graphs keep the hooks they were traced with."""
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        torch.compiler.reset()


class AttachedHooks:
    """A set of layer hooks that stay on a model until `remove`, or the end of a `with` block.

    Pickled models refer to the methods `enter` and `leave` by name.

    Attributes:
        tokens: The tracker that describes the rows of each input to the hooks.
        handles: The handles of the PyTorch hooks on the layers and on the tracker's modules.
    """

    def __init__(
        self, tokens: TokenTracker, hooks: Mapping[HookPoint, LayerHook], follows_calls: bool = True
    ) -> None:
        """Attach the hooks.

        Args:
            tokens: A tracker of the model that the hook points belong to.
            hooks: The hook for each hook point.
            follows_calls: Whether to add the hooks that tell `tokens` where each forward call
                begins and ends. If False, the caller must call `tokens.enter` and `tokens.leave`.
        """
        self.handles: list[RemovableHandle] = []
        # These handles belong to `_link`, which replaces them whenever the model's modules change.
        self._links: list[RemovableHandle | experts.ExpertHandle] = []
        self._link(tokens, hooks)
        if follows_calls:
            for module, reader in tokens.owners.items():
                self._hook_entry(module, is_first=reader.reads_values)
        for point, hook in hooks.items():
            if not point.projection:
                self._hook_layer(point.module, hook)

    def _link(self, tokens: TokenTracker, hooks: Mapping[HookPoint, LayerHook]) -> None:
        """Connect each hook to the tracker, and attach the hooks of fused experts."""
        self._unlink()
        self.tokens = tokens
        for point, hook in hooks.items():
            hook.rows_of = partial(_rows_at, tokens, point)
            if point.projection:
                self._links.append(experts.attach(point, hook))

    def _unlink(self) -> None:
        while self._links:
            self._links.pop().remove()

    def _as_hook(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method so that a copy of the model does not inherit it as a hook."""
        return HookCallable(method)

    def _hook_entry(self, module: nn.Module, is_first: bool = False) -> None:
        """Call `enter` and `leave` around the module. With `is_first`, precede its other hooks."""
        enter, leave = self._as_hook(self.enter), self._as_hook(self.leave)
        self.handles += [
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=is_first),
            module.register_forward_hook(leave, always_call=True),
        ]

    def _hook_layer(self, layer: nn.Module, hook: LayerHook) -> None:
        """Register a layer hook with PyTorch, ahead of any layer hook that has a later `order`."""
        before, after = self._as_hook(hook.before_layer), self._as_hook(hook.after_layer)
        self.handles.append(layer.register_forward_pre_hook(before, with_kwargs=True))
        for key, pre_hook in list(layer._forward_pre_hooks.items()):
            if (other := layer_hook_of(pre_hook)) is not None and other.order > hook.order:
                layer._forward_pre_hooks.move_to_end(key)  # type: ignore[attr-defined]
        if hook.changes_output:
            self.handles.append(layer.register_forward_hook(after, with_kwargs=True, prepend=True))

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Tell the tracker that a forward call of the module begins."""
        self.tokens.enter(module, args, kwargs)

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        """Tell the tracker that a forward call of the module has ended."""
        self.tokens.leave(module, output)

    def remove(self) -> None:
        """Take all the hooks off the model."""
        self._unlink()
        while self.handles:
            self.handles.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _rows_at(tokens: TokenTracker, point: HookPoint, x: Tensor) -> RowInfo:
    # FSDP2 has gathered its weight by now, so a weight that is still sharded is tensor-parallel.
    weight = point.module._parameters.get("weight")
    if weight is not None and type(weight) is not nn.Parameter and _is_sharded(weight):
        refuse_tensor_parallel(point.layers[0].name)
    return tokens.rows(point, x)
