"""Implements `sparsify(hold=True)`, which adapts the thresholds while a model trains.

The zeros behind each mask are counted during training. At each optimizer step, controller.py moves
the thresholds so that every layer keeps its sparsity.
"""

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

# A loop may update its weights by hand. After this many training calls without any optimizer step,
# each further call counts as a step.
_CALLS_WITHOUT_OPTIMIZER = 16
# A threshold of 0 starts to rise from this fraction of its layer's max value.
_FLOOR = 2.0**-16


class _TrainingHooks(AttachedHooks):
    """Hooks that count zeros, and tell a `Hold` where each outermost call begins and ends."""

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
            on_backward(output, self._hold.threshold_restorer())


class Hold:
    """Counts the zeros of training calls, and moves the masks' thresholds at each optimizer step.

    Its hooks are in place inside a `with` block.

    Attributes:
        counters: For each mask, the count of zeros since the thresholds last moved.
    """

    def __init__(self, model: nn.Module, masks: Mapping[HookPoint, Mask], plan: Plan) -> None:
        """Prepare to adapt the thresholds. This attaches nothing.

        Args:
            model: The model that will be trained.
            masks: The masks that `plan` gives, by hook point.
            plan: The starting thresholds, and the sparsity that each layer should keep.

        Raises:
            InputError: If a layer has no sparsity in the plan, or has residual rows.
        """
        if lacking := [entry.layer.name for entry in plan.rules if entry.sparsity is None]:
            raise InputError(
                "hold needs each layer's sparsity, which bare thresholds lack "
                f"({name_some(lacking)}): pass a result, a run's folder or a plan of one"
            )
        if any(point.has_residual_rows for point in masks):
            raise InputError("hold cannot train with residual rows: train first, and then quantize")
        self._model, self._masks, self._plan = unwrap(model), masks, plan
        self._tokens = TokenTracker(model, plan.dense_prefix)
        self._layers = [layer for point in masks for layer in point.layers]

        by_name = {entry.layer.name: entry for entry in plan.rules}
        # A fused expert that stays dense has no entry in the plan, and gets a weight count of 0.
        entries = [by_name.get(layer.name) for layer in self._layers]
        rows = [(e.threshold, e.sparsity, e.max_value or 1) if e else (0, 0, 0) for e in entries]
        thresholds, targets, max_values = np.array(rows, float).T
        in_features = np.array([layer.in_features for layer in self._layers])
        self._weight_counts = np.array([entry.layer.weights if entry else 0 for entry in entries])
        self._controller = ThresholdController(targets, in_features, max_values * _FLOOR)
        self._state = ControllerState(thresholds, *np.zeros((4, len(thresholds))))
        # These are the thresholds that the masks were last given.
        self._applied = thresholds

        # Its `is_training` says whether the thread's open forward call is a training call.
        self._thread = threading.local()
        self.counters = {point: ZeroCounter(point, self._training_input) for point in masks}
        self._ranks, self._optimizers = Ranks(model), Optimizers(model, by_name, targets)
        self._undo = ExitStack()
        # This counts the training calls that every rank has made, until an optimizer steps.
        self._synced_calls = 0
        self._last_weight_sum: float | None = None
        self._is_active = self._has_stepped = self._is_inside_step = False
        # These say whether weights, and whether thresholds, have been loaded since the last step.
        self._loaded_weights = self._loaded_thresholds = False

    def __enter__(self) -> Self:
        self._undo.enter_context(self._optimizers.listening(self))
        self._undo.enter_context(_TrainingHooks(self, self._tokens))
        on_load = HookCallable(self._on_weights_loaded)
        self._undo.enter_context(self._model.register_load_state_dict_pre_hook(on_load))
        for mask in self._masks.values():
            mask.straight_through = True
            self._undo.callback(setattr, mask, "straight_through", False)
        self._is_active = True
        return self

    def __exit__(self, *_: object) -> None:
        self._catch_up()
        self._apply(self._state.thresholds)
        if self._has_stepped:
            self._warn_if_stale()
        self._is_active = False
        self._undo.close()

    def plan(self) -> Plan:
        """Return the plan with the thresholds that training has reached."""
        self._optimizers.find()
        self._catch_up()
        if not (self._state.elements.any() or self._loaded_thresholds):
            return self._plan
        self._warn_if_stale()
        names = (layer.name for layer in self._layers)
        thresholds = dict(zip(names, self._state.thresholds.tolist(), strict=True))
        entries = tuple(replace(e, threshold=thresholds[e.layer.name]) for e in self._plan.rules)
        # The run and its fingerprint describe the weights from before training.
        return replace(self._plan, rules=entries, fingerprint=None, run=None)

    def achieved_sparsity(self) -> float | None:
        """Return the recent sparsity, averaged by weight count, or None before any training."""
        self._catch_up()
        zeros, elements = self._state.zeros, self._state.elements
        if not elements.any():
            # Before the first step, only the counters have seen any inputs.
            zeros, elements = self._counts().cpu().numpy()
        weights = np.where(elements > 0, self._weight_counts, 0)
        sparsities = zeros / np.where(elements > 0, elements, 1)
        return float(np.average(sparsities, weights=weights)) if weights.any() else None

    def _on_weights_loaded(self, _: nn.Module, state: Mapping[str, Any], *__: Any) -> None:
        # The optimizer's state is usually loaded next, so the optimizer must be found before that.
        self._optimizers.find()
        self._loaded_weights = True
        # A loaded model fills a state dict that has no thresholds with its masks' own tensors, so
        # only other tensors are thresholds from a checkpoint.
        current = {mask.thresholds.data_ptr() for mask in self._masks.values()}
        loaded = (state[key].data_ptr() for key in state if key.endswith("_mask.thresholds"))
        self._loaded_thresholds |= not current.issuperset(loaded)

    def _warn_if_stale(self) -> None:
        if self._loaded_weights and not self._loaded_thresholds:
            warn(
                "weights were loaded without their held thresholds, as by load_best_model_at_end "
                "or after save_only_model, so the masks may miss their sparsity: train on, or "
                "calibrate this model"
            )

    def _is_training(self) -> bool:
        return self._model.training and torch.is_grad_enabled()

    def _training_input(self, x: Tensor, _: RowInfo) -> Tensor | None:
        """Return x if its zeros should be counted, which they are once for each training call."""
        # Reentrant checkpointing turns gradients off inside a call, so the call's start decides.
        is_training = self._thread.is_training if self._tokens.depth else self._is_training()
        return x if is_training and not in_backward() else None

    def on_call(self) -> None:
        """Bring the masks up to date at the start of an outermost forward call."""
        self._thread.is_training = is_training = self._is_training()
        is_synced = is_training and self._ranks.note_call()
        if torch.compiler.is_compiling():
            return
        if is_training:
            self._optimizers.find(is_last=True)
        self._catch_up()
        self._apply(self._state.thresholds)
        if is_synced and not (self._has_stepped or self._is_accumulating()):
            if self._synced_calls >= _CALLS_WITHOUT_OPTIMIZER:
                self._update_thresholds()
                # The update has cleared the note of this call, which belongs to the next step.
                self._ranks.note_call()
            self._synced_calls += 1
        self._is_inside_step |= is_training

    def _is_accumulating(self) -> bool:
        """Say whether gradients await a step, since a weight that has one has not changed."""
        weights = [weight for weight in self._model.parameters() if weight.grad is not None]
        weight_sum = weights[-1].detach().sum().item() if weights else None
        previous, self._last_weight_sum = self._last_weight_sum, weight_sum
        return weight_sum is not None and weight_sum == previous

    def on_state_loaded(self, optimizer: Optimizer) -> None:
        """Adopt the thresholds from an optimizer checkpoint that has just been loaded, if any."""
        if state := self._optimizers.loaded_state(optimizer):
            self._set_state(state)
            self._loaded_thresholds = True

    def on_step(self, optimizer: Optimizer) -> None:
        """Move the thresholds after a step of an optimizer that trains this model."""
        if in_backward() or not self._optimizers.includes(optimizer):
            return
        # An optimizer that was created after the first training call has no hook for its loading.
        self.on_state_loaded(optimizer)
        self._warn_if_stale()
        self._update_thresholds()
        self._optimizers.save(optimizer, self._state)
        if not (self._has_stepped or self._state.elements.any()):
            warn("no threshold moves while the model is in eval mode: call model.train()")
        self._has_stepped = True

    def _update_thresholds(self) -> None:
        """Take one step of the controller, with the counts of all ranks."""
        self._read_masks()
        zeros, elements = self._ranks.sum_counts(self._counts()).cpu().numpy()
        if elements.any():
            for counter in self.counters.values():
                counter.reset()
            proposed = self._controller.step(self._state, zeros, elements)
            self._set_state(self._ranks.agree_on(proposed))
            self._loaded_weights = self._loaded_thresholds = False
        self._is_inside_step = False

    def _counts(self) -> Tensor:
        """Return the zeros and the elements since the thresholds last moved, as [2, layers]."""
        device = next(iter(self._masks)).device
        return torch.cat([counter.totals.to(device) for counter in self.counters.values()], 1)

    def _catch_up(self) -> None:
        """Adopt any thresholds that came from a checkpoint or from the other ranks."""
        if self._is_active:
            self._read_masks()
            if not self._is_inside_step and (state := self._ranks.missed_state()):
                self._set_state(state)

    def _read_masks(self) -> None:
        """Adopt any thresholds that `load_state_dict` has written into a loaded model's masks."""
        values = [value for mask in self._masks.values() for value in mask.limits.thresholds]
        current = np.nan_to_num(values)
        if not np.array_equal(current, self._applied):
            self._state, self._applied = self._state._replace(thresholds=current), current
            self._loaded_thresholds = True

    def _set_state(self, state: ControllerState) -> None:
        self._state = state
        self._apply(state.thresholds)

    def _apply(self, thresholds: np.ndarray) -> None:
        """Write thresholds [layers] into the masks. A layer that stays dense gets NaN."""
        if thresholds is not self._applied:
            self._applied = thresholds
            ends = np.cumsum([len(point.layers) for point in self._masks])
            chunks = np.split(np.where(self._weight_counts > 0, thresholds, np.nan), ends[:-1])
            for mask, chunk in zip(self._masks.values(), chunks, strict=True):
                mask.set_thresholds(chunk)

    def threshold_restorer(self) -> Callable[[Tensor], None]:
        """Return a backward hook that gives the masks their present thresholds again.

        Gradient checkpointing must recompute a forward call with the thresholds that the call had.
        """
        thresholds = self._applied
        return lambda _: self._apply(thresholds) if self._is_active else None
