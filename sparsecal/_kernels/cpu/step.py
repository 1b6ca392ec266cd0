"""One token through a Llama-shaped model, in one call. Start reading at `decode_token`.

Activations are fp32 throughout. Weights, norms and the cache are read where they lie, in the
model's dtype, which the empty array `like` stands for. No argument is checked.
"""

import numpy as np
from numba import carray

from sparsecal._kernels.cpu import simd
from sparsecal._kernels.cpu.attention import attend, exp, total_of
from sparsecal._kernels.cpu.jit import kernel
from sparsecal._kernels.cpu.packing import BF16, BYTES, row_bytes
from sparsecal._kernels.cpu.product import convert, project
from sparsecal._kernels.cpu.unpacking import unpack_output

# An RMS norm: the address of its gains, or 0 where the model has no such norm.
NORM = np.dtype([("gains", np.int64), ("epsilon", np.float64)])
# A block has seven matrices and four norms, in these orders. The head and its norm come last.
Q, K, V, OUT, GATE, UP, DOWN, MATRICES = range(8)
BEFORE_ATTENTION, ON_QUERIES, ON_KEYS, BEFORE_MLP, NORMS = range(5)
BLOCK = np.dtype([("scaling", np.float64), ("rotates", np.bool_)], align=True)


@kernel
def _embed(
    out: np.ndarray, token: int, embedding: tuple[int, int, int], head: np.record, like: np.ndarray
) -> None:
    """`embedding` is a table's address and strides, or zeros if it is tied to the packed head."""
    table_at, token_stride, stride = embedding
    if table_at:
        table = carray(simd.pointer(table_at, like), 0)
        for at in range(len(out)):
            out[at] = simd.read(table, token * token_stride + at * stride)
    else:
        rows = carray(
            simd.pointer(head.rows, BYTES), (head.row_count, row_bytes(head.outputs, head.bits))
        )
        unpack_output(out, token, rows, carray(simd.pointer(head.scales, BF16), 0), head.bits)


@kernel(error_model="numpy")
def _rms_norm(out: np.ndarray, x: np.ndarray, norm: np.record, like: np.ndarray) -> None:
    """Normalise each row of x into `out`, which may be x itself."""
    if not norm.gains:
        return
    width = x.shape[1]
    gains, squares = carray(simd.pointer(norm.gains, like), width), np.empty(width, np.float32)
    for row in range(len(x)):
        source, target = x[row], out[row]
        for at in range(width):
            squares[at] = source[at] * source[at]
        scale = np.float32(1 / np.sqrt(total_of(squares) / width + norm.epsilon))
        for at in range(width):
            target[at] = source[at] * scale * simd.read(gains, at)


@kernel
def _rotate(heads: np.ndarray, turn: np.ndarray) -> None:
    """RoPE: turn each pair (i, i + half) of each head by the cosines and sines in `turn`."""
    half = turn.shape[1]
    for head in range(len(heads)):
        low, high = heads[head, :half], heads[head, half:]
        for at in range(half):
            cos, sin = turn[0, at], turn[1, at]
            low[at], high[at] = low[at] * cos - high[at] * sin, high[at] * cos + low[at] * sin


@kernel
def _remember(
    keys: np.ndarray, values: np.ndarray, k: np.ndarray, v: np.ndarray, slot: int
) -> None:
    kv_heads, size, capacity = keys.shape
    for head in range(kv_heads):
        for at in range(size):
            simd.write(keys, (head * size + at) * capacity + slot, k[head, at])
            simd.write(values, (head * capacity + slot) * values.shape[2] + at, v[head, at])


@kernel(error_model="numpy", fastmath={"contract"})
def _gate(out: np.ndarray, gates: np.ndarray, ups: np.ndarray) -> None:
    """`silu(gates) * ups`."""
    for at in range(len(out)):
        out[at] = gates[at] / (np.float32(1) + exp(-gates[at])) * ups[at]


@kernel
def _add(total: np.ndarray, more: np.ndarray) -> None:
    for at in range(len(total)):
        total[at] += more[at]


@kernel
def decode_token(
    like: np.ndarray,
    embedding: tuple[int, int, int],
    matrices: np.ndarray,
    norms: np.ndarray,
    blocks: np.ndarray,
    token: int,
    position: int,
    dense: int,
    frequencies_at: int,
    rope_scale: float,
    keys_at: int,
    values_at: int,
    cache_shape: tuple[int, int, int, int],
    firsts: np.ndarray,
    slot: int,
    logits_at: int,
    threads: int,
) -> None:
    """Write the logits that follow one token, and put its keys and values in the cache's `slot`.

    Block b attends to the slots from `firsts[b]` to `slot`. `dense` is 1 in the dense prefix.
    """
    kv_heads, size, capacity, padded_size = cache_shape
    keys = carray(simd.pointer(keys_at, like), (len(blocks), kv_heads, size, capacity))
    values = carray(simd.pointer(values_at, like), (len(blocks), kv_heads, capacity, padded_size))
    heads, width, inner = matrices[Q].outputs // size, matrices[OUT].outputs, matrices[UP].outputs

    turn = np.empty((2, size // 2), np.float32)
    frequencies = carray(simd.pointer(frequencies_at, turn), size // 2)
    for at in range(len(frequencies)):
        angle = np.float32(position) * frequencies[at]
        turn[0, at], turn[1, at] = np.cos(angle) * rope_scale, np.sin(angle) * rope_scale

    hidden = np.empty((1, width), np.float32)
    normed, change = np.empty_like(hidden), np.empty_like(hidden)
    qkv = np.empty((heads + 2 * kv_heads, size), np.float32)
    q, k, v = qkv[:heads], qkv[heads : heads + kv_heads], qkv[heads + kv_heads :]
    attended = np.empty((kv_heads, heads // kv_heads, size), np.float32)
    gate_and_up, gated = np.empty((1, 2 * inner), np.float32), np.empty((1, inner), np.float32)
    _embed(hidden[0], token, embedding, matrices[-1], like)

    for index in range(len(blocks)):
        block, own, own_norms = blocks[index], matrices[index * MATRICES :], norms[index * NORMS :]

        _rms_norm(normed, hidden, own_norms[BEFORE_ATTENTION], like)
        project(qkv.reshape(1, qkv.size), normed, own[Q : V + 1], like, dense, threads)
        _rms_norm(q, q, own_norms[ON_QUERIES], like)
        _rms_norm(k, k, own_norms[ON_KEYS], like)
        if block.rotates:
            _rotate(qkv[: heads + kv_heads], turn)
        _remember(keys[index], values[index], k, v, slot)
        queries = q.reshape(attended.shape)
        attend(
            attended, queries, block.scaling, keys[index], values[index], firsts[index], slot + 1
        )
        project(
            change, attended.reshape(1, attended.size), own[OUT : OUT + 1], like, dense, threads
        )
        _add(hidden[0], change[0])

        _rms_norm(normed, hidden, own_norms[BEFORE_MLP], like)
        project(gate_and_up, normed, own[GATE : UP + 1], like, dense, threads)
        _gate(gated[0], gate_and_up[0, :inner], gate_and_up[0, inner:])
        project(change, gated, own[DOWN : DOWN + 1], like, dense, threads)
        _add(hidden[0], change[0])

    logits = np.empty((1, matrices[-1].outputs), np.float32)
    _rms_norm(normed, hidden, norms[-1], like)
    project(logits, normed, matrices[-1:], like, dense, threads)
    convert(carray(simd.pointer(logits_at, like), logits.shape), logits)
