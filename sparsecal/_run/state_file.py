"""Converts a run to and from the bytes of calibration.safetensors, which is its state file.

The histograms of all layers are concatenated into two compressed tensors, `keys` and `counts`. The
settings and a description of each layer are JSON in the file's metadata. docs/formats.md has the
details.
"""

import json
import math
import zlib
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, get_args

import numpy as np
import safetensors.numpy
from isal import isal_zlib

from sparsecal._errors import InputError
from sparsecal._run.channels import STATISTICS, ChannelStats
from sparsecal._run.histogram import Histogram
from sparsecal._run.layers import Layer, Role, target_from_json
from sparsecal._run.record import Recipe, Record, Settings
from sparsecal._run.run import Run
from sparsecal.hf import upgrade_run_settings

# This is the format version of the state file.
VERSION = 4
# These limits keep a damaged file from claiming so much data that decoding runs out of memory. The
# limit on one histogram allows for a layer that was fed every dtype, with one bin made exact.
_MAX_LAYERS = 250_000
_MAX_BINS_PER_HISTOGRAM = 1 << 17
_MAX_BINS_IN_ALL = 1 << 31
# This is the fp32 bit pattern of infinity. The key of every finite magnitude is lower.
_INFINITY_KEY = 0x7F800000
# This maps the optional fields of a `Record` to the keys that they have in the file.
_OPTIONAL_FIELDS = {
    "skipped": "skipped",
    "unsupported_reason": "obstacle",
    "saw_padding": "saw_padding",
    "sensitivity": "sensitivity",
    "expert_group": "bank",
    "stated_threshold": "stated_threshold",
    "stated_max": "stated_max",
}
# Decoding a damaged file raises one of these, or else an error of safetensors.
_CORRUPTION_ERRORS = (zlib.error, ValueError, LookupError, TypeError, RecursionError)


def _compress(values: np.ndarray) -> np.ndarray:
    """Compress an array of non-negative integers to uint8.

    The lowest bytes of all values come first, then all second bytes, and so on. Most of the higher
    bytes are zero, so this order compresses well. Bytes that are zero in every value are left out.
    """
    used_bytes = (int(values.max(initial=1)).bit_length() + 7) // 8
    raw = values.astype(values.dtype.newbyteorder("<"), copy=False).view(np.uint8)
    # ISA-L writes zlib's format five times as fast as zlib does.
    deflater = isal_zlib.compressobj(level=1)
    chunks = [deflater.compress(raw[byte :: values.itemsize].copy()) for byte in range(used_bytes)]
    return np.frombuffer(b"".join([*chunks, deflater.flush()]), np.uint8)


