"""The engine's kernels on torch's tensors, and torch's own products where those do not apply."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparsecal._engine import gemm, gemv
from sparsecal._engine.decoder import Matrix
from sparsecal._engine.gemv import MAX_TOKENS
from sparsecal._engine.tiles import (
    TILE,
    packed_shape,
)
from sparsecal._hf.checkpoints.placement import is_emulated
from sparsecal._hf.quantization.packing import FORMATS, unpack, weights_of
from sparsecal._masking.mask import DeferredMask
from sparsecal._schemes import Scheme

_EMULATED = {dtype for dtype in (torch.bfloat16, torch.float16) if is_emulated(dtype)}
_WEIGHTS_AT_ONCE = 1 << 21  # bounds the fp32 copy
_AMX_TOKENS = 64  # from this many on, the matrix unit's gain should outweigh unpacking for it
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_plain_bias(bias: Tensor | None, x: Tensor, outputs: int) -> bool:
    """Whether a kernel, which checks nothing, can read this bias for inputs like x."""
    wanted = x.dtype, x.device, (outputs,), (1,)
    return bias is None or (bias.dtype, bias.device, bias.shape, bias.stride()) == wanted


def is_packed(matrix: Matrix, outputs: int, width: Scheme) -> bool:
    """Whether its arrays are what a kernel takes them for."""
    rows, scales, chosen = matrix.rows, matrix.scales, matrix.second_inputs
    return (
        scales is not None
        and (chosen is not None) == width.chooses_inputs
        and (chosen is None or (chosen.stride(), chosen.device) == ((1,), rows.device))
        and (rows.dtype, rows.shape)
        == (torch.uint8, packed_shape(matrix.inputs, outputs, width, chosen))
        and (scales.dtype, scales.shape) == (torch.int16, (outputs,))
        and rows.is_contiguous()
        and scales.is_contiguous()
    )


def multiply(x: Tensor, matrix: Matrix, deferred: DeferredMask | None = None) -> Tensor:
    """x times a matrix, by the fastest way. `deferred` has the mask, and the matrix none."""
    inputs, rows, scales, bias = matrix[:4]
    dense = deferred.rows.dense if deferred else None
    if dense is not None and dense.shape != x.shape[:-1]:
        deferred = dense = None  # a wrapper has reshaped what the mask's hook had masked
    tokens = x.numel() // inputs if _suits_kernels(x, matrix) else 0
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    is_decoded = deferred is not None and dense is None
    if 0 < tokens <= MAX_TOKENS and (is_decoded or not _suits_prompt_kernel(x, matrix, tokens)):
        if not is_traced:
            own = matrix.masked(deferred.mask.limits.numbers[x.dtype][0]) if deferred else matrix
            return sparse_matmul(x, own, dense)
        if scales is None and (deferred is None or deferred.is_applied):
            return _sparse_matmul_op(x, rows, bias)
    if deferred:
        x = x if deferred.is_applied else deferred.mask.before(x, deferred.rows)
        if (second := deferred.mask.arguments(x, deferred.rows).get("second_input")) is not None:
            x = for_each_row(x, second, matrix)
    if scales is None:
        return dense_matmul(x, rows, bias)
    if not is_traced and _suits_prompt_kernel(x, matrix, tokens):
        return prefill_matmul(x, matrix)
    return dequantized_matmul(x, matrix)


def for_each_row(x: Tensor, second: Tensor, matrix: Matrix) -> Tensor:
    """What multiplies the first rows, followed by what multiplies the second."""
    chosen = matrix.second_inputs
    return torch.cat([x, second if chosen is None else second[..., chosen.to(x.device)]], -1)


def by_input(weights: Tensor, matrix: Matrix) -> Tensor:
    """Some outputs' weights [rows, outputs] as [inputs, outputs], with the second rows added in."""
    firsts, seconds = weights[: matrix.inputs], weights[matrix.inputs :]
    if matrix.second_inputs is not None:
        return firsts.index_add(0, matrix.second_inputs.to(weights.device), seconds)
    return firsts + seconds if len(seconds) else firsts


def _suits_prompt_kernel(x: Tensor, matrix: Matrix, tokens: int) -> bool:
    is_long = tokens >= gemm.FEWEST_TOKENS and matrix.scales is not None
    return is_long and gemm.takes(FORMATS[x.dtype]) and not suits_matrix_unit(x)


