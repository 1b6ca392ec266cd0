"""engine.json: a `Decoder` whose arrays lie in an exported folder's files of weights."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from sparsecal._engine import decoder as parts
from sparsecal._engine.decoder import Array, Decoder, NotCoveredError
from sparsecal._engine.engine import Engine
from sparsecal._errors import InputError

DESCRIPTION = "engine.json"
_VERSION = 1


class Stored(NamedTuple):
    """Where an array is, inside a tensor of the files. Sizes are in bytes."""

    tensor: str
    offset: int
    itemsize: int
    shape: list[int]
    strides: list[int]


_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Decoder,
        parts.Block,
        parts.Mlp,
        parts.Router,
        parts.Norm,
        parts.Matrix,
        parts.Rope,
    )
}


def write_description(folder: Path, decoder: Decoder, locate: Callable[[Array], Stored]) -> None:
    """The folder's config must have its checksums already."""

    def plain(value: Any) -> Any:
        if type(value).__name__ in _KINDS:
            return {type(value).__name__: list(map(plain, value))}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, float) and value == float("inf"):
            return {"Infinity": []}  # strict JSON has no such number
        return {"Stored": locate(value)} if hasattr(value, "shape") else value

    stored = {"version": _VERSION, "checksums": _checksums(folder), "decoder": plain(decoder)}
    (folder / DESCRIPTION).write_text(json.dumps(stored, allow_nan=False) + "\n", "utf-8")


def open_engine(folder: str | Path, in_memory: bool = False) -> Engine:
    """Rounded weights are memory-mapped. Float weights are copied, as [inputs, outputs].

    `in_memory` reads the files instead. numpy then asks for huge pages, which decode faster.
    """
    folder = Path(folder)
    if not (folder / DESCRIPTION).is_file():
        raise NotCoveredError(f"{folder} has no {DESCRIPTION}")
    try:
        stored = json.loads((folder / DESCRIPTION).read_bytes())
        if stored["version"] > _VERSION:
            raise InputError(f"{folder} was written by a newer sparsecal: upgrade sparsecal")
        if stored["checksums"] != _checksums(folder):
            raise NotCoveredError(f"{folder} has been saved again since its {DESCRIPTION} was")
        tensors: dict[str, np.ndarray] = {}
        for name, checksum in stored["checksums"].items():
            path = folder / name
            memory = np.fromfile(path, np.uint8) if in_memory else np.memmap(path, np.uint8, "r")
            if f"{crc32(memory):08x}" != checksum:
                raise InputError(f"{folder} is damaged: its weights are not those exported")
            tensors |= _tensors_in(np.asarray(memory), path)
        return Engine(_built(stored["decoder"], tensors))
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{folder} is damaged: {error!r}") from error


def header_of(path: Path) -> tuple[dict[str, Any], int]:
    """What a safetensors file says of each tensor, and the byte at which their values begin."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, path.stat().st_size)))
    return {name: each for name, each in header.items() if name != "__metadata__"}, 8 + size


def _tensors_in(memory: np.ndarray, path: Path) -> dict[str, np.ndarray]:
    """The bytes of each. safetensors' own reader would copy them, and refuses bf16."""
    header, start = header_of(path)
    return {name: memory[start:][slice(*each["data_offsets"])] for name, each in header.items()}


def _checksums(folder: Path) -> dict[str, str] | None:
    """They stand for one export. Saving a model again drops them."""
    return json.loads((folder / "config.json").read_bytes())["quantization_config"].get("checksums")


def _built(value: Any, tensors: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_built(each, tensors) for each in value]
    if not isinstance(value, dict):
        return value
    ((kind, fields),) = value.items()
    if kind == "Stored":  # numpy refuses an array that would reach past its tensor
        name, offset, itemsize, shape, strides = fields
        return np.ascontiguousarray(
            np.ndarray(shape, f"u{itemsize}", tensors[name], offset, strides)
        )
    return float("inf") if kind == "Infinity" else _KINDS[kind](*_built(fields, tensors))
