"""Tokens through a decoder, in one compiled call. Start reading at `_run`.

Activations are fp32 throughout. Weights, norms and the cache are read where they lie, in the
model's dtype, which the empty array `like` stands for. No argument is checked.
"""

from typing import Any

import numpy as np
from numba import carray

from sparsecal._engine.attention import attend, exp, exponentiate, scale_and_cap, total_of
from sparsecal._engine.gemm import FEWEST_TOKENS, prefill_gemm
from sparsecal._engine.gemv import (
    MAX_TOKENS,
    convert,
    input_of_row,
    mask_inputs,
    packed_rows,
    project,
)
from sparsecal._engine.kv_cache import CAPACITY, FIRST, KEYS, SLOT, VALUES
from sparsecal._engine.tiles import BF16, stored_weight
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import SIZE, new_pool, parallel_region, run_on_pool


def _record(integers: str, floats: str) -> np.dtype:
    fields = [(name, np.int64) for name in integers.split()]
    return np.dtype(fields + [(name, np.float64) for name in floats.split()])


# An RMS norm over runs of `width` values, which it multiplies by `offset` plus the gains at that
# address. The address is 0 where the model has no such norm.
NORM = _record("gains width", "epsilon offset")
# A block's norms come in this order. That of the head is the last of all.
BEFORE_ATTENTION, ON_QUERIES, ON_KEYS, AFTER_ATTENTION, BEFORE_MLP, AFTER_MLP, NORMS = range(7)
# `qkv`, `out`, `gate_up` and `down` say where each kind of a block's matrices begins, in that
# order. There may be one or three of the first kind. An MLP has one or two of the third and one of
# the last, and a mixture has one of each for every expert. `router` is an address, or 0 for an MLP.
# `turn` numbers the block's RoPE, or is -1 for none. `window` is 0 for none.
# `_gate_tokens` explains `linear` and `cubic`.
BLOCK = _record(
    "qkv out gate_up down turn window router top_k renormalises",
    "scaling score_cap residual_scale linear cubic",
)
# What comes before and after the blocks. `table` is the embedding's address, or 0 if a token's
# embedding is a column of the last matrix but one.
ENDS = _record("table kv_heads head_size", "embedding_scale logit_scale logit_cap")


@helper
def _embed(
    begin: int,
    end: int,
    hidden: np.ndarray,
    tokens: np.ndarray,
    ends: np.record,
    matrix: np.record,
    like: np.ndarray,
) -> None:
    for number in range(begin, end):
        out, token = hidden[number], tokens[number]
        if ends.table or not matrix.bits:
            table = carray(simd.pointer(ends.table or matrix.rows, like), 0)
            start, stride = (token * len(out), 1) if ends.table else (token, matrix.outputs)
            for at in range(len(out)):
                out[at] = simd.read(table, start + at * stride)
        else:
            rows, inputs = packed_rows(matrix), len(out)
            for row in range(inputs):
                out[row] = stored_weight(rows, row, token, matrix.bits)
            for row in range(inputs, len(rows)):
                out[input_of_row(matrix, row, inputs)] += stored_weight(
                    rows, row, token, matrix.bits
                )
            scale_and_cap(out, simd.read(carray(simd.pointer(matrix.scales, BF16), 0), token), 0.0)
        scale_and_cap(out, ends.embedding_scale, 0.0)


@helper(error_model="numpy", fastmath={"reassoc"})  # so that the sum is vectorised
def _normalise(x: np.ndarray, norm: np.record, like: np.ndarray) -> None:
    if not norm.gains:
        return
    gains, offset = carray(simd.pointer(norm.gains, like), 0), np.float32(norm.offset)
    for first in range(0, len(x), norm.width):
        run, squares = x[first : first + norm.width], np.float32(0)
        for at in range(len(run)):
            squares += run[at] * run[at]
        scale = np.float32(1 / np.sqrt(squares / len(run) + norm.epsilon))
        for at in range(len(run)):
            run[at] *= scale * (offset + simd.read(gains, at))


@helper
def _rotate(heads: np.ndarray, turn: np.ndarray) -> None:
    """RoPE: turn each pair (i, i + half) of each head. `turn` [2, half] has cosines, then sines."""
    half = turn.shape[1]
    for head in range(len(heads)):
        low, high = heads[head, :half], heads[head, half:]
        for at in range(half):
            cos, sin = turn[0, at], turn[1, at]
            low[at], high[at] = low[at] * cos - high[at] * sin, high[at] * cos + low[at] * sin


