"""A loaded model: transformers' own class, with its masks as its own state."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.generate_calls import turn_cache_on
from sparsecal._hf.acceleration.switch import KernelSwitch
from sparsecal._hf.quantization.packed_layers import PackedEmbedding, row_names
from sparsecal._hf.quantization.quantize_model import packed_weights, quantized_copy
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

_PLAN_OPTIONS = ("dense_prefix", "clip", "include", "exclude", "simulate")


def slot_of(hook_point: HookPoint) -> str:
    """The name of a site's mask in its module. Fused experts have two."""
    return "inner_mask" if hook_point.projection == "down_proj" else "input_mask"


def own_masks(model: nn.Module) -> dict[HookPoint, Mask]:
    found = (
        (hook_point, hook_point.module._modules.get(slot_of(hook_point)))
        for hook_point in find_hook_points(model)
    )
    return {hook_point: mask for hook_point, mask in found if isinstance(mask, Mask)}


class OwnMasks(AttachedMasks):
    """Unlike other hooks, these are copied and pickled with the model.

    What is stored of them leads to no layer, so copying a part of the model does not copy the rest.
    A copy finds its masks again at its first call.
    """

    __module__ = "sparsecal.hf"  # the name that pickle stores
    follower: Any

    def __init__(self, model: nn.Module, plan: Plan, kernels: bool) -> None:
        super().__init__(model, own_masks(model), plan.dense_prefix)
        # Fused experts take no hooks, so in a copy the block around them must find their masks.
        experts = {hook_point.module for hook_point in self.by_hook_point if hook_point.projection}
        for module in model.modules():
            if module not in self.tokens.owners and not experts.isdisjoint(module.children()):
                self._hook_entry(module)
        if kernels:
            KernelSwitch(self)

    def _as_hook(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return method

    def follow(self, entry: nn.Module) -> None:
        is_known = self.model is not None and entry in self.modules
        if not is_known or list(self.model.modules()) != self.modules:
            model = self.model if is_known else entry
            self._link(TokenTracker(model, self.dense_prefix), own_masks(model))
        if not is_known:
            KernelSwitch(self)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.model is not None:
            super().leave(module, args, output)

    def __getstate__(self) -> tuple[Any, ...]:
        # Unpickling a handle keeps torch from giving its number to another hook.
        return self.dense_prefix, self.handles

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dense_prefix, self.handles = state
        self._lock, self._links = threading.RLock(), []


def complete_state(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Loading a state dict that has no thresholds replaces the weights and keeps the thresholds."""
    masks: dict[str, Tensor] = {}
    exact: dict[str, Tensor] = {}
    for name, module in model.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(module, CastProof):
            own = {join(name, k): v.view(torch.uint8) for k, v in module.exact_tensors().items()}
            exact |= own
            masks |= own if isinstance(module, Mask) else {}
    given = [state[key] for key in exact if key in state]
    if any(each.is_floating_point() and each.frac().any() for each in given):
        warn("arithmetic on this state has spoilt its thresholds, so the model keeps its own")
        state.update(exact)
    elif masks.keys().isdisjoint(state):
        state.update(masks)
    if masks_of(model) and (key := prefix + (guard := options_in(model.config)["guard"])) in state:
        weight = dict(model.named_parameters()).get(guard)
        versions = 2, VERSION  # The state may have been read from a file of either.
        if weight is not None and state[key].shape in (
            stored_guard_shape(weight.shape, v) for v in versions
        ):
            state[key] = state[key].flatten()[: weight.numel()].view(weight.shape)


def save_guarded(
    model: Any,
    folder: Any,
    is_main_process: bool = True,
    state_dict: Any = None,
    *more: Any,
    **options: Any,
) -> Any:
    """`save_pretrained`, with one small weight, the guard, one value too long.

    A loader that does not know sparsecal would give a dense or random model: tensors that are
    missing or unknown only get a warning, and some converters read nothing of a config but its
    sizes. A tensor of a shape that nothing broadcasts to stops them.
    """
    state = dict(model.state_dict() if state_dict is None else state_dict)
    if (guard := options_in(model.config)["guard"]) in state:
        state[guard] = nn.functional.pad(state[guard].flatten(), (0, 1))
    return type(model).save_pretrained(model, folder, is_main_process, state, *more, **options)


complete_state.__module__ = save_guarded.__module__ = "sparsecal.hf"  # the name that pickle stores


def choose_guard(model: Any, masked: list[str]) -> str:
    """The name of a weight that is tied to no other: a norm's, beside the first masked layer.

    That layer is the decoder's, if there is one, since a loader may take only the text model.
    """
    names = {module: name for name, module in plain_modules(model)}
    decoder = names.get(model.get_decoder(), "")
    near = next((name for name in masked if name.startswith(decoder)), masked[0])
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    ranks = {
        join(name, key): (each.dim() == 1 and key == "weight", _shared_depth(name, near))
        for module, name in names.items()
        for key, each in module.named_parameters(recurse=False)
        if uses[id(each)] == 1
    }
    return max(ranks, key=ranks.__getitem__)


def _shared_depth(one: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, one.split("."), other.split("."))))


def masks_of(model: nn.Module) -> OwnMasks | None:
    """None unless this is a loaded model itself."""
    return vars(model).get("_sparsecal")


def make_sparse(model: Any, plan: Plan, kernels: bool = True) -> None:
    turn_cache_on(model)
    put_masks(model, build_masks(find_hook_points(model), plan), plan, kernels)


def put_masks(
    model: Any, masks: Mapping[HookPoint, Mask], plan: Plan, kernels: bool = True
) -> None:
    """Replace any masks of the model with these. Only the options of the plan are read."""
    # The guard stays where it is: by now there may be adapters, which will not last.
    guard = options_in(model.config)["guard"] if masks_of(model) else None
    make_dense(model)
    for hook_point, mask in masks.items():
        hook_point.module.add_module(
            slot_of(hook_point), mask.to(hook_point.device).train(hook_point.module.training)
        )
    options = _describe(model, masks) | {name: getattr(plan, name) for name in _PLAN_OPTIONS}
    set_options(model.config, options | {"guard": guard or choose_guard(model, options["masks"])})
    for module in filter(is_transformers_model, model.modules()):
        # No handle is kept for this hook. A handle refers to its module, so copying any part that
        # has the masks' hooks would copy the whole model.
        hooks = module._load_state_dict_pre_hooks.values()
        if complete_state not in (getattr(each, "hook", None) for each in hooks):
            module.register_load_state_dict_pre_hook(complete_state)
    model.save_pretrained = partial(save_guarded, model)
    model._upload_modified_files = partial(upload_without_scores, model)
    model._sparsecal = OwnMasks(model, plan, kernels)
    forget_compiled_graphs()


def _describe(model: Any, masks: Mapping[HookPoint, Mask]) -> dict[str, Any]:
    """What a loader must know, to build the modules that the saved tensors go into."""
    names = {module: name for name, module in plain_modules(model)}
    paths = {
        mask: join(names[hook_point.module], slot_of(hook_point))
        for hook_point, mask in masks.items()
    }
    every_name = model.named_modules(remove_duplicate=False)
    embeddings = [(name, each) for name, each in every_name if isinstance(each, PackedEmbedding)]
    seconds: dict[str, list[int]] = {}
    for hook_point in find_hook_points(model):
        if (chosen := hook_point.second_inputs) is not None:
            seconds.setdefault(names[hook_point.module], []).append(chosen.shape[1])
    return {
        "quant_method": METHOD,
        "version": VERSION,
        "weights": packed_weights(model),
        "masks": list(paths.values()),
        "biased": [path for mask, path in paths.items() if mask.changes_output],
        "packed": {name: m.weights for m, name in names.items() if row_names(m)},
        "second_rows": seconds,
        "tied": {n: names[m.heads[0]] for n, m in embeddings if m.heads},
    }


def make_dense(model: Any) -> None:
    """Take a loaded model's masks out. Any other model is left as it is."""
    if (masks := masks_of(model)) is None:
        return
    if masks.follower:
        masks.follower.remove()
    masks.remove()
    for hook_point, mask in own_masks(model).items():
        # PEFT's copy of a layer has hooks that no handle knows of.
        for hooks in (hook_point.module._forward_pre_hooks, hook_point.module._forward_hooks):
            for key in [key for key, hook in hooks.items() if layer_hook_of(hook) is mask]:
                del hooks[key]
        delattr(hook_point.module, slot_of(hook_point))
    remove_options(model.config)
    for name in ("save_pretrained", "_upload_modified_files"):
        vars(model).pop(name, None)
    del model._sparsecal


@contextmanager
def replacing_masks(
    model: nn.Module, masks: Mapping[HookPoint, Mask], plan: Plan, kernels: bool, hold: bool
) -> Iterator[Collection[HookPoint]]:
    """`sparsify` for the loaded models in `model`. It yields the sites that are theirs."""
    loaded = [module for module in model.modules() if masks_of(module)]
    if not loaded:
        raise InputError("this is a part of a loaded model: give sparsify the whole model")
    with ExitStack() as undo:
        taken: set[HookPoint] = set()
        for each in loaded:
            inside = set(each.modules())
            own = {
                hook_point: mask
                for hook_point, mask in masks.items()
                if hook_point.module in inside
            }
            if not any(any(mask.chosen) for mask in own.values()):
                raise InputError("the plan masks no layer of the loaded model")
            taken.update(own)
            earlier = own_masks(each), plan_in(each)
            put_masks(each, own, plan, kernels)
            if hold:  # the held masks stay
                undo.callback(KernelSwitch, vars(each)["_sparsecal"])
            else:
                undo.callback(put_masks, each, *earlier)
        yield taken


def dense_copy(model: Any) -> Any:
    """A copy with no masks, which shares every tensor with the model."""
    twin = quantized_copy(model, None)
    for module in list(twin.modules()):  # a loaded model may be inside a wrapper, such as PEFT's
        make_dense(module)
    return twin


def split_model_and_plan(model: nn.Module) -> tuple[Any, Plan]:
    """A loaded model as a copy with no masks, and their plan."""
    if not masks_of(model):
        raise InputError("this is a part of a loaded model, or holds one: give that model itself")
    return dense_copy(model), plan_in(model)


def plan_in(model: Any, options: Mapping[str, Any] | None = None) -> Plan:
    """The plan that a loaded model's masks apply at present."""
    options = options or options_in(model.config)
    dense_prefix, clip, include, exclude, simulate = (options[name] for name in _PLAN_OPTIONS)
    rules = layer_plans_of(own_masks(model))
    return Plan(rules, dense_prefix, clip, tuple(include), tuple(exclude), simulate)
