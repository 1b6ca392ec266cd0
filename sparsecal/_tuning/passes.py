"""Passes of a model over its calibration batches."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from sparsecal._calibration import distributed
from sparsecal._calibration.count_device import countable
from sparsecal._calibration.observer import HistogramObserver, Snapshot
from sparsecal._calibration.stream import Stream
from sparsecal._errors import InputError, name_some, warn
from sparsecal._masking.mask import Mask, build_masks
from sparsecal._masking.masks import Masks
from sparsecal._masking.resolve import resolve_plan
from sparsecal._model.batches import Batch, Progress, forward
from sparsecal._model.hooks import Hooks, rounding
from sparsecal._model.sites import Site
from sparsecal._model.tokens import Rows, Tokens, row_groups
from sparsecal._model.visitor import Visitor
from sparsecal._run import files
from sparsecal._run.histogram import EMPTY, FP32_SHIFT, Histogram
from sparsecal._run.history import History, Row
from sparsecal._run.plan import DEFAULT_DENSE_PREFIX
from sparsecal._run.record import Settings
from sparsecal._run.run import Run
from sparsecal._run.store import differences, read_state
from sparsecal._run.writer import Writer


class DrivenStream(Stream):
    """The caller reads the tables between batches. Leaving the `with` block saves those batches.

    If `strict`, a failed write is an error, which waits for `raise_if_failed`.
    """

    def __init__(
        self, observer: HistogramObserver, settings: Settings, writer: Writer | None, strict: bool
    ) -> None:
        super().__init__(observer, settings, writer)
        self._strict, self._is_cut_short = strict, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def resume(self) -> Run | None:
        """Load the saved counts into the observer, or return the run if it is finished."""
        writer = self.writer
        assert writer is not None
        folders = (writer.root, writer.folder, *files.rank_folders(writer.root).values())
        source = next((each for each in folders if (each / files.STATE).exists()), None)
        if source is None:  # it was killed before it had saved anything
            if writer.would_replace_a_run():
                raise InputError(f"cannot resume {writer.root}: it has no {files.STATE}")
            return None
        stored = read_state(source)
        if found := _differences(stored, self.as_run(self.observer.snapshot())):
            raise InputError(f"cannot resume {writer.root}: the runs differ in {'; '.join(found)}")
        writer.adopt()
        if stored.settings.finished and source == writer.root:
            return Run(stored.records, stored.settings, _history_up_to(stored), stored.folder)
        # A run that an earlier release began has no channels for int4+, and starts afresh.
        has_channels = any(record.channels for record in stored.records)
        is_whole = has_channels or not self.observer.keeps_channels
        if source == writer.folder and stored.settings.steps and is_whole:
            self.observer.restore(stored.records, stored.settings.steps)
            self.history = _history_up_to(stored)
        return None

    def update_if_due_within(self, seconds: float) -> None:
        """Make the next update now, if it would fall inside a batch that takes this long."""
        if self.writer is not None and self._ticker.due_in() < seconds < self._ticker.seconds:
            self._ticker.postpone()
            self.update()

    def raise_if_failed(self) -> None:
        if self._strict and self.failure:
            raise self.failure

    def end_pass(self, save: bool) -> Run:
        """The counts of the first pass, which are saved if more work follows."""
        with self._lock:
            run = self.as_run(self.observer.snapshot())
            self._append_history(run)
            if save:
                self._update(everything=True)
        self.raise_if_failed()
        return run

    def finish(self, run: Run, with_state: bool = True) -> None:
        """Write the finished run in place of the first pass's counts, and free the folder."""
        with self._lock:
            try:
                if self.writer is not None and any(record.seen for record in run.records):
                    self.writer.write_whole(run, with_state)
            except OSError as error:
                failure = files.write_error(self.writer.root if self.writer else None, error)
                if self._strict:
                    raise failure from error
                warn(f"{failure}; the result is only in memory")
            finally:
                self._shut()

    def _latest(self, with_halves: bool = True) -> Snapshot:
        self.observer.read_tables(between_batches=False)
        return self.observer.snapshot(self._is_cut_short, with_halves)

    def _has_whole_batch(self) -> bool:
        return self.observer.whole_steps() > 0

    def _state_of(self, latest: Run) -> Run:
        # Part of a first batch is better than nothing; a resumed run starts it afresh.
        whole = self.observer.snapshot()
        return self.as_run(whole, finished=False) if whole.steps else latest

    def _write_last(self) -> None:
        self._is_cut_short = True  # What was counted of an unfinished batch is left out.
        if self._has_whole_batch():
            self._update(everything=True, last=True)

    def _report(self, failure: OSError) -> None:
        if not self._strict:
            super()._report(failure)


