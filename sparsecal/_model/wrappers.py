"""Looks through DDP, FSDP, PEFT and other wrappers, to the plain model and its module names."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from sparsecal._utils import is_a

# This maps each wrapper class to the name of the child that holds the wrapped module.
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
    """Return the name of the child that a wrapper wraps, or None if the module is no wrapper."""
    return next((child for path, child in _WRAPPERS.items() if is_a(module, path)), None)


def unwrap(model: nn.Module, peft: bool = True) -> nn.Module:
    """Return the model inside DDP, FSDP, `torch.compile` and the like.

    Args:
        model: A model with any number of wrappers around it.
        peft: Whether to look inside a `PeftModel` too. If False, unwrapping stops at one.

    Returns:
        The innermost model, which is `model` itself if nothing wraps it.
    """
    while (child := wrapped_child(model)) and (peft or not is_a(model, "peft.PeftModel")):
        model = getattr(model, child)
    return model


def is_under_fsdp(model: nn.Module) -> bool:
    """Say whether either version of FSDP manages any of the model's weights."""
    # The first test also recognizes a submodule of a sharded model.
    return any(
        "_is_fsdp_managed_module" in vars(module)
        or is_a(module, "torch.distributed.fsdp.FSDPModule")
        or is_a(module, "torch.distributed.fsdp.FullyShardedDataParallel")
        for module in model.modules()
    )


def _active_copy(wrapper: Any) -> nn.Module:
    """Return what PEFT calls for one of its `modules_to_save`: a trained copy, or the original."""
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
    """Join the parts of a module's name with dots, and skip empty parts such as the root's name."""
    return ".".join(part for part in parts if part)


def plain_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """List a model's modules under the names that they have when nothing wraps them.

    Args:
        model: A model that may be wrapped, or may have wrapped submodules.

    Returns:
        Pairs of a name and a module, in the order of `named_modules`. A wrapper has the same name
        as the module that it wraps.
    """
    return _walk(model, "", set())


def adapter_entries(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Find the modules through which inputs enter a model's PEFT adapters.

    Args:
        model: Any model.

    Yields:
        A base layer that has an adapter, and a module whose input goes to that adapter.
    """
    wrapper: Any
    for wrapper in model.modules():
        if wrapped_child(wrapper) == "base_layer":
            # Only the adapter's input goes through plain LoRA's dropout. A mask there leaves the
            # base layer's input unmasked for observers, unlike a mask on the whole wrapper.
            is_plain_lora = is_a(wrapper, "peft.tuners.lora.Linear") and not wrapper.lora_variant
            entries = wrapper.lora_dropout.values() if is_plain_lora else [wrapper]
            yield from ((wrapper.get_base_layer(), entry) for entry in entries)


def adapter_modules(module: nn.Module) -> set[nn.Module]:
    """Return a PEFT layer and its submodules except the base layer. Other modules give none."""
    if wrapped_child(module) != "base_layer":
        return set()
    return set(module.modules()) - set(module.get_submodule("base_layer").modules())
