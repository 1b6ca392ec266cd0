"""calibration.safetensors, to and from bytes. docs/formats.md describes the format."""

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

VERSION = 4
MAX_LAYERS = 250_000
_MAX_BINS = 1 << 17  # a layer fed every dtype, with one bin made exact
_MAX_ENTRIES = 1 << 31
_INFINITY = 0x7F800000
# The optional fields of a `Record`, each with the key that it has in the file.
_NOTES = {
    "skipped": "skipped",
    "unsupported_reason": "obstacle",
    "saw_padding": "saw_padding",
    "sensitivity": "sensitivity",
    "expert_group": "bank",
    "stated_threshold": "stated_threshold",
    "stated_max": "stated_max",
}


def _pack(values: np.ndarray) -> np.ndarray:
    """Deflate small integers, all first bytes before all second bytes: most of those are zero."""
    width = (int(values.max(initial=1)).bit_length() + 7) // 8
    planes = values.astype(values.dtype.newbyteorder("<"), copy=False).view(np.uint8)
    deflater = isal_zlib.compressobj(level=1)  # zlib's format, five times as fast
    packed = [deflater.compress(planes[byte :: values.itemsize].copy()) for byte in range(width)]
    return np.frombuffer(b"".join([*packed, deflater.flush()]), np.uint8)


def _unpack(packed: np.ndarray, size: int) -> np.ndarray:
    inflater = zlib.decompressobj()
    planes = np.frombuffer(inflater.decompress(packed.tobytes(), 8 * size + 1), np.uint8)
    if not inflater.eof:
        raise ValueError("the counts do not match their description")
    values = np.zeros((size, 8), np.uint8)
    if size:
        values[:, : len(planes) // size] = planes.reshape(-1, size).T
    return values.view("<i8").ravel()


def encode(run: Run) -> bytes:
    records = run.records
    histograms = [record.seen for record in records] + [record.half for record in records]
    keys = [np.zeros(1, np.uint32), *(histogram.keys for histogram in histograms)]
    tensors = {
        "keys": _pack(np.diff(np.concatenate(keys))),  # modulo 2**32
        "counts": _pack(np.concatenate([histogram.counts for histogram in histograms])),
    }
    for record in records:
        channels = record.channels.table if record.channels else None
        arrays = {"bias": record.bias, "channels": channels, "energy": record.stored_energy}
        for kind, array in arrays.items():
            if array is not None:
                tensors[f"{kind}.{record.layer.name}"] = array
    layers = [
        vars(record.layer)
        | {
            key: getattr(record, field)
            for field, key in _NOTES.items()
            if getattr(record, field) is not None
        }
        | {"seen": _describe(record.seen), "half": _describe(record.half)}
        for record in records
    ]
    metadata = {
        "format": "sparsecal",
        "version": str(VERSION),
        "settings": json.dumps(_settings_to_dict(run.settings), allow_nan=False),
        "layers": json.dumps(layers, allow_nan=False, separators=(",", ":")),
    }
    metadata["crc32"] = _checksum(metadata, tensors)
    return safetensors.numpy.save(tensors, metadata)


def _describe(histogram: Histogram) -> dict[str, float]:
    return {"bins": len(histogram.keys), "max": histogram.max, "nonfinite": histogram.nonfinite}


def _checksum(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32((metadata["settings"] + metadata["layers"]).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return f"{checksum:08x}"


def decode(data: bytes, origin: object) -> Run:
    """`origin` names the file in an error."""
    try:
        tensors = safetensors.numpy.load(data)
        # safetensors reads metadata from a path only; the header is JSON behind its length.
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
        layers = json.loads(metadata["layers"])
        return Run(tuple(_records(layers, tensors)), _settings(json.loads(metadata["settings"])))
    except InputError:
        raise
    except (
        safetensors.SafetensorError,
        zlib.error,
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
    ) as error:
        raise InputError(f"{origin} is corrupt: {error}") from error


def _settings_to_dict(settings: Settings) -> dict[str, Any]:
    recipe = {key: value for key, value in vars(settings.recipe).items() if value is not None}
    return vars(settings) | {"recipe": recipe}


def _settings(stored: dict[str, Any]) -> Settings:
    for key in ("sparsity", "refined_for"):
        if (target := stored.get(key)) is not None:
            stored[key] = target_from_json(target)
    stored = upgrade_run_settings(stored)
    stored.update({key: tuple(stored[key]) for key in ("also_masked", "include", "exclude")})
    stored.update(recipe=Recipe(**stored["recipe"]))
    return Settings(**stored)


def _records(layers: list[dict[str, Any]], tensors: dict[str, np.ndarray]) -> Iterator[Record]:
    described = [layer[part] for part in ("seen", "half") for layer in layers]
    sizes = [each["bins"] for each in described]
    if len(layers) > MAX_LAYERS or max(sizes) > _MAX_BINS or sum(sizes) > _MAX_ENTRIES:
        raise ValueError("it describes more layers or bins than a run can have")
    starts = np.cumsum(sizes)[:-1]
    keys = np.split(np.cumsum(_unpack(tensors["keys"], sum(sizes)), dtype=np.uint32), starts)
    counts = np.split(_unpack(tensors["counts"], sum(sizes)), starts)
    histograms = [
        Histogram(own_keys, own_counts, float(each["max"]), int(each["nonfinite"]))
        for each, own_keys, own_counts in zip(described, keys, counts, strict=True)
    ]
    if any(h.keys.max(initial=0) >= _INFINITY or not math.isfinite(h.max) for h in histograms):
        raise ValueError("a magnitude is not finite")
    for index, layer in enumerate(layers):
        if layer["role"] not in get_args(Role):
            raise ValueError(f"{layer['role']!r} is no kind of layer")
        channels = tensors.get(f"channels.{layer['name']}")
        if channels is not None and channels.shape != (STATISTICS, layer["in_features"]):
            raise ValueError(f"the channels of {layer['name']} do not fit its shape")
        yield Record(
            Layer(*(layer[each.name] for each in fields(Layer))),
            seen=histograms[index],
            half=histograms[len(layers) + index],
            bias=tensors.get(f"bias.{layer['name']}"),
            channels=None if channels is None else ChannelStats(channels),
            stored_energy=tensors.get(f"energy.{layer['name']}"),
            **{field: layer[key] for field, key in _NOTES.items() if key in layer},
        )
