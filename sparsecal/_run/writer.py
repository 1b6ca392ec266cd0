"""The one writer of a run's folder."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import psutil

from sparsecal._errors import InputError, warn
from sparsecal._run import files, state_file
from sparsecal._run.files import History
from sparsecal._run.lock import WriterLock, taking_turns
from sparsecal._run.run import Run
from sparsecal._run.scores import read_scores, remove_stale_scores, write_scores
from sparsecal._run.store import load_run, read_state


class Claim:
    """The right to write a folder. A run that is there stays whole until `write_state`."""

    def __init__(self, root: files.PathLike, overwrite: bool, rank: int = 0, ranks: int = 1):
        self.root = files.as_path(root).absolute()  # the run's folder
        self.folder = self.root  # where this process writes
        self.overwrite = overwrite
        self.owns_files = False  # whether the files in `folder` are this run's
        self._lock = WriterLock(self.root, rank, ranks)
        self._own_states: set[int] = set()  # a hash of each state that this run has written

    def acquire(self, resume: bool = False) -> Self:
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
            self.release()
            raise files.taken_error(self.root)
        return self

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def adopt(self) -> None:
        """Treat the files that are there as this run's own, to resume it."""
        self.owns_files = True
        with suppress(FileNotFoundError):
            self._own_states.add(hash((self.folder / files.STATE).read_bytes()))

    def would_replace_a_run(self) -> bool:
        return not self.owns_files and files.holds_run(self.root)

    def is_locked(self) -> bool:
        return self._lock.is_held()

    def renew(self) -> None:
        """Lock again if the folder was deleted or moved, unless another run has taken its place."""
        if self._lock.is_held():
            return
        self._lock.acquire()
        if self.owns_files and any(map(self._holds_other_state, {self.root, self.folder})):
            self._lock.release()
            raise FileExistsError("another run has appeared there")

    def write_state(self, state: bytes) -> None:
        """Write the state file. The first write replaces the run that was in the folder."""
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
                    self._remove_old_run()
        self.owns_files = True
        self._own_states.add(hash(state))

    def write_final_state(self, state: bytes) -> None:
        """Write the state of the whole run, over all its ranks, into `root`."""
        self.write_state(state)

    def _remove_old_run(self) -> None:
        files.remove_ranks(self.root)

    def _holds_other_state(self, folder: Path) -> bool:
        try:
            state = (folder / files.STATE).read_bytes()
            state_file.decode(state, folder)
        except (FileNotFoundError, InputError):
            return False  # a missing or damaged file may be replaced
        return hash(state) not in self._own_states


# A folder that several ranks write: each saves its share of the counts in `rank-N/`.
# The ranks agree through the files alone, since at exit there is no process group.

_PEER_SECONDS = 5.0  # a rank that has counts writes them well within this


class ShareClaim(Claim):
    """One rank's claim. The first rank to write removes the old run for all of them."""

    def __init__(self, root: files.PathLike, overwrite: bool, rank: int, ranks: int) -> None:
        super().__init__(root, overwrite, rank, ranks)
        self.folder, self._rank, self._ranks = files.rank_folder(self.root, rank), rank, ranks

    def would_replace_a_run(self) -> bool:
        """Whether the folder holds anything but the shares that this job's other ranks wrote."""
        if self.owns_files:
            return False
        if files.holds_files(self.root) or files.holds_files(self.folder):
            return True
        # All ranks had started before any of them wrote, so an older share is another job's.
        started = psutil.Process().create_time()
        with suppress(FileNotFoundError):  # another rank is just removing them
            return any(
                rank >= self._ranks or (share / files.STATE).stat().st_mtime < started
                for rank, share in files.rank_folders(self.root).items()
            )
        return False

    def wait_for_other_ranks(self) -> None:
        """For a rank with no counts: wait for one that has some to remove the old run."""
        deadline = time.monotonic() + _PEER_SECONDS
        while self.would_replace_a_run() and time.monotonic() < deadline:
            time.sleep(0.05)

    def write_final_state(self, state: bytes) -> None:
        files.write_bytes(self.root / files.STATE, state, durable=True)

    def pool_if_last(self) -> None:
        """Once every rank's share is finished, write their sum into the run's folder."""
        try:
            with taking_turns(self.root):
                shares = files.rank_folders(self.root).values()
                if len(shares) == self._ranks and all(
                    read_state(share).settings.finished for share in shares
                ):
                    pooled = load_run(self.root)
                    self.write_final_state(state_file.encode(pooled))
                    write_derived_files(pooled, self.root)
        except (OSError, InputError) as error:
            warn(f"cannot pool the ranks' counts in {self.root}: {error}")

    def _remove_old_run(self) -> None:
        files.remove_ranks(self.root, keep=self._rank)
        files.remove_files(self.root, *files.FILES)


