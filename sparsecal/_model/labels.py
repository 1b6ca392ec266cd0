"""Finds the labels of a batch, and the tokens of the batch that generation would decode."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._model.batches import Batch, arguments_of, input_ids_of
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.transformers_facts import (
    is_encoder_decoder,
    is_transformers_model,
    parameter_names,
)
from sparsecal._model.wrappers import unwrap
from sparsecal._utils import IGNORED_LABEL

# Hand-written models take their labels under names like these.
_LABEL_NAME = re.compile(r"^(\w+_)?(labels?|targets?|tgt|y|yb)(_ids)?$")


class Labels(NamedTuple):
    """The labels of a batch.

    Attributes:
        values: The labels [batch, tokens], with IGNORED_LABEL where a position has none.
        are_next_tokens: True if each label is the token after its position, as nanoGPT's loader
            makes them. False if it is the token at its position, as transformers takes them. None
            if the labels are neither.
        reach_model: Whether the model gets them as an argument, so that its loss is over them.
    """

    values: Tensor
    are_next_tokens: bool | None
    reach_model: bool


def find_labels(model: nn.Module, batch: Batch, shape: Sequence[int]) -> Labels | None:
    """Return a batch's labels for tokens of this shape, and how they line up with its token ids.

    The labels are the batch's `labels`. For a model from outside transformers, they may also be any
    other tensor that repeats the token ids, or that the model takes under a name such as `targets`.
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
        has_label_name = bool(_LABEL_NAME.search(str(names_by_position.get(key, key))))
        if ids is not None and ids.shape == values.shape and not values.is_floating_point():
            # nanoGPT marks an ignored label with -1, so every negative label counts as ignored.
            values = values.long().where(values >= 0, IGNORED_LABEL)
            are_next_tokens = _are_next_tokens(values, ids, is_called_labels=key == "labels")
        if has_label_name or are_next_tokens is not None:
            reach_model = isinstance(key, str) or key < len(arguments_of(model, batch)[0])
            return Labels(values, are_next_tokens, reach_model)
    return None


def _are_next_tokens(labels: Tensor, ids: Tensor, is_called_labels: bool) -> bool | None:
    """Work out `Labels.are_next_tokens` from labels and token ids of the same shape."""
    # Only a position whose token differs from the next one is informative. The end of a padded
    # sequence or of a packed document may fit neither way, so the majority decides.
    informative = (labels[:, :-1] != IGNORED_LABEL) & (ids[:, :-1] != ids[:, 1:])
    for are_next_tokens, tokens in ((False, ids[:, :-1]), (True, ids[:, 1:])):
        if 2 * (informative & (labels[:, :-1] == tokens)).sum() > informative.sum():
            return are_next_tokens
    # Without any evidence, an entry called `labels` is taken to follow transformers' convention.
    return False if is_called_labels and not informative.any() else None


class Replay(NamedTuple):
    """How one forward call over whole sequences imitates a generation whose prompt is dense.

    Attributes:
        decoded: True at the tokens that generation would decode, which are masked. [batch, tokens].
        scorable: True at the positions whose output may be scored. [batch, tokens].
    """

    decoded: Tensor
    scorable: Tensor


def split_prompt(model: nn.Module, batch: Batch) -> Replay:
    """Split each sequence of a batch into a prompt and the tokens that count as decoded.

    The decoded tokens are the labeled ones, such as a chat's replies. If the labels of a sequence
    leave nothing out, or there are none, its first half is the prompt. In an encoder-decoder, all
    of the decoder's tokens count as decoded.

    Args:
        model: The model that will get the batch. It is not called.
        batch: One batch, with token ids or embeddings.

    Returns:
        The decoded tokens and the scorable positions, each as a bool tensor [batch, tokens].
    """
    tracker, arguments = TokenTracker(model), arguments_of(model, batch)
    tokens, non_padding = tracker.token_tensor(*arguments), tracker.non_padding(*arguments)
    if tokens is None:
        raise InputError("a batch needs token ids or embeddings, to tell its prompt from the rest")
    if non_padding is None:
        non_padding = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    if is_encoder_decoder(unwrap(model)):
        return Replay(non_padding, non_padding)
    second_half = non_padding & (non_padding.cumsum(1) > non_padding.sum(1, keepdim=True) // 2)
    if (labels := find_labels(model, batch, non_padding.shape)) is None:
        return Replay(second_half, second_half)
    is_labeled = labels.values != IGNORED_LABEL
    if labels.are_next_tokens:
        is_labeled = torch.nn.functional.pad(is_labeled[:, :-1], (1, 0))
    # Nothing predicts a first token, so some collators drop its label. That marks no prompt.
    has_prompt = (non_padding & ~is_labeled & (non_padding.cumsum(1) > 1)).any(1, keepdim=True)
    decoded = torch.where(has_prompt, non_padding & is_labeled, second_half)
    return Replay(decoded, has_prompt | second_half)
