"""Comparing the fingerprints that tell one model's weights from another's.

A fingerprint is `signs:sample` or `signs:sample:sample`. `signs` is a hash of a few weights'
signs, and all that runs of format version 1 have. A sample holds a few values of each parameter,
which is what shows a light fine-tune. A run that watched training has two: its first and its last.
"""

import base64
import zlib
from collections.abc import Mapping

import numpy as np

VALUES = 4  # of each parameter
MOST_PARAMETERS = 1024
_ROW = np.dtype([("key", "<u4"), ("values", "<f4", VALUES)])


def key_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


def encode(signs: str | None, sample: Mapping[int, np.ndarray]) -> str | None:
    if not sample:
        return signs
    rows = np.array(sorted(sample.items()), _ROW)
    return f"{signs or ''}:{base64.b64encode(rows.tobytes()).decode()}"


def moved_on(first: str | None, latest: str | None) -> str | None:
    """The fingerprint of a run that began on the `first` weights and has reached the `latest`."""
    if first is None or latest is None or ":" not in first or same_weights(first, latest):
        return first
    return ":".join([*first.split(":")[:2], *latest.split(":")[1:]])


def has_moved(first: str | None, latest: str | None) -> bool:
    """Say whether the `latest` weights are known to differ from those that a run began on."""
    return first is not None and same_weights(":".join(first.split(":")[:2]), latest) is False


def same_weights(one: str | None, other: str | None) -> bool | None:
    """Whether two fingerprints are of the same weights, in any dtype. None if they cannot tell."""
    if one is None or other is None:
        return None
    (our_signs, *ours), (their_signs, *theirs) = str(one).split(":"), str(other).split(":")
    verdicts = {_same_sample(a, b) for a in ours for b in theirs} - {None}
    if verdicts:
        return any(verdicts)
    return our_signs == their_signs if our_signs and their_signs else None


def _same_sample(one: str, other: str) -> bool | None:
    """Compares the parameters that both have: a quantised or offloaded one is in neither."""
    try:
        ours, theirs = (np.frombuffer(base64.b64decode(each), _ROW) for each in (one, other))
    except ValueError:
        return None
    shared, here, there = np.intersect1d(ours["key"], theirs["key"], return_indices=True)
    if not len(shared):
        return None
    a, b = np.nan_to_num(ours["values"][here]), np.nan_to_num(theirs["values"][there])
    # A weight may have been rounded to fp16 and then to bf16, which adds an eighth to the error.
    rounding = 1.125 * np.maximum(_rounding_error(a), _rounding_error(b))
    arithmetic = 2.0**-20 * np.abs(a).max(1, keepdims=True)  # of merging an adapter in fp32
    return bool((np.abs(a - b) <= rounding + arithmetic).all())


def _rounding_error(values: np.ndarray) -> np.ndarray:
    """How far each value may be from the one that a 16-bit dtype rounded to it."""
    dropped_bits = values.view(np.uint32)
    # In steps of fp32: bf16 drops 16 of its bits, and fp16 drops 13.
    steps = np.select([dropped_bits % 2**16 == 0, dropped_bits % 2**13 == 0], [2**15, 2**12], 0)
    smallest = 2.0**-25 * (steps > 0)  # fp16 has a fixed step below its normal range
    return np.maximum(steps * np.spacing(np.abs(values)), smallest)
