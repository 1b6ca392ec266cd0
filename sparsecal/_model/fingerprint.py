"""Takes the fingerprint of a model's weights. `_run/same_weights.py` says what one is."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._model.hook_points import HookPoint
from sparsecal._model.wrappers import adapter_modules, join, plain_modules
from sparsecal._run.plan import Renaming
from sparsecal._run.same_weights import MOST_PARAMETERS, VALUES, encode, key_of, same_weights
from sparsecal._utils import is_a

_LORA = "peft.tuners.lora.LoraLayer"
_OWN_NAMES = Renaming()


def fingerprint(hook_points: Sequence[HookPoint], renaming: Renaming = _OWN_NAMES) -> str | None:
    if not hook_points:
        return None
    readable = sorted(_parameters(hook_points[0].model, renaming), key=lambda each: each[0])[
        :MOST_PARAMETERS
    ]
    with torch.no_grad():
        sample = {each[0]: _sample(*each).float().cpu().numpy() for each in readable}
    return encode(_signs(hook_points), sample)


def has_other_weights(
    hook_points: Sequence[HookPoint], stored: str | None, renaming: Renaming = _OWN_NAMES
) -> bool:
    """Whether the model is known not to be the one that a fingerprint was taken of."""
    if stored is None or same_weights(stored, fingerprint(hook_points, renaming)) is not False:
        return False
    # A LoRA adapter that is still all zero changes the hash of the signs, but not the model.
    adapters = [hook_point for hook_point in hook_points if hook_point.layers[0].role == "adapter"]
    outputs = [
        hook_point.module for hook_point in adapters if ".lora_B." in hook_point.layers[0].name
    ]
    is_untrained = not any(weight.any() for module in outputs for weight in module.parameters())
    return not (is_untrained and stored == _signs([s for s in hook_points if s not in adapters]))


def _signs(hook_points: Sequence[HookPoint]) -> str | None:
    """Stored runs hold this hash, so what goes into it must never change."""
    digest = hashlib.sha256()
    for hook_point in hook_points:
        weight = hook_point.module._parameters.get(
            "weight" if hook_point.stacked else hook_point.projection or "weight"
        )
        if weight is None:
            continue
        if type(weight) is not nn.Parameter or weight.is_meta:
            return None  # sharded, quantised or offloaded
        row = weight.detach()[(0,) * (weight.dim() - 1)] if weight.numel() else weight.detach()
        digest.update(row[:256].cpu().float().signbit().numpy().tobytes())
    return digest.hexdigest()[:16]


def _parameters(
    model: nn.Module, renaming: Renaming
) -> Iterator[tuple[int, Tensor, nn.Module | None]]:
    """A key for each plain parameter, the parameter, and the LoRA layer that adds to it."""
    modules = list(plain_modules(model))
    lora = {m.get_submodule("base_layer"): m for _, m in modules if is_a(m, _LORA)}
    adapters = {part for _, module in modules for part in adapter_modules(module)}
    if any(is_a(m, "torch.distributed.fsdp.FullyShardedDataParallel") for m in model.modules()):
        return  # its parameters look plain, but hold one rank's shard
    for name, module in modules:
        for key, weight in () if module in adapters else module.named_parameters(recurse=False):
            is_plain = type(weight) is nn.Parameter and weight.layout == torch.strided
            is_float = weight.is_floating_point() and weight.itemsize > 1
            has_values = weight.dim() and weight.numel() and not weight.is_meta
            stored_as = renaming.to_stored(join(name, key))
            if is_plain and is_float and has_values and stored_as:
                yield key_of(stored_as), weight, lora.get(module) if key == "weight" else None


def _sample(key: int, weight: Tensor, lora: Any) -> Tensor:
    """A few values from all over the weight, as they are once any LoRA adapter is merged."""
    places = [
        [(key + 7919 * axis + size * each // VALUES) % size for each in range(VALUES)]
        for axis, size in enumerate(weight.shape)
    ]
    values = weight[tuple(places)]
    if lora is None or lora.merged or lora.disable_adapters or weight.dim() != 2:
        return values
    rows, columns = reversed(places) if getattr(lora, "fan_in_fan_out", False) else places
    for name in lora.active_adapters:
        if name in lora.lora_A and type(down := lora.lora_A[name].weight) is nn.Parameter:
            change = (lora.lora_B[name].weight[rows].float() * down[:, columns].T.float()).sum(1)
            values = values + (change * lora.scaling[name]).to(values)
    return values
