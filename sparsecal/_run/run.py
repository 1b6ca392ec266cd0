"""A run, the inner type behind the public `Result`, and solving its counts for thresholds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sparsecal._errors import InputError, warn
from sparsecal._run.histogram import EMPTY, Histogram
from sparsecal._run.history import History
from sparsecal._run.layers import (
    Layer,
    Patterns,
    Shares,
    Sparsity,
    Target,
    as_patterns,
    check_target,
    match,
    mean_shares,
    skip_reasons,
    sparsity_of,
    warn_of_unused_globs,
)
from sparsecal._run.record import Allocation, Record, Settings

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
    tokens = next((record.tokens for record in observed if record.bank is None), 1.0)
    for record in observed:
        tokens = record.tokens if record.bank is None else tokens
        if record.layer.masked_by_default:
            new = _Share([], tokens if settings.weighs_tokens else 1.0)
            shares = found[match(settings.sparsity, record.layer.name)]
            shares.setdefault(record.bank or record.layer.name, new).records.append(record)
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


def weighted_mean(values: Mapping[Layer, float], settings: Settings) -> float | None:
    """Average a value over the layers that the run masks, weighted by their numbers of weights."""
    layers = list(filter(settings.masks, values)) or list(values)
    weights = sum(layer.weights for layer in layers)
    return sum(values[layer] * layer.weights for layer in layers) / weights if weights else None


def model_wide_sparsity(
    records: Sequence[Record], thresholds: Mapping[str, float], settings: Settings
) -> Shares | None:
    """Of the layers that the run masks by default."""
    known = {
        r.layer: (threshold, share)
        for r in records
        if (threshold := thresholds.get(r.layer.name)) is not None
        and (share := r.sparsity_at(threshold)) is not None
    }
    masked = {layer: each for layer, each in known.items() if settings.masks(layer)} or known
    dense = (r.layer for r in records if r.skipped or r.obstacle)
    return mean_shares(masked, dense) if masked else None


@dataclass(frozen=True, eq=False)
class Run:
    """A record for each layer, in model order, and the settings that they were counted under."""

    records: tuple[Record, ...]
    settings: Settings
    history: History = field(default_factory=History)
    folder: Path | None = None  # where it was loaded from, which is where its scores are kept
    export: Mapping[str, Any] | None = None  # if it stands for an exported model: its settings

    @cached_property
    def thresholds(self) -> dict[str, float]:
        stated = ((record.layer.name, record.stated_threshold) for record in self.records)
        found = {name: value for name, value in stated if value is not None}
        if found or self.settings.sparsity is None:
            return found
        return solve(self.records, self.settings)

    @property
    def has_older_counts(self) -> bool:
        """Whether its thresholds were solved from counts that came too late to be saved."""
        is_stated = any(record.stated_threshold is not None for record in self.records)
        return is_stated and self.settings.sparsity is not None

    @cached_property
    def max_values(self) -> dict[str, float]:
        return {r.layer.name: r.max for r in self.records if r.max is not None}

    @cached_property
    def gaps(self) -> dict[str, float]:
        """`Record.gap` of each layer that has one, at the sparsity that its threshold gives."""
        found = {
            r.layer.name: r.gap(min(r.seen.sparsity_at(self.thresholds[r.layer.name]), 0.999999))
            for r in self.records
            if r.seen.count and r.layer.name in self.thresholds
        }
        return {name: gap for name, gap in found.items() if gap is not None}

    @property
    def mean_gap(self) -> float | None:
        return sum(self.gaps.values()) / len(self.gaps) if self.gaps else None

    @property
    def achieved_sparsity(self) -> float | None:
        return self._shares.masked if self._shares else None

    @property
    def overall_sparsity(self) -> float | None:
        return self._shares.overall if self._shares else None

    @property
    def zero_fraction(self) -> float | None:
        """The fraction of inputs that are exactly zero, over the whole model."""
        fractions = {r.layer: r.seen.zero_fraction for r in self.records if r.seen.count}
        return weighted_mean(fractions, self.settings)

    @cached_property
    def _shares(self) -> Shares | None:
        return model_wide_sparsity(self.records, self.thresholds, self.settings)

    @property
    def coverage(self) -> float | None:
        total = sum(record.layer.weights for record in self.records)
        return sum(r.layer.weights for r in self.records if r.observed) / total if total else None

    def with_records(self, records: Iterable[Record]) -> "Run":
        return Run(tuple(records), self.settings, self.history)

    def noting(self, **settings: Any) -> "Run":
        """The same run with these settings changed, none of which may move a threshold."""
        noted = replace(self, settings=replace(self.settings, **settings))
        vars(noted)["thresholds"] = self.thresholds  # spares solving again
        return noted

    def with_sparsity(self, sparsity: Sparsity | Target) -> "Run":
        """This very run at its own target, and `retargeted` at any other."""
        if check_target(sparsity) == self.settings.sparsity:
            return self
        warn_of_unused_globs(check_target(sparsity), [r.layer.name for r in self.records])
        return self.retargeted(sparsity, self.settings.allocate)

    def retargeted(self, sparsity: Sparsity | Target, allocate: Allocation) -> "Run":
        """The same counts, solved again. The learned bias and the history fit the old target."""
        records = self.counts_to("give another sparsity")
        old, sparsity = self.settings, check_target(sparsity)
        settings = replace(old, sparsity=sparsity, allocate=allocate, exact=False, correct=False)
        settings = replace(settings, error_over_uniform=None, drifted_to=None)
        if settings.refine:
            masked_at = old.sparsity if old.refined_for is None else old.refined_for
            settings = replace(settings, refined_for=None if masked_at == sparsity else masked_at)
        return Run(tuple(replace(record, bias=None) for record in records), settings)

    def narrowed(self, include: Patterns, exclude: Patterns) -> "Run":
        """A copy whose default plan masks only the layers that these globs select."""
        include, exclude = as_patterns(include), as_patterns(exclude)
        if not include and not exclude:
            return self
        names = [record.layer.name for record in self.records]
        left_out = skip_reasons(names, include, exclude, skip_raster=False)
        records = tuple(
            Record(
                r.layer,
                skipped=left_out[r.layer.name],
                channels=r.channels,
                stored_energy=r.stored_energy,
            )
            if r.layer.name in left_out
            else r
            for r in self.records
        )
        kept = [
            r.layer for r in records if r.observed and (include or self.settings.masks(r.layer))
        ]
        settings = replace(
            self.settings,
            include=include or self.settings.include,
            exclude=(*self.settings.exclude, *exclude),
            also_masked=tuple(layer.name for layer in kept if not layer.masked_by_default),
        )
        return Run(records, settings)

    def counted_record(self, name: str) -> Record:
        """Return the record of the layer with this name, or say why it has no inputs to show."""
        by_name = {record.layer.name: record for record in self.records}
        if name not in by_name:
            closest = get_close_matches(str(name), by_name, n=1, cutoff=0.4)
            hint = f": did you mean {closest[0]!r}?" if closest else ""
            raise InputError(f"the run has no layer {name!r}{hint}")
        if not (record := by_name[name]).seen.count:
            raise InputError(f"{name} has no counts: {record.reason or 'none were saved yet'}")
        return record

    def require_counts(self, action: str) -> None:
        if self.settings.sparsity is None:
            raise InputError(
                f"this result cannot {action}: it was read from files that hold one threshold a "
                "layer, and not the counts behind it. Calibrate with sparsecal to get those"
            )

    def counts_to(self, action: str) -> tuple[Record, ...]:
        """The records with their counts alone, for an action that solves them again."""
        self.require_counts(action)
        if self.has_older_counts:
            warn(
                f"the run did not end, so to {action} it has only its counts of step "
                f"{self.settings.steps}, which are older than its thresholds"
            )
        return tuple(replace(r, stated_threshold=None, stated_max=None) for r in self.records)
