"""Notices when a model is no longer the one that an engine was made from.

The engine shares the weights' memory, so it sees new values by itself. Anything else must be
noticed. That takes thousands of checks, so they are written as loops that run in C.
"""

from collections.abc import Collection, Iterable
from copy import copy
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from sparsecal._hf.families import functions_of
from sparsecal._masking.mask import Mask
from sparsecal._masking.mask_hooks import AttachedMasks
from sparsecal._model.experts import layer_hooks_at
from sparsecal._model.layer_hook import HookCallable, inert
from sparsecal._model.transformers_facts import is_idle_hook, is_transformers_model

_REGISTRIES = attrgetter("_modules", "_parameters", "_forward_pre_hooks", "_forward_hooks")
_KIND = attrgetter("dtype", "device")


class ChangeDetector:
    def __init__(self, model: Any, modules: Collection[nn.Module], masks: Iterable[Mask]) -> None:
        self._model, self._masks = model, list(masks)
        self._experts = [module for module in modules if hasattr(module, "has_gate")]
        self._classes = list({type(module) for module in modules})
        # RoPE's module is called and not copied, and it changes itself as it runs.
        inner = [m for m in modules if m is not model and "rope_type" not in vars(m)]
        tables = [_global_forward_hooks, _global_forward_pre_hooks, model._modules]
        tables += [*map(vars, inner), *chain(*map(_REGISTRIES, inner))]
        self._views = [table.values() for table in tables]
        self._members = self._current_members()
        self._weights = [
            each for each in self._members if type(each) is nn.Parameter and not each.is_meta
        ]
        self._memory = [each.detach() for each in self._weights]
        self._configs = [vars(model.config), vars(model.config.get_text_config())]
        self._settings = [{key: _kept(v) for key, v in each.items()} for each in self._configs]

    def has_changed(self) -> bool:
        members = self._current_members()
        return (
            len(members) != len(self._members)
            or not all(map(is_, members, self._members))
            or list(map(_KIND, self._weights)) != list(map(_KIND, self._memory))
            or not all(map(Tensor.is_set_to, self._weights, self._memory))
            or self._configs != self._settings
        )

    def _current_members(self) -> list[Any]:
        return [
            *[mask.limits for mask in self._masks],
            *chain.from_iterable(self._views),
            *chain.from_iterable(map(layer_hooks_at, self._experts)),
            *map(attrgetter("forward"), self._classes),
            *functions_of(self._model),
        ]


def _kept(value: Any) -> Any:
    return copy(value) if isinstance(value, list | dict) else value


def missed_hook(names: dict[nn.Module, str]) -> str | None:
    """Which hook inside a model would miss its call, if the engine did these modules' work."""
    if _global_forward_hooks or _global_forward_pre_hooks:
        return "there is a hook on all modules"
    for module, name in names.items():
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        is_missed = any(not _is_harmless(hook, is_transformers_model(module)) for hook in hooks)
        if name and (
            is_missed or not all(isinstance(each, Mask) for each in layer_hooks_at(module))
        ):
            return f"{name} has a hook"
    return None


def _is_harmless(hook: Any, is_on_a_model: bool) -> bool:
    """Whether nothing is lost if this hook is not called."""
    owner = getattr(hook.func if isinstance(hook, HookCallable) else hook, "__self__", None)
    # The engine applies the masks. Ours on an inner model only tell its layers about the tokens.
    is_ours = isinstance(owner, Mask | AttachedMasks) or (
        is_on_a_model and isinstance(hook, HookCallable)
    )
    return is_ours or hook is inert or is_idle_hook(hook)
