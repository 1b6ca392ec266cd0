"""The table that every kernel counts into, and the `Tally` that it is emptied into.

A table is int64 [groups, bins + 2]: a row for each layer that shares the input, which is one
row except for routed experts. Drop a value's sign bit and shift the rest right by `shift`, and
you have its bin. NaN and infinities fall in the highest bins. Two more slots end each row:

    PEAK    the bits of the largest finite magnitude
    LOWEST  the lowest occupied bin above bin 0, or 0 if the kernel does not keep track. It spares
            a reader the empty pages below it.
"""

import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numba import carray
from torch import Tensor

from sparsecal._jit.compiling import helper, kernel, pointer
from sparsecal._run.channels import ChannelStats
from sparsecal._run.histogram import EMPTY, FP32_SHIFT, Histogram


class Layout(NamedTuple):
    """How the bits of one floating-point dtype are binned."""

    integer: torch.dtype  # of the same width
    magnitude: int  # every bit but the sign
    infinity: int
    shift: int

    @property
    def bins(self) -> int:
        return (self.magnitude >> self.shift) + 1


LAYOUTS = {
    torch.float32: Layout(torch.int32, 0x7FFFFFFF, 0x7F800000, FP32_SHIFT),
    torch.bfloat16: Layout(torch.int16, 0x7FFF, 0x7F80, 0),
    torch.float16: Layout(torch.int16, 0x7FFF, 0x7C00, 0),
}


