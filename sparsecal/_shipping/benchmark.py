"""Times the decoding of `ship`'s candidates, and chooses the winner from those timings."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sparsecal._errors import warn
from sparsecal._model.batches import Progress
from sparsecal._shipping.candidates import Candidate
from sparsecal._shipping.generation import Stopwatch, greedy_tokens, tokens_that_fit

# A round times each model once. A few rounds are needed before the spread of the timings means
# anything, and the upper limit ends the benchmark on a machine that stays noisy.
_MIN_ROUNDS, _MAX_ROUNDS = 6, 30
# The original is slow and cannot win, so it takes part only in this many rounds.
_ORIGINAL_ROUNDS = 2
# One timing decodes this many tokens, after a prompt of at most this many. Both are small, since
# many short timings resist noise better than a few long ones.
_TIMED_TOKENS, TIMED_PROMPT_TOKENS = 10, 32
# A gain is the logarithm of a ratio of speeds. A gain below 2% is worth no loss of quality.
_MIN_GAIN = math.log(1.02)
# A scheme with smaller weights is chosen if it loses no more than this, which is 5% of the speed.
_LOSS_FOR_SIZE = -math.log(0.95)
# A gain counts only if it exceeds `_MIN_GAIN` by this many of its standard errors.
_STANDARD_ERRORS = 3.0
# These arguments of `generate` keep a model from stopping before all of its tokens are timed.
_NEVER_STOP = dict.fromkeys(["eos_token_id", "stop_strings", "exponential_decay_length_penalty"])


class Speed(NamedTuple):
    """The speed of one model at batch size 1. The fields become columns of `ship`'s table."""

    tokens_per_second: float
    seconds_to_first_token: float


def time_candidates(
    original: Any,
    models: Sequence[Any],
    candidates: Sequence[Candidate],
    sizes: Mapping[str, int],
    prompts: Sequence[Tensor],
    progress: Progress,
    clock: Callable[[], float] = perf_counter,
) -> tuple[list[Speed], int]:
    """Time the original and each candidate, and choose the candidate to export.

    The models take turns, and their order is reversed in every other round, so that a drift in the
    machine's speed favours none of them. The rounds go on while the timings leave the choice open.

    Args:
        original: The dense model, which is timed only for comparison.
        models: For each candidate, a model with its masks and kernels on.
        candidates: The candidates, of which at least one is within the budget.
        sizes: The bytes of the weights under each scheme.
        prompts: Token ids [1, tokens]. Each round uses the next prompt.
        progress: Shows the progress of the rounds.
        clock: Returns the current time in seconds.

    Returns:
        The median speeds, of the original first and then of each candidate; and the index of the
        winner in `candidates`.
    """

    def time_once(model: Any, prompt: Tensor, tokens: int) -> Speed:
        stopwatch, prompt = Stopwatch(clock=clock), prompt[:, :TIMED_PROMPT_TOKENS]
        tokens = tokens_that_fit(model, prompt, tokens)
        greedy_tokens(model, [prompt], tokens, streamer=stopwatch, **_NEVER_STOP)
        return Speed(stopwatch.median_speed, stopwatch.seconds_to_first_token)

    # This warm-up compiles the kernels, and checks them against each model's own forward.
    for model in models:
        time_once(model, prompts[0], 2)
    timings = [list[Speed]() for _ in range(1 + len(models))]
    entrants = list(zip([original, *models], timings, strict=True))
    for index in progress(range(_MAX_ROUNDS), "timing"):
        order = entrants if index < _ORIGINAL_ROUNDS else entrants[1:]
        for model, history in reversed(order) if index % 2 else order:
            history.append(time_once(model, prompts[index % len(prompts)], _TIMED_TOKENS))
        speeds = [[speed.tokens_per_second for speed in history] for history in timings[1:]]
        best, undecided = _choose(candidates, speeds, sizes)
        if undecided is None and index + 1 >= _MIN_ROUNDS:
            break
    if undecided is not None:
        warn(
            f"the timings are too noisy to tell if {undecided.scheme} at {undecided.target:.2f} is "
            "faster, so a candidate with a lower KL was chosen: ship again on a quiet machine"
        )
    return [Speed(*map(median, zip(*history, strict=True))) for history in timings], best


def _choose(
    candidates: Sequence[Candidate], speeds: list[list[float]], sizes: Mapping[str, int]
) -> tuple[int, Candidate | None]:
    """Choose the smallest scheme that is about as fast as any, and its best candidate.

    `_fastest` describes the first two arguments and the result.
    """
    eligible = [index for index, candidate in enumerate(candidates) if candidate.is_within_budget]
    best, undecided = _fastest(candidates, speeds, eligible)
    for scheme in sorted({candidates[index].scheme for index in eligible}, key=sizes.__getitem__):
        if sizes[scheme] >= sizes[candidates[best].scheme]:
            break
        of_scheme = [index for index in eligible if candidates[index].scheme == scheme]
        smaller, undecided_in_scheme = _fastest(candidates, speeds, of_scheme)
        if np.median(np.log(speeds[best]) - np.log(speeds[smaller])) <= _LOSS_FOR_SIZE:
            return smaller, undecided_in_scheme
    return best, undecided


def _fastest(
    candidates: Sequence[Candidate], speeds: list[list[float]], eligible: list[int]
) -> tuple[int, Candidate | None]:
    """Choose among some of the candidates, from the timings so far.

    The choice starts at the lowest KL. A candidate with a higher KL takes over only if it reads no
    more bytes per token, and is clearly faster.

    Args:
        candidates: All the candidates.
        speeds: The tokens per second of each candidate in each round, [candidates, rounds].
        eligible: The indices of the candidates to choose from.

    Returns:
        The index of the winner; and a candidate that more rounds might yet show to be faster, or
        None if the choice is clear.
    """
    best, *others = sorted(eligible, key=lambda index: candidates[index].scores.kl or 0)
    undecided = None
    for index in others:
        bits_read = candidates[index].scores.bits_read or 0
        if bits_read > (candidates[best].scores.bits_read or math.inf):
            continue
        gains = np.log(speeds[index]) - np.log(speeds[best])
        standard_error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else math.inf
        margin = _STANDARD_ERRORS * standard_error
        if gains.mean() - margin > _MIN_GAIN:
            best, undecided = index, None
        # More rounds are worthwhile if a gain is likely, or if a large gain is still possible.
        elif gains.mean() > _MIN_GAIN or gains.mean() + margin > 5 * _MIN_GAIN:
            undecided = candidates[index]
    return best, undecided
