"""Splits a padded or packed batch into its separate sequences."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsecal._model.batches import Batch, token_ids
from sparsecal._model.scopes import non_padding_of_packed

# These entries tell attention where the padding is, or where packed documents begin. A single
# unpadded sequence needs none of them.
_LAYOUT_KEYS = {"attention_mask", "position_ids", "seq_idx"}
_LAYOUT_KEYS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def _documents(batch: Mapping[str, Any]) -> Iterator[tuple[int, Tensor]]:
    """Yield the row of each document in a batch, and the columns of its non-padding tokens.

    A new document begins wherever the position ids fail to increase.
    """
    ids, positions = batch["input_ids"], batch.get("position_ids")
    if (non_padding := batch.get("attention_mask")) is None:
        non_padding = non_padding_of_packed(ids, positions, ())
    if non_padding is None:
        non_padding = torch.ones_like(ids)
    for row in range(len(ids)):
        columns, starts = non_padding[row].nonzero()[:, 0], []
        if positions is not None:
            row_positions = positions.expand_as(ids)[row, columns]
            starts = ((row_positions[1:] <= row_positions[:-1]).nonzero()[:, 0] + 1).tolist()
        if len(columns):
            yield from ((row, document) for document in columns.tensor_split(starts))


def is_plain_text(batch: Mapping[str, Any]) -> bool:
    """Say whether `sequences_of` can split a batch.

    Args:
        batch: A mapping of the model's arguments.

    Returns:
        True if it has token ids [batch, tokens], and any attention mask or position ids have the
        same shape. Position ids may also be [1, tokens].
    """
    if (ids := token_ids(batch)) is None:
        return False
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    mask_fits = mask is None or getattr(mask, "shape", None) == ids.shape
    return mask_fits and (positions is None or positions.shape in (ids.shape, (1, ids.shape[1])))


def sequences_of(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Split a batch into its sequences, and drop the padding.

    Args:
        batch: A batch for which `is_plain_text` is True.

    Yields:
        A batch for each sequence or packed document. Its per-token tensors are [1, tokens, ...].
    """
    for row, columns in _documents(batch):
        yield {
            name: value[row, columns][None] if _is_per_token(value, batch["input_ids"]) else value
            for name, value in batch.items()
            if name not in _LAYOUT_KEYS
        }


def _is_per_token(value: Any, ids: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == ids.shape


def _is_packed(batch: Mapping[str, Any]) -> bool:
    """Say whether any row of the batch holds several documents."""
    if batch.get("position_ids") is None or not is_plain_text(batch):
        return False
    rows = [row for row, _ in _documents(batch)]
    return len(rows) > len(set(rows))


def unpacked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Replace each batch that packs several documents into a row by its separate documents.

    Args:
        batches: Batches of any form.

    Yields:
        Each batch that is not packed as it is, and a batch for each document of the others.
    """
    for batch in batches:
        if isinstance(batch, Mapping) and _is_packed(batch):
            # A document of one token, as where a row ends, has nothing to predict and no loss.
            yield from (part for part in sequences_of(batch) if part["input_ids"].numel() > 1)
        else:
            yield batch
