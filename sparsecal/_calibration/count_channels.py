"""Adds a layer's input to the statistics of its channels, on the CPU or on an accelerator.

Both public functions take x [..., in_features], and a float64 table [layers, STATISTICS,
in_features] that `_run/channels.py` describes. Row r of x counts for layer `group[r]`, or for none
if that is -1. With no `group`, all rows count for layer 0.
"""

import numpy as np
import torch
from numba import carray
from torch import Tensor

from sparsecal._jit.compiling import helper, kernel, pointer
from sparsecal._jit.threads import parallel_for
from sparsecal._run.channels import FINITE, MAX, NONZERO, SUM_OF_SQUARES

# numba would compile the kernel a second time for None, so an empty array means no groups.
_NO_GROUPS = np.empty(0, np.int64)
# The kernel reads these dtypes as unsigned integers. Each empty array only carries such a type.
_BITS_OF = {torch.float32: np.empty(0, np.uint32), torch.bfloat16: np.empty(0, np.uint16)}
# Fewer values than this are not worth another thread.
_VALUES_PER_THREAD = 20_000
# A channel's sums are loaded and stored only once for this many rows.
_ROWS_AT_ONCE = 4
# With at most this many rows at a time, a 32-bit counter cannot overflow.
_MAX_ROWS = 1 << 30


def add_channels_on_cpu(x: Tensor, group: Tensor | None, table: np.ndarray) -> None:
    """Add x to the table with a numba kernel, whose threads each take a part of the channels."""
    x = (x if x.dtype in _BITS_OF else x.detach().float()).contiguous()
    groups = _NO_GROUPS if group is None else group.long().contiguous().numpy()
    parts = min(torch.get_num_threads(), 1 + x.numel() // _VALUES_PER_THREAD)
    _add_channels(x.data_ptr(), _BITS_OF[x.dtype], x.numel() // x.shape[-1], groups, table, parts)


@helper
def _add_rows(
    bits: np.ndarray, first: int, rows: int, start: int, counters: np.ndarray, squares: np.ndarray
) -> None:
    """Add a few rows from row `first` on, for the channels from `start` on.

    `counters` [3, channels] holds each channel's max bits, and its numbers of non-zero and of
    non-finite values. `squares` [channels] holds its sum of squares.
    """
    largest, nonzero, nonfinite = counters[0], counters[1], counters[2]
    # The bits of a bf16 value are the upper half of those of the same value in fp32.
    to_fp32 = np.uint32(32 - 8 * bits.itemsize)
    values, stride = bits.ravel()[first * bits.shape[1] + start :], np.uint64(bits.shape[1])
    for i in range(len(squares)):
        peak, nonzeros, nonfinites, total = largest[i], nonzero[i], nonfinite[i], squares[i]
        for row in range(rows):
            value = values[np.uint64(row) * stride + np.uint64(i)]
            magnitude = np.uint32(np.uint32(value << to_fp32) & np.uint32(0x7FFFFFFF))
            is_nonfinite = magnitude >= np.uint32(0x7F800000)
            magnitude = np.uint32(0) if is_nonfinite else magnitude
            peak = max(peak, magnitude)  # Positive floats sort like their bits.
            nonzeros = np.uint32(nonzeros + np.uint32(magnitude != 0))
            nonfinites = np.uint32(nonfinites + np.uint32(is_nonfinite))
            total += np.float64(np.uint32(magnitude).view(np.float32)) ** 2
        largest[i], nonzero[i], nonfinite[i], squares[i] = peak, nonzeros, nonfinites, total


@helper
def _add_to_layer(bits: np.ndarray, start: int, stop: int, table: np.ndarray) -> None:
    """Add the channels from `start` to `stop` of some rows that all belong to one layer."""
    counters = np.zeros((3, stop - start), np.uint32)
    squares, tail = table[SUM_OF_SQUARES, start:stop], len(bits) - len(bits) % _ROWS_AT_ONCE
    for first in range(0, tail, _ROWS_AT_ONCE):
        _add_rows(bits, first, _ROWS_AT_ONCE, start, counters, squares)
    for first in range(tail, len(bits)):
        _add_rows(bits, first, 1, start, counters, squares)
    largest, nonzero, nonfinite = counters
    for i in range(stop - start):
        table[MAX, start + i] = max(table[MAX, start + i], np.uint32(largest[i]).view(np.float32))
        table[NONZERO, start + i] += nonzero[i]
        table[FINITE, start + i] += len(bits) - nonfinite[i]


@helper
def _add_parts(
    begin: int, end: int, parts: int, bits: np.ndarray, groups: np.ndarray, table: np.ndarray
) -> None:
    """Add all rows for one thread's part of the channels, so that each sum has one writer."""
    rows, channels = bits.shape
    first = 0
    while first < rows:
        # Find the consecutive rows from `first` to `last` that belong to one layer.
        layer, last = groups[first] if len(groups) else 0, first + 1
        while last < min(rows, first + _MAX_ROWS) and (not len(groups) or groups[last] == layer):
            last += 1
        if 0 <= layer < len(table):
            start, stop = channels * begin // parts, channels * end // parts
            _add_to_layer(bits[first:last], start, stop, table[layer])
        first = last


@kernel
def _add_channels(
    address: int, carrier: np.ndarray, rows: int, groups: np.ndarray, table: np.ndarray, parts: int
) -> None:
    """Add the input at `address`, whose elements have the dtype of `carrier`."""
    rows = min(rows, len(groups)) if len(groups) else rows
    bits = carray(pointer(address, carrier), (rows, table.shape[2]))
    parallel_for(_add_parts, parts, (parts, bits, groups, table))


def add_channels_on_device(x: Tensor, group: Tensor | None, table: Tensor) -> None:
    """Add x to the table with torch's operations.

    No shape depends on a value, so the host never waits for the device.
    """
    magnitudes = x.detach().reshape(-1, x.shape[-1]).abs()
    is_counted = magnitudes.isfinite()
    if group is not None:
        is_counted &= (group >= 0)[:, None]
    magnitudes.masked_fill_(~is_counted, 0)
    if group is None or len(table) == 1:
        norms = torch.linalg.vector_norm(magnitudes, dim=0, dtype=table.dtype)
        table[0, MAX].clamp_(min=magnitudes.amax(0))
        table[0, SUM_OF_SQUARES].addcmul_(norms, norms)
        table[0, NONZERO].add_(magnitudes.count_nonzero(0))
        table[0, FINITE].add_(is_counted.sum(0))
        return
    expert, magnitudes = group.clamp(min=0), magnitudes.to(table.dtype)
    table[:, MAX].scatter_reduce_(0, expert[:, None].expand_as(magnitudes), magnitudes, "amax")
    table[:, SUM_OF_SQUARES].index_add_(0, expert, magnitudes.square())
    table[:, NONZERO].index_add_(0, expert, magnitudes.sign())
    table[:, FINITE].index_add_(0, expert, is_counted.to(table.dtype))
