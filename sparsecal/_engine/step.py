"""One token through a decoder, in one call. Start reading at `_decode`.

Activations are fp32 throughout. Weights, norms and the cache are read where they lie, in the
model's dtype, which the empty array `like` stands for. No argument is checked.
"""

from typing import Any

import numpy as np
from numba import carray

from sparsecal._engine.attention import attend, exp, exponentiate, scale_and_cap, total_of
from sparsecal._engine.product import convert, project
from sparsecal._engine.tiles import BF16, BYTES, row_bytes, unpack_output
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.team import SIZE, deal, lead, new_team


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
# `turn` numbers the block's RoPE, or is -1 for none. `_gate` explains `linear` and `cubic`.
BLOCK = _record(
    "qkv out gate_up down turn router top_k renormalises",
    "scaling score_cap residual_scale linear cubic",
)
# What comes before and after the blocks. `table` is the embedding's address, or 0 if it is tied to
# the packed head.
ENDS = _record("table token_stride stride", "embedding_scale logit_scale logit_cap")


@helper
def _embed(out: np.ndarray, token: int, ends: np.record, head: np.record, like: np.ndarray) -> None:
    if ends.table:
        table = carray(simd.pointer(ends.table, like), 0)
        for at in range(len(out)):
            out[at] = simd.read(table, token * ends.token_stride + at * ends.stride)
    else:
        rows = carray(
            simd.pointer(head.rows, BYTES), (head.row_count, row_bytes(head.outputs, head.bits))
        )
        unpack_output(out, token, rows, carray(simd.pointer(head.scales, BF16), 0), head.bits)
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
def _remember(
    keys: np.ndarray, values: np.ndarray, k: np.ndarray, v: np.ndarray, slot: int
) -> None:
    kv_heads, size, capacity = keys.shape
    for head in range(kv_heads):
        for at in range(size):
            simd.write(keys, (head * size + at) * capacity + slot, k[head * size + at])
            simd.write(values, (head * capacity + slot) * values.shape[2] + at, v[head * size + at])


@helper
def _add(total: np.ndarray, more: np.ndarray, scale: float) -> None:
    for at in range(len(total)):
        total[at] += more[at] * np.float32(scale)


@helper
def _times(
    x: np.ndarray, matrices: np.ndarray, like: np.ndarray, dense: int, team: np.ndarray
) -> np.ndarray:
    """One token's products with some matrices, end to end."""
    outputs = 0
    for index in range(len(matrices)):
        outputs += matrices[index].outputs
    out = np.empty((1, outputs), np.float32)
    project(out, x.reshape(1, len(x)), matrices, like, dense, team)
    return out[0]


