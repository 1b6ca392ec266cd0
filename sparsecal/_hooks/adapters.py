"""Gives a LoRA adapter its layer's masked input, which is all that it gets once it is merged."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsecal._hooks.hook import Hook
from sparsecal._hooks.visitor import Visitor
from sparsecal._model.positions import Positions
from sparsecal._model.sites import Site
from sparsecal._model.wrappers import adapter_entries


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
