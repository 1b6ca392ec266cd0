"""Counts a model's inputs as they pass, and turns the counts into records."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count as count_up
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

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
from sparsecal._run.record import Record

_BACKLOG = 3  # entries that may wait for a reader, before a commit adds them up itself
# The passes that `latest` covers, in two blocks. A block ends with a commit, which on a GPU copies
# every table, so there the blocks are longer.
_LATEST_ON_CPU, _LATEST_ON_DEVICE = 16, 64
_RECENT_BLOCKS = 8  # so a window of N passes holds over seven eighths of them, and no older one


class _Counter(Visitor):
    """Hands one site's inputs to the recorder."""

    def __init__(self, places: Places, recorder: "Recorder") -> None:
        self._places, self._recorder = places, recorder
        self._handle = register(self)

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        if torch.compiler.is_compiling():
            observe(self._handle, x.detach(), row_groups(rows), rows.unmatched)
        else:
            self._recorder.add(self._places, x, row_groups(rows), rows.unmatched)
        return x

    def add(self, x: Tensor, group: Tensor | None, unmatched: bool) -> None:
        self._recorder.add(self._places, x, group, unmatched)


class Snapshot(NamedTuple):
    records: list[Record]
    steps: int
    around_latest: tuple[Tally, Tally]  # all counts before the last few passes, and after them
    recent: Mapping[int, Tally]  # the blocks that the records are the sum of, if they have a window


