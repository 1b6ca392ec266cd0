"""Names the files in a run's folder, and replaces files atomically so that none is ever partial."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError

# The state file holds the run itself: its settings and its histograms.
STATE = "calibration.safetensors"
THRESHOLDS = "thresholds.json"
MAX_VALUES = "max_values.json"
HISTORY = "history.jsonl"
SPILL = "spill"  # `ship` names its temporary files in a run's folder after this.
EVALUATION = "eval.json"
SWEEP = "sweep.json"
# A run can be loaded without any of these.
DERIVED_FILES = (THRESHOLDS, MAX_VALUES, HISTORY, EVALUATION, SWEEP)
FILES = (STATE, *DERIVED_FILES)

OVERWRITE_ADVICE = "choose another folder, or replace it with overwrite=True (--overwrite)"
# Reading a missing or damaged JSON file, or using what it holds, raises one of these.
DAMAGED_JSON_ERRORS = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError)
# Windows refuses to replace a file while a reader has it open, which is never for long.
_RETRY_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4)

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Convert a user's path to a `Path`, and expand a leading `~`.

    No shell expands the `~` of a path that is given in Python or as `--flag=~/path`.
    """
    # `Path.expanduser` would raise an error for an unknown user.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _replace_with_retries(source: Path, target: Path) -> None:
    for seconds in _RETRY_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def write_bytes(
    path: Path, data: bytes, durable: bool = False, outdates: Iterable[str] = ()
) -> None:
    """Replace a file atomically. If the write fails, the old file stays as it was.

    Args:
        path: The file to write. Its folder is created if necessary.
        data: The file's new content.
        durable: Whether to wait until the data is on the disk, so that it survives a power cut.
        outdates: The names of files in the same folder that the new file makes stale. They are
            deleted after the data has been written, and just before the file is replaced.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_native_id()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
            remove_files(path.parent, *outdates)
        _replace_with_retries(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


def write_error(folder: Path | None, cause: OSError) -> OSError:
    """Return an error that names the run's folder, and not the temporary file that failed."""
    return OSError(f"cannot write to {folder}: {cause.strerror or cause}")


def _encode_json(value: object) -> bytes:
    return (json.dumps(value, indent=4, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: object) -> None:
    """Replace a file atomically with a value as strict JSON, which has no NaN or infinity."""
    write_bytes(path, _encode_json(value))


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file is missing or damaged."""
    with suppress(*DAMAGED_JSON_ERRORS):
        if isinstance(stored := json.loads(path.read_bytes()), dict):
            return stored
    return {}


def value_files(thresholds: Mapping[str, float], maxima: Mapping[str, float]) -> dict[str, bytes]:
    """Return {file name: content} for thresholds.json and max_values.json."""
    return {THRESHOLDS: _encode_json(thresholds), MAX_VALUES: _encode_json(maxima)}


def rank_folder(folder: Path, rank: int) -> Path:
    """Return the subfolder in which one rank of a distributed run saves its shard."""
    return folder / f"rank-{rank}"


def rank_folders(folder: Path) -> dict[int, Path]:
    """Return {rank: subfolder}, ordered by rank, for the ranks that have saved a shard."""
    shards = (path.parent for path in folder.glob(f"rank-*/{STATE}"))
    by_rank = {path.name.removeprefix("rank-"): path for path in shards}
    return dict(sorted((int(rank), path) for rank, path in by_rank.items() if rank.isdecimal()))


def holds_files(folder: Path) -> bool:
    """Say whether any file of a run lies directly in a folder."""
    return any((folder / name).exists() for name in FILES)


def holds_run(folder: Path) -> bool:
    """Say whether a folder holds any file of a run, or the shard of any rank."""
    return holds_files(folder) or bool(rank_folders(folder))


def run_exists_error(folder: Path) -> InputError:
    return InputError(f"{folder} already holds a run: {OVERWRITE_ADVICE}")


def check_not_a_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")


def check_free(folder: Path, overwrite: bool) -> None:
    """Check that a new run may be written to a folder.

    Args:
        folder: The destination, which need not exist.
        overwrite: Whether a run that is there may be replaced.

    Raises:
        InputError: If the path is a file, or if the folder holds a run that must be kept.
    """
    check_not_a_file(folder)
    if not overwrite and holds_run(folder):
        raise run_exists_error(folder)


def nearest_existing(folder: Path) -> Path:
    """Return the folder if it exists, and otherwise its nearest ancestor that does."""
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def check_writable(folder: Path) -> None:
    """Raise an `OSError` if a folder cannot be created or written. Call this before slow work."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise write_error(folder, error) from error


def remove_files(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def remove_temporaries(folder: Path) -> None:
    """Delete the half-written temporary files that a killed writer left behind."""
    for name in (STATE, THRESHOLDS, MAX_VALUES, HISTORY, SPILL):
        for path in folder.glob(f".{name}.*.tmp"):
            with suppress(OSError):
                path.unlink()


def remove_ranks(folder: Path, keep: int | None = None) -> None:
    """Delete the shards of all ranks in a run's folder, except that of the rank `keep`."""
    for rank, path in rank_folders(folder).items():
        if rank != keep:
            # The state file goes last, because it is what marks the subfolder as a shard.
            remove_files(path, *reversed(FILES))
            remove_temporaries(path)
            # The subfolder stays if it holds other files, which sparsecal must not delete.
            with suppress(OSError):
                path.rmdir()
