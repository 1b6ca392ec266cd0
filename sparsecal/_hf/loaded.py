"""Putting a plan into a transformers model as its own state, and taking it out again."""

import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsecal._errors import InputError, warn
from sparsecal._hf.calls import turn_cache_on
from sparsecal._hf.config import is_held, options_in, remove_options, set_options
from sparsecal._hf.kernels import accelerate
from sparsecal._hf.layers import is_sharded, restore_layouts
from sparsecal._hf.report import WITHOUT_KERNELS, Decoding, report_of
from sparsecal._hf.rounded import PackedEmbedding, row_names
from sparsecal._hf.rounding import packed_weights, rounded_copy
from sparsecal._hf.watch import Watch, held_tensors
from sparsecal._masking.mask import Mask, build_masks, rules_of
from sparsecal._masking.masks import AdapterMasks
from sparsecal._model import experts
from sparsecal._model.hooks import forget_compiled_graphs
from sparsecal._model.scopes import first_dense
from sparsecal._model.sites import Site, find_sites
from sparsecal._model.tokens import Positions, in_backward
from sparsecal._model.transformers import is_decoding, is_transformers_model
from sparsecal._model.wrappers import join, plain_modules
from sparsecal._run.manifest import METHOD, VERSION
from sparsecal._run.plan import DensePrefix, Plan

# Makes a loader that does not know sparsecal fail, where it would give a dense or random model.
# Tensors that are missing or unknown only get a warning from transformers, and some converters read
# nothing of a config but its sizes. A tensor of the wrong shape stops them. So in a loaded model's
# state, and in every file that is written from it, one small weight has an extra last axis.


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


def put_guard(model: nn.Module, name: str) -> list[RemovableHandle]:
    path, _, key = name.rpartition(".")
    module = dict(plain_modules(model))[path]
    return [
        module.register_state_dict_post_hook(partial(widen_state, key)),
        module.register_load_state_dict_pre_hook(partial(narrow_state, key)),
    ]


