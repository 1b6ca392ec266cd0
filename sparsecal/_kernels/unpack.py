"""Reading packed weights in plain torch: on any device, and as the oracle of the CPU's kernels."""

import torch
from torch import Tensor

from sparsecal._kernels.cpu.packing import bits_of
from sparsecal._kernels.cpu.tiles import GROUPS, PLACES, TILE, TILE_BYTES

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
