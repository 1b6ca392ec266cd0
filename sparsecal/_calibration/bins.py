"""Defines the table of bins that every kernel counts into, and reads such tables as histograms.

A value's bin is the top bits of its magnitude: drop the sign bit, and shift the rest right by
`shift`. Positive floats sort like their bits, so the bins ascend, and need no range to be chosen in
advance. A 16-bit dtype has a bin for each value. NaN and the infinities fall in the highest bins.

A table is int64 [layers, bins + 2]. It has a row for each layer of a hook point, which is one row
except for fused experts. Each row ends with two more entries:

    PEAK    The bits of the largest finite magnitude since the table was last read.
    LOWEST  The lowest occupied bin above bin 0, or 0 if the kernel does not keep track of that. It
            spares a reader the empty pages below that bin.

The bins are never emptied, so reading them twice does no harm.
"""

import mmap
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from sparsecal._jit.compiling import helper, kernel, pointer
from sparsecal._run.histogram import EMPTY, FP32_SHIFT, Histogram


class Layout(NamedTuple):
    """How the bits of one floating-point dtype are binned.

    Attributes:
        integer: The integer dtype of the same size.
        magnitude: A mask of every bit but the sign.
        infinity: The bits of infinity. Every finite magnitude has lower bits.
        shift: How many low bits are dropped to get a magnitude's bin.
    """

    integer: torch.dtype
    magnitude: int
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


# These are the indices of the last two entries of a row.
PEAK, LOWEST = -2, -1
# Most of a table is empty. An empty block of this many bins is skipped with a few vector loads.
BLOCK = 128


def new_table(rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make an empty table. On the CPU, only the pages that are written to will take memory.

    Args:
        rows: The number of layers that count into the table.
        dtype: The dtype of the inputs, which must be in `LAYOUTS`.
        device: The device of the inputs.

    Returns:
        Zeros, int64 [rows, bins + 2].
    """
    shape = (rows, LAYOUTS[dtype].bins + 2)
    # A tensor that is made in inference mode could not be updated outside of that mode.
    with torch.inference_mode(False):
        if device.type != "cpu":
            return torch.zeros(shape, dtype=torch.int64, device=device)
        memory = mmap.mmap(-1, 8 * shape[0] * shape[1], access=mmap.ACCESS_COPY)
        # With huge pages, one count would take 2 MB. Only Linux has them, and not every build.
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.int64).view(shape)


@helper
def is_occupied(block: np.ndarray) -> bool:
    """Return whether any count is not zero. The loop has no early exit, so it is vectorized."""
    any_bits = block[0]
    for i in range(len(block)):
        any_bits |= block[i]
    return any_bits != 0


@helper
def occupied_spans(
    row: np.ndarray, peak: int, shift: int, infinity: int
) -> tuple[tuple[int, int], ...]:
    """Return the three (start, stop) spans of bins in which a row can have counts.

    They are bin 0, the other finite bins from the lowest to that of `peak`, and the non-finite
    bins. `peak` is the bits of the largest finite magnitude that the row has ever counted.
    """
    finite: Any = max(1, np.int64(row[LOWEST])), (np.int64(peak) >> shift) + 1
    return (0, 1), finite, (infinity >> shift, len(row) - 2)


@kernel
def _count_occupied(
    addresses: np.ndarray, highest: np.ndarray, bins: int, shift: int, infinity: int
) -> int:
    """Return how many finite bins are occupied in all rows, and raise `highest` to each PEAK."""
    total = 0
    for layer, address in enumerate(addresses):
        if address:
            row = carray(pointer(address, addresses), bins + 2)
            highest[layer] = max(highest[layer], row[PEAK])
            for low, high in occupied_spans(row, highest[layer], shift, infinity)[:2]:
                span = row[low:high]
                for i in range(len(span)):
                    total += span[i] != 0
    return total


@kernel
def _list_occupied(
    addresses: np.ndarray,
    highest: np.ndarray,
    edges: np.ndarray,
    shift: int,
    infinity: int,
    keys: np.ndarray,
    counts: np.ndarray,
    per_layer: np.ndarray,
) -> None:
    """Write the occupied finite bins of all rows, end to end, into `keys` and `counts`.

    Args:
        addresses: [layers]. The address of each layer's row, or 0 if it has none.
        highest: [layers]. The largest PEAK that each row has ever had.
        edges: [bins]. The key of each bin.
        shift, infinity: As in `Layout`.
        keys, counts: Outputs, each with room for one more bin than is occupied.
        per_layer: An output, [3, layers]. For each layer it gets where its bins end in `keys`, the
            fp32 bits of its PEAK, and its number of non-finite values.
    """
    # An unsigned index spares numba its check for a negative one.
    size = np.uint64(0)
    for layer, address in enumerate(addresses):
        if address:
            row = carray(pointer(address, addresses), len(edges) + 2)
            zero, finite, nonfinite = occupied_spans(row, highest[layer], shift, infinity)
            for low, high in (zero, finite):
                for start in range(low, high, BLOCK):
                    block, block_edges = row[start : min(start + BLOCK, high)], edges[start:]
                    if not is_occupied(block):
                        continue
                    # An empty bin is overwritten by the next one. A branch would be mispredicted.
                    for i in range(len(block)):
                        keys[size], counts[size] = block_edges[i], block[i]
                        size += np.uint64(block[i] != 0)
            # Only fp32 has a shift. In a 16-bit dtype, a magnitude's bits are also its bin.
            per_layer[1, layer] = row[PEAK] if shift else edges[row[PEAK]]
            per_layer[2, layer] = row[nonfinite[0] : nonfinite[1]].sum()
        per_layer[0, layer] = size


@cache
def _edges(dtype: torch.dtype) -> np.ndarray:
    """Return the key of each bin in a `Histogram`, which is the fp32 bits of its lower edge."""
    layout = LAYOUTS[dtype]
    bits = np.arange(layout.bins, dtype=np.uint32) << layout.shift
    if dtype == torch.float16:
        return bits.astype(np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    return bits << 16 if dtype == torch.bfloat16 else bits


class TableReader:
    """Reads the tables of one dtype as histograms, again and again as they fill."""

    def __init__(self, num_layers: int, dtype: torch.dtype) -> None:
        self._layout, self._edges = LAYOUTS[dtype], _edges(dtype)
        # PEAK is reset after each reading, so the largest PEAK that each row has had is kept here.
        self._highest = np.zeros(num_layers, np.int64)

    def read(self, addresses: np.ndarray) -> list[Histogram]:
        """Read a row for each layer. Nothing else may write to the rows meanwhile.

        Args:
            addresses: [layers]. Where each layer's row lies in the CPU's memory, or 0 for none.

        Returns:
            Each layer's histogram, whose max is the PEAK of its row.
        """
        highest, shift, infinity = self._highest, self._layout.shift, self._layout.infinity
        size = _count_occupied(addresses, highest, self._layout.bins, shift, infinity) + 1
        keys, counts = np.empty(size, np.uint32), np.empty(size, np.int64)
        per_layer = np.zeros((3, len(addresses)), np.int64)
        _list_occupied(addresses, highest, self._edges, shift, infinity, keys, counts, per_layer)
        ends, peaks, nonfinite_counts = per_layer
        maxima = peaks.astype(np.uint32).view(np.float32).tolist()
        rows = zip(pairwise([0, *ends.tolist()]), maxima, nonfinite_counts.tolist(), strict=True)
        return [
            Histogram(keys[start:end], counts[start:end], peak, nonfinite)
            if end > start or nonfinite
            else EMPTY
            for (start, end), peak, nonfinite in rows
        ]