def new_claim(folder: files.PathLike, overwrite: bool, rank: int, ranks: int) -> Claim:
    return Claim(folder, overwrite) if ranks == 1 else ShareClaim(folder, overwrite, rank, ranks)


_TRIES = 3


def write_derived_files(run: Run, folder: Path) -> None:
    """Make every other file in the folder agree with its state, which is this run's."""
    files.write_values(folder, run.thresholds, run.max_values)
    files.write_bytes(folder / files.HISTORY, run.history.read())
    remove_stale_scores(run, folder)


def write_final(run: Run, claim: Claim, with_state: bool = True) -> None:
    """Write a whole run, in place of any shares that its ranks have saved."""

    def write() -> None:
        if with_state:
            claim.write_final_state(state_file.encode(run))
        write_derived_files(run, claim.root)
        files.remove_ranks(claim.root)

    _while_claimed(claim, write)


def _while_claimed(claim: Claim, write: Callable[[], None]) -> None:
    """Call `write`, and again if the folder is deleted or moved in the middle of it."""
    for tries_left in reversed(range(_TRIES)):
        try:
            claim.renew()
            write()
        except FileNotFoundError:
            if not tries_left:
                raise
        else:
            if claim.is_locked():
                return


class Writer:
    """The repeated writes of a run that is still counting."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.state_is_stale = False  # counts have come since the state was written
        self.state_written_at = -math.inf
        self._written: dict[str, tuple[int, int]] = {}  # name: size, and time of the last change

    def is_damaged(self) -> bool:
        """Whether a file that was written has since been deleted, moved or changed."""
        written = list(self._written)
        return bool(written) and not (self.claim.is_locked() and all(map(self._is_intact, written)))

    def write(self, latest: Run, state: Run | None) -> None:
        """Write the values and the history of `latest`, and before them any `state`."""

        def write() -> None:
            if state is not None:
                self.claim.write_state(encoded := state_file.encode(state))
                self._remember(files.STATE, len(encoded))
                self.state_is_stale, self.state_written_at = False, time.monotonic()
            self._replace(files.THRESHOLDS, files.encode_json(latest.thresholds))
            self._replace(files.MAX_VALUES, files.encode_json(latest.max_values))
            self._extend_history(latest.history)

        _while_claimed(self.claim, write)

    def _extend_history(self, history: History) -> None:
        if not self._is_intact(files.HISTORY):
            self._replace(files.HISTORY, history.read())
        elif lines := history.read(start=(size := self._written[files.HISTORY][0])):
            with (self.claim.folder / files.HISTORY).open("ab") as file:
                file.write(lines)
            self._remember(files.HISTORY, size + len(lines))

    def _replace(self, name: str, data: bytes) -> None:
        files.write_bytes(self.claim.folder / name, data)
        self._remember(name, len(data))

    def _remember(self, name: str, size: int) -> None:
        self._written[name] = size, (self.claim.folder / name).stat().st_mtime_ns

    def _is_intact(self, name: str) -> bool:
        with suppress(OSError):
            found = (self.claim.folder / name).stat()
            return (found.st_size, found.st_mtime_ns) == self._written.get(name)
        return False


def save_run(run: Run, folder: Path, overwrite: bool) -> None:
    """Write a whole folder: the state, the history and any stored scores."""
    with Claim(folder, overwrite).acquire() as claim:
        scores = {name: read_scores(run, name) for name in (files.EVALUATION, files.SWEEP)}
        write_final(run, claim)
        for name, stored in scores.items():
            if stored is not None:
                write_scores(replace(run, folder=folder), name, stored)
