"""Chooses the next token from its logits, by transformers' rules and in its order."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

# A draw first picks a block of this many tokens, since a running sum over all tokens is slow.
_BLOCK = 256
# Sorting the whole vocabulary is slow too. So the filters look only at the tokens whose log weight
# is above one of these floors, which is the first that leaves enough tokens.
_FLOORS = (-7.0, -12.0, -18.0, -math.inf)


@dataclass(frozen=True)
class SamplingParams:
    """How to choose tokens.

    Attributes:
        temperature: 0 takes the most likely token.
        top_k: 0 keeps all tokens.
        top_p, min_p: The other two filters, as in transformers.
        repetition_penalty: transformers' penalty, on the tokens of the prompt and of the answer.
        presence_penalty, frequency_penalty: OpenAI's penalties, on the answer's tokens alone.
        logit_bias: What to add to the logits of some tokens.
        seed: None draws another answer each time.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class Sampler:
    """Chooses the tokens of one answer. Several answers with one seed differ by their `index`."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], index: int = 0) -> None:
        self._params, self._answer_counts = params, Counter[int]()
        self._prompt_tokens = set(prompt) if params.repetition_penalty != 1 else None
        seed = None if params.seed is None else [params.seed % 2**64, index]
        self._random = np.random.default_rng(seed)

    def choose(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> int:
        """Choose a token from logits, fp32 [outputs], among those that are `allowed`."""
        scores = self.apply_penalties(logits)
        if allowed is not None:
            scores = np.where(allowed, scores, np.float32(-np.inf))
        # `argmax` takes a NaN for the largest value, so this notices any NaN.
        if not np.isfinite(scores[token := int(scores.argmax())]):
            raise ArithmeticError("the model's output is not finite")
        if self._params.temperature:
            tokens, weights = self.apply_filters(scores, float(scores[token]))
            token = self._draw(weights) if tokens is None else int(tokens[self._pick(weights)])
        self._answer_counts[token] += 1
        return token

    def apply_penalties(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits with the bias and the penalties applied."""
        params, counts = self._params, self._answer_counts
        has_penalty = self._prompt_tokens or params.presence_penalty or params.frequency_penalty
        if not (params.logit_bias or has_penalty):
            return logits
        scores = logits.copy()
        scores[list(params.logit_bias)] += list(params.logit_bias.values())
        if self._prompt_tokens:
            seen, penalty = list(self._prompt_tokens.union(counts)), params.repetition_penalty
            repeated = scores[seen]
            scores[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        frequencies = np.fromiter(counts.values(), np.float32)
        scores[list(counts)] -= params.presence_penalty + params.frequency_penalty * frequencies
        return scores

    def apply_filters(
        self, scores: np.ndarray, max_score: float
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Apply the temperature and the filters.

        Args:
            scores: The penalized logits, fp32 [outputs].
            max_score: The largest of them.

        Returns:
            The tokens that are left, or None for all. And their weights, which are proportional to
            their probabilities, with 1 for the most likely token.
        """
        params, temperature = self._params, max(self._params.temperature, 1e-6)
        top_k = max(params.top_k, 0)

        def to_weights(some_scores: np.ndarray) -> np.ndarray:
            weights = some_scores - np.float32(max_score)
            weights *= np.float32(1 / temperature)
            return np.exp(weights, out=weights)

        if not (top_k or params.min_p or params.top_p < 1):
            return None, to_weights(scores)
        needs_total = params.top_p < 1 and not top_k
        total = to_weights(scores).sum(dtype=np.float64) if needs_total else math.inf
        for floor in _FLOORS:
            tokens = np.flatnonzero(scores >= max_score + temperature * floor)
            weights = to_weights(scores[tokens])
            is_enough = len(tokens) >= top_k if top_k else weights.sum() >= params.top_p * total
            if is_enough or (not top_k and math.exp(floor) <= params.min_p):
                break
        ranked = np.sort(weights)[::-1][: top_k or None]
        sums = ranked.cumsum(dtype=np.float64)
        last = int(sums.searchsorted(params.top_p * (sums[-1] if top_k else total)))
        is_kept = weights >= max(ranked[min(last, len(sums) - 1)], params.min_p)
        return tokens[is_kept], weights[is_kept]

    def _draw(self, weights: np.ndarray) -> int:
        start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))


def top_logprobs(logits: np.ndarray, token: int, count: int) -> list[tuple[int, float]]:
    """Return the chosen token and then the `count` most likely ones, each with its logprob."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(count, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    best.sort(key=lambda candidate: -logprobs[candidate])
    return [(candidate, float(logprobs[candidate])) for candidate in (token, *best)]
