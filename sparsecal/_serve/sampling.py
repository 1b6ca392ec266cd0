"""Chooses the next token from its logits, by transformers' rules and in its order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

_BLOCK = 256  # tokens. A draw finds its block first, since a running sum over all of them is slow
_FLOORS = (
    1e-2,
    1e-4,
    1e-7,
    0,
)  # of the likeliest token's chance: the filters sort only those above


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 for all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt's tokens and the answer's
    presence_penalty: float = 0.0  # these two are OpenAI's, and on the answer's alone
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class Sampler:
    """For one answer. Several answers to one seed differ by their `number`."""

    def __init__(self, how: Sampling, prompt: Sequence[int], number: int = 0) -> None:
        self._how, self._said = how, Counter[int]()
        self._seen = set(prompt) if how.repetition_penalty != 1 else None
        self._random = np.random.default_rng(
            None if how.seed is None else [how.seed % 2**64, number]
        )

    def choose(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> int:
        scores = self._penalised(logits)
        if allowed is not None:
            scores = np.where(allowed, scores, np.float32(-np.inf))
        if not np.isfinite(scores[token := int(scores.argmax())]):  # a NaN counts as the largest
            raise ArithmeticError("the model's output is not finite")
        if self._how.temperature:
            token = self._draw(self.weights(scores, token))
        self._said[token] += 1
        return token

    def _penalised(self, logits: np.ndarray) -> np.ndarray:
        how = self._how
        if not (how.logit_bias or self._seen or how.presence_penalty or how.frequency_penalty):
            return logits
        scores = logits.copy()
        scores[list(how.logit_bias)] += list(how.logit_bias.values())
        if self._seen:
            own, penalty = (
                scores[seen := list(self._seen.union(self._said))],
                how.repetition_penalty,
            )
            scores[seen] = np.where(own < 0, own * penalty, own / penalty)
        counts = np.fromiter(self._said.values(), np.float32)
        scores[list(self._said)] -= how.presence_penalty + how.frequency_penalty * counts
        return scores

    def weights(self, scores: np.ndarray, likeliest: int) -> np.ndarray:
        """Each token's chance over that of the likeliest, or 0 where a filter drops it."""
        weights = scores - scores[likeliest]
        weights *= np.float32(1 / max(self._how.temperature, 1e-6))
        np.exp(weights, out=weights)
        if least := max(self._how.min_p, self._least_kept(weights)):
            weights *= weights >= least
        return weights

    def _least_kept(self, weights: np.ndarray) -> float:
        """The lowest weight that passes top-k, and then top-p."""
        top_k, top_p = self._how.top_k, self._how.top_p
        if top_k <= 0 and top_p == 1:
            return 0.0
        total = weights.sum()
        for floor in _FLOORS:
            kept = weights[weights > floor]
            if len(kept) >= top_k if top_k > 0 else kept.sum() >= top_p * total:
                break
        kept = np.sort(kept)[::-1][: top_k if top_k > 0 else None]
        sums = kept.cumsum(dtype=np.float64)
        wanted = top_p * (sums[-1] if top_k > 0 else total)
        return float(kept[min(sums.searchsorted(wanted), len(kept) - 1)])

    def _draw(self, weights: np.ndarray) -> int:
        start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))


def log_chances(logits: np.ndarray, token: int, count: int) -> list[tuple[int, float]]:
    """Of the token, and then of the likeliest few. They are the model's own, before any setting."""
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    count = min(count, len(shifted))
    best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    return [(at, float(shifted[at])) for at in (token, *sorted(best, key=lambda at: -shifted[at]))]
