"""How rounded weights are laid out.

A packed matrix is uint8 [rows, tiles * tile_bytes]: one row for each input, so that a masked input
skips its steps along with its weights. At int4+4, the inputs' second rows follow all the first
ones, and a weight is the sum of its two. A tile serves 128 outputs. It holds their levels, and then
four bf16 steps, one for each group of 32 outputs. For output `o` of a tile,

    weight = level[o] * step[o % 4] * (a scale that this output has in every row)

A level is stored plus 8 or plus 128, in a field of a 16-bit word; `PLACES` says which. The order is
the one in which vector instructions leave the sums, with 4, 8 or 16 lanes to a register. A group is
every fourth output, so one vector of steps fits all the vectors of a tile.
"""

import numpy as np

TILE = 128
GROUPS = 4
TILE_BYTES = {bits: TILE * bits // 8 + 2 * GROUPS for bits in (4, 8)}


def _places(bits: int) -> np.ndarray:
    """[128, 2]: for each output, the number of its word in the tile, and its field's lowest bit."""
    run, lane = np.divmod(np.arange(TILE), 16)
    half, field = np.divmod(run, 16 // bits)
    word = half // 2 * 32 + lane // 4 * 8 + half % 2 * 4 + lane % 4
    return np.stack([word, field * bits], axis=1)


PLACES = np.stack([_places(4), _places(8)])  # indexed by bits // 8


def first_output(bits: int, offset: int, half: int, field: int) -> int:
    """Where the outputs begin of one field of half the words in the register at byte `offset`."""
    place = [offset // 2 + 4 * half, field * bits]
    return PLACES[bits // 8].tolist().index(place)
