"""The CPU product that never reads the weights of masked inputs.

Decoding is bound by memory, so time follows the bytes read. With the weight stored input-major,
each input owns one contiguous row, and the product is the sum of the kept rows, each times its
input. Threads share out the kept rows, and their sums are added at the end.

Kernels take the addresses of tensors, since making an array of one costs as much as a small
product. An empty array called `like` tells them the dtype at those addresses.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from sparsecal._kernels.cpu import simd
from sparsecal._kernels.cpu.jit import helper, kernel
from sparsecal._kernels.cpu.packing import BF16, BYTES, allocate, bits_of, row_bytes
from sparsecal._kernels.cpu.rows import (
    add_float_rows,
    add_packed_rows,
    list_kept,
    mask_inputs,
    schedule,
)
from sparsecal._kernels.cpu.team import SIZE, deal, lead, new_team
from sparsecal._kernels.cpu.tiles import TILE

MAX_TOKENS = 8
_PART_ROWS = 64  # a thread with fewer inputs spends more on its sums than it saves
_FINISH_SUMS = 16384  # fewer partial sums than this are added faster by one thread

# One linear layer, as `Matrix.fields` lists it. An address of 0 stands for None.
MATRIX = np.dtype(
    [(name, np.int64) for name in ("rows", "scales", "bias", "learned_bias")]
    + [(name, np.int64) for name in ("row_count", "outputs", "bits")]
    + [(name, np.float64) for name in ("threshold", "bound", "second_threshold", "second_of_mean")]
)


class Matrix(NamedTuple):
    """One linear layer. `sparse_product` explains all but the first field."""

    inputs: int
    rows: Tensor
    scales: Tensor | None
    bias: Tensor | None
    learned_bias: Tensor | None
    threshold: float
    bound: float
    second_threshold: float = 0.0
    second_of_mean: float = 0.0

    @property
    def outputs(self) -> int:
        return _outputs(self.rows, self.scales)

    def fields(self) -> tuple[int | float, ...]:
        _, rows, scales, bias, learned_bias, *limits = self
        return (
            rows.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if learned_bias is None else learned_bias.data_ptr(),
            rows.shape[0],
            self.outputs,
            0 if scales is None else bits_of(rows, scales.shape[0]),
            *limits,
        )


def _outputs(rows: Tensor, scales: Tensor | None) -> int:
    return rows.shape[1] if scales is None else scales.shape[0]


def sparse_product(
    x: Tensor,
    dense: Tensor | None,
    rows: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    learned_bias: Tensor | None,
    threshold: float,
    bound: float,
    second_threshold: float = 0.0,
    second_of_mean: float = 0.0,
) -> Tensor:
    """`mask(x).clamp(-bound, bound) @ rows + bias + learned_bias`, summed in fp32.

    x is [..., inputs] with 1 to `MAX_TOKENS` tokens. A token that is True in `dense` [...] gets
    neither the mask nor the learned bias. `rows` [inputs, outputs] has the dtype of x, unless it
    and `scales` come from `pack`. `bias` has the dtype of x, `learned_bias` is fp32, and all are
    contiguous. None of this is checked.

    If there are second rows, an input reads its own from a magnitude of `second_threshold` on, or
    from `second_of_mean` times its token's mean magnitude if that is given.
    """
    limits = threshold, bound, second_threshold, second_of_mean
    matrix = Matrix(x.shape[-1], rows, scales, bias, learned_bias, *limits)
    return product_with(x, dense, matrix.outputs, np.array([matrix.fields()], MATRIX))


def product_with(x: Tensor, dense: Tensor | None, outputs: int, matrix: np.ndarray) -> Tensor:
    """`sparse_product` with an array of one `MATRIX`, which a layer makes once for all calls."""
    x = x.contiguous()
    *batch, inputs = x.shape
    out = x.new_empty(*batch, outputs)  # twice as fast as with a tuple
    _product_at(
        simd.FORMATS[x.dtype],
        out.data_ptr(),
        x.data_ptr(),
        x.numel() // inputs,
        inputs,
        0 if dense is None else sum(flag << t for t, flag in enumerate(dense.flatten().tolist())),
        torch.get_num_threads(),
        matrix,
    )
    return out


# For torch.compile. Eager code calls the function, since dispatch costs more than a small product.
sparse_product_op = torch.library.custom_op(
    "sparsecal::sparse_product",
    sparse_product,
    mutates_args=(),
    device_types="cpu",
    tags=(torch.Tag.needs_exact_strides,),
)


@sparse_product_op.register_fake
def _empty_product(
    x: Tensor, _: object, rows: Tensor, scales: Tensor | None, *__: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], _outputs(rows, scales)))


def transposed(matrix: Tensor) -> Tensor:
    """A contiguous copy of `matrix.mT`."""
    if not matrix.is_cpu:
        return matrix.mT.contiguous()
    return allocate(matrix.mT.shape, matrix.dtype).copy_(matrix.mT)


@helper(inline="always")
def _whole_tiles(outputs: int) -> int:
    return -(-outputs // TILE) * TILE


@helper
def _sum_parts(
    begin: int,
    end: int,
    sums: np.ndarray,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
) -> None:
    """Fill `sums[part]` with [tokens, outputs] for each matrix, from a share of its kept rows."""
    parts, (tokens, inputs) = len(sums), x.shape
    room = np.empty(tokens * 2 * inputs, np.float32)  # an input has at most two rows
    kept = np.empty(2 * inputs + 8, np.int32)
    for part in range(begin, end):
        sums_at = np.int64(sums.ctypes.data) + part * sums.strides[0]
        for index in range(len(matrices)):
            matrix = matrices[index]
            width = _whole_tiles(matrix.outputs)
            own = carray(simd.pointer(sums_at, x), (tokens, width))
            sums_at += own.nbytes
            own.fill(0)
            masked = room[: tokens * matrix.row_count].reshape(tokens, matrix.row_count)
            mask_inputs(masked, x, matrix, dense)
            count = list_kept(kept, masked)
            share = kept[count * part // parts : count * (part + 1) // parts]
            row_size = row_bytes(width, matrix.bits) if matrix.bits else matrix.outputs
            starts, values = schedule(share, masked, row_size)
            if matrix.bits:
                packed = carray(simd.pointer(matrix.rows, BYTES), (matrix.row_count, row_size))
                add_packed_rows(own, packed, starts, values, matrix.bits)
            else:
                rows = carray(simd.pointer(matrix.rows, like), (inputs, row_size))
                add_float_rows(own, rows, starts, values)


@helper(inline="always")
def _add(total: np.ndarray, source: np.ndarray, start: int) -> None:
    for column in range(len(total)):
        total[column] += simd.read(source, start + column)


@helper
def _finish(
    begin: int,
    end: int,
    shares: int,
    out: np.ndarray,
    sums: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
) -> None:
    """Add up the parts, then apply scales and biases, for some shares of each matrix's outputs."""
    out_at = sums_at = 0
    for index in range(len(matrices)):
        matrix = matrices[index]
        first, last = matrix.outputs * begin // shares, matrix.outputs * end // shares
        for token in range(len(out)):
            total = out[token, out_at + first : out_at + last]
            total.fill(0)
            for part in range(len(sums)):
                _add(total, sums, part * sums.shape[1] + sums_at + first)
            if matrix.scales:
                scales = carray(simd.pointer(matrix.scales, BF16), last)
                for column in range(len(total)):
                    total[column] *= simd.read(scales, first + column)
            if matrix.bias:
                _add(total, carray(simd.pointer(matrix.bias, like), last), first)
            if matrix.learned_bias and dense >> token & 1 == 0:
                _add(total, carray(simd.pointer(matrix.learned_bias, out), last), first)
            sums_at += _whole_tiles(matrix.outputs)
        out_at += matrix.outputs


