"""Tries a GPU's step before it is trusted: it must be right, and faster than the dense model."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sparsecal._decode.cache import Slots
from sparsecal._decode.llama import Decoder, NotCoveredError
from sparsecal._decode.packed import rounded_copy
from sparsecal._transformers.caches import causal_output

_PROMPT = 70  # tokens: more than attention loads at once
# The step keeps its activations in fp32 where the model rounds them to 16 bits, so the two differ
# by a few percent. A broken kernel is off by about 1.
_MODEL_TOLERANCE, _PRODUCT_TOLERANCE = 0.15, 1e-3


def start_gpu_step(model: Any, decoder: Decoder) -> Callable[[int, int, Slots, bool], Tensor]:
    """The step for this model, or a NotCoveredError that says why it cannot be used."""
    try:
        from sparsecal._decode.gpu_step import GpuStep  # late, since Triton may be missing

        step = GpuStep(decoder)
        _check_mask(decoder)
        _check_against_dense(step, model, decoder)
    except Exception as error:  # Triton and CUDA have many kinds
        reason = " ".join(str(error).split())[-300:]
        raise NotCoveredError(f"the GPU step failed its trial: {reason}") from error
    return step


def _require_close(got: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    if not (got.float() - expected.float()).norm() <= tolerance * expected.float().norm():
        raise ArithmeticError(f"its {what} wrong")


def _check_mask(decoder: Decoder) -> None:
    """On one product, since in a whole model rounding moves some inputs across their thresholds."""
    from sparsecal._kernels.cuda.step import Matrix, Scratch, project

    rows = decoder.blocks[0].layers[0].rows
    x = torch.arange(len(rows), dtype=torch.float32, device=rows.device).sin()
    got = x.new_empty(rows.shape[1])
    project(got, x, [Matrix(rows, None, None, 0.5, 0.75)], Scratch(rows.device, len(rows), 0))
    masked = x.where(x.abs() >= 0.5, 0).clamp(-0.75, 0.75)
    _require_close(got, (masked[:, None] * rows).sum(0), _PRODUCT_TOLERANCE, "masked product is")


def _check_against_dense(step: Callable[..., Tensor], model: Any, decoder: Decoder) -> None:
    dense, cache = rounded_copy(model, None).eval(), DynamicCache(config=model.config)
    for module in dense.modules():  # a loaded model's copy has masks, which its hooks apply
        module._forward_pre_hooks.clear()
        module._forward_hooks.clear()
    ids = torch.arange(_PROMPT + 1, device=decoder.device)[None] * 7 % decoder.vocabulary
    token = int(ids[0, -1])

    def dense_step(ids: Tensor) -> Tensor:
        arguments = {"use_cache": True, causal_output()[1]: cache}
        return dense.forward(ids, **arguments).logits  # runs no hook

    dense_step(ids[:, :-1])
    slots = Slots(cache.layers, decoder)
    expected = dense_step(ids[:, -1:])
    _require_close(step(token, _PROMPT, slots, True), expected, _MODEL_TOLERANCE, "logits are")
    ours = _seconds(lambda: step(token, _PROMPT, slots, False))
    if ours > (theirs := _seconds(lambda: dense_step(ids[:, -1:]))):
        raise TimeoutError(f"it takes {ours / theirs:.1f} times as long as the dense model")


def _seconds(step: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        step()[0, 0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)
