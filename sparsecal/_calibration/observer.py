"""The observer: it adds each layer's input to a histogram, and gives snapshots of all of them."""

import os
import threading
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsecal._calibration.bin_tables import DeviceTables, Download, HostTables, Places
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
from sparsecal._model.tokens import RowInfo, in_backward, row_groups
from sparsecal._run.histogram import Histogram
from sparsecal._run.record import AUTO_RECENT, Recent, Record

_BACKLOG = 3  # readings that may wait for a snapshot, before the model's thread takes them in
# Drift is measured on this many last steps, in two blocks. The tables are read at the end of each
# block, which on a GPU copies all of them, so there the blocks are longer.
_LATEST_ON_CPU, _LATEST_ON_DEVICE = 16, 64
_RECENT_BLOCKS = 8  # So a window of N steps holds over seven eighths of them, and no older one.


class Slot(NamedTuple):
    """Where an observer keeps one site's statistics. A statistic that is not kept has no places."""

    histograms: Places
    channels: Places
    in_features: int


class Counter(LayerHook):
    """Hands one site's inputs to an observer, in the forward calls that sparsecal makes itself."""

    def __init__(self, slot: Slot, observer: "HistogramObserver") -> None:
        self._slot, self._observer = slot, observer

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if not in_backward():
            self._observer.update(self._slot, x, row_groups(rows), rows.unmatched)
        return x


class Snapshot(NamedTuple):
    records: list[Record]
    steps: int
    recent: int | None  # The records cover about this many last steps. None is all of them.
    around_latest: tuple[Histograms, Histograms]  # before the last few steps, and after them


class Blocks(NamedTuple):
    """The records of about the last `steps` steps, by the number of their block."""

    steps: int
    records: Mapping[int, Sequence[Record]]


class _Reading(NamedTuple):
    """The tables at one moment. An accelerator's may still be on their way to the host."""

    step: int  # one of the steps since the last reading, which all lie in the same period
    whole_steps: int | None  # the number of steps so far, if it was taken between two batches
    by_device: dict[Hashable, Statistics | Download]

    def has_arrived(self) -> bool:
        downloads = (part for part in self.by_device.values() if isinstance(part, Download))
        return all(download.has_arrived() for download in downloads)

    def wait(self) -> dict[Hashable, Statistics]:
        parts = self.by_device.items()
        return {key: part.wait() if isinstance(part, Download) else part for key, part in parts}


