"""`evaluate` and `sweep`: they round the weights if asked, and then score masks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from sparsecal._errors import InputError
from sparsecal._masking.mask import KeepRule, Mask, no_mask
from sparsecal._masking.mask_hooks import holds_masks, require_dense
from sparsecal._masking.resolve import (
    Masking,
    PlanSource,
    check_agreement,
    check_prefix,
    resolve_masking,
    resolve_plan,
)
from sparsecal._masking.scoring import Metric, score, score_runs
from sparsecal._model.batches import Batch, check_batches
from sparsecal._model.hook_points import HookPoint, find_hook_points
from sparsecal._run.budget import Budget, budget_of, search
from sparsecal._run.evaluation import Evaluation
from sparsecal._run.files import PathLike
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import DensePrefix, Plan, is_rule, make_plan, options_of
from sparsecal._run.record import Allocation
from sparsecal._run.result import Result, run_of
from sparsecal._run.run import Run
from sparsecal._schemes import Weights, check_weights
from sparsecal._utils import check_sparsity

if TYPE_CHECKING:
    import pandas as pd


def evaluate(
    model: nn.Module,
    result: PlanSource | KeepRule | None,
    batches: Iterable[Batch],
    *,
    metric: Metric | None = None,
    dense_prefix: DensePrefix | None = None,
    clip: bool | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    simulate: str | None = None,
    reference: nn.Module | None = None,
    weights: Weights | None = None,
    unrounded: Patterns = None,
) -> Evaluation:
    """Run each batch dense and masked, and compare the two.

    A language model gets perplexity, KL and top-1 agreement, and a classifier the last two. Any
    other model gets the cosine of its output to the dense one.

    Args:
        model: The model to mask. It must have no masks on, unless it is a loaded model, which
            is scored as it is against a `reference`.
        result: A result, a plan, a run's folder, a {name: threshold} mapping or a rule. None adds
            no masks.
        batches: Data that calibration did not see. Where `labels` are -100, no figure counts.
        metric: `metric(output, batch)` adds a figure of your own, or a dict of them, averaged
            over examples.
        dense_prefix, clip, include, exclude: As for `sparsify`. With a dense prompt, a sequence's
            labelled tokens are masked and scored, or else its second half.
        simulate: Round the masked model's linear inputs. By default, as the run did.
        reference: The dense side, if that is another model, such as the one before fine-tuning.
        weights, unrounded: Round the masked side's weights, as `load_model` would. The model is
            left as it is.

    Example:
        >>> scores = sparsecal.evaluate(model, result, batches)
        >>> round(scores.sparsity, 1), scores.kl > 0
        (0.5, True)
        >>> sparsecal.evaluate(model, None, batches, reference=model).kl
        0.0
    """
    check_weights(weights, unrounded)
    if result is None and (clip or include or exclude):
        raise InputError("clip, include and exclude shape the masks, so they need a result")
    if result is None and reference is not None and holds_masks(model):
        from sparsecal._hf.serialization.sparse_model import (
            split_model_and_plan,  # late, since numba is slow to import
        )

        model, result = split_model_and_plan(model)
    options = {"dense_prefix": dense_prefix, "clip": clip, "include": include, "exclude": exclude}
    if result is not None and not is_rule(result):  # its fingerprint is of the unrounded weights
        result = replace(resolve_plan(result, find_hook_points(model), **options), fingerprint=None)  # type: ignore[arg-type]
    plan = result if isinstance(result, Plan) else None
    model, reference = with_weights(model, reference, weights, unrounded, plan)
    hook_points = find_hook_points(model)
    if result is None:
        masking = Masking(_no_masks(hook_points), check_prefix(dense_prefix, hook_points))
    else:
        masking = resolve_masking(result, hook_points, **options)
    simulate = simulate or masking.simulate
    found = score(model, [masking], batches, metric=metric, simulate=simulate, reference=reference)
    return found[0]


def with_weights(
    model: nn.Module,
    reference: nn.Module | None,
    weights: Weights | None,
    unrounded: Patterns,
    source: Plan | Run | None,
) -> tuple[nn.Module, nn.Module | None]:
    """The model to mask, and the one to score it against: None if that is the same."""
    if weights is None:
        return model, reference
    from sparsecal._hf.quantization.quantize_model import (
        quantized_copy,  # late, since its kernels are slow to import
    )

    require_dense(model, "scoring")
    plan = make_plan(source) if isinstance(source, Run) else source
    return quantized_copy(
        model, weights, unrounded, plan
    ), model if reference is None else reference


def _no_masks(hook_points: Sequence[HookPoint]) -> Mapping[HookPoint, Mask]:
    """Thresholds of 0, so that the zeros that the model has by itself are counted."""
    usual = (
        hook_point
        for hook_point in hook_points
        if hook_point.layers[0].masked_by_default and not hook_point.unsupported_reason
    )
    return {hook_point: no_mask(len(hook_point.layers)) for hook_point in usual}


TARGETS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)


def sweep_rows(scored: Iterable[tuple[Run, Evaluation]]) -> list[dict[str, Any]]:
    return [
        {"target": run.settings.sparsity, "allocate": run.settings.allocate} | _figures(each)
        for run, each in scored
    ]


def _figures(scores: Evaluation) -> dict[str, float]:
    """A metric that gives a dict has a column for each name, such as `metric_f1`."""
    figures = {key: value for key, value in asdict(scores).items() if isinstance(value, float)}
    for side in ("metric", "dense_metric"):
        if isinstance(own := getattr(scores, side), dict):
            figures |= {f"{side}_{name}": value for name, value in own.items()}
    return figures


def swept(
    run: Run, targets: Iterable[float] | Budget, score: Callable[[list[Run]], list[Evaluation]]
) -> list[tuple[Run, Evaluation]]:
    """The run at each target, an allocated one also as uniform; or at those that a search tries."""
    if isinstance(targets, Budget):
        at = partial(run.retargeted, allocate=run.settings.allocate)
        tried = search(lambda target: score([at(target)])[0], targets).tried
        return [(at(target), scores) for target, scores in tried.items()]
    ways: dict[Allocation, None] = dict.fromkeys([run.settings.allocate, "uniform"])
    if not (
        runs := [run.retargeted(at, way) for at in map(check_sparsity, targets) for way in ways]
    ):
        raise InputError("there are no sparsities to sweep")
    return list(zip(runs, score(runs), strict=True))


def sweep(
    model: nn.Module,
    result: Result | Plan | PathLike,
    batches: Iterable[Batch],
    sparsities: Iterable[float] = TARGETS,
    *,
    metric: Metric | None = None,
    reference: nn.Module | None = None,
    weights: Weights | None = None,
    unrounded: Patterns = None,
    max_kl: float | None = None,
    max_ppl_increase: float | None = None,
    dense_prefix: DensePrefix | None = None,
) -> "pd.DataFrame":
    """Score several targets from the stored counts: one row for each target and allocation.

    The columns are `target`, `allocate` and the figures of `evaluate`. With a budget, the column
    `within_budget` says which rows keep it, and `best` marks the highest such target.

    Args:
        model: The dense model.
        result: A result, a run's folder, or a plan, whose options then hold for every target.
        batches: Data that calibration did not see. It is read once, and kept for a search.
        sparsities: The targets, each one for the whole model. With a budget and no targets, it
            searches whole percents for the highest that keeps it.
        metric, reference, weights, unrounded, dense_prefix: As for `evaluate`.
        max_kl: A budget for the KL to the dense model.
        max_ppl_increase: A budget for the perplexity: 0.05 allows 5% more.

    Example:
        >>> frame = sparsecal.sweep(model, result, batches, [0.3, 0.6])
        >>> frame["target"].tolist(), frame["kl"].is_monotonic_increasing
        ([0.3, 0.6], True)
        >>> found = sparsecal.sweep(model, result, batches, max_kl=0.05).query("best")
        >>> bool(found["kl"].item() <= 0.05)
        True
    """
    import pandas as pd

    check_weights(weights, unrounded)
    budget, run = budget_of(max_kl, max_ppl_increase), run_of(result)
    options: dict[str, Any] = {} if dense_prefix is None else {"dense_prefix": dense_prefix}
    if isinstance(result, Plan):
        check_agreement(result, options)
        options = options_of(result)
    model, reference = with_weights(
        model, reference, weights, unrounded, result if isinstance(result, Plan) else run
    )
    if searches := budget is not None and sparsities is TARGETS:
        check_batches(batches)
        batches = list(batches)
    score = partial(
        score_runs, model, batches=batches, metric=metric, reference=reference, **options
    )
    scored = swept(run, budget if budget and searches else sparsities, score)
    frame = pd.DataFrame(sweep_rows(scored))
    if budget:
        frame["within_budget"] = [budget.allows(scores) for _, scores in scored]
        within = frame["target"][frame["within_budget"]]
        frame["best"] = frame.index == (within.idxmax() if len(within) else -1)
    return frame
