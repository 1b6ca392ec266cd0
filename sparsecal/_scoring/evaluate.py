"""Measures what the masks cost, against the dense model on the same batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._hooks.applied import holds_masks, require_dense
from sparsecal._hooks.mask import Mask, no_mask
from sparsecal._hooks.precision import check_precision, rounding
from sparsecal._hooks.rule import KeepRule
from sparsecal._hooks.tap import Tap
from sparsecal._model.batches import (
    Batch,
    check_batches,
    evaluating,
    forward,
    replay_of,
    to_device,
)
from sparsecal._model.outputs import is_over_classes, main_output
from sparsecal._model.positions import Positions
from sparsecal._model.prompt import as_if_decoded
from sparsecal._model.sequences import unpacked
from sparsecal._model.sites import Site, find_sites, rounded_to
from sparsecal._model.wrappers import unwrap
from sparsecal._resolve import Masking, PlanSource, check_prefix, resolve_masking, resolve_plan
from sparsecal._run.patterns import Patterns
from sparsecal._run.plan import PROMPT, DensePrefix, is_rule
from sparsecal._run.scores import Evaluation
from sparsecal._run.widths import Weights, check_weights
from sparsecal._scoring.sums import ScoreSums
from sparsecal._scoring.tokens import Scored, scored_tokens

Metric = Callable[[Any, Any], float | Tensor | Mapping[str, float | Tensor]]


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
        weights: Round the masked side's weights, as `load_model` would. The model is left as it is.

    Example:
        >>> scores = sparsecal.evaluate(model, result, batches)
        >>> round(scores.sparsity, 1), scores.kl > 0
        (0.5, True)
        >>> sparsecal.evaluate(model, None, batches, reference=model).kl
        0.0
    """
    check_weights(weights)
    if result is None and (clip or include or exclude):
        raise InputError("clip, include and exclude shape the masks, so they need a result")
    if result is None and reference is not None and holds_masks(model):
        from sparsecal._loaded.state import taken_apart  # late, since numba is slow to import

        model, result = taken_apart(model)
    options = {"dense_prefix": dense_prefix, "clip": clip, "include": include, "exclude": exclude}
    if result is not None and not is_rule(result):  # its fingerprint is of the unrounded weights
        result = replace(resolve_plan(result, find_sites(model), **options), fingerprint=None)  # type: ignore[arg-type]
    model, reference = with_weights(model, reference, weights)
    sites = find_sites(model)
    if result is None:
        masking = Masking(_no_masks(sites), check_prefix(dense_prefix, sites))
    else:
        masking = resolve_masking(result, sites, **options)
    simulate = simulate or masking.simulate
    found = score(model, [masking], batches, metric=metric, simulate=simulate, reference=reference)
    return found[0]


def with_weights(
    model: nn.Module, reference: nn.Module | None, weights: Weights | None
) -> tuple[nn.Module, nn.Module | None]:
    """The model to mask, and the one to score it against: None if that is the same."""
    if weights is None:
        return model, reference
    from sparsecal._decode.packed import rounded_copy  # late, since its kernels are slow to import

    require_dense(model, "scoring")
    return rounded_copy(model, weights), model if reference is None else reference


def score(
    model: nn.Module,
    maskings: Sequence[Masking],
    batches: Iterable[Batch],
    *,
    metric: Metric | None = None,
    simulate: str | None = None,
    reference: nn.Module | None = None,
    dense_outputs: list[Any] | None = None,
) -> list[Evaluation]:
    """Evaluate several sets of masks with one dense prefix, sharing the pass of the dense side.

    `dense_outputs` keeps that side's output for each batch, for later calls with the same batches.
    """
    check_batches(batches)
    check_precision(simulate)
    require_dense(model, "scoring")
    reference = model if reference is None else _checked(reference, model)
    sites, prefix = find_sites(model), maskings[0].dense_prefix
    positions, counting = Positions(model, prefix), Positions(model, prefix)
    all_sums = [ScoreSums(masking.masks, sites) for masking in maskings]
    problem: str | None = "there are no batches to evaluate on"
    with evaluating(model), evaluating(reference):
        for number, batch in enumerate(unpacked(batches)):
            dense = _dense_output(reference, batch, number, dense_outputs)
            scored, decoded = scored_tokens(reference, batch, main_output(dense)), None
            if prefix == PROMPT:
                decoded, counted = replay_of(reference, batch)
                scored = scored.among(counted)
            if scored.by_labels and scored.kept is not None and not scored.kept.any():
                problem = problem and "there is no token to score: every label is -100"
                continue
            problem, counting.only = None, scored.kept if scored.by_labels else None
            for masking, sums in zip(maskings, all_sums, strict=True):
                with (
                    masking.applied(model, positions),
                    Tap(counting, sums.counters),
                    rounding(model, sites, simulate),
                    as_if_decoded(decoded),
                ):
                    sparse = forward(model, batch)
                _compare(sums, reference, main_output(dense), main_output(sparse), scored)
                if metric is not None:
                    sides = (dense, to_device(reference, batch)), (sparse, to_device(model, batch))
                    examples = (*main_output(dense).shape, 1)[0]
                    sums.add_metric(*(metric(*side) for side in sides), examples=examples)
    if problem:
        raise InputError(problem)
    return [replace(sums.evaluation(simulate), weights=rounded_to(sites)) for sums in all_sums]


def _dense_output(reference: nn.Module, batch: Batch, number: int, kept: list[Any] | None) -> Any:
    if kept is None:
        return forward(reference, batch)
    if number == len(kept):
        kept.append(main_output(forward(reference, batch)))
    return kept[number]


def _checked(reference: nn.Module, model: nn.Module) -> nn.Module:
    roles = {site.layers[0].role for site in find_sites(reference)}
    require_dense(reference, "the reference")
    if reference is not model and unwrap(reference) is unwrap(model) and "adapter" in roles:
        raise InputError(
            "the reference holds the model's own adapters, since PEFT adds them in place: "
            "load the original again, or take a deepcopy of it before adding them"
        )
    return reference


def _no_masks(sites: Sequence[Site]) -> Mapping[Site, Mask]:
    """Thresholds of 0, so that the zeros that the model has by itself are counted."""
    usual = (site for site in sites if site.layers[0].masked_by_default and not site.obstacle)
    return {site: no_mask(len(site.layers)) for site in usual}


def _compare(
    into: ScoreSums, model: nn.Module, expected: Tensor, got: Tensor, scored: Scored
) -> None:
    if got.shape != expected.shape:
        raise InputError(
            f"the model's output is {tuple(got.shape)} and the dense one {tuple(expected.shape)}, "
            "so they cannot be compared"
        )
    got = got.to(expected.device)
    if scored.targets is None or scored.kept is None:
        into.add_outputs(expected, got, scored.kept, is_over_classes(model, expected))
        return
    for *sequence, kept in zip(expected, got, scored.targets, scored.kept, strict=True):
        if kept.any():
            into.add_sequence(*(each if kept.all() else each[kept] for each in sequence))
