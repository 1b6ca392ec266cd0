"""From whatever a user passes as `result` to the one Plan that the back ends read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparsecal._errors import InputError, warn
from sparsecal._model.fingerprint import has_other_weights
from sparsecal._model.scopes import decodes_tokens
from sparsecal._model.sites import Site
from sparsecal._result import Result, run_of
from sparsecal._run.files import PathLike
from sparsecal._run.layer import Layer
from sparsecal._run.manifest import is_export
from sparsecal._run.patterns import Patterns, as_patterns
from sparsecal._run.plan import PROMPT, DensePrefix, Plan, fit_rules, make_plan
from sparsecal._run.run import Run

# A result, a plan, a run's or an export's folder, or {layer name: threshold}.
PlanSource = Result | Plan | PathLike | Mapping[str, float]


def resolve_plan(
    source: PlanSource | Run,
    sites: Sequence[Site],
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
    plan = _plan_for(source, [layer for site in sites for layer in site.layers], given)
    if plan.dense_prefix == PROMPT and not decodes_tokens(sites[0].model):
        raise InputError(
            f"with dense_prefix={PROMPT!r} nothing would be masked, since "
            f"{type(sites[0].model).__name__} does not decode tokens one at a time: give a number"
        )
    if has_other_weights(sites, plan.fingerprint):
        warn(
            "the model has other weights than the run was calibrated on, as after fine-tuning, "
            "so the thresholds may miss their sparsity: calibrate this model"
        )
    return plan


def _plan_for(source: PlanSource | Run, layers: list[Layer], given: Mapping[str, Any]) -> Plan:
    if isinstance(source, str | os.PathLike) and is_export(source):
        from sparsecal._loaded.folder import open_export  # late, since it is slow to import
        from sparsecal._loaded.state import plan_in

        source = plan_in(open_export(source))
    if isinstance(source, Plan):
        _check_agreement(source, given)
        return replace(source, rules=fit_rules(source.rules, layers))
    if isinstance(source, Result | str | os.PathLike):
        source = run_of(source)
    if not isinstance(source, Run | Mapping):
        kind = type(source).__name__
        raise InputError(f"expected a result, a plan, a run's folder or a mapping, not {kind}")
    return make_plan(source, layers, **given)


def _check_agreement(plan: Plan, given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        own = getattr(plan, name)
        if set(own) != set(value) if isinstance(own, tuple) else own != value:
            raise InputError(
                f"{name}={value!r} contradicts the plan, which has {name}={own!r}: "
                "leave the argument out, or make another plan with result.plan(...)"
            )
