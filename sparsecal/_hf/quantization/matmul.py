"""Multiplies torch tensors by a layer's matrix, with one of the engine's kernels or with torch.

`multiply` chooses among four ways:

- `sparse_matmul`, for a few tokens, skips the weights of masked inputs.
- `prefill_matmul`, for a prompt on quantized weights, reads each weight once for all tokens.
- `dequantized_matmul` serves quantized weights wherever those two kernels do not apply.
- `dense_matmul` does the same for float weights.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparsecal._engine import gemm, gemv
from sparsecal._engine.decoder import Matrix
from sparsecal._engine.gemv import MAX_TOKENS
from sparsecal._engine.tiles import TILE, packed_shape
from sparsecal._hf.checkpoints.placement import is_emulated
from sparsecal._hf.quantization.packing import FORMATS, dequantize_outputs, unpack
from sparsecal._masking.mask import DeferredMask
from sparsecal._run.plan import PROMPT
from sparsecal._schemes import Scheme

# This CPU has no instructions for these dtypes.
_EMULATED = {dtype for dtype in (torch.bfloat16, torch.float16) if is_emulated(dtype)}
# Weights are converted to fp32 in chunks of this many, which bounds the memory of the copy.
_WEIGHTS_AT_ONCE = 1 << 21
# Many tokens are multiplied faster one by one than by the GEMM if each keeps under this fraction of
# the rows.
_GEMV_DENSITY = 0.15
# From this many tokens on, the speed of AMX should outweigh dequantizing the weights for it.
_AMX_TOKENS = 64
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_plain_bias(bias: Tensor | None, x: Tensor, outputs: int) -> bool:
    """Say whether a kernel, which checks nothing, can read this bias for inputs like `x`."""
    expected = x.dtype, x.device, (outputs,), (1,)
    return bias is None or (bias.dtype, bias.device, bias.shape, bias.stride()) == expected


def is_plain_input(x: Any) -> bool:
    """Say whether a kernel can read this input as it is, in an eager call without gradients."""
    return (
        not (torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing())
        and type(x) is Tensor
        and x.is_cpu
        and not x.is_nested
        and x.dtype in FORMATS
        and x.is_contiguous()
    )


def is_packed(matrix: Matrix, outputs: int, scheme: Scheme) -> bool:
    """Say whether a matrix's arrays have the dtypes, shapes and strides that a scheme requires."""
    rows, scales, listed = matrix.rows, matrix.scales, matrix.second_inputs
    return (
        scales is not None
        and (listed is not None) == scheme.lists_residual_inputs
        and (listed is None or (listed.stride(), listed.device) == ((1,), rows.device))
        and rows.dtype == torch.uint8
        and rows.shape == packed_shape(matrix.inputs, outputs, scheme, listed)
        and (scales.dtype, scales.shape) == (torch.int16, (outputs,))
        and rows.is_contiguous()
        and scales.is_contiguous()
    )


def multiply(x: Tensor, matrix: Matrix, deferred: DeferredMask | None = None) -> Tensor:
    """Compute `mask(x) @ weight + bias` with the fastest kernel that applies.

    Args:
        x: The layer's input [..., inputs].
        matrix: The layer's weight and bias. Its own thresholds are unset.
        deferred: The mask that the layer's hook has left for this call, or None for no masking.

    Returns:
        The output [..., outputs].
    """
    inputs, rows, scales, bias = matrix[:4]
    dense = deferred.rows.dense if deferred else None
    if dense is not None and dense.shape != x.shape[:-1]:
        # A wrapper has reshaped the input, which the mask's hook has therefore masked already.
        deferred = dense = None
    # A count of 0 rules out both kernels.
    tokens = x.numel() // inputs if suits_kernels(x, matrix) else 0
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    is_all_masked = deferred is not None and dense is None
    if 0 < tokens <= MAX_TOKENS and (is_all_masked or not _suits_prefill(x, matrix, tokens)):
        if not is_traced:
            masked = matrix.masked(deferred.mask.limits.numbers[x.dtype][0]) if deferred else matrix
            return sparse_matmul(x, masked, dense)
        if scales is None and (deferred is None or deferred.is_applied):
            return _sparse_matmul_op(x, rows, bias)
    suits_prefill = not is_traced and _suits_prefill(x, matrix, tokens)
    residual = None
    if deferred:
        x = x if deferred.is_applied else deferred.mask.before(x, deferred.rows)
        residual = deferred.mask.arguments(x, deferred.rows).get("second_input")
    if suits_prefill and dense is not None and _takes_int8(matrix, deferred, x.dtype):
        return _matmul_with_int8_prompt(x, residual, matrix, dense)
    if suits_prefill and not suits_amx(x):
        return _masked_prefill_matmul(x, residual, matrix)
    x = x if residual is None else append_residual_input(x, residual, matrix)
    return dense_matmul(x, rows, bias) if scales is None else dequantized_matmul(x, matrix)


