"""Chooses the counting function for an accelerator, and defines one that needs only torch.

Every counting function is called as `count(x, group, table)`. It adds the magnitudes of x
[..., in_features] to a table that bins.py describes. Row r of x counts for row `group[r]` of the
table, or for none if that is -1. With no `group`, all rows count for row 0.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from sparsecal._calibration.bins import LAYOUTS, PEAK, new_table
from sparsecal._errors import InputError, warn

Count = Callable[[Tensor, Tensor | None, Tensor], None]

# On a GPU, histc is fast while its 4-byte counters fit in a block's 48 kB of shared memory.
_HISTC_BINS = 11_000
# With at most this many values in one call, none of histc's counters can overflow.
_HISTC_VALUES = 1 << 30


def countable(x: Tensor) -> Tensor:
    """Convert any input of a layer to a matrix that the kernels can count.

    Args:
        x: The input, [..., in_features]. It may be nested, a subclass, or of any dtype.

    Returns:
        The detached rows of x, [rows, in_features], in a dtype of `LAYOUTS`. Other dtypes become
        fp32, and complex values become their magnitudes.

    Raises:
        InputError: If x is on the CPU, but has no memory of its own.
    """
    x = x.detach()
    if x.is_nested:
        x = torch.cat([part.reshape(-1, part.shape[-1]) for part in x.unbind()])
    # The CPU kernel reads the values from the tensor's address.
    if not torch.compiler.is_compiling() and x.is_cpu and x.numel() and not x.data_ptr():
        raise InputError(f"the values of a {type(x).__name__} cannot be counted: it has no memory")
    if x.dtype not in LAYOUTS:
        x = (x.abs() if x.is_complex() else x).float()
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def count_torch(x: Tensor, group: Tensor | None, table: Tensor) -> None:
    """Count x with torch's operations. No shape depends on a value, so the host never waits.

    Args:
        x: The input, [..., in_features].
        group: [rows]. The row of the table that each row of x counts for, or -1 for none. With
            None, all count for row 0.
        table: The table of bins, int64 [layers, bins + 2], on the device of x.
    """
    layout = LAYOUTS[x.dtype]
    bits = x.detach().reshape(-1, x.shape[-1]).view(layout.integer) & layout.magnitude
    peaks = bits.masked_fill(bits >= layout.infinity, 0).amax(1).long()  # [rows]
    bins = bits >> layout.shift if layout.shift else bits
    if len(table) > 1:
        # The bins of several experts are spread too widely for histc, so this scatters. A row that
        # is left out adds zeros to row 0.
        group = torch.zeros_like(peaks) if group is None else group
        increments = ((group >= 0) & (group < len(table))).long()
        flat, starts = table.view(-1), group * increments * table.shape[1]
        indices = bins + starts[:, None]
        flat.scatter_add_(0, indices.flatten(), increments[:, None].expand_as(indices).flatten())
        flat.scatter_reduce_(0, starts + layout.bins, peaks * increments, "amax")
        return
    if group is not None:
        left_out = group != 0
        bins, peaks = bins.masked_fill(left_out[:, None], -1), peaks.masked_fill(left_out, 0)
    _add_by_histc(bins.flatten(), table[0, : layout.bins])
    table[0, PEAK].clamp_(min=peaks.amax())


def _add_by_histc(bins: Tensor, counts: Tensor) -> None:
    """Do `counts[bin] += 1` for each bin that is not negative, one range of bins at a time."""
    # histc counts in its input's dtype. fp32 would stall at 2**24, and the CPU takes no integers.
    values = bins.double() if bins.is_cpu else bins.int()
    for piece in values.split(_HISTC_VALUES):
        for low in range(0, len(counts), _HISTC_BINS):
            span = counts[low : low + _HISTC_BINS]
            # histc's last bin also takes in its upper edge, so ask for one more bin and drop it.
            size = len(span) + 1
            span += torch.histc(piece, size, low, low + size)[:-1].long()


@cache
def choose_count(device: torch.device, dtype: torch.dtype) -> Count | None:
    """Choose the fastest counting function that passes a self-test on an accelerator.

    Args:
        device: The accelerator.
        dtype: The dtype of the inputs, which must be in `LAYOUTS`.

    Returns:
        The function, or None if the inputs must be copied to the CPU and counted there.
    """
    # Metal cannot be called from the thread that writes the files, and before torch 2.13 it has
    # no 64-bit scatter with a maximum. Its memory is the CPU's, so copying an input is cheap.
    if device.type == "mps":
        return None
    if device.type == "cuda" and torch.version.hip is None:
        from sparsecal._calibration.count_cuda import CudaCount

        try:
            return checked(CudaCount(device.index, dtype), device, dtype)
        except Exception as error:
            _warn_once(f"counting with torch's slower operations: the CUDA kernel failed: {error}")
    try:
        # Copying the tables to the host will need streams and events.
        torch.Stream(device).record_event().synchronize()
        return checked(count_torch, device, dtype)
    except Exception as error:
        _warn_once(f"counting on the CPU, which is slow: {device.type} cannot count: {error}")
    return None


@cache
def _warn_once(message: str) -> None:
    warn(message)


def checked(count: Count, device: torch.device, dtype: torch.dtype) -> Count:
    """Return the function if, on an awkward input, it agrees with `count_torch` on the CPU."""
    cpu, info, rows, columns = torch.device("cpu"), torch.finfo(dtype), 41, 1031
    # The input has every magnitude from subnormal to overflow, a crowded bin, and special values.
    flat = torch.logspace(-45, 39, rows * columns + 1, dtype=torch.float64, device=cpu)
    flat[::2] *= -1
    flat[::3] = 0.75
    specials = [math.nan, math.inf, -math.inf, 0.0, -0.0, info.max, info.tiny]
    flat[1 : 1 + len(specials)] = flat.new_tensor(specials)
    flat, triples = flat.to(dtype), torch.arange(rows, device=cpu) // 3
    # The three cases are a plain layer, a layer with padding, and experts with padding.
    for group, num_layers in ((None, 1), (triples % 2 - 1, 1), (triples % 4 - 1, 3)):
        tables = []
        for function, target in ((count, device), (count_torch, cpu)):
            # Skipping one value puts the input at an address that is not aligned.
            x = flat.to(target)[1:].view(rows, columns)
            table = new_table(num_layers, dtype, target)
            function(x, None if group is None else group.to(target), table)
            tables.append(table.cpu())
        if not torch.equal(*tables):
            raise RuntimeError("its counts of a test input are wrong")
    return count
