"""What a user should know before trusting a run's thresholds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sparsecal._errors import name_some, warn
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._run.targets import in_words, match, sparsity_of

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
    cure = "a smaller recent=" if settings.recent else "recent=N, for those of the last N passes"
    return (
        f"the activations have drifted: on the last passes, the thresholds give a sparsity of "
        f"{settings.drifted_to:.3f} for their {run.achieved_sparsity:.3f}, and miss it in many "
        f"layers. For thresholds that follow training, give {cure}"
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
            "validation inside `with calibrator.paused():`",
            True,
        )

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
        off = {
            r: r.seen.sparsity_at(thresholds[name]) - sparsity_of(target, name)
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
