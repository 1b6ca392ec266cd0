"""Divides `ship`'s data into three splits: for calibration, for the search, and for confirmation.

The calibration split gives the thresholds. The search split finds the highest sparsity within the
budget. The confirmation split then checks that sparsity on data that played no part in choosing it.

Only a chat's replies are masked and scored. Those are the tokens whose label is not -100. In prose,
the first half of a sample counts as the prompt, and the second half as the reply.
"""

import hashlib
import json
import random
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsecal._data.template import common_length
from sparsecal._errors import InputError, warn
from sparsecal._hf.families import family_of
from sparsecal._model.batches import Batch, check_batches, token_ids
from sparsecal._model.labels import split_prompt
from sparsecal._model.sequences import is_plain_text, sequences_of
from sparsecal._model.transformers_facts import context_length
from sparsecal._progress import note, progress
from sparsecal._run.files import write_json
from sparsecal._shipping.generation import generate_replies
from sparsecal._shipping.ship_config import DEFAULT_TOKENS
from sparsecal._utils import IGNORED_LABEL

# A sample is one sequence without padding: `input_ids` [1, tokens], and perhaps `labels` to match.
Sample = dict[str, Any]

# A reply that the original generates is cut off after this many tokens, since decoding is slow.
OWN_REPLY_TOKENS = 128
# This is the token ratio of the calibration, search and confirmation splits. The first two are
# smaller because each of their tokens costs about six and five forward calls.
_TOKEN_RATIO = 3, 4, 8
# These are the indexes of two splits in `Splits`.
_CALIBRATION, _CONFIRMATION = 0, 2
# At most this many tokens of one sample are scored. Many samples give a more reliable standard
# error than a few long ones.
_MAX_SCORED_TOKENS = 512
# Calibration takes gradients, whose memory grows with the length of a sample.
_MAX_CALIBRATION_TOKENS = 512
# Calibration sees only this many first and last tokens of a prompt. The first hold the attention
# sink, and the last hold the question that the reply answers.
_PROMPT_HEAD, _PROMPT_TAIL = 32, 64
# With fewer scored tokens or samples in a split, its standard error is little more than a guess.
_MIN_TOKENS, _MIN_SAMPLES = 1000, 8


class Splits(NamedTuple):
    """The three splits of the data. No sample is in more than one of them."""

    calibration: list[Sample]
    search: list[Sample]
    confirmation: list[Sample]


def _samples_in(batch: Batch) -> Iterable[Sample]:
    """Yield each sequence of a batch as a sample on the CPU."""
    inputs: Any = batch
    if not isinstance(batch, Mapping):
        has_ids = isinstance(batch, Tensor | tuple | list) and len(batch)
        inputs = {"input_ids": token_ids(batch) if has_ids else None}
    if not is_plain_text(inputs):
        raise InputError("ship takes batches of token ids [batch, tokens], or mappings with those")
    for row in sequences_of(inputs):
        yield {key: row[key].cpu() for key in ("input_ids", "labels") if row.get(key) is not None}


def digest(samples: list[Sample]) -> str:
    """Return a short hash of the samples' ids and labels, to use as the key of a cache."""
    values = [[tensor.tolist() for tensor in sample.values()] for sample in samples]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def token_count(sample: Sample) -> int:
    """Return the length of a sample, prompt and replies together."""
    return sample["input_ids"].shape[1]


def _labelled(sample: Sample) -> Tensor:
    """Return a boolean mask [tokens] of the labelled tokens. Without `labels`, all are labelled."""
    labelled = sample["labels" if "labels" in sample else "input_ids"][0] != IGNORED_LABEL
    # No position predicts the first token, so its label cannot be scored.
    labelled[0] = False
    return labelled


def lacks_reply(sample: Sample) -> bool:
    """Say whether a sample is only a prompt, with no token to score."""
    return not _labelled(sample).any()


