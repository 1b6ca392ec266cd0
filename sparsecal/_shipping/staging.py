"""Writes a folder whole or not at all, and touches no file that an export did not write."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from sparsecal._errors import warn
from sparsecal._run.manifest import STAGING, files_of_export, list_files

_STAGED = re.compile(re.escape(STAGING) + "[0-9a-f]{32}")
# Old weights under one of transformers' own names would be loaded in place of the new ones.
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_PROSE = ("README", "LICEN", "NOTICE", "COPYING", "USE_POLICY")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a new folder, whose files go to `folder` only once all are written."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    for old in (*folder.parent.glob(f"{STAGING}*"), *folder.glob(f"{STAGING}*")):
        if _STAGED.fullmatch(old.name):  # that of a killed export, unless it is still locked
            with suppress(OSError), _owning(old):
                pass
    # Inside a folder that exists, since that may be a mount point, which no rename can enter.
    staging = (folder if folder.exists() else folder.parent) / f"{STAGING}{uuid.uuid4().hex}"
    with _owning(staging):
        staging.mkdir()
        yield staging
        if folder.exists():
            _move_into(folder, staging)
        else:
            list_files(staging)
            staging.rename(folder)


@contextmanager
def _owning(staging: Path) -> Iterator[None]:
    """Lock the folder, or raise an OSError. It is deleted afterwards."""
    lock = staging.with_name(f"{staging.name}.lock")
    with FileLock(lock, blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):  # Windows cannot, and there filelock deletes the file itself
                lock.unlink()


def _move_into(folder: Path, staging: Path) -> None:
    ours = files_of_export(folder)
    for new in list(staging.iterdir()):
        if new.name.startswith(_PROSE) and new.name not in ours and (folder / new.name).exists():
            warn(f"{folder / new.name} was not written by an export, so it is left as it is")
            new.unlink()
    list_files(staging)
    # Without its config, which comes back last, nothing loads a mix of old and new files.
    (folder / "config.json").unlink(missing_ok=True)
    for old in list(folder.iterdir()):
        is_stale = old.name in ours or _WEIGHTS.fullmatch(old.name)
        if is_stale and old.is_file() and not (staging / old.name).exists():
            old.unlink()
    for new in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
        new.replace(folder / new.name)
