"""Makes a transformers model sparse in place, with its masks as part of its own state.

Such a model, which `load_model` returns, is called a loaded model. It keeps transformers' own
class. Each mask is a child module of its layer, so it is copied, pickled and saved with the model.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.generate_calls import turn_cache_on
from sparsecal._hf.acceleration.switch import KernelSwitch
from sparsecal._hf.quantization.packed_layers import PackedEmbedding, TwoStageHead, row_names
from sparsecal._hf.quantization.quantize_model import quantization_scheme_of, quantized_copy
from sparsecal._hf.serialization.saved_config import (
    options_in,
    remove_options,
    set_options,
    upload_without_scores,
)
from sparsecal._masking.cast_proof import CastProof
from sparsecal._masking.mask import Mask, build_masks, layer_plans_of
from sparsecal._masking.mask_hooks import AttachedMasks
from sparsecal._model.hook_points import HookPoint, find_hook_points
from sparsecal._model.hooks import forget_compiled_graphs
from sparsecal._model.layer_hook import layer_hook_of
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.transformers_facts import is_transformers_model
from sparsecal._model.wrappers import join, plain_modules
from sparsecal._run.export_manifest import METHOD, VERSION
from sparsecal._run.plan import Plan
from sparsecal.hf import stored_guard_shape

# The masks do not hold these fields of a plan, so the model's config does.
_PLAN_OPTIONS = ("dense_prefix", "clip", "include", "exclude", "simulate")


def mask_name(point: HookPoint) -> str:
    """Return the name of a hook point's mask in its module. Fused experts have two masks."""
    return "inner_mask" if point.projection == "down_proj" else "input_mask"


def child_masks(model: nn.Module) -> dict[HookPoint, Mask]:
    """Find the masks that a model holds as child modules.

    Args:
        model: A loaded model. Any other model holds none.

    Returns:
        The mask at each hook point that has one.
    """
    children = {p: p.module._modules.get(mask_name(p)) for p in find_hook_points(model)}
    return {point: child for point, child in children.items() if isinstance(child, Mask)}


