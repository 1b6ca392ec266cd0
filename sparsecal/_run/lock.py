"""Provides the file locks that keep a second writer out of a run's folder.

Each writer holds the lock `.writer-RANK-of-RANKS.lock`. A single process is rank 0 of 1. If a
process dies, the operating system releases its lock, and the next writer deletes the lock's file.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

# A process holds the folder's exclusive lock only briefly, so a wait this long means it is stuck.
_TIMEOUT_SECONDS = 120


def _delete_and_release(lock: FileLock) -> None:
    # The file is deleted first, or else another process could lock it just before it is deleted.
    # Windows cannot delete a locked file, but there filelock deletes the file on release.
    with suppress(OSError):
        Path(lock.lock_file).unlink()
    lock.release()


@contextmanager
def folder_lock(folder: Path, name: str = ".turn.lock") -> Iterator[None]:
    """Hold an exclusive lock on a folder for a short block, after waiting for other processes.

    Args:
        folder: The folder to lock.
        name: The name of the lock's file. Only blocks that use the same name exclude each other.
    """
    lock = FileLock(folder / name)
    lock.acquire(timeout=_TIMEOUT_SECONDS, poll_interval=0.005)
    try:
        yield
    finally:
        _delete_and_release(lock)


def _live_locks(folder: Path) -> list[Path]:
    """Return the writer locks that some process holds, and delete the files of all others."""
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
    """The lock of one writer. Only the other ranks of the same job may write to the folder too."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self._folder, self._path = folder, folder / f".writer-{rank}-of-{ranks}.lock"
        self._peer_glob = f".writer-*-of-{ranks}.lock"
        # The stat of the locked file shows whether the file at `_path` is still the same one.
        self._held: tuple[FileLock, os.stat_result] | None = None
        self._made_folders: list[Path] = []

    def is_held(self) -> bool:
        """Say whether this writer holds the lock. Deleting or moving the lock's file ends that."""
        with suppress(OSError):
            return self._held is not None and os.path.samestat(self._path.stat(), self._held[1])
        return False

    def acquire(self) -> None:
        """Take the lock, or raise a `BlockingIOError` if the folder has another writer."""
        self._unlock()
        folders = (self._folder, *self._folder.parents)
        self._made_folders += [folder for folder in folders if not folder.exists()]
        with folder_lock(self._folder):
            live = _live_locks(self._folder)
            if self._path in live or not all(path.match(self._peer_glob) for path in live):
                raise BlockingIOError("another run is writing there")
            lock = FileLock(self._path, thread_local=False)
            lock.acquire(blocking=False)
            self._held = lock, self._path.stat()

    def release(self) -> None:
        """Release the lock. Delete its file, and any empty folder that was made to hold it."""
        self._unlock()
        with suppress(OSError):
            # A remaining lock file may belong to a rank that has died, and is then deleted too.
            if any(self._folder.glob(".writer-*.lock")):
                with folder_lock(self._folder):
                    _live_locks(self._folder)
            while self._made_folders:
                self._made_folders.pop(0).rmdir()

    def _unlock(self) -> None:
        if self._held is not None:
            if self.is_held():
                _delete_and_release(self._held[0])
            else:
                # The locked file is gone, so a file of the same name would be another writer's.
                self._held[0].release()
            self._held = None
