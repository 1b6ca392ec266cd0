"""The two Triton kernels of a decoding step: `project`, a sparse GEMV, and `attend`.

Activations are fp32, and weights and the KV cache are read in the model's dtype. One token is too
little work to fill a GPU unless each sum is split over several programs (split-K). Every program
stores its partial sum, and the last one to finish adds them up in a fixed order, so that the result
is the same in every run.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsecal._engine.decoder import Matrix

# One program of the GEMV computes a tile of `_COLUMNS` outputs, from a span of the inputs. It loads
# `_ROWS` rows at a time, `_STEPS` times.
_COLUMNS = 128
_ROWS, _STEPS = 64, 4
# Attention runs `_SPLITS` programs for each head, and each loads `_TOKENS` tokens at a time.
_TOKENS, _SPLITS = 64, 8

# Everything that changes from token to token lies in the int64 tensor `Scratch.metadata`, so that
# one CUDA graph serves all tokens and all caches. These are the indices of the token's id, of a
# flag that is 1 if the token is not masked, and of the start of the flattened slot mapping.
TOKEN, IS_DENSE, SLOT_MAPPING = map(tl.constexpr, range(3))
# These are the columns of the slot mapping, as in kv_cache.py, and their number.
KEYS, VALUES, CAPACITY, SLOT, FIRST_SLOT, SLOT_COLUMNS = map(tl.constexpr, range(6))


class _Operand(NamedTuple):
    """The fields of a `Matrix` that the kernel reads."""

    rows: Tensor
    bias: Tensor
    learned_bias: Tensor
    threshold: float
    bound: float


def _operand(matrix: Matrix) -> _Operand:
    # Triton 3.6 accepts no None inside a tuple. The weights therefore stand in for a missing bias,
    # which the kernel never reads.
    values = (getattr(matrix, name) for name in _Operand._fields)
    return _Operand._make(matrix.rows if value is None else value for value in values)


class Scratch:
    """The GPU memory that all the launches of one step use.

    Attributes:
        metadata: The token and the slot mapping, as an int64 vector.
        squares: The sum of squares of each tile of the residual stream, in fp32. The launch that
            updates the residual stream writes these sums, so the next norm needs no launch.
    """

    def __init__(self, device: torch.device, hidden_size: int, blocks: int) -> None:
        """Allocate the memory for a model with this hidden size and this number of blocks."""
        size = SLOT_MAPPING.value + SLOT_COLUMNS.value * blocks
        self.metadata = torch.zeros(size, dtype=torch.long, device=device)
        self.squares = self.metadata.new_zeros(_tile_count(hidden_size), dtype=torch.float32)
        self._buffers: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def split_buffers(self, sums: int, size: int) -> tuple[Tensor, Tensor]:
        """Return the buffers for sums that are split over several programs.

        Args:
            sums: The number of sums.
            size: The number of values in all the partial sums of one sum.

        Returns:
            Room for the partial sums, fp32 [sums * size], and each sum's count of the programs that
            have finished, int32 [sums]. Launches of the same sizes get the same buffers.
        """
        if (sums, size) not in self._buffers:
            partial_sums = self.squares.new_zeros(sums * size)
            finished = partial_sums.new_zeros(sums, dtype=torch.int32)
            self._buffers[sums, size] = partial_sums, finished
        return self._buffers[sums, size]


def _tile_count(outputs: int) -> int:
    return triton.cdiv(outputs, _COLUMNS)


@triton.jit
def _finishes_last(finished_ptr: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Count this program as finished, and say whether it is the last. The last resets the count."""
    tl.debug_barrier()
    is_last = tl.atomic_add(finished_ptr, 1, sem="acq_rel") == programs - 1
    if is_last:
        tl.store(finished_ptr, 0)
    return is_last


