"""Finds a batch's labels, and the tokens of it that generation would decode."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._model.batches import Batch, arguments_of, input_ids_of
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.transformers_facts import is_transformers_model, parameter_names
from sparsecal._model.wrappers import unwrap
from sparsecal._utils import IGNORED_LABEL

_LABEL_NAME = re.compile(r"^(\w+_)?(labels?|targets?|tgt|y|yb)(_ids)?$")


class Labels(NamedTuple):
    values: Tensor  # [batch, tokens], with IGNORED_LABEL where there is none
    # True if each label is the token after its position, as nanoGPT's loader makes them. False if
    # it is the token at its position, as transformers takes them. None if they are neither.
    are_next_tokens: bool | None
    reach_model: bool  # they are among its arguments, so any loss that it returns is theirs


def find_labels(model: nn.Module, batch: Batch, shape: Sequence[int]) -> Labels | None:
    """Return a batch's labels for tokens of this shape, and how they line up with its token ids.

    They are its `labels`. For a model from outside transformers, they may also be any other tensor
    that repeats the token ids, or that the model takes under a name such as `targets`.
    """
    if isinstance(batch, Tensor):
        return None
    items: dict[Any, Any] = dict(batch) if isinstance(batch, Mapping) else dict(enumerate(batch))
    ids, keys = input_ids_of(model, batch), ["labels"]
    if ids is not None and not is_transformers_model(unwrap(model)):
        key_of_ids = next(key for key in items if items[key] is ids)
        keys += [key for key in items if key != key_of_ids]
    names_by_position: dict[Any, str] = dict(enumerate(parameter_names(unwrap(model))))
    for key in keys:
        values = items.get(key)
        if not isinstance(values, Tensor) or values.shape != tuple(shape):
            continue
        are_next_tokens = None
        is_named = bool(_LABEL_NAME.search(str(names_by_position.get(key, key))))
        if ids is not None and ids.shape == values.shape and not values.is_floating_point():
            values = values.long().where(values >= 0, IGNORED_LABEL)  # nanoGPT ignores -1
            are_next_tokens = _are_next_tokens(values, ids, is_named=key == "labels")
        if is_named or are_next_tokens is not None:
            reach_model = isinstance(key, str) or key < len(arguments_of(model, batch)[0])
            return Labels(values, are_next_tokens, reach_model)
    return None


def _are_next_tokens(labels: Tensor, ids: Tensor, is_named: bool) -> bool | None:
    # Only a position whose token differs from the next one tells. The end of a padded sequence or
    # of a packed document may fit neither way, so the majority decides.
    tells = (labels[:, :-1] != IGNORED_LABEL) & (ids[:, :-1] != ids[:, 1:])
    for are_next_tokens, tokens in ((False, ids[:, :-1]), (True, ids[:, 1:])):
        if 2 * (tells & (labels[:, :-1] == tokens)).sum() > tells.sum():
            return are_next_tokens
    return False if is_named and not tells.any() else None


class Replay(NamedTuple):
    """How whole sequences stand for a generation whose prompt is dense. Each is [batch, tokens]."""

    decoded: Tensor  # the tokens that are masked
    counted: Tensor  # the positions whose output may be scored


def replay_of(model: nn.Module, batch: Batch) -> Replay:
    """The decoded tokens are the labelled ones, as a chat's replies are, or all of a decoder's.

    A sequence whose labels leave nothing out has no prompt of its own, so its first half is one.
    """
    context, arguments = TokenTracker(model), arguments_of(model, batch)
    tokens, real = context.tokens(*arguments), context.real_tokens(*arguments)
    if tokens is None:
        raise InputError("a batch needs token ids or embeddings, to tell its prompt from the rest")
    real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if real is None else real
    if getattr(getattr(unwrap(model), "config", None), "is_encoder_decoder", False):
        return Replay(real, real)
    second_half = real & (real.cumsum(1) > real.sum(1, keepdim=True) // 2)
    if (labels := find_labels(model, batch, real.shape)) is None:
        return Replay(second_half, second_half)
    is_labelled = labels.values != IGNORED_LABEL
    if labels.are_next_tokens:
        is_labelled = torch.nn.functional.pad(is_labelled[:, :-1], (1, 0))
    # Nothing predicts a first token, so some collators leave out its label.
    has_prompt = (real & ~is_labelled & (real.cumsum(1) > 1)).any(1, keepdim=True)
    return Replay(
        torch.where(has_prompt, real & is_labelled, second_half), has_prompt | second_half
    )
