"""Replaces a model's layers by quantized ones, and computes the size of the result."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._engine.head import table_shape
from sparsecal._engine.tiles import packed_row_bytes
from sparsecal._errors import InputError
from sparsecal._hf.acceleration.float_layers import weight_rows
from sparsecal._hf.dummy_inputs import example_for, keeping_weights
from sparsecal._hf.families import family_of
from sparsecal._hf.quantization.packed_layers import (
    PackedEmbedding,
    PackedExperts,
    PackedLinear,
    PackedTensors,
    TwoStageHead,
    packed_rows_in,
    row_names,
)
from sparsecal._hf.quantization.packing import pack
from sparsecal._hf.quantization.selection import (
    QuantizationSpec,
    choose_residual_inputs,
    choose_schemes,
    is_plain_embedding,
    two_stage_heads,
)
from sparsecal._hf.quantization.token_table import pack_token_table
from sparsecal._model.batches import evaluating
from sparsecal._model.hook_points import find_hook_points, scheme_of
from sparsecal._model.transformers_facts import (
    CACHE_NAMES,
    PROJECTIONS,
    cache_in,
    drop_broken_ties,
    has_usual_form,
    is_transformers_model,
    parameter_names,
)
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import Plan
from sparsecal._schemes import SCHEMES, Weights, head_residual_fraction, is_two_stage_head

# A callback that gets each weight whose memory is not needed for now.
Release = Callable[[Tensor], None]


def quantization_scheme_of(model: nn.Module) -> Weights | None:
    """Find the scheme that a model was quantized with.

    Args:
        model: Any model.

    Returns:
        The scheme's name, such as "int4", or None if sparsecal has quantized none of its layers.
    """
    return scheme_of(find_hook_points(model))


def state_size(model: nn.Module) -> int:
    """Count the values in a model's weights, which tells whether an export still fits its config.

    Args:
        model: Any model.

    Returns:
        The number of elements of all parameters and quantized rows. A tied weight counts once for
        each of its names.
    """
    modules = (module for _, module in model.named_modules(remove_duplicate=False))
    packed = sum(getattr(module, name).numel() for module in modules for name in row_names(module))
    return packed + sum(w.numel() for _, w in model.named_parameters(remove_duplicate=False))


def weight_bytes(model: nn.Module, quantization: QuantizationSpec | None = None) -> int:
    """Compute the size of a model's weights, without quantizing any.

    Args:
        model: Any model.
        quantization: The quantization to assume, or None for the model as it is.

    Returns:
        The number of bytes.
    """
    schemes = choose_schemes(model, quantization, _read_directly(model)) if quantization else {}
    heads = {point.module for point in find_hook_points(model) if point.layers[0].role == "head"}
    replaced, size = set(), 0.0
    for name, scheme_name in schemes.items():
        module, scheme = model.get_submodule(name), SCHEMES[scheme_name]
        for weight in _weights_to_quantize(module).values():
            (*experts, outputs, inputs), fraction = weight.shape, scheme.residual_fraction
            if module in heads:
                fraction = head_residual_fraction(scheme, outputs)
                if is_two_stage_head(scheme, outputs):
                    size += math.prod(table_shape(inputs, outputs))
            size += math.prod(experts) * inputs * (1 + fraction) * packed_row_bytes(outputs, scheme)
        replaced |= {weight for weight in module.parameters() if weight.dim() > 1}
    kept = {*model.parameters(), *packed_rows_in(model)} - replaced
    return round(size) + sum(tensor.nbytes for tensor in kept)


def _weights_to_quantize(module: Any) -> dict[str | None, Tensor]:
    """Return a module's weights [..., outputs, inputs] by projection. One layer's key is None."""
    if has_usual_form(module):
        return {projection: getattr(module, projection) for projection in PROJECTIONS}
    return {None: module.weight if is_plain_embedding(module) else weight_rows(module).T}


def replace_layer(
    model: nn.Module, name: str, weights: Weights, residuals: Sequence[int], is_two_stage: bool
) -> Any:
    """Replace a module, wherever the model holds it, by an empty quantized one.

    Args:
        model: The model, which is changed in place.
        name: The name of a linear layer, an embedding or fused experts.
        weights: The quantization scheme.
        residuals: The number of residual rows of each projection, if the scheme gives one to only
            some inputs. Otherwise it is empty.
        is_two_stage: Whether the module is a head that works in two stages.

    Returns:
        The new module, whose tensors are on the meta device.
    """
    old: Any = model.get_submodule(name)
    new: nn.Module
    if has_usual_form(old):
        new = PackedExperts(old, weights, residuals or (0, 0))
    elif is_plain_embedding(old):
        new = PackedEmbedding(weights, old)
    else:
        inputs, outputs = weight_rows(old).shape
        layer_class = TwoStageHead if is_two_stage else PackedLinear
        new = layer_class(inputs, outputs, weights, old.bias, sum(residuals))
    _replace_module(model, old, new)
    return new


def _replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    new.train(old.training)
    for parent in list(model.modules()):
        parent._modules.update({key: new for key, child in parent._modules.items() if child is old})


def pack_model(
    model: nn.Module, quantization: QuantizationSpec, release: Release = lambda _: None
) -> None:
    """Quantize a model's layers in place, one at a time.

    Args:
        model: The model. An embedding that is tied to a quantized head reads that head afterwards.
        quantization: The scheme, and the layers to leave out.
        release: Gets each float weight once it is no longer needed, to free its memory.

    Raises:
        InputError: If no layer can be quantized, a weight is not finite, or the scheme needs
            statistics that the plan's run lacks.
    """
    schemes = choose_schemes(model, quantization, _read_directly(model, release))
    if not schemes:
        name, scheme = type(model).__name__, quantization.weights
        raise InputError(f"{name} has no plain linear layer to quantize to {scheme}")
    residual_inputs = choose_residual_inputs(model, schemes, quantization)
    head_energies = two_stage_heads(model, schemes, quantization.plan)
    embeddings = list(filter(is_plain_embedding, model.modules()))
    for name, scheme in schemes.items():
        old: Any = model.get_submodule(name)
        packed = {
            projection: _quantize(name, weight, scheme, residual_inputs.get((old, projection)))
            for projection, weight in _weights_to_quantize(old).items()
        }
        counts = [listed.shape[-1] for _, _, listed in packed.values() if listed is not None]
        new = replace_layer(model, name, scheme, counts, name in head_energies)
        for projection, tensors in packed.items():
            vars(new).update(zip(new.names(projection), tensors, strict=True))
        if name in head_energies:
            table = pack_token_table(weight_rows(old).T.cpu(), head_energies[name])
            new.token_rows, new.channel_scales = (tensor.to(new.rows.device) for tensor in table)
        for embedding in embeddings:
            if embedding is not old and embedding.weight is old._parameters.get("weight"):
                _replace_module(model, embedding, PackedEmbedding(new, embedding))
        for weight in set(old.parameters()).difference(model.parameters()):
            release(weight)
    drop_broken_ties(model)


def _quantize(name: str, weight: Tensor, scheme: Weights, listed: Tensor | None) -> PackedTensors:
    """Quantize one weight on the CPU, and return its tensors on the weight's own device."""
    listed = None if listed is None else listed.view(*weight.shape[:-2], -1)
    rows, scales = pack(weight.cpu(), SCHEMES[scheme], listed)
    if not scales.view(torch.bfloat16).isfinite().all():
        raise InputError(f"{name} cannot be quantized to {scheme}: a weight is NaN or infinite")
    device = weight.device
    return rows.to(device), scales.to(device), None if listed is None else listed.to(device)


