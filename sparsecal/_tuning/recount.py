"""Refines thresholds by counting again with the masks on. The other stages use its helpers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from sparsecal._calibration.job import CalibrationJob
from sparsecal._calibration.observer import HistogramObserver
from sparsecal._masking.mask import Mask, build_masks
from sparsecal._masking.mask_hooks import AttachedMasks
from sparsecal._masking.resolve import resolve_plan
from sparsecal._model.batches import forward
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import LayerHook
from sparsecal._run.run import Run


def default_masks(job: CalibrationJob, source: Run | Mapping[str, float]) -> dict[HookPoint, Mask]:
    """Return the masks that `sparsify` would apply by default for a run or its thresholds."""
    return build_masks(job.hook_points, resolve_plan(source, job.hook_points))


@contextmanager
def with_masks(
    job: CalibrationJob, masks: Mapping[HookPoint, LayerHook], hooks: Mapping[HookPoint, LayerHook]
) -> Iterator[None]:
    """Attach masks and other hooks for this block. Both skip the job's dense prefix."""
    with job.hooked(hooks, job.dense_prefix), AttachedMasks(job.model, masks, job.dense_prefix):
        yield


def recount(job: CalibrationJob, run: Run) -> Run:
    """Count again with the run's masks on, since masks change what later layers see."""
    observer = job.new_observer()
    with with_masks(job, default_masks(job, run), observer.hooks(job.hook_points)):
        for number, batch in job.numbered("refining"):
            observer.begin_step(number)
            forward(job.model, batch)
    return with_counts_of(job, run, observer)


def with_counts_of(job: CalibrationJob, run: Run, observer: HistogramObserver) -> Run:
    """Return the run with its histograms replaced by the observer's, pooled over all ranks."""
    observer.read_tables()
    recounted = job.pool(Run(tuple(observer.snapshot().records), run.settings))
    records = []
    for record, new in zip(run.records, recounted.records, strict=True):
        # If the masks have routed all of an expert's tokens elsewhere, its old histogram stays.
        if new.seen.count:
            # The old max stays too if it is larger. The dense prefix is not counted with the masks
            # on, and clipping must not cut the large values of that prefix.
            seen = replace(new.seen, max=max(record.seen.max, new.seen.max))
            record = replace(record, seen=seen, half=new.half)
        records.append(record)
    return run.with_records(records)
