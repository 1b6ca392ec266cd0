"""The two Triton kernels of a decoding step: `project` and `attend`.

Activations are fp32, and weights and the cache are read in the model's dtype. One token is too
little work for a GPU unless each sum is cut into parts. Every program stores its part, and the last
one to arrive adds them up in a fixed order, so the result is the same in every run.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsecal._engine.decoder import Matrix

COLUMNS = 128  # outputs in a tile, which is what one program of a product works on
_ROWS, _STEPS = 64, 4  # it loads this many rows at once, this many times
_TOKENS, _SPLITS = 64, 8  # attention loads this many tokens at once, in this many programs a head

# What changes from token to token lies in one int64 tensor, so that one CUDA graph serves all
# tokens and all caches. These are its entries.
TOKEN, DENSE, PLACES = map(tl.constexpr, range(3))
# Each block has a row of `KVCache.places` from PLACES on.
KEYS, VALUES, CAPACITY, SLOT, FIRST, PLACE_SIZE = map(tl.constexpr, range(6))


class _Operand(NamedTuple):
    """The fields of a `Matrix` that the kernel reads."""

    rows: Tensor
    bias: Tensor
    learned_bias: Tensor
    threshold: float
    bound: float


def _operand(matrix: Matrix) -> _Operand:
    # Triton 3.6 takes no None inside a tuple, so another tensor stands there, and is not read.
    values = (getattr(matrix, name) for name in _Operand._fields)
    return _Operand._make(matrix.rows if value is None else value for value in values)


class Scratch:
    """Memory that the launches of one step share."""

    def __init__(self, device: torch.device, width: int, blocks: int) -> None:
        self.call = torch.zeros(
            PLACES.value + PLACE_SIZE.value * blocks, dtype=torch.long, device=device
        )
        # Each tile's sum of squares of the residual stream, which saves the next norm a launch.
        self.squares = self.call.new_zeros(_tiles(width), dtype=torch.float32)
        self._parts: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def parts(self, sums: int, size: int) -> tuple[Tensor, Tensor]:
        """Room for the parts of some sums, and each sum's count of the parts that have arrived."""
        if (sums, size) not in self._parts:
            room = self.squares.new_zeros(sums * size)
            self._parts[sums, size] = room, room.new_zeros(sums, dtype=torch.int32)
        return self._parts[sums, size]


def _tiles(outputs: int) -> int:
    return triton.cdiv(outputs, COLUMNS)