@triton.jit
def _project(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    matrices: tl.tuple,
    gains_ptr: tl.tensor,
    epsilon: tl.tensor,
    metadata_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    finished_ptr: tl.tensor,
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
    """Multiply one span of the inputs by one tile of one matrix, as program (tile, span, matrix).

    `STARTS` has each matrix's first column in the output, and then the output's length. `SPANS` and
    `SQUARES` are the numbers of spans and of `Scratch.squares`, rounded up to powers of two.
    """
    tile, span, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    sum_index = tl.program_id(2) * tl.num_programs(0) + tile
    partials_ptr += sum_index * SPANS * COLUMNS
    column, is_dense = tile * COLUMNS + lane, tl.load(metadata_ptr + IS_DENSE) != 0
    if gains_ptr is not None:
        hidden_tiles = tl.arange(0, SQUARES)
        squares = tl.load(squares_ptr + hidden_tiles, hidden_tiles * COLUMNS < INPUTS, 0.0)
        scale = tl.rsqrt(tl.sum(squares) / INPUTS + epsilon)

    for index in tl.static_range(len(matrices)):
        matrix, outputs = matrices[index], STARTS[index + 1] - STARTS[index]
        if (tl.program_id(2) == index) & (tile * COLUMNS < outputs):
            valid = column < outputs
            threshold = tl.where(is_dense, 0.0, matrix.threshold)
            rows_ptr = matrix.rows + (span * STEPS * ROWS).to(tl.int64) * outputs + column[None, :]
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for step in tl.static_range(STEPS):
                offset = step * ROWS + tl.arange(0, ROWS)[:, None]
                row = span * STEPS * ROWS + offset
                x = tl.load(x_ptr + row, row < INPUTS, 0.0)
                if gains_ptr is not None:
                    x *= scale * tl.load(gains_ptr + row, row < INPUTS, 0.0).to(tl.float32)
                if GATED:
                    x *= tl.sigmoid(x) * tl.load(x_ptr + INPUTS + row, row < INPUTS, 0.0)
                # The row of a masked input is never loaded, which is what saves the time.
                kept = ~(tl.abs(x) < threshold) & (row < INPUTS) & valid[None, :]
                weights = tl.load(
                    rows_ptr + offset * outputs, kept, 0.0, eviction_policy="evict_first"
                )
                x = tl.where(x > matrix.bound, matrix.bound, x)
                total += tl.where(x < -matrix.bound, -matrix.bound, x) * weights.to(tl.float32)
            tl.store(partials_ptr + span * COLUMNS + lane, tl.sum(total, 0))

            if _finishes_last(finished_ptr + sum_index, tl.num_programs(1)):
                spans = tl.arange(0, SPANS)[:, None]
                pointers, used = partials_ptr + spans * COLUMNS + lane, spans < tl.num_programs(1)
                # Other programs wrote these partial sums, so the load bypasses the L1 cache.
                y = tl.sum(tl.load(pointers, used, 0.0, cache_modifier=".cg"), 0)
                if HAS_BIAS[index]:
                    y += tl.load(matrix.bias + column, valid, 0.0).to(tl.float32)
                if HAS_LEARNED_BIAS[index]:
                    y += tl.where(is_dense, 0.0, tl.load(matrix.learned_bias + column, valid, 0.0))
                if RESIDUAL:
                    y += tl.load(out_ptr + column, valid, 0.0)
                    tl.store(squares_ptr + tile, tl.sum(tl.where(valid, y * y, 0.0)))
                tl.store(out_ptr + STARTS[index] + column, y, valid)


def project(
    out: Tensor,
    x: Tensor,
    matrices: Sequence[Matrix],
    scratch: Scratch,
    norm: tuple[Tensor, float] | None = None,
    gated: bool = False,
    residual: bool = False,
) -> None:
    """Multiply one token by several matrices, each under its own mask, in one launch.

    Args:
        out: Receives the results side by side, as fp32 [all the matrices' outputs].
        x: The token's inputs, fp32 [inputs], or [2 * inputs] if `gated`.
        matrices: Layers with contiguous float weights [inputs, outputs], and the same `inputs`.
        scratch: The step's working memory.
        norm: The gains and epsilon of an RMS norm to apply first. `x` must then be the residual
            stream, whose sums of squares are in `scratch.squares`.
        gated: Whether `x` holds a gate and then an up, and stands for `silu(gate) * up`.
        residual: Whether `out` is the residual stream, to which the result is added.
    """
    inputs, outputs = len(matrices[0].rows), [matrix.rows.shape[1] for matrix in matrices]
    tiles, spans = _tile_count(max(outputs)), triton.cdiv(inputs, _ROWS * _STEPS)
    padded_spans = triton.next_power_of_2(spans)
    _project[tiles, spans, len(matrices)](
        out,
        x,
        tuple(map(_operand, matrices)),
        *(norm or (None, 0.0)),
        scratch.metadata,
        scratch.squares,
        *scratch.split_buffers(tiles * len(matrices), padded_spans * _COLUMNS),
        INPUTS=inputs,
        STARTS=(0, *accumulate(outputs)),
        HAS_BIAS=tuple(matrix.bias is not None for matrix in matrices),
        HAS_LEARNED_BIAS=tuple(matrix.learned_bias is not None for matrix in matrices),
        GATED=gated,
        RESIDUAL=residual,
        SPANS=padded_spans,
        SQUARES=triton.next_power_of_2(len(scratch.squares)),
        STEPS=_STEPS,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        enable_fp_fusion=True,
    )


@triton.jit
def _load_head(
    ptr: tl.tensor, norm: tl.tuple, cos_sin_ptr: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Load one head's query or key, and apply its norm and RoPE if the block has them."""
    lane = tl.arange(0, LANES)
    partner, valid = (lane + SIZE // 2) % SIZE, lane < SIZE
    x, paired = tl.load(ptr + lane, valid, 0.0), tl.load(ptr + partner, valid, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x) / SIZE + norm[1])
        x *= scale * tl.load(norm[0] + lane, valid, 0.0).to(tl.float32)
        paired *= scale * tl.load(norm[0] + partner, valid, 0.0).to(tl.float32)
    if cos_sin_ptr is not None:
        cos_ptr = cos_sin_ptr + lane % (SIZE // 2)
        sin = tl.load(cos_ptr + SIZE // 2)
        x = x * tl.load(cos_ptr) + paired * tl.where(lane < SIZE // 2, -sin, sin)
    return x


@triton.jit(do_not_specialize=["block"])
def _attend(
    out_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    cos_sin_ptr: tl.tensor,
    scaling: tl.tensor,
    block: tl.tensor,
    metadata_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    finished_ptr: tl.tensor,
    DTYPE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Attend to every `SPLITS`-th chunk of `TOKENS` cached tokens, as program (head, split).

    `SIZE` is the head size, `PADDED` is the head size of the cached values, and `LANES` is the head
    size rounded up to a power of two.
    """
    head, split, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    kv_head, valid = head // (HEADS // KV_HEADS), lane < SIZE
    # Triton loads 16 bytes at a time only where it knows them to be aligned. `KVCache` aligns them,
    # and `multiple_of` says so.
    slots_ptr = metadata_ptr + (SLOT_MAPPING + block * SLOT_COLUMNS)
    slot, capacity = tl.load(slots_ptr + SLOT), tl.multiple_of(tl.load(slots_ptr + CAPACITY), 16)
    head_start = kv_head * capacity
    keys_ptr = tl.multiple_of(tl.load(slots_ptr + KEYS).to(tl.pointer_type(DTYPE)), 16)
    values_ptr = tl.multiple_of(tl.load(slots_ptr + VALUES).to(tl.pointer_type(DTYPE)), 16)
    keys_ptr, values_ptr = keys_ptr + head_start * SIZE, values_ptr + head_start * PADDED

    q = _load_head(qkv_ptr + head * SIZE, query_norm, cos_sin_ptr, SIZE, LANES) * scaling
    k = _load_head(qkv_ptr + (HEADS + kv_head) * SIZE, key_norm, cos_sin_ptr, SIZE, LANES)
    v = tl.load(qkv_ptr + (HEADS + KV_HEADS + kv_head) * SIZE + lane, valid, 0.0)
    # One program for each KV head writes the new token to the cache.
    if (split == 0) & (head % (HEADS // KV_HEADS) == 0):
        tl.store(keys_ptr + lane * capacity + slot, k.to(DTYPE), valid)
        tl.store(values_ptr + slot * PADDED + lane, v.to(DTYPE), valid)

    # This is an online softmax, whose weights are exp(score - peak). Only split 0 counts the new
    # token, which it takes from its registers.
    peak, weight_sum = tl.sum(q * k), (split == 0).to(tl.float32)
    weighted = v * weight_sum
    first_slot = tl.load(slots_ptr + FIRST_SLOT)
    start = (first_slot // TOKENS + split) * TOKENS
    while start < slot:
        chunk = tl.multiple_of(start, TOKENS) + tl.arange(0, TOKENS)
        visible = (chunk >= first_slot) & (chunk < slot)
        # A load's mask that changed within 16 bytes would split the load, so even the keys that are
        # not visible are read.
        allocated = valid[:, None] & (chunk < capacity)
        keys = tl.load(keys_ptr + lane[:, None] * capacity + chunk, allocated, 0.0)
        values = tl.load(
            values_ptr + chunk[:, None] * PADDED + lane, visible[:, None] & (lane < PADDED), 0.0
        )
        scores = tl.where(visible, tl.sum(keys.to(tl.float32) * q[:, None], 0), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, rescale = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        weighted = weighted * rescale + tl.sum(weights[:, None] * values.to(tl.float32), 0)
        peak, weight_sum = new_peak, weight_sum * rescale + tl.sum(weights)
        start += SPLITS * TOKENS

    # Each split stores its weighted values, followed by its peak and the sum of its weights.
    partials_ptr += head * SPLITS * (LANES + 2)
    split_ptr = partials_ptr + split * (LANES + 2)
    tl.store(split_ptr + lane, weighted)
    tl.store(split_ptr + LANES, peak)
    tl.store(split_ptr + LANES + 1, weight_sum)
    if _finishes_last(finished_ptr + head, SPLITS):
        split_ptrs = partials_ptr + tl.arange(0, SPLITS) * (LANES + 2)
        peaks = tl.load(split_ptrs + LANES, cache_modifier=".cg")
        scales = tl.exp(peaks - tl.max(peaks))
        total = tl.sum(scales * tl.load(split_ptrs + LANES + 1, cache_modifier=".cg"))
        parts = tl.load(split_ptrs[:, None] + lane, cache_modifier=".cg")
        tl.store(out_ptr + head * SIZE + lane, tl.sum(scales[:, None] * parts, 0) / total, valid)


def attend(
    out: Tensor,
    qkv: Tensor,
    norms: Sequence[tuple[Tensor, float] | None],
    cos_sin: Tensor | None,
    scaling: float,
    block: int,
    values: Tensor,
    scratch: Scratch,
) -> None:
    """Add the new token's key and value to the cache, and compute its attention, in one launch.

    Args:
        out: Receives the result, as fp32 [heads, head size].
        qkv: The token's queries, keys and values, side by side in one fp32 vector.
        norms: The (gains, epsilon) of the norm on the queries and of that on the keys, or Nones.
        cos_sin: RoPE's cosines and then its sines, fp32 [head size], or None for no RoPE.
        scaling: The scale of the attention scores.
        block: The index of the transformer block.
        values: Cached values [blocks, KV heads, capacity, padded head size]. Only their dtype and
            shape are used, since the kernel finds the cache through `scratch.metadata`.
        scratch: The step's working memory.
    """
    (heads, head_size), lanes = out.shape, triton.next_power_of_2(out.shape[1])
    _attend[heads, _SPLITS](
        out,
        qkv,
        *norms,
        cos_sin,
        scaling,
        block,
        scratch.metadata,
        *scratch.split_buffers(heads, _SPLITS * (lanes + 2)),
        DTYPE=getattr(tl, str(values.dtype).removeprefix("torch.")),
        HEADS=heads,
        KV_HEADS=values.shape[1],
        SIZE=head_size,
        PADDED=values.shape[3],
        LANES=lanes,
        TOKENS=_TOKENS,
        SPLITS=_SPLITS,
        enable_fp_fusion=True,
    )