@helper
def _add(total: np.ndarray, more: np.ndarray, scale: float) -> None:
    for at in range(len(total)):
        total[at] += more[at] * np.float32(scale)


@helper
def _times_prompt(
    out: np.ndarray,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    pool: np.ndarray,
) -> None:
    """The prompt's product masks nothing, so its inputs are masked first, if any are to be."""
    start, is_plain = np.int64(0), dense >= len(x)
    for index in range(len(matrices)):
        is_plain &= matrices[index].bound == np.inf
    if is_plain:
        prefill_gemm(out, start, x, matrices, like, pool)
        return
    for index in range(len(matrices)):
        matrix = matrices[index]
        masked = np.empty((len(x), matrix.row_count), np.float32)
        for token in range(len(x)):
            own = slice(token, token + 1)
            mask_inputs(masked[own], x[own], matrix, np.int64(token < dense))
        prefill_gemm(out, start, masked, matrices[index : index + 1], like, pool)
        learned_bias = carray(simd.pointer(matrix.learned_bias, out), matrix.outputs)
        for token in range(max(dense, 0), len(x) if matrix.learned_bias else 0):
            _add(out[token, start : start + matrix.outputs], learned_bias, 1.0)
        start += matrix.outputs


@helper
def _times(
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    pool: np.ndarray,
    prompt_from: int | None,
) -> np.ndarray:
    """x [tokens, inputs] times some matrices, side by side. The first `dense` are not masked.

    From `prompt_from` tokens on, it takes the prompt's product.
    """
    outputs = 0
    for index in range(len(matrices)):
        outputs += matrices[index].outputs
    out = np.empty((len(x), outputs), np.float32)
    if prompt_from is not None:  # noqa: SIM102 (numba leaves out only a branch that asks this alone)
        if len(x) >= prompt_from:
            _times_prompt(out, x, matrices, like, dense, pool)
            return out
    for first in range(0, len(x), MAX_TOKENS):
        some = slice(first, first + MAX_TOKENS)
        dense_bits = (1 << min(max(dense - first, 0), MAX_TOKENS)) - 1
        project(out[some], x[some], matrices, like, dense_bits, pool)
    return out


@helper(error_model="numpy", fastmath={"contract"})
def _gate_tokens(begin: int, end: int, out: np.ndarray, both: np.ndarray, block: np.record) -> None:
    """SiLU and GELU's tanh form are both `x * sigmoid(linear * x + cubic * x**3)`."""
    linear, cubic = np.float32(block.linear), np.float32(block.cubic)
    for token in range(begin, end):
        own, gates, ups = out[token], both[token], both[token, out.shape[1] :]
        for at in range(len(own)):
            x = gates[at]
            own[at] = x / (np.float32(1) + exp(-x * (linear + cubic * x * x))) * ups[at]


