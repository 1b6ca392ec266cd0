"""Reads and writes sparsecal.json, the manifest that marks a folder as an exported model.

The manifest lists the files that sparsecal wrote, so that a later export replaces only those.
docs/formats.md describes the format.
"""

from pathlib import Path
from typing import Any

from isal import isal_zlib

from sparsecal._errors import InputError
from sparsecal._run.files import (
    OVERWRITE_ADVICE,
    PathLike,
    as_path,
    check_not_a_file,
    read_json_object,
    write_json,
)
from sparsecal.hf import VERSION_1_FILES

# This is the `quant_method` in an exported config.json.
METHOD = "sparsecal"
MANIFEST = "sparsecal.json"
# This module of an export teaches transformers to load the folder.
CODE_FILE = "configuration_sparsecal.py"
# An export is first written into a subfolder whose name starts with this, and is then moved up.
STAGING = ".sparsecal-unfinished-"
# This is the format version of exported folders.
VERSION = 4


def is_export(folder: PathLike) -> bool:
    """Say whether a folder holds an exported model, which may be incomplete."""
    return any((as_path(folder) / name).exists() for name in (MANIFEST, CODE_FILE))


def check_destination(folder: Path, overwrite: bool) -> None:
    """Check that an export may be written to a folder.

    Args:
        folder: The destination, which need not exist.
        overwrite: Whether a finished export there may be replaced. An unfinished one always may.

    Raises:
        InputError: If the path is a file, or if the folder holds anything that must be kept.
    """
    check_not_a_file(folder)
    if folder.exists() and any(not path.name.startswith(STAGING) for path in folder.iterdir()):
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} holds files but no export: choose another folder")
        if not (overwrite or read_json_object(folder / MANIFEST).get("unfinished")):
            raise InputError(f"{folder} already holds an export: {OVERWRITE_ADVICE}")


def checksum(path: Path) -> str:
    """Compute the CRC-32 of a file, as eight hexadecimal digits."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            crc = isal_zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def check_folder_version(folder: PathLike) -> None:
    """Raise an `InputError` if the folder's manifest has a newer format than this release reads."""
    check_version(read_json_object(Path(folder, MANIFEST)).get("version", VERSION), folder)


def check_version(version: Any, where: object) -> None:
    """Check that this release can read an export's format.

    Args:
        version: The format version, as it was read from a file.
        where: What the error calls the export.

    Raises:
        InputError: If the version is newer than `VERSION`, or is not a whole number.
    """
    if not isinstance(version, int) or version > VERSION:
        raise InputError(
            f"{where} has format version {version}, newer than this sparsecal reads ({VERSION}): "
            "upgrade sparsecal"
        )


def files_of_export(folder: Path) -> list[str]:
    """Return the relative paths of the files that an earlier export wrote into a folder."""
    manifest = read_json_object(folder / MANIFEST)
    # A manifest of version 1 has no list of files.
    return VERSION_1_FILES if manifest.get("version") == 1 else manifest.get("files", [])


def files_in(folder: Path) -> list[str]:
    """Return the sorted relative paths of the files in a folder and in its direct subfolders.

    Subfolders count because a tokenizer keeps its additional chat templates in one.
    """
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def write_manifest(folder: Path, files: list[str], unfinished: bool = False) -> None:
    """Write the manifest of an export.

    Args:
        folder: The exported folder.
        files: The relative paths of the files that sparsecal wrote, which a later export may
            replace.
        unfinished: Whether the files are still being moved in. If that is interrupted, the next
            export replaces the folder's files even without `overwrite`.
    """
    manifest = {"format": "sparsecal", "version": VERSION, "files": files}
    write_json(folder / MANIFEST, manifest | ({"unfinished": True} if unfinished else {}))
