"""Divides the data into three parts: to calibrate on, to search on, and to confirm on."""

import hashlib
import random
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._model.batches import Batch, check_batches, replay_of, token_ids
from sparsecal._model.scopes import IGNORED_LABEL
from sparsecal._model.sequences import is_plain_text, sequences_of

Sequences = list[dict[str, Any]]

_FEW_TOKENS, _FEW_SEQUENCES = 1000, 8  # scored in one part: with fewer, its error is a guess


class Parts(NamedTuple):
    calibration: Sequences
    search: Sequences
    confirmation: Sequences


def _sequences(batch: Batch) -> Iterable[dict[str, Any]]:
    given = batch if isinstance(batch, Mapping) else {"input_ids": _ids_of(batch)}
    if not is_plain_text(given):
        raise InputError("ship takes batches of token ids [batch, tokens], or mappings with those")
    for own in sequences_of(given):
        kept = {
            name: own[name].cpu() for name in ("input_ids", "labels") if own.get(name) is not None
        }
        yield kept | {"use_cache": False}


def _ids_of(batch: Any) -> Tensor | None:
    return token_ids(batch) if isinstance(batch, Tensor | tuple | list) and len(batch) else None


def digest(sequences: Sequences) -> str:
    values = [
        [each.tolist() for each in own.values() if isinstance(each, Tensor)] for own in sequences
    ]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def divide(model: nn.Module, batches: Iterable[Batch], tokens: int) -> Parts:
    """A random choice of about so many tokens in all. No sequence is in two parts."""
    check_batches(batches)
    distinct = {
        tuple(own["input_ids"][0].tolist()): own
        for batch in batches
        for own in _sequences(batch)
        if own["input_ids"].shape[1] > 1
        and ("labels" not in own or (own["labels"][:, 1:] != IGNORED_LABEL).any())
    }
    if len(distinct) < 2 * len(Parts._fields):
        raise InputError(
            f"the data has {len(distinct)} different sequences with something to score, and ship "
            "needs at least 6: two each to calibrate, to search and to confirm on"
        )
    parts, sizes = Parts([], [], []), [0, 0, 0]
    for own in random.Random(0).sample(list(distinct.values()), len(distinct)):
        if sum(sizes) >= tokens and min(map(len, parts)) >= 2:
            break
        smallest = min(range(3), key=lambda at: (min(len(parts[at]), 2), sizes[at]))
        parts[smallest].append(own)
        sizes[smallest] += own["input_ids"].numel()
    _warn_if_few(model, parts)
    return parts


def _warn_if_few(model: nn.Module, parts: Parts) -> None:
    held_back = parts.search, parts.confirmation
    tokens = min(
        sum(int(replay_of(model, own).decoded.sum()) for own in each) for each in held_back
    )
    if tokens < _FEW_TOKENS or min(map(len, held_back)) < _FEW_SEQUENCES:
        warn(
            f"too few tokens to tell whether the budget holds on other text: a held-back part has "
            f"{tokens:,} to score in {min(map(len, held_back))} sequences, and should have "
            f"{_FEW_TOKENS:,} in {_FEW_SEQUENCES}. Give more data"
        )


def prompt_of(model: nn.Module, sequence: dict[str, Any]) -> Tensor:
    """The ids before its first reply, or else its first half."""
    first = int(replay_of(model, sequence).decoded[0].int().argmax())
    return sequence["input_ids"][:, : max(first, 1)]
