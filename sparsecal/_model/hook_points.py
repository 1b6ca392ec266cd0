"""Finds a model's linear products, and gives each its plain name."""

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

_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, nn.LayerNorm)
_FEATURE_NAMES = (("in_features", "out_features"), ("infeatures", "outfeatures"))
_NO_VOCABULARY = re.compile(r"(?:\b|_)(?:pos|wpe|type|segment)")
_TABLE_WORDS = ("embed", "bias", "token", "pos")
# How many weights an element of a packed tensor holds, if they have the usual four bits.
_PACKING = {torch.uint8: 2, torch.int16: 4, torch.int32: 8}
_HEAD_NAMES = ("lm_head", "classifier", "score", "qa_outputs")


@dataclass(frozen=True, eq=False)
class HookPoint:
    """A place where inputs arrive: one layer, or one product of a whole bank of experts."""

    module: nn.Module
    layers: tuple[Layer, ...]
    projection: str | None = None  # the experts' 3-D parameter
    unsupported_reason: str | None = None  # why no hook can see these inputs
    stacked: bool = False  # its experts all get every token, as zeros where it is not theirs
    expert_group: str | None = None  # shared by the same product of all the experts of one block
    model: nn.Module = field(default_factory=nn.Module, repr=False)  # where it was found

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @property
    def scheme(self) -> Scheme | None:
        """What sparsecal has rounded its weights to, if anything."""
        found = getattr(self.module, "scheme", None)
        return found if isinstance(found, Scheme) else None

    @property
    def has_residual_rows(self) -> bool:
        return self.scheme is not None and self.scheme.residual_fraction > 0

    @property
    def second_inputs(self) -> Tensor | None:
        """[layers, count]: the inputs that have a second row, if only some do."""
        module: Any = self.module
        chosen = module.exact(module.names(self.projection)[2]) if self.scheme else None
        return None if chosen is None else chosen.view(len(self.layers), -1)


def scheme_of(hook_points: Iterable[HookPoint]) -> Weights | None:
    """The `weights` that a model was given, or None if none of its layers is rounded."""
    schemes = [hook_point.scheme for hook_point in hook_points if hook_point.scheme]
    return (
        min(schemes, key=lambda scheme: scheme.bits).name if schemes else None
    )  # a head may be wider


def device_of(module: nn.Module) -> torch.device:
    """Where the first weight is; the CPU if it is offloaded or there is none."""
    held = filter(torch.is_tensor, vars(module).values())  # as rounded weights are
    weight = next(chain(module.parameters(), module.buffers(), held), None)
    return torch.device("cpu") if weight is None or weight.is_meta else weight.device


def _features(module: nn.Module) -> Features | None:
    """The shape of a module that acts as a linear layer, however it stores its weights."""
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
            holds = chain(module.parameters(), module.buffers(), vars(module).values())
            has_weights = any(map(torch.is_tensor, holds)) or hasattr(module, "weight")
            return (inputs, outputs) if has_weights and not has_layers else None
    return None


def vocabulary_sizes(model: nn.Module) -> set[int]:
    """How many outputs would make a layer of a plain module a head over its tokens."""
    tables = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and not _NO_VOCABULARY.search(name.lower())
    ]
    largest = max((table.num_embeddings for table in tables), default=0)
    # Any layer is as wide as the model, so such a table counts only if it is clearly the main one.
    return {
        table.num_embeddings
        for table in tables
        if table.num_embeddings != table.embedding_dim
        or (table is tables[0] and table.num_embeddings == largest)
    }


def _roles(model: nn.Module, modules: Sequence[tuple[str, nn.Module]]) -> dict[nn.Module, Role]:
    roles: dict[nn.Module, Role] = {}
    inner = unwrap(model)
    heads = [module for name, module in modules if name.rpartition(".")[2] == "lm_head"]
    if is_transformers_model(inner):
        heads += [module for name, module in modules if name in _HEAD_NAMES]
        heads.append(inner.get_output_embeddings() or nn.Identity())  # type: ignore[operator]
    else:  # a plain language model's head is its last linear layer, as wide as its vocabulary
        last = [(module, shape) for _, module in modules if (shape := _features(module))][-1:]
        heads += [module for module, shape in last if shape[1] in vocabulary_sizes(inner)]
    for head in heads:
        roles |= dict.fromkeys(head.modules(), "head")
    for name, module in modules:
        if "router" in name.split(".") and _features(module):
            roles[module] = "router"
        roles |= dict.fromkeys(routers(module), "router")
        roles |= dict.fromkeys(adapter_modules(module), "adapter")
    return roles


def _expert_groups(modules: Sequence[tuple[str, nn.Module]]) -> dict[nn.Module, str]:
    """For each module inside a listed expert, its name with a star for the expert's number."""
    return {
        part: join(name, key.rpartition(".")[0], "*", inner)
        for name, block in modules
        for key, expert in listed_experts(block)
        for inner, part in plain_modules(expert)
    }


