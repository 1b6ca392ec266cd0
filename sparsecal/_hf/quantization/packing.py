"""Quantizes torch tensors into the packed layout of `_engine/tiles.py`, and dequantizes them."""

import torch
from torch import Tensor

from sparsecal._engine import quantize
from sparsecal._engine.tiles import (
    FIELD_POSITIONS,
    GROUPS,
    SCALE_PREFIX,
    SCALE_SHIFT,
    TILE,
    TILE_BYTES,
    ZERO_POINT_MASK,
    infer_bits,
    packed_shape,
    tile_count,
    unpack_tiles,
)
from sparsecal._jit import simd
from sparsecal._jit.threads import share_threads_with
from sparsecal._schemes import Scheme

# The kernels follow `torch.set_num_threads`.
share_threads_with(torch)

# Each dtype that the kernels read has an empty numpy array here, which selects the compiled code.
FORMATS = {getattr(torch, name): carrier for name, carrier in simd.FORMATS.items()}
_PLACES = torch.from_numpy(FIELD_POSITIONS)


def dequantize_outputs(rows: Tensor, scales: Tensor, outputs: Tensor) -> Tensor:
    """Dequantize the weights of some outputs with torch's operators, on any device.

    Args:
        rows: The packed matrix, uint8 [rows, bytes].
        scales: The bits of every output's bf16 scale, int16 [all outputs].
        outputs: The indices of the wanted outputs, int64 [n].

    Returns:
        The fp32 weights [rows, n]. Any residual rows are still separate rows.
    """
    # `index_select` raises for any index that is out of range, a negative one included.
    output_scales = scales.index_select(0, outputs).view(torch.bfloat16)
    bits = infer_bits(rows, len(scales))
    word, shift = _PLACES[bits // 8].to(rows.device)[outputs % TILE].unbind(1)
    tile_start = outputs // TILE * TILE_BYTES[bits]
    values = (rows[:, tile_start + 2 * word + shift // 8] >> (shift % 8).byte()) & (2**bits - 1)
    # A tile's group words follow its quantized values, and take two bytes each.
    first_word = (tile_start + TILE * bits // 8) // 2
    words = rows.view(torch.int16)[:, first_word + outputs % GROUPS].int() & 0xFFFF
    has_zero_points = output_scales.signbit()
    scale_bits = (words | SCALE_PREFIX) << torch.where(has_zero_points, SCALE_SHIFT, 16).int()
    zero_points = torch.where(has_zero_points, words & ZERO_POINT_MASK, 2 << bits) / 4
    return (values.float() - zero_points) * scale_bits.view(torch.float32) * output_scales


# This is a custom op so that torch.compile can trace through a quantized model.
@torch.library.custom_op("sparsecal::unpack", mutates_args=())
def unpack(rows: Tensor, scales: Tensor, first: int, last: int) -> Tensor:
    """Dequantize a range of outputs on the CPU, much faster than `dequantize_outputs` does.

    Args:
        rows: The packed matrix, uint8 [rows, bytes].
        scales: The bits of every output's bf16 scale, int16 [all outputs].
        first: The first output, which must be a multiple of `TILE`.
        last: The output at which the range ends, exclusive.

    Returns:
        The fp32 weights [rows, last - first].
    """
    out = torch.empty(len(rows), tile_count(last - first) * TILE, dtype=torch.float32, device="cpu")
    padded_scales = scales.new_zeros(out.shape[1], dtype=torch.float32)
    padded_scales[: last - first] = scales[first:last].view(torch.bfloat16)
    bits = infer_bits(rows, len(scales))
    unpack_tiles(out.numpy(), rows.numpy(), padded_scales.numpy(), first // TILE, bits)
    return out[:, : last - first]


@unpack.register_fake
def _(rows: Tensor, scales: Tensor, first: int, last: int) -> Tensor:
    padded = tile_count(last - first) * TILE
    return rows.new_empty((len(rows), padded), dtype=torch.float32)[:, : last - first]


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate memory for a weight, aligned and in huge pages, which the kernels read faster.

    Args:
        shape: The weight's shape.
        dtype: The weight's dtype.

    Returns:
        An uninitialised, contiguous CPU tensor.
    """
    shape_in_bytes = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.from_numpy(quantize.allocate(shape_in_bytes)).view(dtype)


def pack(weight: Tensor, scheme: Scheme, listed: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Quantize a weight, or the weights of fused experts.

    Args:
        weight: A CPU tensor [outputs, inputs], or [experts, outputs, inputs].
        scheme: The quantization scheme.
        listed: The inputs [..., count] that get a residual row, if only some do.

    Returns:
        The packed rows, uint8 [..., inputs + residual rows, bytes], and the bits of each output's
        bf16 scale, int16 [..., outputs].
    """
    *experts, outputs, inputs = weight.shape
    weight = (weight if weight.dtype in FORMATS else weight.float()).detach()
    rows = allocate((*experts, *packed_shape(inputs, outputs, scheme, listed)), torch.uint8)
    if listed is None:
        # Either every input has a residual row, or none has and this list is empty.
        listed = torch.arange(rows.shape[-2] - inputs, device="cpu").expand(*experts, -1)
    matrices = zip(rows, weight, listed, strict=True) if experts else [(rows, weight, listed)]
    scales = [
        quantize.pack_into(out.numpy(), w.contiguous(), FORMATS[w.dtype], scheme, indices.numpy())
        for out, w, indices in matrices
    ]
    return rows, torch.cat(list(map(torch.from_numpy, scales))).view(torch.int16).view(*experts, -1)