def needs_quantizing(model: Any, weights: Weights | None, unrounded: Patterns) -> bool:
    """Say whether a model still has to be quantized.

    Args:
        model: Any model.
        weights: The wanted scheme, or None to keep the model as it is.
        unrounded: Globs of the layers that are to stay unquantized.

    Returns:
        True if a scheme is wanted and the model has none yet.

    Raises:
        InputError: If the model is already quantized in another way.
    """
    if (scheme := quantization_scheme_of(model)) and (unrounded or weights not in (None, scheme)):
        wanted = "unquantized" if unrounded else weights
        raise InputError(
            f"the model's weights are {scheme} already, and cannot become {wanted}: "
            "start from the checkpoint's"
        )
    return bool(weights and not scheme)


def quantized_copy(
    model: Any, weights: Weights | None, unrounded: Patterns = None, plan: Plan | None = None
) -> Any:
    """Copy a model's modules, and quantize the copy.

    Args:
        model: Any model, which is left as it is.
        weights: The quantization scheme, or None to quantize nothing.
        unrounded: Globs of the layers that stay unquantized.
        plan: A plan whose run tells which layers saw data, and which input channels are large.

    Returns:
        The copy. It shares with the model every tensor that this call does not quantize.
    """
    is_needed = needs_quantizing(model, weights, unrounded)
    packed = (module.exact_tensors().values() for module in model.modules() if row_names(module))
    shared = chain(model.parameters(), model.buffers(), *packed)
    duplicate = copy.deepcopy(model, {id(tensor): tensor for tensor in shared})
    if weights and is_needed:
        pack_model(duplicate, QuantizationSpec(weights, unrounded, plan))
    return duplicate


class _WatchedParameters(dict[str, Any]):
    """A module's `_parameters`, which notes a read of the weight outside the module's call."""

    is_running = is_read_outside = False

    def __getitem__(self, name: str) -> Any:
        self.is_read_outside |= name == "weight" and not self.is_running
        return super().__getitem__(name)


def _read_directly(model: Any, release: Release = lambda _: None) -> set[Tensor]:
    """Find the weights that a model reads without calling their layers, as T5 and Mamba do.

    A quantized layer has no `weight`, so those layers must stay unquantized. The model is run on a
    few tokens and then on one more, since decoding may take other code.
    """
    # The families that have a fused step are known to read no weight directly.
    if not is_transformers_model(model) or family_of(model):
        return set()
    if (example := example_for(model)) is None:
        return set()
    with ExitStack() as undo, keeping_weights(model), evaluating(model):
        layers = [m for m in model.modules() if m._parameters.get("weight") is not None]
        watched = [_watch(layer, undo, release) for layer in layers]
        # The model may have no cache, or need another input. A read that is missed here raises a
        # clear error later.
        with suppress(Exception):
            output = model(**example)
            ids_key = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
            cache_key = next(name for name in CACHE_NAMES if name in parameter_names(model))
            step = {ids_key: example[ids_key][:, -1:], cache_key: cache_in(dict(output))}
            model(**example | step)
    return {parameters["weight"] for parameters in watched if parameters.is_read_outside}


def _watch(module: nn.Module, undo: ExitStack, release: Release) -> _WatchedParameters:
    """Watch who reads a module's weight until `undo` closes, and release it after each call."""
    watched = _WatchedParameters(module._parameters)

    def begin(*_: Any) -> None:
        watched.is_running = True

    def end(*_: Any) -> None:
        release(watched["weight"])
        watched.is_running = False

    undo.callback(vars(module).update, _parameters=module._parameters)
    vars(module)["_parameters"] = watched
    undo.enter_context(module.register_forward_pre_hook(begin))
    undo.enter_context(module.register_forward_hook(end))
    return watched
