"""The engine's kernels on torch's tensors, and torch's own products where those do not apply."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparsecal._engine import product, prompt, rounding
from sparsecal._engine.decoder import Matrix
from sparsecal._engine.product import MAX_TOKENS
from sparsecal._engine.tiles import (
    GROUPS,
    PLACES,
    TILE,
    TILE_BYTES,
    bits_of,
    packed_shape,
    tile_count,
    unpack_tiles,
)
from sparsecal._hf.placement import is_emulated
from sparsecal._jit import simd
from sparsecal._jit.threads import share_threads_with
from sparsecal._masking.mask import Handed
from sparsecal._widths import Width

share_threads_with(torch)

FORMATS = {getattr(torch, name): like for name, like in simd.FORMATS.items()}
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


def is_packed(matrix: Matrix, outputs: int, width: Width) -> bool:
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


def multiply(x: Tensor, matrix: Matrix, handed: Handed | None = None) -> Tensor:
    """x times a matrix, by the fastest way. `handed` has the mask, and the matrix none."""
    inputs, rows, scales, bias = matrix[:4]
    dense = handed.rows.dense if handed else None
    if dense is not None and dense.shape != x.shape[:-1]:
        handed = dense = None  # a wrapper has reshaped what the mask's hook had masked
    tokens = x.numel() // inputs if _suits_kernels(x, matrix) else 0
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    is_decoded = handed is not None and dense is None
    if 0 < tokens <= MAX_TOKENS and (is_decoded or not _suits_prompt_kernel(x, matrix, tokens)):
        if not is_traced:
            own = matrix.masked(handed.mask.limits.numbers[x.dtype][0]) if handed else matrix
            return sparse_product(x, own, dense)
        if scales is None and (handed is None or handed.is_applied):
            return _sparse_product_op(x, rows, bias)
    if handed:
        x = x if handed.is_applied else handed.mask.before(x, handed.rows)
        if (second := handed.mask.arguments(x, handed.rows).get("second_input")) is not None:
            x = for_each_row(x, second, matrix)
    if scales is None:
        return dense_product(x, rows, bias)
    if not is_traced and _suits_prompt_kernel(x, matrix, tokens):
        return prompt_product(x, matrix)
    return unpacked_product(x, matrix)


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
    is_long = tokens >= prompt.FEWEST_TOKENS and matrix.scales is not None
    return is_long and prompt.takes(FORMATS[x.dtype]) and not suits_matrix_unit(x)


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


def sparse_product(x: Tensor, matrix: Matrix, dense: Tensor | None = None) -> Tensor:
    """For 1 to `MAX_TOKENS` tokens, of which those that are True in `dense` are not masked."""
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], matrix.outputs)  # twice as fast as with a tuple
    bits = 0 if dense is None else sum(on << t for t, on in enumerate(dense.flatten().tolist()))
    product.linear(out, x, matrix, FORMATS[x.dtype], bits)
    return out


def prompt_product(x: Tensor, matrix: Matrix) -> Tensor:
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], matrix.outputs)
    prompt.prompt_linear(out, x, matrix, FORMATS[x.dtype])
    return out


# For torch.compile. Eager code calls the function, since dispatch costs more than a small product.
@torch.library.custom_op(
    "sparsecal::sparse_product",
    mutates_args=(),
    device_types="cpu",
    tags=(torch.Tag.needs_exact_strides,),
)
def _sparse_product_op(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    return sparse_product(x, Matrix(len(rows), rows, None, bias))


@_sparse_product_op.register_fake
def _(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows.shape[1]))


def dense_product(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """Where torch emulates 16-bit floats, its own is some 70 times slower on contiguous rows."""
    weight = rows.T
    autocast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocast else weight.dtype
    if not x.is_cpu or dtype not in _EMULATED:
        return linear(x, weight, bias)
    is_plain = x.dtype == dtype and not x.is_nested and x.shape[-1] == weight.shape[1]
    if autocast or not is_plain or needs_gradient(x, weight, bias):
        return linear(x, weight.contiguous(), bias)
    return widened_product(x, rows, bias)


def suits_matrix_unit(x: Tensor) -> bool:
    """Whether x [..., inputs] is best multiplied in bf16, by a CPU's AMX unit."""
    is_long = x.shape[:-1].numel() >= _AMX_TOKENS
    return _HAS_AMX and x.is_cpu and x.dtype == torch.bfloat16 and is_long


def unpacked_product(x: Tensor, matrix: Matrix) -> Tensor:
    """As `prompt_product`, on any device."""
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


def widened_product(x: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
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


_PLACES = torch.from_numpy(PLACES)


def weights_of(rows: Tensor, scales: Tensor, outputs: Tensor) -> Tensor:
    """The fp32 weights [rows, len(outputs)] of the outputs with these numbers."""
    scale = scales.index_select(0, outputs).view(torch.bfloat16)  # refuses a number out of range
    bits = bits_of(rows, len(scales))
    word, shift = _PLACES[bits // 8].to(rows.device)[outputs % TILE].unbind(1)
    tile_at = outputs // TILE * TILE_BYTES[bits]
    stored = rows[:, tile_at + 2 * word + shift // 8] >> (shift % 8).byte() & (1 << bits) - 1
    steps = rows.view(torch.bfloat16)[:, (tile_at + TILE * bits // 8) // 2 + outputs % GROUPS]
    return (stored.float() - (1 << bits - 1)) * steps * scale


# As an op, torch.compile can trace through a packed model.
@torch.library.custom_op("sparsecal::unpack", mutates_args=())
def unpack(rows: Tensor, scales: Tensor, first: int, last: int) -> Tensor:
    """`weights_of` these outputs, much faster, on the CPU. `first` starts a tile."""
    out = torch.empty(len(rows), tile_count(last - first) * TILE, dtype=torch.float32, device="cpu")
    own_scales = scales.new_zeros(out.shape[1], dtype=torch.float32)
    own_scales[: last - first] = scales[first:last].view(torch.bfloat16)
    bits = bits_of(rows, len(scales))
    unpack_tiles(out.numpy(), rows.numpy(), own_scales.numpy(), first // TILE, bits)
    return out[:, : last - first]


@unpack.register_fake
def _(rows: Tensor, scales: Tensor, first: int, last: int) -> Tensor:
    width = tile_count(last - first) * TILE
    return rows.new_empty((len(rows), width), dtype=torch.float32)[:, : last - first]


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.from_numpy(rounding.allocate(size)).view(dtype)


def pack(weight: Tensor, width: Width, chosen: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A CPU weight [..., outputs, inputs] as packed rows, and each output's bf16 scale as int16.

    `chosen` [..., count] lists the inputs that get a second row, if only some do.
    """
    *experts, outputs, inputs = weight.shape
    weight = (weight if weight.dtype in FORMATS else weight.float()).detach()
    rows = allocate((*experts, *packed_shape(inputs, outputs, width, chosen)), torch.uint8)
    every_input = torch.arange(rows.shape[-2] - inputs, device="cpu").expand(*experts, -1)
    listed = every_input if chosen is None else chosen
    parts, like = (rows, weight, listed), FORMATS[weight.dtype]
    scales = [
        rounding.pack_into(own.numpy(), matrix.contiguous(), like, width, seconds.numpy())
        for own, matrix, seconds in (zip(*parts, strict=True) if experts else [parts])
    ]
    return rows, torch.cat(list(map(torch.from_numpy, scales))).view(torch.int16).view(*experts, -1)
