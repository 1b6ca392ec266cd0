"""Builds a model's engine, and checks its fused step against the model's own forward.

Both sides run with nothing masked, since floating-point rounding would move some inputs across
their thresholds. For the same reason, a two-stage head refines every token. On a GPU, the masked
matmul and the speed are checked as well.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from sparsecal._engine.decoder import Decoder, Matrix, UnsupportedModelError
from sparsecal._engine.engine import Engine
from sparsecal._engine.head import preferring
from sparsecal._hf.acceleration.generate_calls import bare_forward, causal_output
from sparsecal._hf.acceleration.shared_cache import SharedCache, fork, states_in, substituting
from sparsecal._hf.acceleration.to_decoder import DecoderConverter
from sparsecal._model.tokens import TokenTracker
from sparsecal._utils import one_line

# One kernel call takes a prompt this short, so the check reads the weights only once for it.
_CPU_PROMPT_TOKENS = 4
# This is more keys than the GPU's attention kernel loads at once, so its loop is checked too.
_GPU_PROMPT_TOKENS = 70
# Floating-point rounding may route one token to another expert, but a fault shows at every token.
_ATTEMPTS = 3
# The step keeps its activations in fp32, while the model rounds them at every operation. This much
# relative error is allowed in the first block, and it may grow as the square root of the depth.
_TOLERANCES = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 3e-2}
# The masked matmul and its reference both sum in fp32, whatever the dtype of the weights.
_MATMUL_TOLERANCE = 1e-3


def checked_engine(
    model: Any, converter: DecoderConverter, tokens: TokenTracker, on_gpu: bool
) -> Any:
    """Build the engine for a model, and check that it decodes as the model does.

    Args:
        model: The transformers model.
        converter: The model's description for the engine.
        tokens: The tracker of the model's masks, through which the check turns the masks off.
        on_gpu: Whether to build the GPU's engine.

    Returns:
        An `Engine`, or a `GpuEngine`.

    Raises:
        UnsupportedModelError: If the engine fails, gives other results, or is slower on a GPU.
    """
    device = converter.reference.device
    try:
        if not on_gpu:
            engine = Engine(converter.decoder)
            with preferring(np.full(converter.decoder.head.outputs, np.inf, np.float32)):
                _check_step(engine, model, converter, tokens, _CPU_PROMPT_TOKENS)
            return engine
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            return _checked_gpu_engine(model, converter, tokens)
    except Exception as error:  # Triton, CUDA and a patched model raise unrelated types.
        raise UnsupportedModelError(
            f"the step failed its parity check: {one_line(error)}"
        ) from error


def _checked_gpu_engine(model: Any, converter: DecoderConverter, tokens: TokenTracker) -> Any:
    # This import is late because Triton may be missing.
    from sparsecal._engine.gpu import GpuEngine

    _check_masked_matmul(converter.decoder)
    engine = GpuEngine(converter.decoder)
    cache = _check_step(engine, model, converter, tokens, _GPU_PROMPT_TOKENS)
    shared = SharedCache(cache.layers, converter.decoder)
    cos_sin = converter.cos_sin(shared.kv_cache.tokens)
    ids = torch.zeros(1, 1, dtype=torch.long, device=converter.reference.device)
    step_time = _best_time(lambda: shared.step(engine, 0, cos_sin, dense=0))
    if step_time > (dense_time := _best_time(lambda: _dense_logits(model, tokens, ids, cache))):
        ratio = step_time / dense_time
        raise TimeoutError(f"it takes {ratio:.1f} times as long as the dense model")
    return engine


def _dense_logits(model: Any, tokens: TokenTracker, ids: Tensor, cache: Any) -> Tensor:
    """Return the last logits [vocabulary] of the model's own forward, with nothing masked."""
    arguments = {"use_cache": True, "logits_to_keep": 1, causal_output()[1]: cache}
    # Without these, Qwen3.5 would shift the positions by those of the user's last images.
    positions = torch.arange(ids.shape[1], device=ids.device)[None] + cache.get_seq_length()
    with tokens.all_dense():
        return bare_forward(model, input_ids=ids, position_ids=positions, **arguments).logits[0, 0]