@helper(error_model="numpy", fastmath={"contract"})
def _gate(both: np.ndarray, block: np.record) -> np.ndarray:
    """`activation(gates) * ups`, in the place of the gates.

    SiLU and GELU's tanh form are both `x * sigmoid(linear * x + cubic * x**3)`.
    """
    gates, ups = both[: len(both) // 2], both[len(both) // 2 :]
    linear, cubic = np.float32(block.linear), np.float32(block.cubic)
    for at in range(len(gates)):
        x = gates[at]
        gates[at] = x / (np.float32(1) + exp(-x * (linear + cubic * x * x))) * ups[at]
    return gates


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
    x: np.ndarray, block: np.record, like: np.ndarray, team: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The experts with the highest scores, and each one's share of the softmax."""
    scores = np.empty(block.down - block.gate_up, np.float32)
    router = carray(simd.pointer(block.router, like), 0)
    deal(team, _score_experts, len(scores), (scores, x, router))
    exponentiate(scores)
    total = total_of(scores)
    chosen, shares = np.empty(block.top_k, np.int64), np.empty(block.top_k, np.float32)
    for rank in range(len(chosen)):
        best = 0
        for expert in range(len(scores)):
            best = expert if scores[expert] > scores[best] else best
        chosen[rank], shares[rank], scores[best] = best, scores[best], -1
    scale_and_cap(shares, 1.0 / (total_of(shares) if block.renormalises else total), 0.0)
    return chosen, shares


@helper
def _run_experts(
    begin: int,
    end: int,
    outputs: np.ndarray,
    chosen: np.ndarray,
    x: np.ndarray,
    block: np.record,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    team: np.ndarray,
) -> None:
    for rank in range(begin, end):
        own = matrices[chosen[rank] :]
        both = _times(x, own[block.gate_up :][:1], like, dense, team)
        y = _times(_gate(both, block), own[block.down :][:1], like, dense, team)
        convert(outputs[rank], y)


@helper
def _mlp(
    x: np.ndarray,
    block: np.record,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    team: np.ndarray,
) -> np.ndarray:
    if not block.router:
        both = _times(x, matrices[block.gate_up : block.down], like, dense, team)
        return _times(_gate(both, block), matrices[block.down :][:1], like, dense, team)
    chosen, shares = _route(x, block, like, team)
    outputs = np.empty((len(chosen), len(x)), np.float32)
    work = outputs, chosen, x, block, matrices, like, dense
    if len(chosen) % team[SIZE]:
        _run_experts(np.int64(0), len(chosen), *work, team)
    else:  # an expert is so small that threads do better with whole ones than with shares
        deal(team, _run_experts, len(chosen), (*work, new_team(1)))
    mixed = np.zeros(len(x), np.float32)
    for rank in range(len(chosen)):
        _add(mixed, outputs[rank], np.float64(shares[rank]))
    return mixed


@helper
def _normalised(x: np.ndarray, norm: np.record, like: np.ndarray) -> np.ndarray:
    own = x.copy()
    _normalise(own, norm, like)
    return own


@helper
def _decode(
    _: int,
    __: int,
    like: np.ndarray,
    all_ends: np.ndarray,
    blocks: np.ndarray,
    matrices: np.ndarray,
    norms: np.ndarray,
    token: int,
    turns: np.ndarray,
    dense: int,
    keys_at: int,
    values_at: int,
    cache_shape: tuple[int, int, int, int],
    firsts: np.ndarray,
    slot: int,
    logits_at: int,
    team: np.ndarray,
) -> None:
    """Write the logits that follow one token, and put its keys and values in the cache's `slot`.

    Block b attends to the slots from `firsts[b]` to `slot`. `dense` is 1 in the dense prefix.
    `turns` has each RoPE's cosines and sines at this token. The head is the last matrix.
    """
    kv_heads, size, capacity, padded_size = cache_shape
    keys = carray(simd.pointer(keys_at, like), (len(blocks), kv_heads, size, capacity))
    values = carray(simd.pointer(values_at, like), (len(blocks), kv_heads, capacity, padded_size))
    ends, hidden = all_ends[0], np.empty(norms[-1].width, np.float32)
    _embed(hidden, token, ends, matrices[-1], like)

    for index in range(len(blocks)):
        block, own_norms = blocks[index], norms[index * NORMS :]

        x = _normalised(hidden, own_norms[BEFORE_ATTENTION], like)
        qkv = _times(x, matrices[block.qkv : block.out], like, dense, team)
        k_at, v_at = len(qkv) - 2 * kv_heads * size, len(qkv) - kv_heads * size
        q, k, v = qkv[:k_at], qkv[k_at:v_at], qkv[v_at:]
        _normalise(q, own_norms[ON_QUERIES], like)
        _normalise(k, own_norms[ON_KEYS], like)
        if block.turn >= 0:
            _rotate(qkv[:v_at].reshape(v_at // size, size), turns[block.turn])
        _remember(keys[index], values[index], k, v, slot)
        queries = q.reshape(kv_heads, len(q) // len(k), size)
        attended, scaling = np.empty(queries.shape, np.float32), (block.scaling, block.score_cap)
        seen = keys[index], values[index], firsts[index], slot + 1
        attend(attended, queries, scaling, *seen, team)
        x = _times(attended.reshape(len(q)), matrices[block.out :][:1], like, dense, team)
        _normalise(x, own_norms[AFTER_ATTENTION], like)
        _add(hidden, x, block.residual_scale)

        x = _normalised(hidden, own_norms[BEFORE_MLP], like)
        x = _mlp(x, block, matrices, like, dense, team)
        _normalise(x, own_norms[AFTER_MLP], like)
        _add(hidden, x, block.residual_scale)

    _normalise(hidden, norms[-1], like)
    logits = _times(hidden, matrices[-1:], like, dense, team)
    scale_and_cap(logits, ends.logit_scale, ends.logit_cap)
    convert(carray(simd.pointer(logits_at, like), logits.shape), logits)


@kernel
def decode_token(threads: int, *arguments: Any) -> None:
    """`_decode` with so many threads. It takes the arguments from `like` to `logits_at`."""
    team = new_team(threads)
    lead(team, _decode, 1, (*arguments, team))
