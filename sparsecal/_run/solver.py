"""Computes a run's thresholds from its histograms, uniformly or by the layers' sensitivities."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparsecal._run.histogram import EMPTY, Histogram
from sparsecal._run.layers import Target, match_target, sparsity_of
from sparsecal._run.record import Record, Settings

# Allocation goes no higher, so that a layer keeps some input however little it seems to matter.
_MAX_LAYER_SPARSITY = 0.99


def solve(records: Sequence[Record], settings: Settings) -> dict[str, float]:
    """Compute the thresholds for the target in the settings.

    Args:
        records: The layers, with their histograms and any sensitivities.
        settings: The run's settings, which must have a target.

    Returns:
        {layer name: threshold} for each observed layer. A layer that has no sensitivity gets its
        uniform threshold, whichever allocation the settings ask for.
    """
    target, observed = settings.sparsity, [record for record in records if record.observed]
    assert target is not None
    thresholds = {r.name: r.seen.threshold(sparsity_of(target, r.name)) for r in observed}
    if settings.allocate == "sensitivity":
        for sparsity, groups in _groups_by_glob(observed, target, settings.weighs_tokens):
            if groups and sparsity > 0:
                goal = _with_free_zeros(groups, sparsity) if settings.zeros_are_free else sparsity
                thresholds |= _allocate(groups, goal)
    return thresholds


@dataclass(frozen=True)
class _AllocationGroup:
    """The layers that get one sparsity: a single layer, or one projection of a block's experts.

    Attributes:
        records: The records of those layers.
        tokens: The number of tokens that reached the group.
    """

    records: list[Record]
    tokens: float

    @cached_property
    def histogram(self) -> Histogram:
        """The pooled histogram of the layers' inputs."""
        return sum((record.seen for record in self.records), EMPTY)

    @property
    def weights(self) -> int:
        """The number of the layers' weights, in proportion to which they count for the target."""
        return sum(record.layer.weights for record in self.records)

    @property
    def sensitivity(self) -> float:
        """The mean of the layers' known sensitivities, weighted by their numbers of inputs."""
        known = [record for record in self.records if record.sensitivity]
        total = sum(record.seen.count for record in known)
        return sum((record.sensitivity or 0) * (record.seen.count / total) for record in known)

    def thresholds(self, threshold: float, sparsity: float) -> dict[str, float]:
        """Return each layer's threshold, given the threshold and sparsity of the pooled inputs."""
        if len(self.records) == 1:
            return {self.records[0].name: threshold}
        return {record.name: record.seen.threshold(sparsity) for record in self.records}


def _groups_by_glob(
    observed: Sequence[Record], target: Target, weighs_tokens: bool
) -> list[tuple[float, list[_AllocationGroup]]]:
    """Return, for each glob of the target, its sparsity and the groups that must meet it together.

    The experts of a block form one group per projection. Otherwise, allocation would empty the
    experts that seldom run, since their weights count fully for the target and cost little loss.
    A group of experts takes its number of tokens from the last ordinary layer before it.
    """
    by_glob: dict[tuple[str | None, float], dict[str, _AllocationGroup]] = defaultdict(dict)
    tokens = next((record.tokens for record in observed if record.expert_group is None), 1.0)
    for record in observed:
        tokens = record.tokens if record.expert_group is None else tokens
        if record.layer.masked_by_default:
            new_group = _AllocationGroup([], tokens if weighs_tokens else 1.0)
            groups = by_glob[match_target(target, record.name)]
            groups.setdefault(record.expert_group or record.name, new_group).records.append(record)
    return [
        (sparsity, [group for group in groups.values() if group.sensitivity])
        for (_, sparsity), groups in by_glob.items()
    ]


def _with_free_zeros(groups: Sequence[_AllocationGroup], sparsity: float) -> float:
    """Return the sparsity that uniform thresholds would give these groups at a target.

    That is above the target if a group has more exact zeros than the target asks for. Were those
    zeros counted towards the target, they could meet it alone, and nothing would be masked.
    """
    surplus = [max(group.histogram.zero_fraction - sparsity, 0) for group in groups]
    return sparsity + float(np.average(surplus, weights=[group.weights for group in groups]))


def _allocate(groups: Sequence[_AllocationGroup], sparsity: float) -> dict[str, float]:
    """Find thresholds that meet a target, such that more sparsity costs the same in every group.

    Zeroing an input x adds about sensitivity * x**2 to the loss. A layer has `count` inputs, and
    counts for the target in proportion to its `weights`. So the marginal costs are equal when

        threshold = c * sqrt(weights / (count * sensitivity))
                  = c * sqrt(out_features / (tokens * sensitivity))

    with the same c for all groups. Bisection finds the smallest c that meets the target.
    """
    # Token counts are taken relative to the largest, so that equal counts cancel exactly.
    most = max(group.tokens for group in groups)
    scales = [
        math.sqrt(group.records[0].layer.out_features / (group.tokens / most * group.sensitivity))
        for group in groups
    ]
    weights = np.array([group.weights for group in groups], float)
    # For each group, these are the bin edges that may become its threshold, and their sparsities.
    candidates = []
    for histogram in (group.histogram for group in groups):
        highest = histogram.threshold(max(sparsity, _MAX_LAYER_SPARSITY))
        edges = histogram.edges[histogram.edges <= highest].astype(float)
        below = (np.cumsum(histogram.counts) - histogram.counts)[: len(edges)]
        candidates.append((edges, np.maximum(below, histogram.zeros_at(0)) / histogram.count))

    def choose(c: float) -> Iterator[tuple[float, float]]:
        """Yield the threshold and the sparsity of each group, for one value of c."""
        for (edges, sparsities), scale in zip(candidates, scales, strict=True):
            index = min(int(edges.searchsorted(c * scale)), len(edges) - 1)
            yield float(edges[index]), float(sparsities[index])

    # These are bounds on the logarithm of c.
    low, high = -200.0, 200.0
    for _ in range(32):
        middle = (low + high) / 2
        achieved = np.average([value for _, value in choose(math.exp(middle))], weights=weights)
        low, high = (middle, high) if achieved < sparsity else (low, middle)
    thresholds: dict[str, float] = {}
    for group, chosen in zip(groups, choose(math.exp(high)), strict=True):
        thresholds |= group.thresholds(*chosen)
    return thresholds
