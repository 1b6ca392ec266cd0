"""Lets the candidates decode: against the clock, and to read what they write."""

import time
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sparsecal._hf.families import family_of
from sparsecal._masking.mask import build_masks
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.batches import Progress, evaluating
from sparsecal._model.hooks import Hooks
from sparsecal._model.scopes import as_if_decoded, first_dense
from sparsecal._model.sites import find_sites
from sparsecal._model.tokens import Tokens
from sparsecal._model.transformers import context_of
from sparsecal._run.plan import Plan

_ROUNDS, _TIMED_TOKENS = 5, 24
ANSWER_TOKENS = 256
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
    plain |= dict.fromkeys(["max_time", "forced_eos_token_id", "prompt_lookup_num_tokens"])
    with evaluating(model):
        return model.generate(ids, attention_mask=mask, **plain, **options)[:, ids.shape[1] :]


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
        _greedy(models[at], [prompt], tokens, streamer=watch, **_NO_END)
        watches[at] += [watch] if turn else []
    return [
        Speed(*(median(getattr(watch, name) for watch in own) for name in Speed._fields))
        for own in watches
    ]


def text_of(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, skip_special_tokens=True)


def answers_of(model: Any, prompts: Sequence[Tensor], tokenizer: Any) -> list[Answer]:
    """In one batch."""
    most = min(_room(model, prompt, ANSWER_TOKENS) for prompt in prompts)
    ends = model.generation_config.eos_token_id
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    stopping = {"stop_strings": None} if tokenizer is None else {"tokenizer": tokenizer}
    found = []
    for ids in _greedy(model, prompts, most, pad_token_id=(*ends, 0)[0], **stopping).tolist():
        length = next((at + 1 for at, token in enumerate(ids) if token in ends), len(ids))
        has_ended = length < most or ids[-1] in ends
        found.append(Answer(text_of(ids[:length], tokenizer), length, has_ended))
    return found


def side_by_side(
    original: Any, sparse: Any, prompts: Sequence[Tensor], tokenizer: Any, progress: Progress
) -> list[tuple[Answer, Answer]]:
    """The sparse model answers one prompt at a time, as it will in use.

    The original is slow, so it takes them all at once if its family is known to heed padding.
    """
    alone = [[prompt] for prompt in prompts]
    batches = [list(prompts)] if family_of(original) else alone
    jobs = [*((original, each) for each in batches), *((sparse, each) for each in alone)]
    found = []
    for model, batch in progress(jobs, "answering"):
        found += answers_of(model, batch, tokenizer)
    return list(zip(found[: len(prompts)], found[len(prompts) :], strict=True))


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
