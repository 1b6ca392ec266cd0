"""Scores a run at several targets, from its stored counts."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch import nn

from sparsecal._errors import InputError, check_sparsity
from sparsecal._model.batches import Batch, check_batches
from sparsecal._model.sites import find_sites
from sparsecal._resolve import Masking, check_agreement, resolve_plan
from sparsecal._result import Result, run_of
from sparsecal._run.budget import budget_of, search
from sparsecal._run.files import PathLike
from sparsecal._run.plan import DensePrefix, Plan, make_plan, options_of
from sparsecal._run.run import Run
from sparsecal._run.scores import Evaluation
from sparsecal._run.settings import Allocation
from sparsecal._run.widths import Weights, check_weights
from sparsecal._scoring.evaluate import Metric, score, with_weights

if TYPE_CHECKING:
    import pandas as pd

TARGETS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)


def score_runs(
    model: nn.Module,
    runs: Sequence[Run],
    batches: Iterable[Batch],
    metric: Metric | None = None,
    reference: nn.Module | None = None,
    dense_outputs: list[Any] | None = None,
    **options: Any,
) -> list[Evaluation]:
    """Evaluate variants of one run under the same `options` of `resolve_plan`."""
    sites = find_sites(model)
    layers = [layer for site in sites for layer in site.layers]
    first = resolve_plan(runs[0], sites, **options)  # checks the weights, once for all
    plans = [first, *(make_plan(run, layers, **options_of(first)) for run in runs[1:])]
    maskings = [Masking.of(plan, sites) for plan in plans]
    sides: dict[str, Any] = {"reference": reference, "dense_outputs": dense_outputs}
    return score(model, maskings, batches, metric=metric, simulate=first.simulate, **sides)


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


def variants(run: Run, sparsities: Iterable[float]) -> list[Run]:
    """The run at each target, with no learned bias; an allocated one also as uniform."""
    allocations: dict[Allocation, None] = dict.fromkeys([run.settings.allocate, "uniform"])
    found = [
        run.retargeted(each, allocate)
        for each in map(check_sparsity, sparsities)
        for allocate in allocations
    ]
    if not found:
        raise InputError("there are no sparsities to sweep")
    return found


def sweep(
    model: nn.Module,
    result: Result | Plan | PathLike,
    batches: Iterable[Batch],
    sparsities: Iterable[float] = TARGETS,
    *,
    metric: Metric | None = None,
    reference: nn.Module | None = None,
    weights: Weights | None = None,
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
        metric, reference, weights, dense_prefix: As for `evaluate`.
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

    check_weights(weights)
    budget, run = budget_of(max_kl, max_ppl_increase), run_of(result)
    runs = variants(run, sparsities)
    options: dict[str, Any] = {} if dense_prefix is None else {"dense_prefix": dense_prefix}
    if isinstance(result, Plan):
        check_agreement(result, options)
        options = options_of(result)
    model, reference = with_weights(model, reference, weights)
    if budget and sparsities is TARGETS:
        check_batches(batches)
        batches = list(batches)

        def at(target: float) -> Evaluation:
            own = variants(run, [target])[:1]
            return score_runs(model, own, batches, metric, reference, **options)[0]

        tried = search(at, budget).tried
        runs, scores = [variants(run, [each])[0] for each in tried], list(tried.values())
    else:
        scores = score_runs(model, runs, batches, metric, reference, **options)
    frame = pd.DataFrame(sweep_rows(zip(runs, scores, strict=True)))
    if budget:
        frame["within_budget"] = list(map(budget.allows, scores))
        within = frame["target"][frame["within_budget"]]
        frame["best"] = frame.index == (within.idxmax() if len(within) else -1)
    return frame
