"""Turns the kernels on for a model, and off again."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from sparsecal._decode.layers import SparseForward, choose_sites
from sparsecal._decode.layout import contiguous_state, input_major
from sparsecal._decode.llama import NotCoveredError, check_family, read_decoder
from sparsecal._decode.packed import PackedLinear
from sparsecal._errors import warn
from sparsecal._hooks.mask import Mask, no_mask
from sparsecal._model.positions import Positions
from sparsecal._model.sites import Site, find_sites
from sparsecal._model.wrappers import unwrap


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
    try:
        check_family(model)
    except NotCoveredError:
        return False
    return all(weight.is_cuda for weight in model.parameters())


@contextmanager
def accelerate(
    model: nn.Module, masks: Mapping[Site, Mask], positions: Positions
) -> Iterator[Collection[Site]]:
    """Take over the sites that a kernel can serve, masks included, and yield those sites."""
    inner, forwards = unwrap(model), {}
    packed = (m for m in inner.modules() if isinstance(m, PackedLinear))
    if away := next((layer for layer in packed if not layer.rows.is_cpu), None):
        warn(
            f"rounded weights gain no speed on {away.rows.device}, where every product unpacks "
            "them: their kernels need the CPU"
        )
        yield ()
        return
    on_gpu = _wants_gpu_step(inner)
    sites, unmasked = choose_sites(model, find_sites(model), masks, on_gpu), no_mask()
    if not any(site in masks and any(masks[site].limits.chosen) for site in sites):
        warn(
            "no masked layer suits the kernels, so nothing gets faster: they take plain linear "
            "layers in fp32, bf16 or fp16 on a CPU, and Llama-shaped models on a CUDA GPU"
        )
    with ExitStack() as undo:  # unwinds at once if memory runs out part of the way
        undo.enter_context(inner.register_state_dict_post_hook(contiguous_state))
        for site in sites:
            if not isinstance(site.module, PackedLinear):
                undo.enter_context(input_major(site.module))
        for site in sites:
            forwards[site.module] = SparseForward(site, masks.get(site, unmasked), positions)
            undo.enter_context(_standing_in(site.module, "forward", forwards[site.module]))
        try:
            decoder = read_decoder(inner, forwards)
        except NotCoveredError as error:
            if on_gpu:
                warn(f"nothing gets faster on this GPU: {error}")
        else:
            from sparsecal._decode.fused import (  # late, since transformers is slow to import
                FusedForward,
                NextInputs,
            )

            fused = FusedForward(inner, decoder, positions, on_gpu)
            undo.enter_context(_standing_in(inner, "forward", fused))
            prepare = NextInputs(inner, fused)
            undo.enter_context(_standing_in(inner, "prepare_inputs_for_generation", prepare))
        yield set(sites)


def fused_obstacle(model: nn.Module) -> str | None:
    """Why a model with kernels did not take the fused step in its last call. None if it did."""
    inner = unwrap(model)
    if hasattr(inner.forward, "obstacle"):
        return inner.forward.obstacle
    forwards = {m: m.forward for m in inner.modules() if isinstance(m.forward, SparseForward)}
    try:
        if forwards:
            read_decoder(inner, forwards)
        else:  # a loaded model has no kernels before its first call
            check_family(inner)
    except NotCoveredError as error:
        return str(error)
    return "the kernels are off"
