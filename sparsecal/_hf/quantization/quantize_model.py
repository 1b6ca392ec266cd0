"""Turns a model's layers into rounded ones."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._engine.tiles import tile_bytes
from sparsecal._errors import InputError
from sparsecal._hf.acceleration.float_layers import weight_rows
from sparsecal._hf.dummy_inputs import example_for, keeping_weights
from sparsecal._hf.families import family_of
from sparsecal._hf.quantization.packed_layers import (
    Arrays,
    PackedEmbedding,
    PackedExperts,
    PackedLinear,
    row_names,
)
from sparsecal._hf.quantization.packing import pack
from sparsecal._hf.quantization.selection import (
    QuantizationSpec,
    choose_residual_inputs,
    is_plain_embedding,
    schemes_for,
)
from sparsecal._model.batches import evaluating
from sparsecal._model.hook_points import find_hook_points, scheme_of
from sparsecal._model.transformers_facts import (
    CACHE_NAMES,
    PROJECTIONS,
    cache_in,
    forget_lost_ties,
    has_usual_form,
    is_transformers_model,
    parameter_names,
)
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import Plan
from sparsecal._schemes import HEAD_RESIDUAL_FRACTION, SCHEMES, Weights


def packed_weights(model: nn.Module) -> Weights | None:
    """What `pack_model` was given for this model, or None if it has no packed layer."""
    return scheme_of(find_hook_points(model))


def state_size(model: nn.Module) -> int:
    """How many numbers the parameters and packed weights hold, counted once for each name."""
    modules = (module for _, module in model.named_modules(remove_duplicate=False))
    packed = sum(getattr(module, name).numel() for module in modules for name in row_names(module))
    return packed + sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False))


def size_of(model: nn.Module, quantization: QuantizationSpec | None = None) -> int:
    """The bytes that the model's weights take, once they are rounded."""
    read = weights_read_outside(model, lambda _: None) if quantization else set()
    chosen = schemes_for(model, quantization, read) if quantization else {}
    schemes = {model.get_submodule(name): SCHEMES[own] for name, own in chosen.items()}
    heads = {
        hook_point.module
        for hook_point in find_hook_points(model)
        if hook_point.layers[0].role == "head"
    }
    gone, size = set(), 0.0
    for module, scheme in schemes.items():
        share = (
            HEAD_RESIDUAL_FRACTION
            if module in heads and scheme.chooses_inputs
            else scheme.residual_fraction
        )
        for weight in _weights_to_round(module).values():
            *experts, outputs, inputs = weight.shape
            size += math.prod(experts) * inputs * (1 + share) * tile_bytes(outputs, scheme)
        gone |= {each for each in module.parameters() if each.dim() > 1}
    packed = (getattr(module, name) for module in model.modules() for name in row_names(module))
    return round(size) + sum(each.nbytes for each in {*model.parameters(), *packed} - gone)


def _weights_to_round(module: Any) -> dict[str | None, Tensor]:
    """By product: [..., outputs, inputs]."""
    if has_usual_form(module):
        return {projection: getattr(module, projection) for projection in PROJECTIONS}
    return {None: module.weight if is_plain_embedding(module) else weight_rows(module).T}


def replace_layer(model: nn.Module, name: str, weights: Weights, seconds: Sequence[int]) -> Any:
    """Put an empty packed module wherever that one is.

    `seconds` has each product's count of second rows, if the width gives them to only some inputs.
    """
    old: Any = model.get_submodule(name)
    new: nn.Module
    if has_usual_form(old):
        new = PackedExperts(old, weights, seconds or (0, 0))
    elif is_plain_embedding(old):
        new = PackedEmbedding(weights, old)
    else:
        inputs, outputs = weight_rows(old).shape
        new = PackedLinear(inputs, outputs, weights, old.bias, sum(seconds))
    _replace(model, old, new)
    return new


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    new.train(old.training)
    for parent in list(model.modules()):
        parent._modules.update({key: new for key, child in parent._modules.items() if child is old})


def pack_model(
    model: nn.Module,
    quantization: QuantizationSpec,
    release: Callable[[Tensor], None] = lambda _: None,
) -> None:
    """Round the model's linear layers and experts in place, one at a time.

    `release` gets each old weight that the model no longer holds.
    """
    schemes = schemes_for(model, quantization, weights_read_outside(model, release))
    if not schemes:
        raise InputError(
            f"{type(model).__name__} has no plain linear layer to round to {quantization.weights}"
        )
    chosen = choose_residual_inputs(model, schemes, quantization)
    embeddings = [each for each in model.modules() if is_plain_embedding(each)]
    for name, own in schemes.items():
        old: Any = model.get_submodule(name)
        arrays = {
            projection: _packed(name, weight, own, chosen.get((old, projection)))
            for projection, weight in _weights_to_round(old).items()
        }
        seconds = [each.shape[-1] for _, _, each in arrays.values() if each is not None]
        new = replace_layer(model, name, own, seconds)
        for projection, each in arrays.items():
            vars(new).update(zip(new.names(projection), each, strict=True))
        for embedding in embeddings:
            if embedding is not old and embedding.weight is old._parameters.get("weight"):
                _replace(model, embedding, PackedEmbedding(new, embedding))
        for weight in set(old.parameters()).difference(model.parameters()):
            release(weight)
    forget_lost_ties(model)


def _packed(name: str, weight: Tensor, weights: Weights, chosen: Tensor | None) -> Arrays:
    chosen = None if chosen is None else chosen.view(*weight.shape[:-2], -1)
    rows, scales = pack(weight.cpu(), SCHEMES[weights], chosen)
    if not scales.view(torch.bfloat16).isfinite().all():
        raise InputError(f"{name} cannot be rounded to {weights}: a weight is NaN or infinite")
    device = weight.device
    return rows.to(device), scales.to(device), None if chosen is None else chosen.to(device)


def needs_quantizing(model: Any, weights: Weights | None, unrounded: Patterns) -> bool:
    """Say whether the model still has to be quantized. Raise if it is quantized another way."""
    if (scheme := packed_weights(model)) and (unrounded or weights not in (None, scheme)):
        wanted = "unrounded" if unrounded else weights
        raise InputError(
            f"the model's weights are {scheme} already, and cannot become {wanted}: "
            "start from the checkpoint's"
        )
    return bool(weights and not scheme)


def quantized_copy(
    model: Any, weights: Weights | None, unrounded: Patterns = None, plan: Plan | None = None
) -> Any:
    """A copy of the model with that `QuantizationSpec`. It shares every tensor that is not rounded."""
    is_wanted = needs_quantizing(model, weights, unrounded)
    rounded = (m.exact_tensors().values() for m in model.modules() if row_names(m))
    tensors = chain(model.parameters(), model.buffers(), *rounded)
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    if weights and is_wanted:
        pack_model(twin, QuantizationSpec(weights, unrounded, plan))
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
