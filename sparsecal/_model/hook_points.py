"""Finds the places in a model where an input is multiplied by a weight matrix.

Each such place is a `HookPoint`. Its layers carry the names that they have when nothing, such as
DDP or PEFT, wraps the model.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._model.transformers_facts import (
    Features,
    fused_projections,
    is_conv1d,
    is_stacked,
    is_transformers_model,
    packed_projections,
)
from sparsecal._model.wrappers import adapter_modules, join, plain_modules, unwrap
from sparsecal._run.layers import Layer, Role
from sparsecal._schemes import Scheme, Weights
from sparsecal._utils import is_a

# These modules have weights, but are not linear layers.
_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, nn.LayerNorm)
# The quantized layers of other libraries state their shape under one of these pairs of names.
_FEATURE_NAMES = (("in_features", "out_features"), ("infeatures", "outfeatures"))
# An embedding with such a name holds positions or token types, and not the vocabulary.
_NOT_VOCABULARY = re.compile(r"(?:\b|_)(?:pos|wpe|type|segment)")
# A bare matrix with one of these words in its name is looked up or added, and not multiplied by.
_LOOKUP_TABLE_WORDS = ("embed", "bias", "token", "pos")
# An element of a packed tensor holds this many weights, if they have the usual four bits.
_WEIGHTS_PER_ELEMENT = {torch.uint8: 2, torch.int16: 4, torch.int32: 8}
# These are transformers' names for the output head of a model.
_HEAD_NAMES = ("lm_head", "classifier", "score", "qa_outputs")


@dataclass(frozen=True, eq=False)
class HookPoint:
    """A place where inputs arrive: one linear layer, or one projection of all fused experts.

    Attributes:
        module: The linear layer, or the module that holds the fused experts.
        layers: The one layer, or a layer for each of the fused experts.
        projection: For fused experts, the name of their 3-D parameter. Otherwise None.
        unsupported_reason: Why no hook can see the inputs, or None if one can. Runs store it.
        stacked: Whether every expert gets every token, with zeros for those routed elsewhere.
        expert_group: A name that the same projection of all experts of an MoE block has in common.
        model: The model in which the hook point was found.
    """

    module: nn.Module
    layers: tuple[Layer, ...]
    projection: str | None = None
    unsupported_reason: str | None = None
    stacked: bool = False
    expert_group: str | None = None
    model: nn.Module = field(default_factory=nn.Module, repr=False)

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @property
    def scheme(self) -> Scheme | None:
        """Return the scheme that sparsecal has quantized the weights with, or None."""
        return _scheme_of_module(self.module)

    @property
    def has_residual_rows(self) -> bool:
        """Say whether the weights have residual rows, whose use a mask decides.

        Residual rows hold the quantization error. A two-stage head decides on its own.
        """
        return (
            self.scheme is not None and self.scheme.residual_fraction > 0 and not self.is_two_stage
        )

    @property
    def is_two_stage(self) -> bool:
        """Say whether this is a quantized head that drafts its logits and refines the best."""
        return self.scheme is not None and hasattr(self.module, "token_rows")

    @property
    def second_inputs(self) -> Tensor | None:
        """Return the input channels [layers, count] with a residual row, if only some have one."""
        module: Any = self.module
        channels = module.exact(module.names(self.projection)[2]) if self.scheme else None
        return None if channels is None else channels.view(len(self.layers), -1)


def _scheme_of_module(module: nn.Module) -> Scheme | None:
    # Another library's layer may have an attribute of the same name.
    scheme = getattr(module, "scheme", None)
    return scheme if isinstance(scheme, Scheme) else None


def scheme_of(hook_points: Iterable[HookPoint]) -> Weights | None:
    """Return the name of the quantization scheme that a model was given as `weights`.

    Args:
        hook_points: The model's hook points.

    Returns:
        A name such as "int4", or None if sparsecal has quantized none of the layers.
    """
    schemes = [point.scheme for point in hook_points if point.scheme]
    # The output head may have more bits than the other layers.
    return min(schemes, key=lambda scheme: scheme.bits).name if schemes else None


def device_of(module: nn.Module) -> torch.device:
    """Return the device of a module's first weight.

    Args:
        module: A layer or a whole model.

    Returns:
        The device, which is the CPU if that weight is offloaded or the module has no weights.
    """
    # Quantized weights are plain attributes, and neither parameters nor buffers.
    attributes = filter(torch.is_tensor, vars(module).values())
    weight = next(chain(module.parameters(), module.buffers(), attributes), None)
    return torch.device("cpu") if weight is None or weight.is_meta else weight.device


def _features(module: nn.Module) -> Features | None:
    """Return the shape of a module that acts as a linear layer, however it stores its weights."""
    if isinstance(module, nn.Linear):
        if isinstance(module, nn.LazyLinear):
            raise InputError("a LazyLinear has no shape yet: run the model once first")
        return module.in_features, module.out_features
    if is_conv1d(module):
        return tuple(module.weight.shape)  # type: ignore[return-value, arg-type]
    for names in _FEATURE_NAMES:
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            # An adapter or an MLP may state its shape too, but leaves the work to its layers.
            parts = (part for part in module.modules() if part is not module)
            has_layers = any(_features(part) or isinstance(part, _NOT_LINEAR) for part in parts)
            values = chain(module.parameters(), module.buffers(), vars(module).values())
            has_weights = any(map(torch.is_tensor, values)) or hasattr(module, "weight")
            return (inputs, outputs) if has_weights and not has_layers else None
    return None


def vocabulary_sizes(model: nn.Module) -> set[int]:
    """Return the sizes of a plain module's token embeddings. Its head has as many outputs."""
    embeddings = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.Embedding))
    tables = [table for name, table in embeddings if not _NOT_VOCABULARY.search(name.lower())]
    largest = max((table.num_embeddings for table in tables), default=0)
    # Many layers have `hidden_size` outputs, so an embedding with `hidden_size` entries counts
    # only if it is clearly the main one.
    return {
        table.num_embeddings
        for table in tables
        if table.num_embeddings != table.embedding_dim
        or (table is tables[0] and table.num_embeddings == largest)
    }


