"""Solves the histograms of a run for its thresholds, uniformly or by sensitivity."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparsecal._run.histogram import EMPTY, Histogram
from sparsecal._run.layers import (
    match,
    sparsity_of,
)
from sparsecal._run.record import Record, Settings

_MOST_SPARSE = 0.99  # however little a layer seems to matter, it keeps some input


def solve(records: Sequence[Record], settings: Settings) -> dict[str, float]:
    target, observed = settings.sparsity, [record for record in records if record.observed]
    assert target is not None
    thresholds = {
        r.layer.name: r.seen.threshold(sparsity_of(target, r.layer.name)) for r in observed
    }
    if settings.allocate == "sensitivity":
        for sparsity, shares in _shares(observed, settings):
            if shares and sparsity > 0:
                thresholds |= _by_sensitivity(shares, sparsity)
    return thresholds


@dataclass(frozen=True)
class _Share:
    """What allocation gives one sparsity to: a layer, or one product of a bank of experts."""

    records: list[Record]
    tokens: float

    @cached_property
    def seen(self) -> Histogram:
        return sum((record.seen for record in self.records), EMPTY)

    @property
    def sensitivity(self) -> float:
        known = [record for record in self.records if record.sensitivity]
        total = sum(record.seen.count for record in known)
        return sum((r.sensitivity or 0) * (r.seen.count / total) for r in known)

    def thresholds(self, threshold: float, sparsity: float) -> dict[str, float]:
        """Each layer's threshold, from the threshold and the sparsity of their pooled inputs."""
        if len(self.records) == 1:
            return {self.records[0].layer.name: threshold}
        return {record.layer.name: record.seen.threshold(sparsity) for record in self.records}


def _shares(observed: Sequence[Record], settings: Settings) -> list[tuple[float, list[_Share]]]:
    """For each glob of the target: its sparsity, and the shares that meet it together.

    The experts of a bank are one share, so that those that seldom run are not emptied for the
    sake of their weight count. A bank takes the token count of the layer before it.
    """
    assert settings.sparsity is not None
    found: dict[tuple[str | None, float], dict[str, _Share]] = defaultdict(dict)
    tokens = next((record.tokens for record in observed if record.expert_group is None), 1.0)
    for record in observed:
        tokens = record.tokens if record.expert_group is None else tokens
        if record.layer.masked_by_default:
            new = _Share([], tokens if settings.weighs_tokens else 1.0)
            shares = found[match(settings.sparsity, record.layer.name)]
            shares.setdefault(record.expert_group or record.layer.name, new).records.append(record)
    return [
        (sparsity, [share for share in shares.values() if share.sensitivity])
        for (_, sparsity), shares in found.items()
    ]


def _by_sensitivity(shares: Sequence[_Share], sparsity: float) -> dict[str, float]:
    """Meet the target so that one more point of it costs the same loss in every layer.

    Zeroing an input x costs about sensitivity * x**2. A layer has `count` inputs and counts for
    the target by its `weights`, so the costs are level when threshold = c * sqrt(weights /
    (count * sensitivity)), which is c * sqrt(out_features / (tokens * sensitivity)).
    That leaves the one number c to find.
    """
    most = max(share.tokens for share in shares)  # so that equal counts cancel exactly
    scales = [
        math.sqrt(share.records[0].layer.out_features / (share.tokens / most * share.sensitivity))
        for share in shares
    ]
    weights = np.array([sum(r.layer.weights for r in share.records) for share in shares], float)
    # Per share: the thresholds on offer, and the sparsity that each gives.
    offers = []
    for share in shares:
        seen = share.seen
        edges = seen.edges[seen.edges <= seen.threshold(max(sparsity, _MOST_SPARSE))]
        below = (np.cumsum(seen.counts) - seen.counts)[: len(edges)]
        offers.append((edges.astype(float), np.maximum(below, seen.zeros_at(0)) / seen.count))

    def choose(c: float) -> list[tuple[float, float]]:
        places = (
            min(int(edges.searchsorted(c * scale)), len(edges) - 1)
            for (edges, _), scale in zip(offers, scales, strict=True)
        )
        return [(float(e[i]), float(s[i])) for (e, s), i in zip(offers, places, strict=True)]

    low, high = -200.0, 200.0  # log c
    for _ in range(32):
        middle = (low + high) / 2
        achieved = np.average([each[1] for each in choose(math.exp(middle))], weights=weights)
        low, high = (middle, high) if achieved < sparsity else (low, middle)
    thresholds: dict[str, float] = {}
    for share, chosen in zip(shares, choose(math.exp(high)), strict=True):
        thresholds |= share.thresholds(*chosen)
    return thresholds
