"""Lets the candidates decode: against the clock, and to read what they write."""

import math
import time
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sparsecal._errors import warn
from sparsecal._hf.families import family_of
from sparsecal._masking.mask import build_masks
from sparsecal._masking.masks import masks_in
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.batches import Progress, evaluating
from sparsecal._model.hooks import Hooks
from sparsecal._model.scopes import as_if_decoded, first_dense
from sparsecal._model.sites import find_sites
from sparsecal._model.tokens import Tokens
from sparsecal._model.transformers import context_of
from sparsecal._run.plan import Plan
from sparsecal._shipping.candidates import Candidate

_FEWEST_ROUNDS, _MOST_ROUNDS, _ORIGINAL_ROUNDS = 6, 30, 2
_TIMED_TOKENS, TIMED_PROMPT = 10, 32
_WORTH_IT = math.log(1.02)  # a smaller gain in speed is worth no loss of quality
_ERRORS = 3.0  # a gain must stand this many of its standard errors clear
ANSWER_TOKENS = 128
_TOKENS_IN_A_BATCH = 4096  # bounds the cache of keys and values
_NO_END = dict.fromkeys(["eos_token_id", "stop_strings", "exponential_decay_length_penalty"])


class Speed(NamedTuple):
    tokens_per_second: float
    seconds_to_first_token: float


class Answer(NamedTuple):
    text: str
    tokens: int
    has_ended: bool  # by itself, and not at the limit


def _greedy(model: Any, prompts: Sequence[Tensor], tokens: int, **options: Any) -> Tensor:
    """The new ids [prompts, tokens]. Whatever the checkpoint asks for, it takes the likeliest."""
    rows = [prompt[0].to(model.device) for prompt in prompts]
    pad = partial(pad_sequence, batch_first=True, padding_side="left")
    ids, mask = pad(rows), pad(list(map(torch.ones_like, rows)))
    plain: dict[str, Any] = {
        "do_sample": False,
        "num_beams": 1,
        "num_return_sequences": 1,
        "use_cache": True,
    }
    plain |= {"return_dict_in_generate": False, "max_new_tokens": tokens}
    plain |= {
        "repetition_penalty": 1.0,
        "encoder_repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
    }
    plain |= dict.fromkeys(["max_time", "forced_eos_token_id", "prompt_lookup_num_tokens"])
    with evaluating(model):
        return model.generate(ids, attention_mask=mask, **plain, **options)[:, ids.shape[1] :]


def _room(model: Any, prompt: Tensor, tokens: int) -> int:
    return max(2, min(tokens, context_of(model.config) - prompt.shape[1]))


def race(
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
        _greedy(model, [prompt], _room(model, prompt, tokens), streamer=watch, **_NO_END)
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
            f"the timings are too noisy to tell whether {rival.width} at {rival.target:.2f} is "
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


def text_of(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, skip_special_tokens=True)


def _replies_in_a_batch(
    model: Any, prompts: Sequence[Tensor], tokenizer: Any, most: int
) -> list[tuple[list[int], bool]]:
    most = min(_room(model, prompt, most) for prompt in prompts)
    ends = model.generation_config.eos_token_id
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    stopping = {"stop_strings": None} if tokenizer is None else {"tokenizer": tokenizer}
    found = []
    for ids in _greedy(model, prompts, most, pad_token_id=(*ends, 0)[0], **stopping).tolist():
        length = next((at + 1 for at, token in enumerate(ids) if token in ends), len(ids))
        found.append((ids[:length], length < most or ids[-1] in ends))
    return found


def replies_of(
    model: Any, prompts: Sequence[Tensor], tokenizer: Any, most: int, progress: Progress
) -> list[tuple[list[int], bool]]:
    """Each reply's ids, and whether it ended by itself.

    A sparse model answers one prompt at a time, as it will in use. The original is slow, so it
    takes several of a like length at once, if its family is known to heed padding.
    """
    room = _TOKENS_IN_A_BATCH if family_of(model) and not any(masks_in(model)) else 0
    batches: list[list[int]] = []
    for at in sorted(range(len(prompts)), key=lambda at: prompts[at].shape[1]):
        if not batches or (len(batches[-1]) + 1) * (prompts[at].shape[1] + most) > room:
            batches.append([])
        batches[-1].append(at)
    found: dict[int, tuple[list[int], bool]] = {}
    for batch in progress(batches, "answering"):
        own = _replies_in_a_batch(model, [prompts[at] for at in batch], tokenizer, most)
        found |= zip(batch, own, strict=True)
    return [found[at] for at in range(len(prompts))]


def answers_of(
    model: Any, prompts: Sequence[Tensor], tokenizer: Any, progress: Progress
) -> list[Answer]:
    replies = replies_of(model, prompts, tokenizer, ANSWER_TOKENS, progress)
    return [Answer(text_of(ids, tokenizer), len(ids), has_ended) for ids, has_ended in replies]


class Stopwatch:
    """A streamer for transformers' `generate`, which passes the tokens on to another."""

    def __init__(self, streamer: Any = None) -> None:
        self._streamer = streamer
        self._times: list[float] = []  # of the prompt, and then of each new token

    def put(self, ids: Tensor) -> None:
        self._times.append(time.perf_counter())
        if self._streamer is not None:
            self._streamer.put(ids)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    @property
    def tokens(self) -> int:
        return len(self._times) - 1

    @property
    def seconds_to_first_token(self) -> float:
        return self._times[1] - self._times[0]

    @property
    def median_speed(self) -> float:
        """In tokens a second. Unlike their mean, it is blind to a moment's stall."""
        return 1 / float(np.median(np.diff(self._times[1:])))

    @property
    def tokens_per_second(self) -> float | None:
        """Of decoding alone: the first new token comes from the prefill."""
        return (self.tokens - 1) / (self._times[-1] - self._times[1]) if self.tokens > 1 else None


@torch.no_grad()
def decoded_sparsity(model: nn.Module, plan: Plan, ids: Tensor, prompt_length: int) -> float | None:
    """Model-wide sparsity over the decoding steps that gave `ids` [1, tokens].

    The model has these masks on. One more pass replays the steps, since counting would slow them.
    """
    masks = build_masks(find_sites(model), plan)
    # Each masks for itself, since a kernel's mask comes after every hook.
    counters = {site: ZeroCounter(site, m.before) for site, m in masks.items() if any(m.chosen)}
    decoded = torch.arange(ids.shape[1] - 1, device=ids.device)[None] >= prompt_length
    counting = Tokens(model, max(prompt_length, first_dense(plan.dense_prefix)))
    with Hooks(counting, counters), as_if_decoded(decoded):
        model(ids[:, :-1], use_cache=False)
    skipped = total = 0
    for site, counter in counters.items():
        zeros, elements = counter.totals.sum(1).tolist()
        skipped += zeros * site.layers[0].out_features
        total += elements * site.layers[0].out_features
    return skipped / total if total else None