def _roles(model: nn.Module, modules: Sequence[tuple[str, nn.Module]]) -> dict[nn.Module, Role]:
    """Return the role of each module that belongs to an output head, a router or an adapter."""
    roles: dict[nn.Module, Role] = {}
    inner = unwrap(model)
    heads = [module for name, module in modules if name.rpartition(".")[2] == "lm_head"]
    if is_transformers_model(inner):
        heads += [module for name, module in modules if name in _HEAD_NAMES]
        heads.append(inner.get_output_embeddings() or nn.Identity())  # type: ignore[operator]
    else:
        # A plain language model's head is its last linear layer, with an output for each token id.
        last = [(module, shape) for _, module in modules if (shape := _features(module))][-1:]
        heads += [module for module, shape in last if shape[1] in vocabulary_sizes(inner)]
    for head in heads:
        roles |= dict.fromkeys(head.modules(), "head")
    for name, module in modules:
        if "router" in name.split(".") and _features(module):
            roles[module] = "router"
        roles |= dict.fromkeys(_routers(module), "router")
        roles |= dict.fromkeys(adapter_modules(module), "adapter")
    return roles


def _expert_groups(modules: Sequence[tuple[str, nn.Module]]) -> dict[nn.Module, str]:
    """Map each module inside a listed expert to its name, with a star for the expert's index."""
    return {
        part: join(block_name, expert_name.rpartition(".")[0], "*", part_name)
        for block_name, block in modules
        for expert_name, expert in listed_experts(block)
        for part_name, part in plain_modules(expert)
    }


def _fused_expert_points(name: str, module: Any) -> Iterator[HookPoint]:
    """Yield a hook point for each projection of fused experts, and none for any other module."""
    is_quantized = hasattr(module, "features") and _scheme_of_module(module) is not None
    projections = module.features if is_quantized else fused_projections(module)
    for projection, features in projections.items():
        count = module.num_experts if is_quantized else len(getattr(module, projection))
        layers = (Layer(join(name, str(i), projection), "expert", *features) for i in range(count))
        stacked, group = is_stacked(module), join(name, "*", projection)
        yield HookPoint(module, tuple(layers), projection, stacked=stacked, expert_group=group)


