"""Which positions of a model's output are scored, and the token that each should predict."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparsecal._model.batches import Batch, real_tokens, token_ids
from sparsecal._model.outputs import is_over_vocabulary
from sparsecal._model.scopes import IGNORED_LABEL, is_causal
from sparsecal._model.wrappers import unwrap


class Scored(NamedTuple):
    """Each is [batch, tokens]."""

    kept: Tensor | None  # the positions that count; None for an output that counts whole
    targets: Tensor | None = None  # for a language model; IGNORED_LABEL where there is none
    by_labels: bool = False  # whether labels leave out more than the padding

    def among(self, counted: Tensor) -> "Scored":
        if self.kept is None or self.kept.shape != counted.shape:
            return self  # an output with no token axis
        return self._replace(kept=self.kept & counted.to(self.kept.device))


def scored_tokens(model: nn.Module, batch: Batch, output: Tensor) -> Scored:
    real = real_tokens(model, batch, output)
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or output.dim() < 3 or labels.shape != output.shape[:2]:
        labels = None
    is_language = is_over_vocabulary(model, output)
    if labels is None and not is_language:
        return Scored(real)
    if real is None:
        real = output.new_ones(output.shape[:2], dtype=torch.bool)
    tokens = token_ids(batch) if labels is None else labels
    inner, targets = unwrap(model), torch.full_like(real, IGNORED_LABEL, dtype=torch.long)
    labelled = real if labels is None else real & (labels != IGNORED_LABEL).to(real.device)
    by_labels = not torch.equal(labelled, real)

    if getattr(getattr(inner, "config", None), "is_encoder_decoder", False):
        targets = targets if labels is None else labels.to(targets)
    elif is_language and is_causal(inner) is not False:
        if tokens is not None and tokens.shape == real.shape:
            targets[:, :-1] = tokens.to(targets)[:, 1:].where(real[:, 1:], IGNORED_LABEL)
        labelled = real & (targets != IGNORED_LABEL)  # a label is for the position before it
    return Scored(labelled if by_labels else real, targets if is_language else None, by_labels)
