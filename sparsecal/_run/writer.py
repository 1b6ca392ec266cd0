"""Writes a run to its folder, and guards the folder against other writers and accidents.

In a distributed run, each rank writes its shard of the histograms into `rank-N/`, and the last rank
to finish adds up the shards. The ranks coordinate only through the files, because the process group
no longer exists when they exit.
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
from sparsecal._run.history import History
from sparsecal._run.lock import WriterLock, folder_lock
from sparsecal._run.run import Run
from sparsecal._run.store import load_run, read_state

# An idle rank waits this long for another. A rank that has counts writes them well within this.
_PEER_SECONDS = 5.0
# A write is tried this often, in case the folder is deleted or moved in the middle of it.
_WRITE_ATTEMPTS = 3


class RunWriter:
    """The writer of one rank's files in a run's folder.

    An old run in the folder stays complete until this writer first writes its state file. So a run
    that fails early replaces nothing, even with `overwrite`.

    Attributes:
        root: The run's folder.
        folder: The folder of this rank's files. With a single rank, it is `root`.
        overwrite: Whether an old run in the folder may be replaced.
        ranks: The number of ranks in the job.
        owns_files: Whether the files in `folder` are this run's, and not an old run's.
        state_written_at: The `time.monotonic()` at which the state file was last written.
    """

    def __init__(self, root: files.PathLike, overwrite: bool, rank: int = 0, ranks: int = 1):
        self.root = files.as_path(root).absolute()
        self.folder = self.root if ranks == 1 else files.rank_folder(self.root, rank)
        self.overwrite, self._rank, self.ranks = overwrite, rank, ranks
        self.owns_files = False
        self.state_written_at = -math.inf
        self._lock = WriterLock(self.root, rank, ranks)
        # The hashes of all state files that this run has written tell them from another run's.
        self._state_hashes: set[int] = set()
        # The size and modification time of each written file show if something else changed it.
        self._written: dict[str, tuple[int, int]] = {}

    def open(self, resume: bool = False) -> Self:
        """Lock the folder.

        Args:
            resume: Whether the caller means to continue a run that is in the folder.

        Returns:
            This writer.

        Raises:
            InputError: If the folder has another writer, or holds a run that must be kept.
        """
        files.check_not_a_file(self.root)
        try:
            self._lock.acquire()
        except BlockingIOError:
            raise InputError(
                f"another run is writing to {self.root}: choose another folder, or first end that "
                "process or close that Calibrator"
            ) from None
        except OSError:
            # The folder is not writable. The first write reports that.
            pass
        else:
            files.remove_temporaries(self.folder)
        if not (resume or self.overwrite) and self.would_replace_a_run():
            self.close()
            raise files.run_exists_error(self.root)
        return self

    def close(self) -> None:
        """Unlock the folder, and delete it if this writer created it and wrote nothing."""
        self._lock.release()

    def write(self, latest: Run, state: Run | None) -> None:
        """Update this rank's files while the run is in progress.

        Args:
            latest: The run whose thresholds, max values and history are written.
            state: The run to write to the state file first, or None to leave that file as it is.
        """

        def write() -> None:
            if state is not None:
                self._write_state(state_file.encode(state))
            for name, data in files.value_files(latest.thresholds, latest.max_values).items():
                self._replace(name, data)
            self._write_history(latest.history)

        self._while_locked(write)

    def write_whole(self, run: Run, with_state: bool = True) -> None:
        """Write a finished run into `root`, and delete any shards that its ranks have saved.

        Args:
            run: The run, with the histograms of all ranks.
            with_state: Whether to write the state file too, and not only the files derived from it.
        """

        def write() -> None:
            self._write_root(run, with_state)
            files.remove_ranks(self.root)

        self._while_locked(write)

    def adopt(self) -> None:
        """Treat the files in the folder as this run's own, in order to resume the run."""
        self.owns_files = True
        with suppress(FileNotFoundError):
            self._state_hashes.add(hash((self.folder / files.STATE).read_bytes()))

    def would_replace_a_run(self) -> bool:
        """Say whether the folder holds an old run. The shards of this job do not count."""
        if self.owns_files:
            return False
        if files.holds_files(self.root) or files.holds_files(self.folder):
            return True
        # All ranks start before any of them writes, so a shard older than this process is old.
        started = psutil.Process().create_time() if self.ranks > 1 else math.inf
        # A shard may vanish here, because another rank is removing the old run at this moment.
        with suppress(FileNotFoundError):
            return any(
                rank >= self.ranks or (shard / files.STATE).stat().st_mtime < started
                for rank, shard in files.rank_folders(self.root).items()
            )
        return False

    def is_damaged(self) -> bool:
        """Say whether a file that was written has since been deleted, moved or changed."""
        written = list(self._written)
        return bool(written) and not (self._lock.is_held() and all(map(self._is_intact, written)))

    def wait_for_other_ranks(self) -> None:
        """Wait briefly until another rank has removed the old run. This is for an idle rank."""
        deadline = time.monotonic() + _PEER_SECONDS
        while self.would_replace_a_run() and time.monotonic() < deadline:
            time.sleep(0.05)

    def pool_if_last(self) -> None:
        """Write the sum of all shards into `root`, if every rank has finished its shard."""
        try:
            with folder_lock(self.root):
                shards = files.rank_folders(self.root).values()
                has_all = len(shards) == self.ranks
                if has_all and all(read_state(shard).settings.finished for shard in shards):
                    self._write_root(load_run(self.root))
        except (OSError, InputError) as error:
            warn(f"cannot pool the ranks' counts in {self.root}: {error}")

    def _write_root(self, run: Run, with_state: bool = True) -> None:
        """Write all files of a run into `root`, and delete any scores of other thresholds."""
        if with_state and self.ranks == 1:
            self._write_state(state_file.encode(run))
        elif with_state:
            files.write_bytes(self.root / files.STATE, state_file.encode(run), durable=True)
        derived = files.value_files(run.thresholds, run.max_values)
        for name, data in (derived | {files.HISTORY: run.history.read()}).items():
            files.write_bytes(self.root / name, data)
        remove_stale_scores(run, self.root)

    def _write_state(self, state: bytes) -> None:
        """Write this rank's state file. The first write removes the old run, for all ranks."""
        path = self.folder / files.STATE
        if self.owns_files:
            files.write_bytes(path, state, durable=True)
        else:
            with folder_lock(self.root):
                replaces = self.would_replace_a_run()
                if replaces and not self.overwrite:
                    raise FileExistsError("another run has appeared there")
                files.write_bytes(path, state, durable=True, outdates=files.DERIVED_FILES)
                if replaces:
                    files.remove_ranks(self.root, keep=self._rank if self.ranks > 1 else None)
                if replaces and self.ranks > 1:
                    files.remove_files(self.root, *files.FILES)
        self.owns_files, self.state_written_at = True, time.monotonic()
        self._state_hashes.add(hash(state))
        self._remember(files.STATE, len(state))

    def _write_history(self, history: History) -> None:
        """Append the new lines to history.jsonl, or rewrite the file if it is damaged."""
        if not self._is_intact(files.HISTORY):
            self._replace(files.HISTORY, history.read())
            return
        size, _ = self._written[files.HISTORY]
        if lines := history.read(start=size):
            with (self.folder / files.HISTORY).open("ab") as file:
                file.write(lines)
            self._remember(files.HISTORY, size + len(lines))

    def _while_locked(self, write: Callable[[], None]) -> None:
        """Call `write` with the lock held. Retry if the folder is deleted or moved meanwhile."""
        for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
            try:
                self._renew_lock()
                write()
            except FileNotFoundError:
                if not attempts_left:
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
        """Say whether this writer has written the state file, and no other has replaced it."""
        return self.owns_files and not self._holds_other_state(self.folder)

    def _holds_other_state(self, folder: Path) -> bool:
        """Say whether a folder holds a valid state file that this run did not write."""
        try:
            state = (folder / files.STATE).read_bytes()
            state_file.decode(state, folder)
        except (FileNotFoundError, InputError):
            # A missing or damaged file may be replaced.
            return False
        return hash(state) not in self._state_hashes

    def _replace(self, name: str, data: bytes) -> None:
        files.write_bytes(self.folder / name, data)
        self._remember(name, len(data))

    def _remember(self, name: str, size: int) -> None:
        self._written[name] = size, (self.folder / name).stat().st_mtime_ns

    def _is_intact(self, name: str) -> bool:
        """Say whether a file is still as this writer left it."""
        with suppress(OSError):
            stat = (self.folder / name).stat()
            return (stat.st_size, stat.st_mtime_ns) == self._written.get(name)
        return False


def save_run(run: Run, folder: Path, overwrite: bool) -> None:
    """Write a complete run to a folder, with its history and any scores that it has stored.

    Args:
        run: The run to save.
        folder: The destination, which is created if necessary.
        overwrite: Whether a run that is there may be replaced.

    Raises:
        InputError: If the folder has another writer, or holds a run that must be kept.
    """
    with closing(RunWriter(folder, overwrite).open()) as writer:
        evaluations, sweep = read_scores(run, files.EVALUATION), read_scores(run, files.SWEEP)
        writer.write_whole(run)
        saved = replace(run, folder=folder)
        for scores in evaluations or ():
            write_scores(saved, files.EVALUATION, scores)
        if sweep is not None:
            write_scores(saved, files.SWEEP, sweep)
