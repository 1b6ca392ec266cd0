"""The running totals of an observer, and the parts of those totals that came from some steps.

Thresholds come from all steps, or from the `recent` window of last steps. Two more parts are kept
to check them. A short window of the very last steps shows drift, and one half of the data shows,
beside the other half, whether there is enough data.

Histograms only grow, so the histogram of a span of steps is the difference between the histograms
at the two ends of the span. Max values and channel statistics cannot be subtracted, so each span
collects its own, as `Extras`.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from sparsecal._jit.compiling import kernel
from sparsecal._run.channels import ChannelStats
from sparsecal._run.histogram import EMPTY, Histogram

# A histogram for each layer, in the observer's order.
Histograms = Sequence[Histogram]


def add_histograms(first: Histograms, second: Histograms) -> Histograms:
    return list(map(add, first, second))


def subtract_histograms(later: Histograms, earlier: Histograms) -> Histograms:
    return list(map(subtract, later, earlier))


def subtract(later: Histogram, earlier: Histogram) -> Histogram:
    """Return what a histogram has gained since an earlier state. The result keeps the later max."""
    if not earlier:
        return later
    if later is earlier:
        return EMPTY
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
    """Write the bins that have grown into `keys` and `counts`, and return how many there are.

    Both lists of keys ascend, and every earlier key is among the later ones, so one loop matches
    them. numpy would take ten times as long.
    """
    size = earlier = 0
    for later in range(len(later_keys)):
        keys[size], counts[size] = later_keys[later], later_counts[later]
        if earlier < len(earlier_keys) and earlier_keys[earlier] == later_keys[later]:
            counts[size] -= earlier_counts[earlier]
            earlier += 1
        # A bin that has not grown is overwritten by the next one. This needs no branch.
        size += counts[size] != 0
    return size


def in_first_half(step: int) -> bool:
    """Return whether a step belongs to the first of the two halves of the data.

    Steps 0, 2, 4-5, 8-11, 16-23 and so on make the first half: their second binary digit is 0. The
    tables must be read at each change of half, and spans that double in length make few changes.
    """
    return step == 0 or (step > 1 and f"{step:b}"[1] == "0")


@dataclass(frozen=True)
class Extras:
    """The statistics of a span of steps other than its histograms. Adding two joins their spans.

    Attributes:
        maxima: [layers]. The largest finite magnitude that each layer saw.
        channels: The statistics of the input channels, by the index of each layer that has any.
    """

    maxima: np.ndarray
    channels: Mapping[int, ChannelStats] = field(default_factory=dict)

    def __add__(self, other: "Extras") -> "Extras":
        in_both = self.channels.keys() & other.channels.keys()
        sums = {index: self.channels[index] + other.channels[index] for index in in_both}
        channels = {**self.channels, **other.channels, **sums}
        return Extras(np.maximum(self.maxima, other.maxima), channels)


class Statistics(NamedTuple):
    """All statistics of a span of steps. The max values are in `extras`, not in the histograms."""

    histograms: Histograms
    extras: Extras


class WindowBlock(NamedTuple):
    """Some consecutive steps of a window.

    Attributes:
        number: The block's position among all blocks since step 0.
        start: The histograms of all steps before this block.
        extras: The extras of this block's own steps.
    """

    number: int
    start: Histograms
    extras: Extras


class RecentWindow(NamedTuple):
    """A sliding window over the last steps, which moves one block of steps at a time.

    Attributes:
        steps: The length of the window when all of its blocks are full.
        max_blocks: How many blocks it holds. One more pushes out the oldest.
        blocks: The blocks, from the oldest to the newest.
    """

    steps: int
    max_blocks: int
    blocks: tuple[WindowBlock, ...] = ()

    def block_of(self, step: int) -> int:
        """Return the number of the block that a step belongs to."""
        return step * self.max_blocks // self.steps

    def extended(self, step: int, before: Histograms, extras: Extras) -> "RecentWindow":
        """Return the window with one more reading.

        Args:
            step: Any one of the steps that the reading adds.
            before: The histograms of all steps up to the previous reading.
            extras: The extras of the steps since the previous reading.
        """
        blocks, newest = self.blocks, WindowBlock(self.block_of(step), before, extras)
        if blocks and blocks[-1].number == newest.number:
            blocks, newest = blocks[:-1], blocks[-1]._replace(extras=blocks[-1].extras + extras)
        return self._replace(blocks=(*blocks, newest)[-self.max_blocks :])

    def by_block(self, total: Histograms) -> dict[int, Statistics]:
        """Return each block's own statistics by its number, given the histograms of all steps."""
        ends = [*(block.start for block in self.blocks[1:]), total]
        return {
            block.number: Statistics(subtract_histograms(end, block.start), block.extras)
            for block, end in zip(self.blocks, ends, strict=False)
        }

    def restored(self, total: Histograms, by_block: Mapping[int, Statistics]) -> "RecentWindow":
        """Return the window for which `by_block(total)` gives these statistics."""
        start, blocks = total, []
        for number in sorted(by_block, reverse=True):
            start = subtract_histograms(start, by_block[number].histograms)
            blocks.append(WindowBlock(number, start, by_block[number].extras))
        return self._replace(blocks=tuple(reversed(blocks)))


