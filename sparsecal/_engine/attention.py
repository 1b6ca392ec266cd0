"""Attention over the KV cache on a CPU, for one token or for a tile of a prompt's tokens.

Keys are stored as [KV heads, head size, capacity], and values as [KV heads, capacity, padded head
size]. Both matmuls are then sums of scaled rows, and need no sum across the lanes of a vector.

As in flash decoding, the cached tokens are cut into spans. Each pair of a KV head and a span is one
task with a softmax of its own, and the tasks' results are rescaled and added at the end. Spans
begin at multiples of their length, so a token's result does not depend on the rest of its tile.

`attention_kernel` serves a model that decodes layer by layer, whose cache has transformers' layout.
"""

import numpy as np
from numba import carray

from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import run_on_pool
from sparsecal._jit.simd import LANES
from sparsecal._jit.threads import parallel_for

# A span has this many tokens, so that its scores and values stay in the CPU's nearest caches.
_SPAN = 256
# Prefetching runs this many tokens ahead in the keys, and in the values. A long cache comes from
# memory, and with one vector ahead it is read a quarter slower.
_KEYS_AHEAD, _VALUES_AHEAD = 3 * LANES, _SPAN
# The matmuls use each vector that they load for this many queries at once, and for fewer at the end
# of a tile. The sums of the widest take three quarters of the CPU's registers.
_WIDE, _NARROW = (12, 4) if simd.REGISTER_LANES == 16 else (3, 2)
_multiply_wide, _multiply_narrow, _multiply_one = map(simd.row_matmul, (_WIDE, _NARROW, 1))


@helper(inline="always")
def exp(x: np.float32) -> np.float32:
    """Return e**x within 2 ulp, for x clamped to [-87, 88]. Unlike numba's exp, it vectorizes."""
    x = np.float32(-87) if x < np.float32(-87) else np.float32(88) if x > np.float32(88) else x
    # With x = exponent * ln 2 + rest, the result is 2**exponent times a Taylor series of e**rest.
    exponent = np.rint(x * np.float32(1.442695))
    # The constant ln 2 is split into two parts, of which the first multiplies without rounding.
    rest = x - exponent * np.float32(0.693359375) + exponent * np.float32(2.12194440e-4)
    series = np.float32(1 / 720) + rest * np.float32(1 / 5040)
    series = np.float32(1 / 24) + rest * (np.float32(1 / 120) + rest * series)
    series = np.float32(1 / 2) + rest * (np.float32(1 / 6) + rest * series)
    series = np.float32(1) + rest * (np.float32(1) + rest * series)
    return series * np.int32((np.int32(exponent) + np.int32(127)) << np.int32(23)).view(np.float32)


@helper(error_model="numpy", fastmath={"contract"}, forceinline=True)
def sigmoid(x: np.float32) -> np.float32:
    """Return `1 / (1 + e**-x)`."""
    return np.float32(1) / (np.float32(1) + exp(-x))


@helper(error_model="numpy", fastmath={"contract"})
def scale_and_cap(values: np.ndarray, scale: float, cap: float) -> None:
    """Multiply by `scale` in place. Unless `cap` is 0, then soft-cap to `cap * tanh(x / cap)`."""
    # This uses tanh(y) = (exp(2y) - 1) / (exp(2y) + 1).
    factor, one = np.float32(2 * scale / cap if cap else scale), np.float32(1)
    for i in range(len(values)):
        values[i] *= factor
    for i in range(len(values) if cap else 0):
        exp_2y = exp(values[i])
        values[i] = (exp_2y - one) / (exp_2y + one) * np.float32(cap)


@helper
def _matmul(
    out: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    start: int,
    depth: int,
    columns: int,
    ahead: int,
) -> None:
    """Compute `out[:, :columns] = left[:, :depth] @ block`, for a block of the keys or the values.

    The block is [depth, columns], and begins at the flat index `start` of `right`. Whole vectors
    are read and written, even past `columns`. Prefetching runs `ahead` elements ahead of each load.
    """
    for column in range(0, columns, LANES):
        row, block = 0, (right, start + column, right.shape[2])
        while row < len(left):
            sums = out, row * out.shape[1] + column, out.shape[1]
            args = sums, (left, row * left.shape[1], left.shape[1]), block, depth, ahead
            if row + _WIDE <= len(left):
                _multiply_wide(*args)
                row += _WIDE
            elif row + _NARROW <= len(left):
                _multiply_narrow(*args)
                row += _NARROW
            else:
                _multiply_one(*args)
                row += 1


@helper(fastmath={"reassoc"})  # Reassociation lets LLVM vectorize the sum.
def fast_sum(values: np.ndarray) -> np.float32:
    """Return the sum of a 1-D fp32 array."""
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i]
    return total


@helper(fastmath={"contract"})
def exponentiate(scores: np.ndarray) -> np.float32:
    """Replace each score by `exp(score - max(scores))`, and return that maximum."""
    # LLVM vectorizes the maximum of integers, but not of floats. Flipping the lower 31 bits of each
    # negative float gives integers that are ordered as the floats are.
    max_key = np.int32(-(1 << 31))
    for i in range(len(scores)):
        bits = np.float32(scores[i]).view(np.int32)
        max_key = max(max_key, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    peak = np.int32(max_key ^ ((max_key >> 31) & 0x7FFFFFFF)).view(np.float32)
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - peak)
    return peak


