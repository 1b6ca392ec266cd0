"""The observer, which adds each layer's input to a histogram, and gives snapshots of them all.

The work is split in three, so that the model never waits for an accelerator or for the files:

1. `update` runs in a hook. It adds an input to the bin tables on that input's own device.
2. `read_tables` queues a reading of all tables. An accelerator copies its tables asynchronously.
3. `snapshot` waits for the queued readings, adds them to the totals, and returns a record for each
   layer. It usually runs on the thread that writes the files.

The tables are never emptied, so the histogram of a span of steps is the difference between two
readings. `begin_step` takes a reading wherever totals.py needs such a span to begin or end.
"""

import os
import threading
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsecal._calibration.bin_tables import DeviceTables, Download, HostTables, LayerIndices
from sparsecal._calibration.bins import LAYOUTS
from sparsecal._calibration.count_device import choose_count, countable
from sparsecal._calibration.totals import (
    Extras,
    Histograms,
    RecentWindow,
    Statistics,
    Totals,
    subtract_histograms,
)
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.tokens import RowInfo, in_backward, layer_of_rows
from sparsecal._run.histogram import Histogram
from sparsecal._run.record import AUTO_RECENT, Recent, Record

# If more readings than this are queued, the model's thread adds them to the totals itself. That
# bounds their memory when nobody takes snapshots.
_MAX_QUEUED_READINGS = 3
# Drift is measured on this many last steps, in two blocks. The tables are read at the end of each
# block. On a GPU a reading copies every table, so there the blocks are longer.
_DRIFT_STEPS_ON_CPU, _DRIFT_STEPS_ON_DEVICE = 16, 64
# With eight blocks, a window of N steps holds over seven eighths of them, and no older step.
_RECENT_BLOCKS = 8


class Slot(NamedTuple):
    """Where an observer keeps the statistics of one hook point.

    Attributes:
        histogram_layers: The indices of the hook point's layers, with -1 for a layer that gets no
            histogram. It is empty if none of them gets one.
        channel_layers: The same, for the statistics of the input channels.
        in_features: The size of the last axis of the hook point's input.
    """

    histogram_layers: LayerIndices
    channel_layers: LayerIndices
    in_features: int


class ObserverHook(LayerHook):
    """Sends the inputs of one hook point to an observer, in forward calls that sparsecal makes."""

    def __init__(self, slot: Slot, observer: "HistogramObserver") -> None:
        self._slot, self._observer = slot, observer

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if not in_backward():
            self._observer.update(self._slot, x, layer_of_rows(rows), rows.has_unmatched_padding)
        return x


class Snapshot(NamedTuple):
    """An observer's statistics at one moment.

    Attributes:
        records: A record for each layer, which holds its histogram.
        steps: The number of steps so far.
        recent: The records cover about this many last steps, or all steps if this is None.
        drift_span: The histograms of all steps before the drift window, and those of all steps so
            far. The difference between the two is the last few steps.
    """

    records: list[Record]
    steps: int
    recent: int | None
    drift_span: tuple[Histograms, Histograms]


class RecentBlocks(NamedTuple):
    """The `recent` window in the form that a training checkpoint stores.

    Attributes:
        steps: The length of the window.
        records: The records of each block's own steps, by the number of the block.
    """

    steps: int
    records: Mapping[int, Sequence[Record]]


class _Reading(NamedTuple):
    """The tables of all devices at one moment.

    Attributes:
        step: Any one of the steps since the previous reading. They all fall in the same half of the
            data, and in the same block of each window.
        whole_steps: The number of steps so far, or None if the reading may hold a part of a batch.
        by_device: The statistics of each device. An accelerator's may not have reached the host.
    """

    step: int
    whole_steps: int | None
    by_device: dict[Hashable, Statistics | Download]

    def has_arrived(self) -> bool:
        downloads = (part for part in self.by_device.values() if isinstance(part, Download))
        return all(download.has_arrived() for download in downloads)

    def wait(self) -> dict[Hashable, Statistics]:
        """Return the statistics of each device, once all have reached the host."""
        parts = self.by_device.items()
        return {key: part.wait() if isinstance(part, Download) else part for key, part in parts}