@dataclass(frozen=True)
class Totals:
    """All that an observer has read from its tables.

    The observer replaces this object whole and never changes it, so Ctrl-C cannot corrupt it.

    Attributes:
        steps: The number of steps as of the last reading between two batches.
        by_source: The latest histograms of each device, and those of any restored checkpoint.
        all: The statistics of all steps. Its histograms are the sum of `by_source`.
        half: The histograms of the first half of the data, without any span that is under way.
        half_start: If a span of the first half is under way, the histograms of all steps before it.
        drift: The window of the last few steps, on which drift is measured.
        recent: The window of steps that the thresholds come from if the model is training.
    """

    steps: int
    by_source: Mapping[Hashable, Histograms]
    all: Statistics
    half: Histograms
    half_start: Histograms | None = None
    drift: RecentWindow | None = None
    recent: RecentWindow | None = None

    def period_of(self, step: int) -> tuple[int, ...]:
        """Return a step's half and blocks. The tables must be read wherever one of them changes."""
        blocks = (window.block_of(step) for window in (self.drift, self.recent) if window)
        return in_first_half(step), *blocks

    def with_reading(self, step: int, by_device: Mapping[Hashable, Statistics]) -> "Totals":
        """Return the totals after one more reading of the tables.

        Args:
            step: Any one of the steps since the previous reading.
            by_device: For each device with new counts, its histograms of all steps so far, and its
                extras since its previous reading.
        """
        if not by_device:
            return self
        before = self.all.histograms
        by_source = {**self.by_source, **{key: new.histograms for key, new in by_device.items()}}
        extras = reduce(add, (new.extras for new in by_device.values()))
        overall = Statistics(reduce(add_histograms, by_source.values()), self.all.extras + extras)
        if in_first_half(step):
            half, half_start = self.half, before if self.half_start is None else self.half_start
        else:
            half, half_start = self.first_half(), None
        # Measuring drift needs no channel statistics, so its window does not add them up.
        drift = self.drift.extended(step, before, Extras(extras.maxima)) if self.drift else None
        recent = self.recent.extended(step, before, extras) if self.recent else None
        return Totals(self.steps, by_source, overall, half, half_start, drift, recent)

    @property
    def drift_span(self) -> tuple[Histograms, Histograms]:
        """The histograms of all steps before the drift window, and those of all steps so far."""
        total = self.all.histograms
        return self.drift.blocks[0].start if self.drift and self.drift.blocks else total, total

    def first_half(self) -> Histograms:
        """Return the histograms of the first half of the data."""
        if self.half_start is None:
            return self.half
        return add_histograms(self.half, subtract_histograms(self.all.histograms, self.half_start))

    def in_window(self, window: RecentWindow) -> Statistics:
        """Return the statistics of the steps in a window."""
        if not window.blocks:
            return self.all  # Nothing has been counted.
        histograms = subtract_histograms(self.all.histograms, window.blocks[0].start)
        return Statistics(histograms, reduce(add, (block.extras for block in window.blocks)))

    def half_of_window(self, window: RecentWindow) -> Histograms:
        """Return the histograms of every other block, which make about half of a window."""
        blocks = window.by_block(self.all.histograms).items()
        even: Iterable[Histograms] = (block.histograms for n, block in blocks if n % 2 == 0)
        return reduce(add_histograms, even, [EMPTY] * len(self.half))
