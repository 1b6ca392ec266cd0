"""Lets a model write greedy answers and replies, for `ship`."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sparsecal._hf.families import family_of
from sparsecal._masking.mask_hooks import masks_in
from sparsecal._model.batches import Progress, evaluating
from sparsecal._model.transformers_facts import context_of

ANSWER_TOKENS = 128
_TOKENS_IN_A_BATCH = 4096  # bounds the cache of keys and values


class SampleAnswer(NamedTuple):
    text: str
    tokens: int
    has_ended: bool  # by itself, and not at the limit


def greedy_tokens(model: Any, prompts: Sequence[Tensor], tokens: int, **options: Any) -> Tensor:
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


def tokens_that_fit(model: Any, prompt: Tensor, tokens: int) -> int:
    return max(2, min(tokens, context_of(model.config) - prompt.shape[1]))


def text_of(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, skip_special_tokens=True)


def _replies_in_a_batch(
    model: Any, prompts: Sequence[Tensor], tokenizer: Any, most: int
) -> list[tuple[list[int], bool]]:
    most = min(tokens_that_fit(model, prompt, most) for prompt in prompts)
    ends = model.generation_config.eos_token_id
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    stopping = {"stop_strings": None} if tokenizer is None else {"tokenizer": tokenizer}
    found = []
    for ids in greedy_tokens(model, prompts, most, pad_token_id=(*ends, 0)[0], **stopping).tolist():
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
) -> list[SampleAnswer]:
    replies = replies_of(model, prompts, tokenizer, ANSWER_TOKENS, progress)
    return [
        SampleAnswer(text_of(ids, tokenizer), len(ids), has_ended) for ids, has_ended in replies
    ]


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
