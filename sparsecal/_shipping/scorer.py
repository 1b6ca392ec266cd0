"""Scores `ship`'s candidates against the original model, and stores the scores with the run.

The scores equal those of `evaluate` with a dense prompt, but take less work. The original's logits
are computed once for all candidates, and a prefix that all prompts share is prefilled once per
scoring.
"""

import json
import math
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsecal import __version__
from sparsecal._hf.acceleration.float_layers import float_weights_in
from sparsecal._hf.acceleration.generate_calls import causal_output
from sparsecal._hf.acceleration.shared_cache import fork
from sparsecal._hf.families import family_of
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._masking.resolve import Masking
from sparsecal._masking.score_sums import ScoreSums
from sparsecal._model.batches import Progress, evaluating
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.labels import split_prompt
from sparsecal._model.outputs import scored_tokens
from sparsecal._model.scopes import as_if_decoded
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.transformers_facts import cache_in, parameter_names
from sparsecal._run.evaluation import Evaluation
from sparsecal._run.files import write_json
from sparsecal._run.plan import PROMPT, Plan, make_plan
from sparsecal._run.run import Run
from sparsecal._shipping.spill import on_disk
from sparsecal._shipping.splits import Sample, Splits, digest, shared_prefix_length

# This file in the run's folder lets a later call of `ship` reuse the scores.
_SCORES_FILE = "scores_of_ship.json"


def _forward(model: Any, ids: Tensor, cache: Any, **options: Any) -> Any:
    """Call the model on `ids` [1, tokens], which follow a KV cache that is left unchanged."""
    if cache is not None:
        _, cache_argument = causal_output()
        options[cache_argument] = fork(cache)
    # Upcasting speeds up 16-bit matmuls but slows every other operator a little, so a model whose
    # layers are all quantized runs without it.
    has_float_layers = any(map(float_weights_in, model.modules()))
    with upcasting(model) if has_float_layers else nullcontext():
        return model(ids.to(model.device), **options)


def _prefill(model: Any, ids: Tensor, cache: Any = None) -> Any:
    """Return a KV cache that holds the tokens of `cache`, followed by `ids` [1, tokens]."""
    if not ids.numel():
        return cache
    return cache_in(_forward(model, ids, cache, use_cache=True, logits_to_keep=1))


def _logits(model: Any, ids: Tensor, is_scored: Tensor, cache: Any) -> Tensor:
    """Return the logits [scored tokens, vocabulary] where `is_scored` [1, tokens] is True."""
    positions, use_cache = is_scored[0].nonzero()[:, 0].to(model.device), cache is not None
    if "logits_to_keep" in parameter_names(model):
        return _forward(model, ids, cache, use_cache=use_cache, logits_to_keep=positions).logits[0]
    return _forward(model, ids, cache, use_cache=use_cache).logits[0, positions]


def _is_finite(scores: Evaluation) -> bool:
    return all(math.isfinite(value) for value in vars(scores).values() if isinstance(value, float))


class Scorer:
    """Scores quantized, masked copies of one model, and computes no score twice.

    Args:
        original: The dense model that the copies are compared with.
        run: The calibration that gives the thresholds.
        folder: The run's folder. It gets the scores, and temporary files of the original's logits.
        splits: The data to score on.
        progress: Shows the progress of each scoring.
    """

    def __init__(self, original: Any, run: Run, folder: Path, splits: Splits, progress: Progress):
        self._original, self._run, self._splits, self._progress = original, run, splits, progress
        self._path = folder / _SCORES_FILE
        # These are the original's logits, by the `id` of their sample.
        self._dense_logits: dict[int, Tensor] = {}
        self._scores: dict[str, Evaluation] = {}
        # If the file is missing or damaged, the scores are computed again.
        with suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(self._path.read_bytes())
            self._scores = {key: Evaluation(**fields) for key, fields in stored.items()}

    def plan(self, target: float) -> Plan:
        """Return the run's thresholds for a target sparsity, as a plan that keeps prompts dense."""
        return make_plan(self._run.with_sparsity(target), dense_prefix=PROMPT)

    def scores(self, model: Any, quantization: str, split: str, target: float) -> Evaluation:
        """Score a model at a target sparsity, or return the stored scores.

        Args:
            model: A quantized copy of the original, without masks.
            quantization: A label that says how the model is quantized. It is part of the key under
                which the scores are stored.
            split: "search" or "confirmation".
            target: The target sparsity.

        Returns:
            The scores against the original, without the sparsity of each layer.
        """
        samples = getattr(self._splits, split)
        key = f"{__version__} {digest(samples)} {quantization} {target}"
        if key not in self._scores:
            stage = "searching" if split == "search" else "confirming"
            scores = self._compute_scores(
                model, target, samples, f"{stage}: {quantization} at {target:.2f}"
            )
            self._scores[key] = replace(scores, layer_sparsity={})
            # JSON cannot hold a score that is not finite, so a later call computes that one again.
            stored = {name: asdict(row) for name, row in self._scores.items() if _is_finite(row)}
            write_json(self._path, stored)
        return self._scores[key]

    def _compute_scores(
        self, model: Any, target: float, samples: list[Sample], label: str
    ) -> Evaluation:
        """Compute the scores at one target, in one sweep over the samples."""
        hook_points, tracker = find_hook_points(model), TokenTracker(model, PROMPT)
        masking = Masking.of(self.plan(target), hook_points)
        sums = ScoreSums(masking.masks, hook_points)
        # `prefix_cache` takes a model, and prefills the shared prefix only at its first call.
        prefix = shared_prefix_length(model, samples)
        prefix_cache = lru_cache(partial(_prefill, ids=samples[0]["input_ids"][:, :prefix]))
        with evaluating(model), evaluating(self._original):
            for sample in self._progress(samples, label):
                ids, replay = sample["input_ids"], split_prompt(model, sample)
                # Only the shape of the logits matters for finding the scored positions.
                no_logits = torch.empty(*ids.shape, 0)
                scored: Any = scored_tokens(model, sample, no_logits).among(replay.scorable)
                if id(sample) not in self._dense_logits:
                    after_prefix = ids[:, prefix:], scored.kept[:, prefix:]
                    logits = _logits(self._original, *after_prefix, prefix_cache(self._original))
                    self._dense_logits[id(sample)] = on_disk(logits.cpu(), self._path.parent)
                dense = self._dense_logits[id(sample)].to(model.device)
                # The prompt is prefilled by a call of its own, which is faster than masking it.
                # That needs a family whose kind of KV cache is known.
                start = int(scored.kept[0].int().argmax()) if family_of(model) else 0
                with masking.applied(model) as masks, masks.tokens.all_dense():
                    cache = _prefill(model, ids[:, prefix:start], prefix_cache(model))
                # The sparsity is counted only at the scored positions.
                tracker.scored_tokens = is_scored = scored.kept[:, start:].to(model.device)
                with (
                    masking.applied(model),
                    AttachedHooks(tracker, sums.counters),
                    as_if_decoded(replay.decoded[:, start:]),
                ):
                    sparse = _logits(model, ids[:, start:], is_scored, cache)
                sums.add_sequence(dense, sparse, scored.targets[scored.kept].to(model.device))
        return sums.evaluation(None)
