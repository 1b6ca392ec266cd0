"""Tries a step against the model's own forward before it is trusted.

Both run with nothing masked, since rounding would move some inputs across their thresholds.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sparsecal._engine.decoder import Decoder, Matrix, NotCoveredError
from sparsecal._engine.engine import Engine
from sparsecal._hf.acceleration.generate_calls import bare_forward, causal_output
from sparsecal._hf.acceleration.shared_cache import SharedCache, substituting
from sparsecal._hf.acceleration.to_decoder import DecoderConverter
from sparsecal._model.tokens import TokenTracker
from sparsecal._utils import one_line

_CPU_PROMPT = 4  # tokens: one product takes them all, and reads the weights once
_GPU_PROMPT = 70  # more than attention loads at once
_ATTEMPTS = 3  # rounding may send a token to another expert, but a fault shows at every token
# The step keeps its activations in fp32, where the model rounds them at every operation. This much
# error is allowed in the first block, and it may grow as the root of the depth.
_TOLERANCES = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 3e-2}
_PRODUCT_TOLERANCE = 1e-3


def checked_engine(model: Any, reader: DecoderConverter, tokens: TokenTracker, on_gpu: bool) -> Any:
    """The engine for this model, or a NotCoveredError that says why it cannot be used."""
    device = reader.like.device
    try:
        if not on_gpu:
            _check(engine := Engine(reader.decoder), model, reader, tokens, _CPU_PROMPT)
            return engine
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            return _tried_on_gpu(model, reader, tokens)
    except Exception as error:  # Triton, CUDA and a patched model have many kinds
        raise NotCoveredError(f"the step failed its trial: {one_line(error)}") from error


def _tried_on_gpu(model: Any, reader: DecoderConverter, tokens: TokenTracker) -> Any:
    from sparsecal._engine.gpu import GpuEngine  # late, since Triton may be missing

    _check_mask(reader.decoder)
    cache = _check(engine := GpuEngine(reader.decoder), model, reader, tokens, _GPU_PROMPT)
    shared = SharedCache(cache.layers, reader.decoder)
    cos_sin = reader.cos_sin(shared.own.tokens)
    ids = torch.zeros(1, 1, dtype=torch.long, device=reader.like.device)
    ours = _seconds(lambda: shared.step(engine, 0, cos_sin, dense=0))
    if ours > (theirs := _seconds(lambda: _own_logits(model, tokens, ids, cache))):
        raise TimeoutError(f"it takes {ours / theirs:.1f} times as long as the dense model")
    return engine


def _own_logits(model: Any, tokens: TokenTracker, ids: Tensor, cache: Any) -> Tensor:
    arguments = {"use_cache": True, "logits_to_keep": 1, causal_output()[1]: cache}
    with tokens.all_dense():
        return bare_forward(model, input_ids=ids, **arguments).logits[0, 0]


def _check(
    engine: Any, model: Any, reader: DecoderConverter, tokens: TokenTracker, prompt: int
) -> Any:
    """Raise unless it decodes a token after a short prompt as the model does. Return its cache."""
    decoder, cache = reader.decoder, DynamicCache()
    # From the middle of the vocabulary, since its ends hold special and untrained tokens.
    ids = torch.arange(prompt + _ATTEMPTS, device=reader.like.device) * 7 + 1000
    ids %= decoder.vocabulary
    _own_logits(model, tokens, ids[None, :prompt], cache)
    for at in range(prompt, len(ids)):
        shared = SharedCache(cache.layers, decoder)
        logits = shared.step(engine, int(ids[at]), reader.cos_sin(at), dense=1)
        (cache_group,) = shared.own.cache_groups
        keys = cache_group.keys[:, None, :, None, :, at]  # [blocks, 1, kv heads, 1, head size]
        values = cache_group.values[:, None, :, at, None, : decoder.head_size]
        # The model attends to the step's key, and its own is only compared. Qwen2.5's keys are in
        # the hundreds, where the last bit of a bf16 number can move a whole head's attention.
        with substituting(cache, keys, values) as own:
            own_logits = _own_logits(model, tokens, ids[None, at : at + 1], cache)
        pairs = zip((*keys, *values, logits), (*own, own_logits), strict=True)
        if not (fault := _first_fault([_error(*pair) for pair in pairs], decoder)):
            return cache
    raise ArithmeticError(fault)


def _error(got: Tensor, expected: Tensor) -> float:
    difference, size = (got.float() - expected.float()).norm(), expected.float().norm()
    return (difference / size.clamp(min=1e-20)).item()


def _first_fault(errors: list[float], decoder: Decoder) -> str | None:
    """`errors` are those of every block's keys, of every block's values, and of the logits."""
    depth = len(decoder.blocks)
    checks = [
        (f"{kind} of block {at}", errors[first + at], at)
        for at in range(depth)
        for kind, first in (("keys", 0), ("values", depth))
    ]
    for what, error, at in (*checks, ("logits", errors[-1], depth)):
        if not error <= _TOLERANCES[decoder.dtype] * (1 + at) ** 0.5:
            return f"the {what} are {error:.1%} off those of the model's own forward"
    return None


def _check_mask(decoder: Decoder) -> None:
    from sparsecal._engine.gpu_kernels import Scratch, project

    rows = decoder.blocks[0].qkv[0].rows
    x = torch.arange(len(rows), dtype=torch.float32, device=rows.device).sin()
    got = x.new_empty(rows.shape[1])
    project(
        got,
        x,
        [Matrix(len(rows), rows, threshold=0.5, bound=0.75)],
        Scratch(rows.device, len(rows), 0),
    )
    masked = x.where(x.abs() >= 0.5, 0).clamp(-0.75, 0.75)
    if not _error(got, (masked[:, None] * rows).sum(0)) <= _PRODUCT_TOLERANCE:
        raise ArithmeticError("its masked product is wrong")


def _seconds(step: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        step()[0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)
