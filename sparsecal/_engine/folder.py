"""Writes and reads engine.json, with which the engine opens an exported folder without torch.

The file holds a `Decoder` as JSON. Each named tuple is written as `{its class name: [its fields]}`,
and each array as a `Stored`, which points into the folder's safetensors files.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from sparsecal._engine.decoder import (
    Array,
    Block,
    Decoder,
    DeltaRule,
    Matrix,
    Mlp,
    Norm,
    Recurrence,
    Rope,
    Router,
    TokenTable,
    UnsupportedModelError,
)
from sparsecal._engine.engine import Engine
from sparsecal._errors import InputError
from sparsecal.hf import engine_file_1_fits

ENGINE_FILE = "engine.json"
# This is the version of the file's format. A file of a later version is refused.
_VERSION = 2
# These are the only classes that the file may name.
_PARTS = Block, DeltaRule, Matrix, Mlp, Norm, Recurrence, Rope, Router, TokenTable
_CLASSES = {cls.__name__: cls for cls in (Decoder, *_PARTS)}


class Stored(NamedTuple):
    """The location of an array inside a tensor of the folder's safetensors files.

    Attributes:
        tensor: The tensor's name.
        offset: The distance in bytes from the start of the tensor to the start of the array.
        itemsize: The size in bytes of one element.
        shape: The array's shape.
        strides: The array's strides, in bytes.
    """

    tensor: str
    offset: int
    itemsize: int
    shape: list[int]
    strides: list[int]


def write_description(folder: Path, decoder: Decoder, locate: Callable[[Array], Stored]) -> None:
    """Write engine.json into an exported folder.

    Args:
        folder: The folder. Its config.json must already hold the checksums of the weight files.
        decoder: The model that was exported.
        locate: A function that says where one of the decoder's arrays lies in the weight files.
    """

    def to_json(value: Any) -> Any:
        if type(value).__name__ in _CLASSES:
            return {type(value).__name__: list(map(to_json, value))}
        if isinstance(value, list | tuple):
            return list(map(to_json, value))
        if isinstance(value, float) and value == float("inf"):
            return {"Infinity": []}  # Strict JSON has no such number.
        return {"Stored": locate(value)} if hasattr(value, "shape") else value

    config = _read_config(folder)
    contents = {
        "version": _VERSION,
        "checksums": config["quantization_config"]["checksums"],
        "config": _digest(config),
        "decoder": to_json(decoder),
    }
    (folder / ENGINE_FILE).write_text(json.dumps(contents, allow_nan=False) + "\n", "utf-8")


def open_engine(folder: str | Path, in_memory: bool = False) -> Engine:
    """Open an exported folder as an engine.

    Quantized weights are memory-mapped. Float weights are copied, to make them input-major.

    Args:
        folder: The exported folder.
        in_memory: Whether to read the files into memory instead of mapping them. numpy then asks
            for huge pages, which make decoding faster.

    Returns:
        The engine.

    Raises:
        UnsupportedModelError: If the folder has no engine.json, or one that is out of date.
        InputError: If the folder is damaged, or was written by a newer release.
    """
    folder = Path(folder)
    if not (folder / ENGINE_FILE).is_file():
        raise UnsupportedModelError(
            f"the folder has no {ENGINE_FILE}, which an export of a supported family has"
        )
    try:
        contents = json.loads((folder / ENGINE_FILE).read_bytes())
        if contents["version"] > _VERSION:
            raise InputError(f"{folder} was written by a newer sparsecal: upgrade sparsecal")
        config = _read_config(folder)
        # The checksums identify one export, and saving the model again drops them.
        if contents["checksums"] != config["quantization_config"].get("checksums"):
            raise UnsupportedModelError(
                f"{folder} was saved again, so its {ENGINE_FILE} is out of date"
            )
        if contents["version"] == 1:
            matches_config = engine_file_1_fits(config)
        else:
            matches_config = contents["config"] == _digest(config)
        if not matches_config:
            raise UnsupportedModelError(f"{ENGINE_FILE} does not describe the model in config.json")
        tensors: dict[str, np.ndarray] = {}
        for name, checksum in contents["checksums"].items():
            path = folder / name
            memory = np.fromfile(path, np.uint8) if in_memory else np.memmap(path, np.uint8, "r")
            if f"{crc32(memory):08x}" != checksum:
                raise InputError(f"{folder} is damaged: its weights are not those exported")
            tensors |= _tensor_bytes(np.asarray(memory), path)
        return Engine(_from_json(contents["decoder"], tensors))
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{folder} is damaged: {error!r}") from error


def read_safetensors_header(path: Path) -> tuple[dict[str, Any], int]:
    """Read the header of a safetensors file.

    Args:
        path: The file.

    Returns:
        Each tensor's entry (`dtype`, `shape` and `data_offsets`) by its name, and the byte of the
        file from which those offsets count.
    """
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, path.stat().st_size)))
    return {name: entry for name, entry in header.items() if name != "__metadata__"}, 8 + size


def _tensor_bytes(memory: np.ndarray, path: Path) -> dict[str, np.ndarray]:
    """Return a view of each tensor's bytes, given the contents of a safetensors file.

    The safetensors library would copy the tensors, and its numpy reader refuses bf16.
    """
    header, start = read_safetensors_header(path)
    return {name: memory[start:][slice(*entry["data_offsets"])] for name, entry in header.items()}


def _read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_bytes())


def _digest(config: dict[str, Any]) -> str:
    """Return a checksum of a config's values, which shows whether it has been edited."""
    return f"{crc32(json.dumps(config, sort_keys=True).encode()):08x}"


def _from_json(value: Any, tensors: dict[str, np.ndarray]) -> Any:
    """Rebuild a `Decoder`, or any part of one, from its JSON form and the tensors' bytes."""
    if isinstance(value, list):
        return [_from_json(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, fields),) = value.items()
    if tag == "Stored":
        name, offset, itemsize, shape, strides = fields
        # numpy refuses to make an array that would reach past the end of its tensor.
        array = np.ndarray(shape, f"u{itemsize}", tensors[name], offset, strides)
        return np.ascontiguousarray(array)
    return float("inf") if tag == "Infinity" else _CLASSES[tag](*_from_json(fields, tensors))
