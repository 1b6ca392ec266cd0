"""Streams an observer's statistics to a run's folder while the model runs.

One update takes a snapshot of the observer and makes a `Run` of it, which finds the thresholds. It
then adds rows to the history, and has the `RunWriter` replace the files. The thresholds, the max
values and the history are small, and are written at every update that has anything new. The state
file holds the histograms and is much larger, so it is written less often.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.util import Finalize
from typing import Any

from sparsecal._calibration.bin_tables import in_background
from sparsecal._calibration.observer import HistogramObserver, RecentBlocks, Snapshot
from sparsecal._errors import SparsecalWarning, warn
from sparsecal._model.hook_points import HookPoint
from sparsecal._run import files
from sparsecal._run.drift import Drift, measure_drift
from sparsecal._run.history import History, HistoryRow
from sparsecal._run.layers import skip_reasons, sparsity_of
from sparsecal._run.record import Recent, Settings
from sparsecal._run.run import Run
from sparsecal._run.same_weights import extend_fingerprint, weights_changed
from sparsecal._run.writer import RunWriter

# The docs promise an update every two seconds. This interval leaves time for the writing.
UPDATE_SECONDS = 1.6
# The state file is large and is synced to the disk, so it is written only this often.
STATE_SECONDS = 25.0
# When a model is freed, the garbage collector waits at most this long for the last write.
_CLOSE_TIMEOUT_SECONDS = 10.0


class Stream(ABC):
    """Decides what to write to a run's folder, and when.

    `LoopStream` serves a Calibrator, and `BatchStream` serves `calibrate`.

    Attributes:
        settings: The settings that each run gets. They gain facts as the model runs.
        writer: The writer of the folder. If it is None, only the history is kept, in memory.
        failure: The error of the last write, or None if that write succeeded.
    """

    def __init__(
        self, observer: HistogramObserver, settings: Settings, writer: RunWriter | None
    ) -> None:
        self.observer, self.settings, self.writer = observer, settings, writer
        self.history = History()
        self.failure: OSError | None = None
        self._state_is_stale = False  # The state file lacks the latest counts.
        self._ticker = Ticker(UPDATE_SECONDS, self._tick, self.close)
        self._lock = threading.RLock()
        self._closed, self._last_error = False, ""

    def start(self, at_exit: Callable[[], None] | None = None) -> None:
        """Start the background thread. When Python exits, `at_exit` runs, or by default `close`."""
        if self.writer is not None:
            self._ticker.start(at_exit or self.close)

    def as_run(self, snapshot: Snapshot, finished: bool = True) -> Run:
        """Combine a snapshot with the settings and the history."""
        records, steps, recent, _ = snapshot
        settings = replace(self.settings, steps=steps, recent=recent, finished=finished)
        return Run(tuple(records), settings, self.history)

    def update(self, force_state: bool = False) -> None:
        """Write the small files now, and also the state file if it is due or `force_state`."""
        with self._lock:
            if not self._closed:
                self._update(force_state)

    def close(self) -> None:
        """Write the last values, and unlock the folder."""
        if not self.observer.in_own_process():
            return
        with self._lock:
            if not self._closed:
                try:
                    self._write_last()
                finally:
                    self._release()

    def close_on_thread(self, wait: bool) -> None:
        """Have the background thread call `close`. This is safe during a garbage collection.

        The wait is limited, since the garbage collector may interrupt code that holds a lock which
        the background thread needs.
        """
        self._ticker.stop()
        if wait:
            self._ticker.join(_CLOSE_TIMEOUT_SECONDS)

    # A subclass must define the next three methods, and may override the three after them.

    @abstractmethod
    def _snapshot(self, with_halves: bool = True) -> Snapshot:
        """Read the tables, and return a snapshot of all counts so far."""

    @abstractmethod
    def _has_whole_batch(self) -> bool:
        """Return whether this run has come far enough to replace another run in its folder."""

    @abstractmethod
    def _write_last(self) -> None:
        """Make the last update before the stream closes."""

    def _run_for_state(self, latest: Run) -> Run:
        """Return the run that the state file is to hold, given the one for the small files."""
        return latest

    def _history_step(self, run: Run) -> int:
        """Return the step number for new rows of the history."""
        return run.settings.steps

    def _report(self, failure: OSError) -> None:
        """Tell the user that a write has failed."""
        warn(f"{failure}; the last good files are kept")

    def _release(self) -> None:
        """Stop the background thread and unlock the folder, without writing."""
        self._closed = True
        self._ticker.cancel()
        if self.writer is not None:
            self.writer.close()

    def _tick(self) -> None:
        """Update the files if they are out of date. The background thread calls this."""
        assert self.writer is not None
        # If the user has turned warnings into errors, a warning must not end this thread.
        with self._lock, suppress(SparsecalWarning), in_background():
            is_behind = self.observer.changed or self.failure or self._state_is_stale
            try:
                if is_behind or self.writer.is_damaged():
                    self.update()
            except SparsecalWarning:
                raise
            except Exception as error:
                # Any other error, such as a device's, is reported once, and the next tick retries.
                self.observer.changed = True
                if str(error) != self._last_error:
                    self._last_error = str(error)
                    warn(f"the run's files could not be updated, and this will be retried: {error}")

    def _update(self, force_state: bool, is_last: bool = False, finished: bool = False) -> None:
        """Take a snapshot, add to the history and write the files. The caller holds the lock.

        Args:
            force_state: Write the state file even if it is not due.
            is_last: No update will follow. So add to the history even if that is not due, and
                report a failed write even if the previous write failed too.
            finished: Mark the run as finished.
        """
        changed, self.observer.changed = self.observer.changed, False
        # This is asked before the snapshot, so that the snapshot is sure to include that batch.
        has_whole_batch = self._has_whole_batch()
        writer, with_state = self.writer, False
        if writer is not None:
            is_due = time.monotonic() > writer.state_written_at + STATE_SECONDS
            with_state = force_state or is_due or writer.is_damaged()
        run = self.as_run(self._snapshot(with_halves=with_state), finished)
        if writer is not None and not writer.owns_files:
            # The first write needs some counts. To replace an earlier run, it needs a whole batch.
            has_counts = any(record.seen for record in run.records)
            if not has_counts or (not has_whole_batch and writer.would_replace_a_run()):
                return
        if is_last or self.history.is_due():
            self._append_history(run)
        if writer is not None:
            self._state_is_stale |= changed
            if changed or with_state or self.failure:
                self._write(run, self._run_for_state(run) if with_state else None, is_last)

    def _write(self, latest: Run, state: Run | None, is_last: bool) -> None:
        """Write the small files of `latest`, and the state file of `state` if that is given."""
        assert self.writer is not None
        try:
            self.writer.write(latest, state)
        except OSError as error:
            is_new_failure = self.failure is None
            self.failure = files.write_error(self.writer.folder, error)
            if is_new_failure or is_last:
                self._report(self.failure)
        else:
            self.failure = None
            self._state_is_stale &= state is None

    def _append_history(self, run: Run) -> None:
        """Add a row to the history for each layer that has had finite inputs since its last row."""
        target, step, rows = run.settings.sparsity, self._history_step(run), []
        assert target is not None
        intervals = self.observer.take_interval()
        for record in run.records:
            name = record.layer.name
            if name in intervals and len(intervals[name].keys) and name in run.thresholds:
                overall = run.thresholds[name], record.seen
                interval = intervals[name].threshold(sparsity_of(target, name)), intervals[name]
                rows.append(HistoryRow.of(step, name, *overall, *interval))
        self.history.append(rows)


class Ticker:
    """A background thread that calls `tick` every `seconds`, and `close` once it is stopped."""

    def __init__(self, seconds: float, tick: Callable[[], None], close: Callable[[], None]) -> None:
        self.seconds, self._tick, self._close = seconds, tick, close
        self._ticked_at = time.monotonic()
        self._stopped = threading.Event()
        self._at_exit: Finalize | None = None
        self._thread = threading.Thread(target=self._run, name="sparsecal-files", daemon=True)

    def start(self, at_exit: Callable[[], None]) -> None:
        """Start the thread, and have `at_exit` called when the process exits."""
        self._thread.start()
        # Unlike atexit, this also runs in multiprocessing's children, and never in a forked copy.
        self._at_exit = Finalize(None, at_exit, exitpriority=0)

    def join(self, seconds: float) -> None:
        """Wait at most this long for the thread to end, unless the caller is that thread."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def due_in(self) -> float:
        """Return the number of seconds until the next tick."""
        return self._ticked_at + self.seconds - time.monotonic()

    def postpone(self) -> None:
        """Wait the full interval again before the next tick."""
        self._ticked_at = time.monotonic()

    def stop(self) -> None:
        """Let the thread call `close` and end. This is safe during a garbage collection."""
        self._stopped.set()

    def cancel(self) -> None:
        """Stop the thread, and call nothing at exit."""
        self.stop()
        if self._at_exit is not None:
            self._at_exit.cancel()

    def _run(self) -> None:
        while not self._stopped.wait(self.due_in()):
            # The tick may have been postponed during the wait.
            if self.due_in() <= 0:
                self.postpone()
                self._tick()
        self._close()


