"""Measures what masks cost, by running the dense and the masked model on the same batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._masking.mask import KeepRule
from sparsecal._masking.mask_hooks import require_dense
from sparsecal._masking.resolve import Masking, PlanSource, resolve_masking, resolve_plan
from sparsecal._masking.score_sums import ScoreSums
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.batches import Batch, check_batches, evaluating, forward, to_device
from sparsecal._model.hook_points import find_hook_points, scheme_of
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.labels import split_prompt
from sparsecal._model.outputs import (
    ScoredTokens,
    compared_output,
    holds_class_logits,
    pooled_embedding,
    returned_loss,
    scored_tokens,
)
from sparsecal._model.scopes import as_if_decoded
from sparsecal._model.sequences import unpacked
from sparsecal._model.simulate import check_precision, simulating
from sparsecal._model.tokens import TokenTracker
from sparsecal._model.transformers_facts import is_causal
from sparsecal._model.wrappers import unwrap
from sparsecal._run.evaluation import Evaluation
from sparsecal._run.plan import PROMPT, make_plan, options_of
from sparsecal._run.run import Run

# `metric(output, batch)` is a user's function that returns a number, or a dict of numbers.
Metric = Callable[[Any, Any], float | Tensor | Mapping[str, float | Tensor]]


def score(
    model: nn.Module,
    maskings: Sequence[Masking],
    batches: Iterable[Batch],
    metric: Metric | None,
    simulate: str | None,
    reference: nn.Module | None,
) -> list[Evaluation]:
    """Evaluate several sets of masks, with only one dense forward call for each batch.

    Args:
        model: The model to mask. It must have no masks on.
        maskings: The sets of masks. They must all have the same dense prefix.
        batches: The data, which is read once.
        metric: A further score, which is averaged over the examples.
        simulate: The 16-bit precision to downcast the masked model's inputs to, or None.
        reference: The dense model to compare with, if that is not `model`.

    Returns:
        An evaluation for each of `maskings`, in the same order.
    """
    check_batches(batches)
    check_precision(simulate)
    require_dense(model, "scoring")
    reference = model if reference is None else _checked_reference(reference, model)
    hook_points, prefix = find_hook_points(model), maskings[0].dense_prefix
    # The zero counters have their own tracker, which can leave out the tokens that are not scored.
    tracker = TokenTracker(model, prefix)
    all_sums = [ScoreSums(masking.masks, hook_points) for masking in maskings]
    has_batches = has_scores = False
    with evaluating(model), evaluating(reference):
        for batch in unpacked(batches):
            dense, has_batches = forward(reference, batch), True
            expected = compared_output(reference, batch, dense)
            scored, decoded, dense_loss = scored_tokens(reference, batch, expected), None, None
            if prefix == PROMPT:
                decoded, scorable = split_prompt(reference, batch)
                scored = scored.among(scorable)
            else:
                # A model's own loss covers the prompt too, so it is of no use for a dense prompt.
                dense_loss = returned_loss(reference, batch, dense)
            if scored.by_labels and scored.kept is not None and not scored.kept.any():
                continue
            has_scores, tracker.scored_tokens = True, scored.kept if scored.by_labels else None
            for masking, sums in zip(maskings, all_sums, strict=True):
                with (
                    masking.applied(model),
                    AttachedHooks(tracker, sums.counters),
                    simulating(model, hook_points, simulate),
                    as_if_decoded(decoded),
                ):
                    sparse = forward(model, batch)
                _compare(sums, reference, expected, compared_output(model, batch, sparse), scored)
                embeddings = pooled_embedding(reference, dense), pooled_embedding(model, sparse)
                sums.add_embeddings(*embeddings)
                if dense_loss and (loss := returned_loss(model, batch, sparse)):
                    sums.add_returned_loss(dense_loss[0], *loss)
                if metric is not None:
                    dense_metric = metric(dense, to_device(reference, batch))
                    examples = len(expected) if expected.dim() else 1
                    sums.add_metric(dense_metric, metric(sparse, to_device(model, batch)), examples)
    if not has_batches:
        raise InputError("there are no batches to evaluate on")
    if not has_scores:
        raise InputError("there is no token to score: every label is -100")
    scheme = scheme_of(hook_points)
    scores = [replace(sums.evaluation(simulate), weights=scheme) for sums in all_sums]
    is_plain_language_model = scored.targets is not None and is_causal(unwrap(model)) is None
    if is_plain_language_model and scores[0].perplexity is None:
        warn(
            "there is no perplexity, since the model returns no loss and its logits cannot be "
            "matched to next tokens: let it return logits for every position, with labels that are "
            "the token ids, or those ids shifted by one position"
        )
    return scores


def _checked_reference(reference: nn.Module, model: nn.Module) -> nn.Module:
    """Return the reference, unless it has masks on or holds the adapters of the model."""
    roles = {point.layers[0].role for point in find_hook_points(reference)}
    require_dense(reference, "the reference")
    if reference is not model and unwrap(reference) is unwrap(model) and "adapter" in roles:
        raise InputError(
            "the reference holds the model's own adapters, since PEFT adds them in place: "
            "load the original again, or take a deepcopy of it before adding them"
        )
    return reference


def _compare(
    sums: ScoreSums, model: nn.Module, dense: Tensor, sparse: Tensor, scored: ScoredTokens
) -> None:
    """Add the main outputs of the dense and the masked model for one batch to the sums."""
    if sparse.shape != dense.shape:
        raise InputError(
            f"the model's output is {tuple(sparse.shape)} and the dense one {tuple(dense.shape)}, "
            "so they cannot be compared"
        )
    sparse = sparse.to(dense.device)
    if scored.targets is None or scored.kept is None:
        sums.add_outputs(dense, sparse, scored.kept, holds_class_logits(model, dense))
        return
    for *sequence, kept in zip(dense, sparse, scored.targets, scored.kept, strict=True):
        if kept.any():
            # Indexing copies the logits, so it is skipped if every position is kept.
            sums.add_sequence(*(x if kept.all() else x[kept] for x in sequence))


def score_runs(
    model: nn.Module,
    runs: Sequence[Run],
    batches: Iterable[Batch],
    metric: Metric | None = None,
    reference: nn.Module | None = None,
    **options: Any,
) -> list[Evaluation]:
    """Evaluate variants of one run, such as that run at several target sparsities.

    Args:
        model, batches, metric, reference: As for `score`.
        runs: The variants.
        options: The keyword arguments of `resolve_plan`, which apply to every variant.

    Returns:
        An evaluation for each run, in the same order.
    """
    hook_points = find_hook_points(model)
    layers = [layer for point in hook_points for layer in point.layers]
    # `resolve_plan` checks the model's weights, which needs to be done for only one of the runs.
    first = resolve_plan(runs[0], hook_points, **options)
    plans = [first, *(make_plan(run, layers, **options_of(first)) for run in runs[1:])]
    maskings = [Masking.of(plan, hook_points) for plan in plans]
    return score(model, maskings, batches, metric, first.simulate, reference)


def firing_rates(
    model: nn.Module, result: PlanSource | KeepRule, batches: Iterable[Batch]
) -> dict[str, Tensor]:
    """Measure, for each input channel of each masked layer, the fraction of tokens that keep it.

    The model runs with its masks on, and an input is kept if it is not zero after its mask.
    Padding and the dense prefix do not count, and a layer that gets no other token is left out.

    Args:
        model: The model to mask. It must have no masks on.
        result: A result, a plan, a run's folder, a {name: threshold} mapping or a rule.
        batches: The data to measure on.

    Returns:
        A dict from each layer's name to its rates, as a CPU tensor [in_features].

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
    counters = {point: ZeroCounter(point, per_channel=True) for point in masks}
    with (
        evaluating(model),
        masking.applied(model),
        AttachedHooks(TokenTracker(model, prefix), counters),
        simulating(model, hook_points, masking.simulate),
    ):
        for batch in unpacked(batches):
            with as_if_decoded(split_prompt(model, batch).decoded if prefix == PROMPT else None):
                forward(model, batch)
    rates = {}
    for point, counter in counters.items():
        for i, fractions in enumerate(counter.kept_fractions.cpu()):
            if masks[point].is_masked[i] and not fractions.isnan().any():
                rates[point.layers[i].name] = fractions
    if not rates:
        raise InputError("the batches hold no token outside padding and the dense prefix")
    return rates
