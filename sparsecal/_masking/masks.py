"""Which models have masks on, so that nothing mistakes one of them for dense."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol, Self
from weakref import WeakKeyDictionary, ref

from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsecal._errors import InputError
from sparsecal._masking.mask import Mask
from sparsecal._model.sites import Site, find_sites
from sparsecal._model.tokens import Positions
from sparsecal._model.visitor import Hook, Visitor
from sparsecal._model.wrappers import adapter_entries, unwrap


class Applied(Protocol):
    def remove(self) -> None: ...


# Weak keys and values, so that this table keeps neither a model nor its masks alive.
_APPLIED: WeakKeyDictionary[nn.Module, "ref[Applied]"] = WeakKeyDictionary()


def remember(model: nn.Module, masks: Applied) -> None:
    """Its layers are marked too, so that a part of the model is known to be masked."""
    for module in (unwrap(model), *(site.module for site in find_sites(model))):
        _APPLIED[module] = ref(masks)


def forget(masks: Applied) -> None:
    for module, found in list(_APPLIED.items()):
        if found() is masks:
            del _APPLIED[module]


def applied_to(model: nn.Module) -> Applied | None:
    """The `sparsify` that is on this model, on a part of it, or on a model that holds it."""
    found = (_APPLIED[module]() for module in model.modules() if module in _APPLIED)
    return next(filter(None, found), None)


def holds_masks(model: nn.Module) -> bool:
    """Whether this is a loaded model, a part of one, or has one inside."""
    return any(isinstance(module, Mask) for module in model.modules())


def require_dense(model: nn.Module, action: str) -> None:
    if isinstance(model, nn.Module) and (holds_masks(model) or applied_to(model)):
        cure = "load its checkpoint" if holds_masks(model) else "remove the masks of sparsify first"
        raise InputError(f"{action} starts from the dense model: {cure}")


class AdapterMasks:
    """Its hooks last until the end of a `with` block."""

    def __init__(self, masks: Mapping[Site, Visitor], positions: Positions) -> None:
        self._masks, self._positions = masks, positions
        self._handles: dict[nn.Module, RemovableHandle] = {}

    def attach(self, model: nn.Module) -> None:
        """To any of the model's adapters that have no hook yet."""
        sites = {site.module: site for site in self._masks if not site.product}
        for layer, entry in adapter_entries(model):
            if layer in sites and entry not in self._handles:
                hook = Hook(partial(self._mask, sites[layer]))
                self._handles[entry] = entry.register_forward_pre_hook(hook)

    def _mask(self, site: Site, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, *others = args
        return self._masks[site].before(x, self._positions.rows(site, x)), *others

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