def _takes_int8(matrix: Matrix, deferred: Any, dtype: torch.dtype) -> bool:
    """Say whether a layer multiplies its dense tokens at 8 bits, as the engine would.

    A call that scores whole sequences has one dense token in each. That token keeps 16 bits, since
    it is not worth a second pass over the weights.
    """
    owner, matrix = deferred.mask.owner, matrix.masked(deferred.mask.limits.numbers[dtype][0])
    may_take_int8 = owner is not None and owner.dense_prefix == PROMPT and gemm.suits_int8(matrix)
    return may_take_int8 and int(deferred.rows.dense.sum(-1).max()) > 1


def _matmul_with_int8_prompt(
    x: Tensor, residual: Tensor | None, matrix: Matrix, is_prompt: Tensor
) -> Tensor:
    """Multiply a prompt's tokens at 8 bits, and any others at 16, as decoding them would."""
    if is_prompt.all():
        return prefill_matmul(x, matrix, is_int8=True)
    y, is_decoded = x.new_empty(*x.shape[:-1], matrix.outputs), ~is_prompt
    residual = None if residual is None else residual[is_decoded]
    y[is_decoded] = _masked_prefill_matmul(x[is_decoded], residual, matrix)
    if is_prompt.any():
        y[is_prompt] = prefill_matmul(x[is_prompt], matrix, is_int8=True)
    return y


def _masked_prefill_matmul(x: Tensor, residual: Tensor | None, matrix: Matrix) -> Tensor:
    """Multiply masked tokens in the GEMM. `residual` is as in `append_residual_input`, or None."""
    if residual is None:
        return prefill_matmul(x, matrix)
    inputs, rows, scales = matrix[:3]
    all_have_residual_rows = matrix.second_inputs is None
    if all_have_residual_rows and residual.count_nonzero() < _GEMV_DENSITY * residual.numel():
        # So few residual rows are read that the GEMV adds them faster.
        y = prefill_matmul(x, matrix._replace(rows=rows[:inputs]))
        return y.add_(sparse_matmul(residual, Matrix(inputs, rows[inputs:], scales)))
    return prefill_matmul(append_residual_input(x, residual, matrix), matrix)


def append_residual_input(x: Tensor, residual: Tensor, matrix: Matrix) -> Tensor:
    """Return one value for each row of a quantized matrix, its residual rows included.

    Args:
        x: [..., inputs], which multiplies the main rows.
        residual: [..., inputs], which multiplies the residual rows of the inputs that have one.
        matrix: The matrix.

    Returns:
        A tensor [..., inputs + residual rows].
    """
    listed = matrix.second_inputs
    return torch.cat([x, residual if listed is None else residual[..., listed.to(x.device)]], -1)


def merge_residual_rows(weights: Tensor, matrix: Matrix) -> Tensor:
    """Add each residual row of dequantized `weights` [rows, n] to its main row: [inputs, n]."""
    main, residual = weights[: matrix.inputs], weights[matrix.inputs :]
    if matrix.second_inputs is not None:
        return main.index_add(0, matrix.second_inputs.to(weights.device), residual)
    return main + residual if len(residual) else main


def _suits_prefill(x: Tensor, matrix: Matrix, tokens: int) -> bool:
    """Say whether `prefill_matmul` supports this input, and is faster for it than the GEMV."""
    is_worthwhile = tokens >= gemm.MIN_TOKENS and matrix.scales is not None
    return is_worthwhile and gemm.supports(FORMATS[x.dtype])


def suits_kernels(x: Tensor, matrix: Matrix) -> bool:
    """Say whether the kernels, which check nothing, would give the result that torch gives."""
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
        and not _needs_gradient(x, rows, bias)
        and not (scales is None and torch.is_autocast_enabled("cpu"))
    )


