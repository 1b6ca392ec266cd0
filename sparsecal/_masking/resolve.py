"""Turns whatever a user passes as `result` into a `Plan` for one model, and then into masks."""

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
    PROMPT,
    RULE_HAS_NO_THRESHOLDS,
    DensePrefix,
    Plan,
    check_dense_prefix,
    find_renaming,
    fit_to_layers,
    is_rule,
    make_plan,
    read_plan,
    select_layer_names,
)
from sparsecal._run.result import Result, run_of
from sparsecal._run.run import Run

# Thresholds may come as a result, a plan, the folder of a run or an export, a plan's JSON file, or
# a mapping {layer name: threshold}.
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
    """Make the plan for one model from any source of thresholds.

    This warns if the model has other weights than those that were calibrated.

    Args:
        source: Where the thresholds come from.
        hook_points: The model's hook points.
        dense_prefix, clip, include, exclude: As for `Result.plan`. None means that the user did not
            give the argument, so that the default holds, or the value in a source that is a plan.

    Returns:
        A plan with the model's own layer names and shapes.

    Raises:
        InputError: If the source does not fit the model, or is a plan that an argument contradicts.
    """
    options: dict[str, Any] = {
        "dense_prefix": dense_prefix,
        "clip": clip,
        "include": as_patterns(include) if include else include,
        "exclude": as_patterns(exclude) if exclude else exclude,
    }
    options = {name: value for name, value in options.items() if value is not None}
    source, layers = _load(source), [layer for point in hook_points for layer in point.layers]
    if isinstance(source, Plan):
        check_agreement(source, options)
        plan = replace(source, rules=fit_to_layers(source.rules, layers))
    else:
        plan = make_plan(source, layers, **options)
    renaming = find_renaming(_calibrated_layers(source), layers)
    resolve_prefix(plan.dense_prefix, hook_points)
    if has_other_weights(hook_points, plan.fingerprint, renaming):
        warn(
            "the model has other weights than the run was calibrated on, as after fine-tuning, "
            "so the thresholds may miss their sparsity: calibrate this model"
        )
    # The fingerprint refers to the run's layer names, so it is of no use once the names change.
    return replace(plan, fingerprint=None) if any(renaming) else plan


def resolve_prefix(prefix: DensePrefix | None, hook_points: Sequence[HookPoint]) -> DensePrefix:
    """Check a `dense_prefix` argument against a model.

    Args:
        prefix: The user's argument, or None for the default.
        hook_points: The model's hook points.

    Returns:
        The dense prefix to use.

    Raises:
        InputError: If the value is invalid, or is "prompt" for a model that does not decode.
    """
    if prefix == PROMPT and not (hook_points and decodes_tokens(hook_points[0].model)):
        name = type(hook_points[0].model).__name__ if hook_points else "the model"
        raise InputError(
            f"with dense_prefix={PROMPT!r} nothing would be masked, since "
            f"{name} does not decode tokens one at a time: give a number"
        )
    return DEFAULT_DENSE_PREFIX if prefix is None else check_dense_prefix(prefix)


class Masking(NamedTuple):
    """The masks of a plan or of a rule, ready to be attached.

    Attributes:
        masks: The mask of each hook point.
        dense_prefix: How many tokens at the start of each sequence stay dense, or "prompt".
        plan: The plan that the masks were built from, or None for a rule.
    """

    masks: Mapping[HookPoint, Mask | RuleMask]
    dense_prefix: DensePrefix
    plan: Plan | None = None

    @classmethod
    def of(cls, plan: Plan, hook_points: Sequence[HookPoint]) -> "Masking":
        """Build the masks of a plan, for the model that has these hook points."""
        return cls(build_masks(hook_points, plan), plan.dense_prefix, plan)

    @property
    def simulate(self) -> str | None:
        """Return the 16-bit precision that calibration downcast the inputs to, if any."""
        return self.plan.simulate if self.plan else None

    def applied(self, model: nn.Module) -> AttachedMasks:
        """Attach the masks to their model, and return a context manager that removes them."""
        return AttachedMasks(model, self.masks, self.dense_prefix)


def resolve_masking(
    source: PlanSource | KeepRule, hook_points: Sequence[HookPoint], **options: Any
) -> Masking:
    """Build the masks for one model from any source of thresholds, or from a rule.

    Args:
        source: What the user passed as `result`.
        hook_points: The model's hook points.
        options: The keyword arguments of `resolve_plan`.

    Returns:
        The masks, which are not attached yet.
    """
    if not is_rule(source):
        return Masking.of(resolve_plan(source, hook_points, **options), hook_points)  # type: ignore[arg-type]
    if options.get("clip"):
        raise InputError("clip needs max values, and a rule has none: calibrate, or leave out clip")
    include, exclude = (as_patterns(options.get(name)) for name in ("include", "exclude"))
    supported = (point for point in hook_points if not point.unsupported_reason)
    layers = [layer for point in supported for layer in point.layers]
    if not (names := select_layer_names(layers, include, exclude)):
        raise InputError("include and exclude leave no layer for the rule to mask")
    masks = rule_masks(hook_points, source, names)  # type: ignore[arg-type]
    return Masking(masks, resolve_prefix(options.get("dense_prefix"), hook_points))


def _load(source: PlanSource | Run) -> Plan | Run | Mapping[str, float]:
    """Read a source that is a path, unwrap one that is a `Result`, and refuse any unknown type."""
    if is_rule(source):
        raise InputError(RULE_HAS_NO_THRESHOLDS)
    if isinstance(source, str | os.PathLike) and is_export(source):
        # These are imported here because importing them is slow.
        from sparsecal._hf.serialization.hf_quantizer import open_export
        from sparsecal._hf.serialization.sparse_model import plan_in

        return plan_in(open_export(source))
    if isinstance(source, str | os.PathLike) and (plan := read_plan(as_path(source))):
        return plan
    if isinstance(source, Result | str | os.PathLike):
        return run_of(source)
    if not isinstance(source, Plan | Run | Mapping):
        name = type(source).__name__
        raise InputError(f"expected a result, a plan, a run's folder or a mapping, not {name}")
    return source


def _calibrated_layers(source: Plan | Run | Mapping[str, float]) -> list[Layer]:
    """Return the layers that have a threshold, from which the fingerprint's renaming is found.

    A mapping has no fingerprint to check, so it gives no layers.
    """
    if isinstance(source, Run):
        return [record.layer for record in source.records if record.observed]
    return [entry.layer for entry in source.rules] if isinstance(source, Plan) else []


def check_agreement(plan: Plan, options: Mapping[str, Any]) -> None:
    """Refuse arguments that contradict a plan.

    Args:
        plan: The plan that the user passed.
        options: The arguments that the user gave beside it, by the names of the plan's fields.

    Raises:
        InputError: If any argument differs from the plan's. The order of globs does not matter.
    """
    for name, value in options.items():
        planned = getattr(plan, name)
        agrees = set(planned) == set(value) if isinstance(planned, tuple) else planned == value
        if not agrees:
            raise InputError(
                f"{name}={value!r} contradicts the plan, which has {name}={planned!r}: "
                "leave the argument out, or make another plan with result.plan(...)"
            )