@helper
def project(
    out: np.ndarray,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    team: np.ndarray,
) -> None:
    """Multiply x [tokens, inputs] by each `MATRIX`, under that matrix's own mask.

    x and `out` are fp32. The results lie side by side in `out` [tokens, all the outputs]. Bit t
    of `dense` is set if token t is in the dense prefix.
    """
    width = 0
    for index in range(len(matrices)):
        width += _whole_tiles(matrices[index].outputs)
    parts = max(1, min(team[SIZE], x.shape[1] // _PART_ROWS))
    sums = np.empty((parts, len(x) * width), np.float32)
    deal(team, _sum_parts, parts, (sums, x, matrices, like, dense))
    shares = 1 + sums.size // _FINISH_SUMS
    deal(team, _finish, shares, (shares, out, sums, matrices, like, dense))


@helper
def convert(target: np.ndarray, source: np.ndarray) -> None:
    """Copy between fp32 and any dtype that `simd` knows, rounding to the nearest."""
    for at in range(target.size):
        simd.write(target, at, simd.read(source, at))


@helper
def _project_once(_: int, __: int, arguments: tuple[Any, ...], team: np.ndarray) -> None:
    project(*arguments, team)


@kernel
def _product_at(
    like: np.ndarray,
    out_at: int,
    x_at: int,
    tokens: int,
    inputs: int,
    dense: int,
    threads: int,
    matrices: np.ndarray,
) -> None:
    x = np.empty((tokens, inputs), np.float32)
    out = np.empty((tokens, matrices[0].outputs), np.float32)
    convert(x, carray(simd.pointer(x_at, like), x.shape))
    team = new_team(min(threads, 1 + inputs // _PART_ROWS))
    lead(team, _project_once, 1, ((out, x, matrices, like, dense), team))
    convert(carray(simd.pointer(out_at, like), out.shape), out)
