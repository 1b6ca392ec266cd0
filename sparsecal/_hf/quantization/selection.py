"""Decides which modules of a model are quantized, with which scheme, and with which residual rows.

A residual row holds the quantization error of one input channel's weights. int4+ can afford one
for only a fraction of the channels, and gives them to those where they save the most loss.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.float_layers import (
    custom_forward,
    is_plain_experts,
    is_plain_linear,
)
from sparsecal._hf.families import is_scaled_embedding
from sparsecal._model.hook_points import HookPoint, find_hook_points
from sparsecal._model.transformers_facts import is_transformers_model
from sparsecal._run.layers import Layer, Patterns, as_patterns, warn_if_unmatched
from sparsecal._run.plan import Plan, find_renaming
from sparsecal._run.record import Record
from sparsecal._schemes import SCHEMES, Weights, head_residual_fraction, is_two_stage_head
from sparsecal._utils import name_some


class QuantizationSpec(NamedTuple):
    """The quantization that a user asks for.

    Attributes:
        weights: The quantization scheme.
        unrounded: Globs of the layers that stay unquantized.
        plan: A plan whose run tells which layers saw data, and which input channels are large.
    """

    weights: Weights
    unrounded: Patterns = None
    plan: Plan | None = None


def is_plain_embedding(module: Any) -> bool:
    """Say whether a module is an embedding that only looks its tokens up, and perhaps scales."""
    return (type(module) is nn.Embedding or is_scaled_embedding(module)) and module.max_norm is None


def choose_schemes(
    model: Any, quantization: QuantizationSpec, read_directly: set[Tensor]
) -> dict[str, Weights]:
    """Choose the modules to quantize, and warn of the layers that cannot be quantized.

    Args:
        model: The model.
        quantization: What the user asks for.
        read_directly: The weights that the model reads without calling their layers.

    Returns:
        The scheme of each chosen module, by name. The head and the embedding may have another
        scheme than the other layers.
    """
    names = {module: name for name, module in model.named_modules()}
    points, embedding = find_hook_points(model), _untied_embedding(model)
    # A glob may match the name of a layer, such as one expert, or of the module that holds it.
    modules = {layer.name: point.module for point in points for layer in point.layers}
    modules |= {names[m]: m for m in (*modules.values(), embedding) if m is not None}
    excluded, unobserved = set(), _unobserved_modules(model, points, quantization.plan)
    for glob in as_patterns(quantization.unrounded):
        warn_if_unmatched("unrounded", glob, list(modules))
        excluded |= {module for name, module in modules.items() if fnmatchcase(name, glob)}
    scheme, schemes, unsupported = SCHEMES[quantization.weights], {}, set()
    for point in points:
        module, role = point.module, point.layers[0].role
        # Routers and adapters are small, and the model's output depends much on them.
        if module in excluded or role in ("router", "adapter"):
            continue
        is_linear = is_plain_linear(module) and not point.unsupported_reason
        is_supported = module.weight not in read_directly if is_linear else is_plain_experts(module)
        if not is_supported or custom_forward(module) is not None:
            unsupported.add(names[module])
        elif module not in unobserved:
            schemes[names[module]] = scheme.head if role == "head" else scheme.name
    if unsupported:
        warn(
            "these are not plain linear layers or experts, or the model reads their weights "
            f"itself, so they are not quantized: {name_some(sorted(unsupported))}"
        )
    is_eligible = embedding and embedding not in excluded and embedding.weight not in read_directly
    if schemes and scheme.embedding and is_eligible:
        schemes[names[embedding]] = scheme.embedding
    return schemes


def _untied_embedding(model: Any) -> Any:
    """Return a generating model's token embedding if it is plain and not tied, or else None."""
    if not (is_transformers_model(model) and model.can_generate()):
        return None
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    embedding = model.get_input_embeddings()
    is_plain = is_plain_embedding(embedding) and custom_forward(embedding) is None
    return embedding if is_plain and uses[embedding.weight] == 1 else None


def _records_by_layer(points: Sequence[HookPoint], plan: Plan | None) -> dict[Layer, Record]:
    """Match the records of the plan's run to the model's layers, whose prefix may differ."""
    if plan is None or plan.run is None:
        return {}
    layers = {layer.name: layer for point in points for layer in point.layers}
    renaming = find_renaming([r.layer for r in plan.run.records if r.observed], [*layers.values()])
    renamed = ((renaming.to_model(record.layer.name), record) for record in plan.run.records)
    return {layers[name]: record for name, record in renamed if name in layers}


def _unobserved_modules(model: Any, points: list[HookPoint], plan: Plan | None) -> set[nn.Module]:
    """Return the modules that saw no calibration data.

    They stay unquantized, since no score would show their error. An expert counts as seen if any
    expert of its group was. Where the run has no information, the data is taken to be text, which
    reaches no vision or audio tower.
    """
    has_towers = is_transformers_model(model) and model.config.get_text_config() is not model.config
    text_modules = set((model.get_decoder() if has_towers else model).modules())
    records, thresholds = _records_by_layer(points, plan), plan.thresholds() if plan else {}

    def saw_data(point: HookPoint, layer: Layer) -> bool:
        record = records.get(layer)
        if record is None or record.skipped or record.unsupported_reason or record.stated_threshold:
            return layer.name in thresholds or layer.role == "head" or point.module in text_modules
        return record.observed

    # A hook point outside any expert group is a group of its own.
    groups = {point: point.expert_group or point for point in points}
    seen = {groups[point] for point in points for layer in point.layers if saw_data(point, layer)}
    return {point.module for point in points if groups[point] not in seen}