def _expert_hook_points(name: str, module: nn.Module) -> Iterator[HookPoint]:
    own: Any = module
    is_quantized = hasattr(module, "features") and isinstance(
        getattr(module, "scheme", None), Scheme
    )
    for projection, features in (
        own.features if is_quantized else fused_projections(module)
    ).items():
        count = own.num_experts if is_quantized else len(getattr(module, projection))
        layers = (Layer(join(name, str(i), projection), "expert", *features) for i in range(count))
        expert_group = join(name, "*", projection)
        yield HookPoint(
            module, tuple(layers), projection, stacked=is_stacked(module), expert_group=expert_group
        )


def _unreachable_hook_points(name: str, module: nn.Module) -> Iterator[HookPoint]:
    """Matrices that are probably multiplied by, but not through a module that a hook can watch."""
    kind = type(module).__name__
    if packed := packed_projections(module):
        for projection, features in packed.items():
            layer = Layer(join(name, projection), "expert", *features)
            yield HookPoint(
                module, (layer,), unsupported_reason=f"quantised experts, inside {kind}"
            )
        return
    is_embedding = hasattr(module, "num_embeddings")
    if is_embedding or isinstance(module, _NOT_LINEAR) or "Parametrization" in kind:
        return
    buffers = (each for each in module.named_buffers(recurse=False) if _is_weight(*each))
    for key, weight in chain(module.named_parameters(recurse=False), buffers):
        is_table = any(word in join(name, key) for word in _TABLE_WORDS)
        is_matrix = weight.dim() in (2, 3) or (weight.dim() == 4 and weight.dtype in _PACKING)
        if is_matrix and min(weight.shape) > 1 and not is_table:
            columns = weight.shape[-1]
            rows = weight.numel() // columns * _PACKING.get(weight.dtype, 1)
            layer = Layer(join(name, key), "linear", columns, rows)
            yield HookPoint(
                module, (layer,), unsupported_reason=f"a bare weight, used inside {kind}"
            )


def _is_weight(key: str, buffer: Tensor) -> bool:
    """Most buffers are masks, indices or tables. A quantised weight shows by name or dtype."""
    is_narrow = buffer.itemsize == 1 and buffer.dtype not in (torch.bool, torch.uint8)
    return (is_narrow or "weight" in key or "proj" in key) and "scale" not in key


def _unsupported_reason(module: nn.Module, bypassed: Collection[nn.Module]) -> str | None:
    if module in bypassed:
        return "MultiheadAttention uses its weight without calling it"
    is_dynamic = is_a(module, "torch.ao.nn.quantized.dynamic.Linear")
    if is_a(module, "torch.ao.nn.quantized.Linear") and not is_dynamic:
        return "its inputs are quantised already"
    return None


def find_hook_points(model: nn.Module) -> list[HookPoint]:
    """Every linear product, in model order. A module with two names goes by the first."""
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    modules = list(plain_modules(model))
    if any(isinstance(module, torch.jit.ScriptModule) for _, module in modules):
        raise InputError("a TorchScript module takes no hooks: pass the original model")
    roles, expert_groups = _roles(model, modules), _expert_groups(modules)
    bypassed = {m.out_proj for _, m in modules if type(m) is nn.MultiheadAttention}
    hook_points: list[HookPoint] = []
    storage: set[nn.Module] = set()  # the parts of linear layers, which hold their packed weights
    for name, module in modules:
        if getattr(module, "_distribute_module_applied", False) or vars(module).get("_tp_size"):
            refuse_tensor_parallel(name)
        role = roles.get(module, "linear")
        features = _features(module)
        if features is None and role == "router" and "weight" in module._parameters:
            features = tuple(reversed(module.weight.shape))  # type: ignore[assignment, arg-type]
        if features is not None:
            layers, unsupported_reason = (
                (Layer(name, role, *features),),
                _unsupported_reason(module, bypassed),
            )
            hook_points.append(
                HookPoint(
                    module,
                    layers,
                    unsupported_reason=unsupported_reason,
                    expert_group=expert_groups.get(module),
                )
            )
            storage.update(module.modules())
        elif module not in storage:
            hook_points += list(_expert_hook_points(name, module)) or _unreachable_hook_points(
                name, module
            )
    return [replace(hook_point, model=model) for hook_point in hook_points]


def refuse_tensor_parallel(name: str) -> None:
    raise InputError(
        f"{name or 'the model'} is tensor-parallel, so hooks would see shards or replicas: "
        "use DDP, FSDP2 or a device_map instead"
    )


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
    held = block._modules.get("experts")
    if held is None:
        return
    if isinstance(held, nn.ModuleList | nn.ModuleDict):
        sizes = {len(held)}
    else:
        sizes = {len(weight) for weight in held.parameters() if weight.dim() == 3}
        sizes.add(getattr(held, "num_experts", 1))
    for module in (module for gate in gates(block) for module in gate.modules()):
        weight = module._parameters.get("weight")
        outputs = len(weight) if weight is not None and weight.dim() == 2 else None
        if getattr(module, "out_features", outputs) in {1, *sizes}:
            yield module
