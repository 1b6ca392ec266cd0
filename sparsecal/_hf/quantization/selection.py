"""Decides which modules of a model are rounded, to which width, and with which second rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.float_layers import is_plain_experts, is_plain_linear, own_forward
from sparsecal._hf.families import has_scaled_rows
from sparsecal._model.hook_points import HookPoint, find_hook_points
from sparsecal._model.transformers_facts import is_transformers_model
from sparsecal._run.layers import Layer, Patterns, as_patterns, warn_if_unmatched
from sparsecal._run.plan import Plan, find_renaming
from sparsecal._run.record import Record
from sparsecal._schemes import HEAD_RESIDUAL_FRACTION, SCHEMES, Weights
from sparsecal._utils import name_some


class QuantizationSpec(NamedTuple):
    """What a user asks for."""

    weights: Weights
    unrounded: Patterns = None  # globs of the layers that keep their weights
    plan: Plan | None = None  # its run knows which layers the data reached, and how hard


def is_plain_embedding(module: Any) -> bool:
    return (type(module) is nn.Embedding or has_scaled_rows(module)) and module.max_norm is None


def schemes_for(
    model: Any, quantization: QuantizationSpec, read: set[Tensor]
) -> dict[str, Weights]:
    """The name and the width of each module to round. The model itself has `read` some weights."""
    names, hook_points = (
        {module: name for name, module in model.named_modules()},
        find_hook_points(model),
    )
    scheme, table = SCHEMES[quantization.weights], _own_embedding(model)
    owners = {
        layer.name: hook_point.module for hook_point in hook_points for layer in hook_point.layers
    }
    owners |= {names[each]: each for each in (*owners.values(), table) if each is not None}
    spared, unreached = set(), _unreached(model, hook_points, quantization.plan)
    for glob in as_patterns(quantization.unrounded):
        warn_if_unmatched("unrounded", glob, list(owners))
        spared |= {module for name, module in owners.items() if fnmatchcase(name, glob)}
    chosen, left = {}, set()
    for hook_point in hook_points:
        module, role = hook_point.module, hook_point.layers[0].role
        if module in spared or role in ("router", "adapter"):  # much depends on those small ones
            continue
        is_plain = (
            is_plain_linear(module)
            and not hook_point.unsupported_reason
            and module.weight not in read
        )
        if not (is_plain or is_plain_experts(module)) or own_forward(module) is not None:
            left.add(names[module])
        elif module not in unreached:
            chosen[names[module]] = scheme.head if role == "head" else scheme.name
    if left:
        warn(
            "these are no plain linear layers or experts, or the model reads their weights itself, "
            f"so they are not rounded: {name_some(sorted(left))}"
        )
    if chosen and scheme.embedding and table and table not in spared and table.weight not in read:
        chosen[names[table]] = scheme.embedding
    return chosen


def _own_embedding(model: Any) -> Any:
    """That of a transformers decoder's tokens, unless it shares its weight."""
    if not (is_transformers_model(model) and model.can_generate()):
        return None
    holders = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    table = model.get_input_embeddings()
    is_plain = is_plain_embedding(table) and own_forward(table) is None
    return table if is_plain and holders[table.weight] == 1 else None


def _records(hook_points: Sequence[HookPoint], plan: Plan | None) -> dict[Layer, Record]:
    """What the plan's run knows of the model's layers, whose names may have another prefix."""
    if plan is None or plan.run is None:
        return {}
    layers = {layer.name: layer for hook_point in hook_points for layer in hook_point.layers}
    renaming = find_renaming([r.layer for r in plan.run.records if r.observed], [*layers.values()])
    named = ((renaming.to_own(record.layer.name), record) for record in plan.run.records)
    return {layers[name]: record for name, record in named if name in layers}