class HistogramObserver:
    """Counts the inputs of a model's layers.

    `update` adds to tables on the input's own device, and `read_tables` queues a copy of those.
    Neither waits for an accelerator. `snapshot` takes in the queue, and does any waiting.

    An observer holds no reference to the model, so it can outlive it.
    """

    def __init__(
        self,
        hook_points: Sequence[HookPoint],
        skipped: Mapping[str, str],
        count_as: torch.dtype | None = None,
        channels: Collection[str] = (),
    ) -> None:
        """Prepare to count every layer of the sites but the `skipped` ones.

        Args:
            skipped: The reason for each layer that gets no histogram, by its name.
            count_as: A dtype to cast each input to.
            channels: The names of the layers whose input channels get statistics.
        """
        self.steps, self.changed = 0, False
        self._count_as, self._step = count_as, 0  # `_step` is the one that is being counted
        self._blank = [  # a record for each layer, with no counts
            Record(
                layer,
                skipped=skipped.get(layer.name),
                unsupported_reason=hook_point.unsupported_reason,
            )
            for hook_point in hook_points
            for layer in hook_point.layers
        ]
        places = {record.layer.name: place for place, record in enumerate(self._blank)}
        self._histogram_places = {name: places[name] for name in places if name not in skipped}
        self._channel_places = {name: places[name] for name in channels}
        on_cpu = all(hook_point.device.type == "cpu" for hook_point in self.slots(hook_points))
        self._latest_steps = _LATEST_ON_CPU if on_cpu else _LATEST_ON_DEVICE
        self._host = HostTables(len(self._blank))
        self._devices: dict[torch.device, DeviceTables] = {}
        self._saw_padding: set[int] = set()
        self._queue: list[_Reading] = []
        self._nothing = self._statistics_of(())
        # `_whole` is as of the last reading between two batches, which is what can be resumed.
        self._totals = self._whole = Totals(0, {}, self._nothing, self._nothing.histograms)
        self._interval = self._nothing  # the histograms at its start, and its own max values
        self._uses_recent = False
        # Hooks take only the first lock, and no one waits for a device while holding it.
        self._tables_lock, self._totals_lock = threading.Lock(), threading.Lock()
        self._pid = os.getpid()

    def slots(self, hook_points: Sequence[HookPoint]) -> dict[HookPoint, Slot]:
        """Return the slot of each site that has something to count."""

        def places_of(hook_point: HookPoint, known: Mapping[str, int]) -> Places:
            places = tuple(known.get(layer.name, -1) for layer in hook_point.layers)
            return places if max(places) >= 0 else ()

        slots = {}
        for hook_point in hook_points:
            histograms = places_of(hook_point, self._histogram_places)
            channels = places_of(hook_point, self._channel_places)
            if (histograms or channels) and not hook_point.unsupported_reason:
                slots[hook_point] = Slot(histograms, channels, hook_point.layers[0].in_features)
        return slots

    def counters(self, hook_points: Sequence[HookPoint]) -> dict[HookPoint, Counter]:
        return {
            hook_point: Counter(slot, self) for hook_point, slot in self.slots(hook_points).items()
        }

    def keep_windows(self, recent: Recent) -> None:
        """Keep the last few steps apart, to measure drift, and also the last `recent` steps.

        Under "auto", the snapshots cover all steps until `use_recent` is called.
        """
        steps = AUTO_RECENT if recent == "auto" else recent
        latest = RecentWindow(
            min(self._latest_steps, steps or self._latest_steps), min(2, steps or 2)
        )
        window = RecentWindow(steps, min(steps, _RECENT_BLOCKS)) if steps else None
        self._totals = self._whole = replace(self._totals, latest=latest, recent=window)
        self._uses_recent = isinstance(recent, int)

    @property
    def could_use_recent(self) -> bool:
        return not self._uses_recent and self._totals.recent is not None

    def use_recent(self) -> None:
        """Let the snapshots cover only the last steps, if those have been kept apart."""
        if self.could_use_recent:
            self._uses_recent = self.changed = True

    @property
    def keeps_channels(self) -> bool:
        return bool(self._channel_places)

    @property
    def on_cpu(self) -> bool:
        """Whether the counts can be read without waiting for a device."""
        return not self._devices

    def in_own_process(self) -> bool:
        return os.getpid() == self._pid

    def update(self, slot: Slot, x: Tensor, group: Tensor | None, unmatched: bool) -> None:
        """Count the input of one site.

        Args:
            x: The input, [..., in_features].
            group: For each row of x, the site's layer that it counts for, or -1 for none. With
                None, all rows count for the first layer.
            unmatched: Whether x has padding that `group` could not leave out.
        """
        if x.numel() == 0 or x.is_meta:
            return
        if type(x) is not Tensor or x.dtype not in LAYOUTS or x.is_nested:
            x = countable(x)
        if self._count_as is not None:
            x = x.detach().to(self._count_as)
        on_device = not x.is_cpu and choose_count(x.device, x.dtype) is not None
        if not (x.is_cpu or on_device):
            x, group = x.detach().cpu(), None if group is None else group.cpu()
        with self._tables_lock:
            tables = self._tables_on(x.device) if on_device else self._host
            if slot.histograms:
                tables.add(slot.histograms, x, group)
            if slot.channels and x.shape[-1] == slot.in_features:  # or the layer will refuse x
                tables.add_channels(slot.channels, x, group)
            if unmatched:
                self._saw_padding.update(slot.histograms)
        self.changed = True

    def _tables_on(self, device: torch.device) -> DeviceTables:
        if device not in self._devices:
            self._devices[device] = DeviceTables(len(self._blank), device)
        return self._devices[device]

    def end_step(self) -> None:
        self.steps += 1
        self.changed = True
        self.begin_step(self.steps)

    def begin_step(self, step: int) -> None:
        """Read the tables first if this step belongs to the other half, or to a new block."""
        if self._totals.period_of(step) != self._totals.period_of(self._step):
            self.read_tables()
        self._step = step

    def read_tables(self, between_batches: bool = True) -> None:
        """Queue the counts so far for the next snapshot, with no wait for a device."""
        with self._tables_lock:
            self._queue.append(reading := _Reading(self._step, None, {}))
            self._host.read_into(reading.by_device)
            for tables in self._devices.values():
                tables.read_into(reading.by_device)
            if between_batches:  # It is marked last, since Ctrl-C may cut the reading short.
                self._queue[-1] = reading._replace(whole_steps=self.steps)
        if len(self._queue) > _BACKLOG and not self._totals_lock.locked():
            with self._totals_lock:
                self._take_in_queue(wait=False)

    def _take_in_queue(self, wait: bool = True) -> None:
        """Add the queued readings to the totals. The caller holds the totals' lock."""
        with self._tables_lock:
            readings = list(self._queue)
        for reading in readings if wait else takewhile(_Reading.has_arrived, readings):
            arrived = reading.wait()
            for part in arrived.values():
                extras = self._interval.extras + Extras(part.extras.maxima)
                self._interval = self._interval._replace(extras=extras)
            totals, whole = self._totals.advanced(reading.step, arrived), self._whole
            if reading.whole_steps is not None:
                totals = whole = replace(totals, steps=reading.whole_steps)
            # No Ctrl-C can come between the parts of one assignment.
            self._totals, self._whole, self._queue[:1] = totals, whole, ()

    def snapshot(self, whole_batches: bool = True, with_halves: bool = True) -> Snapshot:
        """Return the statistics as of the last `read_tables`.

        Args:
            whole_batches: Go back to the last reading between two batches.
            with_halves: Also work out each record's `half`, which only `gap` and stored runs need.
        """
        with self._totals_lock:
            self._take_in_queue()
            totals = self._whole if whole_batches else replace(self._totals, steps=self.steps)
        window, halves = totals.recent if self._uses_recent else None, self._nothing.histograms
        if with_halves:
            halves = totals.half_of_window(window) if window else totals.first_half()
        records = self._records(totals.in_window(window) if window else totals.all, halves)
        now = totals.all.histograms
        before = totals.latest.blocks[0].start if totals.latest and totals.latest.blocks else now
        return Snapshot(records, totals.steps, window.steps if window else None, (before, now))

    def whole_steps(self) -> int:
        """Return the number of steps as of the last reading between two batches."""
        with self._totals_lock:
            self._take_in_queue()
            return self._whole.steps

    def take_interval(self) -> dict[str, Histogram]:
        """Return the histogram of what the snapshots have gained since the last call, by layer."""
        with self._totals_lock:
            now, (start, extras) = self._totals.all.histograms, self._interval
            self._interval = Statistics(now, self._nothing.extras)
        gained = zip(
            self._blank, subtract_histograms(now, start), extras.maxima.tolist(), strict=True
        )
        return {blank.layer.name: seen.with_max(largest) for blank, seen, largest in gained if seen}

    def blocks(self) -> Blocks | None:
        """Return the last steps' records as of the last snapshot, if it keeps those apart."""
        if (window := (totals := self._whole).recent) is None:
            return None
        blocks = window.by_block(totals.all.histograms).items()
        records = {n: self._records(block, self._nothing.histograms) for n, block in blocks}
        return Blocks(window.steps, records)

    def restore(self, records: Sequence[Record], steps: int, blocks: Blocks | None = None) -> None:
        """Replace all counts with those of `records`, of which `blocks` are the last steps'."""
        given, restored = self._in_own_order(records), self._statistics_of(records)
        latest, recent = self._totals.latest, self._totals.recent
        # Counts that come in no blocks that fit make one, which is older than any to come.
        by_block = {-1: restored}
        if recent and blocks and blocks.steps == recent.steps:
            by_block = {n: self._statistics_of(block) for n, block in blocks.records.items()}
        totals = Totals(
            steps,
            {"restored": restored.histograms},
            restored,
            [record.half for record in given],
            latest=latest and latest._replace(blocks=()),
            recent=recent and recent.restored(restored.histograms, by_block),
        )
        with self._totals_lock, self._tables_lock:
            host = HostTables(len(self._blank))
            interval = Statistics(restored.histograms, self._nothing.extras)
            for tables in self._devices.values():
                tables.clear()
            self._host, self._queue, self._interval = host, [], interval
            self._totals = self._whole = totals
            self._saw_padding = {place for place, record in enumerate(given) if record.saw_padding}
            self.steps, self._step, self.changed = steps, steps, True

    def _in_own_order(self, records: Sequence[Record]) -> list[Record]:
        """Match records to the layers. Counts of inputs hold whatever a layer's outputs are."""
        by_input = {(record.layer.name, record.layer.in_features): record for record in records}
        return [by_input.get((b.layer.name, b.layer.in_features), b) for b in self._blank]

    def _statistics_of(self, records: Sequence[Record]) -> Statistics:
        records = self._in_own_order(records)
        wanted = self._channel_places.values()
        channels = {place: kept for place in wanted if (kept := records[place].channels)}
        maxima = np.array([record.seen.max for record in records])
        return Statistics([record.seen for record in records], Extras(maxima, channels))

    def _records(self, statistics: Statistics, halves: Histograms) -> list[Record]:
        records, (histograms, extras) = list(self._blank), statistics
        for place, largest in enumerate(extras.maxima.tolist()):
            if histograms[place] or place in extras.channels:
                records[place] = Record(
                    self._blank[place].layer,
                    seen=histograms[place].with_max(largest),
                    half=halves[place].with_max(largest),
                    skipped=self._blank[place].skipped,
                    saw_padding=place in self._saw_padding,
                    channels=extras.channels.get(place),
                )
        return records
