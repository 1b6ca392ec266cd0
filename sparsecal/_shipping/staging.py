"""Writes a folder whole or not at all, and touches no file that an export did not write."""

import filecmp
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from sparsecal._errors import warn
from sparsecal._run.export_manifest import (
    CODE_FILE,
    MANIFEST,
    STAGING,
    check_destination,
    files_in,
    files_of_export,
    mark_folder,
)
from sparsecal._run.lock import taking_turns

_STAGED = re.compile(re.escape(STAGING) + "[0-9a-f]{32}")
# Old weights under one of transformers' own names would be loaded in place of the new ones.
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_ALWAYS_OURS = ("config.json", "generation_config.json", MANIFEST, CODE_FILE)


@contextmanager
def staged(folder: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a new folder, whose files go to `folder` only once all are written.

    Something else may have been saved there meanwhile, so `folder` is checked at that moment.
    """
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
        if not folder.exists():
            mark_folder(staging, files_in(staging))
            with suppress(OSError):  # It fails if the folder has just appeared with files in it.
                staging.rename(folder)
                return
        with taking_turns(folder, f"{STAGING}move.lock"):
            check_destination(folder, overwrite)
            _move_into(folder, staging)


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
    listed = {*files_of_export(folder), *_ALWAYS_OURS}
    present = set(files_in(folder))
    ours = {name for name in present if name in listed or _WEIGHTS.fullmatch(name)}
    for name in (present - ours).intersection(files_in(staging)):
        if not filecmp.cmp(folder / name, staging / name, shallow=False):
            warn(f"{folder / name} was not written by an export, so it is left as it is")
        (staging / name).unlink()
    new = sorted({*files_in(staging), MANIFEST})
    mark_folder(staging, sorted({*ours, *new}), unfinished=True)
    (staging / MANIFEST).replace(folder / MANIFEST)
    # Without its config, which comes back last, nothing loads a mix of old and new files.
    for name in sorted(ours - {MANIFEST}, key=lambda name: name != "config.json"):
        (folder / name).unlink()
    for name in sorted(set(new) - {MANIFEST}, key=lambda name: name == "config.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    mark_folder(folder, new)
