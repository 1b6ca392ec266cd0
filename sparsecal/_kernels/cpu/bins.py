"""Loops that read tables into lists of occupied bins, and that merge such lists.

Each handles every layer of a model in one call. So it holds up no Python thread, and Ctrl-C never
leaves it half done. A list is three arrays: layer i has `keys[ends[i - 1] : ends[i]]`, ascending,
and the same span of `counts`.
"""

from typing import Any

import numpy as np
from numba import carray

from sparsecal._kernels.cpu.jit import helper, kernel
from sparsecal._kernels.cpu.simd import pointer

PEAK, LOWEST = -2, -1  # the last two slots of a table's row, described in ../table.py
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
