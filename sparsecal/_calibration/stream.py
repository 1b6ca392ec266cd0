"""Turns a recorder's counts into updates of a run's files, while the model runs."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.util import Finalize

import torch
from torch import nn

from sparsecal._calibration.recorder import Recorder, Snapshot
from sparsecal._calibration.tables import Places, in_background
from sparsecal._errors import SparsecalWarning, warn
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.tokens import Tokens
from sparsecal._run import files
from sparsecal._run.files import History
from sparsecal._run.fingerprint import moved_on
from sparsecal._run.layers import sparsity_of
from sparsecal._run.record import Settings
from sparsecal._run.run import Run
from sparsecal._run.summary import Drift, measure_drift
from sparsecal._run.writer import Writer

UPDATE_SECONDS = 1.6  # leaves time for the writing, within the promised two
STATE_SECONDS = 25.0


class Stream(ABC):
    """Decides what to write, and when. With no writer, only a history is kept, in memory.

    `LoopStream` follows the user's loop, and `DrivenStream` that of `calibrate`.
    """

    def __init__(self, recorder: Recorder, settings: Settings, writer: Writer | None) -> None:
        self.recorder, self.settings, self.writer = recorder, settings, writer
        self.history = History()
        self.failure: OSError | None = None  # of the last update
        self._state_is_stale = False  # counts have come since the state was written
        self._ticker = Ticker(UPDATE_SECONDS, self._tick, self.close)
        self._lock = threading.RLock()
        self._closed, self._last_error = False, ""

    def start(self) -> None:
        if self.writer is not None:
            self._ticker.start()

    def as_run(self, snapshot: Snapshot, finished: bool = True) -> Run:
        settings = replace(self.settings, steps=snapshot.steps, finished=finished)
        return Run(tuple(snapshot.records), settings, self.history)

    def update(self, everything: bool = False) -> None:
        """Write the small files, and the state too if it is due or `everything` is set."""
        with self._lock:
            if not self._closed:
                self._update(everything)

    def close_soon(self) -> None:
        """Leave closing to the thread. Safe wherever the garbage collector may run."""
        self._ticker.stop()

    def close(self) -> None:
        """Write the last values, and free the folder."""
        if not self.recorder.in_own_process():
            return
        with self._lock:
            if not self._closed:
                try:
                    self._write_last()
                finally:
                    self._shut()

    @abstractmethod
    def _latest(self) -> Snapshot:
        """All counts so far."""

    @abstractmethod
    def _has_whole_batch(self) -> bool:
        """Whether this run has come far enough to replace another."""

    @abstractmethod
    def _write_last(self) -> None: ...

    def _state_of(self, latest: Run) -> Run:
        """What the state file is to hold."""
        return latest

    def _history_step(self, run: Run) -> int:
        return run.settings.steps

    def _report(self, failure: OSError) -> None:
        warn(f"{failure}; the last good files are kept")

    def _shut(self) -> None:
        self._closed = True
        self._ticker.cancel()
        if self.writer is not None:
            self.writer.close()

    def _tick(self) -> None:
        assert self.writer is not None
        # A warning is raised if the user turns warnings into errors.
        with self._lock, suppress(SparsecalWarning), in_background():
            is_behind = self.recorder.changed or self.failure or self._state_is_stale
            try:
                if is_behind or self.writer.is_damaged():
                    self.update()
            except SparsecalWarning:
                raise
            except Exception as error:  # a device's, say. It must not end this thread unseen
                self.recorder.changed = True
                if str(error) != self._last_error:
                    self._last_error = str(error)
                    warn(f"the run's files could not be updated, which is tried again: {error}")

    def _update(self, everything: bool, last: bool = False, finished: bool = False) -> None:
        changed, self.recorder.changed = self.recorder.changed, False
        has_whole_batch = self._has_whole_batch()  # asked first, so that the counts include it
        run, writer = self.as_run(self._latest(), finished), self.writer
        if writer is not None and not writer.owns_files:
            has_counts = any(record.seen for record in run.records)
            if not has_counts or (not has_whole_batch and writer.would_replace_a_run()):
                return
        if last or self.history.is_due():
            self._append_history(run)
        if writer is not None:
            self._state_is_stale |= changed
            is_due = time.monotonic() > writer.state_written_at + STATE_SECONDS
            with_state = everything or is_due or writer.is_damaged()
            if changed or with_state or self.failure:
                self._write(run, self._state_of(run) if with_state else None, last)

    def _write(self, latest: Run, state: Run | None, last: bool) -> None:
        assert self.writer is not None
        try:
            self.writer.write(latest, state)
        except OSError as error:
            is_new = self.failure is None
            self.failure = files.write_error(self.writer.folder, error)
            if is_new or last:
                self._report(self.failure)
        else:
            self.failure, self._state_is_stale = None, self._state_is_stale and state is None

    def _append_history(self, run: Run) -> None:
        thresholds, maxima, target = run.thresholds, run.max_values, run.settings.sparsity
        assert target is not None
        rows, step = [], self._history_step(run)
        for name, seen in self.recorder.take_interval().items():
            if len(seen.keys) and name in thresholds:
                interval = seen.threshold(sparsity_of(target, name)), seen.max
                rows.append((step, name, thresholds[name], maxima[name], *interval))
        self.history.append(rows)


class Ticker:
    """Calls `tick` every `seconds`, and `close` once it is stopped or Python exits."""

    def __init__(self, seconds: float, tick: Callable[[], None], close: Callable[[], None]) -> None:
        self.seconds, self._tick, self._close = seconds, tick, close
        self._ticked_at = time.monotonic()
        self._stopped = threading.Event()
        self._at_exit: Finalize | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="sparsecal-files", daemon=True).start()
        # Unlike atexit, this runs in multiprocessing's children, and never in a forked copy.
        self._at_exit = Finalize(None, self._close, exitpriority=0)

    def due_in(self) -> float:
        return self._ticked_at + self.seconds - time.monotonic()

    def postpone(self) -> None:
        """Wait the full interval again before the next tick."""
        self._ticked_at = time.monotonic()

    def stop(self) -> None:
        """Let the thread call `close` and end. Safe wherever the garbage collector may run."""
        self._stopped.set()

    def cancel(self) -> None:
        """Stop, and call nothing at exit."""
        self.stop()
        if self._at_exit is not None:
            self._at_exit.cancel()

    def _run(self) -> None:
        while not self._stopped.wait(self.due_in()):
            if self.due_in() <= 0:  # or else it was postponed during the wait
                self.postpone()
                self._tick()
        self._close()


class LoopCalls:
    """Where the loop's forward passes end, and what kinds they were.

    Some loops call the model's layers and never the model, as a LightningModule does. There a pass
    ends when the layer that began it is called again.
    """

    def __init__(self, model: nn.Module, recorder: Recorder, tokens: Tokens) -> None:
        self._model, self._recorder, self._tokens = model, recorder, tokens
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
        if self._tokens.is_open:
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
        self, recorder: Recorder, settings: Settings, writer: Writer | None, passes: LoopCalls
    ) -> None:
        super().__init__(recorder, settings, writer)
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
        if self.writer is not None:
            self.with_drift()
        self._update(everything=True, last=True, finished=True)
        writer = self.writer
        if writer is None or self.failure:
            return
        if writer.ranks > 1 and not writer.owns_files:
            # The others can pool only when this rank has a share too, even an empty one.
            writer.wait_for_other_ranks()
            if not writer.would_replace_a_run():
                self._write(run := self.as_run(self._latest()), run, last=True)
        if not writer.owns_files:
            if self._between_passes:
                warn(f"no call of the model came to its end, so the run in {writer.root} is kept")
        elif writer.ranks > 1 and not self.failure:
            writer.pool_if_last()
