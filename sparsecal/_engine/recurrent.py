"""The two recurrent layers that a block may have in place of attention, on a CPU.

Both begin with a short causal convolution, in which each channel has its own few weights.

- LFM2's projection gives B, C and x. Its output is `C * convolution(B * x)`.
- Gated DeltaNet's projections give queries, keys and values, which are convolved, and then a gate
  z and two numbers b and a for each head. Each head keeps a matrix that maps keys to values.

Tokens are processed strictly one after another, so the result does not depend on how a prompt is
chunked. The states are updated in place, and have the layouts of transformers' own cache.
"""

from typing import Any

import numpy as np
from numba import carray

from sparsecal._engine.attention import sigmoid
from sparsecal._engine.decoder import Recurrence, address_of
from sparsecal._engine.gemv import record_dtype
from sparsecal._engine.kv_cache import CONV_STATE, DELTA_STATE
from sparsecal._engine.norms import normalize_in_place
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper
from sparsecal._jit.pool import run_on_pool

# This record is the form in which compiled code reads a `Recurrence`. Each array is given by its
# address. `channels` and `width` are the sizes of the convolution, and `channels` is 0 in a block
# that has attention. The fields from `log_rates` on are 0 unless the block has a `DeltaRule`.
RECURRENCE = record_dtype(
    "weight bias channels width log_rates step_biases heads key_heads key_size", ""
)
# transformers adds this to the squared L2 norm of each query and key.
_L2_EPSILON = 1e-6


def recurrence_fields(recurrence: Recurrence | None) -> tuple[Any, ...]:
    """Return the fields of a `RECURRENCE` record, in order."""
    if recurrence is None:
        return (0,) * len(RECURRENCE.names or ())
    weight, bias, rule = recurrence
    convolution = address_of(weight), address_of(bias), *weight.shape
    if rule is None:
        return *convolution, 0, 0, 0, 0, 0
    addresses = address_of(rule.log_rates), address_of(rule.step_biases)
    return *convolution, *addresses, len(rule.log_rates), rule.key_heads, rule.key_size


@helper(error_model="numpy", fastmath={"contract"})
def _convolve(
    begin: int, end: int, x: np.ndarray, layer: np.record, state: np.ndarray, like: np.ndarray
) -> None:
    """Convolve some channels of the projections x [tokens, features], in place.

    `state` [channels, width] holds each channel's last inputs, the oldest first. For LFM2, the
    layer's whole output replaces B. For Gated DeltaNet, SiLU is applied to the result.
    """
    count, width, channels = end - begin, layer.width, layer.channels
    weights = carray(simd.pointer(layer.weight, like), 0)
    biases = carray(simd.pointer(layer.bias, like), 0)
    # These two are transposed, so that the loops below run over neighbouring channels. The inputs
    # are kept in the state's dtype, so that a chunk's border changes none of them.
    taps, inputs = (
        np.empty((width, count), np.float32),
        np.empty((width + len(x), count), like.dtype),
    )
    for i in range(count):
        for tap in range(width):
            taps[tap, i] = simd.read(weights, (begin + i) * width + tap)
            inputs[tap, i] = state[begin + i, tap]
    for token in range(len(x)):
        out = x[token, begin:end]
        for i in range(0 if layer.heads else count):
            out[i] *= simd.read(x, token * x.shape[1] + 2 * channels + begin + i)
        for i in range(count):
            simd.write(inputs, (width + token) * count + i, out[i])
        out.fill(0)
        for tap in range(width):
            for i in range(count):
                out[i] += taps[tap, i] * simd.read(inputs, (token + 1 + tap) * count + i)
        for i in range(count if layer.bias else 0):
            out[i] += simd.read(biases, begin + i)
        for i in range(count if layer.heads else 0):
            out[i] *= sigmoid(out[i])
        for i in range(0 if layer.heads else count):
            out[i] *= simd.read(x, token * x.shape[1] + channels + begin + i)
    for i in range(count):
        for tap in range(width):
            state[begin + i, tap] = inputs[len(x) + tap, i]


