"""Turns the kernels on for a model, and off again."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsecal._errors import InputError
from sparsecal._hf.describe import Kernels, check_family, family_obstacle
from sparsecal._hf.families import family_of
from sparsecal._hf.layers import (
    SparseForward,
    can_take_experts,
    choose_sites,
    contiguous_state,
    input_major,
    own_forward,
)
from sparsecal._hf.report import FUSED, NOT_YET, WITHOUT_KERNELS, Decoding, report_of
from sparsecal._hf.rounded import SparseExperts, row_names
from sparsecal._masking.mask import Mask, no_mask
from sparsecal._masking.masks import applied_to, holds_masks
from sparsecal._model.sites import Site, find_sites
from sparsecal._model.tokens import Positions
from sparsecal._model.transformers import is_decoding
from sparsecal._model.visitor import Hook
from sparsecal._model.wrappers import unwrap
from sparsecal._run.plan import Plan
from sparsecal._widths import Weights


@contextmanager
def _standing_in(module: nn.Module, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    own = vars(module)
    earlier, own[method] = own.get(method), stand_in
    try:
        yield
    finally:
        own.pop(method, None)
        if earlier is not None:
            own[method] = earlier


def _wants_gpu_step(model: Any) -> bool:
    """Layer by layer, a GPU is faster with no kernels, so only a fused step is of use there."""
    is_covered = not family_obstacle(model) and check_family(model).on_gpu
    return is_covered and all(weight.is_cuda for weight in model.parameters())


@contextmanager
def accelerate(
    model: nn.Module, masks: Mapping[Site, Mask], positions: Positions
) -> Iterator[Collection[Site]]:
    """Put kernels behind the sites that they can serve, and yield those whose masks they apply."""
    inner, every_site = unwrap(model), find_sites(model)
    report, on_gpu = report_of(inner), _wants_gpu_step(inner)
    with ExitStack() as undo:  # unwinds at once if memory runs out part of the way
        undo.callback(setattr, report, "last", None)
        rows = (getattr(module, name) for module in inner.modules() for name in row_names(module))
        if away := next((each.device for each in rows if not each.is_cpu), None):
            reason = f"rounded weights gain no speed on {away}, since their kernels need the CPU"
            report.note(Decoding("dense", reason))
            yield ()
            return
        sites = choose_sites(model, every_site, masks, on_gpu)
        experts = [site for site in every_site if site.product and can_take_experts(site.module)]
        undo.enter_context(inner.register_state_dict_post_hook(contiguous_state))
        for module in dict.fromkeys(s.module for s in (*sites, *experts) if not s.width):
            undo.enter_context(input_major(module))
        kernels = _kernels_for(sites, experts, masks, positions)
        for module, forward in kernels.items():
            undo.enter_context(_standing_in(module, "forward", forward))
        masked = {site.module for site, mask in masks.items() if any(mask.limits.chosen)}
        if family_of(inner) and own_forward(inner) is None and kernels:
            undo.enter_context(_fused(inner, kernels, positions, on_gpu))
        elif not masked.isdisjoint(kernels):
            undo.enter_context(_without_step(inner))
        if masked.isdisjoint(kernels):
            report.note(Decoding("dense", _why_no_kernel(inner, every_site)))
        yield set(sites)


def _kernels_for(
    sites: list[Site], experts: list[Site], masks: Mapping[Site, Mask], positions: Positions
) -> Kernels:
    unmasked = no_mask()
    layers = {s.module: SparseForward(s, masks.get(s, unmasked), positions) for s in sites}
    given = {(site.module, site.product): mask for site, mask in masks.items()}
    banks: dict[nn.Module, dict[str, Mask]] = {}
    for site in experts:
        mask = given.get((site.module, site.product)) or no_mask(len(site.layers))
        banks.setdefault(site.module, {})[str(site.product)] = mask
    return {**layers, **{module: SparseExperts(module, own) for module, own in banks.items()}}


def _why_no_kernel(model: Any, sites: list[Site]) -> str:
    if not any(site.device.type == "cuda" for site in sites):
        return "no masked layer suits the kernels, which take plain layers of floats on a CPU"
    if obstacle := family_obstacle(model):
        return f"a GPU gains only by the fused step, and {obstacle}"
    if not check_family(model).on_gpu:
        return f"the fused step of {type(model).__name__} needs the CPU"
    return "the GPU's fused step needs plain weights, all on one GPU"


@contextmanager
def _fused(model: Any, kernels: Kernels, positions: Positions, on_gpu: bool) -> Iterator[None]:
    from sparsecal._hf.fused import (
        FusedForward,  # late: it imports transformers
        NextInputs,
    )

    forward = FusedForward(model, kernels, positions, on_gpu)
    with (
        _standing_in(model, "forward", forward),
        _standing_in(model, "prepare_inputs_for_generation", NextInputs(model, forward)),
    ):
        yield


def _without_step(model: nn.Module) -> RemovableHandle:
    """Say why, once the model decodes a token."""
    report, decoding = report_of(model), Decoding("layer by layer", str(family_obstacle(model)))
    report.last = decoding

    def note(_: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and is_decoding(args, kwargs):
            report.note(decoding)

    return model.register_forward_pre_hook(Hook(note), with_kwargs=True)


def fused_obstacle(model: nn.Module) -> str | None:
    """Why the last token of a model with kernels missed the fused step. None if it did not."""
    last = report_of(unwrap(model)).last
    return "the kernels are off" if last is None else None if last is FUSED else last.reason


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
