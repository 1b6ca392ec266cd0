"""A run's folder: its file names, and writes that leave every file whole."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sparsecal._errors import InputError

STATE = "calibration.safetensors"
THRESHOLDS = "thresholds.json"
MAX_VALUES = "max_values.json"
HISTORY = "history.jsonl"
EVALUATION = "eval.json"
SWEEP = "sweep.json"
DERIVED_FILES = (THRESHOLDS, MAX_VALUES, HISTORY, EVALUATION, SWEEP)  # a run opens without them
FILES = (STATE, *DERIVED_FILES)

_RETRY_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4)

PathLike = str | os.PathLike[str]


def as_path(given: PathLike) -> Path:
    """A user's path. No shell has expanded a `~` that is given in Python, or behind `--flag=`."""
    return Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises for an unknown user)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses to replace a file while a reader has it open, which is never for long."""
    for pause in _RETRY_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` in one step, or vanishes on an error."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_native_id()}.tmp")
    try:
        yield temporary
        _replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


def write_bytes(
    path: Path, data: bytes, durable: bool = False, outdates: Iterable[str] = ()
) -> None:
    """Replace a file in one step. A durable one also survives a power cut.

    The files beside it that it `outdates` are deleted just before, once the data is on disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(data)
        file.flush()
        if durable:
            os.fsync(file.fileno())
        remove_files(path.parent, *outdates)


def write_error(folder: Path | None, cause: OSError) -> OSError:
    return OSError(f"cannot write to {folder}: {cause.strerror or cause}")


def encode_json(value: object) -> bytes:
    return (json.dumps(value, indent=4, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: object) -> None:
    write_bytes(path, encode_json(value))


def value_files(thresholds: Mapping[str, float], maxima: Mapping[str, float]) -> dict[str, bytes]:
    return {THRESHOLDS: encode_json(thresholds), MAX_VALUES: encode_json(maxima)}


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


def rank_folders(folder: Path) -> dict[int, Path]:
    """The folders in which the ranks of a distributed run have saved their shares."""
    found = {path.parent.name[5:]: path.parent for path in folder.glob(f"rank-*/{STATE}")}
    return dict(sorted((int(rank), path) for rank, path in found.items() if rank.isdecimal()))


def holds_files(folder: Path) -> bool:
    return any((folder / name).exists() for name in FILES)


def holds_run(folder: Path) -> bool:
    return holds_files(folder) or bool(rank_folders(folder))


def run_exists_error(folder: Path) -> InputError:
    return InputError(f"{folder} already holds a run: choose another folder, or overwrite it")


def check_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    if not overwrite and holds_run(folder):
        raise run_exists_error(folder)


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def check_writable(folder: Path) -> None:
    """Refuse, before any slow work, a folder that cannot be made or written."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise write_error(folder, error) from error


def remove_files(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def remove_temporaries(folder: Path) -> None:
    """Delete what a writer that was killed had half written."""
    for name in (STATE, THRESHOLDS, MAX_VALUES, HISTORY):
        for path in folder.glob(f".{name}.*.tmp"):
            with suppress(OSError):
                path.unlink()


def remove_ranks(folder: Path, keep: int | None = None) -> None:
    for rank, path in rank_folders(folder).items():
        if rank != keep:
            remove_files(path, *reversed(FILES))  # the state last, since it marks the folder
            remove_temporaries(path)
            with suppress(OSError):  # anything else in there is not ours to delete
                path.rmdir()