class Recorder:
    """The counts of one pass over the data.

    Hooks add to live tables. Emptying those makes an entry in a queue, and never waits for a
    device. Whoever reads the counts adds the queue to the ledger, and does any waiting.

    A commit marks all counts so far as whole batches. A caller that commits only between batches
    can save a state that can be resumed, while `everything` still follows a slow batch as it runs.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        skipped: Mapping[str, str],
        count_as: torch.dtype | None = None,
    ) -> None:
        self.count_as = count_as
        self.steps = 0
        self.pauses = 0
        self.changed = False
        self.on_input: Callable[[Places], None] | None = None  # called before each is counted
        self._step = 0  # the one that the tables are counting for
        self.counters: dict[Site, _Counter] = {}
        self._blank: list[Record] = []  # one for each layer, with no counts
        for site in sites:
            numbered = enumerate(site.layers, len(self._blank))
            places = tuple(-1 if layer.name in skipped else place for place, layer in numbered)
            if not site.obstacle and any(place >= 0 for place in places):
                self.counters[site] = _Counter(places, self)
            self._blank += [
                Record(layer, skipped=skipped.get(layer.name), obstacle=site.obstacle)
                for layer in site.layers
            ]
        self._saw_padding: set[int] = set()
        self._host = HostTables(len(self._blank))
        self._devices: dict[torch.device, DeviceTables] = {}
        self._queue: list[Entry] = []
        self._nothing = nothing = Tally.empty(len(self._blank))
        self._ledger = Ledger(nothing, nothing, 0, nothing, nothing)
        # Hooks take only the first lock, and no one waits for a device while holding it.
        self._tables_lock, self._ledger_lock = threading.Lock(), threading.Lock()
        self._pid = os.getpid()
        self._handle = register(self)

    def keep_windows(self, recent: int | None) -> None:
        """Keep the last few passes apart too, and with `recent` only about that many in all."""
        on_cpu = all(site.device.type == "cpu" for site in self.counters)
        few = _LATEST_ON_CPU if on_cpu else _LATEST_ON_DEVICE
        latest = Window(min(few, recent or few), min(2, recent or 2))
        window = Window(recent, min(recent, _RECENT_BLOCKS)) if recent else None
        self._ledger = replace(self._ledger, latest=latest, recent=window)

    @property
    def on_cpu(self) -> bool:
        """Whether the counts can be read without waiting for a device."""
        return not self._devices

    def in_own_process(self) -> bool:
        return os.getpid() == self._pid

    def is_counting(self) -> bool:
        # A forked child must not touch a lock: some thread of the parent may have held it.
        return not self.pauses and not in_backward() and os.getpid() == self._pid

    def add(self, places: Places, x: Tensor, group: Tensor | None, unmatched: bool) -> None:
        """Count the input of one site."""
        if not self.is_counting() or x.numel() == 0 or x.is_meta:
            return
        if self.on_input:
            self.on_input(places)
        if type(x) is not Tensor or x.dtype not in LAYOUTS or x.is_nested:
            x = countable(x)
        if self.count_as is not None:
            x = x.detach().to(self.count_as)
        count = None
        if not x.is_cpu and (count := choose_count(device := x.device, x.dtype)) is None:
            x, group = x.detach().cpu(), None if group is None else group.cpu()
        with self._tables_lock:
            if count is None:
                self._host.add(places, x, group)
            else:
                if device not in self._devices:
                    self._devices[device] = DeviceTables(len(self._blank), device)
                self._devices[device].add(places, x, group, count)
            if unmatched:
                self._saw_padding.update(places)
        self.changed = True

    def step(self) -> None:
        """One call of the model has ended."""
        if torch.compiler.is_compiling():
            step(self._handle)
        else:
            self.on_step()

    def on_step(self) -> None:
        if self.is_counting():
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

    def restore(
        self,
        records: Sequence[Record],
        steps: int,
        blocks: Mapping[int, Sequence[Record]] | None = None,
    ) -> None:
        """Replace all counts with those of `records`, which are the sum of any `blocks`."""
        given = self._in_own_order(records)
        seen, half = Tally.of([r.seen for r in given]), Tally.of([r.half for r in given])
        # Counts that come in no blocks make one, which is older than any to come.
        tallies = {
            number: Tally.of([record.seen for record in self._in_own_order(block)])
            for number, block in (blocks or {-1: records}).items()
        }
        with self._ledger_lock:
            latest = self._ledger.latest and self._ledger.latest._replace(blocks={})
            recent = self._ledger.recent and self._ledger.recent._replace(blocks=tallies)
            ledger = Ledger(seen, half, steps, self._nothing, self._nothing, latest, recent)
            self._empty_tables(commit=False)
            with self._tables_lock:
                self._queue, self._ledger = [], ledger
                self._saw_padding = {i for i, r in enumerate(given) if r.saw_padding}
                self.steps, self._step, self.changed = steps, steps, True

    def _in_own_order(self, records: Sequence[Record]) -> list[Record]:
        by_name = {record.layer.name: record for record in records}
        return [by_name.get(own.layer.name, own) for own in self._blank]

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
        counts = zip(self._blank, *(each.histograms() for each in ledger.kept()), strict=True)
        records = [
            replace(blank, seen=seen, half=half, saw_padding=place in self._saw_padding)
            if seen
            else blank
            for place, (blank, seen, half) in enumerate(counts)
        ]
        blocks = ledger.recent.blocks if ledger.recent else {}
        return Snapshot(records, ledger.steps, ledger.around_latest(), blocks)


# Compiled graphs cannot hold a Python object, so they find theirs by number.
_LIVE: WeakValueDictionary[int, Any] = WeakValueDictionary()
_NUMBERS = count_up()


def register(target: object) -> Tensor:
    """The handle by which the operators below find the target, for as long as it lives."""
    _LIVE[number := next(_NUMBERS)] = target
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


# A compiler would drop a call that returns nothing, unless it is told that the handle changes.
@torch.library.custom_op(
    "sparsecal::observe", mutates_args=("handle",), tags=(torch.Tag.cudagraph_unsafe,)
)
def observe(handle: Tensor, x: Tensor, group: Tensor | None, unmatched: bool) -> None:
    if (counter := _LIVE.get(int(handle))) is not None:
        counter.add(x, group, unmatched)


@torch.library.custom_op(
    "sparsecal::step", mutates_args=("handle",), tags=(torch.Tag.cudagraph_unsafe,)
)
def step(handle: Tensor) -> None:
    if (recorder := _LIVE.get(int(handle))) is not None:
        recorder.on_step()
