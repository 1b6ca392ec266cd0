"""Measures what masks cost, against the dense model on the same batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._masking.mask import KeepRule
from sparsecal._masking.mask_hooks import require_dense
from sparsecal._masking.resolve import (
    Masking,
    PlanSource,
    resolve_masking,
    resolve_plan,
)
from sparsecal._masking.score_sums import ScoreSums
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.batches import Batch, check_batches, evaluating, forward, to_device
from sparsecal._model.hook_points import find_hook_points, scheme_of
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.labels import replay_of
from sparsecal._model.outputs import (
    Scored,
    compared_output,
    is_over_classes,
    own_loss,
    pooled_embedding,
    scored_tokens,
)
from sparsecal._model.scopes import as_if_decoded, is_causal
from sparsecal._model.sequences import unpacked
from sparsecal._model.simulate import check_precision, simulating
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.wrappers import unwrap
from sparsecal._run.evaluation import Evaluation
from sparsecal._run.plan import PROMPT, make_plan, options_of
from sparsecal._run.run import Run

Metric = Callable[[Any, Any], float | Tensor | Mapping[str, float | Tensor]]


def score(
    model: nn.Module,
    maskings: Sequence[Masking],
    batches: Iterable[Batch],
    *,
    metric: Metric | None = None,
    simulate: str | None = None,
    reference: nn.Module | None = None,
) -> list[Evaluation]:
    """Evaluate several sets of masks with one dense prefix, sharing the pass of the dense side."""
    check_batches(batches)
    check_precision(simulate)
    require_dense(model, "scoring")
    reference = model if reference is None else _checked(reference, model)
    hook_points, prefix = find_hook_points(model), maskings[0].dense_prefix
    counting = TokenTracker(model, prefix)
    all_sums = [ScoreSums(masking.masks, hook_points) for masking in maskings]
    problem: str | None = "there are no batches to evaluate on"
    with evaluating(model), evaluating(reference):
        for batch in unpacked(batches):
            dense = forward(reference, batch)
            expected = compared_output(reference, batch, dense)
            scored, decoded = scored_tokens(reference, batch, expected), None
            # A model's own loss covers the prompt too.
            dense_loss = None if prefix == PROMPT else own_loss(reference, batch, dense)
            if prefix == PROMPT:
                decoded, counted = replay_of(reference, batch)
                scored = scored.among(counted)
            if scored.by_labels and scored.kept is not None and not scored.kept.any():
                problem = problem and "there is no token to score: every label is -100"
                continue
            problem, counting.only = None, scored.kept if scored.by_labels else None
            for masking, sums in zip(maskings, all_sums, strict=True):
                with (
                    masking.applied(model),
                    AttachedHooks(counting, sums.counters),
                    simulating(model, hook_points, simulate),
                    as_if_decoded(decoded),
                ):
                    sparse = forward(model, batch)
                _compare(sums, reference, expected, compared_output(model, batch, sparse), scored)
                sums.add_embeddings(
                    pooled_embedding(reference, dense), pooled_embedding(model, sparse)
                )
                if dense_loss and (loss := own_loss(model, batch, sparse)):
                    sums.add_own_loss(dense_loss[0], *loss)
                if metric is not None:
                    sides = (dense, to_device(reference, batch)), (sparse, to_device(model, batch))
                    examples = (*expected.shape, 1)[0]
                    sums.add_metric(*(metric(*side) for side in sides), examples=examples)
    if problem:
        raise InputError(problem)
    scores = [
        replace(sums.evaluation(simulate), weights=scheme_of(hook_points)) for sums in all_sums
    ]
    is_plain_language_model = scored.targets is not None and is_causal(unwrap(model)) is None
    if is_plain_language_model and scores[0].perplexity is None:
        warn(
            "there is no perplexity, since the model returns no loss and its logits cannot be "
            "matched to next tokens: let it return logits for every position, with labels that are "
            "the token ids or the ids one position on"
        )
    return scores


def _checked(reference: nn.Module, model: nn.Module) -> nn.Module:
    roles = {hook_point.layers[0].role for hook_point in find_hook_points(reference)}
    require_dense(reference, "the reference")
    if reference is not model and unwrap(reference) is unwrap(model) and "adapter" in roles:
        raise InputError(
            "the reference holds the model's own adapters, since PEFT adds them in place: "
            "load the original again, or take a deepcopy of it before adding them"
        )
    return reference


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


def score_runs(
    model: nn.Module,
    runs: Sequence[Run],
    batches: Iterable[Batch],
    metric: Metric | None = None,
    reference: nn.Module | None = None,
    **options: Any,
) -> list[Evaluation]:
    """Evaluate variants of one run under the same `options` of `resolve_plan`."""
    hook_points = find_hook_points(model)
    layers = [layer for hook_point in hook_points for layer in hook_point.layers]
    first = resolve_plan(runs[0], hook_points, **options)  # checks the weights, once for all
    plans = [first, *(make_plan(run, layers, **options_of(first)) for run in runs[1:])]
    maskings = [Masking.of(plan, hook_points) for plan in plans]
    return score(
        model, maskings, batches, metric=metric, simulate=first.simulate, reference=reference
    )


def firing_rates(
    model: nn.Module, result: PlanSource | KeepRule, batches: Iterable[Batch]
) -> dict[str, Tensor]:
    """For each masked layer, the share of tokens that keep each of its inputs.

    The model runs with its masks on, and an input is kept if it is not zero behind its mask.
    Padding and the dense prefix do not count, and a layer that gets no other token is left out.

    Args:
        model: The model to mask. It must have no masks on.
        result: A result, a plan, a run's folder, a {name: threshold} mapping or a rule.
        batches: The data to measure on.

    Example:
        >>> rates = sparsecal.firing_rates(model, result, batches)
        >>> rates["model.layers.0.mlp.down_proj"].shape
        torch.Size([48])
    """
    check_batches(batches)
    require_dense(model, "firing_rates")
    hook_points = find_hook_points(model)
    masking = resolve_masking(result, hook_points)
    masks, prefix = masking.masks, masking.dense_prefix
    counters = {hook_point: ZeroCounter(hook_point, per_input=True) for hook_point in masks}
    with (
        evaluating(model),
        masking.applied(model),
        AttachedHooks(TokenTracker(model, prefix), counters),
        simulating(model, hook_points, masking.simulate),
    ):
        for batch in unpacked(batches):
            decoded = replay_of(model, batch).decoded if prefix == PROMPT else None
            with as_if_decoded(decoded):
                forward(model, batch)
    rates = {
        layer.name: shares
        for hook_point, counter in counters.items()
        for at, (layer, shares) in enumerate(
            zip(hook_point.layers, counter.kept_fractions.cpu(), strict=True)
        )
        if masks[hook_point].chosen[at] and not shares.isnan().any()
    }
    if not rates:
        raise InputError("the batches hold no token outside padding and the dense prefix")
    return rates
