"""The stream of `calibrate`, which runs the model itself and so knows where each batch ends."""

from sparsecal._calibration.observer import HistogramObserver, Snapshot
from sparsecal._calibration.stream import Stream
from sparsecal._errors import InputError, warn
from sparsecal._run import files
from sparsecal._run.history import History, HistoryRow
from sparsecal._run.record import Settings
from sparsecal._run.run import Run
from sparsecal._run.store import differences, read_state
from sparsecal._run.writer import RunWriter


class BatchStream(Stream):
    """A stream whose state file holds only whole batches, so that its run can be resumed.

    The caller reads the observer's tables between batches. A calibration that succeeds ends with
    `finish`. If `close` comes first, as after an error, it saves the whole batches so far.

    With `strict`, a failed write is an error and not a warning. The write may have been made by the
    background thread, so the error waits for `raise_if_failed`.
    """

    def __init__(
        self,
        observer: HistogramObserver,
        settings: Settings,
        writer: RunWriter | None,
        strict: bool,
    ) -> None:
        super().__init__(observer, settings, writer)
        self._strict, self._is_cut_short = strict, False

    def resume(self) -> Run | None:
        """Return the folder's run if that is finished, or else load its counts and return None."""
        writer = self.writer
        assert writer is not None
        folders = (writer.root, writer.folder, *files.rank_folders(writer.root).values())
        source = next((folder for folder in folders if (folder / files.STATE).exists()), None)
        if source is None:
            # An empty folder is that of a run that was killed before it had saved anything.
            if writer.would_replace_a_run():
                raise InputError(f"cannot resume {writer.root}: it has no {files.STATE}")
            return None
        stored = read_state(source)
        if changes := "; ".join(_differences(stored, self.as_run(self.observer.snapshot()))):
            raise InputError(f"cannot resume {writer.root}: the runs differ in {changes}")
        writer.adopt()
        if stored.settings.finished and source == writer.root:
            return Run(stored.records, stored.settings, _history_up_to(stored), stored.folder)
        # A run that an earlier release began lacks the channel statistics that int4+ needs, so it
        # starts afresh.
        has_channels = any(record.channels for record in stored.records)
        is_usable = has_channels or not self.observer.keeps_channels
        if source == writer.folder and stored.settings.steps and is_usable:
            self.observer.restore(stored.records, stored.settings.steps, blocks=None)
            self.history = _history_up_to(stored)
        return None

    def update_if_due_within(self, seconds: float) -> None:
        """Make the next update now, if it would fall inside a batch that takes this long."""
        if self.writer is not None and self._ticker.due_in() < seconds < self._ticker.seconds:
            self._ticker.postpone()
            self.update()

    def raise_if_failed(self) -> None:
        if self._strict and self.failure:
            raise self.failure

    def end_sweep(self, save: bool) -> Run:
        """Return the run of the first sweep. `save` also writes it, in case a later stage fails."""
        with self._lock:
            run = self.as_run(self.observer.snapshot())
            self._append_history(run)
            if save:
                self._update(force_state=True)
        self.raise_if_failed()
        return run

    def finish(self, run: Run, with_state: bool = True) -> None:
        """Write the finished run in place of the first sweep's, and unlock the folder."""
        with self._lock:
            try:
                if self.writer is not None and any(record.seen for record in run.records):
                    self.writer.write_whole(run, with_state)
            except OSError as error:
                failure = files.write_error(self.writer.root if self.writer else None, error)
                if self._strict:
                    raise failure from error
                warn(f"{failure}; the result is only in memory")
            finally:
                self._release()

    def _snapshot(self, with_halves: bool = True) -> Snapshot:
        self.observer.read_tables(between_batches=False)
        return self.observer.snapshot(self._is_cut_short, with_halves)

    def _has_whole_batch(self) -> bool:
        return self.observer.whole_steps() > 0

    def _run_for_state(self, latest: Run) -> Run:
        # Until a batch is whole, a part of the first one is better than nothing. A resumed run
        # starts that batch afresh.
        whole = self.observer.snapshot()
        return self.as_run(whole, finished=False) if whole.steps else latest

    def _write_last(self) -> None:
        self._is_cut_short = True  # What was counted of an unfinished batch is left out.
        if self._has_whole_batch():
            self._update(force_state=True, is_last=True)

    def _report(self, failure: OSError) -> None:
        if not self._strict:
            super()._report(failure)


def _differences(stored: Run, wanted: Run) -> list[str]:
    """Describe each difference that keeps a stored run from being resumed as the wanted one."""
    old, new = vars(stored.settings.recipe), vars(wanted.settings.recipe)
    return differences(stored, wanted) or [
        f"{key} ({old[key]!r} and {new[key]!r})" for key in old if old[key] != new[key]
    ]


def _history_up_to(run: Run) -> History:
    """Return the run's history, ending where its state does. A kill leaves it ahead or behind."""
    steps, history = run.settings.steps, History()
    history.append(rows := [row for row in run.history.rows() if row.step <= steps])
    # The history matches the counts only in an unrefined run of one process.
    if rows and (run.settings.method != "uniform" or run.settings.recipe.ranks != 1):
        return history
    in_history = {row.name: (row.threshold, row.max) for row in rows}
    in_state = {name: (value, run.max_values[name]) for name, value in run.thresholds.items()}
    if in_history != in_state or not rows or rows[-1].step < steps:
        seen = {record.layer.name: record.seen for record in run.records}
        history.append(
            HistoryRow.of(steps, name, threshold, seen[name], threshold, seen[name])
            for name, threshold in run.thresholds.items()
        )
    return history
