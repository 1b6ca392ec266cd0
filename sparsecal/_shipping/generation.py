"""Greedy generation with transformers' `generate`, and a streamer that times it.

`ship` generates in order to time its candidates, to show sample answers in its report, and to
score the original model's own replies.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sparsecal._hf.families import family_of
from sparsecal._masking.mask_hooks import masks_in
from sparsecal._model.batches import Progress, evaluating
from sparsecal._model.transformers_facts import context_length

# A sample answer in the report is cut off after this many tokens, since the original is slow.
ANSWER_TOKENS = 128
# This limit on the tokens of a batch, prompts and replies together, bounds the KV cache.
_MAX_BATCH_TOKENS = 4096
# These arguments of `generate` override whatever a checkpoint's generation config asks for.
_GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "return_dict_in_generate": False,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    **dict.fromkeys(["max_time", "forced_eos_token_id", "prompt_lookup_num_tokens"]),
}


class SampleAnswer(NamedTuple):
    """A model's answer to one prompt, for the report.

    Attributes:
        text: The decoded answer.
        tokens: Its length in tokens.
        has_ended: Whether the model ended the answer itself, and was not cut off at the limit.
    """

    text: str
    tokens: int
    has_ended: bool


def greedy_tokens(model: Any, prompts: Sequence[Tensor], tokens: int, **options: Any) -> Tensor:
    """Continue a batch of prompts with the most probable token at each step.

    Args:
        model: A causal language model of transformers.
        prompts: Token ids [1, prompt length]. Shorter prompts are padded on the left.
        tokens: The most tokens to generate.
        **options: Further arguments for `generate`.

    Returns:
        The generated ids [prompts, at most `tokens`], without the prompts.
    """
    rows = [prompt[0].to(model.device) for prompt in prompts]
    pad = partial(pad_sequence, batch_first=True, padding_side="left")
    ids, mask = pad(rows), pad([torch.ones_like(row) for row in rows])
    options |= {"attention_mask": mask, "max_new_tokens": tokens}
    with evaluating(model):
        return model.generate(ids, **_GREEDY, **options)[:, ids.shape[1] :]


def tokens_that_fit(model: Any, prompt: Tensor, tokens: int) -> int:
    """Limit a number of new tokens to the context that the prompt leaves, but allow at least 2."""
    return max(2, min(tokens, context_length(model.config) - prompt.shape[1]))


def text_of(ids: list[int], tokenizer: Any) -> str:
    """Decode token ids, or list them as numbers if there is no tokenizer."""
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, skip_special_tokens=True)


def _reply_to_batch(
    model: Any, prompts: Sequence[Tensor], tokenizer: Any, max_tokens: int
) -> list[tuple[list[int], bool]]:
    """Generate replies in one batch, and cut each after its first end-of-sequence token."""
    max_tokens = min(tokens_that_fit(model, prompt, max_tokens) for prompt in prompts)
    eos = model.generation_config.eos_token_id
    eos_ids = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
    # `generate` needs a tokenizer to follow a checkpoint's stop strings.
    stopping = {"stop_strings": None} if tokenizer is None else {"tokenizer": tokenizer}
    pad_id = eos_ids[0] if eos_ids else 0
    replies = []
    for ids in greedy_tokens(model, prompts, max_tokens, pad_token_id=pad_id, **stopping).tolist():
        length = next((index + 1 for index, token in enumerate(ids) if token in eos_ids), len(ids))
        replies.append((ids[:length], length < max_tokens or ids[-1] in eos_ids))
    return replies


def generate_replies(
    model: Any, prompts: Sequence[Tensor], tokenizer: Any, max_tokens: int, progress: Progress
) -> list[tuple[list[int], bool]]:
    """Generate a greedy reply to each prompt.

    A sparse model answers one prompt at a time, as it will in use. The original is slow, so it
    answers prompts of similar length in batches, if its family is known to handle padding.

    Args:
        model: A causal language model of transformers.
        prompts: Token ids [1, prompt length].
        tokenizer: The model's tokenizer, or None.
        max_tokens: The most tokens in a reply.
        progress: Shows the progress of the batches.

    Returns:
        For each prompt, the reply's token ids, and whether the model ended the reply itself.
    """
    may_batch = family_of(model) and not any(masks_in(model))
    batch_limit = _MAX_BATCH_TOKENS if may_batch else 0
    lengths = [prompt.shape[1] + max_tokens for prompt in prompts]
    batches: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lengths.__getitem__):
        if not batches or (len(batches[-1]) + 1) * lengths[index] > batch_limit:
            batches.append([])
        batches[-1].append(index)
    by_index: dict[int, tuple[list[int], bool]] = {}
    for batch in progress(batches, "answering"):
        replies = _reply_to_batch(model, [prompts[index] for index in batch], tokenizer, max_tokens)
        by_index.update(zip(batch, replies, strict=True))
    return [by_index[index] for index in range(len(prompts))]


def generate_answers(
    model: Any, prompts: Sequence[Tensor], tokenizer: Any, progress: Progress
) -> list[SampleAnswer]:
    """Generate and decode a sample answer to each prompt [1, prompt length], for the report."""
    replies = generate_replies(model, prompts, tokenizer, ANSWER_TOKENS, progress)
    return [SampleAnswer(text_of(ids, tokenizer), len(ids), ended) for ids, ended in replies]


class Stopwatch:
    """A streamer for transformers' `generate` that records when each token arrives.

    Args:
        clock: Returns the current time in seconds.
    """

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self._clock = clock
        # The first time is that of the prompt. One follows for each generated token.
        self._times: list[float] = []

    def put(self, ids: Tensor) -> None:
        """Record the time. `generate` calls this with the prompt, and then with each new token."""
        self._times.append(self._clock())

    def end(self) -> None:
        """Do nothing. `generate` calls this when it has finished."""

    @property
    def seconds_to_first_token(self) -> float:
        """The duration of the prefill."""
        return self._times[1] - self._times[0]

    @property
    def median_speed(self) -> float:
        """The tokens per second of the median decoding step, which a brief stall cannot move."""
        return 1 / float(np.median(np.diff(self._times[1:])))

    @property
    def tokens_per_second(self) -> float:
        """The mean speed of decoding, which leaves out the token from the prefill."""
        return (len(self._times) - 2) / (self._times[-1] - self._times[1])
