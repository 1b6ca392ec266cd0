"""Counts a model's inputs as they pass, and turns the counts into records."""

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from sparsecal._calibration.count_device import choose_count, countable
from sparsecal._calibration.ledger import Entry, Ledger, Window
from sparsecal._calibration.tables import DeviceTables, HostTables, Places
from sparsecal._calibration.tally import LAYOUTS, Tally
from sparsecal._model.sites import Site
from sparsecal._model.tokens import Rows, in_backward, row_groups
from sparsecal._model.visitor import Visitor
from sparsecal._run.histogram import Histogram
from sparsecal._run.record import AUTO_RECENT, Recent, Record

_BACKLOG = 3  # entries that may wait for a reader, before a commit adds them up itself
# The passes that `latest` covers, in two blocks. A block ends with a commit, which on a GPU copies
# every table, so there the blocks are longer.
_LATEST_ON_CPU, _LATEST_ON_DEVICE = 16, 64
_RECENT_BLOCKS = 8  # so a window of N passes holds over seven eighths of them, and no older one


class Slot(NamedTuple):
    """Where a recorder keeps one site's statistics. A statistic that is not kept has no places."""

    histograms: Places
    channels: Places
    in_features: int


class Counter(Visitor):
    """Hands one site's inputs to a recorder, for the forward calls that sparsecal makes itself."""

    def __init__(self, slot: Slot, recorder: "Recorder") -> None:
        self._slot, self._recorder = slot, recorder

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        if not in_backward():
            self._recorder.add(self._slot, x, row_groups(rows), rows.unmatched)
        return x


class Snapshot(NamedTuple):
    records: list[Record]
    steps: int
    around_latest: tuple[Tally, Tally]  # all counts before the last few passes, and after them
    recent: int | None  # the records cover about this many last steps. None is all of them


class Blocks(NamedTuple):
    """The counts of about the last `steps` steps, by the number of their block."""

    steps: int
    records: Mapping[int, Sequence[Record]]


