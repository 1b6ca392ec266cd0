"""Turns a model's layers into rounded ones."""

import copy
import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._engine.tiles import packed_shape
from sparsecal._errors import InputError, name_some, warn
from sparsecal._hf.calls import example_for, keeping_weights
from sparsecal._hf.families import family_of, has_scaled_rows
from sparsecal._hf.layers import is_plain_experts, is_plain_linear, own_forward, weight_rows
from sparsecal._hf.products import pack
from sparsecal._hf.rounded import PackedEmbedding, PackedExperts, PackedLinear, row_names
from sparsecal._model.batches import evaluating
from sparsecal._model.sites import find_sites, rounded_to
from sparsecal._model.transformers import (
    CACHE_NAMES,
    PRODUCTS,
    cache_in,
    forget_lost_ties,
    has_usual_form,
    is_transformers_model,
    parameter_names,
)
from sparsecal._widths import WIDTHS, Weights


def packed_weights(model: nn.Module) -> Weights | None:
    """What `pack_model` was given for this model, or None if it has no packed layer."""
    return rounded_to(find_sites(model))


def state_size(model: nn.Module) -> int:
    """How many numbers the parameters and packed weights hold, counted once for each name."""
    modules = (module for _, module in model.named_modules(remove_duplicate=False))
    packed = sum(getattr(module, name).numel() for module in modules for name in row_names(module))
    return packed + sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False))


def size_of(model: nn.Module, weights: Weights | None = None) -> int:
    """The bytes that the model's weights take, once they are rounded to `weights`."""
    chosen = (
        _packable(model, weights, weights_read_outside(model, lambda _: None)) if weights else {}
    )
    widths = {model.get_submodule(name): WIDTHS[own] for name, own in chosen.items()}
    rounded = (
        math.prod(packed_shape(each.in_features, each.out_features, widths[site.module]))
        for site in find_sites(model)
        if site.module in widths
        for each in site.layers
    )
    gone = {each for module in widths for each in module.parameters() if each.dim() > 1}
    packed = (getattr(module, name) for module in model.modules() for name in row_names(module))
    return sum(rounded) + sum(each.nbytes for each in {*model.parameters(), *packed} - gone)


def _packable(model: nn.Module, weights: Weights, read: set[Tensor]) -> dict[str, Weights]:
    """The name and the width of each module that `pack_model` replaces."""
    names, chosen, left = {module: name for name, module in model.named_modules()}, {}, set()
    for site in find_sites(model):
        module, role = site.module, site.layers[0].role
        if role in ("router", "adapter"):
            continue  # they are small, and much depends on them
        is_plain = is_plain_linear(module) and not site.obstacle and module.weight not in read
        if (is_plain or is_plain_experts(module)) and own_forward(module) is None:
            chosen[names[module]] = WIDTHS[weights].head if role == "head" else weights
        else:
            left.add(names[module])
    if left:
        warn(
            "these are no plain linear layers or experts, or the model reads their weights itself, "
            f"so they are not rounded: {name_some(sorted(left))}"
        )
    return chosen


def replace_layer(model: nn.Module, name: str, weights: Weights) -> Any:
    """Put an empty packed layer, or empty packed experts, wherever that module is."""
    old: Any = model.get_submodule(name)
    new: nn.Module
    if has_usual_form(old):
        new = PackedExperts(old, weights)
    else:
        inputs, outputs = weight_rows(old).shape
        new = PackedLinear(inputs, outputs, weights, old.bias)
    _replace(model, old, new)
    return new


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    new.train(old.training)
    for parent in list(model.modules()):
        parent._modules.update({key: new for key, child in parent._modules.items() if child is old})


def _is_plain_embedding(module: Any) -> bool:
    return (type(module) is nn.Embedding or has_scaled_rows(module)) and module.max_norm is None


