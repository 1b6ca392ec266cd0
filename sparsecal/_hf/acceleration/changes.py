"""Detects that a model has changed since an engine was built from it, or has a hook in the way.

The engine shares the weights' memory, so it sees new values in a weight by itself. Every other
change must be detected. That takes thousands of comparisons, so they are written with `map` and
`chain`, whose loops run in C.
"""

from collections.abc import Collection, Iterable
from copy import copy
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from sparsecal._hf.families import patchable_functions
from sparsecal._masking.mask import Mask
from sparsecal._masking.mask_hooks import AttachedMasks
from sparsecal._model.experts import layer_hooks_at
from sparsecal._model.layer_hook import HookCallable, inert
from sparsecal._model.transformers_facts import is_idle_hook, is_transformers_model

# A module keeps its children, parameters and hooks in these dicts.
_REGISTRIES = attrgetter("_modules", "_parameters", "_forward_pre_hooks", "_forward_hooks")
_DTYPE_AND_DEVICE = attrgetter("dtype", "device")


class ChangeDetector:
    """A snapshot of a model's modules, attributes, hooks, thresholds, weight storage and config."""

    def __init__(self, model: Any, modules: Collection[nn.Module], masks: Iterable[Mask]) -> None:
        """Take the snapshot of `modules`, which are those of `model` that the engine replaces."""
        self._model, self._masks = model, list(masks)
        self._experts = [module for module in modules if hasattr(module, "has_gate")]
        self._classes = list({type(module) for module in modules})
        inner = [module for module in modules if module is not model]
        # Some modules change their own attributes as they run, so those are not watched. The fused
        # step reads the rotary embedding's frequencies, and Qwen3.5's offsets, at every call.
        stateless = [m for m in inner if not vars(m).keys() & {"rope_type", "rope_deltas"}]
        registries = [_global_forward_hooks, _global_forward_pre_hooks, model._modules]
        registries += [*map(vars, stateless), *chain(*map(_REGISTRIES, inner))]
        # A view of a dict's values is live, so it shows whatever the dict holds later.
        self._views = [registry.values() for registry in registries]
        self._members = self._current_members()
        self._weights = [m for m in self._members if type(m) is nn.Parameter and not m.is_meta]
        self._old_weights = [weight.detach() for weight in self._weights]
        self._configs = [vars(model.config), vars(model.config.get_text_config())]
        self._old_configs = list(map(_copy_config, self._configs))

    def has_changed(self) -> bool:
        members, weights, old_weights = self._current_members(), self._weights, self._old_weights
        return (
            len(members) != len(self._members)
            or not all(map(is_, members, self._members))
            or list(map(_DTYPE_AND_DEVICE, weights)) != list(map(_DTYPE_AND_DEVICE, old_weights))
            or not all(map(Tensor.is_set_to, weights, old_weights))
            or self._configs != self._old_configs
        )

    def _current_members(self) -> list[Any]:
        """List the objects that must stay the same objects for the engine to stay valid."""
        return [
            *[mask.limits for mask in self._masks],
            *chain.from_iterable(self._views),
            *chain.from_iterable(map(layer_hooks_at, self._experts)),
            *map(attrgetter("forward"), self._classes),
            *patchable_functions(self._model),
        ]


def _copy_config(values: dict[str, Any]) -> dict[str, Any]:
    """Copy a config's values with its lists and dicts, so that an edit inside those shows too."""
    return {key: copy(v) if isinstance(v, list | dict) else v for key, v in values.items()}


def hook_fallback_reason(names: dict[nn.Module, str]) -> str | None:
    """Say which hook would miss its call if the engine replaced these modules, or return None.

    Args:
        names: The name of each module. The model itself has an empty name, and its hooks still run.
    """
    if _global_forward_hooks or _global_forward_pre_hooks:
        return "there is a hook on all modules"
    for module, name in names.items():
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        are_skippable = all(_can_skip(hook, is_transformers_model(module)) for hook in hooks)
        has_only_masks = all(isinstance(hook, Mask) for hook in layer_hooks_at(module))
        if name and not (are_skippable and has_only_masks):
            return f"{name} has a hook"
    return None


def _can_skip(hook: Any, is_on_a_model: bool) -> bool:
    """Say whether nothing is lost if this hook is not called."""
    owner = getattr(hook.func if isinstance(hook, HookCallable) else hook, "__self__", None)
    # The engine applies the masks itself.
    is_masking = isinstance(owner, Mask | AttachedMasks)
    # sparsecal's hooks on an inner model only tell that model's layers about the tokens.
    tracks_tokens = is_on_a_model and isinstance(hook, HookCallable)
    return is_masking or tracks_tokens or hook is inert or is_idle_hook(hook)