def pending_reply_tokens(sample: Sample) -> int:
    """Return the most tokens that `with_own_replies` will add to a sample."""
    return OWN_REPLY_TOKENS if lacks_reply(sample) else 0


def _truncate(sample: Sample) -> Sample:
    """Cut a sample off after the last token that will be scored. Its prompt stays whole."""
    labelled = _labelled(sample)
    # In prose every token is labelled, but only the second half is scored.
    limit = 2 * _MAX_SCORED_TOKENS - 1 if labelled[1:].all() else _MAX_SCORED_TOKENS
    length = int((labelled.cumsum(0) <= limit).sum())
    return {key: tensor[:, :length] for key, tensor in sample.items()}


def _without_last_reply(sample: Sample) -> Sample:
    """Turn a chat into the prompt for its last reply. Prose becomes a prompt as a whole."""
    labelled, ids = _labelled(sample), sample["input_ids"]
    reply_starts = (labelled[2:] & ~labelled[1:-1]).nonzero()[:, 0] + 2
    ids = ids[:, : int(reply_starts[-1])] if len(reply_starts) else ids
    return {"input_ids": ids, "labels": torch.full_like(ids, IGNORED_LABEL)}


def scored_token_count(model: nn.Module, sample: Sample) -> int:
    """Count the tokens of a sample that will be scored. For a pending reply, this is a guess."""
    if lacks_reply(sample):
        return OWN_REPLY_TOKENS * 3 // 4
    return int(split_prompt(model, sample).decoded.sum())