class HistogramObserver:
    """Keeps a histogram of the input magnitudes of each of a model's layers.

    An observer holds no reference to the model, so it can outlive the model.

    Attributes:
        steps: The number of steps that have ended.
        changed: Whether there is anything new to write. The stream clears this at each update.
    """

    def __init__(
        self,
        hook_points: Sequence[HookPoint],
        skipped: Mapping[str, str],
        count_as: torch.dtype | None = None,
        channels: Collection[str] = (),
    ) -> None:
        """Prepare to count the inputs of all layers but the skipped ones.

        Args:
            hook_points: The hook points of the model. Their layers are indexed in this order.
            skipped: The reason for each layer that gets no histogram, by the layer's name.
            count_as: A dtype to cast each input to before it is counted.
            channels: The names of the layers whose input channels get statistics.
        """
        self.steps, self.changed = 0, False
        self._count_as, self._current_step = count_as, 0
        self._empty_records = [
            Record(layer, skipped=skipped.get(layer.name), unsupported_reason=p.unsupported_reason)
            for p in hook_points
            for layer in p.layers
        ]
        indices = {record.layer.name: index for index, record in enumerate(self._empty_records)}
        self._histogram_indices = {name: indices[name] for name in indices if name not in skipped}
        self._channel_indices = {name: indices[name] for name in channels}
        on_cpu = all(point.device.type == "cpu" for point in self.slots(hook_points))
        self._drift_steps = _DRIFT_STEPS_ON_CPU if on_cpu else _DRIFT_STEPS_ON_DEVICE

        # `_tables_lock` guards the tables and the queue. Hooks wait for this lock, so nobody waits
        # for a device while holding it.
        self._tables_lock = threading.Lock()
        self._host = HostTables(len(self._empty_records))
        self._devices: dict[torch.device, DeviceTables] = {}
        self._saw_padding: set[int] = set()
        self._queue: list[_Reading] = []

        # `_totals_lock` guards the totals and the interval. `_resumable` holds the totals as of
        # the last reading between two batches, from which a run can be resumed.
        self._totals_lock = threading.Lock()
        self._empty = empty = self._statistics_of(())
        self._totals = self._resumable = Totals(0, {}, empty, empty.histograms)
        # The interval is the span of steps since the last call of `take_interval`.
        self._interval_start, self._interval_maxima = empty.histograms, empty.extras.maxima
        self._uses_recent = False
        self._pid = os.getpid()

    def slots(self, hook_points: Sequence[HookPoint]) -> dict[HookPoint, Slot]:
        """Return the slot of each hook point that has something to count."""

        def indices_of(point: HookPoint, index_by_name: Mapping[str, int]) -> LayerIndices:
            indices = tuple(index_by_name.get(layer.name, -1) for layer in point.layers)
            return indices if max(indices) >= 0 else ()

        slots = {}
        for point in hook_points:
            histogram_layers = indices_of(point, self._histogram_indices)
            channel_layers = indices_of(point, self._channel_indices)
            if (histogram_layers or channel_layers) and not point.unsupported_reason:
                slots[point] = Slot(histogram_layers, channel_layers, point.layers[0].in_features)
        return slots

    def hooks(self, hook_points: Sequence[HookPoint]) -> dict[HookPoint, ObserverHook]:
        """Make the hooks that send a model's inputs to this observer.

        Args:
            hook_points: The hook points that the observer was made for.

        Returns:
            A hook for each hook point that has something to count. The caller attaches them.
        """
        return {point: ObserverHook(slot, self) for point, slot in self.slots(hook_points).items()}

    def keep_windows(self, recent: Recent) -> None:
        """Keep the last few steps apart, to measure drift, and also the last `recent` steps.

        With `recent="auto"`, snapshots cover all steps until `use_recent` is called.
        """
        steps = AUTO_RECENT if recent == "auto" else recent
        drift, window = RecentWindow(self._drift_steps, 2), None
        if steps:
            drift = RecentWindow(min(steps, self._drift_steps), min(steps, 2))
            window = RecentWindow(steps, min(steps, _RECENT_BLOCKS))
        self._totals = self._resumable = replace(self._totals, drift=drift, recent=window)
        self._uses_recent = isinstance(recent, int)

    @property
    def could_use_recent(self) -> bool:
        """Whether a `recent` window is being kept, while the snapshots still cover all steps."""
        return not self._uses_recent and self._totals.recent is not None

    def use_recent(self) -> None:
        """Let the snapshots cover only the `recent` window, if one is being kept."""
        if self.could_use_recent:
            self._uses_recent = self.changed = True

    @property
    def keeps_channels(self) -> bool:
        return bool(self._channel_indices)

    @property
    def on_cpu(self) -> bool:
        """Whether the tables can be read without waiting for a device."""
        return not self._devices

    def in_own_process(self) -> bool:
        """Return False in a forked child, such as a DataLoader's worker."""
        return os.getpid() == self._pid

    def update(self, slot: Slot, x: Tensor, group: Tensor | None, has_padding: bool) -> None:
        """Add one input of a hook point to the tables of the input's device.

        Args:
            slot: The hook point's slot.
            x: The input, [..., in_features].
            group: [rows]. For each row of x, which of the hook point's layers it counts for, or -1
                to leave it out as padding. With None, all rows count for the first layer. Only
                fused experts have more than one layer.
            has_padding: Whether x has padding that `group` could not leave out.
        """
        if x.numel() == 0 or x.is_meta:
            return
        if type(x) is not Tensor or x.dtype not in LAYOUTS or x.is_nested:
            x = countable(x)
        if self._count_as is not None:
            x = x.detach().to(self._count_as)
        device = None if x.is_cpu else x.device
        if device is not None and choose_count(device, x.dtype) is None:
            # This accelerator has no counting kernel, so the input has to be copied to the CPU.
            x, group, device = x.detach().cpu(), None if group is None else group.cpu(), None
        with self._tables_lock:
            tables = self._host if device is None else self._tables_on(device)
            if slot.histogram_layers:
                tables.add(slot.histogram_layers, x, group)
            # An input of another size does not fit the table, and the layer is about to refuse it.
            if slot.channel_layers and x.shape[-1] == slot.in_features:
                tables.add_channels(slot.channel_layers, x, group)
            if has_padding:
                self._saw_padding.update(slot.histogram_layers)
        self.changed = True

    def _tables_on(self, device: torch.device) -> DeviceTables:
        if device not in self._devices:
            self._devices[device] = DeviceTables(len(self._empty_records), device)
        return self._devices[device]

    def end_step(self) -> None:
        """End the current step, and begin the next."""
        self.steps += 1
        self.changed = True
        self.begin_step(self.steps)

    def begin_step(self, step: int) -> None:
        """Begin a step, and first read the tables if it opens a new block or the other data half.

        Args:
            step: The number of the step. With several ranks, one rank's numbers may have gaps.
        """
        if self._totals.period_of(step) != self._totals.period_of(self._current_step):
            self.read_tables()
        self._current_step = step

    def read_tables(self, between_batches: bool = True) -> None:
        """Queue a reading of all tables for the next snapshot, without waiting for a device.

        Args:
            between_batches: Whether the tables are known to hold only whole batches.
        """
        with self._tables_lock:
            self._queue.append(reading := _Reading(self._current_step, None, {}))
            self._host.read_into(reading.by_device)
            for tables in self._devices.values():
                tables.read_into(reading.by_device)
            # The reading is marked as whole only at the end, since Ctrl-C may cut it short.
            if between_batches:
                self._queue[-1] = reading._replace(whole_steps=self.steps)
        if len(self._queue) > _MAX_QUEUED_READINGS and not self._totals_lock.locked():
            with self._totals_lock:
                self._drain_queue(wait=False)

    def _drain_queue(self, wait: bool = True) -> None:
        """Add the queued readings to the totals. The caller holds `_totals_lock`.

        Without `wait`, this stops at the first reading that has not reached the host.
        """
        with self._tables_lock:
            readings = list(self._queue)
        for reading in readings if wait else takewhile(_Reading.has_arrived, readings):
            by_device = reading.wait()
            for _, extras in by_device.values():
                self._interval_maxima = np.maximum(self._interval_maxima, extras.maxima)
            totals, whole = self._totals.with_reading(reading.step, by_device), self._resumable
            if reading.whole_steps is not None:
                totals = whole = replace(totals, steps=reading.whole_steps)
            # Ctrl-C cannot come between the parts of one assignment, so the reading leaves the
            # queue exactly when it joins the totals.
            self._totals, self._resumable, self._queue[:1] = totals, whole, ()

    def snapshot(self, whole_batches: bool = True, with_halves: bool = True) -> Snapshot:
        """Return the statistics as of the last `read_tables`. This may wait for a device.

        Args:
            whole_batches: Go back to the last reading between two batches.
            with_halves: Also compute each record's `half`, which only `gap` and stored runs need.

        Returns:
            The snapshot, with a record for every layer of the hook points, skipped ones included.
        """
        with self._totals_lock:
            self._drain_queue()
            totals = self._resumable if whole_batches else replace(self._totals, steps=self.steps)
        window = totals.recent if self._uses_recent else None
        halves = self._empty.histograms
        if with_halves:
            halves = totals.half_of_window(window) if window else totals.first_half()
        records = self._records(totals.in_window(window) if window else totals.all, halves)
        return Snapshot(records, totals.steps, window.steps if window else None, totals.drift_span)

    def whole_steps(self) -> int:
        """Return the number of steps as of the last reading between two batches."""
        with self._totals_lock:
            self._drain_queue()
            return self._resumable.steps

    def take_interval(self) -> dict[str, Histogram]:
        """Return what each layer's histogram has gained since the last call, for the history.

        The keys are the names of the layers. A layer that has gained nothing is left out.
        """
        with self._totals_lock:
            start, maxima = self._interval_start, self._interval_maxima.tolist()
            end = self._totals.all.histograms
            self._interval_start, self._interval_maxima = end, self._empty.extras.maxima
        layers = zip(self._empty_records, subtract_histograms(end, start), maxima, strict=True)
        return {record.layer.name: gain.with_max(peak) for record, gain, peak in layers if gain}

    def recent_blocks(self) -> RecentBlocks | None:
        """Return the `recent` window as of the last snapshot, or None if no window is kept."""
        totals = self._resumable
        if totals.recent is None:
            return None
        blocks = totals.recent.by_block(totals.all.histograms).items()
        records = {n: self._records(block, self._empty.histograms) for n, block in blocks}
        return RecentBlocks(totals.recent.steps, records)

    def restore(self, records: Sequence[Record], steps: int, blocks: RecentBlocks | None) -> None:
        """Replace all statistics with saved ones.

        Args:
            records: The saved records. A layer that has none starts empty.
            steps: The number of steps that had ended when the records were saved.
            blocks: The saved `recent` window, if there was one.
        """
        records, restored = self._in_layer_order(records), self._statistics_of(records)
        drift, recent = self._totals.drift, self._totals.recent
        if drift is not None:
            drift = drift._replace(blocks=())
        if recent is not None:
            # Without a saved window of the same length, all the saved counts make one block, which
            # is older than any block to come.
            by_block = {-1: restored}
            if blocks and blocks.steps == recent.steps:
                by_block = {n: self._statistics_of(block) for n, block in blocks.records.items()}
            recent = recent.restored(restored.histograms, by_block)
        by_source: dict[Hashable, Histograms] = {"restored": restored.histograms}
        halves = [record.half for record in records]
        totals = Totals(steps, by_source, restored, halves, drift=drift, recent=recent)
        with self._totals_lock, self._tables_lock:
            host, no_maxima = HostTables(len(records)), self._empty.extras.maxima
            for tables in self._devices.values():
                tables.clear()
            self._host, self._queue = host, []
            self._interval_start, self._interval_maxima = restored.histograms, no_maxima
            self._totals = self._resumable = totals
            self._saw_padding = {i for i, record in enumerate(records) if record.saw_padding}
            self.steps, self._current_step, self.changed = steps, steps, True

    def _in_layer_order(self, records: Sequence[Record]) -> list[Record]:
        """Return the record of each of this observer's layers, or an empty one if it has none.

        `out_features` need not match, since the statistics describe only a layer's inputs.
        """
        by_input = {(record.layer.name, record.layer.in_features): record for record in records}
        return [by_input.get((r.layer.name, r.layer.in_features), r) for r in self._empty_records]

    def _statistics_of(self, records: Sequence[Record]) -> Statistics:
        """Convert records to the form that the totals hold."""
        records = self._in_layer_order(records)
        indices = self._channel_indices.values()
        channels = {index: saved for index in indices if (saved := records[index].channels)}
        maxima = np.array([record.seen.max for record in records])
        return Statistics([record.seen for record in records], Extras(maxima, channels))

    def _records(self, statistics: Statistics, halves: Histograms) -> list[Record]:
        """Convert statistics to a record for each layer."""
        records, (histograms, extras) = list(self._empty_records), statistics
        for index, peak in enumerate(extras.maxima.tolist()):
            if histograms[index] or index in extras.channels:
                records[index] = Record(
                    records[index].layer,
                    seen=histograms[index].with_max(peak),
                    half=halves[index].with_max(peak),
                    skipped=records[index].skipped,
                    saw_padding=index in self._saw_padding,
                    channels=extras.channels.get(index),
                )
        return records