def _decompress(compressed: np.ndarray, size: int) -> np.ndarray:
    """Undo `_compress`, and return the values as int64 [size]."""
    inflater = zlib.decompressobj()
    raw = np.frombuffer(inflater.decompress(compressed.tobytes(), 8 * size + 1), np.uint8)
    if not inflater.eof:
        raise ValueError("the counts do not match their description")
    values = np.zeros((size, 8), np.uint8)
    if size:
        values[:, : len(raw) // size] = raw.reshape(-1, size).T
    return values.view("<i8").ravel()


def encode(run: Run) -> bytes:
    """Serialize a run's settings and records. The history and the scores have files of their own.

    Args:
        run: The run to store.

    Returns:
        The content of a state file.
    """
    records = run.records
    histograms = [record.seen for record in records] + [record.half for record in records]
    keys = [np.zeros(1, np.uint32), *(histogram.keys for histogram in histograms)]
    tensors = {
        # The differences between keys are small. They wrap modulo 2**32 between two histograms.
        "keys": _compress(np.diff(np.concatenate(keys))),
        "counts": _compress(np.concatenate([histogram.counts for histogram in histograms])),
    }
    for record in records:
        channels = record.channels.table if record.channels else None
        arrays = {"bias": record.bias, "channels": channels, "energy": record.stored_energy}
        for prefix, array in arrays.items():
            if array is not None:
                tensors[f"{prefix}.{record.name}"] = array
    settings = vars(run.settings) | {"recipe": _without_none(vars(run.settings.recipe))}
    layers = [_describe_record(record) for record in records]
    metadata = {
        "format": "sparsecal",
        "version": str(VERSION),
        "settings": json.dumps(settings, allow_nan=False),
        "layers": json.dumps(layers, allow_nan=False, separators=(",", ":")),
    }
    metadata["crc32"] = _checksum(metadata, tensors)
    return safetensors.numpy.save(tensors, metadata)


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _describe_record(record: Record) -> dict[str, Any]:
    """Return the JSON entry of one layer, which holds all of its record except the arrays."""
    optional = {key: getattr(record, field) for field, key in _OPTIONAL_FIELDS.items()}
    entry = vars(record.layer) | _without_none(optional)
    for key, part in (("seen", record.seen), ("half", record.half)):
        entry[key] = {"bins": len(part.keys), "max": part.max, "nonfinite": part.nonfinite}
    return entry


def _checksum(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32((metadata["settings"] + metadata["layers"]).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return f"{checksum:08x}"


def decode(data: bytes, origin: object) -> Run:
    """Deserialize a run that this release or an earlier one encoded.

    Args:
        data: The content of a state file.
        origin: What an error calls the data, such as the file's path.

    Returns:
        The run, without a history or a folder.

    Raises:
        InputError: If the data is corrupt, is not sparsecal's, or has a newer format.
    """
    try:
        tensors = safetensors.numpy.load(data)
        # safetensors reads metadata only from a path. The header is JSON after an 8-byte length.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        metadata = header.get("__metadata__") or {}
        if metadata.get("format") != "sparsecal":
            raise InputError(f"{origin} was not written by sparsecal")
        if int(metadata["version"]) > VERSION:
            raise InputError(
                f"{origin} has format version {metadata['version']}, newer than this sparsecal "
                f"reads ({VERSION}): upgrade sparsecal"
            )
        if metadata["crc32"] != _checksum(metadata, tensors):
            raise ValueError("its checksum does not match")
        records = tuple(_decode_records(json.loads(metadata["layers"]), tensors))
        return Run(records, _decode_settings(json.loads(metadata["settings"])))
    except InputError:
        raise
    except (safetensors.SafetensorError, *_CORRUPTION_ERRORS) as error:
        raise InputError(f"{origin} is corrupt: {error}") from error


def _decode_settings(stored: dict[str, Any]) -> Settings:
    for key in ("sparsity", "refined_for"):
        if (target := stored.get(key)) is not None:
            stored[key] = target_from_json(target)
    stored = upgrade_run_settings(stored)
    stored.update({key: tuple(stored[key]) for key in ("also_masked", "include", "exclude")})
    stored.update(recipe=Recipe(**stored["recipe"]))
    return Settings(**stored)


def _decode_records(layers: list[Any], tensors: dict[str, np.ndarray]) -> Iterator[Record]:
    """Yield the records, from the layers' JSON entries and the file's tensors."""
    # The tensors hold every layer's `seen` histogram first, and then every layer's `half`.
    headers = [layer[part] for part in ("seen", "half") for layer in layers]
    sizes = [header["bins"] for header in headers]
    total, starts = sum(sizes), np.cumsum(sizes)[:-1]
    if (
        len(layers) > _MAX_LAYERS
        or max(sizes) > _MAX_BINS_PER_HISTOGRAM
        or total > _MAX_BINS_IN_ALL
    ):
        raise ValueError("it describes more layers or bins than a run can have")
    all_keys = np.split(np.cumsum(_decompress(tensors["keys"], total), dtype=np.uint32), starts)
    all_counts = np.split(_decompress(tensors["counts"], total), starts)
    histograms = [
        Histogram(keys, counts, float(header["max"]), int(header["nonfinite"]))
        for header, keys, counts in zip(headers, all_keys, all_counts, strict=True)
    ]
    if any(h.keys.max(initial=0) >= _INFINITY_KEY or not math.isfinite(h.max) for h in histograms):
        raise ValueError("a magnitude is not finite")
    for index, layer in enumerate(layers):
        if layer["role"] not in get_args(Role):
            raise ValueError(f"{layer['role']!r} is not a role that a layer can have")
        channels = tensors.get(f"channels.{layer['name']}")
        if channels is not None and channels.shape != (STATISTICS, layer["in_features"]):
            raise ValueError(f"the channels of {layer['name']} do not fit its shape")
        yield Record(
            Layer(*(layer[field.name] for field in fields(Layer))),
            seen=histograms[index],
            half=histograms[len(layers) + index],
            bias=tensors.get(f"bias.{layer['name']}"),
            channels=None if channels is None else ChannelStats(channels),
            stored_energy=tensors.get(f"energy.{layer['name']}"),
            **{field: layer[key] for field, key in _OPTIONAL_FIELDS.items() if key in layer},
        )
