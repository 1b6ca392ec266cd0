"""Attaches masks to a model, and finds the masks that a model has.

`sparsify`, scoring, calibration and loaded models all attach their masks through `AttachedMasks`.
"""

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
    """An object that must be told what a masked model is about to do, such as the kernel switch."""

    def on_call(self, is_decoding: bool) -> None:
        """Prepare for a forward call, which may be one that decodes a single token."""

    def on_train(self) -> None:
        """Prepare for training mode."""


class AttachedMasks(AttachedHooks):
    """Masks on a model. They adapt when the model gets PEFT adapters or other new modules.

    Attributes:
        model: The masked model. It is None in a copy of a loaded model, until the first call.
        modules: The model's modules when the masks were last linked, to notice changes by.
        by_hook_point: The mask of each hook point.
        follower: The listener that is told of each forward call and of training mode, if any.
        tokens_at_last_layer: How many tokens the last masked layer got, which decides its kernel.
        sparsified: The `Sparsified` that attached the masks. This reference keeps it alive for as
            long as the model lives.
    """

    model: Any = None
    follower: MaskListener | None = None
    tokens_at_last_layer = 0
    sparsified: Any = None

    def __init__(
        self, model: nn.Module, masks: Mapping[HookPoint, LayerHook], dense_prefix: DensePrefix
    ) -> None:
        """Attach the masks.

        Args:
            model: The model that the hook points belong to.
            masks: The mask for each hook point.
            dense_prefix: How many tokens at the start of each sequence stay dense, or "prompt".
        """
        self.dense_prefix, self._lock = dense_prefix, threading.RLock()
        super().__init__(TokenTracker(model, dense_prefix), masks)

    def _link(self, tokens: TokenTracker, hooks: Mapping[HookPoint, Any]) -> None:
        """Connect each mask to the tracker, and mask the inputs of any PEFT adapters too."""
        super()._link(tokens, hooks)
        model = next(iter(tokens.owners))
        for mask in hooks.values():
            vars(mask)["owner"] = self
        # A LoRA adapter gets its layer's masked input, as it will once it is merged.
        by_layer = {point.module: mask for point, mask in hooks.items() if not point.projection}
        for layer, entry in adapter_entries(model):
            if layer in by_layer:
                hook = HookCallable(_mask_adapter_input, by_layer[layer])
                self._links.append(entry.register_forward_pre_hook(hook))
        self.by_hook_point, self.modules, self.model = hooks, list(model.modules()), model

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            if getattr(module.forward, "is_next_token", False):
                return  # `generate` continues with the fused step, which needs no scope.
            is_inner = self.model not in (None, module) and self.tokens.depth > 0
            if not (is_inner or in_backward()):
                self.catch_up(module, is_decoding(args, kwargs))
        elif self.model is None:
            torch.compiler.disable(self.follow)(module)
        super().enter(module, args, kwargs)

    def catch_up(self, entry: nn.Module, is_decoding: bool) -> None:
        """Adapt to any change of the model before a forward call, and tell the listener.

        Args:
            entry: The module that is being called: the model, or a part of it.
            is_decoding: Whether the call decodes one token. Such a call skips the check for
                changed modules, which would slow down every token.
        """
        with self._lock:
            if self.model is None or not (is_decoding and entry in self.tokens.owners):
                self.follow(entry)
            if self.follower:
                self.follower.on_call(is_decoding)

    def follow(self, entry: nn.Module) -> None:
        """Link the masks again if the model's modules have changed.

        Args:
            entry: The module that is being called. A subclass may find its model through it.
        """
        if list(self.model.modules()) != self.modules:
            self._link(self.tokens, self.by_hook_point)

    def on_train(self) -> None:
        """Tell the listener that the model is going into training mode."""
        if self.follower:
            with self._lock:
                self.follower.on_train()

    def remove(self) -> None:
        if self.model is not None:
            self.tokens.masks_removed = True
        super().remove()


def _mask_adapter_input(mask: LayerHook, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return mask.before(args[0], mask.rows(args[0])), *args[1:]


def masks_in(model: nn.Module) -> Iterator[Mask | RuleMask]:
    """Find the masks that act on any of a model's layers.

    Args:
        model: Any module. It may be only a part of the model that the masks were attached to.

    Yields:
        The masks. A loaded model's mask is both a module and a hook, so it comes twice.
    """
    for module in model.modules():
        hooks = map(layer_hook_of, module._forward_pre_hooks.values())
        candidates = (module, *hooks, *layer_hooks_at(module))
        yield from (mask for mask in candidates if isinstance(mask, Mask | RuleMask))


def holds_masks(model: nn.Module) -> bool:
    """Say whether a module has masks as submodules, as a model from `load_model` does.

    Args:
        model: Any module. A part of a loaded model counts, and so does a wrapper around one.
    """
    return any(isinstance(module, Mask) for module in model.modules())


def require_dense(model: nn.Module, action: str) -> None:
    """Refuse a model that has masks on.

    Args:
        model: The user's model.
        action: What needs the dense model, as the subject of the message, such as "scoring".

    Raises:
        InputError: If any mask acts on the model.
    """
    if isinstance(model, nn.Module) and next(masks_in(model), None) is not None:
        cure = "load its checkpoint" if holds_masks(model) else "remove the masks of sparsify first"
        raise InputError(f"{action} starts from the dense model: {cure}")
