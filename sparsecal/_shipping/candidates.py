"""Finds the highest sparsity within the budget for one width of weights, from a few scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sparsecal._run.scores import HIGHEST, Budget, Evaluation
from sparsecal._widths import WIDTHS

# (a part of the data, some targets) -> their scores
Scores = Callable[[str, Sequence[float]], list[Evaluation]]

# How many standard errors a KL must lie below the budget. The search takes the highest target that
# passes, so its own scores flatter that target, and it leaves more room.
_SEARCH_ERRORS, _CONFIRMATION_ERRORS = 2.0, 1.0
# What the masks add to the KL grows as a power of the sparsity. These are for a first guess.
_USUAL_POWER, _USUAL_TARGET, _USUAL_KL = 3.0, 0.25, 0.04
_MOST_FITS = 4
_NEAR = 1.15  # a fit is trusted within this factor of a target that was scored
_MOST_GAINED = 0.15  # sparsity, by weights that lose nothing. int8 has gained 0.07 on int4+4


class Candidate(NamedTuple):
    width: str
    target: float
    scores: Evaluation  # on data that played no part in choosing the target
    is_within: bool


def candidates(width: str, scores: Scores, budget: Budget) -> list[Candidate]:
    """The width with nothing masked and, if one keeps to the budget, at its highest target."""
    searching, confirming = (
        budget._replace(errors=n) for n in (_SEARCH_ERRORS, _CONFIRMATION_ERRORS)
    )
    (unmasked,) = scores("search", [0.0])
    # Otherwise its sparsity would be that of the few layers which have zeros by themselves.
    unmasked = replace(unmasked, sparsity=unmasked.overall_sparsity or 0.0)
    found = [Candidate(width, 0.0, unmasked, confirming.allows(unmasked))]
    target = _fitted(scores, searching, unmasked) if searching.allows(unmasked) else 0.0
    while target:
        (confirmed,) = scores("confirmation", [target])
        if confirming.allows(confirmed):
            return [*found, Candidate(width, target, confirmed, True)]
        lower = _crossing(
            {target: confirming.share_used(confirmed)}, confirming.share_used(unmasked)
        )
        target = _whole_percent(min(lower, target - 0.01))
    return found


def _fitted(scores: Scores, budget: Budget, unmasked: Evaluation) -> float:
    floor, shares = budget.share_used(unmasked), dict[float, float]()
    guess = _USUAL_TARGET * ((1 - floor) * (budget.kl or 0) / _USUAL_KL) ** (1 / _USUAL_POWER)
    wanted = sorted({_whole_percent(min(guess, 0.6) * each) or 0.01 for each in (0.9, 1.15)})
    for _ in range(_MOST_FITS):
        shares |= zip(wanted, map(budget.share_used, scores("search", wanted)), strict=True)
        target = _whole_percent(_crossing(shares, floor))
        if not target or any(1 / _NEAR <= target / each <= _NEAR for each in shares):
            break
        wanted = [target]
    return target


def _crossing(shares: Mapping[float, float], floor: float) -> float:
    """The target that uses the whole budget, by the two scored ones that come nearest to that.

    `shares` has each target's share of the budget, of which `floor` is the rounding's.
    """
    added = {at: max(share - floor, 1e-9) / max(1 - floor, 1e-9) for at, share in shares.items()}
    nearest, *others = sorted(added, key=lambda at: abs(math.log(added[at])))
    power = _USUAL_POWER
    if others and math.isfinite(added[others[0]]):
        power = math.log(added[others[0]] / added[nearest]) / math.log(others[0] / nearest)
    return nearest * min(max(added[nearest] ** (-1 / min(max(power, 1.5), 8)), 1 / 3), 3)


def _whole_percent(target: float) -> float:
    return max(math.floor(100 * min(target, HIGHEST) + 1e-6), 0) / 100


def cannot_win(width: str, found: Sequence[Candidate]) -> bool:
    """Whether it would read clearly more bytes than a candidate does, at any likely sparsity."""
    return any(
        WIDTHS[width].row_bits * (1 - each.target - _MOST_GAINED) > 1.1 * each.scores.bits_read  # type: ignore[index]
        for each in found
        if each.is_within and each.target and each.scores.bits_read
    )
