"""Looks through DDP, PEFT and other wrappers, to the plain model and its plain names."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from sparsecal._utils import is_a

# Wrappers, and the child that holds the wrapped model.
_WRAPPERS = {
    "torch.nn.parallel.DistributedDataParallel": "module",
    "torch.nn.DataParallel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.fsdp.FullyShardedDataParallel": "_fsdp_wrapped_module",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module"
    ),
    "peft.PeftModel": "base_model",
    "peft.tuners.tuners_utils.BaseTuner": "model",
    "peft.tuners.tuners_utils.BaseTunerLayer": "base_layer",
}


def wrapped_child(module: nn.Module) -> str | None:
    return next((child for path, child in _WRAPPERS.items() if is_a(module, path)), None)


def unwrap(model: nn.Module, peft: bool = True) -> nn.Module:
    """The model inside DDP, `torch.compile` and the like."""
    while (child := wrapped_child(model)) and (peft or not is_a(model, "peft.PeftModel")):
        model = getattr(model, child)
    return model


def is_under_fsdp(model: nn.Module) -> bool:
    """Say whether either version of FSDP manages any of the model's weights."""
    return any(
        "_is_fsdp_managed_module" in vars(module)  # this also shows in a part of a sharded model
        or is_a(module, "torch.distributed.fsdp.FSDPModule")
        or is_a(module, "torch.distributed.fsdp.FullyShardedDataParallel")
        for module in model.modules()
    )


def _active_copy(wrapper: Any) -> nn.Module:
    """PEFT keeps a module that it trains whole beside the original, and calls one of them."""
    copies = wrapper.modules_to_save
    active = [name for name in wrapper.active_adapters if name in copies]
    return copies[active[0]] if active and not wrapper.disable_adapters else wrapper.original_module


def _walk(module: nn.Module, name: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    if module in seen:
        return
    seen.add(module)
    if is_a(module, "peft.utils.other.ModulesToSaveWrapper"):
        yield from _walk(_active_copy(module), name, seen)
        return
    yield name, module
    wrapped = wrapped_child(module)
    for key, child in module.named_children():
        yield from _walk(child, name if key == wrapped else join(name, key), seen)


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def plain_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, with the names that the modules have when nothing wraps them."""
    return _walk(model, "", set())


def adapter_entries(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Pairs of a layer that has a PEFT adapter, and a module whose input goes to that adapter."""
    wrapper: Any
    for wrapper in model.modules():
        if wrapped_child(wrapper) == "base_layer":
            # Plain LoRA has an entry of its own, which leaves the layer's input for observers.
            is_plain = is_a(wrapper, "peft.tuners.lora.Linear") and not wrapper.lora_variant
            for entry in wrapper.lora_dropout.values() if is_plain else [wrapper]:
                yield wrapper.get_base_layer(), entry


def adapter_modules(module: nn.Module) -> set[nn.Module]:
    """If PEFT has put this module around a layer: it and all its parts, but for that layer."""
    if wrapped_child(module) != "base_layer":
        return set()
    return set(module.modules()) - set(module.get_submodule("base_layer").modules())
