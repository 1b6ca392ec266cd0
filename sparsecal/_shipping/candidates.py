"""Finds the highest sparsity within the budget for one quantization scheme, from a few scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sparsecal._run.budget import Budget, search
from sparsecal._run.evaluation import Evaluation
from sparsecal._schemes import SCHEMES

# A KL must lie this many standard errors below the budget. The search takes the highest target
# that passes, which makes the search's own scores optimistic, so the search leaves more room.
_SEARCH_ERRORS, _CONFIRMATION_ERRORS = 2.0, 1.0
# The KL that masks add grows as a power of the sparsity. The search's first guess assumes this
# power, and that a sparsity of `_USUAL_TARGET` adds `_USUAL_KL`.
_USUAL_POWER, _USUAL_TARGET, _USUAL_KL = 3.0, 0.25, 0.04
# A search ends at a target that uses this fraction of the budget. Such a target is within one or
# two percentage points of the highest.
_CLOSE_ENOUGH = 0.88
# The most extra sparsity that a more precise scheme could afford within the same KL budget.
# Measured: 0.07 for int8 over int4+4.
_MAX_EXTRA_SPARSITY = 0.15


class Candidate(NamedTuple):
    """One form of the model that `ship` could export.

    Attributes:
        scheme: The name of the quantization scheme.
        target: The target sparsity. At 0, nothing is masked.
        scores: The scores on data that played no part in choosing the target.
        is_within_budget: Whether those scores are within the budget.
    """

    scheme: str
    target: float
    scores: Evaluation
    is_within_budget: bool


def find_candidates(
    scheme: str, score: Callable[[str, float], Evaluation], budget: Budget
) -> list[Candidate]:
    """Find the candidates of one quantization scheme.

    The search split gives the highest target within the budget. That target is then lowered until
    it is within the budget on the confirmation split too.

    Args:
        scheme: The name of the scheme.
        score: Takes the name of a split and a target sparsity, and scores the quantized model.
        budget: The KL budget.

    Returns:
        The unmasked candidate, followed by a masked one if any target is within the budget.
    """
    search_budget = budget._replace(errors=_SEARCH_ERRORS)
    final_budget = budget._replace(errors=_CONFIRMATION_ERRORS)
    scores = score("search", 0.0)
    # With nothing masked, `sparsity` would cover only the few layers that have zeros anyway.
    scores = replace(scores, sparsity=scores.overall_sparsity or 0.0)
    unmasked = Candidate(scheme, 0.0, scores, final_budget.allows(scores))
    if not search_budget.allows(scores):
        return [unmasked]
    spare_kl = (1 - search_budget.fraction_used(scores)) * (budget.kl or 0)
    guess = min(_USUAL_TARGET * (spare_kl / _USUAL_KL) ** (1 / _USUAL_POWER), 0.6)
    best = search(partial(score, "search"), search_budget, guess, enough=_CLOSE_ENOUGH).best
    # This search starts at the target that was just found, and goes no higher.
    tried, best = search(partial(score, "confirmation"), final_budget, best, best, _CLOSE_ENOUGH)
    return [unmasked, Candidate(scheme, best, tried[best], True)] if best else [unmasked]


def cannot_win(scheme: str, candidates: Sequence[Candidate]) -> bool:
    """Say whether a scheme is not worth trying, given the candidates that were found so far.

    It is not if, even at the highest sparsity that it might reach, it would read over 10% more
    bytes per token than a masked candidate within the budget does.
    """
    for _, target, scores, is_within_budget in candidates:
        if is_within_budget and target and scores.bits_read:
            bits_per_weight = SCHEMES[scheme].row_bits  # type: ignore[index]
            # The model's exact zeros put its sparsity above the target, under every scheme.
            highest = max(target, scores.overall_sparsity or 0) + _MAX_EXTRA_SPARSITY
            if bits_per_weight * (1 - highest) > 1.1 * scores.bits_read:
                return True
    return False
