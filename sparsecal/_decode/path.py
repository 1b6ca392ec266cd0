"""Tells which path a model decodes by."""

from typing import Any

from torch import nn

from sparsecal._decode.decoder import check_family, family_obstacle
from sparsecal._decode.report import NOT_YET, WITHOUT_KERNELS, Decoding, report_of
from sparsecal._errors import InputError
from sparsecal._hooks.applied import applied_to, holds_masks
from sparsecal._model.wrappers import unwrap
from sparsecal._run.plan import Plan
from sparsecal._run.widths import Weights


def decoding(model: nn.Module) -> Decoding:
    """Which path decoded the model's last token, and why.

    Its `path` is "fused step", "layer by layer" or "dense", and its `reason` a sentence.

    Args:
        model: Any model. For a pipeline, give its `model`.

    Example:
        >>> with sparsecal.sparsify(model, result, kernels=True):
        ...     _ = model.generate(batches[0][:1], min_new_tokens=2, max_new_tokens=2)
        ...     sparsecal.decoding(model).path
        'fused step'
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    inner = unwrap(model)
    if not (holds_masks(inner) or applied_to(model)):
        return Decoding("dense", "the model has no masks")
    if last := report_of(inner).last:
        return last
    if holds_masks(inner):  # a loaded model has no kernels before its first call
        return Decoding("layer by layer", family_obstacle(inner) or NOT_YET)
    return WITHOUT_KERNELS


def forecast(model: Any, plan: Plan, weights: Weights | None) -> str:
    """How a model will decode one sequence once it is exported, as far as its modules show."""
    masks_routers = any(rule.layer.role == "router" for rule in plan.rules)
    if obstacle := family_obstacle(model) or (masks_routers and "its routers are masked"):
        return f"layer by layer, with no fused step: {obstacle}"
    on_gpu = check_family(model).on_gpu and not weights
    return f"by the fused step, on a CPU{' or a CUDA GPU' if on_gpu else ''}"
