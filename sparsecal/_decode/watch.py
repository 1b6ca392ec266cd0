"""Notices when a model is no longer what a kernel was told that it is.

A kernel holds addresses, so it sees new values in the same memory by itself. Anything else must be
noticed. That takes several hundred checks, so they are written as loops that run in C.
"""

from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from sparsecal._hooks.hook import inert
from sparsecal._transformers.models import is_idle_hook

_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")


def view_of(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """Which memory a tensor reads, and how."""
    if tensor is None or tensor.layout is not torch.strided:
        return None
    return tensor.data_ptr(), tensor.stride(), _SHAPE_AND_DTYPE(tensor), tensor.is_neg()


class Watch:
    """Watches the modules and weights inside a model, which a fused step bypasses."""

    def __init__(self, model: nn.Module, tensors: list[Tensor]) -> None:
        self._model = model
        self._inner = {module: name for name, module in model.named_modules() if name}
        self._tensors = tensors
        # Kept, so that no other tensor can come to lie at their addresses.
        self._memory = [tensor.detach() for tensor in tensors]
        held = set(map(id, tensors))
        registries = (
            each
            for module in model.modules()
            for each in (module._modules, module._parameters, module._buffers)
            if each is module._modules or held & set(map(id, each.values()))
        )
        self._registries = [each.values() for each in registries if each]  # live views
        self._attributes = [vars(module) for module in self._inner]
        self._hooks = [
            *(m._forward_pre_hooks for m in self._inner),
            *(m._forward_hooks for m in self._inner),
        ]
        self._members, self._views = self._current_members(), self._current_views()
        self._harmless_hooks: list[int] = []

    def covers(self, module: nn.Module) -> bool:
        return module is self._model or module in self._inner

    def change(self) -> str | None:
        """What has been replaced since the start, or None."""
        members = self._current_members()
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return "a module, a parameter or a forward has been replaced"
        if self._current_views() != self._views:
            return "a weight has been cast, moved or replaced"
        return None

    def hook(self) -> str | None:
        """Which hook would miss its call, or None."""
        if _global_forward_hooks or _global_forward_pre_hooks:
            return "there is a hook on all modules"
        hooks = list(chain.from_iterable(filter(None, self._hooks)))
        if hooks != self._harmless_hooks:
            if name := self._hooked_module():
                return f"{name} has a hook"
            self._harmless_hooks = hooks
        return None

    def _current_members(self) -> list[Any]:
        forwards = map(dict.get, self._attributes, repeat("forward"))
        return [*chain.from_iterable(self._registries), *forwards]

    def _current_views(self) -> list[Any]:
        tensors = self._tensors
        return [
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.is_set_to, tensors, self._memory),
            *map(attrgetter("dtype"), tensors),
        ]

    def _hooked_module(self) -> str | None:
        for module, name in self._inner.items():
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                if not _is_harmless(hook, module is self._model.base_model):
                    return name
        return None


def _is_harmless(hook: Any, is_on_base_model: bool) -> bool:
    """Whether nothing is lost if this hook is not called."""
    is_ours = (getattr(hook, "__module__", None) or "").startswith("sparsecal.")
    return (
        # Ours on the base model only tell the layers inside it where the tokens stand.
        (is_on_base_model and is_ours)
        or getattr(getattr(hook, "__self__", None), "is_in_kernel", False)  # a mask's own
        or hook is inert
        or is_idle_hook(hook)
    )
