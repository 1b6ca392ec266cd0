"""Products with any number of tokens. For torch's own, weights become floats a few at a time."""

import torch
from torch import Tensor

from sparsecal._engine import prompt
from sparsecal._engine.product import MAX_TOKENS, sparse_product
from sparsecal._engine.tiles import GROUPS, PLACES, TILE, TILE_BYTES, bits_of, unpack_op
from sparsecal._jit import simd

PROMPT_TOKENS = 4  # from this many unmasked tokens on, the prompt's kernel is the faster one
_WEIGHTS_AT_ONCE = 1 << 21  # bounds the fp32 copy
_AMX_TOKENS = 64  # from this many on, the matrix unit's gain should outweigh unpacking for it
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def packed_product(
    x: Tensor, rows: Tensor, scales: Tensor, bias: Tensor | None, is_whole: bool
) -> Tensor:
    """`unpacked_product` by the fastest way. `is_whole` says that a kernel can read the layer."""
    suits_kernels = (
        is_whole
        and not (torch.compiler.is_compiling() or needs_gradient(x, bias))
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype in simd.FORMATS
        and x.numel() > 0
    )
    if suits_kernels:
        tokens = x.shape[:-1].numel()
        if tokens >= PROMPT_TOKENS and x.dtype in prompt.DTYPES and not suits_matrix_unit(x):
            return prompt.prompt_product(x, rows, scales, bias)
        if tokens <= MAX_TOKENS:
            return sparse_product(x, None, rows, scales, bias, None, 0.0, torch.inf)
    return unpacked_product(x, rows, scales, bias)


def suits_matrix_unit(x: Tensor) -> bool:
    """Whether x [..., inputs] is best multiplied in bf16, by a CPU's AMX unit."""
    is_long = x.shape[:-1].numel() >= _AMX_TOKENS
    return _HAS_AMX and x.is_cpu and x.dtype == torch.bfloat16 and is_long


def unpacked_product(x: Tensor, rows: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weights + bias` on any device. With twice as many rows as inputs, each reads both."""
    (inputs, outputs), wide = (x.shape[-1], len(scales)), x if suits_matrix_unit(x) else x.float()
    step = max(1, _WEIGHTS_AT_ONCE // len(rows) // TILE) * TILE
    y = x.new_empty((*x.shape[:-1], outputs))
    for first in range(0, outputs, step):
        last = min(first + step, outputs)
        if rows.is_cpu:
            weights = unpack_op(rows, scales, first, last)
        else:
            weights = weights_of(rows, scales, torch.arange(first, last, device=rows.device))
        if len(rows) > inputs:
            weights = weights[:inputs] + weights[inputs:]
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