def _differences(stored: Run, wanted: Run) -> list[str]:
    old, new = vars(stored.settings.recipe), vars(wanted.settings.recipe)
    return differences(stored, wanted) or [
        f"{key} ({old[key]!r} and {new[key]!r})" for key in old if old[key] != new[key]
    ]


def _history_up_to(run: Run) -> History:
    """The run's history, ending where its state does: a kill can leave it ahead or behind."""
    steps, history = run.settings.steps, History()
    history.append(rows := [row for row in run.history.rows() if row[0] <= steps])
    # The history matches the counts only in an unrefined run of one process.
    is_followed = run.settings.method == "uniform" and run.settings.recipe.ranks == 1
    if is_followed or not rows:
        last = {row[1]: row[2:4] for row in rows}
        now = {name: (value, run.max_values[name]) for name, value in run.thresholds.items()}
        if last != now or not rows or rows[-1][0] < steps:
            seen = {record.layer.name: record.seen for record in run.records}
            history.append(
                Row.of(steps, name, threshold, seen[name], threshold, seen[name])
                for name, threshold in run.thresholds.items()
            )
    return history


_DEVICE_READ_SECONDS = 1.0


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

    def new_observer(self, channels: Collection[str] = ()) -> HistogramObserver:
        # Rounded values are counted in their 16-bit type, where the count is exact.
        count_as = {None: None, "fp16": torch.float16}.get(self.simulate, torch.bfloat16)
        return HistogramObserver(self.sites, self.skipped, count_as, channels)

    @contextmanager
    def visiting(
        self, visitors: Mapping[Site, Visitor], masks: Mapping[Site, Visitor] | None = None
    ) -> Iterator[None]:
        """Attach the visitors, and any rounding. Behind masks, they skip the dense prefix."""
        prefix = 0 if masks is None else self.dense_prefix
        with (
            Hooks(Tokens(self.model, prefix), visitors),
            Masks(self.model, masks, prefix) if masks else nullcontext(),
            rounding(self.model, self.sites, self.simulate),
        ):
            yield


def count_dense(job: Job, stream: DrivenStream) -> None:
    """The first pass, streamed to files. It starts after the batches that the observer holds."""
    observer, read_at = stream.observer, time.monotonic()
    with job.visiting(observer.counters(job.sites)):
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


def recount(job: Job, run: Run) -> Run:
    """Count again with the run's masks on, since masks change what later layers see."""
    observer = job.new_observer()
    with job.visiting(observer.counters(job.sites), job.masks(run)):
        for number, batch in job.numbered("refining"):
            observer.begin_step(number)
            forward(job.model, batch)
    return with_counts_of(job, run, observer)


def with_counts_of(job: Job, run: Run, observer: HistogramObserver) -> Run:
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


class GradientCheck(Visitor):
    """Notes whether a layer passes a gradient from its output on to its input."""

    changes_output = True
    passes = True

    def __init__(self, anchor: Tensor) -> None:
        self.anchor = anchor

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        return x + self.anchor

    def after(self, y: Tensor, rows: Rows) -> Tensor:
        if isinstance(y, Tensor) and y.is_floating_point() and torch.is_grad_enabled():
            self.passes &= y.requires_grad
        return y
