"""Writes an exported folder completely or not at all, by way of a staging folder.

Files that no export wrote are never replaced or deleted.
"""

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
    write_manifest,
)
from sparsecal._run.lock import folder_lock

# Only a folder with exactly such a name is deleted as the remains of a killed export.
_STAGING_NAME = re.compile(re.escape(STAGING) + "[0-9a-f]{32}")
# Old weights under one of transformers' own names would be loaded in place of the new ones, so
# they are replaced even if the manifest does not list them.
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
# Every export writes these files, so they too are always replaced.
_ALWAYS_REPLACED = ("config.json", "generation_config.json", MANIFEST, CODE_FILE)


@contextmanager
def staged(folder: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a new staging folder, whose files move to `folder` if the block ends without an error.

    Args:
        folder: The destination. Something may be saved there while the block runs, so the
            destination is checked when the files move.
        overwrite: Replace the files of an earlier export in `folder`.

    Raises:
        InputError: If `folder` holds something that may not be replaced.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Delete the staging folders of killed exports. A running export still holds its folder's lock.
    for old in (*folder.parent.glob(f"{STAGING}*"), *folder.glob(f"{STAGING}*")):
        if _STAGING_NAME.fullmatch(old.name):
            with suppress(OSError), _lock_then_delete(old):
                pass
    # An existing destination may be a mount point, which a rename cannot enter from outside, so
    # the staging folder goes inside it.
    staging = (folder if folder.exists() else folder.parent) / f"{STAGING}{uuid.uuid4().hex}"
    with _lock_then_delete(staging):
        staging.mkdir()
        yield staging
        if not folder.exists():
            write_manifest(staging, files_in(staging))
            # The rename fails if the destination has just appeared with files in it.
            with suppress(OSError):
                staging.rename(folder)
                return
        with folder_lock(folder, f"{STAGING}move.lock"):
            check_destination(folder, overwrite)
            _move_into(folder, staging)


@contextmanager
def _lock_then_delete(staging: Path) -> Iterator[None]:
    """Lock a staging folder, and delete it on exit. Raise an OSError if it is already locked."""
    lock = staging.with_name(f"{staging.name}.lock")
    with FileLock(lock, blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            # Windows cannot delete an open file. There, filelock deletes the lock file itself.
            with suppress(OSError):
                lock.unlink()


def _move_into(folder: Path, staging: Path) -> None:
    """Replace the files of an earlier export in `folder` with the staged ones."""
    listed = {*files_of_export(folder), *_ALWAYS_REPLACED}
    present = set(files_in(folder))
    replaceable = {name for name in present if name in listed or _WEIGHT_FILE.fullmatch(name)}
    for name in (present - replaceable).intersection(files_in(staging)):
        if not filecmp.cmp(folder / name, staging / name, shallow=False):
            warn(f"{folder / name} was not written by an export, so it is left as it is")
        (staging / name).unlink()
    new = sorted({*files_in(staging), MANIFEST})
    # The manifest moves first, marked as unfinished, so that the next export can clean up if this
    # one is killed.
    write_manifest(staging, sorted({*replaceable, *new}), unfinished=True)
    (staging / MANIFEST).replace(folder / MANIFEST)
    # config.json is deleted first and moved in last. Nothing loads a folder without that file, so
    # nothing can load a mix of old and new files.
    for name in sorted(replaceable - {MANIFEST}, key=lambda name: name != "config.json"):
        (folder / name).unlink()
    for name in sorted(set(new) - {MANIFEST}, key=lambda name: name == "config.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    write_manifest(folder, new)
