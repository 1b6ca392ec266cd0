"""Lets the candidates decode: against the clock, and to read what they write."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sparsecal._errors import warn
from sparsecal._model.batches import Progress
from sparsecal._shipping.candidates import Candidate
from sparsecal._shipping.generation import Stopwatch, greedy_tokens, tokens_that_fit

_FEWEST_ROUNDS, _MOST_ROUNDS, _ORIGINAL_ROUNDS = 6, 30, 2
_TIMED_TOKENS, TIMED_PROMPT = 10, 32
_WORTH_IT = math.log(1.02)  # a smaller gain in speed is worth no loss of quality
_ERRORS = 3.0  # a gain must stand this many of its standard errors clear
_NO_END = dict.fromkeys(["eos_token_id", "stop_strings", "exponential_decay_length_penalty"])


class Speed(NamedTuple):
    tokens_per_second: float
    seconds_to_first_token: float


def time_candidates(
    original: Any,
    models: Sequence[Any],
    found: Sequence[Candidate],
    prompts: Sequence[Tensor],
    progress: Progress,
) -> tuple[list[Speed], int]:
    """The speeds of the original and of each candidate's model, and the number of the winner.

    They take turns, in an order that flips, so that a machine's drift favours none. The rounds go
    on while the timings leave the choice open.
    """
    racers, rounds = [original, *models], [list[Speed]() for _ in range(1 + len(models))]

    def speed_of(model: Any, prompt: Tensor, tokens: int) -> Speed:
        watch, prompt = Stopwatch(), prompt[:, :TIMED_PROMPT]
        greedy_tokens(
            model, [prompt], tokens_that_fit(model, prompt, tokens), streamer=watch, **_NO_END
        )
        return Speed(watch.median_speed, watch.seconds_to_first_token)

    for model in models:  # compiles and checks the kernels
        speed_of(model, prompts[0], 2)
    for turn in progress(range(_MOST_ROUNDS), "timing"):
        numbers = range(turn >= _ORIGINAL_ROUNDS, len(racers))  # it is slow, and no rival
        for at in numbers[:: -1 if turn % 2 else 1]:
            rounds[at].append(speed_of(racers[at], prompts[turn % len(prompts)], _TIMED_TOKENS))
        best, rival = _winner(
            found, [[each.tokens_per_second for each in own] for own in rounds[1:]]
        )
        if rival is None and turn + 1 >= _FEWEST_ROUNDS:
            break
    if rival is not None:
        warn(
            f"the timings are too noisy to tell whether {rival.scheme} at {rival.target:.2f} is "
            "faster, so the candidate that loses less was chosen: ship again on a quiet machine"
        )
    return [Speed(*map(median, zip(*own, strict=True))) for own in rounds], best


def _winner(found: Sequence[Candidate], speeds: list[list[float]]) -> tuple[int, Candidate | None]:
    """Its number, and any rival that more rounds might yet show to be faster.

    It starts from the lowest KL, and gives up quality only for fewer bytes and a clear gain.
    """
    within = (at for at, each in enumerate(found) if each.is_within)
    best, *others = sorted(within, key=lambda at: found[at].scores.kl or 0)
    rival = None
    for at in others:
        if (found[at].scores.bits_read or 0) > (found[best].scores.bits_read or math.inf):
            continue
        gains = np.log(speeds[at]) - np.log(speeds[best])
        spread = _ERRORS * gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else math.inf
        if gains.mean() - spread > _WORTH_IT:
            best, rival = at, None
        elif gains.mean() > _WORTH_IT or gains.mean() + spread > 5 * _WORTH_IT:
            rival = found[at]
    return best, rival
