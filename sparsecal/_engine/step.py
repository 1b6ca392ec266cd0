"""The forward pass of a decoder on a CPU, as one compiled call. Start reading at `_forward`.

Activations are fp32 throughout. Weights, norms and the KV cache are read in place, in the model's
dtype. No argument is checked. These parameters mean the same in every function:

- `matrices` is an array of `MATRIX` records, `block` is a `BLOCK` record, and `norms` is an array
  of `NORM` records.
- `dense` is the number of leading tokens that are not masked. It may be negative, which means none.
- `gemm_from` is the number of tokens from which a matmul uses the GEMM and not the GEMV. It is None
  if the GEMM is not supported.
- `like` is the model's dtype carrier, and `pool` is the thread pool.
"""

from typing import Any

import numpy as np
from numba import carray

from sparsecal._engine.attention import attend, exp, exponentiate, fast_sum, scale_and_cap, sigmoid
from sparsecal._engine.gemm import MIN_TOKENS, prefill_gemm, quantize_inputs
from sparsecal._engine.gemv import (
    MAX_TOKENS,
    copy_cast,
    input_of_row,
    mask_inputs,
    packed_rows,
    record_dtype,
    sparse_gemv,
    zero_points_flag,
)
from sparsecal._engine.head import draft_inputs, read_embedding, refine
from sparsecal._engine.kv_cache import CAPACITY, FIRST_SLOT, KEYS, SLOT, VALUES
from sparsecal._engine.norms import normalize_in_place, normalized
from sparsecal._engine.recurrent import run_recurrence
from sparsecal._engine.tiles import BF16, read_weight
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import THREADS, new_pool, parallel_region, run_on_pool

# Each block has `NORMS` records, in this order. The final norm follows those of the last block.
BEFORE_ATTENTION, ON_QUERIES, ON_KEYS, AFTER_ATTENTION, BEFORE_MLP, AFTER_MLP = range(6)
ON_DELTA_RULE, NORMS = 6, 7
# This record is the form in which compiled code reads a `Block` and its `Mlp`:
#   qkv, out, gate_up, down  the index in `matrices` at which each of these projections begins. They
#                            lie in this order. There are one to four for `qkv`. A plain MLP has
#                            one or two for `gate_up` and one for `down`, and a mixture of experts
#                            has one of each per expert.
#   rope, query_rope         the indices of the keys' and the queries' RoPE, or -1 for none
#   window                   the sliding window, or 0 for none
#   router                   the address of the router's weight, or 0 for a plain MLP
#   has_gate                 0 if the MLP has only an up projection
#   linear, cubic            the coefficients of the activation, as in `_gate_tokens`
BLOCK = record_dtype(
    "qkv out gate_up down rope query_rope window gates_attention router top_k renormalises "
    "has_gate",
    "scaling score_cap residual_scale linear cubic",
)
# This record has the rest of a `Decoder`. `embedding` is the address of a float table [vocabulary,
# hidden size]. If it is 0, a token's embedding is a column of the second to last matrix, or a row
# of a two-stage head's table if the embedding `is_tied` to such a head.
MODEL = record_dtype(
    "embedding is_tied kv_heads head_size", "embedding_scale logit_scale logit_cap"
)
# Attention takes this many of a prompt's queries at a time. Their scores fit the L1 cache.
_TILE_QUERIES = 24


@helper
def _embed(
    begin: int,
    end: int,
    hidden: np.ndarray,
    tokens: np.ndarray,
    model: np.record,
    matrix: np.record,
    tables: np.ndarray,
    like: np.ndarray,
) -> None:
    """Write some tokens' embeddings to `hidden`, from wherever the `MODEL` record says they are."""
    for index in range(begin, end):
        out, token = hidden[index], tokens[index]
        if model.is_tied and len(tables):
            read_embedding(out, tables[0], token)
        elif model.embedding or not matrix.bits:
            table = carray(simd.pointer(model.embedding or matrix.rows, like), 0)
            start, stride = (token * len(out), 1) if model.embedding else (token, matrix.outputs)
            for i in range(len(out)):
                out[i] = simd.read(table, start + i * stride)
        else:
            rows, size, flag = packed_rows(matrix), len(out), zero_points_flag(matrix)
            for row in range(size):
                out[row] = read_weight(rows, row, token, matrix.bits, flag)
            for row in range(size, len(rows)):
                residual = read_weight(rows, row, token, matrix.bits, flag)
                out[input_of_row(matrix, row, size)] += residual
            scale_and_cap(out, simd.read(carray(simd.pointer(matrix.scales, BF16), 0), token), 0.0)
        scale_and_cap(out, model.embedding_scale, 0.0)


