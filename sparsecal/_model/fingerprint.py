"""Takes a fingerprint of a model's weights, which shows later whether they have changed.

`_run/same_weights.py` describes the format of a fingerprint, and compares two of them.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._model.hook_points import HookPoint
from sparsecal._model.wrappers import adapter_modules, join, plain_modules
from sparsecal._run.plan import Renaming
from sparsecal._run.same_weights import (
    MAX_PARAMETERS,
    VALUES_PER_PARAMETER,
    encode,
    key_of,
    same_weights,
)
from sparsecal._utils import is_a

_LORA_LAYER = "peft.tuners.lora.LoraLayer"
_SAME_NAMES = Renaming()


def fingerprint(hook_points: Sequence[HookPoint], renaming: Renaming = _SAME_NAMES) -> str | None:
    """Compute the fingerprint of a model's weights.

    Args:
        hook_points: The model's hook points.
        renaming: Maps the model's names to those of a run that was calibrated inside, or without,
            a wrapper module.

    Returns:
        The fingerprint, or None if none of the weights can be read.
    """
    if not hook_points:
        return None
    readable = sorted(_readable_weights(hook_points[0].model, renaming), key=lambda item: item[0])
    with torch.no_grad():
        samples = {
            key: _sample(key, weight, lora).float().cpu().numpy()
            for key, weight, lora in readable[:MAX_PARAMETERS]
        }
    return encode(_hash_of_signs(hook_points), samples)


def has_other_weights(
    hook_points: Sequence[HookPoint], stored: str | None, renaming: Renaming = _SAME_NAMES
) -> bool:
    """Say whether a model's weights are known to differ from those of a stored fingerprint.

    Args:
        hook_points: The model's hook points.
        stored: The fingerprint of a run or a plan, if it has one.
        renaming: As for `fingerprint`.

    Returns:
        True if the weights differ. False if they are the same, or if that cannot be told.
    """
    if stored is None or same_weights(stored, fingerprint(hook_points, renaming)) is not False:
        return False
    # A LoRA adapter whose B matrices are still zero changes the hash of signs, but not the model.
    adapters = [point for point in hook_points if point.layers[0].role == "adapter"]
    lora_b = [point.module for point in adapters if ".lora_B." in point.layers[0].name]
    is_untrained = not any(weight.any() for module in lora_b for weight in module.parameters())
    base_points = [point for point in hook_points if point not in adapters]
    return not (is_untrained and stored == _hash_of_signs(base_points))


def _hash_of_signs(hook_points: Sequence[HookPoint]) -> str | None:
    """Hash the signs of a few weights of each layer, or return None if a weight cannot be read.

    Stored runs hold this hash, so what goes into it must never change.
    """
    digest = hashlib.sha256()
    for point in hook_points:
        name = point.projection if point.projection and not point.stacked else "weight"
        if (weight := point.module._parameters.get(name)) is None:
            continue
        if type(weight) is not nn.Parameter or weight.is_meta:
            return None  # The weight is sharded, quantized or offloaded.
        row = weight.detach()[(0,) * (weight.dim() - 1)] if weight.numel() else weight.detach()
        digest.update(row[:256].cpu().float().signbit().numpy().tobytes())
    return digest.hexdigest()[:16]


def _readable_weights(model: nn.Module, renaming: Renaming) -> Iterator[tuple[int, Tensor, Any]]:
    """Yield each plain floating-point parameter as (key, parameter, its LoRA layer or None)."""
    modules = list(plain_modules(model))
    lora = {m.get_submodule("base_layer"): m for _, m in modules if is_a(m, _LORA_LAYER)}
    adapters = {part for _, module in modules for part in adapter_modules(module)}
    if any(is_a(m, "torch.distributed.fsdp.FullyShardedDataParallel") for m in model.modules()):
        return  # FSDP1's parameters look plain, but hold only this rank's shard.
    for name, module in modules:
        if module in adapters:
            continue
        for key, weight in module.named_parameters(recurse=False):
            is_plain = type(weight) is nn.Parameter and weight.layout == torch.strided
            is_float = weight.is_floating_point() and weight.itemsize > 1
            has_values = weight.dim() and weight.numel() and not weight.is_meta
            stored_name = renaming.to_stored(join(name, key))
            if is_plain and is_float and has_values and stored_name:
                yield key_of(stored_name), weight, lora.get(module) if key == "weight" else None


def _sample(key: int, weight: Tensor, lora: Any) -> Tensor:
    """Return a few values from all over the weight, as they are once any LoRA adapter is merged."""
    # The indices are evenly spaced along each axis. A prime offset keeps them off the diagonal.
    indices = [
        [
            (key + 7919 * axis + size * i // VALUES_PER_PARAMETER) % size
            for i in range(VALUES_PER_PARAMETER)
        ]
        for axis, size in enumerate(weight.shape)
    ]
    values = weight[tuple(indices)]
    if lora is None or lora.merged or lora.disable_adapters or weight.dim() != 2:
        return values
    rows, columns = reversed(indices) if getattr(lora, "fan_in_fan_out", False) else indices
    for name in lora.active_adapters:
        if name in lora.lora_A and type(down := lora.lora_A[name].weight) is nn.Parameter:
            delta = (lora.lora_B[name].weight[rows].float() * down[:, columns].T.float()).sum(1)
            values = values + (delta * lora.scaling[name]).to(values)
    return values
