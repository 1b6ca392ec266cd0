"""The kernel that counts an input into a table of bins on the CPU, using torch's own threads.

Each thread counts a part of the input's rows into its own scratch table, which stays in its cache.
The scratch tables are then added to the layer's table.

Several layers often get the same input, as q, k and v do. The scratch tables keep their counts
until the next input, and comparing bytes is faster than counting them. So the kernel keeps a copy
of such an input, and if the next one is equal to the copy, it only adds the scratch tables again.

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

# This many values are few enough that their bins stay in the L1 cache.
_CHUNK = 1024
# Adding one more scratch table takes as long as counting this many values.
_PART_COST = 10_000
# A larger input is not copied, which bounds the memory that the copy takes.
_MAX_COPY_BYTES = 64 << 20
# numba would compile the kernel a second time for None, so an empty array means no groups.
_NO_GROUPS = np.empty(0, np.int64)
_UNSIGNED_DTYPES = {4: np.uint32, 2: np.uint16}


class CpuCount:
    """The counting function of one dtype, with its scratch space. It is not thread-safe."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._layout = LAYOUTS[dtype]
        self._scratch = np.zeros((0, self._layout.bins + 2), np.uint32)
        # These are the bits and the groups of the input that the scratch tables have counted, and
        # its (rows, in_features, number of groups, parts). A shape of zeros means there is no copy.
        self._copy: np.ndarray = np.empty(0, _UNSIGNED_DTYPES[dtype.itemsize])
        self._copied_groups, self._copied_shape = _NO_GROUPS, np.zeros(4, np.int64)
        # These only predict whether keeping a copy will save time. No count depends on them.
        self._last_input, self._last_table = (0, 0), 0
        self._tables_whose_input_repeats: set[int] = set()

    def __call__(self, x: Tensor, group: Tensor | None, table: Tensor) -> None:
        """Add the magnitudes of x to a table.

        Args:
            x: The input, [..., in_features].
            group: [rows]. The row of the table that each row of x counts for, or -1 for none. With
                None, all count for row 0.
            table: The table of bins, int64 [layers, bins + 2].
        """
        # The kernel gets addresses, and not arrays. After a matmul the caches are cold, and every
        # torch call that makes a view would cost about as much as counting 20,000 values.
        x, shape = x.contiguous(), x.shape
        address, size, in_features = x.data_ptr(), math.prod(shape), shape[-1]
        table_address, table_rows = table.data_ptr(), table.shape[0]
        groups = _NO_GROUPS if group is None else group.long().contiguous().numpy()
        # With no parts, the kernel counts straight into the table, on this thread.
        parts = 0
        if table_rows == 1 and size >= _PART_COST:
            worthwhile = min(torch.get_num_threads(), math.isqrt(size // _PART_COST))
            # A scratch table's counters have 32 bits, so a huge input needs more parts.
            parts = max(worthwhile, size >> 30)
        if parts > len(self._scratch):
            self._copied_shape[:] = 0
            self._scratch = np.zeros((parts, self._layout.bins + 2), np.uint32)

        if is_repeat := (address, size) == self._last_input:
            self._tables_whose_input_repeats.add(self._last_table)
        self._last_input, self._last_table = (address, size), table_address
        compare = (is_repeat or table_address in self._tables_whose_input_repeats) and parts > 0
        if compare and (size > len(self._copy) or len(groups) > len(self._copied_groups)):
            compare = self._grow_copy(size, len(groups))

        rows, shift, infinity = size // in_features, self._layout.shift, self._layout.infinity
        inputs = address, rows, in_features, groups, shift, infinity, table_address, table_rows
        scratch = self._scratch, parts, compare, self._copy, self._copied_groups, self._copied_shape
        _count(*inputs, *scratch)

    def _grow_copy(self, size: int, num_groups: int) -> bool:
        """Make room for a copy of an input, or return False if the input is too large."""
        if size * self._copy.itemsize > _MAX_COPY_BYTES:
            return False
        self._copied_shape[:] = 0
        self._copy = np.empty(max(size, len(self._copy)), self._copy.dtype)
        self._copied_groups = np.empty(max(num_groups, len(self._copied_groups)), np.int64)
        return True


@helper
def _count_values(
    bits: np.ndarray, row: np.ndarray, shift: int, infinity: int, bins: np.ndarray
) -> None:
    """Add the values to one row of a table. `bins` is scratch space for one chunk's bins."""
    magnitude, one = np.uint32(0x7FFFFFFF if bits.itemsize == 4 else 0x7FFF), np.uint32(1)
    limit, dropped_bits = np.uint32(infinity), np.uint32(shift & 31)
    # This tracks the lowest bin minus one, so that bin 0 wraps around to the top and is left out.
    peak, below_lowest = np.uint32(row[PEAK]), np.uint32(np.uint32(row[LOWEST]) - one)
    for start in range(0, len(bits), _CHUNK):
        chunk = bits[start : start + _CHUNK]
        # There are two loops, because only the first can be vectorized.
        for i in range(len(chunk)):
            value = np.uint32(chunk[i] & magnitude)
            index = np.uint32(value >> dropped_bits)
            peak = max(peak, value if value < limit else np.uint32(0))
            below_lowest = min(below_lowest, np.uint32(index - one))
            bins[i] = index
        for i in range(len(chunk)):
            row[bins[i]] += 1
    row[PEAK], row[LOWEST] = peak, np.uint32(below_lowest + one)


@helper
def _count_rows(
    bits: np.ndarray, groups: np.ndarray, table: np.ndarray, shift: int, infinity: int
) -> None:
    """Add each row of `bits` to the table's row that `groups` names, or to row 0 with no groups."""
    bins = np.empty(_CHUNK, np.uint16)
    if len(groups) == 0:
        _count_values(bits.ravel(), table[0], shift, infinity, bins)
    for row in range(min(len(groups), len(bits))):
        if 0 <= groups[row] < len(table):
            _count_values(bits[row], table[groups[row]], shift, infinity, bins)


@helper
def _refresh(copy: np.ndarray, values: np.ndarray) -> bool:
    """Make the copy equal to the values, and return whether it had to change."""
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
    """Make the scratch tables from `begin` to `end` hold the counts of their parts of the rows.

    With `compare`, the copy is brought up to date too. `is_copy_counted` says that the scratch
    tables already hold the counts of the copy, so a part that equals its copy is skipped.
    """
    (rows, in_features), parts = bits.shape, len(scratch)
    for part in range(begin, end):
        first, last = rows * part // parts, rows * (part + 1) // parts
        if compare:
            changed = _refresh(copy[first * in_features :], bits[first:last].ravel())
            changed |= _refresh(copied_groups[first:], groups[first:last])
            if is_copy_counted and not changed:
                continue
        counts = scratch[part]
        for low, high in occupied_spans(counts, counts[PEAK], shift, infinity):
            counts[low:high] = 0
        counts[PEAK] = counts[LOWEST] = 0
        _count_rows(bits[first:last], groups[first:last], scratch[part : part + 1], shift, infinity)


@helper
def _add_bins(scratch: np.ndarray, row: np.ndarray, low: int, high: int) -> None:
    """Add the bins from `low` to `high` of every scratch table to a row."""
    for start in range(low, high, BLOCK):
        total = row[start : min(start + BLOCK, high)]
        for part in range(len(scratch)):
            counts = scratch[part][start : start + len(total)]
            # Adding zeros would make the row's empty pages take memory.
            if is_occupied(counts):
                for i in range(len(counts)):
                    total[i] += counts[i]


@helper
def _add_spans(
    begin: int, end: int, scratch: np.ndarray, row: np.ndarray, low: int, high: int
) -> None:
    """Split the bins into one span for each thread, and add the spans from `begin` to `end`."""
    size, spans = high - low, len(scratch)
    _add_bins(scratch, row, low + size * begin // spans, low + size * end // spans)


@helper
def _add_parts(scratch: np.ndarray, row: np.ndarray, shift: int, infinity: int) -> None:
    """Add the scratch tables to a row. The row is in no cache, so the threads split the work."""
    for part in scratch:
        row[PEAK] = max(row[PEAK], part[PEAK])
        if part[LOWEST] and not 0 < row[LOWEST] < part[LOWEST]:
            row[LOWEST] = part[LOWEST]
    zero, finite, nonfinite = occupied_spans(row, row[PEAK], shift, infinity)
    _add_bins(scratch, row, *zero)
    parallel_for(_add_spans, len(scratch), (scratch, row, *finite))
    _add_bins(scratch, row, *nonfinite)


@kernel
def _count(
    address: int,
    rows: int,
    in_features: int,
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
    """Count the input at `address` into the table at `table_address`, as `CpuCount` has planned."""
    # `pointer` takes its element type from an array. The table is int64, as `groups` is.
    bits = carray(pointer(address, copy), (rows, in_features))
    table = carray(pointer(table_address, groups), (table_rows, scratch.shape[1]))
    if parts == 0:
        _count_rows(bits, groups, table, shift, infinity)
        return
    # The scratch tables hold the counts of the copy only if the last call compared this shape.
    is_copy_counted = True
    for i, size in enumerate((rows, in_features, len(groups), parts)):
        is_copy_counted &= copied_shape[i] == size
        copied_shape[i] = size if compare else 0
    task = bits, groups, scratch[:parts], shift, infinity
    parallel_for(_count_parts, parts, (*task, compare, is_copy_counted, copy, copied_groups))
    _add_parts(scratch[:parts], table[0], shift, infinity)
