"""Implements `evaluate` and `sweep`, which quantize the weights if asked, and then score masks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from sparsecal._errors import InputError
from sparsecal._masking.mask import KeepRule, Mask
from sparsecal._masking.mask_hooks import holds_masks, require_dense
from sparsecal._masking.resolve import (
    Masking,
    PlanSource,
    check_agreement,
    resolve_masking,
    resolve_plan,
    resolve_prefix,
)
from sparsecal._masking.scoring import Metric, score, score_runs
from sparsecal._model.batches import Batch, check_batches
from sparsecal._model.hook_points import HookPoint, find_hook_points
from sparsecal._run.budget import Budget, make_budget, search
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

# A sweep scores these target sparsities by default. They span the range that most models can use.
DEFAULT_TARGETS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)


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
    """Run each batch through the dense and the masked model, and compare their outputs.

    A language model gets perplexity, KL divergence and top-1 agreement, and a classifier gets the
    last two. Any other model gets the cosine similarity of its output to the dense output.

    Args:
        model: The model to mask. It must have no masks on. The exception is a model from
            `load_model`, which is scored as it is, with `result=None` and a `reference`.
        result: A result, a plan, a run's folder, a {name: threshold} mapping or a rule. None adds
            no masks.
        batches: Data that calibration did not see. Tokens whose `labels` are -100 are not scored.
        metric: `metric(output, batch)` returns a score of your own, or a dict of scores. Each is
            averaged over the examples.
        dense_prefix, clip, include, exclude: As for `sparsify`. With `dense_prefix="prompt"`, the
            labeled tokens of a sequence are masked and scored, or else its second half.
        simulate: Downcast the masked model's linear inputs to "fp16", "bf16" or "bf16-truncate".
            The default is what the run did.
        reference: The dense model to compare with, if that is another model, such as the one from
            before fine-tuning.
        weights, unrounded: Quantize the masked model's weights, as `load_model` would. This is
            done to a copy, so `model` is left as it is.

    Returns:
        The scores. Those that do not apply to the model are None.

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
        # This is imported here because it imports numba, which is slow.
        from sparsecal._hf.serialization.sparse_model import split_model_and_plan

        model, result = split_model_and_plan(model)
    options = {"dense_prefix": dense_prefix, "clip": clip, "include": include, "exclude": exclude}
    plan = None
    if result is not None and not is_rule(result):
        # The fingerprint is of the unquantized weights, so it is checked here and then dropped.
        plan = resolve_plan(result, find_hook_points(model), **options)  # type: ignore[arg-type]
        result = plan = replace(plan, fingerprint=None)
    model, reference = quantize_for_scoring(model, reference, weights, unrounded, plan)
    hook_points = find_hook_points(model)
    if result is None:
        masking = Masking(_no_masks(hook_points), resolve_prefix(dense_prefix, hook_points))
    else:
        masking = resolve_masking(result, hook_points, **options)
    return score(model, [masking], batches, metric, simulate or masking.simulate, reference)[0]


def quantize_for_scoring(
    model: nn.Module,
    reference: nn.Module | None,
    weights: Weights | None,
    unrounded: Patterns,
    source: Plan | Run | None,
) -> tuple[nn.Module, nn.Module | None]:
    """Quantize a copy of a model for scoring, if a quantization scheme is given.

    Args:
        model: The dense model, which is not changed.
        reference: The model to compare with, if the user gave one.
        weights: The quantization scheme, or None to leave the weights as they are.
        unrounded: Globs of the layers that stay unquantized.
        source: The calibration that guides the quantization, if there is one.

    Returns:
        The model to mask, and the model to compare it with. The second is None if they are one.
    """
    if weights is None:
        return model, reference
    # This is imported here because its kernels are slow to import.
    from sparsecal._hf.quantization.quantize_model import quantized_copy

    require_dense(model, "scoring")
    plan = make_plan(source) if isinstance(source, Run) else source
    quantized = quantized_copy(model, weights, unrounded, plan)
    return quantized, model if reference is None else reference


def _no_masks(hook_points: Sequence[HookPoint]) -> Mapping[HookPoint, Mask]:
    """Return masks with thresholds of 0, so that the model's natural zeros are counted."""
    points = (point for point in hook_points if point.layers[0].masked_by_default)
    supported = (point for point in points if not point.unsupported_reason)
    return {point: Mask([(0.0, None, None)] * len(point.layers)) for point in supported}