@helper
def _gate(both: np.ndarray, block: np.record, pool: np.ndarray) -> np.ndarray:
    """`activation(gates) * ups`, for each token's gates and then its ups."""
    out = np.empty((len(both), both.shape[1] // 2), np.float32)
    run_on_pool(pool, _gate_tokens, len(both), (out, both, block))
    return out


@helper(fastmath={"reassoc", "contract"})
def _score_experts(
    begin: int, end: int, scores: np.ndarray, x: np.ndarray, router: np.ndarray
) -> None:
    for expert in range(begin, end):
        total = np.float32(0)
        for at in range(len(x)):
            total += x[at] * simd.read(router, expert * len(x) + at)
        scores[expert] = total


@helper(error_model="numpy")
def _route(
    begin: int,
    end: int,
    chosen: np.ndarray,
    shares: np.ndarray,
    x: np.ndarray,
    block: np.record,
    like: np.ndarray,
    pool: np.ndarray,
) -> None:
    """Choose each token's experts by the highest scores, and give each its share of the softmax."""
    scores = np.empty(block.down - block.gate_up, np.float32)
    router = carray(simd.pointer(block.router, like), 0)
    for token in range(begin, end):
        run_on_pool(pool, _score_experts, len(scores), (scores, x[token], router))
        exponentiate(scores)
        total, own = total_of(scores), shares[token]
        for rank in range(len(own)):
            best = 0
            for expert in range(len(scores)):
                best = expert if scores[expert] > scores[best] else best
            chosen[token, rank], own[rank], scores[best] = best, scores[best], -1
        scale_and_cap(own, 1.0 / (total_of(own) if block.renormalises else total), 0.0)


@helper
def _for_few(prompt_from: int | None) -> Any:
    """The head and many an expert get only a few of a prompt's tokens, too few for its product."""
    if prompt_from is None:
        return None
    return np.int64(FEWEST_TOKENS)


@helper
def _run_experts(
    begin: int,
    end: int,
    outputs: np.ndarray,
    experts: np.ndarray,
    chosen: np.ndarray,
    x: np.ndarray,
    block: np.record,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    prompt_from: int | None,
    pool: np.ndarray,
) -> None:
    """Some of the `experts`, each on all the tokens that have `chosen` [tokens, top k] it."""
    top_k, places = chosen.shape[1], np.empty(len(x), np.int64)
    for expert in experts[begin:end]:
        own_x, count, own_dense = np.empty_like(x), 0, 0
        for place in range(chosen.size):
            if chosen[place // top_k, place % top_k] == expert:
                convert(own_x[count], x[place // top_k])
                places[count], count = place, count + 1
                own_dense += place // top_k < dense
        own, how = matrices[expert:], (like, own_dense, pool, _for_few(prompt_from))
        both = _times(own_x[:count], own[block.gate_up :][:1], *how)
        y = _times(_gate(both, block, pool), own[block.down :][:1], *how)
        for at in range(count):
            convert(outputs[places[at]], y[at])


@helper
def _mlp(
    x: np.ndarray,
    block: np.record,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    pool: np.ndarray,
    prompt_from: int | None,
) -> np.ndarray:
    if not block.router:
        both = _times(x, matrices[block.gate_up : block.down], like, dense, pool, prompt_from)
        return _times(
            _gate(both, block, pool), matrices[block.down :][:1], like, dense, pool, prompt_from
        )
    chosen = np.empty((len(x), block.top_k), np.int64)
    shares = np.empty(chosen.shape, np.float32)
    experts, is_used, used = np.empty(chosen.size, np.int64), np.zeros(len(matrices), np.bool_), 0
    inner = pool if len(x) == 1 else new_pool(1)
    run_on_pool(pool, _route, len(x), (chosen, shares, x, block, like, inner))
    for token in range(len(x)):
        for expert in chosen[token]:
            experts[used] = expert
            used, is_used[expert] = used + (not is_used[expert]), True
    outputs = np.empty((chosen.size, x.shape[1]), np.float32)
    work = outputs, experts, chosen, x, block, matrices, like, dense, prompt_from
    if used % pool[SIZE] and len(x) == 1:
        _run_experts(np.int64(0), used, *work, pool)
    else:  # an expert is so small that threads do better with whole ones than with shares
        run_on_pool(pool, _run_experts, used, (*work, new_pool(1)))
    mixed = np.zeros_like(x)
    for token in range(len(x)):
        for rank in range(block.top_k):
            _add(mixed[token], outputs[token * block.top_k + rank], np.float64(shares[token, rank]))
    return mixed


@helper
def _remember_tokens(
    begin: int,
    end: int,
    qkv: np.ndarray,
    block: np.record,
    norms: np.ndarray,
    cos_sin: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slot: int,
) -> None:
    """Finish the tokens' queries and keys, and put their keys and values in the cache."""
    kv_heads, size, capacity = keys.shape
    k_at, v_at = qkv.shape[1] - 2 * kv_heads * size, qkv.shape[1] - kv_heads * size
    for token in range(begin, end):
        own = qkv[token]
        _normalise(own[:k_at], norms[ON_QUERIES], keys)
        _normalise(own[k_at:v_at], norms[ON_KEYS], keys)
        if block.turn >= 0:
            _rotate(own[:v_at].reshape(v_at // size, size), cos_sin[token, block.turn])
        for head in range(kv_heads):
            row = (head * capacity + slot + token) * values.shape[2]
            for at in range(head * size, (head + 1) * size):
                simd.write(keys, at * capacity + slot + token, simd.read(own, k_at + at))
            for at in range(size):
                simd.write(values, row + at, simd.read(own, v_at + head * size + at))


@helper
def _attend_tokens(
    begin: int,
    end: int,
    out: np.ndarray,
    qkv: np.ndarray,
    block: np.record,
    keys: np.ndarray,
    values: np.ndarray,
    place: np.ndarray,
    pool: np.ndarray,
) -> None:
    """`out` is for the last tokens of `qkv`. Later ones take longer, so they are dealt first."""
    (kv_heads, size, _), scaling = keys.shape, (block.scaling, block.score_cap)
    shape = kv_heads, out.shape[1] // (kv_heads * size), size
    for back in range(begin + 1, end + 1):
        last = place[SLOT] + len(qkv) - back + 1
        first = max(place[FIRST], last - block.window if block.window else 0)
        queries = qkv[-back, : out.shape[1]].reshape(shape)
        attend(out[-back].reshape(shape), queries, scaling, keys, values, first, last, pool)


@helper
def _attention(
    qkv: np.ndarray,
    wanted: int,
    block: np.record,
    norms: np.ndarray,
    ends: np.record,
    cos_sin: np.ndarray,
    place: np.ndarray,
    like: np.ndarray,
    pool: np.ndarray,
) -> np.ndarray:
    """Put the tokens in the block's `place` in the cache, and let the last `wanted` attend."""
    kv_heads, size, capacity = ends.kv_heads, ends.head_size, place[CAPACITY]
    padded_size = -(-size // simd.LANES) * simd.LANES
    keys = carray(simd.pointer(place[KEYS], like), (kv_heads, size, capacity))
    values = carray(simd.pointer(place[VALUES], like), (kv_heads, capacity, padded_size))
    run_on_pool(
        pool, _remember_tokens, len(qkv), (qkv, block, norms, cos_sin, keys, values, place[SLOT])
    )
    out = np.empty((wanted, qkv.shape[1] - 2 * kv_heads * size), np.float32)
    # The threads share out several tokens, or else the heads of a lone one.
    inner = pool if wanted == 1 else new_pool(1)
    run_on_pool(pool, _attend_tokens, wanted, (out, qkv, block, keys, values, place, inner))
    return out


@helper
def _normalised(x: np.ndarray, norm: np.record, like: np.ndarray) -> np.ndarray:
    own = x.copy()
    _normalise(own.reshape(own.size), norm, like)
    return own


@helper
def _run(
    _: int,
    __: int,
    like: np.ndarray,
    all_ends: np.ndarray,
    blocks: np.ndarray,
    matrices: np.ndarray,
    norms: np.ndarray,
    tokens: np.ndarray,
    cos_sin: np.ndarray,
    dense: int,
    places: np.ndarray,
    logits: np.ndarray,
    prompt_from: int | None,
    pool: np.ndarray,
) -> None:
    """Add the tokens to the cache at its `places`, and write the logits that follow the last.

    `cos_sin` has each RoPE's cosines and sines at each token. The first `dense` tokens are not
    masked. The head is the last matrix. If `logits` is empty, it only fills the cache. The first
    two arguments, which `parallel_region` passes, are unused.
    """
    ends, hidden = all_ends[0], np.empty((len(tokens), norms[-1].width), np.float32)
    run_on_pool(pool, _embed, len(tokens), (hidden, tokens, ends, matrices[-2], like))

    for index in range(len(blocks)):
        block, own_norms = blocks[index], norms[index * NORMS :]

        x = _normalised(hidden, own_norms[BEFORE_ATTENTION], like)
        qkv = _times(x, matrices[block.qkv : block.out], like, dense, pool, prompt_from)
        if index + 1 == len(blocks):  # from here on, only the last token's values lead anywhere
            hidden, dense = hidden[-1:], dense + 1 - len(tokens)
        x = _attention(qkv, len(hidden), block, own_norms, ends, cos_sin, places[index], like, pool)
        if index + 1 == len(blocks) and not len(logits):
            return
        residual, how = hidden.reshape(hidden.size), (like, dense, pool, prompt_from)
        y = _times(x, matrices[block.out :][:1], *how).reshape(hidden.size)
        _normalise(y, own_norms[AFTER_ATTENTION], like)
        _add(residual, y, block.residual_scale)

        x = _normalised(hidden, own_norms[BEFORE_MLP], like)
        y = _mlp(x, block, matrices, *how).reshape(hidden.size)
        _normalise(y, own_norms[AFTER_MLP], like)
        _add(residual, y, block.residual_scale)

    last = _normalised(hidden, norms[-1], like)
    convert(logits, _times(last, matrices[-1:], like, dense, pool, _for_few(prompt_from))[0])
    scale_and_cap(logits, ends.logit_scale, ends.logit_cap)


@kernel
def run_tokens(threads: int, *arguments: Any) -> None:
    """`_run` with so many threads. It takes the arguments from `like` to `prompt_from`."""
    pool = new_pool(threads)
    parallel_region(pool, _run, 1, (*arguments, pool))
