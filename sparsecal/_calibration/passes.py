"""Passes of a model over its calibration batches."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsecal._calibration import distributed
from sparsecal._calibration.driven import DrivenStream
from sparsecal._calibration.recorder import Recorder
from sparsecal._errors import InputError, name_some
from sparsecal._hooks.mask import Mask, build_masks
from sparsecal._hooks.precision import rounding
from sparsecal._hooks.tap import Tap
from sparsecal._hooks.visitor import Visitor
from sparsecal._kernels.count import countable
from sparsecal._model.batches import Batch, Progress, forward
from sparsecal._model.positions import Positions, Rows, row_groups
from sparsecal._model.sites import Site
from sparsecal._resolve import resolve_plan
from sparsecal._run.histogram import EMPTY, FP32_SHIFT, Histogram
from sparsecal._run.plan import DEFAULT_DENSE_PREFIX
from sparsecal._run.run import Run

_DEVICE_COMMIT_SECONDS = 1.0


@dataclass(frozen=True)
class Job:
    """A model and its batches: one rank's share of them, if there are several."""

    model: nn.Module
    batches: Iterable[Batch]
    sites: list[Site]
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

    def masks(self, source: Run | Mapping[str, float]) -> dict[Site, Mask]:
        """The masks that `sparsify` would apply by default."""
        return build_masks(self.sites, resolve_plan(source, self.sites))

    def new_recorder(self) -> Recorder:
        # Rounded values are counted in their 16-bit type, where the count is exact.
        count_as = {None: None, "fp16": torch.float16}.get(self.simulate, torch.bfloat16)
        return Recorder(self.sites, self.skipped, count_as)

    @contextmanager
    def visiting(
        self, visitors: Mapping[Site, Visitor], masks: Mapping[Site, Visitor] | None = None
    ) -> Iterator[None]:
        """Attach the visitors, and any rounding. Behind masks, they skip the dense prefix."""
        prefix = 0 if masks is None else self.dense_prefix
        with (
            Tap(Positions(self.model, prefix), visitors),
            Tap(Positions(self.model, prefix), masks) if masks else nullcontext(),
            rounding(self.model, self.sites, self.simulate),
        ):
            yield


def count_dense(job: Job, stream: DrivenStream) -> None:
    """The first pass, streamed to files. It starts after the batches that the recorder holds."""
    recorder, committed_at = stream.recorder, time.monotonic()
    with job.visiting(recorder.counters):
        for number, batch in job.numbered("calibrating", start=recorder.steps):
            recorder.turn_to(number)
            forward(job.model, batch)
            recorder.steps += 1
            # On a GPU a commit copies every table, so there it is made less often.
            if recorder.on_cpu or time.monotonic() > committed_at + _DEVICE_COMMIT_SECONDS:
                recorder.commit()
                previous, committed_at = committed_at, time.monotonic()
                if recorder.on_cpu:  # an update would wait for a device: leave it to the thread
                    stream.update_if_due_within(committed_at - previous)
            stream.raise_if_failed()
    recorder.commit()


def recount(job: Job, run: Run) -> Run:
    """Count again with the run's masks on, since masks change what later layers see."""
    recorder = job.new_recorder()
    with job.visiting(recorder.counters, job.masks(run)):
        for number, batch in job.numbered("refining"):
            recorder.turn_to(number)
            forward(job.model, batch)
    return with_counts_of(job, run, recorder)


def with_counts_of(job: Job, run: Run, recorder: Recorder) -> Run:
    """The run, with the counts that the recorder took behind its masks."""
    recorder.commit()
    fresh = job.pool(Run(tuple(recorder.committed().records), run.settings))
    records = []
    for old, new in zip(run.records, fresh.records, strict=True):
        if new.seen.count:  # else the masks rerouted an expert's tokens: its old counts stand
            # The dense prefix is not counted here, and clipping must not cut its large values.
            seen = replace(new.seen, max=max(old.seen.max, new.seen.max))
            old = replace(old, seen=seen, half=new.half)
        records.append(old)
    return run.with_records(records)


class _BinReader(Visitor):
    """Collects the very values that fall in one bin of each layer."""

    def __init__(self, bins: list[int]) -> None:
        self.bins = torch.tensor(bins)
        self.values = [EMPTY] * len(bins)

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        bits, group = countable(x).float().view(torch.int32) & 0x7FFFFFFF, row_groups(rows)
        if group is None:
            group = bits.new_zeros(len(bits))
        wanted = self.bins.to(bits)[group].masked_fill(group < 0, -1)
        row, column = (bits >> FP32_SHIFT == wanted[:, None]).nonzero(as_tuple=True)
        found, owner = bits[row, column].cpu().numpy(), group[row].cpu().numpy()
        for index in np.unique(owner):
            keys, counts = np.unique(found[owner == index], return_counts=True)
            self.values[index] += Histogram(keys.view(np.uint32), counts)
        return x


def make_exact(job: Job, run: Run, masks: Run | None) -> Run:
    """Repeat the pass that gave the run, to resolve the one bin that holds each threshold."""
    assert run.settings.sparsity is not None
    thresholds = run.thresholds
    bins = {name: Histogram.bin_of(threshold) for name, threshold in thresholds.items()}
    readers = {
        site: _BinReader([bins.get(layer.name, -1) for layer in site.layers])
        for site in job.sites
        if any(layer.name in bins for layer in site.layers)
    }
    with job.visiting(readers, None if masks is None else job.masks(masks)):
        for _, batch in job.numbered("making exact"):
            forward(job.model, batch)
    own = {
        layer.name: values
        for site, reader in readers.items()
        for layer, values in zip(site.layers, reader.values, strict=True)
    }
    shares, records, changed = job.gather(own), [], []
    for record in run.records:
        if (name := record.layer.name) in bins:
            values = sum((share[name] for share in shares), EMPTY)
            if values.count == record.seen.count_in(bins[name]):
                record = replace(record, seen=record.seen.with_bin_replaced(bins[name], values))
            elif values.count or masks is None:
                changed.append(name)
        records.append(record)
    if changed:
        raise InputError(
            f"exact needs the same inputs on every pass, but those of {name_some(changed)} "
            "changed: turn off shuffling, augmentation and any randomness in the model"
        )
    return run.with_records(records)
