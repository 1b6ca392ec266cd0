"""A budget for the loss of quality, and the search for the highest sparsity within it."""

import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

from sparsecal._errors import InputError
from sparsecal._run.evaluation import Evaluation

HIGHEST = 0.95
_GROWTH = 0.09  # of the logarithm of a loss, for each point of sparsity: a first guess
_GUESSES = 5  # after which the search bisects


class Budget(NamedTuple):
    """None is no limit."""

    kl: float | None
    ppl_increase: float | None = None
    errors: float = 0.0  # how many of its standard errors are added to a KL

    def fraction_used(self, scores: Evaluation) -> float:
        """Of the limit that is nearest. It is infinite for a score that is not finite."""
        shares = []
        if self.ppl_increase is not None:
            if scores.perplexity is None or scores.dense_perplexity is None:
                raise InputError("a budget for the perplexity needs a model that has one")
            shares.append((scores.perplexity / scores.dense_perplexity - 1) / self.ppl_increase)
        if self.kl is not None:
            if scores.kl is None:
                raise InputError(
                    "a budget for the KL needs a language model or a classifier: for this model, "
                    "score some sparsities and choose by the cosine"
                )
            shares.append((scores.kl + self.errors * (scores.kl_stderr or 0)) / self.kl)
        return max(math.inf if math.isnan(each) else each for each in shares)

    def allows(self, scores: Evaluation) -> bool:
        return self.fraction_used(scores) <= 1

    def __str__(self) -> str:
        perplexity = self.ppl_increase and f"{100 * self.ppl_increase:g}% more perplexity"
        return " and ".join(filter(None, [perplexity, self.kl and f"a KL of {self.kl:g}"]))  # type: ignore[list-item]


def budget_of(max_kl: float | None, max_ppl_increase: float | None = None) -> Budget | None:
    for score, limit in (("KL", max_kl), ("perplexity", max_ppl_increase)):
        if limit is not None and not (isinstance(limit, Real) and 0 < limit < math.inf):
            raise InputError(
                f"a budget for the {score} is a number above 0, such as 0.05, not {limit!r}"
            )
    return None if max_kl is None and max_ppl_increase is None else Budget(max_kl, max_ppl_increase)


class SearchResult(NamedTuple):
    tried: dict[float, Evaluation]  # by target, from the lowest
    best: float  # 0 if even one percent costs too much


def search(
    score: Callable[[float], Evaluation],
    budget: Budget,
    first: float = 0.3,
    most: float = HIGHEST,
    enough: float = 1.0,
) -> SearchResult:
    """The highest whole percent within the budget, in about four scorings.

    A loss grows about exponentially with the sparsity, so each guess follows a line through the
    logarithms of the last two. It starts at `first`, and ends early at a target that uses at least
    the fraction `enough` of the budget.
    """
    tried: dict[int, Evaluation] = {}
    low, high, guess = 0, round(100 * most) + 1, round(100 * first)
    while high - low > 1:
        percent = min(max(guess, low + 1), high - 1)
        tried[percent] = score(percent / 100)
        low, high = (percent, high) if budget.allows(tried[percent]) else (low, percent)
        points = [(at, budget.fraction_used(each)) for at, each in tried.items()]
        if enough < points[-1][1] <= 1:
            break
        found = _crossing(points[-2:]) if len(tried) < _GUESSES else None
        guess = (low + high) // 2 if found is None else math.floor(found)
    return SearchResult({percent / 100: tried[percent] for percent in sorted(tried)}, low / 100)


def _crossing(points: list[tuple[int, float]]) -> float | None:
    """The percent at which all of the budget should be used, from the shares used at one or two."""
    if not all(0 < share < math.inf for _, share in points):
        return None
    (before, earlier), (last, share) = points[0], points[-1]
    growth = math.log(share / earlier) / (last - before) if last != before else _GROWTH
    return last - math.log(share) / growth if growth > 0 else None