def _unsupported_points(name: str, module: nn.Module) -> Iterator[HookPoint]:
    """Yield the matrices that the module probably multiplies by, out of the reach of any hook."""
    class_name = type(module).__name__
    if packed := packed_projections(module):
        for projection, features in packed.items():
            layer = Layer(join(name, projection), "expert", *features)
            reason = f"quantised experts, inside {class_name}"
            yield HookPoint(module, (layer,), unsupported_reason=reason)
        return
    is_embedding = hasattr(module, "num_embeddings")
    if is_embedding or isinstance(module, _NOT_LINEAR) or "Parametrization" in class_name:
        return
    buffers = (item for item in module.named_buffers(recurse=False) if _is_weight(*item))
    for key, weight in chain(module.named_parameters(recurse=False), buffers):
        is_lookup_table = any(word in join(name, key) for word in _LOOKUP_TABLE_WORDS)
        packing = _WEIGHTS_PER_ELEMENT.get(weight.dtype, 1)
        is_matrix = weight.dim() in (2, 3) or (weight.dim() == 4 and packing > 1)
        if is_matrix and min(weight.shape) > 1 and not is_lookup_table:
            columns = weight.shape[-1]
            layer = Layer(join(name, key), "linear", columns, weight.numel() // columns * packing)
            reason = f"a bare weight, used inside {class_name}"
            yield HookPoint(module, (layer,), unsupported_reason=reason)


def _is_weight(key: str, buffer: Tensor) -> bool:
    """Say whether a buffer's name or dtype shows a quantized weight, and not a mask or a table."""
    is_8_bit = buffer.itemsize == 1 and buffer.dtype not in (torch.bool, torch.uint8)
    return (is_8_bit or "weight" in key or "proj" in key) and "scale" not in key


def _unsupported_reason(module: nn.Module, never_called: Collection[nn.Module]) -> str | None:
    """Say why a hook on this linear layer would not see its float inputs, or return None."""
    if module in never_called:
        return "MultiheadAttention uses its weight without calling it"
    is_dynamic = is_a(module, "torch.ao.nn.quantized.dynamic.Linear")
    if is_a(module, "torch.ao.nn.quantized.Linear") and not is_dynamic:
        return "its inputs are quantised already"
    return None


def find_hook_points(model: nn.Module) -> list[HookPoint]:
    """Find every linear layer of a model, and every projection of its fused experts.

    Args:
        model: Any module, which may be wrapped by DDP, FSDP, PEFT or `torch.compile`.

    Returns:
        The hook points in model order, including those that have an `unsupported_reason`. A module
        that the model holds under two names appears once, under the first.

    Raises:
        InputError: If the model is not a module, is TorchScript or tensor-parallel, or has a lazy
            layer without a shape.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    modules = list(plain_modules(model))
    if any(isinstance(module, torch.jit.ScriptModule) for _, module in modules):
        raise InputError("a TorchScript module takes no hooks: pass the original model")
    roles, expert_groups = _roles(model, modules), _expert_groups(modules)
    never_called = {m.out_proj for _, m in modules if type(m) is nn.MultiheadAttention}
    points: list[HookPoint] = []
    # A submodule of a linear layer only holds that layer's packed weights.
    inside_layers: set[nn.Module] = set()
    for name, module in modules:
        if getattr(module, "_distribute_module_applied", False) or vars(module).get("_tp_size"):
            refuse_tensor_parallel(name)
        role, features = roles.get(module, "linear"), _features(module)
        if features is None and role == "router" and "weight" in module._parameters:
            features = tuple(reversed(module.weight.shape))  # type: ignore[assignment, arg-type]
        if features is not None:
            layers = (Layer(name, role, *features),)
            reason, group = _unsupported_reason(module, never_called), expert_groups.get(module)
            points.append(HookPoint(module, layers, unsupported_reason=reason, expert_group=group))
            inside_layers.update(module.modules())
        elif module not in inside_layers:
            points += list(_fused_expert_points(name, module)) or _unsupported_points(name, module)
    return [replace(point, model=model) for point in points]


def refuse_tensor_parallel(name: str) -> None:
    """Raise the `InputError` for a module of this name that is tensor-parallel."""
    raise InputError(
        f"{name or 'the model'} is tensor-parallel, so hooks would see shards or replicas: "
        "use DDP, FSDP2 or a device_map instead"
    )


def gates(block: nn.Module) -> list[nn.Module]:
    """Return the children of a block whose names suggest that they route tokens to experts."""
    return [child for key, child in block.named_children() if "gate" in key or "router" in key]


def listed_experts(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the experts that a block holds as separate modules, with their names in the block.

    A ModuleList or ModuleDict holds experts if its name says so, or if a gate of the block has one
    output for each of its modules.
    """
    for key, child in block.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) and len(child) > 1:
            sizes = (getattr(m, "out_features", 0) for gate in gates(block) for m in gate.modules())
            if "expert" in key or len(child) in sizes:
                yield from ((f"{key}.{index}", expert) for index, expert in child.named_children())


def _routers(block: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers that score the block's `experts`, with one output each or one in all."""
    if (experts := block._modules.get("experts")) is None:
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
