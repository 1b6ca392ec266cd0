"""Putting a plan into a transformers model as its own state, and taking it out again."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from sparsecal._decode.packed import PackedEmbedding, packed_weights, rounded_copy, row_names
from sparsecal._errors import InputError
from sparsecal._hooks.mask import Mask, build_masks, rules_of
from sparsecal._hooks.tap import forget_compiled_graphs
from sparsecal._loaded.config import options_in, remove_options, set_options
from sparsecal._loaded.guard import choose_guard, put_guard
from sparsecal._loaded.runtime import Runtime, own_masks, slot_of
from sparsecal._model.prompt import first_dense
from sparsecal._model.sites import Site, find_sites
from sparsecal._model.wrappers import join, plain_modules
from sparsecal._run.manifest import METHOD, VERSION
from sparsecal._run.plan import Plan
from sparsecal._transformers.calls import turn_cache_on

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