def _check_step(
    engine: Any, model: Any, converter: DecoderConverter, tokens: TokenTracker, prompt_length: int
) -> Any:
    """Raise unless the engine decodes a token as the model does. Return the cache of the check."""
    decoder, cache = converter.decoder, DynamicCache()
    # No layer has a sliding window, so that all keys and values lie in one group.
    cache.layers = [
        (LinearAttentionLayer if b.recurrence else DynamicLayer)() for b in decoder.blocks
    ]
    # The ids avoid the ends of the vocabulary, which hold special and untrained tokens.
    ids = torch.arange(prompt_length + _ATTEMPTS, device=converter.reference.device) * 7 + 1000
    ids %= decoder.vocabulary
    _dense_logits(model, tokens, ids[None, :prompt_length], cache)
    for position in range(prompt_length, len(ids)):
        shared = SharedCache(fork(cache).layers, decoder)
        logits = shared.step(engine, int(ids[position]), converter.cos_sin(position), dense=1)
        (group,) = shared.kv_cache.cache_groups
        # The new token's keys and values are each [blocks, 1, kv heads, 1, head size].
        keys = group.keys[:, None, :, None, :, position]
        values = group.values[:, None, :, position, None, : decoder.head_size]
        cached = {
            block: list(pair) for block, *pair in zip(group.blocks, keys, values, strict=True)
        }
        # The model attends to the step's key, and its own key is only compared. Qwen2.5's keys are
        # in the hundreds, where the last bit of a bf16 number can move a whole head's attention.
        with substituting(cache, cached) as expected:
            expected_logits = _dense_logits(model, tokens, ids[None, position, None], cache)
        cached |= shared.kv_cache.states
        expected |= {block: states_in(cache.layers[block]) for block in shared.kv_cache.states}
        errors = [[*map(_relative_error, cached[i], expected[i])] for i in range(len(cached))]
        if not (
            mismatch := _first_mismatch(errors, _relative_error(logits, expected_logits), decoder)
        ):
            return cache
    raise ArithmeticError(mismatch)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    difference, size = (actual.float() - expected.float()).norm(), expected.float().norm()
    return (difference / size.clamp(min=1e-20)).item()


def _first_mismatch(errors: list[list[float]], logit_error: float, decoder: Decoder) -> str | None:
    """Describe the earliest error in the model that is above its tolerance, or return None.

    For each block, `errors` has those of its keys and its values, or those of its recurrent states.
    """
    checks = []
    for index, (block, of_block) in enumerate(zip(decoder.blocks, errors, strict=True)):
        parts = ("convolution's inputs", "states") if block.recurrence else ("keys", "values")
        for part, error in zip(parts, of_block, strict=False):
            checks.append((f"{part} of block {index}", error, index))
    for name, error, depth in (*checks, ("logits", logit_error, len(errors))):
        # Written with `not`, the comparison rejects NaN too.
        if not error <= _TOLERANCES[decoder.dtype] * (1 + depth) ** 0.5:
            return f"the {name} are {error:.1%} off those of the model's own forward"
    return None


def _check_masked_matmul(decoder: Decoder) -> None:
    """Raise unless the GPU's kernel masks and clips correctly, which `_check_step` leaves out."""
    from sparsecal._engine.gpu_kernels import Scratch, project

    rows = decoder.blocks[0].qkv[0].rows
    x = torch.arange(len(rows), dtype=torch.float32, device=rows.device).sin()
    out, matrix = x.new_empty(rows.shape[1]), Matrix(len(rows), rows, threshold=0.5, bound=0.75)
    project(out, x, [matrix], Scratch(rows.device, len(rows), 0))
    masked = x.where(x.abs() >= 0.5, 0).clamp(-0.75, 0.75)
    if not _relative_error(out, (masked[:, None] * rows).sum(0)) <= _MATMUL_TOLERANCE:
        raise ArithmeticError("its masked matmul is wrong")


def _best_time(step: Callable[[], Tensor]) -> float:
    """Return the seconds that the fastest of three calls takes."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        # Reading a value waits for the device.
        step()[0].item()
        times.append(time.perf_counter() - start)
    return min(times)