@helper
def _apply_rope(heads: np.ndarray, cos_sin: np.ndarray) -> None:
    """Rotate each pair (i, i + pairs) of `heads` [heads, head size] by `cos_sin` [2, pairs]."""
    pairs = cos_sin.shape[1]
    for head in range(len(heads)):
        low, high = heads[head, :pairs], heads[head, pairs:]
        for i in range(pairs):
            cos, sin = cos_sin[0, i], cos_sin[1, i]
            low[i], high[i] = low[i] * cos - high[i] * sin, high[i] * cos + low[i] * sin


@helper
def _add(total: np.ndarray, values: np.ndarray, scale: float) -> None:
    """Add `values * scale` to `total`."""
    for i in range(len(total)):
        total[i] += values[i] * np.float32(scale)


@helper
def _masked_gemm(
    out: np.ndarray,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    pool: np.ndarray,
) -> None:
    """Do the work of `_linear` with the GEMM.

    The GEMM applies no mask, so any masks, clip values and learned biases are applied here.
    """
    # If the next matrix may reuse `quantized`, then `shared_precision` is the `takes_int8` that it
    # was made for. Otherwise it is -1.
    column, shared_precision = np.int64(0), -1
    for index in range(len(matrices)):
        matrix = matrices[index]
        is_unmasked = dense >= len(x) and matrix.bound == np.inf
        masked = x if is_unmasked else np.empty((len(x), matrix.row_count), np.float32)
        for token in range(0 if is_unmasked else len(x)):
            one_token = slice(token, token + 1)
            mask_inputs(masked[one_token], x[one_token], matrix, np.int64(token < dense))
        if not (is_unmasked and matrix.takes_int8 == shared_precision):
            quantized = quantize_inputs(masked, matrix.takes_int8, pool)
        shared_precision = matrix.takes_int8 if is_unmasked else -1
        prefill_gemm(out, column, quantized, masked.shape[1], matrix, like, pool)
        learned_bias = carray(simd.pointer(matrix.learned_bias, out), matrix.outputs)
        for token in range(max(dense, 0), len(x) if matrix.learned_bias else 0):
            _add(out[token, column : column + matrix.outputs], learned_bias, 1.0)
        column += matrix.outputs


@helper
def _linear(
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    pool: np.ndarray,
    gemm_from: int | None,
) -> np.ndarray:
    """Apply masked linear layers to x [tokens, inputs], and return their outputs side by side."""
    outputs = 0
    for index in range(len(matrices)):
        outputs += matrices[index].outputs
    out = np.empty((len(x), outputs), np.float32)
    # numba leaves out the GEMM's branch only if the test for None stands alone.
    if gemm_from is not None:  # noqa: SIM102
        if len(x) >= gemm_from:
            _masked_gemm(out, x, matrices, like, dense, pool)
            return out
    for first in range(0, len(x), MAX_TOKENS):
        batch = slice(first, first + MAX_TOKENS)
        dense_bits = (1 << min(max(dense - first, 0), MAX_TOKENS)) - 1
        sparse_gemv(out[batch], x[batch], matrices, like, dense_bits, pool)
    return out


@helper
def _break_even(gemm_from: int | None) -> Any:
    """Return the `gemm_from` for the head and the experts: the count at which the GEMM is faster.

    Even in prefill, the head and many experts get too few tokens for the GEMM to pay off.
    """
    if gemm_from is None:
        return None
    return np.int64(MIN_TOKENS)