@helper(error_model="numpy", fastmath={"reassoc"})  # Reassociation lets LLVM vectorize the sum.
def _inverse_norm(x: np.ndarray) -> np.float32:
    """Return the factor that gives a vector an L2 norm of 1."""
    squares = np.float32(_L2_EPSILON)
    for i in range(len(x)):
        squares += x[i] * x[i]
    return np.float32(1) / np.sqrt(squares)


@helper(error_model="numpy", fastmath={"contract"})
def _apply_delta_rule(
    begin: int,
    end: int,
    out: np.ndarray,
    x: np.ndarray,
    layer: np.record,
    norm: np.record,
    state: np.ndarray,
    like: np.ndarray,
) -> None:
    """Run some heads of Gated DeltaNet on the convolved projections x [tokens, features].

    `state` is fp32 [heads, key size, value size], and `out` is [tokens, heads * value size].
    """
    heads, key_size, value_size = state.shape
    keys_start, values_start = layer.key_heads * key_size, 2 * layer.key_heads * key_size
    gates_start, b_start, a_start = layer.channels, x.shape[1] - 2 * heads, x.shape[1] - heads
    log_rates = carray(simd.pointer(layer.log_rates, like), 0)
    step_biases = carray(simd.pointer(layer.step_biases, like), 0)
    change, result = np.empty(value_size, np.float32), np.empty(value_size, np.float32)
    for head in range(begin, end):
        memory, first_key = state[head], head // (heads // layer.key_heads) * key_size
        first_value, rate = head * value_size, np.exp(simd.read(log_rates, head))
        for token in range(len(x)):
            features = x[token]
            query = features[first_key : first_key + key_size]
            key = features[keys_start + first_key : keys_start + first_key + key_size]
            query_scale = _inverse_norm(query) / np.sqrt(np.float32(key_size))
            key_scale, strength = _inverse_norm(key), sigmoid(features[b_start + head])
            a = features[a_start + head] + simd.read(step_biases, head)
            softplus = max(a, np.float32(0)) + np.log1p(np.exp(-abs(a)))
            decay = np.exp(-rate * softplus)

            # The state decays, and what it then recalls for this key is moved towards the value.
            change.fill(0)
            for i in range(key_size):
                factor = key[i]
                for j in range(value_size):
                    change[j] += factor * memory[i, j]
            for j in range(value_size):
                value = simd.read(features, values_start + first_value + j)
                change[j] = (value - decay * key_scale * change[j]) * strength * key_scale
            result.fill(0)
            for i in range(key_size):
                key_factor, query_factor = key[i], query[i] * query_scale
                for j in range(value_size):
                    memory[i, j] = updated = decay * memory[i, j] + key_factor * change[j]
                    result[j] += query_factor * updated

            normalize_in_place(result, norm, like)
            target = out[token, first_value : first_value + value_size]
            for j in range(value_size):
                gate = simd.read(features, gates_start + first_value + j)
                target[j] = result[j] * gate * sigmoid(gate)


@helper
def run_recurrence(
    x: np.ndarray,
    needed: int,
    layer: np.record,
    norm: np.record,
    slots: np.ndarray,
    like: np.ndarray,
    pool: np.ndarray,
) -> np.ndarray:
    """Advance a block's states by all tokens, and return the outputs of the last `needed` ones.

    Args:
        x: The block's input projections side by side, fp32 [tokens, features]. It is overwritten.
        needed: The number of tokens whose output is wanted.
        layer: The block's `RECURRENCE` record.
        norm: The `NORM` record of Gated DeltaNet's output norm.
        slots: The block's row of the slot mapping, which has the addresses of its states.
        like: The model's dtype carrier.
        pool: The thread pool.

    Returns:
        The input of the block's output projection, fp32 [needed, its inputs].
    """
    inputs = carray(simd.pointer(slots[CONV_STATE], like), (layer.channels, layer.width))
    run_on_pool(pool, _convolve, layer.channels, (x, layer, inputs, like))
    if not layer.heads:
        return x[len(x) - needed :, : layer.channels].copy()
    state = carray(simd.pointer(slots[DELTA_STATE], x), (layer.heads, layer.key_size, norm.size))
    out = np.empty((len(x), layer.heads * norm.size), np.float32)
    run_on_pool(pool, _apply_delta_rule, layer.heads, (out, x, layer, norm, state, like))
    return out[len(x) - needed :]
