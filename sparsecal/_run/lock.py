"""File locks that keep a second writer out of a run's folder.

Each writer holds `.writer-RANK-of-RANKS.lock`; a lone process is rank 0 of 1. The operating system
frees the lock of a process that dies, and the next writer deletes its file.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_TURN_SECONDS = 120


def _delete_and_release(lock: FileLock) -> None:
    # In this order, or another process could lock the file just before it is deleted.
    with suppress(OSError):  # Windows cannot, and there filelock deletes the file itself
        Path(lock.lock_file).unlink()
    lock.release()


@contextmanager
def taking_turns(folder: Path, name: str = ".turn.lock") -> Iterator[None]:
    """Run a short block while no other process runs one for this folder."""
    lock = FileLock(folder / name)
    lock.acquire(timeout=_TURN_SECONDS, poll_interval=0.005)
    try:
        yield
    finally:
        _delete_and_release(lock)


def _live_locks(folder: Path) -> list[Path]:
    """The locks that some process holds. The files of the others are deleted."""
    live = []
    for path in folder.glob(".writer-*.lock"):
        lock = FileLock(path)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            live.append(path)
        else:
            _delete_and_release(lock)
    return live


class WriterLock:
    """Shares a folder only with the other ranks of the same job."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self._folder, self._path = folder, folder / f".writer-{rank}-of-{ranks}.lock"
        self._peers = f".writer-*-of-{ranks}.lock"
        self._held: tuple[FileLock, os.stat_result] | None = None
        self._made_folders: list[Path] = []

    def is_held(self) -> bool:
        """False also once the lock's file has been deleted or moved."""
        with suppress(OSError):
            return self._held is not None and os.path.samestat(self._path.stat(), self._held[1])
        return False

    def acquire(self) -> None:
        """Raises BlockingIOError if the folder has another writer."""
        self._let_go()
        self._made_folders += [p for p in (self._folder, *self._folder.parents) if not p.exists()]
        with taking_turns(self._folder):
            live = _live_locks(self._folder)
            if self._path in live or not all(path.match(self._peers) for path in live):
                raise BlockingIOError("another run is writing there")
            lock = FileLock(self._path, thread_local=False)
            lock.acquire(blocking=False)
            self._held = lock, self._path.stat()

    def release(self) -> None:
        """Leave no lock file behind, nor an empty folder that was made for one."""
        self._let_go()
        with suppress(OSError):
            if any(self._folder.glob(".writer-*.lock")):  # perhaps that of a rank that has died
                with taking_turns(self._folder):
                    _live_locks(self._folder)
            while self._made_folders:
                self._made_folders.pop(0).rmdir()

    def _let_go(self) -> None:
        if self._held is not None:
            if self.is_held():
                _delete_and_release(self._held[0])
            else:  # a file of that name would be another writer's
                self._held[0].release()
            self._held = None
