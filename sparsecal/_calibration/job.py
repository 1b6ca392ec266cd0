"""Holds a model with its calibration batches, and makes the first sweep over those batches."""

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

# On a GPU a reading copies every table, so it is taken only this often, and not after each batch.
_DEVICE_READ_SECONDS = 1.0


@dataclass(frozen=True)
class CalibrationJob:
    """A model and its batches, as every stage of `calibrate` needs them.

    Attributes:
        batches: The batches of this rank. The stages after the first one read them again.
        skipped: The reason for each layer that gets no histogram, by the layer's name.
        simulate: The 16-bit format that every linear input is rounded to, if any.
        progress: Wraps each sweep over the batches, for example in a progress bar.
        ranks: How many ranks pool their batches. It is 1 unless the user asked for `distributed`.
        dense_prefix: How many first tokens of a sequence stay dense in the sweeps with masks on.
    """

    model: nn.Module
    batches: Iterable[Batch]
    hook_points: list[HookPoint]
    skipped: Mapping[str, str]
    simulate: str | None
    progress: Progress
    rank: int = 0
    ranks: int = 1
    dense_prefix: int = DEFAULT_DENSE_PREFIX

    def numbered(self, label: str, start: int = 0) -> Iterator[tuple[int, Batch]]:
        """Sweep over this rank's batches.

        Args:
            label: The name of the sweep, for the progress display.
            start: How many first batches to skip.

        Yields:
            Each batch's number among those of all ranks, and the batch. The numbers are as if the
            ranks had taken turns to draw from one list.
        """
        for index, batch in islice(enumerate(self.progress(self.batches, label)), start, None):
            yield index * self.ranks + self.rank, batch

    def gather(self, value: Any) -> list[Any]:
        """Return the value of each of the job's ranks, in rank order. Every rank must call this."""
        return distributed.gather(value) if self.ranks > 1 else [value]

    def pool(self, run: Run) -> Run:
        """Return the sum of the runs of the job's ranks. Every rank must call this."""
        return distributed.pool_ranks(run) if self.ranks > 1 else run

    def new_observer(self, channels: Collection[str] = ()) -> HistogramObserver:
        """Make an empty observer of the job's layers.

        Args:
            channels: The names of the layers whose input channels get statistics.

        Returns:
            The observer, whose hooks are not attached yet.
        """
        # Simulated inputs are counted in their 16-bit dtype, where each value has its own bin.
        count_as = {None: None, "fp16": torch.float16}.get(self.simulate, torch.bfloat16)
        return HistogramObserver(self.hook_points, self.skipped, count_as, channels)

    @contextmanager
    def hooked(self, hooks: Mapping[HookPoint, LayerHook], dense_prefix: int = 0) -> Iterator[None]:
        """Attach hooks for this block, and any simulation of 16-bit inputs.

        Args:
            hooks: The hook of each hook point that gets one.
            dense_prefix: How many first tokens of a sequence the hooks are told are dense.
        """
        with (
            AttachedHooks(TokenTracker(self.model, dense_prefix), hooks),
            simulating(self.model, self.hook_points, self.simulate),
        ):
            yield


def count_dense(job: CalibrationJob, stream: BatchStream) -> None:
    """Count the dense model's inputs, skipping any batches that a resumed observer has counted."""
    observer, read_at = stream.observer, time.monotonic()
    with job.hooked(observer.hooks(job.hook_points)):
        for number, batch in job.numbered("calibrating", start=observer.steps):
            observer.begin_step(number)
            forward(job.model, batch)
            observer.steps += 1
            if observer.on_cpu or time.monotonic() > read_at + _DEVICE_READ_SECONDS:
                observer.read_tables()
                previous, read_at = read_at, time.monotonic()
                # On a GPU an update would wait for the device, so the background thread makes it.
                if observer.on_cpu:
                    stream.update_if_due_within(read_at - previous)
            stream.raise_if_failed()
    observer.read_tables()
