"""The stream of a Calibrator, which follows a loop that it does not control."""

from dataclasses import replace

import torch
from torch import nn

from sparsecal._calibration.recorder import Recorder, Snapshot
from sparsecal._calibration.stream import Stream
from sparsecal._calibration.tables import Places
from sparsecal._errors import warn
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.positions import Positions
from sparsecal._run.claim import Claim
from sparsecal._run.drift import Drift, measure_drift
from sparsecal._run.fingerprint import moved_on
from sparsecal._run.run import Run
from sparsecal._run.settings import Settings
from sparsecal._run.shares import ShareClaim


class LoopCalls:
    """Where the loop's forward passes end, and what kinds they were.

    Some loops call the model's layers and never the model, as a LightningModule does. There a pass
    ends when the layer that began it is called again.
    """

    def __init__(self, model: nn.Module, recorder: Recorder, positions: Positions) -> None:
        self._model, self._recorder, self._positions = model, recorder, positions
        self._first_layer: Places | None = None
        self.forget_kinds()
        recorder.on_input = self._on_input

    def forget_kinds(self, were_mixed: bool = False) -> None:
        # Plain attributes, which torch.compile can set without compiling again.
        self._in_eval = self._in_train = were_mixed
        self._with_grad = self._without_grad = False

    @property
    def are_mixed(self) -> bool:
        """Whether both training and evaluation passes were counted."""
        return (self._in_train and self._in_eval) or (self._with_grad and self._without_grad)

    def end_open_pass(self) -> None:
        """For a loop that calls only layers: its caller knows that the pass is over."""
        if self._first_layer is not None:
            self._first_layer = None
            self._recorder.on_step()

    def on_step(self) -> None:
        """A call of the model has ended."""
        self._recorder.step()
        if not self._recorder.pauses:
            self._follow_calls()
            self._note_mode()
            if self._model.training and torch.is_grad_enabled():
                self._with_grad = True
            elif self._model.training:  # validation by a loop that never calls eval()
                self._without_grad = True

    def _on_input(self, layer: Places) -> None:
        if self._positions.is_open:
            self._follow_calls()
            return
        if layer == self._first_layer:
            self.end_open_pass()
        self._first_layer = self._first_layer or layer
        self._note_mode()

    def _follow_calls(self) -> None:
        """The loop does call the model, so its calls are the passes."""
        self._recorder.on_input = self._first_layer = None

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
        self.optimizer_step: int | None = None  # a trainer's callback keeps it up to date
        self._between_passes = False
        self._drifted_to: float | None = None

    def as_run(self, snapshot: Snapshot, finished: bool = True) -> Run:
        run = super().as_run(snapshot, finished)
        if not self.passes.are_mixed:
            return run
        recipe = replace(run.settings.recipe, mixed_passes=True)
        return replace(run, settings=replace(run.settings, recipe=recipe))

    def snapshot(self) -> Run:
        self.note_weights()
        return self.with_drift()[0]

    def with_drift(self) -> tuple[Run, Drift]:
        """The counts so far, and what their thresholds give on the last few passes."""
        run = self.as_run(counts := self._latest())
        drift = measure_drift(run, *(each.histograms() for each in counts.around_latest))
        self._drifted_to = drift.sparsity if drift.is_far else None
        return run.noting(drifted_to=self._drifted_to), drift

    def note_weights(self) -> None:
        """Add the current weights to the fingerprint, so the run also fits the trained model."""
        if not self._closed and self.recorder.in_own_process():
            reached = moved_on(self.settings.fingerprint, fingerprint(list(self.recorder.counters)))
            self.settings = replace(self.settings, fingerprint=reached)

    def has_counts(self) -> bool:
        return any(record.seen for record in self._latest().records)

    def note_end_of_pass(self) -> None:
        """The loop has called `flush` or `close` with no error under way, so a batch has ended."""
        self.passes.end_open_pass()
        if not (self.recorder.steps or self._between_passes):
            self._between_passes = self.has_counts()

    def _latest(self) -> Snapshot:
        self.recorder.commit()
        return self.recorder.committed()

    def _has_whole_batch(self) -> bool:
        return self.recorder.steps > 0

    def _state_of(self, latest: Run) -> Run:
        return latest.noting(drifted_to=self._drifted_to)

    def _history_step(self, run: Run) -> int:
        return run.settings.steps if self.optimizer_step is None else self.optimizer_step

    def _write_last(self) -> None:
        if self.claim is not None:
            self.with_drift()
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