@triton.jit
def _arrives_last(arrived_at: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Whether all other programs have stored their parts of this sum. It resets the count."""
    tl.debug_barrier()
    is_last = tl.atomic_add(arrived_at, 1, sem="acq_rel") == parts - 1
    if is_last:
        tl.store(arrived_at, 0)
    return is_last


@triton.jit
def _project(
    out_at: tl.tensor,
    x_at: tl.tensor,
    matrices: tl.tuple,
    gains_at: tl.tensor,
    epsilon: tl.tensor,
    call_at: tl.tensor,
    squares_at: tl.tensor,
    parts_at: tl.tensor,
    arrived_at: tl.tensor,
    INPUTS: tl.constexpr,
    STARTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_LEARNED_BIAS: tl.constexpr,
    GATED: tl.constexpr,
    RESIDUAL: tl.constexpr,
    SPANS: tl.constexpr,
    SQUARES: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Program (tile, span, matrix) multiplies one span of the inputs by one tile of a matrix."""
    tile, span, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    own_sum = tl.program_id(2) * tl.num_programs(0) + tile
    parts_at += own_sum * SPANS * COLUMNS
    column, is_dense = tile * COLUMNS + lane, tl.load(call_at + DENSE) != 0
    if gains_at is not None:
        each = tl.arange(0, SQUARES)
        squares = tl.load(squares_at + each, each * COLUMNS < INPUTS, 0.0)
        scale = tl.rsqrt(tl.sum(squares) / INPUTS + epsilon)

    for index in tl.static_range(len(matrices)):
        matrix, width = matrices[index], STARTS[index + 1] - STARTS[index]
        if (tl.program_id(2) == index) & (tile * COLUMNS < width):
            inside = column < width
            threshold = tl.where(is_dense, 0.0, matrix.threshold)
            rows_at = matrix.rows + (span * STEPS * ROWS).to(tl.int64) * width + column[None, :]
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for step in tl.static_range(STEPS):
                within = step * ROWS + tl.arange(0, ROWS)[:, None]
                row = span * STEPS * ROWS + within
                x = tl.load(x_at + row, row < INPUTS, 0.0)
                if gains_at is not None:
                    x *= scale * tl.load(gains_at + row, row < INPUTS, 0.0).to(tl.float32)
                if GATED:
                    x *= tl.sigmoid(x) * tl.load(x_at + INPUTS + row, row < INPUTS, 0.0)
                # The load of a masked input's row is switched off, which is what saves the time.
                wanted = ~(tl.abs(x) < threshold) & (row < INPUTS) & inside[None, :]
                weights = tl.load(
                    rows_at + within * width, wanted, 0.0, eviction_policy="evict_first"
                )
                x = tl.where(x > matrix.bound, matrix.bound, x)
                total += tl.where(x < -matrix.bound, -matrix.bound, x) * weights.to(tl.float32)
            tl.store(parts_at + span * COLUMNS + lane, tl.sum(total, 0))

            if _arrives_last(arrived_at + own_sum, tl.num_programs(1)):
                spans = tl.arange(0, SPANS)[:, None]
                places, used = parts_at + spans * COLUMNS + lane, spans < tl.num_programs(1)
                y = tl.sum(tl.load(places, used, 0.0, cache_modifier=".cg"), 0)
                if HAS_BIAS[index]:
                    y += tl.load(matrix.bias + column, inside, 0.0).to(tl.float32)
                if HAS_LEARNED_BIAS[index]:
                    y += tl.where(is_dense, 0.0, tl.load(matrix.learned_bias + column, inside, 0.0))
                if RESIDUAL:
                    y += tl.load(out_at + column, inside, 0.0)
                    tl.store(squares_at + tile, tl.sum(tl.where(inside, y * y, 0.0)))
                tl.store(out_at + STARTS[index] + column, y, inside)


def project(
    out: Tensor,
    x: Tensor,
    matrices: Sequence[Matrix],
    scratch: Scratch,
    norm: tuple[Tensor, float] | None = None,
    gated: bool = False,
    residual: bool = False,
) -> None:
    """Multiply x by each matrix, under that matrix's own mask, side by side into `out`.

    With a `norm`, x is the residual stream, and is normalised first. If `gated`, x holds gates
    and then ups, and stands for `silu(gates) * ups`. With `residual`, the result is added to `out`.
    """
    inputs, widths = len(matrices[0].rows), [matrix.rows.shape[1] for matrix in matrices]
    tiles, spans = _tiles(max(widths)), triton.cdiv(inputs, _ROWS * _STEPS)
    room = triton.next_power_of_2(spans)
    _project[tiles, spans, len(matrices)](
        out,
        x,
        tuple(map(_operand, matrices)),
        *(norm or (None, 0.0)),
        scratch.call,
        scratch.squares,
        *scratch.parts(tiles * len(matrices), room * COLUMNS),
        INPUTS=inputs,
        STARTS=(0, *accumulate(widths)),
        HAS_BIAS=tuple(matrix.bias is not None for matrix in matrices),
        HAS_LEARNED_BIAS=tuple(matrix.learned_bias is not None for matrix in matrices),
        GATED=gated,
        RESIDUAL=residual,
        SPANS=room,
        SQUARES=triton.next_power_of_2(len(scratch.squares)),
        STEPS=_STEPS,
        ROWS=_ROWS,
        COLUMNS=COLUMNS,
        enable_fp_fusion=True,
    )


@triton.jit
def _head(
    at: tl.tensor, norm: tl.tuple, turn_at: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """One head's queries or keys, after its norm and RoPE, if it has them."""
    lane = tl.arange(0, LANES)
    partner, inside = (lane + SIZE // 2) % SIZE, lane < SIZE
    x, paired = tl.load(at + lane, inside, 0.0), tl.load(at + partner, inside, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x) / SIZE + norm[1])
        x *= scale * tl.load(norm[0] + lane, inside, 0.0).to(tl.float32)
        paired *= scale * tl.load(norm[0] + partner, inside, 0.0).to(tl.float32)
    if turn_at is not None:
        cos_at = turn_at + lane % (SIZE // 2)
        sin = tl.load(cos_at + SIZE // 2)
        x = x * tl.load(cos_at) + paired * tl.where(lane < SIZE // 2, -sin, sin)
    return x


@triton.jit(do_not_specialize=["block"])
def _attend(
    out_at: tl.tensor,
    qkv_at: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    turn_at: tl.tensor,
    scaling: tl.tensor,
    block: tl.tensor,
    call_at: tl.tensor,
    parts_at: tl.tensor,
    arrived_at: tl.tensor,
    DTYPE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Program (head, split) attends to every `SPLITS`-th run of cached tokens."""
    head, split, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    kv_head, inside = head // (HEADS // KV_HEADS), lane < SIZE
    # Triton loads 16 bytes at a time only where it knows them to be aligned, as a cache makes them.
    call_at += PLACES + block * PLACE_SIZE
    slot, capacity = tl.load(call_at + SLOT), tl.multiple_of(tl.load(call_at + CAPACITY), 16)
    before = kv_head * capacity
    keys_at = tl.multiple_of(tl.load(call_at + KEYS).to(tl.pointer_type(DTYPE)), 16)
    values_at = tl.multiple_of(tl.load(call_at + VALUES).to(tl.pointer_type(DTYPE)), 16)
    keys_at, values_at = keys_at + before * SIZE, values_at + before * PADDED

    q = _head(qkv_at + head * SIZE, query_norm, turn_at, SIZE, LANES) * scaling
    k = _head(qkv_at + (HEADS + kv_head) * SIZE, key_norm, turn_at, SIZE, LANES)
    v = tl.load(qkv_at + (HEADS + KV_HEADS + kv_head) * SIZE + lane, inside, 0.0)
    if (split == 0) & (head % (HEADS // KV_HEADS) == 0):
        tl.store(keys_at + lane * capacity + slot, k.to(DTYPE), inside)
        tl.store(values_at + slot * PADDED + lane, v.to(DTYPE), inside)

    # A running softmax: the weights are exp(score - peak). Only split 0 counts the new token.
    peak, weight = tl.sum(q * k), (split == 0).to(tl.float32)
    mixed = v * weight
    first = tl.load(call_at + FIRST)
    start = (first // TOKENS + split) * TOKENS
    while start < slot:
        at = tl.multiple_of(start, TOKENS) + tl.arange(0, TOKENS)
        seen = (at >= first) & (at < slot)
        # A mask that changed within 16 bytes would split the load, so unseen keys are read too.
        exist = inside[:, None] & (at < capacity)
        keys = tl.load(keys_at + lane[:, None] * capacity + at, exist, 0.0)
        values = tl.load(
            values_at + at[:, None] * PADDED + lane, seen[:, None] & (lane < PADDED), 0.0
        )
        scores = tl.where(seen, tl.sum(keys.to(tl.float32) * q[:, None], 0), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        mixed = mixed * fade + tl.sum(weights[:, None] * values.to(tl.float32), 0)
        peak, weight = new_peak, weight * fade + tl.sum(weights)
        start += SPLITS * TOKENS

    parts_at += head * SPLITS * (LANES + 2)
    own_at = parts_at + split * (LANES + 2)
    tl.store(own_at + lane, mixed)
    tl.store(own_at + LANES, peak)
    tl.store(own_at + LANES + 1, weight)
    if _arrives_last(arrived_at + head, SPLITS):
        all_at = parts_at + tl.arange(0, SPLITS) * (LANES + 2)
        peaks = tl.load(all_at + LANES, cache_modifier=".cg")
        fades = tl.exp(peaks - tl.max(peaks))
        total = tl.sum(fades * tl.load(all_at + LANES + 1, cache_modifier=".cg"))
        parts = tl.load(all_at[:, None] + lane, cache_modifier=".cg")
        tl.store(out_at + head * SIZE + lane, tl.sum(fades[:, None] * parts, 0) / total, inside)


def attend(
    out: Tensor,
    qkv: Tensor,
    norms: Sequence[tuple[Tensor, float] | None],
    turn: Tensor | None,
    scaling: float,
    block: int,
    values: Tensor,
    scratch: Scratch,
) -> None:
    """Put the new token in the cache, and write its attention to `out` [heads, head size].

    `norms` are those of the queries and the keys, and `turn` holds RoPE's cosines, then its sines.
    The cache is where `scratch.call` says. `values` [blocks, kv heads, any, padded head size] only
    shows its dtype and shape.
    """
    (heads, size), lanes = out.shape, triton.next_power_of_2(out.shape[1])
    _attend[heads, _SPLITS](
        out,
        qkv,
        *norms,
        turn,
        scaling,
        block,
        scratch.call,
        *scratch.parts(heads, _SPLITS * (lanes + 2)),
        DTYPE=getattr(tl, str(values.dtype).removeprefix("torch.")),
        HEADS=heads,
        KV_HEADS=values.shape[1],
        SIZE=size,
        PADDED=values.shape[3],
        LANES=lanes,
        TOKENS=_TOKENS,
        SPLITS=_SPLITS,
        enable_fp_fusion=True,
    )
