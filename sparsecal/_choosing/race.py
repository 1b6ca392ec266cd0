"""Lets the candidates decode: against the clock, and to read what they write."""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsecal._decode.meter import Stopwatch
from sparsecal._model.batches import Progress, evaluating
from sparsecal._transformers.models import context_of

_ROUNDS, _TIMED_TOKENS = 5, 24
ANSWER_TOKENS = 128


class Speed(NamedTuple):
    tokens_per_second: float
    seconds_to_first_token: float


class Answer(NamedTuple):
    text: str
    tokens: int
    has_ended: bool  # by itself, and not at the limit


def _greedy(model: Any, prompt: Tensor, tokens: int, **options: Any) -> Tensor:
    """The new ids. Whatever the checkpoint asks for, it decodes one sequence with a cache."""
    prompt = prompt.to(model.device)
    plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    plain |= {"return_dict_in_generate": False, "max_new_tokens": tokens}
    with evaluating(model):
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), **plain, **options)
    return ids[0, prompt.shape[1] :]


def _room(model: Any, prompt: Tensor, tokens: int) -> int:
    return max(2, min(tokens, context_of(model.config) - prompt.shape[1]))


def speeds_of(models: Sequence[Any], prompts: Sequence[Tensor], progress: Progress) -> list[Speed]:
    """They take turns, in an order that flips, so that a machine's drift favours none."""
    # The first round compiles the kernels, and is left out.
    turns = [
        (turn, at)
        for turn in range(1 + _ROUNDS)
        for at in range(len(models))[:: -1 if turn % 2 else 1]
    ]
    watches: list[list[Stopwatch]] = [[] for _ in models]
    for turn, at in progress(turns, "timing"):
        prompt, watch = prompts[turn % len(prompts)], Stopwatch()
        tokens = _room(models[at], prompt, _TIMED_TOKENS if turn else 2)
        _greedy(models[at], prompt, tokens, streamer=watch, eos_token_id=None, stop_strings=None)
        watches[at] += [watch] if turn else []
    return [
        Speed(*(median(getattr(watch, name) for watch in own) for name in Speed._fields))
        for own in watches
    ]


def text_of(ids: Tensor, tokenizer: Any) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids.tolist()))
    return tokenizer.decode(ids, skip_special_tokens=True)


def answer(model: Any, prompt: Tensor, tokenizer: Any) -> Answer:
    most = _room(model, prompt, ANSWER_TOKENS)
    stopping = {"stop_strings": None} if tokenizer is None else {"tokenizer": tokenizer}
    ids = _greedy(model, prompt, most, **stopping)
    ends = model.generation_config.eos_token_id
    has_ended = len(ids) < most or int(ids[-1]) in (ends if isinstance(ends, list) else [ends])
    return Answer(text_of(ids, tokenizer), len(ids), has_ended)
