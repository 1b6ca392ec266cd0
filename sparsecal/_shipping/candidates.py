"""Divides the data, and finds the highest sparsity within the budget for each width of weights."""

import hashlib
import json
import random
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparsecal import __version__
from sparsecal._errors import InputError, warn
from sparsecal._masking.score import score_runs
from sparsecal._model.batches import (
    Batch,
    Progress,
    check_batches,
    is_plain_text,
    replay_of,
    sequences_of,
    token_ids,
)
from sparsecal._model.scopes import IGNORED_LABEL
from sparsecal._run.files import write_json
from sparsecal._run.plan import PROMPT, Plan, make_plan
from sparsecal._run.run import Run
from sparsecal._run.scores import Budget, Evaluation, search

Sequences = list[dict[str, Any]]

_FEW_TOKENS, _FEW_SEQUENCES = 1000, 8  # scored in one part: with fewer, its error is a guess


class Parts(NamedTuple):
    calibration: Sequences
    search: Sequences
    confirmation: Sequences


def _sequences(batch: Batch) -> Iterable[dict[str, Any]]:
    given = batch if isinstance(batch, Mapping) else {"input_ids": _ids_of(batch)}
    if not is_plain_text(given):
        raise InputError("ship takes batches of token ids [batch, tokens], or mappings with those")
    for own in sequences_of(given):
        kept = {
            name: own[name].cpu() for name in ("input_ids", "labels") if own.get(name) is not None
        }
        yield kept | {"use_cache": False}


def _ids_of(batch: Any) -> Tensor | None:
    return token_ids(batch) if isinstance(batch, Tensor | tuple | list) and len(batch) else None


def digest(sequences: Sequences) -> str:
    values = [
        [each.tolist() for each in own.values() if isinstance(each, Tensor)] for own in sequences
    ]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def divide(model: nn.Module, batches: Iterable[Batch], tokens: int) -> Parts:
    """A random choice of about so many tokens in all. No sequence is in two parts."""
    check_batches(batches)
    distinct = {
        tuple(own["input_ids"][0].tolist()): own
        for batch in batches
        for own in _sequences(batch)
        if own["input_ids"].shape[1] > 1
        and ("labels" not in own or (own["labels"][:, 1:] != IGNORED_LABEL).any())
    }
    if len(distinct) < 2 * len(Parts._fields):
        raise InputError(
            f"the data has {len(distinct)} different sequences with something to score, and ship "
            "needs at least 6: two each to calibrate, to search and to confirm on"
        )
    parts, sizes = Parts([], [], []), [0, 0, 0]
    for own in random.Random(0).sample(list(distinct.values()), len(distinct)):
        if sum(sizes) >= tokens and min(map(len, parts)) >= 2:
            break
        smallest = min(range(3), key=lambda at: (min(len(parts[at]), 2), sizes[at]))
        parts[smallest].append(own)
        sizes[smallest] += own["input_ids"].numel()
    _warn_if_few(model, parts)
    return parts


def _warn_if_few(model: nn.Module, parts: Parts) -> None:
    held_back = parts.search, parts.confirmation
    tokens = min(
        sum(int(replay_of(model, own).decoded.sum()) for own in each) for each in held_back
    )
    if tokens < _FEW_TOKENS or min(map(len, held_back)) < _FEW_SEQUENCES:
        warn(
            f"too few tokens to tell whether the budget holds on other text: a held-back part has "
            f"{tokens:,} to score in {min(map(len, held_back))} sequences, and should have "
            f"{_FEW_TOKENS:,} in {_FEW_SEQUENCES}. Give more data"
        )


def prompt_of(model: nn.Module, sequence: dict[str, Any]) -> Tensor:
    """The ids before its first reply, or else its first half."""
    first = int(replay_of(model, sequence).decoded[0].int().argmax())
    return sequence["input_ids"][:, : max(first, 1)]


# How many standard errors a KL must lie below the budget. The search takes the highest target that
# passes, so its own scores flatter that target, and it leaves more room.
_SEARCH_ERRORS, _CONFIRMATION_ERRORS = 2.0, 1.0
_KEPT_SCORES = "scores_of_ship.json"


class Candidate(NamedTuple):
    width: str
    target: float
    scores: Evaluation  # on the part of the data that confirms
    is_within: bool


class Scorer:
    """Scores a run's targets, and keeps each score in the run's folder as soon as it has it."""

    def __init__(self, original: Any, run: Run, folder: Path, parts: Parts, progress: Progress):
        self._original, self._run, self._parts, self._progress = original, run, parts, progress
        self._dense: dict[str, list[Any]] = {"search": [], "confirmation": []}
        self._path = folder / _KEPT_SCORES
        self._kept: dict[str, Evaluation] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):  # they are made again
            stored = json.loads(self._path.read_bytes())
            self._kept = {key: Evaluation(**each) for key, each in stored.items()}

    def plan(self, target: float) -> Plan:
        return make_plan(self._run.with_sparsity(target), dense_prefix=PROMPT)

    def score(self, model: Any, width: str, part: str, target: float) -> Evaluation:
        sequences = getattr(self._parts, part)
        key = f"{__version__} {digest(sequences)} {width} {target}"
        if key not in self._kept:
            doing = "searching" if part == "search" else "confirming"
            (scores,) = score_runs(
                model,
                [self._run.with_sparsity(target)],
                self._progress(sequences, f"{doing}: {width} at {target:.2f}"),
                reference=self._original,
                dense_outputs=self._dense[part],
                dense_prefix=PROMPT,
            )
            self._kept[key] = replace(scores, layer_sparsity={})
            with suppress(ValueError):  # JSON has no place for a score that is not finite
                write_json(self._path, {key: asdict(each) for key, each in self._kept.items()})
        return self._kept[key]

    def candidates(self, model: Any, width: str, budget: Budget) -> list[Candidate]:
        """The width with nothing masked and, if one keeps to the budget, at its highest target."""
        confirming = budget._replace(errors=_CONFIRMATION_ERRORS)

        def confirmed(target: float) -> Evaluation:
            return self.score(model, width, "confirmation", target)

        found = [Candidate(width, 0.0, confirmed(0.0), confirming.allows(confirmed(0.0)))]
        if found[0].is_within:
            searching = budget._replace(errors=_SEARCH_ERRORS)
            best = search(lambda at: self.score(model, width, "search", at), searching).best
            # It goes lower only if this part does not bear the choice out.
            if best := search(confirmed, confirming, first=best, most=best).best:
                found.append(Candidate(width, best, confirmed(best), True))
        return found

    def forget_dense_outputs(self) -> None:
        for outputs in self._dense.values():
            outputs.clear()
