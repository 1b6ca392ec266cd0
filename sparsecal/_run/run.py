"""A run, the inner type behind the public `Result`, and solving its counts for thresholds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError, warn
from sparsecal._run.history import History
from sparsecal._run.layers import (
    Layer,
    MeanSparsity,
    Patterns,
    Sparsity,
    Target,
    as_patterns,
    check_target,
    mean_sparsities,
    skip_reasons,
    warn_of_unused_globs,
)
from sparsecal._run.record import Allocation, Record, Settings
from sparsecal._run.solver import solve


def weighted_mean(values: Mapping[Layer, float], settings: Settings) -> float | None:
    """Average a value over the layers that the run masks, weighted by their numbers of weights."""
    layers = list(filter(settings.masks, values)) or list(values)
    weights = sum(layer.weights for layer in layers)
    return sum(values[layer] * layer.weights for layer in layers) / weights if weights else None


def model_wide_sparsity(
    records: Sequence[Record], thresholds: Mapping[str, float], settings: Settings
) -> MeanSparsity | None:
    """Of the layers that the run masks by default."""
    known = {
        r.layer: (threshold, share)
        for r in records
        if (threshold := thresholds.get(r.layer.name)) is not None
        and (share := r.sparsity_at(threshold)) is not None
    }
    masked = {layer: each for layer, each in known.items() if settings.masks(layer)} or known
    dense = (r.layer for r in records if r.skipped or r.unsupported_reason)
    return mean_sparsities(masked, dense) if masked else None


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
    def _shares(self) -> MeanSparsity | None:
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
