"""Encodes and compares the fingerprints that tell one model's weights from another's.

A fingerprint is a text of the form `signs:sample` or `signs:sample:sample`:

- `signs` is a hash of the signs of a few weights. Runs of format version 1 have only this part.
- A `sample` holds a few values of each parameter, in base64. Unlike the signs, the values show
  even a light fine-tune.

A run that watched a model train has two samples, one of the first weights and one of the last.
"""

import base64
import zlib
from collections.abc import Mapping

import numpy as np

# A sample holds this many values of each parameter, from at most this many parameters. Together
# they keep a sample at about 27 kB or less, since every run and plan stores one.
VALUES_PER_PARAMETER = 4
MAX_PARAMETERS = 1024
_SAMPLE_ROW = np.dtype([("key", "<u4"), ("values", "<f4", VALUES_PER_PARAMETER)])


def key_of(name: str) -> int:
    """Hash a parameter's name to the 32-bit key that stands for it in a sample."""
    return zlib.crc32(name.encode(errors="replace"))


def encode(signs: str | None, sample: Mapping[int, np.ndarray]) -> str | None:
    """Build a fingerprint.

    Args:
        signs: The hash of some weights' signs, or None if there is none.
        sample: Maps the key of each parameter to its sampled values, fp32 [VALUES].

    Returns:
        The fingerprint, or None if there are neither signs nor samples.
    """
    if not sample:
        return signs
    rows = np.array(sorted(sample.items()), _SAMPLE_ROW)
    return f"{signs or ''}:{base64.b64encode(rows.tobytes()).decode()}"


def extend_fingerprint(first: str | None, latest: str | None) -> str | None:
    """Update the fingerprint of a run whose model is being trained.

    Args:
        first: The run's fingerprint so far. Its first sample is of the weights that it began on.
        latest: The fingerprint of the model's current weights.

    Returns:
        A fingerprint that matches both the first weights and the current ones. That is `first`
        itself if it already matches them, or if it has no sample.
    """
    if first is None or latest is None or ":" not in first or same_weights(first, latest):
        return first
    return ":".join([*first.split(":")[:2], *latest.split(":")[1:]])


def weights_changed(first: str | None, latest: str | None) -> bool:
    """Say whether a model's weights are known to differ from those that a run began on.

    Args:
        first: The run's fingerprint. Only its signs and its first sample are compared.
        latest: The fingerprint of the model's current weights.

    Returns:
        True if the weights differ, and False if they are the same or that cannot be told.
    """
    return first is not None and same_weights(":".join(first.split(":")[:2]), latest) is False


def same_weights(one: str | None, other: str | None) -> bool | None:
    """Say whether two fingerprints are of the same weights, even if their dtypes differ.

    Args:
        one, other: The fingerprints, or None where one is unknown.

    Returns:
        True if any sample of one matches any sample of the other. If no samples can be compared,
        the signs decide. None if the signs cannot be compared either.
    """
    if one is None or other is None:
        return None
    (our_signs, *ours), (their_signs, *theirs) = str(one).split(":"), str(other).split(":")
    verdicts = {_same_sample(a, b) for a in ours for b in theirs} - {None}
    if verdicts:
        return any(verdicts)
    return our_signs == their_signs if our_signs and their_signs else None


def _same_sample(one: str, other: str) -> bool | None:
    """Say whether two samples agree on the parameters that both have. None if there are none.

    A sample leaves out the parameters that were quantized or offloaded.
    """
    try:
        ours, theirs = (np.frombuffer(base64.b64decode(text), _SAMPLE_ROW) for text in (one, other))
    except ValueError:
        return None
    keys, our_rows, their_rows = np.intersect1d(ours["key"], theirs["key"], return_indices=True)
    if not len(keys):
        return None
    a, b = np.nan_to_num(ours["values"][our_rows]), np.nan_to_num(theirs["values"][their_rows])
    # A weight may have been rounded to fp16 and then to bf16, which adds an eighth to the error.
    cast_error = 1.125 * np.maximum(_cast_error(a), _cast_error(b))
    # Merging an adapter into the weights in fp32 changes their last bits too.
    merge_error = 2.0**-20 * np.abs(a).max(1, keepdims=True)
    return bool((np.abs(a - b) <= cast_error + merge_error).all())


def _cast_error(values: np.ndarray) -> np.ndarray:
    """Return how far each fp32 value may be from its original, if it was once cast to 16 bits."""
    bits = values.view(np.uint32)
    # A cast to bf16 clears the low 16 bits, and a cast to fp16 clears the low 13. The error is at
    # most half of the cleared range, measured in fp32's units in the last place.
    ulps = np.select([bits % 2**16 == 0, bits % 2**13 == 0], [2**15, 2**12], 0)
    # Below its normal range, fp16 has a fixed spacing of 2**-24.
    subnormal_error = np.where(ulps > 0, 2.0**-25, 0.0)
    return np.maximum(ulps * np.spacing(np.abs(values)), subnormal_error)
