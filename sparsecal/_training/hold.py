"""Holds each layer at its sparsity while the model trains."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sparsecal._errors import InputError, name_some, warn
from sparsecal._hooks.hook import Hook
from sparsecal._hooks.mask import build_masks
from sparsecal._model.positions import Positions, in_backward
from sparsecal._model.sites import Site
from sparsecal._model.wrappers import unwrap
from sparsecal._run.plan import Plan
from sparsecal._training.masks import HeldMask, Thresholds, adapter_entries
from sparsecal._training.passes import Passes
from sparsecal._training.ranks import Ranks
from sparsecal._training.resume import Optimizers
from sparsecal._training.steering import Course, Steering
from sparsecal._training.steps import listen, stop_listening

_PASSES_WITHOUT_OPTIMIZER = 16  # after so many with no optimizer's step, each pass is a step
_FLOOR = 2.0**-16  # the least threshold to move from, as a share of the layer's max value


def _check_targets(plan: Plan) -> None:
    if lacking := [rule.layer.name for rule in plan.rules if rule.sparsity is None]:
        raise InputError(
            f"hold needs each layer's sparsity, which bare thresholds lack ({name_some(lacking)}): "
            "pass a result, a run's folder or a plan of one"
        )


class Hold:
    """Counts the zeros of training passes, and moves the thresholds at each optimizer step.

    `masks` are for a Tap. The other hooks are in place inside a `with` block.
    """

    def __init__(
        self, model: nn.Module, sites: Sequence[Site], plan: Plan, positions: Positions
    ) -> None:
        _check_targets(plan)
        if any(site.has_second_rows for site in sites):
            raise InputError("hold cannot move second thresholds: train first, and then round")
        self._model, self._plan, self._positions = unwrap(model), plan, positions
        unmasked = replace(plan, rules=tuple(replace(rule, threshold=0.0) for rule in plan.rules))
        rests = build_masks(sites, unmasked)
        self._layers = [layer for site in rests for layer in site.layers]
        self._device = next(iter(rests)).device

        by_name = {rule.layer.name: rule for rule in plan.rules}
        rules = [by_name.get(layer.name) for layer in self._layers]  # None: a dense expert
        thresholds, targets, largest = np.array(
            [(r.threshold, r.sparsity, r.max_value or 1) if r else (0, 0, 0) for r in rules], float
        ).T
        widths = np.array([layer.in_features for layer in self._layers])
        self._weights = np.array([rule.layer.weights if rule else 0 for rule in rules])
        self._steering = Steering(targets, widths, largest * _FLOOR)
        self._course = self._steering.start(thresholds)

        self._passes = Passes(self._model, Thresholds(thresholds, self._device), self._on_pass)
        self._ranks = Ranks(model)
        self._optimizers = Optimizers(model, by_name, targets)
        self._handles: list[RemovableHandle] = []
        self._adapters: set[nn.Module] = set()
        self._kinds_seen: set[bool] = set()  # True for a training pass, False for any other
        self._shared_passes = 0  # training passes that every rank has made
        self._has_stepped = self._is_inside_step = self._has_other_weights = False

        self.masks: dict[Site, HeldMask] = {}
        places = range(0)
        for site, rest in rests.items():
            places = range(places.stop, places.stop + len(site.layers))
            self.masks[site] = HeldMask(
                places, site.device, rest, self._passes.thresholds, self._passes.is_counting
            )

    def __enter__(self) -> Self:
        listen(self)
        self._handles = self._passes.attach(self._positions.owners)
        self._handles.append(self._model.register_load_state_dict_post_hook(Hook(self._on_load)))
        self._mask_adapters()
        return self

    def __exit__(self, *_: object) -> None:
        self._catch_up()
        stop_listening(self)
        while self._handles:
            self._handles.pop().remove()

    def plan(self) -> Plan:
        self._catch_up(search=not self._has_stepped)
        if not self._course.elements.any():
            return self._plan
        if self._has_other_weights:
            warn(
                "weights were loaded after the last training step, as by load_best_model_at_end, "
                "so the held thresholds may miss their sparsity: calibrate this model"
            )
        names = (layer.name for layer in self._layers)
        now = dict(zip(names, self._course.thresholds.tolist(), strict=True))
        rules = tuple(replace(rule, threshold=now[rule.layer.name]) for rule in self._plan.rules)
        # The run and its fingerprint describe weights that training has left behind.
        return replace(self._plan, rules=rules, fingerprint=None, run=None)

    def achieved_sparsity(self) -> float | None:
        self._catch_up()
        zeros, elements = self._course.zeros, self._course.elements
        if not elements.any():  # before the first step
            zeros, elements = self._counts().cpu().numpy().T
        weights = self._weights * (elements > 0)
        shares = zeros / np.where(elements > 0, elements, 1)
        return float(np.average(shares, weights=weights)) if weights.any() else None

    def _on_load(self, *_: Any) -> None:
        self._has_other_weights = self._has_stepped

    def _on_pass(self, is_training: bool) -> None:
        is_shared = is_training and self._ranks.note_pass()
        if torch.compiler.is_compiling():
            return
        if is_training not in self._kinds_seen:
            self._kinds_seen.add(is_training)
            self._mask_adapters()  # they may have been added after `sparsify`
            self._optimizers.search()
        self._catch_up()
        if is_shared and not (self._has_stepped or self._optimizers.are_known):
            if self._shared_passes >= _PASSES_WITHOUT_OPTIMIZER:
                self._move()
                self._ranks.note_pass()
            self._shared_passes += 1
        self._is_inside_step |= is_training

    def on_step(self, optimizer: Optimizer) -> None:
        if in_backward() or not self._optimizers.includes(optimizer):
            return
        if loaded := self._optimizers.loaded():
            self._take(loaded)
        self._move()
        self._optimizers.save(optimizer, self._course)
        if not (self._has_stepped or self._course.elements.any()):
            warn("no threshold moves while the model is in eval mode: call model.train()")
        self._has_stepped = True

    def _move(self) -> None:
        zeros, elements = self._ranks.summed(self._counts()).cpu().numpy().T
        if elements.any():
            for mask in self.masks.values():
                mask.counts.zero_()
            self._take(self._ranks.agreed(self._steering.moved(self._course, zeros, elements)))
        self._is_inside_step = False

    def _counts(self) -> torch.Tensor:
        """[layers, 2]: the zeros and the elements since the last move."""
        return torch.cat([mask.counts[1:].to(self._device) for mask in self.masks.values()])

    def _catch_up(self, search: bool = False) -> None:
        """Take thresholds that came from elsewhere: a checkpoint, or the other ranks."""
        if self._handles and not self._is_inside_step:
            if search:
                self._optimizers.search()
            if course := self._optimizers.loaded() or self._ranks.missed():
                self._take(course)

    def _take(self, course: Course) -> None:
        self._has_other_weights = False
        self._course, self._passes.latest = course, Thresholds(course.thresholds, self._device)

    def _mask_adapters(self) -> None:
        """An adapter must learn from the masked input, as that is all it gets once it is merged."""
        sites = {site.module: site for site in self.masks if not site.product}
        for layer, entry in adapter_entries(self._model):
            if layer in sites and entry not in self._adapters:
                self._adapters.add(entry)
                self.masks[sites[layer]].adapter_follows = not hasattr(entry, "base_layer")
                hook = Hook(partial(self._mask_entry, sites[layer]))
                self._handles.append(entry.register_forward_pre_hook(hook))

    def _mask_entry(self, site: Site, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, *others = args
        return self.masks[site].for_adapter(x, self._positions.rows(site, x)), *others
