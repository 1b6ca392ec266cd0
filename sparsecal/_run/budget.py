"""Defines a budget for the loss of quality, and searches for the highest sparsity within it."""

import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

from sparsecal._errors import InputError
from sparsecal._run.evaluation import Evaluation

# The search stops here by default, since hardly any model is usable at a higher sparsity.
_MAX_SPARSITY = 0.95
# The logarithm of the loss grows by about this much for each percentage point of sparsity. The
# search assumes this slope until it has two scores from which to measure the real one.
_TYPICAL_SLOPE = 0.09
# Once it has this many scores, the search stops extrapolating and bisects, which always converges.
_MAX_GUESSES = 5


class Budget(NamedTuple):
    """Limits on how much worse a masked model may be than the dense one.

    Attributes:
        kl: The highest mean KL divergence, or None for no limit.
        ppl_increase: The highest relative increase in perplexity, or None for no limit.
        errors: How many standard errors are added to a measured KL, as a margin of safety.
    """

    kl: float | None
    ppl_increase: float | None = None
    errors: float = 0.0

    def fraction_used(self, scores: Evaluation) -> float:
        """Compute how much of the budget a masked model uses.

        Args:
            scores: The masked model's scores.

        Returns:
            The largest ratio of a score to its limit. It is infinite if a score is not finite.

        Raises:
            InputError: If the model lacks a score that the budget limits.
        """
        fractions = []
        if self.ppl_increase is not None:
            if scores.perplexity is None or scores.dense_perplexity is None:
                raise InputError("a budget for the perplexity needs a model that has one")
            fractions.append((scores.perplexity / scores.dense_perplexity - 1) / self.ppl_increase)
        if self.kl is not None:
            if scores.kl is None:
                raise InputError(
                    "a budget for the KL needs a language model or a classifier: for this model, "
                    "score some sparsities and choose by the cosine"
                )
            fractions.append((scores.kl + self.errors * (scores.kl_stderr or 0)) / self.kl)
        return math.inf if any(map(math.isnan, fractions)) else max(fractions)

    def allows(self, scores: Evaluation) -> bool:
        """Say whether a masked model's scores are within every limit."""
        return self.fraction_used(scores) <= 1

    def __str__(self) -> str:
        limits = [f"{100 * self.ppl_increase:g}% more perplexity"] if self.ppl_increase else []
        if self.kl:
            limits.append(f"a KL of {self.kl:g}")
        return " and ".join(limits)


def make_budget(max_kl: float | None, max_ppl_increase: float | None = None) -> Budget | None:
    """Make a budget from a user's arguments.

    Args:
        max_kl: The highest mean KL divergence, or None.
        max_ppl_increase: The highest relative increase in perplexity, or None.

    Returns:
        The budget, or None if the user set neither limit.

    Raises:
        InputError: If a limit is not a positive, finite number.
    """
    for argument, limit in (("max_kl", max_kl), ("max_ppl_increase", max_ppl_increase)):
        if limit is not None and not (isinstance(limit, Real) and 0 < limit < math.inf):
            names = f"{argument} (--{argument.replace('_', '-')})"
            raise InputError(f"{names} must be a number above 0, such as 0.05, not {limit!r}")
    return None if max_kl is None and max_ppl_increase is None else Budget(max_kl, max_ppl_increase)


class SearchResult(NamedTuple):
    """What `search` returns.

    Attributes:
        tried: The scores of each target sparsity that was tried, from the lowest target up.
        best: The highest target within the budget. It is 0 if even 1% costs too much.
    """

    tried: dict[float, Evaluation]
    best: float


def search(
    score: Callable[[float], Evaluation],
    budget: Budget,
    first: float = 0.3,
    most: float = _MAX_SPARSITY,
    enough: float = 1.0,
) -> SearchResult:
    """Find the highest sparsity within a budget, in whole percent. This takes about four scores.

    The loss grows about exponentially with the sparsity. So each guess follows a straight line
    through the logarithms of the last two losses.

    Args:
        score: Scores the model at a target sparsity.
        budget: The limits on the scores.
        first: The first target to try.
        most: The highest target to try.
        enough: The search ends early at a target that is within the budget and uses more than
            this fraction of it.

    Returns:
        The scores of all the targets that were tried, and the best target.
    """
    tried: dict[int, Evaluation] = {}
    points = []
    # These are percentages. `low` is known to be within the budget, and `high` is ruled out.
    low, high, guess = 0, round(100 * most) + 1, round(100 * first)
    while high - low > 1:
        percent = min(max(guess, low + 1), high - 1)
        tried[percent] = score(percent / 100)
        used = budget.fraction_used(tried[percent])
        low, high = (percent, high) if used <= 1 else (low, percent)
        if enough < used <= 1:
            break
        points.append((percent, used))
        crossing = _estimate_crossing(points[-2:]) if len(tried) < _MAX_GUESSES else None
        guess = (low + high) // 2 if crossing is None else math.floor(crossing)
    return SearchResult({percent / 100: tried[percent] for percent in sorted(tried)}, low / 100)


def _estimate_crossing(points: list[tuple[int, float]]) -> float | None:
    """Estimate the sparsity, in percent, at which the budget is used up exactly.

    Args:
        points: One or two pairs of a sparsity in percent and the fraction of the budget it uses.

    Returns:
        The estimate, or None if the points do not lie on a rising exponential.
    """
    if not all(0 < used < math.inf for _, used in points):
        return None
    (previous, previous_used), (last, used) = points[0], points[-1]
    slope = _TYPICAL_SLOPE
    if last != previous:
        slope = math.log(used / previous_used) / (last - previous)
    return last - math.log(used) / slope if slope > 0 else None
