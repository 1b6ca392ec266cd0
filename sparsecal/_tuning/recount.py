"""Sweeps over the calibration batches with the masks on."""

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
    """Return the masks that `sparsify` would apply by default."""
    return build_masks(job.hook_points, resolve_plan(source, job.hook_points))


@contextmanager
def behind_masks(
    job: CalibrationJob, masks: Mapping[HookPoint, LayerHook], hooks: Mapping[HookPoint, LayerHook]
) -> Iterator[None]:
    """Attach the masks and the hooks. Both skip the job's dense prefix."""
    with job.hooked(hooks, job.dense_prefix), AttachedMasks(job.model, masks, job.dense_prefix):
        yield


def recount(job: CalibrationJob, run: Run) -> Run:
    """Count again with the run's masks on, since masks change what later layers see."""
    observer = job.new_observer()
    with behind_masks(job, default_masks(job, run), observer.counters(job.hook_points)):
        for number, batch in job.numbered("refining"):
            observer.begin_step(number)
            forward(job.model, batch)
    return with_counts_of(job, run, observer)


def with_counts_of(job: CalibrationJob, run: Run, observer: HistogramObserver) -> Run:
    """The run, with the counts that the observer took behind its masks."""
    observer.read_tables()
    recounted = job.pool(Run(tuple(observer.snapshot().records), run.settings))
    records = []
    for old, new in zip(run.records, recounted.records, strict=True):
        if new.seen.count:  # else the masks rerouted an expert's tokens: its old counts stand
            # The dense prefix is not counted here, and clipping must not cut its large values.
            seen = replace(new.seen, max=max(old.seen.max, new.seen.max))
            old = replace(old, seen=seen, half=new.half)
        records.append(old)
    return run.with_records(records)
