"""Turns an observer's counts into updates of a run's files, while the model runs."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.util import Finalize

from sparsecal._calibration.bin_tables import in_background
from sparsecal._calibration.observer import Blocks, HistogramObserver, Snapshot
from sparsecal._errors import SparsecalWarning, warn
from sparsecal._model.hook_points import HookPoint
from sparsecal._run import files
from sparsecal._run.drift import Drift, measure_drift
from sparsecal._run.history import History, HistoryRow
from sparsecal._run.layers import skip_reasons, sparsity_of
from sparsecal._run.record import Recent, Settings
from sparsecal._run.run import Run
from sparsecal._run.same_weights import has_moved, moved_on
from sparsecal._run.writer import RunWriter

UPDATE_SECONDS = 1.6  # leaves time for the writing, within the promised two
STATE_SECONDS = 25.0
_CLOSING_SECONDS = 10.0  # the longest that a garbage collection waits for the last write


class Stream(ABC):
    """Decides what to write, and when. With no writer, only a history is kept, in memory.

    `LoopStream` follows the user's loop, and `BatchStream` that of `calibrate`.
    """

    def __init__(
        self, observer: HistogramObserver, settings: Settings, writer: RunWriter | None
    ) -> None:
        self.observer, self.settings, self.writer = observer, settings, writer
        self.history = History()
        self.failure: OSError | None = None  # of the last update
        self._state_is_stale = False  # counts have come since the state was written
        self._ticker = Ticker(UPDATE_SECONDS, self._tick, self.close)
        self._lock = threading.RLock()
        self._closed, self._last_error = False, ""

    def start(self, at_exit: Callable[[], None] | None = None) -> None:
        """Start updating the files. When Python exits, `at_exit` runs in place of `close`."""
        if self.writer is not None:
            self._ticker.start(at_exit or self.close)

    def as_run(self, snapshot: Snapshot, finished: bool = True) -> Run:
        settings = replace(
            self.settings, steps=snapshot.steps, recent=snapshot.recent, finished=finished
        )
        return Run(tuple(snapshot.records), settings, self.history)

    def update(self, everything: bool = False) -> None:
        """Write the small files, and the state too if it is due or `everything` is set."""
        with self._lock:
            if not self._closed:
                self._update(everything)

    def close_soon(self) -> None:
        """Leave closing to the thread. Safe wherever the garbage collector may run."""
        self._ticker.stop()

    def close_on_thread(self) -> None:
        """As `close_soon`, and wait for that.

        The wait is limited, since the garbage collector may interrupt code that holds a lock which
        the thread needs.
        """
        self._ticker.stop()
        self._ticker.join(_CLOSING_SECONDS)

    def close(self) -> None:
        """Write the last values, and free the folder."""
        if not self.observer.in_own_process():
            return
        with self._lock:
            if not self._closed:
                try:
                    self._write_last()
                finally:
                    self._shut()

    @abstractmethod
    def _latest(self, with_halves: bool = True) -> Snapshot:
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
            is_behind = self.observer.changed or self.failure or self._state_is_stale
            try:
                if is_behind or self.writer.is_damaged():
                    self.update()
            except SparsecalWarning:
                raise
            except Exception as error:  # a device's, say. It must not end this thread unseen
                self.observer.changed = True
                if str(error) != self._last_error:
                    self._last_error = str(error)
                    warn(f"the run's files could not be updated, which is tried again: {error}")

    def _update(self, everything: bool, last: bool = False, finished: bool = False) -> None:
        changed, self.observer.changed = self.observer.changed, False
        has_whole_batch = self._has_whole_batch()  # asked first, so that the counts include it
        writer, with_state = self.writer, False
        if writer is not None:
            is_due = time.monotonic() > writer.state_written_at + STATE_SECONDS
            with_state = everything or is_due or writer.is_damaged()
        run = self.as_run(self._latest(with_halves=with_state), finished)
        if writer is not None and not writer.owns_files:
            has_counts = any(record.seen for record in run.records)
            if not has_counts or (not has_whole_batch and writer.would_replace_a_run()):
                return
        if last or self.history.is_due():
            self._append_history(run)
        if writer is not None:
            self._state_is_stale |= changed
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
        target, step, rows = run.settings.sparsity, self._history_step(run), []
        assert target is not None
        intervals = self.observer.take_interval()
        for record in run.records:
            name = record.layer.name
            if name in intervals and len(intervals[name].keys) and name in run.thresholds:
                of_interval = intervals[name].threshold(sparsity_of(target, name)), intervals[name]
                rows.append(
                    HistoryRow.of(step, name, run.thresholds[name], record.seen, *of_interval)
                )
        self.history.append(rows)


class Ticker:
    """Calls `tick` every `seconds`, and `close` once it is stopped."""

    def __init__(self, seconds: float, tick: Callable[[], None], close: Callable[[], None]) -> None:
        self.seconds, self._tick, self._close = seconds, tick, close
        self._ticked_at = time.monotonic()
        self._stopped = threading.Event()
        self._at_exit: Finalize | None = None
        self._thread = threading.Thread(target=self._run, name="sparsecal-files", daemon=True)

    def start(self, at_exit: Callable[[], None]) -> None:
        self._thread.start()
        # Unlike atexit, this runs in multiprocessing's children, and never in a forked copy.
        self._at_exit = Finalize(None, at_exit, exitpriority=0)

    def join(self, seconds: float) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)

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


class LoopStream(Stream):
    """Takes all counts for whole batches, since it cannot tell where the loop's batches end."""

    def __init__(
        self,
        hook_points: Sequence[HookPoint],
        settings: Settings,
        recent: Recent,
        writer: RunWriter | None,
    ) -> None:
        self._recent, self.settings = recent, settings
        super().__init__(self._new_observer(hook_points), settings, writer)
        self.optimizer_step: int | None = None  # a trainer's callback keeps it up to date
        self._between_passes = False
        self._drifted_to: float | None = None

    def _new_observer(self, hook_points: Sequence[HookPoint]) -> HistogramObserver:
        names = [layer.name for hook_point in hook_points for layer in hook_point.layers]
        skipped = skip_reasons(names, self.settings.include, self.settings.exclude)
        channels = [name for name in names if self.settings.channels and name not in skipped]
        observer = HistogramObserver(hook_points, skipped, channels=channels)
        observer.keep_windows(self._recent)
        return observer

    def change_layers(self, hook_points: Sequence[HookPoint]) -> None:
        """Count these sites from now on. A layer keeps its counts if its name and inputs stay."""
        with self._lock:
            self._append_history(run := self.as_run(self._latest()))
            blocks, self.observer = self.observer.blocks(), self._new_observer(hook_points)
            self.restore(run, blocks)

    def restore(self, run: Run, blocks: Blocks | None) -> None:
        """Replace the counts, and what is known about them, with those of a saved state."""
        stored = run.settings
        if stored.recent:
            self.observer.use_recent()
        self.observer.restore(run.records, stored.steps, blocks)
        flags = {"mixed_passes": stored.recipe.mixed_passes, "dropout": stored.recipe.dropout}
        # It is the same run, though training has moved the weights since it began.
        self.settings = replace(
            self.settings,
            fingerprint=stored.fingerprint,
            under_masks=stored.under_masks,
            recipe=replace(self.settings.recipe, **flags),  # type: ignore[arg-type]
        )

    def reset(self) -> None:
        recipe = replace(self.settings.recipe, mixed_passes=None, dropout=None)
        kept = replace(self.settings, steps=self.observer.steps, under_masks=False, recipe=recipe)
        self.restore(Run((), kept), None)

    def note_data(self, description: str) -> None:
        self.settings = replace(self.settings, data=description)

    def note_masks(self) -> None:
        self.settings = replace(self.settings, under_masks=True)

    def note_in_recipe(self, flag: str) -> None:
        if not getattr(recipe := self.settings.recipe, flag):
            self.settings = replace(self.settings, recipe=replace(recipe, **{flag: True}))  # type: ignore[arg-type]

    def note_weights(self, fingerprint: str | None) -> None:
        """Add the current weights to the fingerprint, so the run also fits the trained model."""
        if has_moved(self.settings.fingerprint, fingerprint):
            self.observer.use_recent()
        reached = moved_on(self.settings.fingerprint, fingerprint)
        self.settings = replace(self.settings, fingerprint=reached)

    def with_drift(self, with_halves: bool = True) -> tuple[Run, Drift]:
        """The counts so far, and what their thresholds give on the last few passes."""
        run = self.as_run(counts := self._latest(with_halves))
        drift = measure_drift(run, *counts.around_latest)
        self._drifted_to = drift.sparsity if drift.is_far else None
        return run.noting(drifted_to=self._drifted_to), drift

    def has_counts(self) -> bool:
        return any(record.seen for record in self._latest(with_halves=False).records)

    def note_end_of_pass(self) -> None:
        """The loop has called `flush` or `close` with no error under way, so a batch has ended."""
        if not (self.observer.steps or self._between_passes):
            self._between_passes = self.has_counts()

    def _latest(self, with_halves: bool = True) -> Snapshot:
        self.observer.read_tables()
        return self.observer.snapshot(with_halves=with_halves)

    def _has_whole_batch(self) -> bool:
        return self.observer.steps > 0

    def _state_of(self, latest: Run) -> Run:
        return latest.noting(drifted_to=self._drifted_to)

    def _history_step(self, run: Run) -> int:
        return run.settings.steps if self.optimizer_step is None else self.optimizer_step

    def _write_last(self) -> None:
        if self.writer is not None:
            self.with_drift(with_halves=False)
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
