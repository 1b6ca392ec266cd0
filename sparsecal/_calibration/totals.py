"""All that an observer has counted, and the parts of it that came from the last steps.

Histograms only grow, so the histogram of a span of steps is the difference between its two ends.
Max values and channel statistics cannot be subtracted, so each span collects its own.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from sparsecal._jit.compiling import kernel
from sparsecal._run.channels import ChannelStats
from sparsecal._run.histogram import EMPTY, Histogram

Histograms = Sequence[Histogram]  # one for each layer


def add_histograms(first: Histograms, second: Histograms) -> Histograms:
    return list(map(add, first, second))


def subtract_histograms(later: Histograms, earlier: Histograms) -> Histograms:
    return list(map(subtract, later, earlier))


def subtract(later: Histogram, earlier: Histogram) -> Histogram:
    """Return what a histogram has gained since an `earlier` state of it. Its max stays."""
    if not earlier or later is earlier:
        return EMPTY if earlier else later
    keys, counts = np.empty_like(later.keys), np.empty_like(later.counts)
    size = _subtract_bins(later.keys, later.counts, earlier.keys, earlier.counts, keys, counts)
    return Histogram(keys[:size], counts[:size], later.max, later.nonfinite - earlier.nonfinite)


@kernel
def _subtract_bins(
    later_keys: np.ndarray,
    later_counts: np.ndarray,
    earlier_keys: np.ndarray,
    earlier_counts: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
) -> int:
    """List the bins that have gained, and return how many. numpy would take ten times as long."""
    size = earlier = 0
    for later in range(len(later_keys)):
        keys[size], counts[size] = later_keys[later], later_counts[later]
        if earlier < len(earlier_keys) and earlier_keys[earlier] == later_keys[later]:
            counts[size] -= earlier_counts[earlier]
            earlier += 1
        size += counts[size] != 0
    return size


def in_first_half(step: int) -> bool:
    """Say which half of the data a step belongs to. The two halves show if there is enough data.

    Steps 0, 2, 4-5, 8-11, 16-23 and so on make the first half. The tables must be read at each
    change of half, and with spans that double in length there are few such changes.
    """
    return step == 0 or (step > 1 and bin(step)[3] == "0")


@dataclass(frozen=True)
class Extras:
    """The max values and the channel statistics of a span of steps."""

    maxima: np.ndarray  # [layers]
    channels: Mapping[int, ChannelStats] = field(default_factory=dict)  # by the layer's index

    def __add__(self, other: "Extras") -> "Extras":
        shared = self.channels.keys() & other.channels.keys()
        sums = {index: self.channels[index] + other.channels[index] for index in shared}
        channels = {**self.channels, **other.channels, **sums}
        return Extras(np.maximum(self.maxima, other.maxima), channels)


class Statistics(NamedTuple):
    """All that is known about a span of steps. The histograms' own max values mean nothing."""

    histograms: Histograms
    extras: Extras


class WindowBlock(NamedTuple):
    """Some consecutive steps of a window."""

    number: int
    start: Histograms  # of all the steps before this block
    extras: Extras


class RecentWindow(NamedTuple):
    """The last `steps` steps, in `size` blocks. A new block pushes out the oldest."""

    steps: int
    size: int
    blocks: tuple[WindowBlock, ...] = ()

    def block_of(self, step: int) -> int:
        return step * self.size // self.steps

    def extended(self, step: int, before: Histograms, extras: Extras) -> "RecentWindow":
        """Add what was counted in a step, given the histograms from before that."""
        blocks, newest = self.blocks, WindowBlock(self.block_of(step), before, extras)
        if blocks and blocks[-1].number == newest.number:
            blocks, newest = blocks[:-1], blocks[-1]._replace(extras=blocks[-1].extras + extras)
        return self._replace(blocks=(*blocks, newest)[-self.size :])

    def by_block(self, now: Histograms) -> dict[int, Statistics]:
        ends = [*(block.start for block in self.blocks[1:]), now]
        return {
            block.number: Statistics(subtract_histograms(end, block.start), block.extras)
            for block, end in zip(self.blocks, ends, strict=False)
        }

    def restored(self, now: Histograms, blocks: Mapping[int, Statistics]) -> "RecentWindow":
        """Return the window whose `by_block(now)` gives these blocks."""
        restored: list[WindowBlock] = []
        for number in sorted(blocks, reverse=True):
            now = subtract_histograms(now, blocks[number].histograms)
            restored.insert(0, WindowBlock(number, now, blocks[number].extras))
        return self._replace(blocks=tuple(restored))


@dataclass(frozen=True)
class Totals:
    """It is replaced whole and never changed, so Ctrl-C cannot corrupt it."""

    steps: int
    by_source: Mapping[Hashable, Histograms]  # of each device's tables, and of a restored state
    all: Statistics
    half: Histograms  # of the spans of the first half that have ended
    half_start: Histograms | None = None  # where such a span began, if one is under way
    latest: RecentWindow | None = None  # the last few steps, on which drift is measured
    recent: RecentWindow | None = None  # the steps that the thresholds may follow

    def period_of(self, step: int) -> tuple[int, ...]:
        """Return a key that changes between two steps only if the tables must be read there."""
        blocks = (window.block_of(step) for window in (self.latest, self.recent) if window)
        return in_first_half(step), *blocks

    def advanced(self, step: int, readings: Mapping[Hashable, Statistics]) -> "Totals":
        """Take in each device's histograms so far, and its extras since its last reading."""
        if not readings:
            return self
        before, half, half_start = self.all.histograms, self.half, self.half_start
        by_source = {**self.by_source, **{key: new.histograms for key, new in readings.items()}}
        extras = reduce(add, (reading.extras for reading in readings.values()))
        if in_first_half(step):
            half_start = half_start or before
        else:
            half, half_start = self.first_half(), None
        return Totals(
            self.steps,
            by_source,
            Statistics(reduce(add_histograms, by_source.values()), self.all.extras + extras),
            half,
            half_start,
            self.latest and self.latest.extended(step, before, replace(extras, channels={})),
            self.recent and self.recent.extended(step, before, extras),
        )

    def first_half(self) -> Histograms:
        if self.half_start is None:
            return self.half
        return add_histograms(self.half, subtract_histograms(self.all.histograms, self.half_start))

    def in_window(self, window: RecentWindow) -> Statistics:
        if not window.blocks:
            return self.all  # Nothing has been counted.
        histograms = subtract_histograms(self.all.histograms, window.blocks[0].start)
        return Statistics(histograms, reduce(add, (block.extras for block in window.blocks)))

    def half_of_window(self, window: RecentWindow) -> Histograms:
        blocks = window.by_block(self.all.histograms).items()
        every_other: Iterable[Histograms] = (b.histograms for n, b in blocks if n % 2 == 0)
        return reduce(add_histograms, every_other, [EMPTY] * len(self.half))
