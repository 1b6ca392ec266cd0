"""Holds each layer at its sparsity while the model trains."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsecal._errors import InputError, warn
from sparsecal._masking.controller import ControllerState, ThresholdController
from sparsecal._masking.mask import Mask
from sparsecal._masking.training_state import Optimizers, Ranks
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.layer_hook import HookCallable
from sparsecal._model.tokens import RowInfo, TokenTracker, in_backward, on_backward
from sparsecal._model.wrappers import unwrap
from sparsecal._run.plan import Plan
from sparsecal._utils import name_some


class _TrainingHooks(AttachedHooks):
    """Counts zeros, and tells a `Hold` where each outermost forward call begins and ends."""

    def __init__(self, hold: "Hold", tokens: TokenTracker) -> None:
        self._hold = hold
        super().__init__(tokens, hold.counters)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().enter(module, args, kwargs)
        if self.tokens.depth == 1 and not in_backward():
            self._hold.on_call()

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        is_outermost = self.tokens.depth == 1 and not in_backward()
        super().leave(module, args, output)
        if is_outermost and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            on_backward(output, self._hold.replay())


_PASSES_WITHOUT_OPTIMIZER = 16  # after so many with no optimizer's step, each pass is a step
_FLOOR = 2.0**-16  # the least threshold to move from, as a share of the layer's max value


def _check_targets(plan: Plan) -> None:
    if lacking := [rule.layer.name for rule in plan.rules if rule.sparsity is None]:
        raise InputError(
            f"hold needs each layer's sparsity, which bare thresholds lack ({name_some(lacking)}): "
            "pass a result, a run's folder or a plan of one"
        )


class Hold:
    """Counts the zeros of training passes, and moves the masks' thresholds at each optimizer step.

    Its hooks are in place inside a `with` block.
    """

    def __init__(self, model: nn.Module, masks: Mapping[HookPoint, Mask], plan: Plan) -> None:
        _check_targets(plan)
        if any(hook_point.has_residual_rows for hook_point in masks):
            raise InputError("hold cannot move second thresholds: train first, and then round")
        self._model, self._masks, self._plan = unwrap(model), masks, plan
        self._tokens = TokenTracker(model, plan.dense_prefix)
        self._layers = [layer for hook_point in masks for layer in hook_point.layers]

        by_name = {rule.layer.name: rule for rule in plan.rules}
        rules = [by_name.get(layer.name) for layer in self._layers]  # None: a dense expert
        thresholds, targets, largest = np.array(
            [(r.threshold, r.sparsity, r.max_value or 1) if r else (0, 0, 0) for r in rules], float
        ).T
        widths = np.array([layer.in_features for layer in self._layers])
        self._weights = np.array([rule.layer.weights if rule else 0 for rule in rules])
        self._steering = ThresholdController(targets, widths, largest * _FLOOR)
        self._course = self._steering.start(thresholds)
        self._shown = thresholds  # those that the masks were last given

        self._thread = threading.local()  # It says whether the open forward call is training.
        self.counters = {
            hook_point: ZeroCounter(hook_point, self._if_training) for hook_point in masks
        }
        self._ranks = Ranks(model)
        self._optimizers = Optimizers(model, by_name, targets)
        self._undo = ExitStack()
        self._shared_passes = 0  # training passes that every rank has made
        self._probe: float | None = None  # see `_is_accumulating`
        self._is_on = self._has_stepped = self._is_inside_step = False
        # Whether weights have been loaded since the last step, and whether thresholds have.
        self._has_other_weights = self._has_their_thresholds = False

    def __enter__(self) -> Self:
        self._undo.enter_context(self._optimizers.listening(self))
        self._undo.enter_context(_TrainingHooks(self, self._tokens))
        self._undo.enter_context(
            self._model.register_load_state_dict_pre_hook(HookCallable(self._on_load))
        )
        for mask in self._masks.values():
            mask.is_training = True
            self._undo.callback(setattr, mask, "is_training", False)
        self._is_on = True
        return self

    def __exit__(self, *_: object) -> None:
        self._catch_up()
        self._show(self._course.thresholds)
        if self._has_stepped:
            self._warn_if_stale()
        self._is_on = False
        self._undo.close()

    def plan(self) -> Plan:
        self._optimizers.find()
        self._catch_up()
        if not (self._course.elements.any() or self._has_their_thresholds):
            return self._plan
        self._warn_if_stale()
        names = (layer.name for layer in self._layers)
        now = dict(zip(names, self._course.thresholds.tolist(), strict=True))
        rules = tuple(replace(rule, threshold=now[rule.layer.name]) for rule in self._plan.rules)
        # The run and its fingerprint describe weights that training has left behind.
        return replace(self._plan, rules=rules, fingerprint=None, run=None)

    def achieved_sparsity(self) -> float | None:
        self._catch_up()
        zeros, elements = self._course.zeros, self._course.elements
        if not elements.any():  # before the first step
            zeros, elements = self._counts().cpu().numpy()
        weights = self._weights * (elements > 0)
        shares = zeros / np.where(elements > 0, elements, 1)
        return float(np.average(shares, weights=weights)) if weights.any() else None

    def _on_load(self, _: nn.Module, state: Mapping[str, Any], *__: Any) -> None:
        self._optimizers.find()  # their state is usually loaded next
        self._has_other_weights = True
        # A state that has no thresholds has been filled with the masks' own.
        own = {mask.thresholds.data_ptr() for mask in self._masks.values()}
        given = (each.data_ptr() for key, each in state.items() if key.endswith("_mask.thresholds"))
        self._has_their_thresholds |= not own.issuperset(given)

    def _warn_if_stale(self) -> None:
        if self._has_other_weights and not self._has_their_thresholds:
            warn(
                "weights were loaded without their held thresholds, as by load_best_model_at_end "
                "or after save_only_model, so the masks may miss their sparsity: train on, or "
                "calibrate this model"
            )

    def _is_training(self) -> bool:
        return self._model.training and torch.is_grad_enabled()

    def _if_training(self, x: Tensor, _: RowInfo) -> Tensor | None:
        # Reentrant checkpointing turns gradients off inside a call, so its beginning decides.
        is_training = self._thread.is_training if self._tokens.depth else self._is_training()
        return x if is_training and not in_backward() else None

    def on_call(self) -> None:
        self._thread.is_training = is_training = self._is_training()
        is_shared = is_training and self._ranks.note_pass()
        if torch.compiler.is_compiling():
            return
        if is_training:
            self._optimizers.find(is_last=True)
        self._catch_up()
        self._show(self._course.thresholds)
        if is_shared and not (self._has_stepped or self._is_accumulating()):
            if self._shared_passes >= _PASSES_WITHOUT_OPTIMIZER:
                self._move()
                self._ranks.note_pass()
            self._shared_passes += 1
        self._is_inside_step |= is_training

    def _is_accumulating(self) -> bool:
        """Whether gradients wait for a step: there are some, and their weight has not moved."""
        waiting = [each for each in self._model.parameters() if each.grad is not None]
        before, self._probe = self._probe, waiting[-1].detach().sum().item() if waiting else None
        return self._probe is not None and self._probe == before

    def on_state_loaded(self, optimizer: Optimizer) -> None:
        if course := self._optimizers.loaded(optimizer):
            self._take(course)
            self._has_their_thresholds = True

    def on_step(self, optimizer: Optimizer) -> None:
        if in_backward() or not self._optimizers.includes(optimizer):
            return
        self.on_state_loaded(optimizer)  # it may have been made after the first pass
        self._warn_if_stale()
        self._move()
        self._optimizers.save(optimizer, self._course)
        if not (self._has_stepped or self._course.elements.any()):
            warn("no threshold moves while the model is in eval mode: call model.train()")
        self._has_stepped = True

    def _move(self) -> None:
        self._read_masks()
        zeros, elements = self._ranks.summed(self._counts()).cpu().numpy()
        if elements.any():
            for counter in self.counters.values():
                counter.reset()
            self._take(self._ranks.agreed(self._steering.moved(self._course, zeros, elements)))
            self._has_other_weights = self._has_their_thresholds = False
        self._is_inside_step = False

    def _counts(self) -> Tensor:
        """[2, layers]: the zeros and the elements since the last move."""
        device = next(iter(self._masks)).device
        return torch.cat([each.totals.to(device) for each in self.counters.values()], 1)

    def _catch_up(self) -> None:
        """Take thresholds that came from elsewhere: a checkpoint, or the other ranks."""
        if self._is_on:
            self._read_masks()
            if not self._is_inside_step and (course := self._ranks.missed()):
                self._take(course)

    def _read_masks(self) -> None:
        """A loaded model's thresholds are its own state, which a checkpoint may have set."""
        found = np.nan_to_num([t for mask in self._masks.values() for t in mask.limits.thresholds])
        if not np.array_equal(found, self._shown):
            self._course, self._shown = self._course._replace(thresholds=found), found
            self._has_their_thresholds = True

    def _take(self, course: ControllerState) -> None:
        self._course = course
        self._show(course.thresholds)

    def _show(self, thresholds: np.ndarray) -> None:
        if thresholds is not self._shown:
            self._shown, ends = (
                thresholds,
                np.cumsum([len(hook_point.layers) for hook_point in self._masks]),
            )
            parts = np.split(np.where(self._weights > 0, thresholds, np.nan), ends[:-1])
            for mask, own in zip(self._masks.values(), parts, strict=True):
                mask.set_thresholds(own)

    def replay(self) -> Callable[[Tensor], None]:
        """Gradient checkpointing must repeat a pass with the thresholds that it had."""
        thresholds = self._shown
        return lambda _: self._show(thresholds) if self._is_on else None
