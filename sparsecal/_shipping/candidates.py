"""Finds the highest sparsity within the budget for one width of weights, from a few scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sparsecal._run.budget import Budget, search
from sparsecal._run.evaluation import Evaluation
from sparsecal._schemes import SCHEMES

# Scores one target on the split of the data that has this name.
Scores = Callable[[str, float], Evaluation]

# How many standard errors a KL must lie below the budget. The search takes the highest target that
# passes, so its own scores flatter that target, and it leaves more room.
_SEARCH_ERRORS, _CONFIRMATION_ERRORS = 2.0, 1.0
# What the masks add to the KL grows as a power of the sparsity. These are for a first guess.
_USUAL_POWER, _USUAL_TARGET, _USUAL_KL = 3.0, 0.25, 0.04
_ENOUGH = 0.88  # of the budget. A target that uses this much is within a point or two of the best
_MOST_GAINED = 0.15  # sparsity, by weights that lose nothing. int8 has gained 0.07 on int4+4


class Candidate(NamedTuple):
    scheme: str
    target: float
    scores: Evaluation  # on data that played no part in choosing the target
    is_within: bool


def candidates(scheme: str, scores: Scores, budget: Budget) -> list[Candidate]:
    """The width with nothing masked and, if one keeps to the budget, at its highest target."""
    searching, confirming = (
        budget._replace(errors=n) for n in (_SEARCH_ERRORS, _CONFIRMATION_ERRORS)
    )
    unmasked = scores("search", 0.0)
    # Otherwise its sparsity would be that of the few layers which have zeros by themselves.
    unmasked = replace(unmasked, sparsity=unmasked.overall_sparsity or 0.0)
    found = [Candidate(scheme, 0.0, unmasked, confirming.allows(unmasked))]
    if not searching.allows(unmasked):
        return found
    spare_kl = (1 - searching.fraction_used(unmasked)) * (budget.kl or 0)
    guess = min(_USUAL_TARGET * (spare_kl / _USUAL_KL) ** (1 / _USUAL_POWER), 0.6)
    best = search(partial(scores, "search"), searching, guess, enough=_ENOUGH).best
    tried, best = search(partial(scores, "confirmation"), confirming, best, best, _ENOUGH)
    return [*found, Candidate(scheme, best, tried[best], True)] if best else found


def cannot_win(scheme: str, found: Sequence[Candidate]) -> bool:
    """Whether it would read clearly more bytes than a candidate does, at any likely sparsity."""
    return any(
        SCHEMES[scheme].row_bits * (1 - each.target - _MOST_GAINED) > 1.1 * each.scores.bits_read  # type: ignore[index]
        for each in found
        if each.is_within and each.target and each.scores.bits_read
    )
