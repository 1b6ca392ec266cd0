"""The table of bins that every kernel counts into, and reading it as histograms.

A table is int64 [groups, bins + 2]. It has a row for each layer that shares the input, which is one
row except for routed experts. Drop a value's sign bit and shift the rest right by `shift`, and
you have its bin. NaN and infinities fall in the highest bins. Two more slots end each row:

    PEAK    the bits of the largest finite magnitude since the table was last read
    LOWEST  the lowest occupied bin above bin 0, or 0 if the kernel does not keep track. It spares
            a reader the empty pages below it.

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


PEAK, LOWEST = -2, -1  # the last two slots of a table's row, described at the top of this file
BLOCK = 128  # most of a table is empty, and an empty block is skipped with a few vector loads


@helper
def is_occupied(block: np.ndarray) -> bool:
    seen = block[0]
    for i in range(len(block)):
        seen |= block[i]
    return seen != 0


@helper
def occupied_spans(
    row: np.ndarray, peak: int, shift: int, infinity: int
) -> tuple[tuple[int, int], ...]:
    """Return where a row can have counts: bin 0, the other finite bins, and the non-finite ones.

    `peak` is the bits of the largest finite magnitude that the row has ever counted.
    """
    finite: Any = max(1, np.int64(row[LOWEST])), (np.int64(peak) >> shift) + 1
    return (0, 1), finite, (infinity >> shift, len(row) - 2)


@kernel
def _count_occupied(
    addresses: np.ndarray, highest: np.ndarray, bins: int, shift: int, infinity: int
) -> int:
    """Raise `highest` to each row's peak, and count the occupied finite bins of all rows."""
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
    layers: np.ndarray,
) -> None:
    """List the occupied bins of all rows, end to end, in `keys` and `counts`.

    Those two need one place to spare. `edges` has the key of each bin. `layers` [3, layers] gets
    where each layer's bins end, the fp32 bits of its peak, and its count of non-finite values.
    """
    size = np.uint64(0)  # An unsigned index spares numba its check for a negative one.
    for layer, address in enumerate(addresses):
        if address:
            row = carray(pointer(address, addresses), len(edges) + 2)
            zero, finite, nonfinite = occupied_spans(row, highest[layer], shift, infinity)
            for low, high in (zero, finite):
                for start in range(low, high, BLOCK):
                    block, block_edges = row[start : min(start + BLOCK, high)], edges[start:]
                    if not is_occupied(block):
                        continue
                    for i in range(len(block)):  # It has no branch, which would be mispredicted.
                        keys[size], counts[size] = block_edges[i], block[i]
                        size += np.uint64(block[i] != 0)
            layers[1, layer] = row[PEAK] if shift else edges[row[PEAK]]
            layers[2, layer] = row[nonfinite[0] : nonfinite[1]].sum()
        layers[0, layer] = size


@cache
def _edges(dtype: torch.dtype) -> np.ndarray:
    """The key of each bin: the fp32 bits of its lower edge."""
    layout = LAYOUTS[dtype]
    bits = np.arange(layout.bins, dtype=np.uint32) << layout.shift
    if dtype == torch.float16:
        return bits.astype(np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    return bits << 16 if dtype == torch.bfloat16 else bits


class TableReader:
    """Reads one dtype's tables, again and again as they fill."""

    def __init__(self, layers: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._highest = np.zeros(layers, np.int64)  # the largest PEAK that each row has had

    def read(self, addresses: np.ndarray) -> list[Histogram]:
        """Return each layer's histogram, with its row's PEAK as the max.

        Args:
            addresses: For each layer, where its row lies in the CPU's memory, or 0 if it has none.
                Nothing else may write to the rows meanwhile.
        """
        layout, source = LAYOUTS[self._dtype], (addresses, self._highest)
        size = _count_occupied(*source, layout.bins, layout.shift, layout.infinity) + 1
        keys, counts = np.empty(size, np.uint32), np.empty(size, np.int64)
        ends, peaks, nonfinite = layers = np.zeros((3, len(addresses)), np.int64)
        _list_occupied(
            *source, _edges(self._dtype), layout.shift, layout.infinity, keys, counts, layers
        )
        maxima = peaks.astype(np.uint32).view(np.float32).tolist()
        rows = zip(pairwise([0, *ends.tolist()]), maxima, nonfinite.tolist(), strict=True)
        return [
            Histogram(keys[start:end], counts[start:end], largest, others)
            if end > start or others
            else EMPTY
            for (start, end), largest, others in rows
        ]
