"""sparsecal.json: what makes a folder an exported model. docs/shipping.md describes the format."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError
from sparsecal._run.files import PathLike, write_json
from sparsecal._run.plan import Plan
from sparsecal._run.widths import Weights

MANIFEST = "sparsecal.json"
CODE_FILE = "configuration_sparsecal.py"
STAGING = ".sparsecal-unfinished-"  # how the folder of an export that is being written begins
VERSION = 2
_MAX_BYTES = 1 << 30  # the plan of 30,000 layers with learned biases takes half of this


@dataclass(frozen=True)
class Origin:
    """Where a plan came from, for the model card. None means unknown."""

    model: str | None = None
    method: str | None = None
    data: str | None = None
    scores: dict[str, Any] | None = None  # the figures of an Evaluation


@dataclass(frozen=True)
class Manifest:
    plan: Plan
    origin: Origin
    packed: dict[str, Weights]  # the width of each layer with rounded weights
    tied: dict[str, str]  # for each embedding that reads a packed head, that head
    values: int  # how many numbers the model's state holds
    checksums: dict[str, str]  # the CRC-32 of each file of weights


def is_export(folder: PathLike) -> bool:
    """Whether this is an exported folder, whole or not."""
    return any(Path(folder, name).exists() for name in (MANIFEST, CODE_FILE))


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    if folder.exists() and any(not path.name.startswith(STAGING) for path in folder.iterdir()):
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} holds files that are no export: choose another folder")
        if not overwrite:
            raise InputError(f"{folder} already holds an export: choose another, or overwrite it")


def checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while part := file.read(1 << 22):
            total = zlib.crc32(part, total)
    return f"{total:08x}"


def check_version(version: Any, where: object) -> None:
    if not isinstance(version, int) or version > VERSION:
        raise InputError(
            f"{where} has format version {version}, newer than this sparsecal reads ({VERSION}): "
            "upgrade sparsecal"
        )


def _own_checksum(stored: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(stored, sort_keys=True).encode()):08x}"


def write_manifest(manifest: Manifest, folder: Path) -> None:
    stored = {"format": "sparsecal", "version": VERSION, **vars(manifest)}
    stored |= {"plan": manifest.plan.to_dict(), "origin": asdict(manifest.origin)}
    write_json(folder / MANIFEST, stored | {"crc32": _own_checksum(stored)})


def read_manifest(path: Path) -> Manifest:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
        stored = json.loads(path.read_bytes())
        check_version(stored["version"], path)
        if stored.pop("crc32") != _own_checksum(stored):
            raise ValueError("its checksum does not match")
        if stored["version"] == 1:
            stored["packed"] = {name: f"int{bits}" for name, bits in stored["packed"].items()}
        rest = (stored[key] for key in ("packed", "tied", "values", "checksums"))
        return Manifest(Plan.from_dict(stored["plan"]), Origin(**stored["origin"]), *rest)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
