"""One token's attention over the cache, on the CPU.

Keys are stored [kv heads, head size, capacity] and values [kv heads, capacity, padded head size],
so that both products are sums of scaled rows, with no sum across a vector. The cached tokens are
cut into spans. Each span and key-value head is one task, and the results are joined at the end.
"""

import numpy as np

from sparsecal._jit import simd
from sparsecal._jit.compiling import helper
from sparsecal._jit.pool import run_on_pool
from sparsecal._jit.simd import LANES

_SPAN = 256  # tokens: a span's scores and values stay in the nearest caches


@helper(inline="always")
def exp(x: np.float32) -> np.float32:
    """e ** x within 2 ulp, for x clamped to [-87, 88]. Unlike numba's own, it is vectorised."""
    x = np.float32(-87) if x < np.float32(-87) else np.float32(88) if x > np.float32(88) else x
    twos = np.rint(x * np.float32(1.442695))
    # ln 2 in two parts, of which the first multiplies without rounding.
    rest = x - twos * np.float32(0.693359375) + twos * np.float32(2.12194440e-4)
    series = np.float32(1 / 720) + rest * np.float32(1 / 5040)
    series = np.float32(1 / 24) + rest * (np.float32(1 / 120) + rest * series)
    series = np.float32(1 / 2) + rest * (np.float32(1 / 6) + rest * series)
    series = np.float32(1) + rest * (np.float32(1) + rest * series)
    return series * np.int32(np.int32(twos) + np.int32(127) << np.int32(23)).view(np.float32)


@helper(error_model="numpy", fastmath={"contract"})
def scale_and_cap(values: np.ndarray, scale: float, cap: float) -> None:
    """Multiply by `scale`. With a cap, which is 0 for none, then take `cap * tanh(x / cap)`."""
    factor, one = np.float32(2 * scale / cap if cap else scale), np.float32(1)
    for at in range(len(values)):
        values[at] *= factor
    for at in range(len(values) if cap else 0):
        grown = exp(values[at])
        values[at] = (grown - one) / (grown + one) * np.float32(cap)


@helper
def _multiply(
    out: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    start: int,
    depth: int,
    width: int,
    ahead: int,
) -> None:
    """`out[:, :width] = left[:, :depth] @ the rows of right from flat index start`.

    It reads and writes whole vectors, past `width`. `ahead` says how far in front of each load to
    prefetch. Three rows of `left` share a load: the sums of four would not fit AVX2's registers.
    """
    stride, size, in_threes = right.shape[2], left.shape[1], len(left) - len(left) % 3
    for column in range(0, width, LANES):
        for a in range(0, in_threes, 3):
            sum_a = sum_b = sum_c = simd.zeros()
            for k in range(depth):
                simd.prefetch(right, start + k * stride + column + ahead)
                row = simd.load(right, start + k * stride + column)
                sum_a = simd.multiply_add(row, simd.read(left, a * size + k), sum_a)
                sum_b = simd.multiply_add(row, simd.read(left, (a + 1) * size + k), sum_b)
                sum_c = simd.multiply_add(row, simd.read(left, (a + 2) * size + k), sum_c)
            simd.store(out, a * out.shape[1] + column, sum_a)
            simd.store(out, (a + 1) * out.shape[1] + column, sum_b)
            simd.store(out, (a + 2) * out.shape[1] + column, sum_c)
        for a in range(in_threes, len(left)):
            total = simd.zeros()
            for k in range(depth):
                simd.prefetch(right, start + k * stride + column + ahead)
                row = simd.load(right, start + k * stride + column)
                total = simd.multiply_add(row, simd.read(left, a * size + k), total)
            simd.store(out, a * out.shape[1] + column, total)


@helper(fastmath={"reassoc"})  # so that the sum is vectorised
def total_of(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for at in range(len(values)):
        total += values[at]
    return total


@helper(fastmath={"contract"})
def exponentiate(scores: np.ndarray) -> np.float32:
    """Turn the scores into `exp(score - the largest)`, and return the largest."""
    # Floats compare like these integers, whose maximum, unlike theirs, is vectorised.
    order = np.int32(-(1 << 31))
    for at in range(len(scores)):
        bits = np.float32(scores[at]).view(np.int32)
        order = max(order, np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)))
    peak = np.int32(order ^ (order >> 31 & 0x7FFFFFFF)).view(np.float32)
    for at in range(len(scores)):
        scores[at] = exp(scores[at] - peak)
    return peak


@helper
def _attend_spans(
    begin: int,
    end: int,
    mixed: np.ndarray,
    softmax: np.ndarray,
    queries: np.ndarray,
    scaling: tuple[float, float],
    keys: np.ndarray,
    values: np.ndarray,
    first: int,
    last: int,
) -> None:
    """For each task: its queries' weighted values, and the peak and total of their weights."""
    kv_heads, size, capacity = keys.shape
    group, padded = queries.shape[1], values.shape[2]
    scores = np.empty((group, _SPAN), np.float32)
    for task in range(begin, end):
        head, span = divmod(task, len(mixed) // kv_heads)
        start = first + span * _SPAN
        count = min(_SPAN, last - start)
        own_keys = head * size * capacity + start
        _multiply(scores, queries[head], keys, own_keys, size, count, np.int64(LANES))
        for query in range(group):
            weights = scores[query, :count]
            scale_and_cap(weights, *scaling)
            softmax[task, query, 0] = exponentiate(weights)
            softmax[task, query, 1] = total_of(weights)
        own_values = (head * capacity + start) * padded
        _multiply(mixed[task], scores, values, own_values, count, padded, 32 * padded)


@helper(error_model="numpy")
def attend(
    out: np.ndarray,
    queries: np.ndarray,
    scaling: tuple[float, float],
    keys: np.ndarray,
    values: np.ndarray,
    first: int,
    last: int,
    pool: np.ndarray,
) -> None:
    """Attention of `queries` over the cached tokens from `first` to before `last`.

    `queries` and `out` are fp32 [kv heads, queries that share one, head size]. `scaling` has
    the scale and the cap of the scores.
    """
    kv_heads, group, size = queries.shape
    spans = -(-(last - first) // _SPAN)
    mixed = np.empty((kv_heads * spans, group, values.shape[2]), np.float32)
    softmax = np.empty((kv_heads * spans, group, 2), np.float32)
    work = mixed, softmax, queries, scaling, keys, values, first, last
    run_on_pool(pool, _attend_spans, len(mixed), work)
    out.fill(0)
    for head in range(kv_heads):
        tasks = range(head * spans, (head + 1) * spans)
        for query in range(group):
            peak, total, own = np.float32(-np.inf), np.float32(0), out[head, query]
            for task in tasks:
                peak = max(peak, softmax[task, query, 0])
            for task in tasks:
                total += softmax[task, query, 1] * exp(softmax[task, query, 0] - peak)
            for task in tasks:
                share, part = exp(softmax[task, query, 0] - peak) / total, mixed[task, query]
                for at in range(size):
                    own[at] += share * part[at]