def _unreached(model: Any, hook_points: Sequence[HookPoint], plan: Plan | None) -> set[nn.Module]:
    """No score covers what rounding would do to these. Experts share the fate of their bank.

    Where the run did not look, the data is taken to be text, which reaches no tower.
    """
    has_towers = is_transformers_model(model) and model.config.get_text_config() is not model.config
    text = set((model.get_decoder() if has_towers else model).modules())
    records, ruled = _records(hook_points, plan), plan.thresholds() if plan else {}

    def is_reached(hook_point: HookPoint, layer: Layer) -> bool:
        record = records.get(layer)
        if record is None or record.skipped or record.unsupported_reason or record.stated_threshold:
            return layer.name in ruled or layer.role == "head" or hook_point.module in text
        return record.observed

    reached = {
        s.expert_group or s for s in hook_points if any(is_reached(s, layer) for layer in s.layers)
    }
    return {
        hook_point.module
        for hook_point in hook_points
        if (hook_point.expert_group or hook_point) not in reached
    }


def choose_residual_inputs(
    model: nn.Module, schemes: Mapping[str, Weights], quantization: QuantizationSpec
) -> dict[tuple[nn.Module, str | None], Tensor]:
    """By module and product, the inputs that get a second row: int32 [layers, count], rising.

    The rows go, over the whole model, where they save the most loss for their bytes. Fused experts
    lie in one tensor, so they all get the same number.
    """
    wanting = {model.get_submodule(n) for n, own in schemes.items() if SCHEMES[own].chooses_inputs}
    every_hook_point = find_hook_points(model)
    hook_points = [hook_point for hook_point in every_hook_point if hook_point.module in wanting]
    records = _records(every_hook_point, quantization.plan)
    if hook_points and all(record.energy is None for record in records.values()):
        raise InputError(
            f"{quantization.weights} needs to know which input channels are large, which this run has "
            "not measured. Calibrate with --refine, --allocate sensitivity or --channels (in "
            "Python, refine=True, allocate='sensitivity' or channels=True), and give that run"
        )
    gains = _gains(hook_points, records)
    body = [hook_point for hook_point in hook_points if hook_point.layers[0].role != "head"]
    counts = _counts(
        {hook_point: gains[hook_point] for hook_point in body},
        SCHEMES[quantization.weights].residual_fraction,
    )
    chosen = {}
    for hook_point in hook_points:
        count = max(
            1,
            counts.get(hook_point, int(HEAD_RESIDUAL_FRACTION * hook_point.layers[0].in_features)),
        )
        best = np.argsort(-gains[hook_point], 1, kind="stable")[:, :count]
        chosen[hook_point.module, hook_point.projection] = torch.from_numpy(
            np.sort(best).astype(np.int32)
        )
    return chosen


def _gains(
    hook_points: Sequence[HookPoint], records: Mapping[Layer, Record]
) -> dict[HookPoint, np.ndarray]:
    """[layers, inputs]: the loss that a second row saves, for each weight in it.

    A layer with no sensitivity is taken to lose as much for each weight as the typical one.
    """
    energies, sensitivities = {}, {}
    for hook_point in hook_points:
        own = [records.get(layer) or Record(layer) for layer in hook_point.layers]
        none = np.zeros(hook_point.layers[0].in_features)
        energy = np.array([none if r.energy is None else r.energy for r in own], np.float64)
        energies[hook_point] = energy + 1e-3 * energy.mean(0)  # for an expert that got no token
        if known := next((r.sensitivity for r in own if r.sensitivity), None):
            sensitivities[hook_point] = known / hook_point.layers[0].out_features
    losses = [each * energies[hook_point].mean() for hook_point, each in sensitivities.items()]
    typical = np.median(losses) if losses else 1.0
    return {
        hook_point: energy * sensitivities.get(hook_point, typical / (energy.mean() or 1))
        for hook_point, energy in energies.items()
    }


def _counts(gains: Mapping[HookPoint, np.ndarray], share: float) -> dict[HookPoint, int]:
    """How many second rows each layer of a site gets, so that this share of the weights has one."""
    if not gains:
        return {}
    worths = np.concatenate([np.sort(each).mean(0) for each in gains.values()])
    owners = np.repeat(np.arange(len(gains)), [each.shape[1] for each in gains.values()])
    costs = np.array(
        [sum(layer.out_features for layer in hook_point.layers) for hook_point in gains]
    )[owners]
    order = np.argsort(-worths, kind="stable")
    taken = order[costs[order].cumsum() <= share * costs.sum()]
    return dict(zip(gains, np.bincount(owners[taken], minlength=len(gains)).tolist(), strict=True))
