"""The two-stage output head, which computes only the most likely tokens' logits precisely.

1. The draft multiplies the head's int4 rows by the largest inputs alone. That is an ordinary GEMV.
2. `refine` computes the best tokens of the draft again, from a `TokenTable` that has a row for each
   token. The other logits keep their drafts, plus the mean change of the refined ones.

That shift restores what the dropped inputs add to all logits alike. It also ensures that the
largest logit is always a refined one.

A token's row is a series of tiles. Each has the 6-bit values of 128 input channels, in four groups
of 32 neighbours, and then the groups' four bf16 scales. The first three groups are the low 6 bits
of 32 bytes each. The fourth group is spread over the top 2 bits of those bytes, lowest bits first.

    weight = (quantized_value - 32) * group_scale * channel_scale
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray

from sparsecal._engine.decoder import Matrix, TokenTable, address_of
from sparsecal._engine.gemv import mask_inputs, matrix_record, record_dtype
from sparsecal._engine.tiles import BF16, BYTES, GROUPS, TILE
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import new_pool, parallel_region, run_on_pool
from sparsecal._jit.threads import thread_count
from sparsecal._jit.vectors import F32, I32, I64, Vectors, as_intrinsic
from sparsecal._schemes import DRAFT_INPUT_FRACTION, REFINED_FRACTION

# These are the channels in a group, the bytes of a tile's values, and the bytes of a whole tile.
GROUP_SIZE = TILE // GROUPS
VALUE_BYTES = 3 * GROUP_SIZE
TOKEN_TILE_BYTES = VALUE_BYTES + 2 * GROUPS
# This value stands for a weight of zero.
ZERO_POINT = 32

# This record is the form in which compiled code reads a `TokenTable`: the addresses of its arrays.
TOKEN_TABLE = record_dtype("rows channel_scales", "")

_NO_PREFERENCES = np.empty(0, np.float32)
_preferences = ContextVar("preferences", default=_NO_PREFERENCES)


@contextmanager
def preferring(preferences: np.ndarray | None) -> Iterator[None]:
    """Make every two-stage head in this thread also refine the tokens that a sampler prefers.

    A context is the only way to reach the head through a transformers model's own `forward`.

    Args:
        preferences: fp32 [tokens], or None for no preference. It is infinity at the tokens that
            must be refined, minus infinity at those that the sampler avoids, and 0 elsewhere. The
            head refines the best of the drafts both with and without these numbers added.
    """
    token = _preferences.set(_NO_PREFERENCES if preferences is None else preferences)
    try:
        yield
    finally:
        _preferences.reset(token)


def current_preferences(tokens: int) -> np.ndarray:
    """Return what `preferring` has set, if that is for a head of this size, or an empty array."""
    preferences = _preferences.get()
    return preferences if len(preferences) == tokens else _NO_PREFERENCES


def table_records(table: TokenTable | None) -> np.ndarray:
    """Return an array with the `TOKEN_TABLE` record of a table, or an empty array for None."""
    return np.array([tuple(map(address_of, table))] if table else [], TOKEN_TABLE)


def table_shape(inputs: int, tokens: int) -> tuple[int, int]:
    """Return the shape of a `TokenTable`'s rows, for a head with these inputs and outputs."""
    return tokens, -(-inputs // TILE) * TOKEN_TILE_BYTES


@helper
def _cutoff(values: np.ndarray, fraction: float) -> np.float32:
    """Return a number that the largest `fraction` of the values reach, and besides only ties."""
    # This is a bisection over the bits of a float, as integers that are ordered like the floats.
    wanted, cutoff, key = int(fraction * len(values)) + 1, np.float32(-np.inf), 0
    for bit in range(31, -1, -1):
        new_key = key | 1 << bit
        candidate = np.uint32(new_key ^ 1 << 31 if new_key >> 31 else ~new_key).view(np.float32)
        count = np.int32(0)
        for i in range(len(values)):
            count = np.int32(count + np.int32(values[i] >= candidate))
        if count >= wanted:
            cutoff, key = candidate, new_key
        if count == wanted:
            break
    return cutoff


@helper
def draft_inputs(x: np.ndarray) -> np.ndarray:
    """Return a copy of one token's inputs, fp32 [1, inputs], in which all but the largest are 0."""
    draft = np.empty_like(x)
    for i in range(x.size):
        draft[0, i] = abs(x[0, i])
    cutoff = _cutoff(draft[0], DRAFT_INPUT_FRACTION)
    for i in range(x.size):
        draft[0, i] = np.float32(0) if draft[0, i] < cutoff else x[0, i]
    return draft


def _emit_tile(builder: ir.IRBuilder, out: ir.Value, stored: ir.Value, scales: ir.Value) -> None:
    """Emit code that dequantizes one tile of a token's row into 128 fp32 weights."""
    vectors = Vectors(builder, GROUP_SIZE)
    planes = [vectors.load(stored, i * GROUP_SIZE, ir.IntType(8), GROUP_SIZE) for i in range(3)]
    byte = planes[0].type
    top_bits = (builder.lshr(plane, byte(6)) for plane in planes)
    fourth = reduce(
        builder.or_, (builder.shl(bits, byte(2 * i)) for i, bits in enumerate(top_bits))
    )
    for group, values in enumerate([*(builder.and_(plane, byte(63)) for plane in planes), fourth]):
        centred = builder.sitofp(builder.sub(values, byte(ZERO_POINT)), vectors.floats)
        word = builder.zext(builder.load(builder.gep(scales, [I64(group)])), I32)
        scale = vectors.broadcast(builder.bitcast(builder.shl(word, I32(16)), F32))
        vectors.store(out, group * GROUP_SIZE, builder.fmul(centred, scale))


_dequantize_tile = as_intrinsic(_emit_tile)


@helper(inline="always")
def _row_address(table: np.record, token: int, tiles: int) -> int:
    return table.rows + token * tiles * TOKEN_TILE_BYTES


@helper
def _dequantize_token(out: np.ndarray, table: np.record, token: int) -> None:
    """Write a token's weights to `out`, fp32 [tiles * TILE], without the channel scales."""
    tiles = len(out) // TILE
    for tile in range(tiles):
        address = _row_address(table, token, tiles) + tile * TOKEN_TILE_BYTES
        stored = carray(simd.pointer(address, BYTES), VALUE_BYTES)
        scales = carray(simd.pointer(address + VALUE_BYTES, BF16), GROUPS)
        _dequantize_tile(((out, tile * TILE), (stored, 0), (scales, 0)))


@helper
def read_embedding(out: np.ndarray, table: np.record, token: int) -> None:
    """Write a token's weights to `out`, fp32 [inputs]. A tied embedding reads them in this way."""
    weights = np.empty(-(-len(out) // TILE) * TILE, np.float32)
    _dequantize_token(weights, table, token)
    channel_scales = carray(simd.pointer(table.channel_scales, out), len(out))
    for i in range(len(out)):
        out[i] = weights[i] * channel_scales[i]


@helper(fastmath={"reassoc", "contract"})  # Reassociation lets LLVM vectorize the sum.
def _multiply_tokens(
    begin: int, end: int, out: np.ndarray, tokens: np.ndarray, x: np.ndarray, table: np.record
) -> None:
    """Multiply the rows of some `tokens` by x, which already includes the channel scales."""
    tiles = -(-len(x) // TILE)
    weights = np.empty(tiles * TILE, np.float32)
    for index in range(begin, end):
        next_address = _row_address(table, tokens[min(index + 2, end - 1)], tiles)
        for byte in range(0, tiles * TOKEN_TILE_BYTES + 63, 64):
            simd.prefetch(carray(simd.pointer(next_address, BYTES), 0), byte)
        _dequantize_token(weights, table, tokens[index])
        total = np.float32(0)
        for i in range(len(x)):
            total += weights[i] * x[i]
        out[index] = total


@helper
def _list_refined(
    tokens: np.ndarray, drafts: np.ndarray, preferences: np.ndarray
) -> tuple[int, int]:
    """List the best drafts in `tokens`, and then any other preferred ones.

    Returns:
        The number of the best drafts, and the length of the whole list.
    """
    cutoff, count = _cutoff(drafts, REFINED_FRACTION), 0
    for token in range(len(drafts)):
        # To avoid a branch, every token is written, but only a chosen one adds 1 to the count.
        tokens[np.uint64(count)] = token
        count += drafts[token] >= cutoff
    best_count, scores = count, np.empty_like(preferences)
    for token in range(len(scores)):
        scores[token] = drafts[token] + preferences[token]
    preferred_cutoff = _cutoff(scores, REFINED_FRACTION)
    for token in range(len(scores)):
        tokens[np.uint64(count)] = token
        is_preferred = (scores[token] >= preferred_cutoff) & (scores[token] > -np.inf)
        count += is_preferred & (drafts[token] < cutoff)
    return best_count, count


@helper(error_model="numpy")
def refine(
    logits: np.ndarray,
    x: np.ndarray,
    matrix: np.record,
    table: np.record,
    preferences: np.ndarray,
    like: np.ndarray,
    is_dense: int,
    pool: np.ndarray,
) -> None:
    """Turn one token's draft logits into its final ones, in place.

    Args:
        logits: fp32 [tokens], with any biases included.
        x: All of the head's inputs, fp32 [1, inputs].
        matrix: The head's `MATRIX` record, which gives its mask and its biases.
        table: The head's `TOKEN_TABLE` record.
        preferences: The result of `current_preferences`.
        like: The dtype carrier of the bias.
        is_dense: 1 if the token is not masked, and else 0.
        pool: The thread pool.
    """
    masked = np.empty((1, matrix.row_count), np.float32)
    mask_inputs(masked, x, matrix, is_dense)
    scaled, channel_scales = masked[0, : x.size], carray(simd.pointer(table.channel_scales, x), 0)
    for i in range(len(scaled)):
        scaled[i] *= channel_scales[i]
    # The learned bias belongs to the mask, and plays no part in choosing the tokens.
    learned_bias = carray(simd.pointer(matrix.learned_bias, x), len(logits))
    has_learned_bias = matrix.learned_bias != 0 and not is_dense
    for token in range(len(logits) if has_learned_bias else 0):
        logits[token] -= learned_bias[token]
    tokens = np.empty(len(logits) + 1, np.int32)
    best_count, count = _list_refined(tokens, logits, preferences)
    refined = np.empty(count, np.float32)
    run_on_pool(pool, _multiply_tokens, count, (refined, tokens, scaled, table))
    for index in range(count if matrix.bias else 0):
        refined[index] += simd.read(carray(simd.pointer(matrix.bias, like), 0), tokens[index])
    change = 0.0
    for index in range(best_count):
        change += refined[index] - logits[tokens[index]]
    for token in range(len(logits)):
        logits[token] += np.float32(change / best_count)
    for index in range(count):
        logits[tokens[index]] = refined[index]
    for token in range(len(logits) if has_learned_bias else 0):
        logits[token] += learned_bias[token]


@helper
def _refine_region(
    _: int, __: int, logits: np.ndarray, x: np.ndarray, head: tuple[Any, ...], pool: np.ndarray
) -> None:
    """Run `refine` for each row of `logits` and x, as the body of a parallel region."""
    matrices, tables, preferences, like = head
    for row in range(len(x)):
        # numba would compile a separate variant of `refine` for a literal 1.
        options = preferences, like, np.int64(1), pool
        refine(logits[row], x[row : row + 1], matrices[0], tables[0], *options)


@kernel
def _refine_kernel(
    logits: np.ndarray,
    x: np.ndarray,
    tables: np.ndarray,
    preferences: np.ndarray,
    like: np.ndarray,
    threads: int,
    matrices: np.ndarray,
) -> None:
    """Do the work of `refine_rows`."""
    pool, head = new_pool(threads), (matrices, tables, preferences, like)
    parallel_region(pool, _refine_region, 1, (logits, x, head, pool))


def refine_rows(
    logits: np.ndarray, x: np.ndarray, matrix: Matrix, table: TokenTable, like: np.ndarray
) -> None:
    """Turn the draft logits of any number of tokens into their final ones, in place.

    No argument is checked, and every array must be contiguous.

    Args:
        logits: fp32 [rows, tokens].
        x: The head's inputs, fp32 [rows, inputs].
        matrix: The head's int4 rows and its bias.
        table: The head's table.
        like: The dtype carrier of the bias.
    """
    head = table_records(table), current_preferences(matrix.outputs), like
    _refine_kernel(logits, x, *head, thread_count(), matrix_record(matrix))