def pack_model(
    model: nn.Module, weights: Weights, release: Callable[[Tensor], None] = lambda _: None
) -> None:
    """Round the model's linear layers and experts in place, one at a time.

    `release` gets each old weight that the model no longer holds.
    """
    chosen = _packable(model, weights, weights_read_outside(model, release))
    if not chosen:
        raise InputError(f"{type(model).__name__} has no plain linear layer to round to {weights}")
    embeddings = list(filter(_is_plain_embedding, model.modules()))
    for name, own in chosen.items():
        old: Any = model.get_submodule(name)
        packed = dict(_packed_buffers(old, name, own))
        new = replace_layer(model, name, own)
        vars(new).update(packed)
        for embedding in embeddings:
            if embedding.weight is old._parameters.get("weight"):
                _replace(model, embedding, PackedEmbedding(new, embedding))
        for weight in set(old.parameters()).difference(model.parameters()):
            release(weight)
    forget_lost_ties(model)


def _packed_buffers(module: Any, name: str, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    if has_usual_form(module):
        own = {PackedExperts.names(product): getattr(module, product) for product in PRODUCTS}
    else:
        own = {("rows", "scales"): weight_rows(module).T}
    for names, weight in own.items():
        rows, scales = pack(weight.cpu(), WIDTHS[weights])
        if not scales.view(torch.bfloat16).isfinite().all():
            raise InputError(f"{name} cannot be rounded to {weights}: a weight is NaN or infinite")
        yield from zip(names, (rows.to(weight.device), scales.to(weight.device)), strict=True)


def rounded_copy(model: Any, weights: Weights | None) -> Any:
    """A copy of the model with these weights. It shares every tensor that is not rounded."""
    if (own := packed_weights(model)) and weights not in (None, own):
        raise InputError(f"the model's weights are {own} already: start from the checkpoint's")
    rounded = (m.exact_tensors().values() for m in model.modules() if row_names(m))
    tensors = chain(model.parameters(), model.buffers(), *rounded)
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    if weights and not own:
        pack_model(twin, weights)
    return twin


# Finds the layers whose `weight` a model reads for itself, as T5 and Mamba do.
# A rounded layer has no `weight`, so those must keep theirs.


class _Parameters(dict[str, Any]):
    """Stands in for a module's parameters, and notes who asks for the weight by its name."""

    is_running = is_read_outside = False

    def __getitem__(self, name: str) -> Any:
        self.is_read_outside |= name == "weight" and not self.is_running
        return super().__getitem__(name)


def weights_read_outside(model: Any, release: Callable[[Tensor], None]) -> set[Tensor]:
    """It runs the model on a few tokens, and then on one more, which may take other code."""
    if not is_transformers_model(model) or family_of(model):  # those known read none
        return set()
    if (example := example_for(model)) is None:
        return set()
    watched: list[_Parameters] = []
    with ExitStack() as undo, keeping_weights(model), evaluating(model):
        for module in model.modules():
            if module._parameters.get("weight") is not None:
                watched.append(_watch(module, undo, release))
        # It may have no cache, or need another input. A read that is missed raises clearly later.
        with suppress(Exception):
            output = model(**example)
            ids = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
            name = next(each for each in CACHE_NAMES if each in parameter_names(model))
            model(**example | {ids: example[ids][:, -1:], name: cache_in(dict(output))})
    return {each.get("weight") for each in watched if each.is_read_outside}  # type: ignore[misc]


def _watch(module: nn.Module, undo: ExitStack, release: Callable[[Tensor], None]) -> _Parameters:
    own = _Parameters(module._parameters)

    def begin(*_: Any) -> None:
        own.is_running = True

    def end(*_: Any) -> None:
        release(own["weight"])
        own.is_running = False

    undo.callback(vars(module).update, _parameters=module._parameters)
    vars(module)["_parameters"] = own
    undo.enter_context(module.register_forward_pre_hook(begin))
    undo.enter_context(module.register_forward_hook(end))
    return own


_MADV_PAGEOUT = 21


def release(tensor: Tensor) -> None:
    """Give back the memory of a weight that is not needed for now. Its values stay readable.

    transformers maps a checkpoint's file into memory. Each page that was read would count as this
    process's until the last tensor of that file is gone, which adds up to a whole 16-bit model.
    """
    if sys.platform == "linux" and tensor.is_cpu:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