def new_table(groups: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty table. On the CPU, only the pages that are written to will take memory."""
    shape = (groups, LAYOUTS[dtype].bins + 2)
    with torch.inference_mode(False):  # or it could be updated in inference mode only
        if device.type != "cpu":
            return torch.zeros(shape, dtype=torch.int64, device=device)
        memory = mmap.mmap(-1, 8 * shape[0] * shape[1], access=mmap.ACCESS_COPY)
        # With huge pages, one count would take 2 MB. Only Linux has them, and not every build.
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.int64).view(shape)


# Loops that read tables into lists of occupied bins, and that merge such lists.
# Each handles every layer of a model in one call. So it holds up no Python thread, and Ctrl-C never
# leaves it half done. A list is three arrays: layer i has `keys[ends[i - 1] : ends[i]]`, ascending,
# and the same span of `counts`.

PEAK, LOWEST = -2, -1  # the last two slots of a table's row, described at the top of this file
BLOCK = 128  # most of a table is empty, and an empty block is skipped with a few vector loads


@helper
def is_occupied(block: np.ndarray) -> bool:
    seen = block[0]
    for i in range(len(block)):
        seen |= block[i]
    return seen != 0


@helper
def occupied_spans(row: np.ndarray, shift: int, infinity: int) -> tuple[tuple[int, int], ...]:
    """Where a row can have counts: bin 0, the other finite bins, and the non-finite ones."""
    finite: Any = max(1, np.int64(row[LOWEST])), (np.int64(row[PEAK]) >> shift) + 1
    return (0, 1), finite, (infinity >> shift, len(row) - 2)


@kernel
def count_occupied(addresses: np.ndarray, bins: int, shift: int, infinity: int) -> int:
    """How many finite bins are occupied in the rows at these addresses. 0 stands for no row."""
    total = 0
    for address in addresses[addresses != 0]:
        row = carray(pointer(address, addresses), bins + 2)
        for low, high in occupied_spans(row, shift, infinity)[:2]:
            span = row[low:high]
            for i in range(len(span)):
                total += span[i] != 0
    return total


@kernel
def read_rows(
    addresses: np.ndarray,
    edges: np.ndarray,
    shift: int,
    infinity: int,
    clear: bool,
    ends: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
    peaks: np.ndarray,
    nonfinite: np.ndarray,
) -> None:
    """List each row's occupied bins, and empty the row if `clear` is set.

    `edges` has the key of each bin. `keys` and `counts` need one place to spare.
    """
    size = np.uint64(0)  # an unsigned index spares numba its check for a negative one
    for layer, address in enumerate(addresses):
        if address:
            row = carray(pointer(address, addresses), len(edges) + 2)
            zero, finite, (first_nonfinite, bins) = occupied_spans(row, shift, infinity)
            for low, high in (zero, finite):
                for start in range(low, high, BLOCK):
                    block, block_edges = row[start : min(start + BLOCK, high)], edges[start:]
                    if not is_occupied(block):
                        continue
                    for i in range(len(block)):  # with no branch, which would be mispredicted
                        keys[size], counts[size] = block_edges[i], block[i]
                        size += np.uint64(block[i] != 0)
                    if clear:
                        block[:] = 0
            peaks[layer] = row[PEAK] if shift else edges[row[PEAK]]
            nonfinite[layer] = row[first_nonfinite:bins].sum()
            # Writing to a page makes it take memory, so an unused row is left alone.
            if clear and (nonfinite[layer] or row[PEAK]):
                row[first_nonfinite:] = 0
        ends[layer] = size


@kernel
def merge(
    left: tuple[np.ndarray, ...], right: tuple[np.ndarray, ...], out: tuple[np.ndarray, ...]
) -> None:
    """Fill `out` with the union of two lists, layer by layer, adding the counts of equal keys."""
    (left_ends, left_keys, left_counts), (right_ends, right_keys, right_counts) = left, right
    ends, keys, counts = out
    one = np.uint64(1)
    i = j = size = np.uint64(0)
    for layer in range(len(ends)):
        left_end, right_end = np.uint64(left_ends[layer]), np.uint64(right_ends[layer])
        while i < left_end and j < right_end:
            if left_keys[i] == right_keys[j]:  # by far the most common case
                keys[size], counts[size] = left_keys[i], left_counts[i] + right_counts[j]
                i, j = i + one, j + one
            else:
                is_left = left_keys[i] < right_keys[j]
                keys[size] = min(left_keys[i], right_keys[j])
                counts[size] = left_counts[i] * is_left + right_counts[j] * (not is_left)
                i, j = i + np.uint64(is_left), j + np.uint64(not is_left)
            size += one
        while i < left_end:
            keys[size], counts[size] = left_keys[i], left_counts[i]
            i, size = i + one, size + one
        while j < right_end:
            keys[size], counts[size] = right_keys[j], right_counts[j]
            j, size = j + one, size + one
        ends[layer] = size


@dataclass(frozen=True, eq=False)
class Tally:
    """The occupied bins of every layer, in flat arrays.

    Layer i has the span of `keys` and `counts` from `ends[i - 1]` to `ends[i]`.
    """

    ends: np.ndarray  # int64 [layers]
    keys: np.ndarray  # uint32, as in a Histogram
    counts: np.ndarray  # int64
    peaks: np.ndarray  # uint32 [layers]: the fp32 bits of each layer's largest finite magnitude
    nonfinite: np.ndarray  # int64 [layers]
    channels: Mapping[int, ChannelStats] = field(default_factory=dict)  # by the layer's index

    @classmethod
    def empty(cls, layers: int, room: int = 0) -> Self:
        ends, nonfinite = np.zeros((2, layers), np.int64)
        keys, counts = np.empty(room, np.uint32), np.empty(room, np.int64)
        return cls(ends, keys, counts, np.zeros(layers, np.uint32), nonfinite)

    @classmethod
    def of(cls, histograms: Sequence[Histogram]) -> Self:
        return cls(
            np.cumsum([len(each.keys) for each in histograms], dtype=np.int64),
            np.concatenate([each.keys for each in histograms], dtype=np.uint32),
            np.concatenate([each.counts for each in histograms], dtype=np.int64),
            np.array([each.max for each in histograms], np.float32).view(np.uint32),
            np.array([each.nonfinite for each in histograms], np.int64),
        )

    def __bool__(self) -> bool:
        return bool(self.ends[-1] or self.nonfinite.any() or self.channels)

    def __add__(self, other: "Tally") -> "Tally":
        if not (self and other):
            return self if self else other
        total = Tally.empty(len(self.ends), self.ends[-1] + other.ends[-1])
        merge(*((each.ends, each.keys, each.counts) for each in (self, other, total)))
        total.keys.resize(total.ends[-1], refcheck=False)  # gives the spare room back, in place
        total.counts.resize(total.ends[-1], refcheck=False)
        np.maximum(self.peaks, other.peaks, out=total.peaks)
        np.add(self.nonfinite, other.nonfinite, out=total.nonfinite)
        shared = self.channels.keys() & other.channels.keys()
        sums = {index: self.channels[index] + other.channels[index] for index in shared}
        return total.with_channels({**self.channels, **other.channels, **sums})

    def with_channels(self, channels: Mapping[int, ChannelStats]) -> "Tally":
        return replace(self, channels=channels)

    def histograms(self) -> list[Histogram]:
        """One for each layer. They share this tally's memory."""
        spans = pairwise([0, *self.ends.tolist()])
        peaks, nonfinite = self.peaks.view(np.float32).tolist(), self.nonfinite.tolist()
        return [
            Histogram(self.keys[start:end], self.counts[start:end], peak, rest)
            if end > start or rest
            else EMPTY
            for (start, end), peak, rest in zip(spans, peaks, nonfinite, strict=True)
        ]


@cache
def _edges(dtype: torch.dtype) -> np.ndarray:
    """The key of each bin: the fp32 bits of its lower edge."""
    layout = LAYOUTS[dtype]
    bits = np.arange(layout.bins, dtype=np.uint32) << layout.shift
    if dtype == torch.float16:
        return bits.astype(np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    return bits << 16 if dtype == torch.bfloat16 else bits


def read_tables(
    addresses: np.ndarray, dtype: torch.dtype, move_to: Callable[[Tally], None] | None = None
) -> Tally:
    """The counts in tables in the CPU's memory, which nothing else may write to meanwhile.

    `addresses` has the address of each layer's row, or 0 if it has none. With `move_to`, the rows
    are emptied. It gets the tally before that is filled, so that Ctrl-C cannot lose the counts.
    """
    layout = LAYOUTS[dtype]
    occupied = count_occupied(addresses, layout.bins, layout.shift, layout.infinity)
    tally = Tally.empty(len(addresses), occupied + 1)
    if move_to:
        move_to(tally)
    source = addresses, _edges(dtype), layout.shift, layout.infinity, move_to is not None
    read_rows(*source, tally.ends, tally.keys, tally.counts, tally.peaks, tally.nonfinite)
    return tally
