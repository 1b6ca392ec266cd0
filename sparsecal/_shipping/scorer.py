"""Scores a width at several sparsities in one pass, and keeps the scores with the run."""

import copy
import json
import math
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsecal import __version__
from sparsecal._hf.acceleration.float_layers import weights_in
from sparsecal._hf.acceleration.generate_calls import causal_output
from sparsecal._hf.families import family_of
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._masking.resolve import Masking
from sparsecal._masking.score_sums import ScoreSums
from sparsecal._model.batches import Progress, evaluating
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.labels import replay_of
from sparsecal._model.outputs import scored_tokens
from sparsecal._model.scopes import as_if_decoded
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.transformers_facts import cache_in, parameter_names
from sparsecal._run.evaluation import Evaluation
from sparsecal._run.files import write_json
from sparsecal._run.plan import PROMPT, Plan, make_plan
from sparsecal._run.run import Run
from sparsecal._shipping.spill import on_disk
from sparsecal._shipping.splits import Sequence, Splits, digest, shared_length

_KEPT_SCORES = "scores_of_ship.json"


def _call(model: Any, ids: Tensor, cache: Any, **options: Any) -> Any:
    """The cache is left as it is: a layer grows into new tensors, so a copy can share the old."""
    if cache is not None:
        options[causal_output()[1]] = twin = copy.copy(cache)
        twin.layers = list(map(copy.copy, cache.layers))
    with _fast(model):
        return model(ids.to(model.device), **options)


def _extended(model: Any, ids: Tensor, cache: Any = None) -> Any:
    """A cache with these further tokens of a prompt."""
    return (
        cache_in(_call(model, ids, cache, use_cache=True, logits_to_keep=1))
        if ids.numel()
        else cache
    )


def _logits(model: Any, ids: Tensor, kept: Tensor, cache: Any) -> Tensor:
    """[kept tokens, vocabulary]. `kept` is [1, tokens]."""
    places, use_cache = kept[0].nonzero()[:, 0].to(model.device), cache is not None
    if "logits_to_keep" in parameter_names(model):
        return _call(model, ids, cache, use_cache=use_cache, logits_to_keep=places).logits[0]
    return _call(model, ids, cache, use_cache=use_cache).logits[0, places]


def _fast(model: Any) -> AbstractContextManager[Any]:
    """Widening slows every other operator a little, so a model that is all rounded goes without."""
    return upcasting(model) if any(map(weights_in, model.modules())) else nullcontext()


def _is_finite(scores: dict[str, Any]) -> bool:
    return all(math.isfinite(value) for value in scores.values() if isinstance(value, float))


class Scorer:
    def __init__(self, original: Any, run: Run, folder: Path, parts: Splits, progress: Progress):
        self._original, self._run, self._parts, self._progress = original, run, parts, progress
        self._path = folder / _KEPT_SCORES
        self._dense: dict[int, Tensor] = {}  # the original's logits, by the id of their sequence
        self._kept: dict[str, Evaluation] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):  # they are made again
            stored = json.loads(self._path.read_bytes())
            self._kept = {key: Evaluation(**each) for key, each in stored.items()}

    def plan(self, target: float) -> Plan:
        return make_plan(self._run.with_sparsity(target), dense_prefix=PROMPT)

    def scores(self, model: Any, name: str, part: str, target: float) -> Evaluation:
        """`name` says how the model is rounded. No score is worked out twice."""
        sequences = getattr(self._parts, part)
        if (key := f"{__version__} {digest(sequences)} {name} {target}") not in self._kept:
            label = f"{'searching' if part == 'search' else 'confirming'}: {name} at {target:.2f}"
            self._kept[key] = replace(
                self._pass(model, target, sequences, label), layer_sparsity={}
            )
            stored = {key: asdict(scores) for key, scores in self._kept.items()}
            # JSON has no place for a score that is not finite, so that one is worked out again.
            write_json(self._path, {key: s for key, s in stored.items() if _is_finite(s)})
        return self._kept[key]

    def _pass(self, model: Any, target: float, sequences: list[Sequence], label: str) -> Evaluation:
        hook_points, counting = find_hook_points(model), TokenTracker(model, PROMPT)
        masking = Masking.of(self.plan(target), hook_points)
        sums = ScoreSums(masking.masks, hook_points)
        shared = shared_length(model, sequences)  # tokens that are passed once for all sequences
        opening = lru_cache(partial(_extended, ids=sequences[0]["input_ids"][:, :shared]))
        with evaluating(model), evaluating(self._original):
            for sequence in self._progress(sequences, label):
                ids, (decoded, counted) = sequence["input_ids"], replay_of(model, sequence)
                scored: Any = scored_tokens(model, sequence, torch.empty(*ids.shape, 0)).among(
                    counted
                )
                if id(sequence) not in self._dense:
                    rest = ids[:, shared:], scored.kept[:, shared:]
                    logits = _logits(self._original, *rest, opening(self._original))
                    self._dense[id(sequence)] = on_disk(logits.cpu(), self._path.parent)
                dense = self._dense[id(sequence)].to(model.device)
                # The prompt is dense at every sparsity, so it is passed once, into a cache.
                start = int(scored.kept[0].int().argmax()) if family_of(model) else 0
                cache = _extended(model, ids[:, shared:start], opening(model))
                counting.only = kept = scored.kept[:, start:].to(model.device)
                with (
                    masking.applied(model),
                    AttachedHooks(counting, sums.counters),
                    as_if_decoded(decoded[:, start:]),
                ):
                    sparse = _logits(model, ids[:, start:], kept, cache)
                sums.add_sequence(dense, sparse, scored.targets[scored.kept].to(model.device))
        return sums.evaluation(None)
