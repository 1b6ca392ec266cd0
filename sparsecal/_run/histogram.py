"""Defines the histogram of input magnitudes, from which every threshold is computed.

A magnitude's bin is given by the top bits of its fp32 bit pattern. So the bins are about evenly
spaced on a log scale, no range has to be known in advance, and two histograms merge by addition.
"""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# Shifting an fp32 bit pattern right by this much gives its bin. That keeps 8 bits of the mantissa,
# so a bin is at most 2**-8 = 0.4% wide.
FP32_SHIFT = 15


@lru_cache
def _kept_fraction(sparsity: float) -> tuple[int, int]:
    """Return 1 - sparsity exactly, as a numerator and a denominator."""
    # This starts from the decimal digits that were typed, because in binary 1 - 0.9 is 0.0999...
    return (1 - Fraction(str(sparsity))).as_integer_ratio()


def rank_of(sparsity: float, count: int) -> int:
    """Compute k, such that the threshold is the k-th largest magnitude.

    Args:
        sparsity: The fraction of the values to mask.
        count: The number of values.

    Returns:
        How many values the mask keeps, which is at least 1.
    """
    numerator, denominator = _kept_fraction(sparsity)
    return max(1, count * numerator // denominator)


def _merge(
    left: np.ndarray, left_counts: np.ndarray, right: np.ndarray, right_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge two ascending arrays of keys. Return their union, and the summed count of each key."""
    keys = np.concatenate([left, right])
    # numpy's stable sort merges two sorted runs in linear time.
    order = keys.argsort(kind="stable")
    keys, totals = keys[order], np.concatenate([left_counts, right_counts])[order].cumsum()
    # A key occurs once or twice. Its count is the rise of the running total up to its last entry.
    is_last = np.ones(len(keys), bool)
    is_last[:-1] = keys[1:] != keys[:-1]
    ends = is_last.nonzero()[0]
    counts = totals[ends]
    counts[1:] -= counts[:-1]
    return keys[ends], counts


@dataclass(frozen=True, eq=False)
class Histogram:
    """A sparse histogram of magnitudes, which stores only its occupied bins.

    It is false if it has seen no value at all. Adding two gives the histogram of all their values.

    Attributes:
        keys: uint32 [bins], ascending. A key is the fp32 bit pattern of a bin's lower edge.
        counts: int64 [bins]. The number of values in each bin.
        max: The largest finite magnitude, exactly.
        nonfinite: The number of NaN and infinite values, which are in no bin.
    """

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))
    counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    max: float = 0.0
    nonfinite: int = 0

    def __bool__(self) -> bool:
        return bool(len(self.keys) or self.nonfinite)

    def __add__(self, other: "Histogram") -> "Histogram":
        if not (self and other):
            return self or other
        keys, counts = _merge(self.keys, self.counts, other.keys, other.counts)
        return Histogram(keys, counts, max(self.max, other.max), self.nonfinite + other.nonfinite)

    def with_max(self, largest: float) -> "Histogram":
        """Return the same bins with `largest` as their max. An empty histogram stays empty."""
        return Histogram(self.keys, self.counts, largest, self.nonfinite) if self else EMPTY

    @cached_property
    def count(self) -> int:
        """The number of finite values."""
        return int(self.counts.sum())

    @property
    def edges(self) -> np.ndarray:
        """The lower edge of each bin, as fp32 [bins]."""
        return self.keys.view(np.float32)

    def threshold(self, sparsity: float) -> float:
        """Compute the threshold that gives a sparsity, for a mask that zeroes `|x| < threshold`.

        Args:
            sparsity: The fraction of the values to mask.

        Returns:
            The lower edge of the bin that holds the k-th largest magnitude, where k is the number
            of values to keep. It is 0 for a sparsity of 0. The histogram must have a finite value.
        """
        if sparsity == 0:
            return 0.0
        totals = self.counts.cumsum()
        # This fills the cache of the `count` property, which saves summing the bins again.
        count = vars(self)["count"] = int(totals[-1])
        return float(self.edges[totals.searchsorted(count - rank_of(sparsity, count), "right")])

    def zeros_at(self, threshold: float) -> int:
        """Count the values that are zero after masking, including those that were zero before."""
        # With a key of at least 1, a threshold of 0 still counts the bin of the zeros.
        key = max(1, int(np.float32(threshold).view(np.uint32)))
        return int(self.counts[: self.keys.searchsorted(np.uint32(key))].sum())

    @property
    def zero_fraction(self) -> float:
        """The fraction of the values that are zero without any mask."""
        return int(self.counts[0]) / self.count if self.keys[0] == 0 else 0.0

    @property
    def nonzero_mean(self) -> float:
        """The mean of the magnitudes that are not zero, to within a bin. It is 0 without any."""
        total = self.edges.astype(float) @ self.counts
        return float(total) / max(self.count - self.zeros_at(0), 1)

    def sparsity_at(self, threshold: float) -> float:
        """Compute the fraction of the finite values that are zero after masking."""
        return self.zeros_at(threshold) / self.count

    @staticmethod
    def bin_of(magnitude: float) -> int:
        """Return the index of the fp32 bin that a magnitude falls in."""
        return int(np.float32(magnitude).view(np.uint32)) >> FP32_SHIFT

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each occupied bin, whose magnitudes lie in [low, high)."""
        import pandas as pd

        # A bin ends at the next fp32 bin, or at the next key if that comes first. Keys can be
        # closer because an exact run splits one bin into its values, and fp16 is finer than a bin.
        next_bin = ((self.keys >> FP32_SHIFT) + 1) << FP32_SHIFT
        high = np.minimum(next_bin, np.append(self.keys[1:], next_bin[-1:])).view(np.float32)
        columns = {"low": self.edges, "high": high, "count": self.counts}
        return pd.DataFrame(columns).astype({"low": float, "high": float})

    def count_in(self, fp32_bin: int) -> int:
        """Count the values in one fp32 bin, whose index is one that `bin_of` returns."""
        return int(self.counts[self.keys >> FP32_SHIFT == fp32_bin].sum())

    def with_bin_replaced(self, fp32_bin: int, values: "Histogram") -> Self:
        """Split one bin into its individual values, which makes a threshold in that bin exact.

        Args:
            fp32_bin: The bin's index, as `bin_of` returns it.
            values: A histogram of that bin's contents, with one key for each distinct value.

        Returns:
            A copy of this histogram with `values` in place of the bin.
        """
        outside = self.keys >> FP32_SHIFT != fp32_bin
        keys, counts = _merge(self.keys[outside], self.counts[outside], values.keys, values.counts)
        return replace(self, keys=keys, counts=counts)


EMPTY = Histogram()