def widen_state(key: str, module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    # PEFT's copy of a module has this hook already, when it is given another.
    if state[prefix + key].dim() == getattr(module, key).dim():
        state[prefix + key] = state[prefix + key].unsqueeze(-1)


def narrow_state(key: str, module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + key in state and state[prefix + key].dim() > getattr(module, key).dim():
        state[prefix + key] = state[prefix + key].squeeze(-1)


widen_state.__module__ = narrow_state.__module__ = "sparsecal.hf"  # the name that pickle stores


# What a loaded model derives from its state: where its tokens stand, and its kernels.
# None of it is saved or copied. It is made as a call begins, and again when the model has changed.


def slot_of(site: Site) -> str:
    """The name of a site's mask in its module. Fused experts have two."""
    return "inner_mask" if site.product == "down_proj" else "input_mask"


def own_masks(model: nn.Module) -> dict[Site, Mask]:
    found = ((site, site.module._modules.get(slot_of(site))) for site in find_sites(model))
    return {site: mask for site, mask in found if isinstance(mask, Mask)}


def complete_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A state that has no masks, as a dense model's, changes only the weights."""
    own = {
        key: bits
        for name, mask in model.named_modules(prefix=prefix.removesuffix("."))
        if isinstance(mask, Mask)
        for key, bits in mask.named_buffers(name)
    }
    given = [state[key] for key in own if key in state]
    is_spoilt = any(each.is_floating_point() and each.frac().any() for each in given)
    if is_spoilt:
        warn("arithmetic on this state has spoilt its thresholds, so the model keeps its own")
    if is_spoilt or not given:
        state.update(own)


complete_state.__module__ = "sparsecal.hf"  # the name that pickle stores


class Runtime:
    """Its hooks are on every module through which a call may enter the model.

    Its stored state leads to no layer, so copying a part of the model does not copy the rest.
    """

    __module__ = "sparsecal.hf"  # the name that pickle stores

    def __init__(self, dense_prefix: DensePrefix, handles: list[RemovableHandle]) -> None:
        self.dense_prefix, self.handles = dense_prefix, handles
        self._prefix, self._wants_kernels = dense_prefix, True  # `sparsify` may change these
        self._lock, self._bindings, self._kernels = threading.RLock(), ExitStack(), ExitStack()
        self._model: Any = None
        self._watch: Watch | None = None  # it also watches the weights, while kernels are on
        self._has_kernels = self._has_usual_layout = False

    def __getstate__(self) -> tuple[Any, ...]:
        # Unpickling a handle keeps torch from giving its number to another hook.
        return self.dense_prefix, self.handles

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Runtime.__init__(self, *state)

    def hook_into(self, model: nn.Module) -> None:
        self._bind(model)
        for module in filter(is_transformers_model, model.modules()):
            # No handle is kept for this hook. A handle refers to its module, so copying any part
            # that has this runtime's hooks would copy the whole model.
            hooks = module._load_state_dict_pre_hooks.values()
            if complete_state not in (getattr(each, "hook", None) for each in hooks):
                module.register_load_state_dict_pre_hook(complete_state)
        holders = {site.module for site in self._masks if site.product}
        for module in model.modules():
            if module in self._owners or not holders.isdisjoint(module.children()):
                is_first = module in self._owners and self._owners[module].reads_values
                self.handles += [
                    module.register_forward_pre_hook(
                        self.enter, with_kwargs=True, prepend=is_first
                    ),
                    module.register_forward_hook(self.leave, always_call=True),
                ]

    def unhook(self) -> None:
        self._unbind()
        while self.handles:
            self.handles.pop().remove()

    def configure(self, model: nn.Module, dense_prefix: DensePrefix, kernels: bool) -> None:
        self._prefix, self._wants_kernels = dense_prefix, kernels
        self._bind(model)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            if getattr(module.forward, "is_next_token", False):
                return  # `generate` goes on with the fused step, which needs no scope
            is_inner = self._model not in (None, module) and self._positions.is_open
            if not (is_inner or in_backward()):
                self._follow(module, is_decoding(args, kwargs))
        elif self._model is None:
            torch.compiler.disable(self._bind)(module)
        if self._model is not None and module in self._owners:
            self._positions.enter(self._owners[module], args, kwargs)

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._model is not None and module in self._owners:
            self._positions.leave(self._owners[module], output)

    # So a fused step may bypass them.
    enter.only_opens_scopes = leave.only_opens_scopes = True  # type: ignore[attr-defined]

    def _follow(self, entry: nn.Module, is_decoding: bool) -> None:
        with self._lock:
            if self._watch is None or not self._watch.covers(entry):
                self._bind(entry)
            elif is_decoding and self._has_kernels and not hasattr(entry.forward, "is_next_token"):
                pass  # with no fused step, each layer looks for changes itself
            elif self._watch.change() or self._limits != self._current_limits():
                self._bind(self._model)
            obstacle = None
            if self._model.training or self._needs_gradients():
                obstacle = "the model is in training mode, or gradients are on"
                self._drop_kernels()
            elif self._wants_kernels and not self._has_kernels:
                obstacle = self._start_kernels()
            if not self._wants_kernels:
                report_of(self._model).last = WITHOUT_KERNELS
            elif obstacle and is_decoding:
                report_of(self._model).note(Decoding("dense", obstacle))

    def _bind(self, model: nn.Module) -> None:
        self._unbind()
        report_of(model).last = None
        self._masks, self._positions = own_masks(model), Positions(model, self._prefix)
        self._owners = dict(self._positions.owners)
        for site, mask in self._masks.items():
            mask.rows_of, mask.on_train = partial(self._positions.rows, site), self._drop_kernels
            if site.product:
                self._bindings.callback(experts.attach(site, mask, self._positions).remove)
        if is_held(model):
            self._bindings.enter_context(AdapterMasks(self._masks, self._positions)).attach(model)
        self._model, self._watch, self._limits = model, Watch(model, []), self._current_limits()

    def _unbind(self) -> None:
        self._stop_kernels()
        self._bindings.close()

    def _current_limits(self) -> list[Any]:
        """The fused step holds copies of these."""
        return [mask.limits for mask in self._masks.values()] if self._has_kernels else []

    def _trained(self) -> Iterator[nn.Parameter]:
        return (each for each in self._model.parameters() if each.requires_grad)

    def _needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and next(self._trained(), None) is not None

    def _start_kernels(self) -> str | None:
        """Or say why not."""
        # Kernels store weights input-major. A fused optimizer pairs a weight with its moments by
        # their places in memory, and FSDP gathers into the memory that it knows.
        if is_sharded(self._model) or any(each.grad is not None for each in self._trained()):
            return "the weights are sharded, or hold gradients"
        self._has_usual_layout = False
        taken = self._kernels.enter_context(accelerate(self._model, self._masks, self._positions))
        for site, mask in self._masks.items():
            mask.is_in_kernel = site in taken
            self._kernels.callback(setattr, mask, "is_in_kernel", False)
        for weight in self._trained():  # for a pass that began before the kernels came on
            if not (weight.is_contiguous() or weight.is_inference()):
                hook = weight.register_post_accumulate_grad_hook(lambda _: self._drop_kernels())
                self._kernels.enter_context(hook)
        self._has_kernels, self._watch = True, Watch(self._model, held_tensors(self._model))
        self._limits = self._current_limits()
        return None

    def _stop_kernels(self) -> None:
        if self._has_kernels:
            self._kernels.close()
            self._positions.owners.update(self._owners)  # the fused step has taken the model's
            self._has_kernels, self._watch, self._limits = False, Watch(self._model, []), []

    def _drop_kernels(self) -> None:
        with self._lock:
            self._stop_kernels()
            if not self._has_usual_layout:  # a copy has the layout that its original had
                restore_layouts(self._model)
                self._has_usual_layout = True


_PLAN_OPTIONS = ("dense_prefix", "clip", "include", "exclude", "simulate")


def runtime_of(model: nn.Module) -> Runtime | None:
    """None unless this is a loaded model itself."""
    return vars(model).get("_sparsecal")


def make_sparse(model: Any, plan: Plan) -> Runtime:
    turn_cache_on(model)
    return put_masks(model, build_masks(find_sites(model), plan), plan)


def put_masks(model: Any, masks: Mapping[Site, Mask], plan: Plan) -> Runtime:
    """Replace any masks of the model with these. Only the options of the plan are read."""
    # The guard stays where it is: by now there may be adapters, which will not last.
    guard = options_in(model.config)["guard"] if runtime_of(model) else None
    make_dense(model)
    for site, mask in masks.items():
        site.module.add_module(slot_of(site), mask.to(site.device).train(site.module.training))
        if not site.product:
            mask.hook_into(site.module)
    options = _describe(model, masks) | {name: getattr(plan, name) for name in _PLAN_OPTIONS}
    options["is_held"] = plan.is_held
    options["guard"] = guard or choose_guard(model, options["masks"])
    set_options(model.config, options)
    guards = put_guard(model, options["guard"])
    model._sparsecal = Runtime(plan.dense_prefix, guards)
    model._sparsecal.hook_into(model)
    forget_compiled_graphs()
    return model._sparsecal


def _describe(model: Any, masks: Mapping[Site, Mask]) -> dict[str, Any]:
    """What a loader must know, to build the modules that the saved tensors go into."""
    names = {module: name for name, module in plain_modules(model)}
    paths = {mask: join(names[site.module], slot_of(site)) for site, mask in masks.items()}
    every_name = model.named_modules(remove_duplicate=False)
    return {
        "quant_method": METHOD,
        "version": VERSION,
        "weights": packed_weights(model),
        "masks": list(paths.values()),
        "biased": [path for mask, path in paths.items() if mask.changes_output],
        "packed": {name: m.weights for m, name in names.items() if row_names(m)},
        "tied": {n: names[m.heads[0]] for n, m in every_name if isinstance(m, PackedEmbedding)},
    }


def make_dense(model: Any) -> None:
    """Take a loaded model's masks out. Any other model is left as it is."""
    if runtime := runtime_of(model):
        runtime.unhook()
        for site, mask in own_masks(model).items():
            mask.unhook()
            delattr(site.module, slot_of(site))
        remove_options(model.config)
        del model._sparsecal


@contextmanager
def replacing_masks(
    model: nn.Module, masks: Mapping[Site, Mask], plan: Plan, kernels: bool, hold: bool
) -> Iterator[Collection[Site]]:
    """`sparsify` for the loaded models in `model`. It yields the sites that are theirs."""
    loaded = [module for module in model.modules() if runtime_of(module)]
    if not loaded:
        raise InputError("this is a part of a loaded model: give sparsify the whole model")
    with ExitStack() as undo:
        taken: set[Site] = set()
        for each in loaded:
            inside = set(each.modules())
            own = {site: mask for site, mask in masks.items() if site.module in inside}
            if not any(any(mask.limits.chosen) for mask in own.values()):
                raise InputError("the plan masks no layer of the loaded model")
            taken.update(own)
            earlier = own_masks(each), plan_in(each)
            runtime = put_masks(each, own, plan)
            if hold:
                undo.callback(runtime.configure, each, plan.dense_prefix, kernels=True)
                undo.callback(options_in(each.config).update, is_held=True)
            else:
                undo.callback(put_masks, each, *earlier)
            runtime.configure(
                each, first_dense(plan.dense_prefix) if hold else plan.dense_prefix, kernels
            )
        yield taken


def dense_copy(model: Any) -> Any:
    """A copy with no masks, which shares every tensor with the model."""
    twin = rounded_copy(model, None)
    make_dense(twin)
    return twin


def taken_apart(model: nn.Module) -> tuple[Any, Plan]:
    """A loaded model as a copy with no masks, and their plan."""
    if not runtime_of(model):
        raise InputError("this is a part of a loaded model, or holds one: give that model itself")
    return dense_copy(model), plan_in(model)


def plan_in(model: Any, options: Mapping[str, Any] | None = None) -> Plan:
    """The plan that a loaded model's masks apply at present."""
    options = options or options_in(model.config)
    dense_prefix, clip, include, exclude, simulate = (options[name] for name in _PLAN_OPTIONS)
    rules = rules_of(own_masks(model))
    globs, is_held = (tuple(include), tuple(exclude)), bool(options.get("is_held"))
    return Plan(rules, dense_prefix, clip, *globs, simulate, is_held=is_held)
