"""The claim that every writer makes on a folder, so that only `overwrite` replaces a run."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from sparsecal._errors import InputError
from sparsecal._run import files, state_file
from sparsecal._run.lock import WriterLock, taking_turns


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