def choose_residual_inputs(
    model: nn.Module, schemes: Mapping[str, Weights], quantization: QuantizationSpec
) -> dict[tuple[nn.Module, str | None], Tensor]:
    """Choose the input channels that get a residual row, where only some do.

    Over the whole model, the rows go where they save the most loss for their bytes. The head has
    a fixed fraction instead. Fused experts lie in one tensor, so they all get the same number.

    Args:
        model: The model, before it is quantized.
        schemes: The result of `choose_schemes`.
        quantization: What the user asks for.

    Returns:
        For each module and projection, the channels in rising order, as int32 [layers, count].

    Raises:
        InputError: If the plan's run has no statistics of the input channels.
    """
    modules = {model.get_submodule(n) for n in schemes if SCHEMES[schemes[n]].lists_residual_inputs}
    all_points = find_hook_points(model)
    points = [point for point in all_points if point.module in modules]
    records = _records_by_layer(all_points, quantization.plan)
    if points and all(record.energy is None for record in records.values()):
        raise InputError(
            f"{quantization.weights} needs to know which input channels are large, which this run "
            "has not measured. Calibrate with --refine, --allocate sensitivity or --channels (in "
            "Python, refine=True, allocate='sensitivity' or channels=True), and give that run"
        )
    gains = _residual_gains(points, records)
    body = {point: gains[point] for point in points if point.layers[0].role != "head"}
    counts = _residual_counts(body, SCHEMES[quantization.weights].residual_fraction)
    chosen = {}
    for point in points:
        layer = point.layers[0]
        fraction = head_residual_fraction(SCHEMES[quantization.weights], layer.out_features)
        count = counts.get(point, int(fraction * layer.in_features))
        best = np.argsort(-gains[point], 1, kind="stable")[:, : max(1, count)]
        chosen[point.module, point.projection] = torch.from_numpy(np.sort(best).astype(np.int32))
    return chosen


def two_stage_heads(
    model: nn.Module, schemes: Mapping[str, Weights], plan: Plan | None
) -> dict[str, np.ndarray | None]:
    """Find the heads that will work in two stages.

    Args:
        model: The model, before it is quantized.
        schemes: The result of `choose_schemes`.
        plan: The plan whose run has measured the input channels, if there is one.

    Returns:
        By each head's name, the energy of its input channels, or None if that was not measured.
    """
    points = find_hook_points(model)
    heads = {point.module: point.layers[0] for point in points if point.layers[0].role == "head"}
    records, energies = _records_by_layer(points, plan), {}
    for name, scheme in schemes.items():
        layer = heads.get(model.get_submodule(name))
        if layer and is_two_stage_head(SCHEMES[scheme], layer.out_features):
            energies[name] = records[layer].energy if layer in records else None
    return energies


def _residual_gains(
    points: Sequence[HookPoint], records: Mapping[Layer, Record]
) -> dict[HookPoint, np.ndarray]:
    """Estimate the loss that each residual row saves for each of its weights: [layers, inputs].

    The estimate is the channel's energy, which is its sum of squared activations, times the layer's
    sensitivity. A layer with no sensitivity is taken to lose as much per weight as the median one.
    """
    energies, sensitivities = {}, {}
    for point in points:
        known = [records.get(layer) or Record(layer) for layer in point.layers]
        zeros = np.zeros(point.layers[0].in_features)
        energy = np.array([zeros if r.energy is None else r.energy for r in known], np.float64)
        # A little of the mean over the experts ranks the channels of an expert that got no token.
        energies[point] = energy + 1e-3 * energy.mean(0)
        if sensitivity := next((r.sensitivity for r in known if r.sensitivity), None):
            sensitivities[point] = sensitivity / point.layers[0].out_features
    losses = [sensitivities[point] * energies[point].mean() for point in sensitivities]
    median_loss = np.median(losses) if losses else 1.0
    return {
        point: energy * sensitivities.get(point, median_loss / (energy.mean() or 1))
        for point, energy in energies.items()
    }


def _residual_counts(gains: dict[HookPoint, np.ndarray], fraction: float) -> dict[HookPoint, int]:
    """Count the residual rows for each layer of each hook point, the most useful rows first.

    Rows are added until `fraction` of all the weights have one.
    """
    if not gains:
        return {}
    # A candidate is one more row in every layer of a hook point. Its gain is their mean.
    candidates = np.concatenate([np.sort(gain).mean(0) for gain in gains.values()])
    owners = np.repeat(np.arange(len(gains)), [gain.shape[1] for gain in gains.values()])
    row_sizes = [sum(layer.out_features for layer in point.layers) for point in gains]
    costs, order = np.array(row_sizes)[owners], np.argsort(-candidates, kind="stable")
    taken = order[costs[order].cumsum() <= fraction * costs.sum()]
    return dict(zip(gains, np.bincount(owners[taken], minlength=len(gains)).tolist(), strict=True))
