"""Turns a recorder's counts into updates of a run's files, while the model runs."""

import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace

from sparsecal._calibration.recorder import Recorder, Snapshot
from sparsecal._calibration.tables import in_background
from sparsecal._calibration.ticker import Ticker
from sparsecal._errors import SparsecalWarning, warn
from sparsecal._run import files
from sparsecal._run.claim import Claim
from sparsecal._run.history import History
from sparsecal._run.run import Run
from sparsecal._run.settings import Settings
from sparsecal._run.targets import sparsity_of
from sparsecal._run.writer import Writer

UPDATE_SECONDS = 1.6  # leaves time for the writing, within the promised two
STATE_SECONDS = 25.0


class Stream(ABC):
    """Decides what to write, and when. With no claim, only a history is kept, in memory.

    `LoopStream` follows the user's loop, and `DrivenStream` that of `calibrate`.
    """

    def __init__(self, recorder: Recorder, settings: Settings, claim: Claim | None) -> None:
        self.recorder, self.settings, self.claim = recorder, settings, claim
        self.history = History()
        self.failure: OSError | None = None  # of the last update
        self._writer = None if claim is None else Writer(claim)
        self._ticker = Ticker(UPDATE_SECONDS, self._tick, self.close)
        self._lock = threading.RLock()
        self._closed, self._last_error = False, ""

    def start(self) -> None:
        if self.claim is not None:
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
        if self.claim is not None:
            self.claim.release()

    def _tick(self) -> None:
        writer = self._writer
        assert writer is not None
        # A warning is raised if the user turns warnings into errors.
        with self._lock, suppress(SparsecalWarning), in_background():
            is_behind = self.recorder.changed or self.failure or writer.state_is_stale
            try:
                if is_behind or writer.is_damaged():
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
        run, writer = self.as_run(self._latest(), finished), self._writer
        if writer is not None and not writer.claim.owns_files:
            has_counts = any(record.seen for record in run.records)
            if not has_counts or (not has_whole_batch and writer.claim.would_replace_a_run()):
                return
        if last or self.history.is_due():
            self._append_history(run)
        if writer is not None:
            writer.state_is_stale |= changed
            is_due = time.monotonic() > writer.state_written_at + STATE_SECONDS
            with_state = everything or is_due or writer.is_damaged()
            if changed or with_state or self.failure:
                self._write(run, self._state_of(run) if with_state else None, last)

    def _write(self, latest: Run, state: Run | None, last: bool) -> None:
        assert self._writer is not None
        try:
            self._writer.write(latest, state)
        except OSError as error:
            is_new = self.failure is None
            self.failure = files.write_error(self._writer.claim.folder, error)
            if is_new or last:
                self._report(self.failure)
        else:
            self.failure = None

    def _append_history(self, run: Run) -> None:
        thresholds, maxima, target = run.thresholds, run.max_values, run.settings.sparsity
        assert target is not None
        rows, step = [], self._history_step(run)
        for name, seen in self.recorder.take_interval().items():
            if len(seen.keys) and name in thresholds:
                interval = seen.threshold(sparsity_of(target, name)), seen.max
                rows.append((step, name, thresholds[name], maxima[name], *interval))
        self.history.append(rows)
