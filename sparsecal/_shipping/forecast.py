"""What `ship` will need, before it starts: memory, disk and time.

The constants are fitted to the runs in docs/measurements.md.
"""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from sparsecal._errors import InputError
from sparsecal._hf.quantization.quantize_model import size_of
from sparsecal._machine import free_memory
from sparsecal._model.batches import evaluating, forward
from sparsecal._report.ship_table import megabytes
from sparsecal._run.files import nearest_existing
from sparsecal._shipping.splits import (
    OWN_REPLY_TOKENS,
    Splits,
    lacks_reply,
    scored_count,
    shared_length,
    to_calibrate,
    token_count,
)

_SPARE_BYTES = 150e6  # the kernels, and what the allocator keeps
_COPIES_OF_LOGITS = 6  # in fp32, while a gradient is taken
# The work on one token, counted in plain forward passes.
_CALIBRATION_PASSES = 8.0  # histograms, gradients, the check of the allocation, and refining
_SCORING_PASSES = 2.5  # for each scheme, and beside one pass of the original
_OWN_REPLY_PASSES = 3.0
# Quantizing, timing, answering and writing take as long as a plain pass over this many tokens.
_OTHER_TOKENS = 9000
_MOST_PRODUCTS_A_SECOND = 3e11
_TRIAL_TOKENS = 256


class Needs(NamedTuple):
    """In bytes, beside what the process holds already."""

    working: float  # at any stage
    scoring: float  # beside one width's weights
    logits: float  # on disk

    def memory(self, size: float) -> float:
        return _SPARE_BYTES + max(self.working, self.scoring + size)


def needs_of(model: Any, parts: Splits) -> Needs:
    config, itemsize = model.config.get_text_config(), model.dtype.itemsize
    vocabulary, scheme = model.get_input_embeddings().weight.shape
    heads = getattr(config, "num_attention_heads", 1)
    shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
    cached = 2 * getattr(config, "num_hidden_layers", 1) * scheme * shared * itemsize  # a token
    scored = [*parts.search, *parts.confirmation]
    longest = max(map(token_count, scored)) + OWN_REPLY_TOKENS * lacks_reply(scored[0])
    calibrated = max(token_count(to_calibrate(own)) for own in parts.calibration)
    counts = [scored_count(model, own) for own in scored]
    return Needs(
        _COPIES_OF_LOGITS * 4 * vocabulary * calibrated,
        longest * (2 * cached + 64 * scheme) + 4 * vocabulary * (max(counts) + 4 * 128),
        sum(counts) * vocabulary * itemsize,
    )


def what_fits(needs: Needs, sizes: Mapping[str, int], kept: Path) -> dict[str, int]:
    """The widths that this machine has room to try, or an error if there is none."""
    memory, disk = free_memory(), shutil.disk_usage(nearest_existing(kept)).free
    fitting = {scheme: size for scheme, size in sizes.items() if needs.memory(size) <= memory}
    if not fitting:
        scheme = min(sizes, key=sizes.__getitem__)
        raise InputError(
            f"ship needs about {megabytes(needs.memory(sizes[scheme]))} more memory, even for "
            f"{scheme}, and {megabytes(memory)} is free: close other programs, or give shorter chats"
        )
    if (needed := needs.logits + sum(fitting.values()) + max(fitting.values())) > disk:
        raise InputError(
            f"ship needs about {megabytes(needed)} of disk at {kept}, and {megabytes(disk)} is "
            "free: try fewer --weights, or keep the --run elsewhere"
        )
    return fitting


class Forecast(NamedTuple):
    seconds: float
    memory: float  # the peak of the process's own, in bytes
    original: int  # the bytes of the original's weights, which are mapped from their files

    def __str__(self) -> str:
        minutes = self.seconds / 60
        span = f"{minutes:.0f} min" if minutes >= 2 else f"{self.seconds:.0f} s"
        said = f"this should take about {span} and {megabytes(self.memory)} of memory"
        if self.memory + self.original > _own_memory() + free_memory():
            said += ". It will take longer if the original's files do not stay cached beside that"
        return said


def _own_memory() -> int:
    """Linux tells mapped files apart. Elsewhere they count too."""
    held = psutil.Process().memory_info()
    return held.rss - getattr(held, "shared", 0)


def forecast(
    model: Any, parts: Splits, needs: Needs, sizes: Mapping[str, int], is_calibrated: bool
) -> Forecast:
    """From one timed pass. Scores that an earlier call has kept make the real time shorter."""
    memory = _own_memory() + needs.memory(max(sizes.values()))
    batches = list(map(to_calibrate, parts.calibration))
    ids = sorted(batches, key=token_count)[len(batches) // 2]["input_ids"][:, :_TRIAL_TOKENS]
    with evaluating(model):
        for own in (ids[:, :8], ids):  # the first compiles, and reads the weights from disk
            start = time.perf_counter()
            forward(model, {"input_ids": own, "use_cache": False})[0].flatten()[0].item()
    seconds_a_token = (time.perf_counter() - start) / ids.numel()

    scored = parts.search + parts.confirmation
    shared, reply = shared_length(model, scored), OWN_REPLY_TOKENS * lacks_reply(scored[0])
    # With several schemes, about two are scored in full. The others are soon out.
    passes = 1 + _SCORING_PASSES * min(len(sizes), 2) + (_OWN_REPLY_PASSES if reply else 0)
    tokens = passes * sum(token_count(sequence) - shared + reply for sequence in scored)
    if not is_calibrated:
        tokens += _CALIBRATION_PASSES * sum(token_count(batch) + reply for batch in batches)
    # Quantizing and decoding gain nothing from a GPU, or from a CPU's instructions for bf16.
    size = size_of(model)
    on_cpu = max(seconds_a_token, size / model.dtype.itemsize / _MOST_PRODUCTS_A_SECOND)
    return Forecast(tokens * seconds_a_token + _OTHER_TOKENS * on_cpu, memory, size)
