"""Estimates the memory, disk space and time that `ship` will need, before the work starts.

The constants are fitted to the runs in docs/measurements.md.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from sparsecal._errors import InputError
from sparsecal._hf.quantization.quantize_model import weight_bytes
from sparsecal._machine import free_memory
from sparsecal._model.batches import evaluating, forward
from sparsecal._progress import note
from sparsecal._report.ship_table import megabytes
from sparsecal._run.files import nearest_existing
from sparsecal._shipping.splits import (
    Splits,
    calibration_batch,
    pending_reply_tokens,
    scored_token_count,
    shared_prefix_length,
    token_count,
)

# This covers the compiled kernels, and freed memory that the allocator keeps.
_OVERHEAD_BYTES = 150e6
# Taking a gradient holds this many fp32 copies of the logits.
_COPIES_OF_LOGITS = 6

# The next three costs are per token, in units of one plain forward call on that token.
# Calibration covers the histograms, the gradients, the check of the allocation, and refining.
_CALIBRATION_COST = 11.0
# Scoring costs this much for each scheme, beside one forward call of the original.
_SCORING_COST = 3.4
# This is added if the original generates its own replies.
_OWN_REPLY_COST = 4.0
# Quantizing, timing, answering and writing take as long as a forward call on this many tokens.
_FIXED_COST_TOKENS = 12000
# Those stages gain nothing from a GPU, or from a CPU's instructions for bf16, so they are assumed
# to do at most this many multiplications per second.
_MAX_MULTIPLIES_PER_SECOND = 1.3e11
# The timed forward call has at most this many tokens, so that the forecast itself is quick.
_TIMED_TOKENS = 256


class Needs(NamedTuple):
    """The bytes that `ship` needs, beyond what the process holds already.

    Attributes:
        calibration: The peak memory of calibration.
        scoring: The peak memory of scoring, without the quantized weights.
        logits: The disk space for the original's logits.
    """

    calibration: float
    scoring: float
    logits: float

    def memory(self, scheme_bytes: float) -> float:
        """Return the peak memory over all stages, for a scheme whose weights have this size."""
        return _OVERHEAD_BYTES + max(self.calibration, self.scoring + scheme_bytes)


def estimate_needs(model: Any, splits: Splits) -> Needs:
    """Estimate the memory and disk space from the model's shapes and the data's lengths."""
    config, itemsize = model.config.get_text_config(), model.dtype.itemsize
    vocabulary, hidden_size = model.get_input_embeddings().weight.shape
    heads = getattr(config, "num_attention_heads", 1)
    kv_size = hidden_size * (getattr(config, "num_key_value_heads", None) or heads) / heads
    cache_bytes_per_token = 2 * getattr(config, "num_hidden_layers", 1) * kv_size * itemsize
    scored = splits.search + splits.confirmation
    longest_scored = max(map(token_count, scored)) + pending_reply_tokens(scored[0])
    longest_batch = max(token_count(calibration_batch(sample)) for sample in splits.calibration)
    counts = [scored_token_count(model, sample) for sample in scored]
    # Scoring holds two KV caches and one block's activations. It also holds one sequence's logits,
    # and four fp32 temporaries of 128 tokens each while it computes the KL.
    activation_bytes = longest_scored * (2 * cache_bytes_per_token + 64 * hidden_size)
    return Needs(
        calibration=_COPIES_OF_LOGITS * 4 * vocabulary * longest_batch,
        scoring=activation_bytes + 4 * vocabulary * (max(counts) + 4 * 128),
        logits=sum(counts) * vocabulary * itemsize,
    )


def schemes_that_fit(needs: Needs, sizes: Mapping[str, int], folder: Path) -> dict[str, int]:
    """Leave out the quantization schemes for which this machine has too little free memory.

    Args:
        needs: What `estimate_needs` returned.
        sizes: The bytes of the weights under each scheme.
        folder: A folder, which need not exist yet, on the disk that gets the temporary files.

    Returns:
        The entries of `sizes` that fit.

    Raises:
        InputError: If no scheme fits in memory, or if those that do fit overflow the disk.
    """
    memory, disk = free_memory(), shutil.disk_usage(nearest_existing(folder)).free
    fitting = {scheme: size for scheme, size in sizes.items() if needs.memory(size) <= memory}
    if not fitting:
        scheme = min(sizes, key=sizes.__getitem__)
        raise InputError(
            f"ship needs about {megabytes(needs.memory(sizes[scheme]))} more memory, even for "
            f"{scheme}, and {megabytes(memory)} is free: close other programs, or use shorter chats"
        )
    # The disk holds the original's logits, the weights of every scheme, and the export.
    if (needed := needs.logits + sum(fitting.values()) + max(fitting.values())) > disk:
        raise InputError(
            f"ship needs about {megabytes(needed)} of disk at {folder}, and {megabytes(disk)} is "
            "free: try fewer --weights, or keep the --run elsewhere"
        )
    if too_large := sizes.keys() - fitting.keys():
        note(f"left out because too little memory is free: {', '.join(sorted(too_large))}")
    return fitting


class Forecast(NamedTuple):
    """The expected cost of a call of `ship`. Its `str` is the note that the user sees.

    Attributes:
        seconds: The total time.
        memory: The peak of the process's private memory, in bytes.
        original_bytes: The size of the original's weights, which are mapped from their files.
    """

    seconds: float
    memory: float
    original_bytes: int

    def __str__(self) -> str:
        minutes = self.seconds / 60
        duration = f"{minutes:.0f} min" if minutes >= 2 else f"{self.seconds:.0f} s"
        text = f"this should take about {duration} and {megabytes(self.memory)} of memory"
        if self.memory + self.original_bytes > _private_memory() + free_memory():
            text += ". It will take longer if the original's files do not stay in the page cache"
        return text


def _private_memory() -> int:
    """Return the bytes that this process holds. Only on Linux are mapped files left out."""
    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def forecast(
    model: Any, splits: Splits, needs: Needs, sizes: Mapping[str, int], is_calibrated: bool
) -> Forecast:
    """Forecast the time of `ship` from one timed forward call, and its peak memory.

    The real time is shorter if an earlier call has stored some of the scores.

    Args:
        model: The model that will calibrate and score, on the device where it will do so.
        splits: The data.
        needs: What `estimate_needs` returned.
        sizes: The bytes of the weights under each scheme that will be tried.
        is_calibrated: Whether an earlier call has finished the calibration.
    """
    memory = _private_memory() + needs.memory(max(sizes.values()))
    batches = sorted(map(calibration_batch, splits.calibration), key=token_count)
    ids = batches[len(batches) // 2]["input_ids"][:, :_TIMED_TOKENS]
    with evaluating(model):
        # Only the second call counts. The first compiles kernels, and reads the weights from disk.
        for inputs in (ids[:, :8], ids):
            start = perf_counter()
            # Reading a value of the output waits for a GPU to finish.
            forward(model, {"input_ids": inputs, "use_cache": False})[0].flatten()[0].item()
    seconds_per_token = (perf_counter() - start) / ids.numel()

    scored = splits.search + splits.confirmation
    prefix, reply = shared_prefix_length(model, scored), pending_reply_tokens(scored[0])
    # Of several schemes, about two are scored in full. The others are soon ruled out.
    cost = 1 + _SCORING_COST * min(len(sizes), 2) + (_OWN_REPLY_COST if reply else 0)
    tokens = cost * sum(token_count(sample) - prefix + reply for sample in scored)
    if not is_calibrated:
        tokens += _CALIBRATION_COST * sum(token_count(batch) + reply for batch in batches)
    size = weight_bytes(model)
    min_seconds_per_token = size / model.dtype.itemsize / _MAX_MULTIPLIES_PER_SECOND
    fixed_seconds = _FIXED_COST_TOKENS * max(seconds_per_token, min_seconds_per_token)
    return Forecast(tokens * seconds_per_token + fixed_seconds, memory, size)
