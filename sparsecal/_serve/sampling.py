"""Chooses the next token from its logits, by transformers' rules and in its order."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

_BLOCK = 256  # tokens. A draw finds its block first, since a running sum over all of them is slow
# Logarithms of a token's weight. The filters look at those above the first that leaves enough.
_FLOORS = (-7.0, -12.0, -18.0, -math.inf)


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
            tokens, weights = self.chances(scores, float(scores[token]))
            token = self._draw(weights) if tokens is None else int(tokens[self._pick(weights)])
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

    def chances(self, scores: np.ndarray, peak: float) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that pass the filters, or None for all, and their weights. The peak's is 1."""
        how, temperature = self._how, max(self._how.temperature, 1e-6)
        top_k = max(how.top_k, 0)

        def weighed(some: np.ndarray) -> np.ndarray:
            weights = some - np.float32(peak)
            weights *= np.float32(1 / temperature)
            return np.exp(weights, out=weights)

        if not (top_k or how.min_p or how.top_p < 1):
            return None, weighed(scores)
        total = weighed(scores).sum() if how.top_p < 1 and not top_k else math.inf
        for floor in _FLOORS:
            tokens = np.flatnonzero(scores >= peak + temperature * floor)
            weights = weighed(scores[tokens])
            is_enough = len(tokens) >= top_k if top_k else weights.sum() >= how.top_p * total
            if is_enough or (not top_k and math.exp(floor) <= how.min_p):
                break
        ranked = np.sort(weights)[::-1][: top_k or None]
        sums = ranked.cumsum(dtype=np.float64)
        last = min(
            int(sums.searchsorted(how.top_p * (sums[-1] if top_k else total))), len(sums) - 1
        )
        is_kept = weights >= max(ranked[last], how.min_p)
        return tokens[is_kept], weights[is_kept]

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