def sweep_rows(scored: Iterable[tuple[Run, Evaluation]]) -> list[dict[str, Any]]:
    """Turn the results of a sweep into the rows of a table.

    Args:
        scored: Each run of the sweep with its evaluation.

    Returns:
        A dict for each run, with `target`, `allocate` and the scores that are floats. A metric that
        returns a dict has a column for each of its names, such as `metric_f1`.
    """
    rows = []
    for run, scores in scored:
        row: dict[str, Any] = {"target": run.settings.sparsity, "allocate": run.settings.allocate}
        row |= {key: value for key, value in asdict(scores).items() if isinstance(value, float)}
        for field in ("metric", "dense_metric"):
            if isinstance(values := getattr(scores, field), dict):
                row |= {f"{field}_{name}": value for name, value in values.items()}
        rows.append(row)
    return rows


def score_targets(
    run: Run, targets: Iterable[float] | Budget, score: Callable[[list[Run]], list[Evaluation]]
) -> list[tuple[Run, Evaluation]]:
    """Score a run at several target sparsities.

    Args:
        run: The run whose histograms give the thresholds for each target.
        targets: The sparsities. A run with a non-uniform allocation is scored twice at each, with
            its own allocation and with a uniform one. Given a budget instead, a search for the
            highest target within it chooses the sparsities, and keeps the run's allocation.
        score: Returns an evaluation for each run of a list.

    Returns:
        Each run that was scored, with its evaluation.
    """
    if isinstance(targets, Budget):
        run_at = partial(run.retargeted, allocate=run.settings.allocate)
        tried = search(lambda target: score([run_at(target)])[0], targets).tried
        return [(run_at(target), scores) for target, scores in tried.items()]
    methods: dict[Allocation, None] = dict.fromkeys([run.settings.allocate, "uniform"])
    sparsities = map(check_sparsity, targets)
    runs = [run.retargeted(sparsity, method) for sparsity in sparsities for method in methods]
    if not runs:
        raise InputError("there are no sparsities to sweep")
    return list(zip(runs, score(runs), strict=True))


def sweep(
    model: nn.Module,
    result: Result | Plan | PathLike,
    batches: Iterable[Batch],
    sparsities: Iterable[float] = DEFAULT_TARGETS,
    *,
    metric: Metric | None = None,
    reference: nn.Module | None = None,
    weights: Weights | None = None,
    unrounded: Patterns = None,
    max_kl: float | None = None,
    max_ppl_increase: float | None = None,
    dense_prefix: DensePrefix | None = None,
) -> "pd.DataFrame":
    """Score a model at several target sparsities, without calibrating again.

    The thresholds for each target come from the run's stored histograms.

    Args:
        model: The dense model.
        result: A result, a run's folder, or a plan, whose options then apply at every target.
        batches: Data that calibration did not see. It is read once. A search keeps it in memory.
        sparsities: The targets, each for the whole model. If a budget is given and `sparsities` is
            not, whole percents are searched for the highest target that stays within the budget.
        metric, reference, weights, unrounded, dense_prefix: As for `evaluate`.
        max_kl: A budget for the KL divergence from the dense model.
        max_ppl_increase: A budget for the perplexity: 0.05 allows 5% more.

    Returns:
        A table with one row for each target and allocation. Its columns are `target`, `allocate`
        and the scores of `evaluate`. With a budget, `within_budget` says which rows stay within it,
        and `best` marks the one of those with the highest target.

    Example:
        >>> frame = sparsecal.sweep(model, result, batches, [0.3, 0.6])
        >>> frame["target"].tolist(), frame["kl"].is_monotonic_increasing
        ([0.3, 0.6], True)
        >>> best = sparsecal.sweep(model, result, batches, max_kl=0.05).query("best")
        >>> bool(best["kl"].item() <= 0.05)
        True
    """
    import pandas as pd

    check_weights(weights, unrounded)
    budget, run = make_budget(max_kl, max_ppl_increase), run_of(result)
    options: dict[str, Any] = {} if dense_prefix is None else {"dense_prefix": dense_prefix}
    if isinstance(result, Plan):
        check_agreement(result, options)
        options = options_of(result)
    source = result if isinstance(result, Plan) else run
    model, reference = quantize_for_scoring(model, reference, weights, unrounded, source)
    targets: Iterable[float] | Budget = sparsities
    if budget is not None and sparsities is DEFAULT_TARGETS:
        # A search reads the batches again for each target that it tries.
        check_batches(batches)
        targets, batches = budget, list(batches)
    options |= {"batches": batches, "metric": metric, "reference": reference}
    scored = score_targets(run, targets, partial(score_runs, model, **options))
    frame = pd.DataFrame(sweep_rows(scored))
    if budget:
        frame["within_budget"] = [budget.allows(scores) for _, scores in scored]
        within = frame["target"][frame["within_budget"]]
        frame["best"] = frame.index == (within.idxmax() if len(within) else -1)
    return frame
