"""Tries a step against the model's own forward before it is trusted.

Both run with nothing masked, since rounding would move some inputs across their thresholds.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sparsecal._engine.cache import Slots
from sparsecal._engine.engine import CpuStep
from sparsecal._hf.calls import bare_forward, causal_output, substituting
from sparsecal._hf.describe import Decoder, NotCoveredError
from sparsecal._model.tokens import Positions

# (a token, RoPE's turns there, the cache's slots, whether it is in the dense prefix) -> logits
Step = Callable[[int, Tensor, Slots, bool], Tensor]

_CPU_PROMPT = 4  # tokens: one product takes them all, and reads the weights once
_GPU_PROMPT = 70  # more than attention loads at once
_ATTEMPTS = 3  # rounding may send a token to another expert, but a fault shows at every token
# The step keeps its activations in fp32, where the model rounds them at every operation. This much
# error is allowed in the first block, and it may grow as the root of the depth.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_PRODUCT_TOLERANCE = 1e-3


def tried_step(model: Any, decoder: Decoder, positions: Positions, on_gpu: bool) -> Step:
    """The step for this model, or a NotCoveredError that says why it cannot be used."""
    try:
        if not on_gpu:
            return _checked(CpuStep(decoder), model, decoder, positions, _CPU_PROMPT)[0]
        with torch.cuda.device(decoder.device.index if decoder.device.type == "cuda" else -1):
            return _tried_on_gpu(model, decoder, positions)
    except Exception as error:  # Triton, CUDA and a patched model have many kinds
        reason = " ".join(str(error).split())[-300:]
        raise NotCoveredError(f"the step failed its trial: {reason}") from error


def _tried_on_gpu(model: Any, decoder: Decoder, positions: Positions) -> Step:
    from sparsecal._engine.gpu import GpuStep  # late, since Triton may be missing

    _check_mask(decoder)
    step, cache = _checked(GpuStep(decoder), model, decoder, positions, _GPU_PROMPT)
    slots = Slots(cache.layers, decoder)
    turns = decoder.turns(slots.tokens)[0]
    ids = torch.zeros(1, 1, dtype=torch.long, device=decoder.device)
    ours = _seconds(lambda: step(0, turns, slots, False))
    if ours > (theirs := _seconds(lambda: _own_logits(model, positions, ids, cache))):
        raise TimeoutError(f"it takes {ours / theirs:.1f} times as long as the dense model")
    return step


def _own_logits(model: Any, positions: Positions, ids: Tensor, cache: Any) -> Tensor:
    arguments = {"use_cache": True, "logits_to_keep": 1, causal_output()[1]: cache}
    with positions.all_dense():
        return bare_forward(model, input_ids=ids, **arguments).logits


def _checked(
    step: Step, model: Any, decoder: Decoder, positions: Positions, prompt: int
) -> tuple[Step, Any]:
    """The step, if it decodes a token after a short prompt as the model does, and their cache."""
    # From the middle of the vocabulary, since its ends hold special and untrained tokens.
    ids = (torch.arange(prompt + _ATTEMPTS, device=decoder.device) * 7 + 1000) % decoder.vocabulary
    cache = DynamicCache()
    _own_logits(model, positions, ids[None, :prompt], cache)
    for at in range(prompt, len(ids)):
        slots = Slots(cache.layers, decoder)
        logits = step(int(ids[at]), decoder.turns(at)[0], slots, True)
        keys = slots.keys[:, None, :, None, :, at]  # [blocks, 1, kv heads, 1, head size]
        values = slots.values[:, None, :, at, None, : decoder.head_size]
        # The model attends to the step's key, and its own is only compared. Qwen2.5's keys are in
        # the hundreds, where the last bit of a bf16 number can move a whole head's attention.
        with substituting(cache, keys, values) as own:
            own_logits = _own_logits(model, positions, ids[None, at : at + 1], cache)
        pairs = zip((*keys, *values, logits), (*own, own_logits), strict=True)
        if not (fault := _first_fault([_error(*pair) for pair in pairs], decoder)):
            return step, cache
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
    from sparsecal._engine.gpu_kernels import Matrix, Scratch, project

    rows = decoder.blocks[0].qkv[0].rows
    x = torch.arange(len(rows), dtype=torch.float32, device=rows.device).sin()
    got = x.new_empty(rows.shape[1])
    project(got, x, [Matrix(rows, None, None, 0.5, 0.75)], Scratch(rows.device, len(rows), 0))
    masked = x.where(x.abs() >= 0.5, 0).clamp(-0.75, 0.75)
    if not _error(got, (masked[:, None] * rows).sum(0)) <= _PRODUCT_TOLERANCE:
        raise ArithmeticError("its masked product is wrong")


def _seconds(step: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        step()[0, 0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)
