"""Adds up what is taken out of the live tables: all of it, and that of the last passes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from sparsecal._calibration.tables import Download
from sparsecal._calibration.tally import Tally


def in_first_half(step: int) -> bool:
    """Which half of the batches a step belongs to.

    Steps 0, 2, 4-5, 8-11, 16-23 and so on make the first half. Each change of half costs a
    commit, and with runs that double in length there are few of them.
    """
    return step == 0 or (step > 1 and bin(step)[3] == "0")


@dataclass
class Entry:
    """All that the live tables held at one moment."""

    step: int  # a step that it was counted in. Its others belong to the same half and blocks
    parts: list[Tally | Download] = field(default_factory=list)
    commits: int | None = None  # if it ends on a whole batch, the number of steps so far

    def has_arrived(self) -> bool:
        return all(isinstance(part, Tally) or part.has_arrived() for part in self.parts)

    def tallies(self) -> Iterator[Tally]:
        """Waits for those that a device is still sending."""
        for part in self.parts:
            yield from [part] if isinstance(part, Tally) else part.wait()


class Window(NamedTuple):
    """The counts of the last `passes`, in `size` blocks. A new block pushes out the oldest."""

    passes: int
    size: int
    blocks: Mapping[int, Tally] = {}  # by their numbers, from the oldest

    def block_of(self, step: int) -> int:
        return step * self.size // self.passes

    def plus(self, step: int, counts: Tally) -> "Window":
        number = self.block_of(step)
        own = self.blocks[number] + counts if number in self.blocks else counts
        newest = list({**self.blocks, number: own}.items())[-self.size :]
        return self._replace(blocks=dict(newest))


@dataclass(frozen=True)
class Ledger:
    """The totals so far. It is replaced whole, never changed, so Ctrl-C cannot corrupt it."""

    seen: Tally  # up to the last commit
    half: Tally  # the part of `seen` from the first half of the batches
    steps: int  # up to the last commit
    pending: Tally  # since the last commit
    interval: Tally  # since the last line of history
    # The last few passes. Each block is a snapshot of `seen` from when that block began.
    latest: Window | None = None
    recent: Window | None = None  # each block holds its own counts
    uses_recent: bool = False  # the thresholds come from `recent`, and not from `seen`

    def destination_of(self, step: int) -> tuple[int, ...]:
        """Steps with the same destination can share an entry."""
        blocks = (window.block_of(step) for window in (self.latest, self.recent) if window)
        return in_first_half(step), *blocks

    def plus(self, entries: Sequence[Entry]) -> "Ledger":
        """Neighbouring entries are added to each other first, to merge each total less often."""
        end = max((i for i, each in enumerate(entries, 1) if each.commits is not None), default=0)
        ledger = self
        for _, alike in groupby(entries[:end], lambda entry: self.destination_of(entry.step)):
            first, *others = alike
            ledger = ledger._with_pending([first, *others])._committed(first.step)
        steps = entries[end - 1].commits if end else self.steps
        assert steps is not None
        return replace(ledger._with_pending(entries[end:]), steps=steps)

    def kept(self) -> tuple[Tally, Tally]:
        """The counts that thresholds come from, and about half of them."""
        if self.recent is None or not self.uses_recent:
            return self.seen, self.half
        half = self._sum(each for number, each in self.recent.blocks.items() if number % 2 == 0)
        return half + self._sum(each for n, each in self.recent.blocks.items() if n % 2), half

    def around_latest(self) -> tuple[Tally, Tally]:
        """All counts before the last few passes, and after them."""
        return next(iter(self.latest.blocks.values() if self.latest else ()), self.seen), self.seen

    def _with_pending(self, entries: Sequence[Entry]) -> "Ledger":
        fresh = self._sum(tally for entry in entries for tally in entry.tallies())
        interval = self.interval + fresh.with_channels({})
        return replace(self, pending=self.pending + fresh, interval=interval)

    def _committed(self, step: int) -> "Ledger":
        counts, latest, recent = self.pending, self.latest, self.recent
        if not counts:
            return self
        if latest and latest.block_of(step) not in latest.blocks:
            latest = latest.plus(step, self.seen.with_channels({}))
        is_in_half = in_first_half(step) and not self.uses_recent
        return replace(
            self,
            seen=self.seen + counts,
            half=self.half + counts.with_channels({}) if is_in_half else self.half,
            pending=self._sum(()),
            latest=latest,
            recent=recent and recent.plus(step, counts),
        )

    def _sum(self, tallies: Iterable[Tally]) -> Tally:
        return sum(tallies, Tally.empty(len(self.seen.ends)))