class Recorder:
    """The counts of one pass over the data.

    Hooks add to live tables. Emptying those makes an entry in a queue, and never waits for a
    device. Whoever reads the counts adds the queue to the ledger, and does any waiting.

    A commit marks all counts so far as whole batches. A caller that commits only between batches
    can save a state that can be resumed, while `everything` still follows a slow batch as it runs.

    A recorder holds no reference to the model, so it can outlive it.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        skipped: Mapping[str, str],
        count_as: torch.dtype | None = None,
        channels: Collection[str] = (),
    ) -> None:
        """`channels` names the layers for which it keeps the statistics of each input channel."""
        self.count_as = count_as
        self.steps = 0
        self.changed = False
        self._step = 0  # the one that the tables are counting for
        self._blank = [  # a record for each layer, with no counts
            Record(layer, skipped=skipped.get(layer.name), obstacle=site.obstacle)
            for site in sites
            for layer in site.layers
        ]
        places = {record.layer.name: place for place, record in enumerate(self._blank)}
        self._histogram_places = {name: places[name] for name in places if name not in skipped}
        self._channel_places = {name: places[name] for name in channels}
        self._latest_steps = _LATEST_ON_CPU
        if any(site.device.type != "cpu" for site in self.slots(sites)):
            self._latest_steps = _LATEST_ON_DEVICE
        self._saw_padding: set[int] = set()
        self._host = HostTables(len(self._blank))
        self._devices: dict[torch.device, DeviceTables] = {}
        self._queue: list[Entry] = []
        self._nothing = nothing = Tally.empty(len(self._blank))
        self._ledger = Ledger(nothing, nothing, 0, nothing, nothing)
        # Hooks take only the first lock, and no one waits for a device while holding it.
        self._tables_lock, self._ledger_lock = threading.Lock(), threading.Lock()
        self._pid = os.getpid()

    def slots(self, sites: Sequence[Site]) -> dict[Site, Slot]:
        """Return the slot of each site that has something to count."""

        def places_of(site: Site, known: Mapping[str, int]) -> Places:
            places = tuple(known.get(layer.name, -1) for layer in site.layers)
            return places if max(places) >= 0 else ()

        slots = {}
        for site in sites:
            histograms = places_of(site, self._histogram_places)
            channels = places_of(site, self._channel_places)
            if (histograms or channels) and not site.obstacle:
                slots[site] = Slot(histograms, channels, site.layers[0].in_features)
        return slots

    def counters(self, sites: Sequence[Site]) -> dict[Site, Counter]:
        return {site: Counter(slot, self) for site, slot in self.slots(sites).items()}

    def keep_windows(self, recent: Recent) -> None:
        """Keep the last few steps apart, to measure drift, and also the last `recent` steps.

        Under "auto", the snapshots cover all steps until `use_recent` is called.
        """
        steps = AUTO_RECENT if recent == "auto" else recent
        latest = Window(min(self._latest_steps, steps or self._latest_steps), min(2, steps or 2))
        window = Window(steps, min(steps, _RECENT_BLOCKS)) if steps else None
        uses_recent = isinstance(recent, int)
        self._ledger = replace(self._ledger, latest=latest, recent=window, uses_recent=uses_recent)

    @property
    def keeps_channels(self) -> bool:
        return bool(self._channel_places)

    @property
    def could_use_recent(self) -> bool:
        return self._ledger.recent is not None and not self._ledger.uses_recent

    def use_recent(self) -> None:
        """Let the snapshots cover only the last steps, if those have been kept apart."""
        if self.could_use_recent:
            with self._ledger_lock:
                self._ledger, self.changed = replace(self._ledger, uses_recent=True), True

    @property
    def on_cpu(self) -> bool:
        """Whether the counts can be read without waiting for a device."""
        return not self._devices

    def in_own_process(self) -> bool:
        return os.getpid() == self._pid

    def add(self, slot: Slot, x: Tensor, group: Tensor | None, unmatched: bool) -> None:
        """Count the input of one site."""
        if x.numel() == 0 or x.is_meta:
            return
        if type(x) is not Tensor or x.dtype not in LAYOUTS or x.is_nested:
            x = countable(x)
        if self.count_as is not None:
            x = x.detach().to(self.count_as)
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
        self.turn_to(self.steps)

    def turn_to(self, step: int) -> None:
        """Commit first, if this step belongs to the other half of the data or to a new block."""
        if self._ledger.destination_of(step) != self._ledger.destination_of(self._step):
            self.commit()
        self._step = step

    def commit(self) -> None:
        """Mark the counts so far as whole batches. This does not wait for a device."""
        self._empty_tables(commit=True)
        if len(self._queue) > _BACKLOG and not self._ledger_lock.locked():
            with self._ledger_lock:
                self._catch_up(wait=False)

    def committed(self) -> Snapshot:
        with self._ledger_lock:
            return self._snapshot(self._catch_up())

    def everything(self) -> Snapshot:
        """The committed counts and the rest, without committing."""
        self._empty_tables(commit=False)
        with self._ledger_lock:
            return self._snapshot(self._catch_up().plus([Entry(self._step, [], self.steps)]))

    def take_interval(self) -> dict[str, Histogram]:
        """What `committed` and `everything` have added up since the last call."""
        with self._ledger_lock:
            interval = self._ledger.interval
            self._ledger = replace(self._ledger, interval=self._nothing)
        pairs = zip(self._blank, interval.histograms(), strict=True)
        return {record.layer.name: seen for record, seen in pairs if seen}

    def roll_back(self) -> None:
        """Forget all that came after the last commit."""
        self._empty_tables(commit=False)
        with self._ledger_lock:
            self._ledger = replace(self._catch_up(), pending=self._nothing)
            self.steps = self._ledger.steps

    def blocks(self) -> Blocks | None:
        """Return the last steps' counts as of the last commit, if it keeps those apart."""
        with self._ledger_lock:
            window = self._catch_up().recent
        if window is None:
            return None
        records = {n: self._records(tally, self._nothing) for n, tally in window.blocks.items()}
        return Blocks(window.passes, records)

    def restore(self, records: Sequence[Record], steps: int, blocks: Blocks | None = None) -> None:
        """Replace all counts with those of `records`, of which `blocks` are the last steps'."""
        given = self._in_own_order(records)
        seen, half = self._tally_of(records), Tally.of([record.half for record in given])
        with self._ledger_lock:
            latest, recent = self._ledger.latest, self._ledger.recent
            # Counts that come in no blocks that fit make one, which is older than any to come.
            tallies = {-1: seen}
            if recent and blocks and blocks.steps == recent.passes:
                tallies = {n: self._tally_of(block) for n, block in sorted(blocks.records.items())}
            ledger = replace(
                self._ledger,
                seen=seen,
                half=half,
                steps=steps,
                pending=self._nothing,
                interval=self._nothing,
                latest=latest and latest._replace(blocks={}),
                recent=recent and recent._replace(blocks=tallies),
            )
            self._empty_tables(commit=False)
            with self._tables_lock:
                self._queue, self._ledger = [], ledger
                self._saw_padding = {i for i, r in enumerate(given) if r.saw_padding}
                self.steps, self._step, self.changed = steps, steps, True

    def _in_own_order(self, records: Sequence[Record]) -> list[Record]:
        """Match records to the layers. Counts of inputs hold whatever a layer's outputs are."""
        by_input = {(record.layer.name, record.layer.in_features): record for record in records}
        return [by_input.get((b.layer.name, b.layer.in_features), b) for b in self._blank]

    def _tally_of(self, records: Sequence[Record]) -> Tally:
        records = self._in_own_order(records)
        wanted = self._channel_places.values()
        channels = {place: kept for place in wanted if (kept := records[place].channels)}
        return Tally.of([record.seen for record in records]).with_channels(channels)

    def _empty_tables(self, commit: bool) -> None:
        with self._tables_lock:
            self._queue.append(entry := Entry(self._step))
            self._host.empty(entry.parts.append)
            for tables in self._devices.values():
                tables.empty(entry.parts.append)
            if commit:
                entry.commits = self.steps

    def _catch_up(self, wait: bool = True) -> Ledger:
        """Add the queue to the ledger, whose lock the caller holds."""
        with self._tables_lock:
            entries = list(self._queue)
        if not wait:
            entries = list(takewhile(Entry.has_arrived, entries))
        ledger, taken = self._ledger.plus(entries), len(entries)
        self._ledger, self._queue[:taken] = ledger, ()  # no Ctrl-C can come between the two
        return ledger

    def _snapshot(self, ledger: Ledger) -> Snapshot:
        recent = ledger.recent.passes if ledger.recent and ledger.uses_recent else None
        return Snapshot(self._records(*ledger.kept()), ledger.steps, ledger.around_latest(), recent)

    def _records(self, counts: Tally, half: Tally) -> list[Record]:
        histograms = zip(self._blank, counts.histograms(), half.histograms(), strict=True)
        return [
            replace(
                blank,
                seen=seen,
                half=in_half,
                saw_padding=place in self._saw_padding,
                channels=counts.channels.get(place),
            )
            if seen or place in counts.channels
            else blank
            for place, (blank, seen, in_half) in enumerate(histograms)
        ]
