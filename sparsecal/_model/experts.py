"""Recognises the experts of a mixture that are modules of their own, and the routers."""

from collections.abc import Iterator

from torch import nn


def gates(block: nn.Module) -> list[nn.Module]:
    return [child for key, child in block.named_children() if "gate" in key or "router" in key]


def listed_experts(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The experts that the block holds as modules of their own, with their names inside it.

    A list of modules is one of experts if its name says so, or if a gate has an output for each.
    """
    for key, child in block.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) and len(child) > 1:
            scores = (m for gate in gates(block) for m in gate.modules())
            if "expert" in key or any(getattr(m, "out_features", 0) == len(child) for m in scores):
                yield from ((f"{key}.{index}", each) for index, each in child.named_children())


def routers(block: nn.Module) -> Iterator[nn.Module]:
    """Beside a child called `experts`, the matrices that give one score an expert."""
    experts = block._modules.get("experts")
    if experts is None:
        return
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        sizes = {len(experts)}
    else:
        sizes = {len(weight) for weight in experts.parameters() if weight.dim() == 3}
        sizes.add(getattr(experts, "num_experts", 1))
    for module in (module for gate in gates(block) for module in gate.modules()):
        weight = module._parameters.get("weight")
        outputs = len(weight) if weight is not None and weight.dim() == 2 else None
        if getattr(module, "out_features", outputs) in {1, *sizes}:
            yield module
