"""A run summed up: its warnings, its headline figures, its table of layers and its drift."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparsecal._errors import warn
from sparsecal._run.evaluation import stored_evaluations
from sparsecal._run.layers import as_given, in_words, match, sparsity_of
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._utils import name_some

if TYPE_CHECKING:
    import pandas as pd

FP16_MAX = float(np.finfo(np.float16).max)
FP16_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_OFF_TARGET = 0.02
_UNSETTLED = 0.02
_FEW_ROWS = 256
_LOSES = 1.05  # half a point of sparsity makes this much difference to an error


class Concern(NamedTuple):
    text: str
    urgent: bool  # raised as a Python warning, and not only listed


def _about(records: Sequence[Record], text: str, urgent: bool = False) -> Iterator[Concern]:
    if records:
        count = f"{len(records)} layer{'s' * (len(records) > 1)}"
        names = name_some(record.layer.name for record in records)
        yield Concern(f"{text.replace('{}', count, 1)}: {names}", urgent)


def _about_allocation(run: Run) -> Iterator[Concern]:
    ratio = run.settings.error_over_uniform or 0
    if run.settings.allocate == "uniform" and ratio:
        yield Concern(
            f"allocation did worse than uniform thresholds on held-out batches, with {ratio:.2f} "
            "times their error, so these are the uniform ones",
            ratio > _LOSES,
        )
    elif ratio > _LOSES:
        yield Concern(
            f"an earlier sparsecal allocated this run, which has {ratio:.2f} times the error of "
            "uniform thresholds: calibrate again",
            True,
        )
    tokens = [r.tokens for r in run.records if r.sensitivity and r.layer.role == "linear"]
    if not run.settings.weighs_tokens and tokens and max(tokens) > 2 * min(tokens):
        yield Concern(
            "an earlier sparsecal allocated this run as if every layer saw as many tokens, "
            "which these do not: calibrate again to lose less",
            False,
        )


def drift_in_words(run: Run) -> str:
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
    for concern in concerns(run):
        if concern.urgent:
            warn(concern.text)


def concerns(run: Run) -> Iterator[Concern]:
    records, settings, thresholds = run.records, run.settings, run.thresholds
    if all(record.skipped for record in records):
        yield Concern("every layer is skipped, so there are no thresholds", True)
        return
    if settings.refined_for is not None:
        text = f"the counts were taken behind the masks for {in_words(settings.refined_for)}"
        yield Concern(f"{text}: measure what this target achieves", False)
    if not any(record.observed or record.seen for record in records):
        yield Concern(
            "no layer saw any input (no forward pass ran), so there are no thresholds", True
        )
        return
    if not settings.finished:
        text = f"the run is unfinished: these are the counts after step {settings.steps}"
        yield Concern(text + ", and the thresholds of a later one" * run.has_older_counts, False)
    if settings.recipe.mixed_passes:
        yield Concern(
            "training and evaluation passes were pooled: to count the training alone, run "
            "validation inside a Calibrator's `with calibrator.paused():`, or use a trainer's "
            "callback",
            True,
        )
    if settings.recipe.dropout:
        yield Concern(
            "some inputs were counted with dropout on, since their forward call could not be "
            "repeated in eval mode. The layers behind a dropout may miss their sparsity in use: "
            "calibrate the trained model in eval mode",
            True,
        )
    if settings.under_masks:
        yield Concern("the model had masks on, so these are not the dense model's inputs", False)
    if settings.drifted_to is not None:
        yield Concern(drift_in_words(run), True)

    missing = defaultdict(list)
    for record in records:
        if not (record.observed or (run.export and not record.layer.masked_by_default)):
            missing[record.status, record.reason, settings.masks(record.layer)].append(record)
    for (status, reason, is_wanted), alike in missing.items():
        # A head stays dense anyway, and a fused loss uses its weight without calling it.
        text = f"{{}} {status} and left dense ({reason})"
        yield from _about(alike, text, urgent=status == "unobserved" and is_wanted)

    observed = [record for record in records if record.observed]
    yield from _about(
        [record for record in records if record.seen.nonfinite],
        "non-finite inputs (NaN or infinity"
        + (", or overflow in fp16" if settings.simulate == "fp16" else "")
        + ") were counted apart in {}",
        urgent=True,
    )
    yield from _about(
        [record for record in observed if record.saw_padding],
        "padding was counted in {} whose input the attention mask does not fit",
        urgent=True,
    )
    yield from _about(
        [record for record in observed if (record.max or 0) > FP16_MAX],
        "the max value would overflow fp16 in {}",
        urgent=True,
    )
    yield from _about(
        [r for r in observed if 0 < thresholds[r.layer.name] < FP16_SMALLEST_NORMAL],
        "the threshold would underflow fp16's normal range in {}",
        urgent=settings.simulate is not None,
    )
    if settings.sparsity is None or run.has_older_counts:
        return
    target = settings.sparsity
    unmatched = [r for r in observed if match(target, r.layer.name)[0] is None]
    yield from _about(
        [record for record in unmatched if settings.masks(record.layer)],
        "no sparsity pattern matches {}, so the threshold there is 0",
    )
    yield from _about_allocation(run)
    if settings.allocate == "uniform":
        # A layer with more exact zeros than its target has them by itself, and that is no fault.
        off = {
            r: r.seen.sparsity_at(thresholds[name])
            - max(sparsity_of(target, name), r.seen.zero_fraction)
            for r in observed
            if match(target, name := r.layer.name)[0] is not None
        }
        yield from _about(
            [record for record, error in off.items() if abs(error) > _OFF_TARGET],
            f"ties or too few values put the sparsity over {_OFF_TARGET} off the target in {{}}",
        )
    yield from _about(
        [r for r in observed if r.seen.count < _FEW_ROWS * r.layer.in_features],
        f"too little data: fewer than {_FEW_ROWS} tokens reached {{}}",
    )
    if (gap := run.mean_gap or 0) > _UNSETTLED:
        text = f"two halves of the data differ by {gap:.3f} in sparsity: too little data, or drift"
        yield Concern(text, False)


_INT8_MAX = 127


def summary(run: Run) -> dict[str, Any]:
    """The headline facts, as JSON values."""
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
        "sparsity": as_given(settings.sparsity),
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


def _row(run: Run, record: Record) -> dict[str, Any]:
    name, seen = record.layer.name, record.seen
    threshold = run.thresholds.get(name, math.nan)
    sparsity = record.sparsity_at(threshold)
    largest = math.nan if record.max is None else record.max
    return {
        "name": name,
        "threshold": threshold,
        "max": largest,
        "sparsity": math.nan if sparsity is None else sparsity,
        "zeros": seen.zero_fraction if seen.count else math.nan,
        "count": seen.count,
        "nonfinite": seen.nonfinite,
        "status": record.status,
        "reason": record.reason,
        "role": record.layer.role,
        "weights": record.layer.weights,
        "gap": run.gaps.get(name, math.nan),
        "int8_scale": largest / _INT8_MAX,
        "p99_99": seen.threshold(0.9999) if seen.count else math.nan,
        "sensitivity": record.sensitivity or math.nan,
    }


def to_frame(run: Run) -> "pd.DataFrame":
    """One row a layer, indexed by name. docs/api.md explains the columns."""
    import pandas as pd

    return pd.DataFrame([_row(run, record) for record in run.records]).set_index("name")
