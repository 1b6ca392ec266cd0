"""Quantizes and packs a weight tensor, and dequantizes one."""

import torch
from torch import Tensor

from sparsecal._engine import quantize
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
from sparsecal._jit import simd
from sparsecal._jit.threads import share_threads_with
from sparsecal._schemes import Scheme

share_threads_with(torch)

FORMATS = {getattr(torch, name): like for name, like in simd.FORMATS.items()}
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
    return torch.from_numpy(quantize.allocate(size)).view(dtype)


def pack(weight: Tensor, width: Scheme, chosen: Tensor | None = None) -> tuple[Tensor, Tensor]:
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
        quantize.pack_into(own.numpy(), matrix.contiguous(), like, width, seconds.numpy())
        for own, matrix, seconds in (zip(*parts, strict=True) if experts else [parts])
    ]
    return rows, torch.cat(list(map(torch.from_numpy, scales))).view(torch.int16).view(*experts, -1)