@helper(error_model="numpy", fastmath={"contract"})
def _gate_tokens(
    begin: int, end: int, out: np.ndarray, gate_up: np.ndarray, block: np.record
) -> None:
    """Do the work of `_gate` for some tokens.

    SiLU and GELU's tanh approximation both have the form `x * sigmoid(linear * x + cubic * x**3)`.
    If `linear` is 0, the activation is the square of ReLU.
    """
    linear, cubic = np.float32(block.linear), np.float32(block.cubic)
    for token in range(begin, end):
        result, gates, ups = out[token], gate_up[token], gate_up[token, out.shape[1] :]
        if linear:
            for i in range(len(result)):
                x = gates[i]
                result[i] = x / (np.float32(1) + exp(-x * (linear + cubic * x * x)))
        else:
            for i in range(len(result)):
                result[i] = np.float32(0) if gates[i] <= 0 else gates[i] * gates[i]
        for i in range(len(ups)):
            result[i] *= ups[i]


@helper
def _gate(gate_up: np.ndarray, block: np.record, pool: np.ndarray) -> np.ndarray:
    """Return `activation(gate) * up`, where each row of `gate_up` holds the gate and then up.

    In an MLP without a gate, a row holds only up, and the result is `activation(up)`.
    """
    out = np.empty((len(gate_up), gate_up.shape[1] // (1 + block.has_gate)), np.float32)
    run_on_pool(pool, _gate_tokens, len(gate_up), (out, gate_up, block))
    return out


@helper(fastmath={"reassoc", "contract"})
def _score_experts(
    begin: int, end: int, scores: np.ndarray, x: np.ndarray, router: np.ndarray
) -> None:
    """Compute the router's logits of some experts for one token x."""
    for expert in range(begin, end):
        total = np.float32(0)
        for i in range(len(x)):
            total += x[i] * simd.read(router, expert * len(x) + i)
        scores[expert] = total


@helper(error_model="numpy")
def _route(
    begin: int,
    end: int,
    top_experts: np.ndarray,
    probs: np.ndarray,
    x: np.ndarray,
    block: np.record,
    like: np.ndarray,
    pool: np.ndarray,
) -> None:
    """Route some tokens: write their top-k experts and softmax weights, each [tokens, top k]."""
    scores = np.empty(block.down - block.gate_up, np.float32)
    router = carray(simd.pointer(block.router, like), 0)
    for token in range(begin, end):
        run_on_pool(pool, _score_experts, len(scores), (scores, x[token], router))
        exponentiate(scores)
        total, weights = fast_sum(scores), probs[token]
        for rank in range(len(weights)):
            best = 0
            for expert in range(len(scores)):
                best = expert if scores[expert] > scores[best] else best
            # No exponential is negative, so -1 keeps this expert from being chosen again.
            top_experts[token, rank], weights[rank], scores[best] = best, scores[best], -1
        scale_and_cap(weights, 1.0 / (fast_sum(weights) if block.renormalises else total), 0.0)


@helper
def _run_experts(
    begin: int,
    end: int,
    outputs: np.ndarray,
    experts: np.ndarray,
    top_experts: np.ndarray,
    x: np.ndarray,
    block: np.record,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    gemm_from: int | None,
    pool: np.ndarray,
) -> None:
    """Run each expert of `experts[begin:end]` on all the tokens that were routed to it.

    `outputs` [tokens * top k, hidden size] has one row for each entry of `top_experts`.
    """
    top_k, entries = top_experts.shape[1], np.empty(len(x), np.int64)
    for expert in experts[begin:end]:
        routed, count, routed_dense = np.empty_like(x), 0, 0
        for entry in range(top_experts.size):
            if top_experts[entry // top_k, entry % top_k] == expert:
                copy_cast(routed[count], x[entry // top_k])
                entries[count], count = entry, count + 1
                # This adds 1 for a dense token. Dense tokens come first in `routed` too.
                routed_dense += entry // top_k < dense
        # In `shifted`, the block's indices point to this expert's matrices and not to expert 0's.
        shifted, options = matrices[expert:], (like, routed_dense, pool, _break_even(gemm_from))
        gate_up = _linear(routed[:count], shifted[block.gate_up :][:1], *options)
        y = _linear(_gate(gate_up, block, pool), shifted[block.down :][:1], *options)
        for i in range(count):
            copy_cast(outputs[entries[i]], y[i])


@helper
def _mlp(
    x: np.ndarray,
    block: np.record,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    pool: np.ndarray,
    gemm_from: int | None,
) -> np.ndarray:
    """Return the output of a block's MLP or mixture of experts, for x [tokens, hidden size]."""
    if not block.router:
        gate_up = _linear(x, matrices[block.gate_up : block.down], like, dense, pool, gemm_from)
        return _linear(
            _gate(gate_up, block, pool), matrices[block.down :][:1], like, dense, pool, gemm_from
        )
    top_experts = np.empty((len(x), block.top_k), np.int64)
    probs = np.empty(top_experts.shape, np.float32)
    experts = np.empty(top_experts.size, np.int64)
    is_listed, count = np.zeros(len(matrices), np.bool_), 0
    # The threads divide up the tokens, or the experts' scores if there is only one token.
    inner_pool = pool if len(x) == 1 else new_pool(1)
    run_on_pool(pool, _route, len(x), (top_experts, probs, x, block, like, inner_pool))
    # List the experts that got any token. The count grows only for one that is not yet listed.
    for token in range(len(x)):
        for expert in top_experts[token]:
            experts[count] = expert
            count, is_listed[expert] = count + (not is_listed[expert]), True
    outputs = np.empty((top_experts.size, x.shape[1]), np.float32)
    args = outputs, experts, top_experts, x, block, matrices, like, dense, gemm_from
    # An expert is so small that it is fastest on a single thread. The threads work together on each
    # expert only if one token's experts cannot be divided evenly among them.
    if count % pool[THREADS] and len(x) == 1:
        _run_experts(np.int64(0), count, *args, pool)
    else:
        run_on_pool(pool, _run_experts, count, (*args, new_pool(1)))
    y = np.zeros_like(x)
    for token in range(len(x)):
        for rank in range(block.top_k):
            _add(y[token], outputs[token * block.top_k + rank], np.float64(probs[token, rank]))
    return y


@helper
def _write_kv(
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
    """Apply the QK norms and RoPE to some tokens in place, and cache their keys and values.

    Token t goes into the cache slot `slot + t`. `keys` also serves as the norms' dtype carrier.
    """
    kv_heads, size, capacity = keys.shape
    k_start, v_start = qkv.shape[1] - 2 * kv_heads * size, qkv.shape[1] - kv_heads * size
    for token in range(begin, end):
        x = qkv[token]
        normalize_in_place(x[:k_start], norms[ON_QUERIES], keys)
        normalize_in_place(x[k_start:v_start], norms[ON_KEYS], keys)
        if block.rope >= 0:
            heads = x[:v_start].reshape(v_start // size, size)
            _apply_rope(heads[:-kv_heads], cos_sin[token, block.query_rope])
            _apply_rope(heads[-kv_heads:], cos_sin[token, block.rope])
        for head in range(kv_heads):
            first_value = (head * capacity + slot + token) * values.shape[2]
            for i in range(head * size, (head + 1) * size):
                simd.write(keys, i * capacity + slot + token, simd.read(x, k_start + i))
            for i in range(size):
                simd.write(values, first_value + i, simd.read(x, v_start + head * size + i))


@helper
def _attend_tiles(
    begin: int,
    end: int,
    out: np.ndarray,
    qkv: np.ndarray,
    tile: tuple[int, int],
    block: np.record,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    pool: np.ndarray,
) -> None:
    """Compute causal attention for some tiles. The rows of `out` belong to the last of `qkv`.

    `tile` has the numbers of KV heads and of tokens in a tile. The tiles of a head follow one
    another, so that its keys and values stay in the CPU's cache.
    """
    (kv_heads, size, _), (heads, tile_tokens) = keys.shape, tile
    width, skipped = out.shape[1] // kv_heads, len(qkv) - len(out)
    for task in range(begin, end):
        head_tile, token_tile = divmod(task, -(-len(out) // tile_tokens))
        first_head, first_token = head_tile * heads, token_tile * tile_tokens
        tokens = min(tile_tokens, len(out) - first_token)
        # Each token has `width` values for a KV head, which are the queries of that head's group.
        queries = np.empty((heads, tokens, width), np.float32)
        ranges = np.empty((tokens * width // size, 2), np.int64)
        for head, token in np.ndindex(heads, tokens):
            source = qkv[skipped + first_token + token, (first_head + head) * width :]
            copy_cast(queries[head, token], source)
        for query in range(len(ranges)):
            stop = slots[SLOT] + skipped + first_token + query * size // width + 1
            ranges[query, 0] = max(slots[FIRST_SLOT], stop - block.window if block.window else 0)
            ranges[query, 1] = stop
        cached = keys[first_head : first_head + heads], values[first_head : first_head + heads]
        scaling, by_query = (block.scaling, block.score_cap), (heads, len(ranges), size)
        result = attend(queries.reshape(by_query), scaling, *cached, ranges, pool)
        for head, token in np.ndindex(heads, tokens):
            target = out[first_token + token, (first_head + head) * width :][:width]
            copy_cast(target, result.reshape(queries.shape)[head, token])


@helper
def _split_off_gates(projected: np.ndarray, model: np.record) -> tuple[np.ndarray, np.ndarray]:
    """Separate gated attention's projections into plain `qkv` and the gates of its output.

    In each token of `projected`, every head's queries are followed by that head's gates.
    """
    size, kv_size = model.head_size, 2 * model.kv_heads * model.head_size
    q_size = (projected.shape[1] - kv_size) // 2
    qkv = np.empty((len(projected), q_size + kv_size), np.float32)
    gates = np.empty((len(projected), q_size), np.float32)
    for token in range(len(projected)):
        for first in range(0, q_size, size):
            copy_cast(qkv[token, first : first + size], projected[token, 2 * first :])
            copy_cast(gates[token, first : first + size], projected[token, 2 * first + size :])
        copy_cast(qkv[token, q_size:], projected[token, 2 * q_size :])
    return qkv, gates


@helper(error_model="numpy")
def _attention(
    qkv: np.ndarray,
    needed: int,
    block: np.record,
    norms: np.ndarray,
    model: np.record,
    cos_sin: np.ndarray,
    slots: np.ndarray,
    like: np.ndarray,
    pool: np.ndarray,
) -> np.ndarray:
    """Cache all tokens' keys and values, and return the attention of the last `needed` tokens.

    `qkv` [tokens, features] has the queries, keys and values side by side. `slots` is this block's
    row of the slot mapping. The result is [needed, heads * head size].
    """
    kv_heads, size, capacity = model.kv_heads, model.head_size, slots[CAPACITY]
    qkv, gates = _split_off_gates(qkv, model) if block.gates_attention else (qkv, qkv)
    padded_size = -(-size // simd.LANES) * simd.LANES
    keys = carray(simd.pointer(slots[KEYS], like), (kv_heads, size, capacity))
    values = carray(simd.pointer(slots[VALUES], like), (kv_heads, capacity, padded_size))
    run_on_pool(pool, _write_kv, len(qkv), (qkv, block, norms, cos_sin, keys, values, slots[SLOT]))
    out = np.empty((needed, qkv.shape[1] - 2 * kv_heads * size), np.float32)
    # The threads divide up a prompt's tiles. One token is a single tile, which `attend` divides up.
    if needed == 1:
        tile, inner_pool = (kv_heads, needed), pool
    else:
        tile, inner_pool = (1, max(1, _TILE_QUERIES * kv_heads * size // out.shape[1])), new_pool(1)
    tiles = kv_heads // tile[0] * -(-needed // tile[1])
    run_on_pool(
        pool, _attend_tiles, tiles, (out, qkv, tile, block, keys, values, slots, inner_pool)
    )
    for token in range(needed if block.gates_attention else 0):
        for i in range(out.shape[1]):
            out[token, i] *= sigmoid(gates[len(gates) - needed + token, i])
    return out


@helper
def _forward(
    _: int,
    __: int,
    like: np.ndarray,
    models: np.ndarray,
    blocks: np.ndarray,
    recurrences: np.ndarray | None,
    matrices: np.ndarray,
    all_norms: np.ndarray,
    tables: np.ndarray,
    tokens: np.ndarray,
    cos_sin: np.ndarray,
    dense: int,
    slots: np.ndarray,
    logits: np.ndarray,
    preferences: np.ndarray,
    gemm_from: int | None,
    pool: np.ndarray,
) -> None:
    """Run tokens through the decoder, cache their keys and values, and write the next logits.

    The first two arguments come from `parallel_region`, and are unused.

    Args:
        like: The model's dtype carrier.
        models: An array of one `MODEL` record.
        blocks: A `BLOCK` record for each block.
        recurrences: A `RECURRENCE` record for each block, or None if all blocks have attention.
        matrices: The `MATRIX` records of the blocks, then of the embedding, and then of the head.
        all_norms: The `NORM` records of the blocks, and then of the final norm.
        tables: The `TOKEN_TABLE` record of a two-stage head. For any other head it is empty.
        tokens: The token ids, int64 [tokens].
        cos_sin: The rotary table at these tokens' positions, fp32 [tokens, ropes, 2, pairs].
        dense: The number of leading tokens that are not masked.
        slots: The slot mapping, from `KVCache.slot_mapping`.
        logits: Receives the logits that follow the last token, as fp32 [vocabulary]. If it is
            empty, the call only fills the cache.
        preferences: The result of `head.current_preferences`.
        gemm_from: The number of tokens from which a matmul uses the GEMM, or None.
        pool: The thread pool.
    """
    model, hidden = models[0], np.empty((len(tokens), all_norms[-1].size), np.float32)
    run_on_pool(pool, _embed, len(tokens), (hidden, tokens, model, matrices[-2], tables, like))

    for index in range(len(blocks)):
        block, norms = blocks[index], all_norms[index * NORMS :]

        x = normalized(hidden, norms[BEFORE_ATTENTION], like)
        qkv = _linear(x, matrices[block.qkv : block.out], like, dense, pool, gemm_from)
        if index + 1 == len(blocks):
            # From here on, only the last token affects the logits, so the others are dropped.
            hidden, dense = hidden[-1:], dense + 1 - len(tokens)
        needed, cache = len(hidden), slots[index]
        # As in `_linear`, numba leaves out the other branches, and so compiles faster, given None.
        if recurrences is None:
            x = _attention(qkv, needed, block, norms, model, cos_sin, cache, like, pool)
        elif recurrences[index].channels:
            layer, norm = recurrences[index], norms[ON_DELTA_RULE]
            x = run_recurrence(qkv, needed, layer, norm, cache, like, pool)
        else:
            x = _attention(qkv, needed, block, norms, model, cos_sin, cache, like, pool)
        if index + 1 == len(blocks) and not len(logits):
            return
        residual, options = hidden.reshape(hidden.size), (like, dense, pool, gemm_from)
        y = _linear(x, matrices[block.out :][:1], *options).reshape(hidden.size)
        normalize_in_place(y, norms[AFTER_ATTENTION], like)
        _add(residual, y, block.residual_scale)

        x = normalized(hidden, norms[BEFORE_MLP], like)
        y = _mlp(x, block, matrices, *options).reshape(hidden.size)
        normalize_in_place(y, norms[AFTER_MLP], like)
        _add(residual, y, block.residual_scale)

    last = normalized(hidden, all_norms[-1], like)
    x = draft_inputs(last) if len(tables) else last
    copy_cast(logits, _linear(x, matrices[-1:], like, dense, pool, _break_even(gemm_from))[0])
    if len(tables):
        refine(logits, last, matrices[-1], tables[0], preferences, like, np.int64(dense > 0), pool)
    scale_and_cap(logits, model.logit_scale, model.logit_cap)


@kernel
def run_tokens(threads: int, *arguments: Any) -> None:
    """Run `_forward` on a pool of threads, given its arguments from `like` to `gemm_from`."""
    pool = new_pool(threads)
    parallel_region(pool, _forward, 1, (*arguments, pool))
