"""The statistic: a histogram of magnitudes that needs no range and merges by addition."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

FP32_SHIFT = 15  # keeps 8 bits of mantissa, so a bin is at most 2**-8 = 0.4% wide


@lru_cache
def _kept_share(sparsity: float) -> tuple[int, int]:
    # From the decimal that was typed: in binary, 1 - 0.9 is 0.0999...
    return (1 - Fraction(str(sparsity))).as_integer_ratio()


def rank_of(sparsity: float, count: int) -> int:
    """How many of `count` values are kept; the threshold is the smallest of them."""
    numerator, denominator = _kept_share(sparsity)
    return max(1, count * numerator // denominator)


def _merge(
    left: np.ndarray, left_counts: np.ndarray, right: np.ndarray, right_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The union of two ascending lists of keys, with the counts of equal keys added."""
    keys = np.concatenate([left, right])
    order = keys.argsort(kind="stable")  # a stable sort merges two sorted lists in one pass
    keys, totals = keys[order], np.concatenate([left_counts, right_counts])[order].cumsum()
    is_last = np.ones(len(keys), bool)  # of the one or two entries that share a key
    is_last[:-1] = keys[1:] != keys[:-1]
    ends = is_last.nonzero()[0]
    counts = totals[ends]
    counts[1:] -= counts[:-1]
    return keys[ends], counts


@dataclass(frozen=True, eq=False)
class Histogram:
    """The occupied bins, ascending. A key is the fp32 bit pattern of a bin's lower edge."""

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
        return Histogram(self.keys, self.counts, largest, self.nonfinite) if self else EMPTY

    @cached_property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def edges(self) -> np.ndarray:
        return self.keys.view(np.float32)

    def threshold(self, sparsity: float) -> float:
        if sparsity == 0:
            return 0.0
        below = self.counts.cumsum()
        count = vars(self)["count"] = int(below[-1])  # which spares `count` its sum
        return float(self.edges[below.searchsorted(count - rank_of(sparsity, count), "right")])

    def zeros_at(self, threshold: float) -> int:
        """How many values are zero after masking, those that were zero before included."""
        bits = max(1, int(np.float32(threshold).view(np.uint32)))
        return int(self.counts[: self.keys.searchsorted(np.uint32(bits))].sum())

    @property
    def zero_fraction(self) -> float:
        """The fraction of the values that are zero without any mask."""
        return int(self.counts[0]) / self.count if self.keys[0] == 0 else 0.0

    def sparsity_at(self, threshold: float) -> float:
        return self.zeros_at(threshold) / self.count

    @staticmethod
    def bin_of(magnitude: float) -> int:
        return int(np.float32(magnitude).view(np.uint32)) >> FP32_SHIFT

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each occupied bin, whose magnitudes lie in [low, high)."""
        import pandas as pd

        # An exact run splits one bin into its values, and fp16 has finer steps than the bins.
        next_bin = (self.keys >> FP32_SHIFT) + 1 << FP32_SHIFT
        high = np.minimum(next_bin, np.append(self.keys[1:], next_bin[-1:])).view(np.float32)
        columns = {"low": self.edges, "high": high, "count": self.counts}
        return pd.DataFrame(columns).astype({"low": float, "high": float})

    def count_in(self, fp32_bin: int) -> int:
        return int(self.counts[self.keys >> FP32_SHIFT == fp32_bin].sum())

    def with_bin_replaced(self, fp32_bin: int, values: "Histogram") -> Self:
        """Swap one bin for the very values in it, which makes a threshold there exact."""
        outside = self.keys >> FP32_SHIFT != fp32_bin
        keys, counts = _merge(self.keys[outside], self.counts[outside], values.keys, values.counts)
        return replace(self, keys=keys, counts=counts)


EMPTY = Histogram()