@helper
def _attend_spans(
    begin: int,
    end: int,
    weighted: np.ndarray,
    softmax: np.ndarray,
    queries: np.ndarray,
    scaling: tuple[float, float],
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
) -> None:
    """Attend to single spans. Each task is one span of one KV head, for all of that head's queries.

    `weighted` [tasks, queries, padded head size] receives the values, summed with softmax weights
    that are not yet normalized. `softmax` [tasks, queries, 2] receives the largest score and the
    sum of those weights. The other arguments are those of `attend`.
    """
    kv_heads, head_size, capacity = keys.shape
    query_count, padded = queries.shape[1], values.shape[2]
    # The rows are padded, since at a power of two they would compete for cache lines.
    scores = np.empty((query_count, _SPAN + 16), np.float32)
    for task in range(begin, end):
        head, span = divmod(task, len(weighted) // kv_heads)
        span_start = (slots[0, 0] // _SPAN + span) * _SPAN
        start = max(span_start, slots[0, 0])
        count = min(span_start + _SPAN, slots[-1, 1]) - start
        first_key = head * head_size * capacity + start
        _matmul(scores, queries[head], keys, first_key, head_size, count, np.int64(_KEYS_AHEAD))
        for query in range(query_count):
            # Within this span, the query sees the tokens from `first` to `last`, which may be none.
            first = min(max(slots[query, 0] - start, 0), count)
            last = min(max(slots[query, 1] - start, first), count)
            weights = scores[query, first:last]
            scale_and_cap(weights, *scaling)
            softmax[task, query, 0] = exponentiate(weights) if len(weights) else -np.inf
            softmax[task, query, 1] = fast_sum(weights)
            scores[query, :first].fill(0)
            scores[query, last:count].fill(0)
        first_value = (head * capacity + start) * padded
        _matmul(weighted[task], scores, values, first_value, count, padded, _VALUES_AHEAD * padded)


@helper(error_model="numpy")
def attend(
    queries: np.ndarray,
    scaling: tuple[float, float],
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    pool: np.ndarray,
) -> np.ndarray:
    """Compute attention for some queries, each over its own range of the cached tokens.

    Args:
        queries: fp32 [KV heads, queries, head size].
        scaling: The scale of the scores, and their soft cap or 0.
        keys: The cached keys, [KV heads, head size, capacity].
        values: The cached values, [KV heads, capacity, padded head size].
        slots: [queries, 2]: the first cache slot that each query attends to, and the slot after its
            last one. Neither may fall from one query to the next.
        pool: The thread pool.

    Returns:
        The result, in the shape of `queries`.
    """
    kv_heads, query_count, head_size = queries.shape
    spans = (slots[-1, 1] - 1) // _SPAN - slots[0, 0] // _SPAN + 1
    weighted = np.empty((kv_heads * spans, query_count, values.shape[2]), np.float32)
    softmax = np.empty((kv_heads * spans, query_count, 2), np.float32)
    args = weighted, softmax, queries, scaling, keys, values, slots
    run_on_pool(pool, _attend_spans, len(weighted), args)
    out = np.zeros_like(queries)
    for head in range(kv_heads):
        tasks = range(head * spans, (head + 1) * spans)
        for query in range(query_count):
            peak, total, result = np.float32(-np.inf), np.float32(0), out[head, query]
            for task in tasks:
                peak = max(peak, softmax[task, query, 0])
            for task in tasks:
                softmax[task, query, 0] = exp(softmax[task, query, 0] - peak)
                total += softmax[task, query, 1] * softmax[task, query, 0]
            for task in tasks:
                scale, part = softmax[task, query, 0] / total, weighted[task, query]
                for i in range(head_size):
                    result[i] += scale * part[i]
    return out


@helper(error_model="numpy", fastmath={"reassoc", "contract"})
def _attend_heads(
    begin: int,
    end: int,
    out: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scaling: float,
) -> None:
    """Do the work of `attention_kernel` for some heads."""
    _, tokens, size = keys.shape
    query, scores = np.empty(size, np.float32), np.empty(tokens, np.float32)
    for head in range(begin, end):
        first = head // (len(queries) // len(keys)) * tokens * size
        for i in range(size):
            query[i] = simd.read(queries, head * size + i) * np.float32(scaling)
        for token in range(tokens):
            total = np.float32(0)
            for i in range(size):
                total += query[i] * simd.read(keys, first + token * size + i)
            scores[token] = total
        exponentiate(scores)
        weighted, inverse_sum = np.zeros(size, np.float32), np.float32(1) / fast_sum(scores)
        for token in range(tokens):
            weight = scores[token] * inverse_sum
            for i in range(size):
                weighted[i] += weight * simd.read(values, first + token * size + i)
        for i in range(size):
            simd.write(out, head * size + i, weighted[i])


@kernel
def attention_kernel(
    like: np.ndarray,
    out_address: int,
    queries_address: int,
    keys_address: int,
    values_address: int,
    heads: int,
    group_size: int,
    tokens: int,
    head_size: int,
    scaling: float,
) -> None:
    """Attend to all cached tokens with one query for each head. All arrays have one dtype.

    The queries and the output are [heads, head size]. The keys and the values are [KV heads,
    tokens, head size], and each KV head serves `group_size` neighbouring heads.
    """
    out = carray(simd.pointer(out_address, like), (heads, head_size))
    queries = carray(simd.pointer(queries_address, like), out.shape)
    keys = carray(simd.pointer(keys_address, like), (heads // group_size, tokens, head_size))
    values = carray(simd.pointer(values_address, like), keys.shape)
    parallel_for(_attend_heads, heads, (out, queries, keys, values, scaling))
