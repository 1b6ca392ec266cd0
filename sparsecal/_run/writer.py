"""The one writer of a run's folder.

With several ranks, each writes its share of the counts into `rank-N/`, and the last one to finish
adds them up. They agree through the files alone, since at exit there is no process group.
"""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import psutil

from sparsecal._errors import InputError, warn
from sparsecal._run import files, state_file
from sparsecal._run.evaluation import read_scores, remove_stale_scores, write_scores
from sparsecal._run.lock import WriterLock, taking_turns
from sparsecal._run.run import Run
from sparsecal._run.store import load_run, read_state

_PEER_SECONDS = 5.0  # a rank that has counts writes them well within this
_TRIES = 3


class RunWriter:
    """A run that is in the folder stays whole until this one's state is first written."""

    def __init__(self, root: files.PathLike, overwrite: bool, rank: int = 0, ranks: int = 1):
        self.root = files.as_path(root).absolute()  # the run's folder
        self.folder = self.root if ranks == 1 else files.rank_folder(self.root, rank)  # our part
        self.overwrite, self._rank, self.ranks = overwrite, rank, ranks
        self.owns_files = False  # whether the files in `folder` are this run's
        self.state_written_at = -math.inf
        self._lock = WriterLock(self.root, rank, ranks)
        self._own_states: set[int] = set()  # a hash of each state that this run has written
        self._written: dict[str, tuple[int, int]] = {}  # name: size, and time of the last change

    def open(self, resume: bool = False) -> Self:
        """Lock the folder. An InputError if it has another writer, or a run that must stay."""
        files.check_free(self.root, overwrite=True)
        try:
            self._lock.acquire()
        except BlockingIOError:
            raise InputError(
                f"another run is writing to {self.root}: choose another folder, or first end that "
                "process or close that Calibrator"
            ) from None
        except OSError:
            pass  # the folder cannot be written, which the first write will report
        else:
            files.remove_temporaries(self.folder)
        if not (resume or self.overwrite) and self.would_replace_a_run():
            self.close()
            raise files.run_exists_error(self.root)
        return self

    def close(self) -> None:
        self._lock.release()

    def write(self, latest: Run, state: Run | None) -> None:
        """Write `state` if it is given, and then the thresholds, max values and history."""

        def write() -> None:
            if state is not None:
                self._write_state(state_file.encode(state))
            for name, values in files.value_files(latest.thresholds, latest.max_values).items():
                self._replace(name, values)
            if not self._is_intact(files.HISTORY):
                self._replace(files.HISTORY, latest.history.read())
            elif lines := latest.history.read(start=(size := self._written[files.HISTORY][0])):
                with (self.folder / files.HISTORY).open("ab") as file:
                    file.write(lines)
                self._remember(files.HISTORY, size + len(lines))

        self._while_locked(write)

    def write_whole(self, run: Run, with_state: bool = True) -> None:
        """Write a finished run, in place of any shares that its ranks have saved."""

        def write() -> None:
            self._write_root(run, with_state)
            files.remove_ranks(self.root)

        self._while_locked(write)

    def adopt(self) -> None:
        """Treat the files that are there as this run's own, to resume it."""
        self.owns_files = True
        with suppress(FileNotFoundError):
            self._own_states.add(hash((self.folder / files.STATE).read_bytes()))

    def would_replace_a_run(self) -> bool:
        """Whether the folder holds anything but the shares that this job's other ranks wrote."""
        if self.owns_files:
            return False
        if files.holds_files(self.root) or files.holds_files(self.folder):
            return True
        # All ranks had started before any of them wrote, so an older share is another job's.
        started = psutil.Process().create_time() if self.ranks > 1 else math.inf
        with suppress(FileNotFoundError):  # another rank is just removing them
            return any(
                rank >= self.ranks or (share / files.STATE).stat().st_mtime < started
                for rank, share in files.rank_folders(self.root).items()
            )
        return False

    def is_damaged(self) -> bool:
        """Whether a file that was written has since been deleted, moved or changed."""
        written = list(self._written)
        return bool(written) and not (self._lock.is_held() and all(map(self._is_intact, written)))

    def wait_for_other_ranks(self) -> None:
        """For a rank with no counts: wait for one that has some to remove the old run."""
        deadline = time.monotonic() + _PEER_SECONDS
        while self.would_replace_a_run() and time.monotonic() < deadline:
            time.sleep(0.05)

    def pool_if_last(self) -> None:
        """Once every rank's share is finished, write their sum into the run's folder."""
        try:
            with taking_turns(self.root):
                shares = files.rank_folders(self.root).values()
                is_whole = len(shares) == self.ranks
                if is_whole and all(read_state(share).settings.finished for share in shares):
                    self._write_root(load_run(self.root))
        except (OSError, InputError) as error:
            warn(f"cannot pool the ranks' counts in {self.root}: {error}")

    def _write_root(self, run: Run, with_state: bool = True) -> None:
        if with_state and self.ranks == 1:
            self._write_state(state_file.encode(run))
        elif with_state:
            files.write_bytes(self.root / files.STATE, state_file.encode(run), durable=True)
        derived = files.value_files(run.thresholds, run.max_values)
        for name, data in (derived | {files.HISTORY: run.history.read()}).items():
            files.write_bytes(self.root / name, data)
        remove_stale_scores(run, self.root)

    def _write_state(self, state: bytes) -> None:
        """The first write replaces the run that was in the folder, for all ranks."""
        path = self.folder / files.STATE
        if self.owns_files:
            files.write_bytes(path, state, durable=True)
        else:
            with taking_turns(self.root):
                replaces = self.would_replace_a_run()
                if replaces and not self.overwrite:
                    raise FileExistsError("another run has appeared there")
                files.write_bytes(path, state, durable=True, outdates=files.DERIVED_FILES)
                if replaces:
                    files.remove_ranks(self.root, keep=self._rank if self.ranks > 1 else None)
                if replaces and self.ranks > 1:
                    files.remove_files(self.root, *files.FILES)
        self.owns_files, self.state_written_at = True, time.monotonic()
        self._own_states.add(hash(state))
        self._remember(files.STATE, len(state))

    def _while_locked(self, write: Callable[[], None]) -> None:
        """Call `write`, and again if the folder is deleted or moved in the middle of it."""
        for tries_left in reversed(range(_TRIES)):
            try:
                self._renew_lock()
                write()
            except FileNotFoundError:
                if not tries_left:
                    raise
            else:
                if self._lock.is_held():
                    return

    def _renew_lock(self) -> None:
        """Lock again if the folder was deleted or moved, unless another run has taken its place."""
        if self._lock.is_held():
            return
        self._lock.acquire()
        if self.owns_files and any(map(self._holds_other_state, {self.root, self.folder})):
            self._lock.release()
            raise FileExistsError("another run has appeared there")

    def holds_own_state(self) -> bool:
        """Say whether this writer has written the folder, and no other has replaced that since."""
        return self.owns_files and not self._holds_other_state(self.folder)

    def _holds_other_state(self, folder: Path) -> bool:
        try:
            state = (folder / files.STATE).read_bytes()
            state_file.decode(state, folder)
        except (FileNotFoundError, InputError):
            return False  # a missing or damaged file may be replaced
        return hash(state) not in self._own_states

    def _replace(self, name: str, data: bytes) -> None:
        files.write_bytes(self.folder / name, data)
        self._remember(name, len(data))

    def _remember(self, name: str, size: int) -> None:
        self._written[name] = size, (self.folder / name).stat().st_mtime_ns

    def _is_intact(self, name: str) -> bool:
        with suppress(OSError):
            found = (self.folder / name).stat()
            return (found.st_size, found.st_mtime_ns) == self._written.get(name)
        return False


def save_run(run: Run, folder: Path, overwrite: bool) -> None:
    """Write a whole folder: the state, the history and any stored scores."""
    with closing(RunWriter(folder, overwrite).open()) as writer:
        evaluations, sweep = read_scores(run, files.EVALUATION), read_scores(run, files.SWEEP)
        writer.write_whole(run)
        saved = replace(run, folder=folder)
        for scores in evaluations or ():
            write_scores(saved, files.EVALUATION, scores)
        if sweep is not None:
            write_scores(saved, files.SWEEP, sweep)