def split_data(
    model: nn.Module, batches: Iterable[Batch], tokens: int, own_replies: bool
) -> Splits:
    """Draw distinct samples from the batches at random, and divide them into the three splits.

    Args:
        model: The causal language model that will read the samples.
        batches: Token ids [batch, tokens], or mappings that hold them and perhaps `labels`.
        tokens: About how many tokens to draw in all.
        own_replies: Remove each sample's last reply, so that `with_own_replies` can add the
            model's own. This is implied if no sample has a reply.

    Returns:
        The splits, each with at least two samples. The same data always gives the same splits.

    Raises:
        InputError: If the batches are not token ids, or hold too few distinct samples.
    """
    check_batches(batches)
    samples = [row for batch in batches for row in _samples_in(batch) if token_count(row) > 1]
    if own_replies or all(map(lacks_reply, samples)):
        # A prompt must leave room in the context for a reply of at least two tokens.
        limit = context_length(model.config) - 2
        samples = [row for row in map(_without_last_reply, samples) if token_count(row) <= limit]
    else:
        samples = [_truncate(sample) for sample in samples if not lacks_reply(sample)]
    distinct = list({tuple(sample["input_ids"][0].tolist()): sample for sample in samples}.values())
    if len(distinct) < 2 * len(Splits._fields):
        raise InputError(
            f"the data has {len(distinct)} different sequences with something to score, and ship "
            "needs at least 6: two each to calibrate, to search and to confirm on"
        )
    splits, sizes = Splits([], [], []), [0, 0, 0]
    for sample in random.Random(0).sample(distinct, len(distinct)):
        # Each split first gets two samples. After that, a sample goes to the split that is
        # furthest behind its part of the tokens.
        index = min(range(3), key=lambda i: (min(len(splits[i]), 2), sizes[i] / _TOKEN_RATIO[i]))
        if sum(sizes) >= tokens and min(map(len, splits)) >= 2:
            # Long replies use up the tokens in a few samples, which give no usable standard error.
            # The confirmation split then goes on growing, unless the user asked for fewer tokens.
            if tokens < DEFAULT_TOKENS or _can_confirm(model, splits):
                break
            index = _CONFIRMATION
        splits[index].append(sample)
        scored = scored_token_count(model, sample)
        pending = scored if lacks_reply(sample) else 0
        if index == _CALIBRATION:
            sizes[index] += token_count(calibration_batch(sample)) + pending
        else:
            # A long prompt counts for less than its length, or too few replies would be scored.
            length = token_count(sample) + pending
            sizes[index] += min(length, max(2 * scored, length // 4))
    return splits


def with_own_replies(model: Any, splits: Splits, tokenizer: Any, path: Path) -> Splits:
    """Append the model's greedy reply to each prompt.

    Args:
        model: The original model.
        splits: Splits in which every sample is a prompt with no reply.
        tokenizer: The model's tokenizer, or None.
        path: A JSON file that caches the replies for later calls.

    Returns:
        The same splits, with each reply added to the `input_ids` and to the `labels`.
    """
    prompts = [sample for split in splits for sample in split]
    cache_key, replies = digest(prompts), None
    # If the file is missing, damaged or of other prompts, the replies are generated again.
    with suppress(OSError, ValueError, LookupError, TypeError):
        replies = json.loads(path.read_bytes())[cache_key]
    if replies is None:
        note(f"the original writes its own replies to {len(prompts)} prompts")
        ids = [prompt["input_ids"] for prompt in prompts]
        generated = generate_replies(model, ids, tokenizer, OWN_REPLY_TOKENS, progress)
        replies = [reply for reply, _ in generated]
        write_json(path, {cache_key: replies})
    samples = (
        {key: torch.cat([tensor, tensor.new_tensor([reply])], 1) for key, tensor in prompt.items()}
        for prompt, reply in zip(prompts, replies, strict=True)
    )
    return Splits(*(list(islice(samples, len(split))) for split in splits))


def _can_confirm(model: nn.Module, splits: Splits) -> bool:
    """Say whether the confirmation split is large enough for a usable standard error."""
    tokens = sum(scored_token_count(model, sample) for sample in splits.confirmation)
    return tokens >= _MIN_TOKENS and len(splits.confirmation) >= _MIN_SAMPLES


def warn_if_too_few_tokens(model: nn.Module, splits: Splits) -> None:
    """Warn if the confirmation split is too small to show that the budget holds on other text."""
    if not _can_confirm(model, splits):
        tokens = sum(scored_token_count(model, sample) for sample in splits.confirmation)
        warn(
            "too few tokens to tell whether the budget holds on other text: the confirmation split "
            f"has {tokens:,} to score in {len(splits.confirmation)} sequences, and should have "
            f"{_MIN_TOKENS:,} in {_MIN_SAMPLES}. Give more data, or a higher --tokens"
        )


def calibration_batch(sample: Sample) -> Sample:
    """Return the model's inputs for calibrating on a sample.

    Only replies will be masked, so the middle of a long prompt is left out.
    """
    ids, labelled = sample["input_ids"], _labelled(sample)
    prompt_length = int(labelled.int().argmax()) if labelled.any() else len(labelled)
    if prompt_length > _PROMPT_HEAD + _PROMPT_TAIL:
        ids = torch.cat([ids[:, :_PROMPT_HEAD], ids[:, prompt_length - _PROMPT_TAIL :]], 1)
    return {"input_ids": ids[:, :_MAX_CALIBRATION_TOKENS], "use_cache": False}


def shared_prefix_length(model: nn.Module, samples: list[Sample]) -> int:
    """Count the first tokens, such as a system prompt, that can be prefilled once for all."""
    # The cache of an unknown family may be of any kind, so it cannot be reused.
    if not family_of(model):
        return 0
    prompts = [row["input_ids"] if lacks_reply(row) else prompt_of(model, row) for row in samples]
    rows = [prompt[0].tolist() for prompt in prompts]
    # The first and the last row in sorted order share exactly the prefix that all rows share. Two
    # tokens are held back, since the first scored position needs a token before it.
    return max(common_length(min(rows), max(rows)) - 2, 0)


def prompt_of(model: nn.Module, sample: Sample) -> Tensor:
    """Return the ids [1, tokens] before a chat's first reply, or the first half of prose."""
    reply_start = int(split_prompt(model, sample).decoded[0].int().argmax())
    return sample["input_ids"][:, : max(reply_start, 1)]
