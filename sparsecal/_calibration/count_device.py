"""Chooses how to count on a device, and has the way that needs only torch's own operations.

Every count is a function `(x, group, table)`. It adds the magnitudes of x [..., width] to a table
(see bins.py). Row r of x goes to row `group[r]` of the table, or nowhere if that is -1; with no
`group`, all go to row 0.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from sparsecal._calibration.bins import LAYOUTS, new_table
from sparsecal._errors import InputError, warn

Count = Callable[[Tensor, Tensor | None, Tensor], None]

# On a GPU, histc is fast while its 4-byte counters fit in a block's 48 kB of shared memory.
_HISTC_BINS = 11_000
_HISTC_VALUES = 1 << 30  # so that none of those counters overflows


def countable(x: Tensor) -> Tensor:
    """x as detached rows [rows, width], in a dtype that has a table layout."""
    x = x.detach()
    if x.is_nested:
        x = torch.cat([part.reshape(-1, part.shape[-1]) for part in x.unbind()])
    # The CPU kernel reads from the address.
    if not torch.compiler.is_compiling() and x.is_cpu and x.numel() and not x.data_ptr():
        raise InputError(f"the values of a {type(x).__name__} cannot be counted: it has no memory")
    if x.dtype not in LAYOUTS:
        x = (x.abs() if x.is_complex() else x).float()
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def count_torch(x: Tensor, group: Tensor | None, table: Tensor) -> None:
    """No shape here depends on a value, so the host never waits for the device."""
    layout = LAYOUTS[x.dtype]
    bits = x.detach().reshape(-1, x.shape[-1]).view(layout.integer) & layout.magnitude
    peaks = bits.masked_fill(bits >= layout.infinity, 0).amax(1).long()  # [rows]
    bins = bits >> layout.shift if layout.shift else bits
    if len(table) > 1:  # experts: their counts are spread too widely for histc
        group = torch.zeros_like(peaks) if group is None else group
        counted = ((group >= 0) & (group < len(table))).long()
        flat, starts = table.view(-1), group * counted * table.shape[1]
        slots = bins + starts[:, None]
        flat.scatter_add_(0, slots.flatten(), counted[:, None].expand_as(slots).flatten())
        flat.scatter_reduce_(0, starts + layout.bins, peaks * counted, "amax")
        return
    if group is not None:
        left_out = group != 0
        bins, peaks = bins.masked_fill(left_out[:, None], -1), peaks.masked_fill(left_out, 0)
    _add_by_histc(bins.flatten(), table[0, : layout.bins])
    table[0, layout.bins].clamp_(min=peaks.amax())


def _add_by_histc(bins: Tensor, counts: Tensor) -> None:
    """`counts[bin] += 1` for each bin that is not negative, one window of bins at a time."""
    # histc counts in its input's dtype. fp32 would stall at 2**24, and the CPU takes no integers.
    values = bins.double() if bins.is_cpu else bins.int()
    for piece in values.split(_HISTC_VALUES):
        for low in range(0, len(counts), _HISTC_BINS):
            window = counts[low : low + _HISTC_BINS]
            size = len(window) + 1  # histc's last bin takes in its upper edge too, so drop that bin
            window += torch.histc(piece, size, low, low + size)[:-1].long()


@cache
def choose_count(device: torch.device, dtype: torch.dtype) -> Count | None:
    """The fastest count that proves right on an accelerator, or None to count on the CPU."""
    # Metal cannot be called from the thread that writes the files, and before torch 2.13 it has
    # no 64-bit scatter with a maximum. Its memory is the CPU's, so the copy is cheap.
    if device.type == "mps":
        return None
    if device.type == "cuda" and torch.version.hip is None:
        from sparsecal._calibration.count_cuda import CudaCount

        try:
            return checked(CudaCount(device.index, dtype), device, dtype)
        except Exception as error:
            _warn_once(f"counting with torch's slower operations: the CUDA kernel failed: {error}")
    try:
        torch.Stream(device).record_event().synchronize()  # what copying the counts will need
        return checked(count_torch, device, dtype)
    except Exception as error:
        _warn_once(f"counting on the CPU, which is slow: {device.type} cannot count: {error}")
    return None


@cache
def _warn_once(message: str) -> None:
    warn(message)


def checked(count: Count, device: torch.device, dtype: torch.dtype) -> Count:
    """The count, if on an awkward input it agrees with the torch path on the CPU."""
    cpu, info, rows, width = torch.device("cpu"), torch.finfo(dtype), 41, 1031
    # Every magnitude from subnormal to overflow, a crowded bin, and the special values.
    flat = torch.logspace(-45, 39, rows * width + 1, dtype=torch.float64, device=cpu)
    flat[::2] *= -1
    flat[::3] = 0.75
    specials = [math.nan, math.inf, -math.inf, 0.0, -0.0, info.max, info.tiny]
    flat[1 : 1 + len(specials)] = flat.new_tensor(specials)
    flat, runs = flat.to(dtype), torch.arange(rows, device=cpu) // 3
    for group, groups in ((None, 1), (runs % 2 - 1, 1), (runs % 4 - 1, 3)):
        tables = []
        for function, place in ((count, device), (count_torch, cpu)):
            x = flat.to(place)[1:].view(rows, width)  # at an address that is not aligned
            table = new_table(groups, dtype, place)
            function(x, None if group is None else group.to(place), table)
            tables.append(table.cpu())
        if not torch.equal(*tables):
            raise RuntimeError("its counts of a test input are wrong")
    return count
