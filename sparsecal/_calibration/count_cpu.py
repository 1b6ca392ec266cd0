"""The count on the CPU: one pass over the input, on torch's own threads.

Each thread counts its part of the rows into a scratch table, which stays in its cache, and the
scratch tables are then added to the layer's. They keep their counts until the next input. So when
q, k and v get the same input, comparing its bytes with a copy shows that the counts still hold.

All of this happens in one compiled call, which Ctrl-C cannot cut short.
"""

import math

import numpy as np
import torch
from numba import carray
from torch import Tensor

from sparsecal._calibration.bins import BLOCK, LAYOUTS, LOWEST, PEAK, is_occupied, occupied_spans
from sparsecal._jit.compiling import helper, kernel, pointer
from sparsecal._jit.threads import parallel_for, share_threads_with

share_threads_with(torch)

_CHUNK = 1024  # values: few enough that their bins stay in the L1 cache
_PART_COST = 10_000  # adding one more scratch table takes as long as counting this many values
_LARGEST_COPY = 64 << 20  # bytes
_NO_GROUPS = np.empty(0, np.int64)
_UNSIGNED: dict[int, np.ndarray] = {4: np.empty(0, np.uint32), 2: np.empty(0, np.uint16)}


class CpuCount:
    """The count for one dtype, with its scratch space. One thread at a time may call it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._layout, self._like = LAYOUTS[dtype], _UNSIGNED[dtype.itemsize]
        self._scratch = np.zeros((0, self._layout.bins + 2), np.uint32)
        # The input that the scratch tables have counted, and its (rows, width, groups, parts).
        self._copy, self._copied_groups = self._like, _NO_GROUPS
        self._copied_shape = np.zeros(4, np.int64)
        # These only predict whether keeping a copy will save time. No count depends on them.
        self._last_input, self._last_table = (0, 0), 0
        self._tables_that_share: set[int] = set()

    def __call__(self, x: Tensor, group: Tensor | None, table: Tensor) -> None:
        # Addresses, not arrays: after a matrix product the caches are cold, and every torch call
        # spent on a view would cost about as much as counting 20,000 values.
        x, shape = x.contiguous(), x.shape
        address, size, width = x.data_ptr(), math.prod(shape), shape[-1]
        table_address, table_rows = table.data_ptr(), table.shape[0]
        groups = _NO_GROUPS if group is None else group.long().contiguous().numpy()
        parts = 0  # with no parts, it counts straight into the table
        if table_rows == 1 and size >= _PART_COST:
            worthwhile = min(torch.get_num_threads(), math.isqrt(size // _PART_COST))
            parts = max(worthwhile, size >> 30)  # a scratch table's counters have 32 bits
        if parts > len(self._scratch):
            self._copied_shape[:] = 0
            self._scratch = np.zeros((parts, self._layout.bins + 2), np.uint32)

        if is_repeat := (address, size) == self._last_input:
            self._tables_that_share.add(self._last_table)
        self._last_input, self._last_table = (address, size), table_address
        compare = (is_repeat or table_address in self._tables_that_share) and parts > 0
        if compare and (size > len(self._copy) or len(groups) > len(self._copied_groups)):
            compare = self._make_room(size, len(groups))

        _count(
            *(address, size // width, width, groups, self._layout.shift, self._layout.infinity),
            *(table_address, table_rows, self._scratch, parts),
            *(compare, self._copy, self._copied_groups, self._copied_shape),
        )

    def _make_room(self, size: int, groups: int) -> bool:
        if size * self._like.itemsize > _LARGEST_COPY:
            return False
        self._copied_shape[:] = 0
        self._copy = np.empty(max(size, len(self._copy)), self._like.dtype)
        self._copied_groups = np.empty(max(groups, len(self._copied_groups)), np.int64)
        return True


@helper
def _count_values(
    bits: np.ndarray, row: np.ndarray, shift: int, infinity: int, bins: np.ndarray
) -> None:
    """Add the values to one row of a table. `bins` is room for one chunk's bins."""
    magnitude, one = np.uint32(0x7FFFFFFF if bits.itemsize == 4 else 0x7FFF), np.uint32(1)
    limit, by = np.uint32(infinity), np.uint32(shift & 31)
    # The lowest bin is tracked less one, so that bin 0 wraps round to the top and is left out.
    peak, below_lowest = np.uint32(row[PEAK]), np.uint32(np.uint32(row[LOWEST]) - one)
    for start in range(0, len(bits), _CHUNK):
        chunk = bits[start : start + _CHUNK]
        # Two loops, because only the first can be vectorised.
        for i in range(len(chunk)):
            value = np.uint32(chunk[i] & magnitude)
            own = np.uint32(value >> by)
            peak = max(peak, value if value < limit else np.uint32(0))
            below_lowest = min(below_lowest, np.uint32(own - one))
            bins[i] = own
        for i in range(len(chunk)):
            row[bins[i]] += 1
    row[PEAK], row[LOWEST] = peak, np.uint32(below_lowest + one)


