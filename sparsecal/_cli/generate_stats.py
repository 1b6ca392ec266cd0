"""Measures the sparsity that `sparsecal generate` reports."""

import torch
from torch import Tensor, nn

from sparsecal._masking.mask import build_masks
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.scopes import as_if_decoded, first_dense
from sparsecal._model.tokens import TokenTracker
from sparsecal._run.plan import Plan


@torch.no_grad()
def decoded_sparsity(model: nn.Module, plan: Plan, ids: Tensor, prompt_length: int) -> float | None:
    """Model-wide sparsity over the decoding steps that gave `ids` [1, tokens].

    The model has these masks on. One more pass replays the steps, since counting would slow them.
    """
    masks = build_masks(find_hook_points(model), plan)
    # Each masks for itself, since a kernel's mask comes after every hook.
    counters = {
        hook_point: ZeroCounter(hook_point, m.before)
        for hook_point, m in masks.items()
        if any(m.chosen)
    }
    decoded = torch.arange(ids.shape[1] - 1, device=ids.device)[None] >= prompt_length
    counting = TokenTracker(model, max(prompt_length, first_dense(plan.dense_prefix)))
    with AttachedHooks(counting, counters), as_if_decoded(decoded):
        model(ids[:, :-1], use_cache=False)
    skipped = total = 0
    for hook_point, counter in counters.items():
        zeros, elements = counter.totals.sum(1).tolist()
        skipped += zeros * hook_point.layers[0].out_features
        total += elements * hook_point.layers[0].out_features
    return skipped / total if total else None
