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
    """Measure the fraction of the masked layers' weights that a generation could skip.

    Counting zeros would slow the decoding down, so one more forward call replays it afterwards.

    Args:
        model: The model that generated, with the masks of `plan` on.
        plan: The thresholds and their options.
        ids: The prompt's token ids followed by the generated ones, [1, tokens].
        prompt_length: How many of those tokens are the prompt's.

    Returns:
        The sparsity over all decoding steps, or None if no step was masked.
    """
    masks = build_masks(find_hook_points(model), plan)
    # A kernel applies its mask after all hooks have run, so each counter masks the input itself.
    counters = {
        point: ZeroCounter(point, mask.before)
        for point, mask in masks.items()
        if any(mask.is_masked)
    }
    decoded = torch.arange(ids.shape[1] - 1, device=ids.device)[None] >= prompt_length
    tracker = TokenTracker(model, max(prompt_length, first_dense(plan.dense_prefix)))
    with AttachedHooks(tracker, counters), as_if_decoded(decoded):
        model(ids[:, :-1], use_cache=False)
    skipped = total = 0
    for point, counter in counters.items():
        zeros, elements = counter.totals.sum(1).tolist()
        skipped += zeros * point.layers[0].out_features
        total += elements * point.layers[0].out_features
    return skipped / total if total else None
