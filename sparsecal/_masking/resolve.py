"""From whatever a user passes as `result` to the one Plan that the back ends read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from sparsecal._errors import InputError, warn
from sparsecal._masking.mask import KeepRule, Mask, RuleMask, build_masks, rule_masks
from sparsecal._masking.mask_hooks import AttachedMasks
from sparsecal._model.fingerprint import has_other_weights
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.scopes import decodes_tokens
from sparsecal._run.export_manifest import is_export
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.layers import Layer, Patterns, as_patterns
from sparsecal._run.plan import (
    DEFAULT_DENSE_PREFIX,
    NO_RULE,
    PROMPT,
    DensePrefix,
    Plan,
    check_dense_prefix,
    chosen_names,
    find_renaming,
    fit_rules,
    is_rule,
    make_plan,
    read_plan,
)
from sparsecal._run.result import Result, run_of
from sparsecal._run.run import Run

# A result, a plan, a run's or an export's folder, a plan's JSON file, or {layer name: threshold}.
PlanSource = Result | Plan | PathLike | Mapping[str, float]


def resolve_plan(
    source: PlanSource | Run,
    hook_points: Sequence[HookPoint],
    *,
    dense_prefix: DensePrefix | None = None,
    clip: bool | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Plan:
    """The plan for a model with these sites. An argument that is None was not given."""
    options: dict[str, Any] = {
        "dense_prefix": dense_prefix,
        "clip": clip,
        "include": include and as_patterns(include),
        "exclude": exclude and as_patterns(exclude),
    }
    given = {name: value for name, value in options.items() if value is not None}
    source, layers = (
        _opened(source),
        [layer for hook_point in hook_points for layer in hook_point.layers],
    )
    if isinstance(source, Plan):
        check_agreement(source, given)
        plan = replace(source, rules=fit_rules(source.rules, layers))
    else:
        plan = make_plan(source, layers, **given)
    renaming = find_renaming(_layers_of(source), layers)
    check_prefix(plan.dense_prefix, hook_points)
    if has_other_weights(hook_points, plan.fingerprint, renaming):
        warn(
            "the model has other weights than the run was calibrated on, as after fine-tuning, "
            "so the thresholds may miss their sparsity: calibrate this model"
        )
    return replace(plan, fingerprint=None) if any(renaming) else plan  # it holds the old names


def check_prefix(prefix: DensePrefix | None, hook_points: Sequence[HookPoint]) -> DensePrefix:
    if prefix == PROMPT and not (hook_points and decodes_tokens(hook_points[0].model)):
        name = type(hook_points[0].model).__name__ if hook_points else "the model"
        raise InputError(
            f"with dense_prefix={PROMPT!r} nothing would be masked, since "
            f"{name} does not decode tokens one at a time: give a number"
        )
    return DEFAULT_DENSE_PREFIX if prefix is None else check_dense_prefix(prefix)


class Masking(NamedTuple):
    """The masks of a plan or a rule, and how they are applied."""

    masks: Mapping[HookPoint, Mask | RuleMask]
    dense_prefix: DensePrefix
    plan: Plan | None = None

    @classmethod
    def of(cls, plan: Plan, hook_points: Sequence[HookPoint]) -> "Masking":
        return cls(build_masks(hook_points, plan), plan.dense_prefix, plan)

    @property
    def simulate(self) -> str | None:
        return self.plan.simulate if self.plan else None

    def applied(self, model: nn.Module) -> AttachedMasks:
        return AttachedMasks(model, self.masks, self.dense_prefix)


def resolve_masking(
    source: PlanSource | KeepRule, hook_points: Sequence[HookPoint], **options: Any
) -> Masking:
    """As `resolve_plan`, for the callers that take a rule too."""
    if not is_rule(source):
        return Masking.of(resolve_plan(source, hook_points, **options), hook_points)  # type: ignore[arg-type]
    if options.get("clip"):
        raise InputError("clip needs max values, which a rule has none of")
    include, exclude = (as_patterns(options.get(name)) for name in ("include", "exclude"))
    layers = [
        layer
        for hook_point in hook_points
        if not hook_point.unsupported_reason
        for layer in hook_point.layers
    ]
    if not (names := chosen_names(layers, include, exclude)):
        raise InputError("include and exclude leave no layer for the rule to mask")
    masks = rule_masks(hook_points, source, names)  # type: ignore[arg-type]
    return Masking(masks, check_prefix(options.get("dense_prefix"), hook_points))


def _opened(source: PlanSource | Run) -> Plan | Run | Mapping[str, float]:
    if is_rule(source):
        raise InputError(NO_RULE)
    if isinstance(source, str | os.PathLike) and is_export(source):
        from sparsecal._hf.serialization.hf_quantizer import (
            open_export,  # late, since it is slow to import
        )
        from sparsecal._hf.serialization.sparse_model import plan_in

        return plan_in(open_export(source))
    if isinstance(source, str | os.PathLike) and (plan := read_plan(as_path(source))):
        return plan
    if isinstance(source, Result | str | os.PathLike):
        return run_of(source)
    if not isinstance(source, Plan | Run | Mapping):
        kind = type(source).__name__
        raise InputError(f"expected a result, a plan, a run's folder or a mapping, not {kind}")
    return source


def _layers_of(source: Plan | Run | Mapping[str, float]) -> list[Layer]:
    """Those that have a threshold. A mapping has no fingerprint to check, so it needs none."""
    if isinstance(source, Run):
        return [record.layer for record in source.records if record.observed]
    return [rule.layer for rule in source.rules] if isinstance(source, Plan) else []


def check_agreement(plan: Plan, given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        own = getattr(plan, name)
        if set(own) != set(value) if isinstance(own, tuple) else own != value:
            raise InputError(
                f"{name}={value!r} contradicts the plan, which has {name}={own!r}: "
                "leave the argument out, or make another plan with result.plan(...)"
            )
