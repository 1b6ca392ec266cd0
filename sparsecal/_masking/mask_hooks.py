"""Attaches masks to a model. `sparsify`, scoring, calibrating and loaded models all do it so."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from sparsecal._errors import InputError
from sparsecal._masking.mask import Mask, RuleMask
from sparsecal._model.experts import layer_hooks_at
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.layer_hook import HookCallable, LayerHook, layer_hook_of
from sparsecal._model.tokens import TokenTracker, in_backward
from sparsecal._model.transformers_facts import is_decoding
from sparsecal._model.wrappers import adapter_entries
from sparsecal._run.plan import DensePrefix


class MaskListener(Protocol):
    """Kernels, which must hear what the model is about to do."""

    def on_call(self, is_decoding: bool) -> None: ...

    def on_train(self) -> None: ...


class AttachedMasks(AttachedHooks):
    """Hooks that mask, and that follow the model when it gets adapters or other modules."""

    model: Any = None
    follower: MaskListener | None = None
    tokens_at_last_layer = 0  # how many the last masked layer got, which decides its kernel
    holder: Any = None  # the `sparsify` that they belong to, which the model so keeps alive

    def __init__(
        self,
        model: nn.Module,
        by_hook_point: Mapping[HookPoint, LayerHook],
        dense_prefix: DensePrefix,
    ) -> None:
        self.dense_prefix, self._lock = dense_prefix, threading.RLock()
        super().__init__(TokenTracker(model, dense_prefix), by_hook_point)

    def _link(self, tokens: TokenTracker, layer_hooks: Mapping[HookPoint, Any]) -> None:
        super()._link(tokens, layer_hooks)
        model = next(iter(tokens.owners))
        for mask in layer_hooks.values():
            vars(mask)["owner"] = self
        # A LoRA adapter gets its layer's masked input, which is all that it gets once it is merged.
        by_layer = {
            hook_point.module: mask
            for hook_point, mask in layer_hooks.items()
            if not hook_point.projection
        }
        for layer, entry in adapter_entries(model):
            if layer in by_layer:
                hook = HookCallable(_mask_adapter, by_layer[layer])
                self._links.append(entry.register_forward_pre_hook(hook))
        self.by_hook_point, self.modules, self.model = layer_hooks, list(model.modules()), model

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            if getattr(module.forward, "is_next_token", False):
                return  # `generate` goes on with the fused step, which needs no scope
            is_inner = self.model not in (None, module) and self.tokens.depth > 0
            if not (is_inner or in_backward()):
                self.catch_up(module, is_decoding(args, kwargs))
        elif self.model is None:
            torch.compiler.disable(self.follow)(module)
        super().enter(module, args, kwargs)

    def catch_up(self, entry: nn.Module, is_decoding: bool) -> None:
        """A call is coming in at `entry`."""
        with self._lock:
            if self.model is None or not (is_decoding and entry in self.tokens.owners):
                self.follow(entry)
            if self.follower:
                self.follower.on_call(is_decoding)

    def follow(self, entry: nn.Module) -> None:
        """Catch up with any change to the model's modules."""
        if list(self.model.modules()) != self.modules:
            self._link(self.tokens, self.by_hook_point)

    def on_train(self) -> None:
        if self.follower:
            with self._lock:
                self.follower.on_train()

    def remove(self) -> None:
        if self.model is not None:
            self.tokens.removed = True
        super().remove()


def _mask_adapter(mask: LayerHook, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return mask.before(args[0], mask.rows(args[0])), *args[1:]


def masks_in(model: nn.Module) -> Iterator[Mask | RuleMask]:
    """Those that act on any of its layers, whichever model they were attached to."""
    for module in model.modules():
        hooked = map(layer_hook_of, module._forward_pre_hooks.values())
        found = (module, *hooked, *layer_hooks_at(module))
        yield from (each for each in found if isinstance(each, Mask | RuleMask))


def holds_masks(model: nn.Module) -> bool:
    """Whether this is a loaded model, a part of one, or has one inside."""
    return any(isinstance(module, Mask) for module in model.modules())


def require_dense(model: nn.Module, action: str) -> None:
    if isinstance(model, nn.Module) and next(masks_in(model), None) is not None:
        cure = "load its checkpoint" if holds_masks(model) else "remove the masks of sparsify first"
        raise InputError(f"{action} starts from the dense model: {cure}")