class OwnMasks(AttachedMasks):
    """The hooks of a loaded model's masks. Unlike other hooks, they are copied and pickled with it.

    Their stored state refers to no layer, so copying a part of the model does not copy the rest.
    A copy finds its masks again at its first call.
    """

    # Pickles refer to this class by a module path that never changes.
    __module__ = "sparsecal.hf"
    follower: Any
    _needs_switch = False

    def __init__(self, model: nn.Module, plan: Plan, kernels: bool) -> None:
        super().__init__(model, child_masks(model), plan.dense_prefix)
        # Fused experts take no hooks, so in a copy the block around them must find their masks.
        experts = {point.module for point in self.by_hook_point if point.projection}
        for module in model.modules():
            if module not in self.tokens.owners and not experts.isdisjoint(module.children()):
                self._hook_entry(module)
        if kernels:
            # The switch stores itself as `self.follower`.
            KernelSwitch(self)

    def _as_hook(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return the bound method itself. The base class wraps it so that a copy loses it."""
        return method

    def follow(self, entry: nn.Module) -> None:
        """Link the masks again if the modules have changed, or if this is a copy's first call.

        Args:
            entry: The module that is being called. In a copy, it becomes the model.
        """
        is_known = self.model is not None and entry in self.modules
        # This outlasts a Ctrl-C, after which the model may be linked but have no kernels yet.
        self._needs_switch |= not is_known
        if not is_known or list(self.model.modules()) != self.modules:
            model = self.model if is_known else entry
            self._link(TokenTracker(model, self.dense_prefix), child_masks(model))
        if self._needs_switch:
            KernelSwitch(self)
            self._needs_switch = False

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        """End a call as the base class does, unless this is a copy that has not been linked yet."""
        if self.model is not None:
            super().leave(module, args, output)

    def __getstate__(self) -> tuple[Any, ...]:
        # The handles are stored because unpickling one keeps torch from reusing its id.
        return self.dense_prefix, self.handles

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dense_prefix, self.handles = state
        self._lock, self._links = threading.RLock(), []


def complete_state(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Make a state dict fit a loaded model. This is a pre-hook of `load_state_dict`.

    If the state has no thresholds, or arithmetic has corrupted them, the model keeps its own. A
    guard that was read from a file gets its real shape back.
    """
    mask_bytes: dict[str, Tensor] = {}
    all_bytes: dict[str, Tensor] = {}
    for name, module in model.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(module, CastProof):
            for key, tensor in module.exact_tensors().items():
                all_bytes[join(name, key)] = tensor.view(torch.uint8)
                if isinstance(module, Mask):
                    mask_bytes[join(name, key)] = tensor.view(torch.uint8)
    # These tensors are stored as bytes. A cast keeps them whole numbers, but an average does not.
    incoming = [state[key] for key in all_bytes if key in state]
    if any(tensor.is_floating_point() and tensor.frac().any() for tensor in incoming):
        warn("arithmetic on this state has spoilt its thresholds, so the model keeps its own")
        state.update(all_bytes)
    elif mask_bytes.keys().isdisjoint(state):
        state.update(mask_bytes)
    guard = options_in(model.config)["guard"] if _hooks_of(model) else None
    weight = dict(model.named_parameters()).get(guard) if guard else None
    if weight is not None and (key := f"{prefix}{guard}") in state:
        # The state may have been read from a file of version 2 or of the current version.
        stored_shapes = [stored_guard_shape(weight.shape, version) for version in (2, VERSION)]
        if state[key].shape in stored_shapes:
            state[key] = state[key].flatten()[: weight.numel()].view(weight.shape)


def save_guarded(
    model: Any,
    folder: Any,
    is_main_process: bool = True,
    state_dict: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `save_pretrained` with one small weight, the guard, made one value too long.

    A loader that does not know sparsecal would give a dense or random model: tensors that are
    missing or unknown only get a warning, and some converters read nothing of a config but its
    sizes. A tensor of a shape that nothing broadcasts to stops them.
    """
    state = dict(model.state_dict() if state_dict is None else state_dict)
    if (guard := options_in(model.config)["guard"]) in state:
        state[guard] = nn.functional.pad(state[guard].flatten(), (0, 1))
    return type(model).save_pretrained(model, folder, is_main_process, state, *args, **kwargs)


# Pickles refer to these functions by a module path that never changes.
complete_state.__module__ = save_guarded.__module__ = "sparsecal.hf"


def _choose_guard(model: Any, mask_paths: list[str]) -> str:
    """Return the name of an untied weight, preferably that of the norm nearest the first mask.

    The first mask is the decoder's if it has one, since a loader may take only the text model.
    """
    names = {module: name for name, module in plain_modules(model)}
    decoder = names.get(model.get_decoder(), "")
    first_mask = next((path for path in mask_paths if path.startswith(decoder)), mask_paths[0])
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    ranks = {
        join(name, key): (weight.dim() == 1 and key == "weight", _common_depth(name, first_mask))
        for module, name in names.items()
        for key, weight in module.named_parameters(recurse=False)
        if uses[id(weight)] == 1
    }
    return max(ranks, key=ranks.__getitem__)


def _common_depth(path: str, other: str) -> int:
    """Count the leading components that two dotted paths have in common."""
    pairs = zip(path.split("."), other.split("."), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _hooks_of(model: nn.Module) -> OwnMasks | None:
    """Return the hooks of a loaded model. A part of one, or a wrapper around one, gives None."""
    return vars(model).get("_sparsecal")


def make_sparse(model: Any, plan: Plan, kernels: bool = True) -> None:
    """Turn a transformers model into a loaded model, in place, and turn its KV cache on.

    Args:
        model: The model. Any masks that it holds are replaced.
        plan: The thresholds, and the options for applying them.
        kernels: Whether the model decodes with the kernels.
    """
    turn_cache_on(model)
    _set_masks(model, build_masks(find_hook_points(model), plan), plan, kernels)


def _set_masks(
    model: Any, masks: Mapping[HookPoint, Mask], plan: Plan, kernels: bool = True
) -> None:
    """Replace any masks of the model with these. Only the options of the plan are read."""
    # An existing guard is kept: a new choice might fall on an adapter, which will be merged away.
    guard = options_in(model.config)["guard"] if _hooks_of(model) else None
    make_dense(model)
    for point, mask in masks.items():
        mask.to(point.device).train(point.module.training)
        point.module.add_module(mask_name(point), mask)
    options = _loader_options(model, masks) | {name: getattr(plan, name) for name in _PLAN_OPTIONS}
    set_options(model.config, options | {"guard": guard or _choose_guard(model, options["masks"])})
    for module in filter(is_transformers_model, model.modules()):
        # No handle is kept for this hook. A handle refers to its module, so copying any part that
        # has the masks' hooks would copy the whole model.
        hooks = module._load_state_dict_pre_hooks.values()
        if complete_state not in (getattr(wrapper, "hook", None) for wrapper in hooks):
            module.register_load_state_dict_pre_hook(complete_state)
    model.save_pretrained = partial(save_guarded, model)
    model._upload_modified_files = partial(upload_without_scores, model)
    model._sparsecal = OwnMasks(model, plan, kernels)
    forget_compiled_graphs()


def _loader_options(model: Any, masks: Mapping[HookPoint, Mask]) -> dict[str, Any]:
    """Describe the modules that a loader must build for the saved tensors. See docs/formats.md."""
    names = {module: name for name, module in plain_modules(model)}
    paths = {mask: join(names[point.module], mask_name(point)) for point, mask in masks.items()}
    all_modules = model.named_modules(remove_duplicate=False)
    embeddings = {name: m for name, m in all_modules if isinstance(m, PackedEmbedding)}
    residual_counts: dict[str, list[int]] = {}
    for point in find_hook_points(model):
        if (listed := point.second_inputs) is not None:
            residual_counts.setdefault(names[point.module], []).append(listed.shape[1])
    return {
        "quant_method": METHOD,
        "version": VERSION,
        "weights": quantization_scheme_of(model),
        "masks": list(paths.values()),
        "biased": [path for mask, path in paths.items() if mask.changes_output],
        "with_residual_thresholds": [
            path for m, path in paths.items() if m.residual_thresholds is not None
        ],
        "packed": {name: module.weights for module, name in names.items() if row_names(module)},
        "second_rows": residual_counts,
        "two_stage": [name for module, name in names.items() if isinstance(module, TwoStageHead)],
        "tied": {name: names[m.heads[0]] for name, m in embeddings.items() if m.heads},
    }


def make_dense(model: Any) -> None:
    """Remove a loaded model's masks, kernels and options, in place.

    Args:
        model: A loaded model, whose quantized layers stay. Any other model is left as it is.
    """
    if (attached := _hooks_of(model)) is None:
        return
    if attached.follower:
        attached.follower.remove()
    attached.remove()
    for point, mask in child_masks(model).items():
        # PEFT's copy of a layer has hooks that no handle knows of.
        for hooks in (point.module._forward_pre_hooks, point.module._forward_hooks):
            for key in [key for key, hook in hooks.items() if layer_hook_of(hook) is mask]:
                del hooks[key]
        delattr(point.module, mask_name(point))
    remove_options(model.config)
    for name in ("save_pretrained", "_upload_modified_files", "_sparsecal"):
        vars(model).pop(name, None)


@contextmanager
def replacing_masks(
    model: nn.Module, masks: Mapping[HookPoint, Mask], plan: Plan, kernels: bool, hold: bool
) -> Iterator[Collection[HookPoint]]:
    """Give the loaded models inside a model other masks for a block. `sparsify` calls this.

    Args:
        model: A loaded model, or a module that holds some.
        masks: The new masks of the whole of `model`.
        plan: The plan that the masks were built from.
        kernels: Whether the loaded models use the kernels inside the block.
        hold: Whether the new masks stay after the block, as thresholds that training adapts do.

    Yields:
        The hook points that lie inside the loaded models. The caller masks the others.

    Raises:
        InputError: If `model` is only a part of a loaded model, or a loaded model gets no mask.
    """
    loaded_models = list(filter(_hooks_of, model.modules()))
    if not loaded_models:
        raise InputError("this is a part of a loaded model: give sparsify the whole model")
    with ExitStack() as undo:
        handled: set[HookPoint] = set()
        for loaded in loaded_models:
            modules = set(loaded.modules())
            new_masks = {point: mask for point, mask in masks.items() if point.module in modules}
            if not any(any(mask.is_masked) for mask in new_masks.values()):
                raise InputError("the plan masks no layer of the loaded model")
            handled.update(new_masks)
            old_masks, old_plan = child_masks(loaded), plan_in(loaded)
            _set_masks(loaded, new_masks, plan, kernels)
            if hold:
                # The new masks stay, and get their kernels when the block ends.
                undo.callback(KernelSwitch, vars(loaded)["_sparsecal"])
            else:
                undo.callback(_set_masks, loaded, old_masks, old_plan)
        yield handled


def dense_copy(model: Any) -> Any:
    """Copy a model without its masks.

    Args:
        model: Any model. It may hold a loaded model inside a wrapper, such as PEFT's.

    Returns:
        A copy that shares every weight with the model.
    """
    duplicate = quantized_copy(model, None)
    for module in list(duplicate.modules()):
        make_dense(module)
    return duplicate


def split_model_and_plan(model: nn.Module) -> tuple[Any, Plan]:
    """Separate a loaded model's weights from its masks.

    Args:
        model: A loaded model, which is left as it is.

    Returns:
        The model's `dense_copy`, and the plan of its masks.

    Raises:
        InputError: If the model is not itself a loaded model.
    """
    if not _hooks_of(model):
        raise InputError("this is a part of a loaded model, or holds one: give that model itself")
    return dense_copy(model), plan_in(model)


def plan_in(model: Any, options: Mapping[str, Any] | None = None) -> Plan:
    """Read the plan that a loaded model's masks apply at present.

    Args:
        model: A loaded model.
        options: sparsecal's options, if the model's config does not hold them yet.

    Returns:
        The plan. It has no run.
    """
    options = options or options_in(model.config)
    dense_prefix, clip, include, exclude, simulate = (options[name] for name in _PLAN_OPTIONS)
    rules = layer_plans_of(child_masks(model))
    return Plan(rules, dense_prefix, clip, tuple(include), tuple(exclude), simulate)
