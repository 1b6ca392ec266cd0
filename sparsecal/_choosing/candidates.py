"""Finds, for each width of weights, the highest sparsity that keeps to the budget."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from sparsecal import __version__
from sparsecal._choosing.parts import Parts, digest
from sparsecal._model.batches import Progress
from sparsecal._run.budget import Budget, search
from sparsecal._run.files import write_json
from sparsecal._run.plan import PROMPT, Plan, make_plan
from sparsecal._run.run import Run
from sparsecal._run.scores import Evaluation
from sparsecal._scoring.sweep import score_runs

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
