"""Storing rounded weights as the tiles of tiles.py."""

import numpy as np
import torch
from numba import carray
from torch import Tensor

from sparsecal._kernels.cpu import simd
from sparsecal._kernels.cpu.jit import helper, kernel
from sparsecal._kernels.cpu.rounding import CHUNK, round_weight
from sparsecal._kernels.cpu.threads import parallel_for
from sparsecal._kernels.cpu.tiles import GROUPS, PLACES, TILE, TILE_BYTES
from sparsecal._run.widths import Width

_SLAB = 8 * TILE  # outputs rounded at a time, for each thread: their levels take a byte each
# For `simd.pointer`: the types of packed rows, and of the outputs' scales.
BYTES, BF16 = np.empty(0, np.uint8), simd.FORMATS[torch.bfloat16]


def tile_count(outputs: int) -> int:
    return -(-outputs // TILE)


def bits_of(rows: Tensor, outputs: int) -> int:
    return 4 if rows.shape[1] == tile_count(outputs) * TILE_BYTES[4] else 8


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory for weights. numpy asks for huge pages, which save a page walk for each row read."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).view(shape)


def packed_shape(inputs: int, outputs: int, width: Width) -> tuple[int, int]:
    return inputs * width.rows_per_input, tile_count(outputs) * TILE_BYTES[width.bits]


def is_packed(rows: Tensor, scales: Tensor, inputs: int, outputs: int, width: Width) -> bool:
    """Whether these are what a kernel, which checks nothing, takes them for."""
    return (
        (rows.dtype, rows.shape) == (torch.uint8, packed_shape(inputs, outputs, width))
        and (scales.dtype, scales.shape) == (torch.int16, (outputs,))
        and all(each.is_cpu and each.is_contiguous() for each in (rows, scales))
    )


def pack(weight: Tensor, width: Width) -> tuple[Tensor, Tensor]:
    """A CPU weight [..., outputs, inputs] as packed rows, and each output's bf16 scale as int16."""
    *experts, outputs, inputs = weight.shape
    rows = allocate((*experts, *packed_shape(inputs, outputs, width)), torch.uint8)
    scales, slab = [], _SLAB * torch.get_num_threads()
    for matrix, own_rows in zip(weight, rows, strict=True) if experts else [(weight, rows)]:
        for first in range(0, outputs, slab):
            levels, steps, own_scales = round_weight(matrix[first : first + slab], width)
            stored = levels.numpy(), steps.view(torch.uint16).numpy()
            _write(own_rows.numpy(), first // TILE * TILE_BYTES[width.bits], *stored, width.bits)
            scales.append(own_scales)
    return rows, torch.cat(scales).view(torch.int16).view(*experts, outputs)


@helper(inline="always")
def row_bytes(outputs: int, bits: int) -> int:
    return -(-outputs // TILE) * (TILE * bits // 8 + 2 * GROUPS)


@helper
def _write_tiles(
    rows: np.ndarray, at: int, levels: np.ndarray, steps: np.ndarray, bits: int
) -> None:
    """Write one tile into each of `rows`, at byte `at`, from `levels` [TILE, CHUNK]."""
    words, zero = np.zeros((TILE * bits // 16, CHUNK), np.uint16), np.int32(1 << bits - 1)
    for output in range(TILE):
        word, shift = PLACES[bits // 8, output]
        for i in range(CHUNK):
            words[word, i] |= np.uint16(np.int32(levels[output, i]) + zero << np.int32(shift))
    for i in range(len(rows)):
        start = np.int64(rows.ctypes.data) + i * rows.shape[1] + at
        own_words = carray(simd.pointer(start, words), len(words))
        own_steps = carray(simd.pointer(start + 2 * len(words), steps), GROUPS)
        for word in range(len(words)):
            own_words[word] = words[word, i]
        for group in range(GROUPS):
            own_steps[group] = steps[group, i]


@helper
def _write_chunks(
    begin: int,
    end: int,
    rows: np.ndarray,
    at: int,
    levels: np.ndarray,
    steps: np.ndarray,
    bits: int,
) -> None:
    inputs = len(rows) // len(levels)
    for row in range(len(levels)):
        for chunk in range(begin, end):
            own = rows[row * inputs : (row + 1) * inputs][chunk * CHUNK : (chunk + 1) * CHUNK]
            for tile in range(levels.shape[1]):
                place = at + row_bytes(tile * TILE, bits)
                _write_tiles(own, place, levels[row, tile, chunk], steps[row, tile, chunk], bits)


@kernel
def _write(rows: np.ndarray, at: int, levels: np.ndarray, steps: np.ndarray, bits: int) -> None:
    parallel_for(_write_chunks, levels.shape[2], (rows, at, levels, steps, bits))