def _suits_kernels(x: Tensor, matrix: Matrix) -> bool:
    """Whether the kernels, which check nothing, give what torch would."""
    inputs, rows, scales, bias = matrix[:4]
    return (
        type(x) is Tensor
        and x.is_cpu
        and rows.is_cpu
        and not x.is_nested
        and x.dtype in FORMATS
        and (scales is not None or rows.dtype == x.dtype)
        and x.numel() > 0
        and x.shape[-1:] == (inputs,)
        and rows.is_contiguous()
        and (bias is None or is_plain_bias(bias, x, matrix.outputs))
        and not needs_gradient(x, rows, bias)
        and not (scales is None and torch.is_autocast_enabled("cpu"))
    )


def sparse_matmul(x: Tensor, matrix: Matrix, dense: Tensor | None = None) -> Tensor:
    """For 1 to `MAX_TOKENS` tokens, of which those that are True in `dense` are not masked."""
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], matrix.outputs)  # twice as fast as with a tuple
    bits = 0 if dense is None else sum(on << t for t, on in enumerate(dense.flatten().tolist()))
    gemv.linear(out, x, matrix, FORMATS[x.dtype], bits)
    return out


def prefill_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], matrix.outputs)
    gemm.prefill_linear(out, x, matrix, FORMATS[x.dtype])
    return out


# For torch.compile. Eager code calls the function, since dispatch costs more than a small product.
@torch.library.custom_op(
    "sparsecal::sparse_product",
    mutates_args=(),
    device_types="cpu",
    tags=(torch.Tag.needs_exact_strides,),
)
def _sparse_matmul_op(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    return sparse_matmul(x, Matrix(len(rows), rows, None, bias))


@_sparse_matmul_op.register_fake
def _(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows.shape[1]))


def dense_matmul(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """Where torch emulates 16-bit floats, its own is some 70 times slower on contiguous rows."""
    weight = rows.T
    autocast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocast else weight.dtype
    if not x.is_cpu or dtype not in _EMULATED:
        return linear(x, weight, bias)
    is_plain = x.dtype == dtype and not x.is_nested and x.shape[-1] == weight.shape[1]
    if autocast or not is_plain or needs_gradient(x, weight, bias):
        return linear(x, weight.contiguous(), bias)
    return upcast_matmul(x, rows, bias)


def suits_matrix_unit(x: Tensor) -> bool:
    """Whether x [..., inputs] is best multiplied in bf16, by a CPU's AMX unit."""
    is_long = x.shape[:-1].numel() >= _AMX_TOKENS
    return _HAS_AMX and x.is_cpu and x.dtype == torch.bfloat16 and is_long


def dequantized_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """As `prefill_matmul`, on any device."""
    assert matrix.scales is not None
    rows, scales, bias = matrix.rows.to(x.device), matrix.scales.to(x.device), matrix.bias
    (inputs, outputs), wide = (x.shape[-1], len(scales)), x if suits_matrix_unit(x) else x.float()
    step = max(1, _WEIGHTS_AT_ONCE // len(rows) // TILE) * TILE
    y = x.new_empty((*x.shape[:-1], outputs))
    for first in range(0, outputs, step):
        last = min(first + step, outputs)
        if rows.is_cpu and rows.is_contiguous():
            weights = unpack(rows, scales, first, last)
        else:
            weights = weights_of(rows, scales, torch.arange(first, last, device=rows.device))
        if len(rows) > inputs:
            weights = by_input(weights, matrix)
        part = wide @ weights.to(wide.dtype)
        y[..., first:last] = part if bias is None else part + bias[first:last]
    return y


def upcast_matmul(x: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ rows + bias` in fp32, for 16-bit floats that the CPU has no instructions for."""
    inputs, outputs = rows.shape
    wide = x.reshape(-1, inputs).float()
    # Whole rows are the fastest to read, but the sums are then loaded again for every few of them.
    width = min(outputs, _WEIGHTS_AT_ONCE // 256)
    depth, y = _WEIGHTS_AT_ONCE // width, x.new_empty((len(wide), outputs))
    room = torch.empty_like(rows[:depth, :width], dtype=wide.dtype)  # in their own layout
    for first in range(0, outputs, width):
        own = slice(first, first + width)
        sums = wide.new_zeros(y[:, own].shape)
        for part, weights in zip(wide.split(depth, 1), rows[:, own].split(depth), strict=True):
            sums.addmm_(part, room[: len(weights), : sums.shape[1]].copy_(weights))
        y[:, own] = sums if bias is None else sums + bias[own]
    return y.view(*x.shape[:-1], outputs)
