"""The stream of a Calibrator, which follows a loop that it does not control."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sparsecal._calibration.recorder import Recorder, Snapshot
from sparsecal._calibration.stream import Stream
from sparsecal._errors import warn
from sparsecal._hooks.hook import Hook
from sparsecal._model.fingerprint import fingerprint
from sparsecal._run.claim import Claim
from sparsecal._run.fingerprint import moved_on
from sparsecal._run.run import Run
from sparsecal._run.settings import Settings
from sparsecal._run.shares import ShareClaim


class LoopCalls:
    """What kinds of forward pass the loop has made, and whether one has come to its end.

    Some loops call the model's parts and never the model, as a LightningModule does. There the
    calls of the first layer stand in for those of the model.
    """

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self._model, self._recorder = model, recorder
        self._model_was_called, self._layer_calls = False, 0
        self.forget_kinds()
        self._handles = [model.register_forward_pre_hook(Hook(self._on_model))]
        for site in list(recorder.counters)[:1]:
            self._handles.append(site.module.register_forward_pre_hook(Hook(self._on_layer)))

    def forget_kinds(self, were_mixed: bool = False) -> None:
        # Plain attributes, which torch.compile can set without compiling again.
        self._in_eval = self._in_train = were_mixed
        self._with_grad = self._without_grad = False

    @property
    def are_mixed(self) -> bool:
        """Whether both training and evaluation passes were counted."""
        return (self._in_train and self._in_eval) or (self._with_grad and self._without_grad)

    def one_has_ended(self, between_passes: bool) -> bool:
        if self._recorder.steps or self._model_was_called:
            return self._recorder.steps > 0
        return between_passes or self._layer_calls > 1

    def on_step(self) -> None:
        """A call of the model has ended."""
        self._recorder.step()
        if not self._recorder.pauses:
            self._note_mode()
            if self._model.training and torch.is_grad_enabled():
                self._with_grad = True
            elif self._model.training:  # validation by a loop that never calls eval()
                self._without_grad = True

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _on_model(self, *_: Any) -> None:
        self._model_was_called = True

    def _on_layer(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._recorder.is_counting():
            self._layer_calls += 1
            self._note_mode()

    def _note_mode(self) -> None:
        if self._model.training:
            self._in_train = True
        else:
            self._in_eval = True


class LoopStream(Stream):
    """Commits at every update, since it cannot tell where the loop's batches end."""

    def __init__(
        self, recorder: Recorder, settings: Settings, claim: Claim | None, passes: LoopCalls
    ) -> None:
        super().__init__(recorder, settings, claim)
        self.passes = passes
        self._between_passes = False

    def as_run(self, snapshot: Snapshot, finished: bool = True) -> Run:
        run = super().as_run(snapshot, finished)
        if not self.passes.are_mixed:
            return run
        recipe = replace(run.settings.recipe, mixed_passes=True)
        return replace(run, settings=replace(run.settings, recipe=recipe))

    def snapshot(self) -> Run:
        self.note_weights()
        return self.as_run(self._latest())

    def note_weights(self) -> None:
        """Add the current weights to the fingerprint, so the run also fits the trained model."""
        if not self._closed and self.recorder.in_own_process():
            reached = moved_on(self.settings.fingerprint, fingerprint(list(self.recorder.counters)))
            self.settings = replace(self.settings, fingerprint=reached)

    def has_counts(self) -> bool:
        return any(record.seen for record in self._latest().records)

    def note_end_of_pass(self) -> None:
        """The loop has called `flush` or `close` with no error under way, so a batch has ended."""
        if not (self.recorder.steps or self._between_passes):
            self._between_passes = self.has_counts()

    def _latest(self) -> Snapshot:
        self.recorder.commit()
        return self.recorder.committed()

    def _has_whole_batch(self) -> bool:
        return self.passes.one_has_ended(self._between_passes)

    def _write_last(self) -> None:
        self._update(everything=True, last=True, finished=True)
        claim = self.claim
        if claim is None or self.failure:
            return
        if isinstance(claim, ShareClaim) and not claim.owns_files:
            # The others can pool only when this rank has a share too, even an empty one.
            claim.wait_for_other_ranks()
            if not claim.would_replace_a_run():
                self._write(run := self.as_run(self._latest()), run, last=True)
        if not claim.owns_files:
            if self._between_passes:
                warn(f"no call of the model came to its end, so the run in {claim.root} is kept")
        elif isinstance(claim, ShareClaim) and not self.failure:
            claim.pool_if_last()
