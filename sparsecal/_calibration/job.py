"""A model with its calibration batches, and the first sweep over those batches."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import nn

from sparsecal._calibration import distributed
from sparsecal._calibration.batch_stream import BatchStream
from sparsecal._calibration.observer import HistogramObserver
from sparsecal._model.batches import Batch, Progress, forward
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.simulate import simulating
from sparsecal._model.tokens import TokenTracker
from sparsecal._run.plan import DEFAULT_DENSE_PREFIX
from sparsecal._run.run import Run

_DEVICE_READ_SECONDS = 1.0


@dataclass(frozen=True)
class CalibrationJob:
    """A model and its batches: one rank's share of them, if there are several."""

    model: nn.Module
    batches: Iterable[Batch]
    hook_points: list[HookPoint]
    skipped: Mapping[str, str]
    simulate: str | None
    progress: Progress
    rank: int = 0
    ranks: int = 1
    dense_prefix: int = DEFAULT_DENSE_PREFIX  # of the passes behind masks

    def numbered(self, label: str, start: int = 0) -> Iterator[tuple[int, Batch]]:
        """The batches, numbered as if the ranks had been dealt them in turn."""
        for index, batch in islice(enumerate(self.progress(self.batches, label)), start, None):
            yield index * self.ranks + self.rank, batch

    def gather(self, value: Any) -> list[Any]:
        return distributed.gather(value) if self.ranks > 1 else [value]

    def pool(self, run: Run) -> Run:
        return distributed.pool_ranks(run) if self.ranks > 1 else run

    def new_observer(self, channels: Collection[str] = ()) -> HistogramObserver:
        # Rounded values are counted in their 16-bit type, where the count is exact.
        count_as = {None: None, "fp16": torch.float16}.get(self.simulate, torch.bfloat16)
        return HistogramObserver(self.hook_points, self.skipped, count_as, channels)

    @contextmanager
    def hooked(self, hooks: Mapping[HookPoint, LayerHook], dense_prefix: int = 0) -> Iterator[None]:
        """Attach the hooks, and any simulation of 16-bit inputs."""
        with (
            AttachedHooks(TokenTracker(self.model, dense_prefix), hooks),
            simulating(self.model, self.hook_points, self.simulate),
        ):
            yield


def count_dense(job: CalibrationJob, stream: BatchStream) -> None:
    """The first pass, streamed to files. It starts after the batches that the observer holds."""
    observer, read_at = stream.observer, time.monotonic()
    with job.hooked(observer.counters(job.hook_points)):
        for number, batch in job.numbered("calibrating", start=observer.steps):
            observer.begin_step(number)
            forward(job.model, batch)
            observer.steps += 1
            # On a GPU a reading copies every table, so there it is taken less often.
            if observer.on_cpu or time.monotonic() > read_at + _DEVICE_READ_SECONDS:
                observer.read_tables()
                previous, read_at = read_at, time.monotonic()
                if observer.on_cpu:  # an update would wait for a device: leave it to the thread
                    stream.update_if_due_within(read_at - previous)
            stream.raise_if_failed()
    observer.read_tables()