@helper
def _count_rows(
    bits: np.ndarray, groups: np.ndarray, table: np.ndarray, shift: int, infinity: int
) -> None:
    bins = np.empty(_CHUNK, np.uint16)
    if len(groups) == 0:
        _count_values(bits.ravel(), table[0], shift, infinity, bins)
    for row in range(min(len(groups), len(bits))):
        if 0 <= groups[row] < len(table):
            _count_values(bits[row], table[groups[row]], shift, infinity, bins)


@helper
def _refresh(copy: np.ndarray, values: np.ndarray) -> bool:
    """Make the copy equal to the values, and say whether it had to change."""
    for start in range(0, len(values), _CHUNK):
        old, new = copy[start : start + _CHUNK], values[start : start + _CHUNK]
        differs = False
        for i in range(len(new)):
            differs |= old[i] != new[i]
        if differs:
            old, new = copy[start:], values[start:]
            for i in range(len(new)):
                old[i] = new[i]
            return True
    return False


@helper
def _count_parts(
    begin: int,
    end: int,
    bits: np.ndarray,
    groups: np.ndarray,
    scratch: np.ndarray,
    shift: int,
    infinity: int,
    compare: bool,
    is_copy_counted: bool,
    copy: np.ndarray,
    copied_groups: np.ndarray,
) -> None:
    """Make each part's scratch table hold the counts of that part's rows."""
    (rows, width), parts = bits.shape, len(scratch)
    for part in range(begin, end):
        first, last = rows * part // parts, rows * (part + 1) // parts
        if compare:
            changed = _refresh(copy[first * width :], bits[first:last].ravel())
            changed |= _refresh(copied_groups[first:], groups[first:last])
            if is_copy_counted and not changed:
                continue
        own = scratch[part]
        for low, high in occupied_spans(own, own[PEAK], shift, infinity):
            own[low:high] = 0
        own[PEAK] = own[LOWEST] = 0
        _count_rows(bits[first:last], groups[first:last], scratch[part : part + 1], shift, infinity)


@helper
def _add_bins(scratch: np.ndarray, row: np.ndarray, low: int, high: int) -> None:
    for start in range(low, high, BLOCK):
        total = row[start : min(start + BLOCK, high)]
        for part in range(len(scratch)):
            counts = scratch[part][start : start + len(total)]
            if is_occupied(counts):  # or pages that hold nothing would start to take memory
                for i in range(len(counts)):
                    total[i] += counts[i]


@helper
def _add_shares(
    begin: int, end: int, scratch: np.ndarray, row: np.ndarray, low: int, high: int
) -> None:
    size, shares = high - low, len(scratch)
    _add_bins(scratch, row, low + size * begin // shares, low + size * end // shares)


@helper
def _add_parts(scratch: np.ndarray, row: np.ndarray, shift: int, infinity: int) -> None:
    """Add the scratch tables to a row. That is out of every cache, so the threads share it."""
    for part in scratch:
        row[PEAK] = max(row[PEAK], part[PEAK])
        if part[LOWEST] and not 0 < row[LOWEST] < part[LOWEST]:
            row[LOWEST] = part[LOWEST]
    zero, finite, nonfinite = occupied_spans(row, row[PEAK], shift, infinity)
    _add_bins(scratch, row, *zero)
    parallel_for(_add_shares, len(scratch), (scratch, row, *finite))
    _add_bins(scratch, row, *nonfinite)


@kernel
def _count(
    address: int,
    rows: int,
    width: int,
    groups: np.ndarray,
    shift: int,
    infinity: int,
    table_address: int,
    table_rows: int,
    scratch: np.ndarray,
    parts: int,
    compare: bool,
    copy: np.ndarray,
    copied_groups: np.ndarray,
    copied_shape: np.ndarray,
) -> None:
    bits = carray(pointer(address, copy), (rows, width))
    table = carray(pointer(table_address, groups), (table_rows, scratch.shape[1]))  # both int64
    if parts == 0:
        _count_rows(bits, groups, table, shift, infinity)
        return
    is_copy_counted = True
    for i, size in enumerate((rows, width, len(groups), parts)):
        is_copy_counted &= copied_shape[i] == size
        copied_shape[i] = size if compare else 0
    what = bits, groups, scratch[:parts], shift, infinity
    parallel_for(_count_parts, parts, (*what, compare, is_copy_counted, copy, copied_groups))
    _add_parts(scratch[:parts], table[0], shift, infinity)
