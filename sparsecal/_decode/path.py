"""Tells which path a model decodes by."""

from typing import Any

from torch import nn

from sparsecal._decode.decoder import NotCoveredError, check_family
from sparsecal._decode.report import NOT_YET, WITHOUT_KERNELS, Decoding, report_of
from sparsecal._errors import InputError
from sparsecal._hooks.applied import applied_to, holds_masks
from sparsecal._model.sites import find_sites
from sparsecal._model.wrappers import unwrap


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
        return Decoding("layer by layer", _obstacle(inner) or NOT_YET)
    return WITHOUT_KERNELS


def _obstacle(model: Any) -> str | None:
    try:
        check_family(model)
    except NotCoveredError as error:
        return str(error)
    routers = (site.module for site in find_sites(model) if site.layers[0].role == "router")
    return "its routers are masked" if any(map(holds_masks, routers)) else None


def forecast(model: Any) -> str:
    """How a loaded model will decode one sequence, as far as its modules show."""
    if obstacle := _obstacle(model):
        return f"layer by layer, with no fused step: {obstacle}"
    is_rounded = any(site.width for site in find_sites(model))
    on_gpu = check_family(model).on_gpu and not is_rounded
    return f"by the fused step, on a CPU{' or a CUDA GPU' if on_gpu else ''}"
