"""Takes a padded or packed batch apart into its sequences."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsecal._model.batches import Batch, token_ids
from sparsecal._model.scopes import real_in_packed

# What tells attention where packed documents begin, or where the padding is.
_LAYOUT = {"attention_mask", "position_ids", "seq_idx"}
_LAYOUT |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def _places(batch: Mapping[str, Any], ids: Tensor) -> list[list[Tensor]]:
    """For each row, the places of each document's tokens. A document's positions restart."""
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    real = real_in_packed(ids, positions, ()) if mask is None else mask
    real = torch.ones_like(ids) if real is None else real
    found = []
    for row in range(len(ids)):
        places, starts = real[row].nonzero()[:, 0], []
        if positions is not None:
            own = positions.expand_as(ids)[row, places]
            starts = ((own[1:] <= own[:-1]).nonzero()[:, 0] + 1).tolist()
        found.append(list(places.tensor_split(starts)) if len(places) else [])
    return found


def is_plain_text(batch: Mapping[str, Any]) -> bool:
    """Whether it has token ids, and no mask or positions of another form than theirs."""
    if (ids := token_ids(batch)) is None:
        return False
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    return (mask is None or getattr(mask, "shape", None) == ids.shape) and (
        positions is None or positions.shape in (ids.shape, (1, ids.shape[1]))
    )


def sequences_of(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each as a batch of its own, with no padding. The batch is `is_plain_text`."""
    ids = batch["input_ids"]
    for row, documents in enumerate(_places(batch, ids)):
        for places in documents:
            yield {
                name: value[row, places][None] if _is_per_token(value, ids) else value
                for name, value in batch.items()
                if name not in _LAYOUT
            }


def _is_per_token(value: Any, ids: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == ids.shape


def unpacked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, with each that packs several documents into a row replaced by those."""
    for batch in batches:
        if (
            isinstance(batch, Mapping)
            and batch.get("position_ids") is not None
            and is_plain_text(batch)
            and any(len(row) > 1 for row in _places(batch, batch["input_ids"]))
        ):
            # A lone token, as where a row ends, has nothing to predict and no loss.
            yield from (own for own in sequences_of(batch) if own["input_ids"].numel() > 1)
        else:
            yield batch