class LoopStream(Stream):
    """The stream of a Calibrator.

    The user's loop may be anywhere in a batch when an update comes, and a batch that was cut short
    cannot be told from a whole one. So every reading is treated as one of whole batches.

    Attributes:
        optimizer_step: The step number for the history, if a trainer's callback provides one.
    """

    def __init__(
        self, points: list[HookPoint], settings: Settings, recent: Recent, writer: RunWriter | None
    ) -> None:
        self._recent, self.settings = recent, settings
        super().__init__(self._new_observer(points), settings, writer)
        self.optimizer_step: int | None = None
        self._has_counts_but_no_step = False
        # This is the sparsity on the last few steps, if that is far from the run's.
        self._drifted_to: float | None = None

    def _new_observer(self, points: Sequence[HookPoint]) -> HistogramObserver:
        names = [layer.name for point in points for layer in point.layers]
        skipped = skip_reasons(names, self.settings.include, self.settings.exclude)
        channels = [name for name in names if self.settings.channels and name not in skipped]
        observer = HistogramObserver(points, skipped, channels=channels)
        observer.keep_windows(self._recent)
        return observer

    def change_layers(self, points: Sequence[HookPoint]) -> None:
        """Switch to new hook points. A layer keeps its counts if its name and input size stay."""
        with self._lock:
            run = self.as_run(self._snapshot())
            self._append_history(run)
            blocks, self.observer = self.observer.recent_blocks(), self._new_observer(points)
            self.restore(run, blocks)

    def restore(self, run: Run, blocks: RecentBlocks | None) -> None:
        """Replace the counts, and the facts about how they were taken, with a saved run's."""
        saved = run.settings
        if saved.recent:
            self.observer.use_recent()
        self.observer.restore(run.records, saved.steps, blocks)
        mixed_passes, dropout = saved.recipe.mixed_passes, saved.recipe.dropout
        recipe = replace(self.settings.recipe, mixed_passes=mixed_passes, dropout=dropout)
        # The run keeps its fingerprint, although training has moved the weights since it began.
        self.note(fingerprint=saved.fingerprint, under_masks=saved.under_masks, recipe=recipe)

    def reset(self) -> None:
        """Forget the counts, and the facts about how they were taken. The step number stays."""
        recipe = replace(self.settings.recipe, mixed_passes=None, dropout=None)
        kept = replace(self.settings, steps=self.observer.steps, under_masks=False, recipe=recipe)
        self.restore(Run((), kept), None)

    def note(self, **changes: Any) -> None:
        """Record facts about the run.

        Args:
            **changes: New values for fields of `Settings`.
        """
        self.settings = replace(self.settings, **changes)

    def note_in_recipe(self, flag: str) -> None:
        """Set a field of the run's `Recipe` to True."""
        if not getattr(self.settings.recipe, flag):
            self.note(recipe=replace(self.settings.recipe, **{flag: True}))  # type: ignore[arg-type]

    def note_weights(self, fingerprint: str | None) -> None:
        """Add the current weights to the run's fingerprint, so that it fits the trained model too.

        If the weights have changed, `recent="auto"` switches to the last steps.
        """
        if weights_changed(self.settings.fingerprint, fingerprint):
            self.observer.use_recent()
        self.note(fingerprint=extend_fingerprint(self.settings.fingerprint, fingerprint))

    def run_and_drift(self, with_halves: bool = True) -> tuple[Run, Drift]:
        """Return the run so far, and the sparsity that its thresholds give on the last steps."""
        snapshot = self._snapshot(with_halves)
        run = self.as_run(snapshot)
        drift = measure_drift(run, *snapshot.drift_span)
        self._drifted_to = drift.sparsity if drift.is_far else None
        return run.with_settings(drifted_to=self._drifted_to), drift

    def has_counts(self) -> bool:
        return any(record.seen for record in self._snapshot(with_halves=False).records)

    def note_end_of_batch(self) -> None:
        """Note that the loop has called `flush` or `close` with no error under way.

        If there are counts although no step has ended, closing will say why an old run is kept.
        """
        if not (self.observer.steps or self._has_counts_but_no_step):
            self._has_counts_but_no_step = self.has_counts()

    def _snapshot(self, with_halves: bool = True) -> Snapshot:
        self.observer.read_tables()
        return self.observer.snapshot(with_halves=with_halves)

    def _has_whole_batch(self) -> bool:
        return self.observer.steps > 0

    def _run_for_state(self, latest: Run) -> Run:
        return latest.with_settings(drifted_to=self._drifted_to)

    def _history_step(self, run: Run) -> int:
        return run.settings.steps if self.optimizer_step is None else self.optimizer_step

    def _write_last(self) -> None:
        writer = self.writer
        if writer is not None:
            # This measures the drift once more, for the state file.
            self.run_and_drift(with_halves=False)
        self._update(force_state=True, is_last=True, finished=True)
        if writer is None or self.failure:
            return
        if writer.ranks > 1 and not writer.owns_files:
            # The ranks can be pooled only once each has written its shard, even an empty one.
            writer.wait_for_other_ranks()
            if not writer.would_replace_a_run():
                run = self.as_run(self._snapshot())
                self._write(run, run, is_last=True)
        if not writer.owns_files:
            if self._has_counts_but_no_step:
                warn(f"no forward call of the model finished, so the run in {writer.root} is kept")
        elif writer.ranks > 1 and not self.failure:
            writer.pool_if_last()
