"""A run: the inner type behind the public `Result`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError, warn
from sparsecal._run.history import History
from sparsecal._run.layer import Shares
from sparsecal._run.patterns import Patterns, as_patterns, skip_reasons
from sparsecal._run.record import Record
from sparsecal._run.settings import Allocation, Settings
from sparsecal._run.solve import model_wide_sparsity, solve
from sparsecal._run.targets import Sparsity, Target, check_target, warn_of_unused_globs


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
            Record(r.layer, skipped=left_out[r.layer.name]) if r.layer.name in left_out else r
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
