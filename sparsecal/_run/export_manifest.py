"""sparsecal.json: what marks a folder as an exported model. docs/formats.md has the format."""

import json
from pathlib import Path
from typing import Any

from isal import isal_zlib

from sparsecal._errors import InputError
from sparsecal._run.files import PathLike, as_path, write_json
from sparsecal.hf import VERSION_1_FILES

METHOD = "sparsecal"  # the `quant_method` in an exported config
MANIFEST = "sparsecal.json"
CODE_FILE = "configuration_sparsecal.py"
STAGING = ".sparsecal-unfinished-"  # how the folder of an export that is being written begins
VERSION = 3


def is_export(folder: PathLike) -> bool:
    """Whether this is an exported folder, whole or not."""
    return any((as_path(folder) / name).exists() for name in (MANIFEST, CODE_FILE))


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    if folder.exists() and any(not path.name.startswith(STAGING) for path in folder.iterdir()):
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} holds files that are no export: choose another folder")
        if not (overwrite or _stored(folder).get("unfinished")):
            raise InputError(f"{folder} already holds an export: choose another, or overwrite it")


def checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while part := file.read(1 << 22):
            total = isal_zlib.crc32(part, total)
    return f"{total:08x}"


def check_folder_version(folder: PathLike) -> None:
    check_version(_stored(Path(folder)).get("version", VERSION), folder)


def check_version(version: Any, where: object) -> None:
    if not isinstance(version, int) or version > VERSION:
        raise InputError(
            f"{where} has format version {version}, newer than this sparsecal reads ({VERSION}): "
            "upgrade sparsecal"
        )


def _stored(folder: Path) -> dict[str, Any]:
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return stored if isinstance(stored, dict) else {}


def files_of_export(folder: Path) -> list[str]:
    """The files that an earlier export wrote there. Version 1 kept no list of them."""
    stored = _stored(folder)
    return VERSION_1_FILES if stored.get("version") == 1 else stored.get("files", [])


def files_in(folder: Path) -> list[str]:
    """One level down too, where a tokenizer keeps its further chat templates."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def mark_folder(folder: Path, files: list[str], unfinished: bool = False) -> None:
    """Record the files that sparsecal wrote, which a later export may replace.

    An `unfinished` folder is one whose files are being moved in. If that is cut short, the next
    export replaces it unasked.
    """
    manifest = {"format": "sparsecal", "version": VERSION, "files": files}
    write_json(folder / MANIFEST, manifest | ({"unfinished": True} if unfinished else {}))
