"""Summarizes a run: its warnings, its headline figures and its table of layers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparsecal._errors import warn
from sparsecal._run.evaluation import stored_evaluations
from sparsecal._run.layers import Target, format_target, match_target, public_target
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._utils import name_some

if TYPE_CHECKING:
    import pandas as pd

_FP16_MAX = float(np.finfo(np.float16).max)
_FP16_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_INT8_MAX = 127
# A layer whose sparsity is further than this from its target gets a warning.
_TOLERANCE = 0.02
# A run whose two halves of the data differ by more than this in sparsity gets a warning.
_MAX_GAP = 0.02
# A layer that saw fewer tokens than this gets a warning.
_MIN_TOKENS = 256
# Allocation has clearly lost if its error is above this multiple of that of uniform thresholds.
# Half a percentage point of sparsity changes an error by about this factor.
_MAX_ERROR_RATIO = 1.05


class Concern(NamedTuple):
    """One warning about a run.

    Attributes:
        text: The message.
        urgent: Whether it is also issued as a Python warning, and not only listed with the run.
    """

    text: str
    urgent: bool = False


def drift_message(run: Run) -> str:
    """Return the warning for a run whose `Settings.drifted_to` is set, which names the cure."""
    settings = run.settings
    cure = "give recent=N, which keeps only the last N forward calls"
    if settings.recent:
        cure = f"give recent=N with an N below {settings.recent}"
    return (
        "the activations have drifted, so many layers now miss their sparsity: on the last forward "
        f"calls the model's is {settings.drifted_to:.3f}, and not {run.achieved_sparsity:.3f}. For "
        f"thresholds that follow the model more closely, {cure} (for a script, --recent N)"
    )


def warn_of_concerns(run: Run) -> None:
    """Issue a `SparsecalWarning` for each urgent concern about a run."""
    for concern in concerns(run):
        if concern.urgent:
            warn(concern.text)


def concerns(run: Run) -> Iterator[Concern]:
    """Find everything about a run that needs a second look.

    Args:
        run: The run to check, which may be unfinished.

    Yields:
        The concerns about the whole run, then those about single layers, and last those about how
        well the thresholds meet the target.
    """
    settings = run.settings
    if all(record.skipped for record in run.records):
        yield Concern("every layer is skipped, so there are no thresholds", urgent=True)
        return
    if settings.refined_for is not None:
        text = f"the counts were taken behind the masks for {format_target(settings.refined_for)}"
        yield Concern(f"{text}: measure what this target achieves")
    if not any(record.observed or record.seen for record in run.records):
        text = "no layer saw any input (no forward pass ran), so there are no thresholds"
        yield Concern(text, urgent=True)
        return
    if not settings.finished:
        later = ", and the thresholds of a later one" if run.has_older_counts else ""
        step = settings.steps
        yield Concern(f"the run is unfinished: these are the counts after step {step}{later}")
    if settings.recipe.mixed_passes:
        yield Concern(
            "training and evaluation calls were pooled: to count only training, run validation "
            "inside a Calibrator's `with calibrator.paused():`, or use a trainer's callback",
            urgent=True,
        )
    if settings.recipe.dropout:
        yield Concern(
            "some inputs were counted with dropout on, since their forward call could not be "
            "repeated in eval mode. The layers behind a dropout may miss their sparsity in use: "
            "calibrate the trained model in eval mode",
            urgent=True,
        )
    if settings.under_masks:
        yield Concern("the model had masks on, so these are not the dense model's inputs")
    if settings.drifted_to is not None:
        yield Concern(drift_message(run), urgent=True)
    yield from _layer_concerns(run)
    if settings.sparsity is not None and not run.has_older_counts:
        yield from _target_concerns(run, settings.sparsity)


def _about(records: Sequence[Record], text: str, urgent: bool = False) -> Iterator[Concern]:
    """Yield one concern that names some layers, if there are any. "{}" becomes their number."""
    if records:
        count = "1 layer" if len(records) == 1 else f"{len(records)} layers"
        names = name_some(record.name for record in records)
        yield Concern(f"{text.replace('{}', count, 1)}: {names}", urgent)


def _layer_concerns(run: Run) -> Iterator[Concern]:
    """Yield the concerns about layers that have no threshold, or whose inputs were unusual."""
    settings, missing = run.settings, defaultdict(list)
    for record in run.records:
        # An exported model is not expected to have thresholds for its head, routers and adapters.
        if not (record.observed or (run.export and not record.layer.masked_by_default)):
            missing[record.status, record.reason, settings.masks(record.layer)].append(record)
    for (status, reason, is_masked), records in missing.items():
        # An unobserved head is not urgent. It stays dense anyway, and a fused loss uses the head's
        # weight without calling the layer.
        urgent = status == "unobserved" and is_masked
        yield from _about(records, f"{{}} {status} and left dense ({reason})", urgent)

    nonfinite = [record for record in run.records if record.seen.nonfinite]
    overflow = ", or overflow in fp16" if settings.simulate == "fp16" else ""
    text = f"non-finite inputs (NaN or infinity{overflow}) were counted apart in {{}}"
    yield from _about(nonfinite, text, urgent=True)

    observed = [record for record in run.records if record.observed]
    padded = [record for record in observed if record.saw_padding]
    text = "padding was counted in {} whose input the attention mask does not fit"
    yield from _about(padded, text, urgent=True)

    too_large = [record for record in observed if (record.max or 0) > _FP16_MAX]
    yield from _about(too_large, "the max value would overflow fp16 in {}", urgent=True)

    too_small = [r for r in observed if 0 < run.thresholds[r.name] < _FP16_SMALLEST_NORMAL]
    text = "the threshold would underflow fp16's normal range in {}"
    yield from _about(too_small, text, urgent=settings.simulate is not None)


def _target_concerns(run: Run, target: Target) -> Iterator[Concern]:
    """Yield the concerns about whether the thresholds give the sparsity that was asked for."""
    observed = [record for record in run.records if record.observed]
    unmatched, off_target = [], []
    for record in observed:
        glob, sparsity = match_target(target, record.name)
        if glob is None and run.settings.masks(record.layer):
            unmatched.append(record)
        elif glob is not None and run.settings.allocate == "uniform":
            # A layer may have more exact zeros than its target asks for, and that is not a fault.
            expected = max(sparsity, record.seen.zero_fraction)
            achieved = record.seen.sparsity_at(run.thresholds[record.name])
            if abs(achieved - expected) > _TOLERANCE:
                off_target.append(record)
    yield from _about(unmatched, "no sparsity pattern matches {}, so the threshold there is 0")
    yield from _allocation_concerns(run)
    text = f"ties or too few values put the sparsity over {_TOLERANCE} off the target in {{}}"
    yield from _about(off_target, text)
    starved = [r for r in observed if r.seen.count < _MIN_TOKENS * r.layer.in_features]
    yield from _about(starved, f"too little data: fewer than {_MIN_TOKENS} tokens reached {{}}")
    if (gap := run.mean_gap or 0) > _MAX_GAP:
        text = f"two halves of the data differ by {gap:.3f} in sparsity: too little data, or drift"
        yield Concern(text)


def _allocation_concerns(run: Run) -> Iterator[Concern]:
    """Yield the concerns about an allocation that did badly, or that an earlier release made."""
    ratio = run.settings.error_over_uniform or 0
    if run.settings.allocate == "uniform" and ratio:
        yield Concern(
            f"allocation did worse than uniform thresholds on held-out batches, with {ratio:.2f} "
            "times their error, so these are the uniform ones",
            urgent=ratio > _MAX_ERROR_RATIO,
        )
    elif ratio > _MAX_ERROR_RATIO:
        yield Concern(
            f"an earlier sparsecal allocated this run, which has {ratio:.2f} times the error of "
            "uniform thresholds: calibrate again",
            urgent=True,
        )
    tokens = [r.tokens for r in run.records if r.sensitivity and r.layer.role == "linear"]
    if not run.settings.weighs_tokens and tokens and max(tokens) > 2 * min(tokens):
        yield Concern(
            "an earlier sparsecal allocated this run as if all layers saw equally many tokens, "
            "which these do not: calibrate again for a lower loss"
        )


def summary(run: Run) -> dict[str, Any]:
    """Return a run's headline facts as JSON values, which the commands print with `--json`."""
    settings, evaluations = run.settings, list(map(asdict, stored_evaluations(run)))
    return {
        "model": settings.model,
        "revision": settings.recipe.revision,
        "data": settings.data,
        "dtype": settings.dtype,
        "method": settings.method,
        "simulate": settings.simulate,
        "steps": settings.steps,
        "finished": settings.finished,
        "sparsity": public_target(settings.sparsity),
        "achieved_sparsity": run.achieved_sparsity,
        "overall_sparsity": run.overall_sparsity,
        "zeros": run.zero_fraction,
        "coverage": run.coverage,
        "layers": len(run.records),
        "observed": len(run.thresholds),
        "gap": run.mean_gap,
        "evaluation": evaluations[-1] if evaluations else None,
        "evaluations": evaluations,
        "warnings": [concern.text for concern in concerns(run)],
    } | dict(run.export or {})


def _layer_row(run: Run, record: Record) -> dict[str, Any]:
    """Return one layer's row of `to_frame`, with NaN for each number that is unknown."""
    histogram = record.seen
    threshold = run.thresholds.get(record.name, math.nan)
    sparsity = record.sparsity_at(threshold)
    largest = math.nan if record.max is None else record.max
    return {
        "name": record.name,
        "threshold": threshold,
        "max": largest,
        "sparsity": math.nan if sparsity is None else sparsity,
        "zeros": histogram.zero_fraction if histogram.count else math.nan,
        "count": histogram.count,
        "nonfinite": histogram.nonfinite,
        "status": record.status,
        "reason": record.reason,
        "role": record.layer.role,
        "weights": record.layer.weights,
        "gap": run.gaps.get(record.name, math.nan),
        "int8_scale": largest / _INT8_MAX,
        "p99_99": histogram.threshold(0.9999) if histogram.count else math.nan,
        "sensitivity": record.sensitivity or math.nan,
    }


def to_frame(run: Run) -> "pd.DataFrame":
    """Return a frame with one row per layer, indexed by name. docs/api.md explains the columns."""
    import pandas as pd

    return pd.DataFrame([_layer_row(run, record) for record in run.records]).set_index("name")
