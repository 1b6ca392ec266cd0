"""Divides the data into the parts that calibrate, search and confirm."""

import hashlib
import random
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsecal._data.template import common_length
from sparsecal._errors import InputError, warn
from sparsecal._hf.families import family_of
from sparsecal._model.batches import Batch, check_batches, token_ids
from sparsecal._model.labels import replay_of
from sparsecal._model.sequences import is_plain_text, sequences_of
from sparsecal._model.transformers_facts import context_of
from sparsecal._shipping.ship_config import DEFAULT_TOKENS
from sparsecal._utils import IGNORED_LABEL

Sequence = dict[str, Any]  # a batch of one, with no padding

OWN_REPLY_TOKENS = 128
_SHARES = 3, 4, 8  # of the tokens. One that calibrates takes six passes, and one that searches five
_MOST_SCORED = 512  # of one sequence: more sequences give a surer error than longer ones
_MOST_CALIBRATED, _OPENING, _QUESTION = 512, 32, 64  # tokens: see `to_calibrate`
_FEW_TOKENS, _FEW_SEQUENCES = 1000, 8  # scored in one part: with fewer, its error is a guess


class Splits(NamedTuple):
    calibration: list[Sequence]
    search: list[Sequence]
    confirmation: list[Sequence]


def _sequences(batch: Batch) -> Iterable[Sequence]:
    given = batch if isinstance(batch, Mapping) else {"input_ids": _ids_of(batch)}
    if not is_plain_text(given):
        raise InputError("ship takes batches of token ids [batch, tokens], or mappings with those")
    for own in sequences_of(given):
        yield {
            name: own[name].cpu() for name in ("input_ids", "labels") if own.get(name) is not None
        }


def _ids_of(batch: Any) -> Tensor | None:
    return token_ids(batch) if isinstance(batch, Tensor | tuple | list) and len(batch) else None


def digest(sequences: list[Sequence]) -> str:
    values = [[each.tolist() for each in own.values()] for own in sequences]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def token_count(sequence: Sequence) -> int:
    return sequence["input_ids"].shape[1]


def _labelled(sequence: Sequence) -> Tensor:
    """[tokens], of which nothing predicts the first."""
    labelled = sequence["labels" if "labels" in sequence else "input_ids"][0] != IGNORED_LABEL
    labelled[0] = False
    return labelled


def lacks_reply(sequence: Sequence) -> bool:
    return not _labelled(sequence).any()


def _first(sequence: Sequence, tokens: int) -> Sequence:
    return {name: each[:, :tokens] for name, each in sequence.items()}


def _shortened(sequence: Sequence) -> Sequence:
    """Its whole prompt, and no more of its replies than is scored."""
    labelled = _labelled(sequence)
    most = 2 * _MOST_SCORED - 1 if labelled[1:].all() else _MOST_SCORED  # half of prose is a prompt
    return _first(sequence, int((labelled.cumsum(0) <= most).sum()))


def _without_last_reply(sequence: Sequence) -> Sequence:
    """Text with no prompt of its own is all prompt."""
    labelled, ids = _labelled(sequence), sequence["input_ids"]
    starts = (labelled[2:] & ~labelled[1:-1]).nonzero()[:, 0] + 2
    ids = ids[:, : int(starts[-1])] if len(starts) else ids
    return {"input_ids": ids, "labels": torch.full_like(ids, IGNORED_LABEL)}


def scored_count(model: nn.Module, sequence: Sequence) -> int:
    if lacks_reply(sequence):
        return OWN_REPLY_TOKENS * 3 // 4  # a guess, until it has one
    return int(replay_of(model, sequence).decoded.sum())


def divide(model: nn.Module, batches: Iterable[Batch], tokens: int, own_replies: bool) -> Splits:
    """A random choice of about so many tokens in all. No sequence is in two parts.

    With `own_replies`, or if none has a reply, each is a prompt that still `lacks_reply`.
    """
    check_batches(batches)
    every = [own for batch in batches for own in _sequences(batch) if token_count(own) > 1]
    if own_replies or all(map(lacks_reply, every)):
        room = context_of(model.config) - 2
        every = [own for own in map(_without_last_reply, every) if token_count(own) <= room]
    else:
        every = [_shortened(own) for own in every if not lacks_reply(own)]
    distinct = list({tuple(own["input_ids"][0].tolist()): own for own in every}.values())
    if len(distinct) < 2 * len(Splits._fields):
        raise InputError(
            f"the data has {len(distinct)} different sequences with something to score, and ship "
            "needs at least 6: two each to calibrate, to search and to confirm on"
        )
    parts, sizes = Splits([], [], []), [0, 0, 0]
    for own in random.Random(0).sample(distinct, len(distinct)):
        at = min(range(3), key=lambda at: (min(len(parts[at]), 2), sizes[at] / _SHARES[at]))
        if sum(sizes) >= tokens and min(map(len, parts)) >= 2:
            # Long replies use up the tokens in a few sequences, which give no usable error.
            if tokens < DEFAULT_TOKENS or _can_confirm(model, parts):
                break
            at = 2
        parts[at].append(own)
        scored = scored_count(model, own)
        whole = token_count(own if at else to_calibrate(own)) + scored * lacks_reply(own)
        # A long prompt counts for less, or there would be too few replies to score.
        sizes[at] += min(whole, max(2 * scored, whole // 4)) if at else whole
    return parts


def _can_confirm(model: nn.Module, parts: Splits) -> bool:
    tokens = sum(scored_count(model, own) for own in parts.confirmation)
    return tokens >= _FEW_TOKENS and len(parts.confirmation) >= _FEW_SEQUENCES


def warn_if_few(model: nn.Module, parts: Splits) -> None:
    if not _can_confirm(model, parts):
        tokens, count = sum(scored_count(model, own) for own in parts[2]), len(parts[2])
        warn(
            f"too few tokens to tell whether the budget holds on other text: the part that "
            f"confirms has {tokens:,} to score in {count} sequences, and should have "
            f"{_FEW_TOKENS:,} in {_FEW_SEQUENCES}. Give more data, or a higher --tokens"
        )


def to_calibrate(sequence: Sequence) -> Sequence:
    """Without the middle of a long prompt, since only replies are masked."""
    ids, labelled = sequence["input_ids"], _labelled(sequence)
    prompt = int(labelled.int().argmax()) if labelled.any() else len(labelled)
    if prompt > _OPENING + _QUESTION:
        ids = torch.cat([ids[:, :_OPENING], ids[:, prompt - _QUESTION :]], 1)
    return {"input_ids": ids[:, :_MOST_CALIBRATED], "use_cache": False}


def shared_length(model: nn.Module, sequences: list[Sequence]) -> int:
    """How many first tokens all their prompts have in common, as of a system prompt."""
    if not family_of(model):  # its cache may be of any kind
        return 0
    prompts = [own["input_ids"] if lacks_reply(own) else prompt_of(model, own) for own in sequences]
    rows = [each[0].tolist() for each in prompts]
    return max(
        common_length(min(rows), max(rows)) - 2, 0
    )  # the first score needs a token before it


def prompt_of(model: nn.Module, sequence: Sequence) -> Tensor:
    """The ids before its first reply, or else its first half."""
    first = int(replay_of(model, sequence).decoded[0].int().argmax())
    return sequence["input_ids"][:, : max(first, 1)]