def sparse_matmul(x: Tensor, matrix: Matrix, dense: Tensor | None = None) -> Tensor:
    """Mask a few tokens and multiply them by a matrix, skipping the rows of masked inputs.

    Args:
        x: A CPU tensor [..., inputs]. If any token is dense, there are at most `MAX_TOKENS`.
        matrix: The weight, the bias and the thresholds.
        dense: A bool tensor [...] that is True at the tokens that are not masked, or None.

    Returns:
        The output [..., outputs], in the dtype of `x`.
    """
    x = x.contiguous()
    # `new_empty` is twice as fast with separate sizes as with a tuple.
    out = x.new_empty(*x.shape[:-1], matrix.outputs)
    # The kernel takes one bit for each token.
    dense_bits = 0
    if dense is not None:
        dense_bits = sum(1 << i for i, is_dense in enumerate(dense.flatten().tolist()) if is_dense)
    gemv.linear(out, x, matrix, FORMATS[x.dtype], dense_bits)
    return out


def prefill_matmul(x: Tensor, matrix: Matrix, is_int8: bool = False) -> Tensor:
    """Multiply many tokens by a matrix, reading each weight once. Nothing is masked.

    Args:
        x: A CPU tensor [..., inputs], or the result of `append_residual_input`.
        matrix: The weight and the bias.
        is_int8: Whether to multiply at 8 bits, and not at 16.

    Returns:
        The output [..., outputs], in the dtype of `x`.
    """
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], matrix.outputs)
    gemm.prefill_linear(out, x, matrix, FORMATS[x.dtype], is_int8)
    return out


# This op is for torch.compile. Eager code calls `sparse_matmul` directly, since dispatching an op
# costs more than a small matmul.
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
    """Compute `x @ rows + bias` with torch, for float `rows` [inputs, outputs] in either layout.

    Where torch emulates a 16-bit dtype, its matmul is some 70 times slower in the kernels' layout.
    The weight is then upcast, or else copied into torch's layout.
    """
    weight = rows.T
    autocast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocast else weight.dtype
    if not x.is_cpu or dtype not in _EMULATED:
        return linear(x, weight, bias)
    is_plain = x.dtype == dtype and not x.is_nested and x.shape[-1] == weight.shape[1]
    if autocast or not is_plain or _needs_gradient(x, weight, bias):
        return linear(x, weight.contiguous(), bias)
    return upcast_matmul(x, rows, bias)


def suits_amx(x: Tensor) -> bool:
    """Say whether `x` [..., inputs] is best multiplied in bf16, by the CPU's AMX matrix unit."""
    is_long = x.shape[:-1].numel() >= _AMX_TOKENS
    return _HAS_AMX and x.is_cpu and x.dtype == torch.bfloat16 and is_long


def dequantized_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """Compute what `prefill_matmul` does on any device, by dequantizing some outputs at a time."""
    assert matrix.scales is not None
    rows, scales, bias = matrix.rows.to(x.device), matrix.scales.to(x.device), matrix.bias
    outputs, operand = len(scales), x if suits_amx(x) else x.float()
    chunk = max(1, _WEIGHTS_AT_ONCE // len(rows) // TILE) * TILE
    y = x.new_empty((*x.shape[:-1], outputs))
    for start in range(0, outputs, chunk):
        end = min(start + chunk, outputs)
        if rows.is_cpu and rows.is_contiguous():
            weights = unpack(rows, scales, start, end)
        else:
            weights = dequantize_outputs(rows, scales, torch.arange(start, end, device=rows.device))
        # If `x` has no values of its own for the residual rows, each input reads both of its rows.
        if len(rows) > x.shape[-1]:
            weights = merge_residual_rows(weights, matrix)
        sums = operand @ weights.to(operand.dtype)
        y[..., start:end] = sums if bias is None else sums + bias[start:end]
    return y


def upcast_matmul(x: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ rows + bias` in fp32, for a 16-bit dtype that the CPU only emulates."""
    inputs, outputs = rows.shape
    x32 = x.reshape(-1, inputs).float()
    # The weights are upcast in blocks of [height, width]. Whole rows would be the fastest to read,
    # but the sums would then be loaded again after every few rows, so a block has at least 256.
    width = min(outputs, _WEIGHTS_AT_ONCE // 256)
    height, y = _WEIGHTS_AT_ONCE // width, x.new_empty((len(x32), outputs))
    # The buffer takes the weights' own layout, so that copying into it transposes nothing.
    buffer = torch.empty_like(rows[:height, :width], dtype=x32.dtype)
    for start in range(0, outputs, width):
        columns = slice(start, start + width)
        sums = x32.new_zeros(y[:, columns].shape)
        for part, block in zip(x32.split(height, 1), rows[:, columns].split(height), strict=True):
            sums.addmm_(part, buffer[: len(block), : sums.shape[1]].copy_(block))
        y[:, columns] = sums if bias is None else sums + bias[columns]
    return y.view(*x.shape[:-1], outputs)
