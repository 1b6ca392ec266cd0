"""Notices when a model is no longer what a kernel was told that it is.

A kernel holds addresses, so it sees new values in the same memory by itself. Anything else must be
noticed. That takes several hundred checks, so they are written as loops that run in C.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from sparsecal._masking.mask import Mask
from sparsecal._model.experts import visitors_at
from sparsecal._model.transformers import is_idle_hook, is_transformers_model
from sparsecal._model.visitor import inert

_KIND = attrgetter("dtype", "layout", "device")
_ADDRESS = Tensor.data_ptr


class Memory:
    """Which memory some tensors read, and how. No other tensor can come to lie there."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = [each.detach() for each in tensors]
        self._kinds, self._addresses = list(map(_KIND, tensors)), list(map(_ADDRESS, tensors))

    def is_read_by(self, tensors: Sequence[Any]) -> bool:
        return (
            not any(map(is_, tensors, repeat(None)))
            and list(map(_KIND, tensors)) == self._kinds
            and list(map(_ADDRESS, tensors)) == self._addresses
            and all(map(Tensor.is_set_to, tensors, self.tensors))
        )


def held_tensors(model: nn.Module) -> list[Tensor]:
    """All whose address a kernel may hold. It holds no float buffer, and RoPE replaces its own."""
    buffers = (each for each in model.buffers() if not each.is_floating_point())
    found = chain(model.parameters(), buffers)
    return [each for each in found if not each.is_meta and each.layout is torch.strided]


class Settings:
    """Watches the plain values and the functions that decide what a model computes."""

    def __init__(
        self, model: Any, modules: Collection[nn.Module], functions: Callable[[Any], list[Any]]
    ) -> None:
        self._model, self._functions = model, functions
        self._classes = list({type(module) for module in modules})
        self._configs = [vars(model.config), vars(model.config.get_text_config())]
        places = [
            (vars(module), name)
            for module in modules
            # A step does not copy these: it calls RoPE's module, and masks have their own watch.
            if not (isinstance(module, Mask) or "rope_type" in vars(module))
            for name, value in vars(module).items()
            if isinstance(value, int | float | None) and name != "training" and name[0] != "_"
        ]
        self._holders, self._names = zip(*places, strict=True)
        self._values = self._current()
        self._stored = [
            {key: _kept(value) for key, value in each.items()} for each in self._configs
        ]

    def have_changed(self) -> bool:
        return self._current() != self._values or self._configs != self._stored

    def _current(self) -> list[Any]:
        forwards = map(attrgetter("forward"), self._classes)
        return [
            *map(dict.get, self._holders, self._names),
            *forwards,
            *self._functions(self._model),
        ]


def _kept(value: Any) -> Any:
    return copy(value) if isinstance(value, list | dict) else value


class Watch:
    """Watches the modules and weights inside a model, which a fused step bypasses."""

    def __init__(
        self, model: nn.Module, tensors: list[Tensor], names: Mapping[nn.Module, str] | None = None
    ) -> None:
        """`names` has the modules whose hooks and forwards matter. By default, all do."""
        names = names or {module: name for name, module in model.named_modules()}
        self._model = model
        self._inner = {module: name for module, name in names.items() if name}
        self._experts = [module for module, name in names.items() if name.endswith(".experts")]
        self._tensors, self._memory = tensors, Memory(tensors)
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
        self._members = self._current_members()
        self._harmless_hooks: list[int] = []

    def covers(self, module: nn.Module) -> bool:
        return module is self._model or module in self._inner

    def change(self) -> str | None:
        """What has been replaced since the start, or None."""
        members = self._current_members()
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return "a module, a parameter or a forward has been replaced"
        if not self._memory.is_read_by(self._tensors):
            return "a weight has been cast, moved or replaced"
        return None

    def hook(self) -> str | None:
        """Which hook would miss its call, or None."""
        if _global_forward_hooks or _global_forward_pre_hooks:
            return "there is a hook on all modules"
        for module in self._experts:
            if not all(isinstance(each, Mask) for each in visitors_at(module)):
                return f"{self._inner[module]} has a hook"
        hooks = list(chain.from_iterable(filter(None, self._hooks)))
        if hooks != self._harmless_hooks:
            if name := self._hooked_module():
                return f"{name} has a hook"
            self._harmless_hooks = hooks
        return None

    def _current_members(self) -> list[Any]:
        forwards = map(dict.get, self._attributes, repeat("forward"))
        return [*chain.from_iterable(self._registries), *forwards]

    def _hooked_module(self) -> str | None:
        for module, name in self._inner.items():
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                if not _is_harmless(hook, is_transformers_model(module)):
                    return name
        return None


def _is_harmless(hook: Any, is_on_a_model: bool) -> bool:
    """Whether nothing is lost if this hook is not called."""
    is_ours = (getattr(hook, "__module__", None) or "").startswith("sparsecal.")
    return (
        # Ours on an inner model only tell the layers inside it where the tokens stand.
        (is_on_a_model and is_ours)
        or getattr(hook, "only_opens_scopes", False)
        or getattr(getattr(hook, "__self__", None), "is_in_kernel", False)  # a mask's own
        or hook is inert
        or is_idle_hook(hook)
    )
