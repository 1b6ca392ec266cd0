"""Defines `Run`, the type behind the public `Result`, with its thresholds and summary figures."""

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
    layers = settings.masked_or_all(values)
    weights = sum(layer.weights for layer in layers)
    return sum(values[layer] * layer.weights for layer in layers) / weights if weights else None


def model_wide_sparsity(
    records: Sequence[Record], thresholds: Mapping[str, float], settings: Settings
) -> MeanSparsity | None:
    """Compute the mean sparsity that some thresholds give on some layers' histograms.

    Args:
        records: The layers, with their histograms.
        thresholds: {layer name: threshold}. They may be those of another run.
        settings: The settings that say which layers are masked by default.

    Returns:
        The means over the masked layers and over all layers. None if no layer's sparsity is known.
    """
    known = {}
    for record in records:
        threshold = thresholds.get(record.name)
        if threshold is not None and (sparsity := record.sparsity_at(threshold)) is not None:
            known[record.layer] = threshold, sparsity
    masked = {layer: known[layer] for layer in settings.masked_or_all(known)}
    dense = (record.layer for record in records if record.skipped or record.unsupported_reason)
    return mean_sparsities(masked, dense) if masked else None


@dataclass(frozen=True, eq=False)
class Run:
    """One calibration of a model. It is immutable, and computes its thresholds on demand.

    Attributes:
        records: A record for each layer, in model order.
        settings: The settings under which the histograms were counted.
        history: The lines of history.jsonl.
        folder: The folder that the run was loaded from, which is also where its scores are kept.
        export: If the run only describes an exported model, that export's settings for display.
    """

    records: tuple[Record, ...]
    settings: Settings
    history: History = field(default_factory=History)
    folder: Path | None = None
    export: Mapping[str, Any] | None = None

    @cached_property
    def thresholds(self) -> dict[str, float]:
        """{layer name: threshold}. Thresholds read from a file come before computed ones."""
        pairs = ((record.name, record.stated_threshold) for record in self.records)
        stated = {name: threshold for name, threshold in pairs if threshold is not None}
        if stated or self.settings.sparsity is None:
            return stated
        return solve(self.records, self.settings)

    @property
    def has_older_counts(self) -> bool:
        """Say whether the histograms are older than the thresholds, as after a run was killed."""
        is_stated = any(record.stated_threshold is not None for record in self.records)
        return is_stated and self.settings.sparsity is not None

    @cached_property
    def max_values(self) -> dict[str, float]:
        """{layer name: largest finite input magnitude}."""
        return {record.name: record.max for record in self.records if record.max is not None}

    @cached_property
    def gaps(self) -> dict[str, float]:
        """{layer name: `Record.split_half_gap`}, at the sparsity that each threshold gives."""
        gaps = {}
        for record in self.records:
            if record.seen.count and record.name in self.thresholds:
                # A layer of zeros has a sparsity of 1, but a target must be below 1.
                sparsity = min(record.seen.sparsity_at(self.thresholds[record.name]), 0.999999)
                gaps[record.name] = record.split_half_gap(sparsity)
        return {name: gap for name, gap in gaps.items() if gap is not None}

    @property
    def mean_gap(self) -> float | None:
        """The unweighted mean of `gaps`, or None if no layer has one."""
        return sum(self.gaps.values()) / len(self.gaps) if self.gaps else None

    @cached_property
    def _mean_sparsity(self) -> MeanSparsity | None:
        return model_wide_sparsity(self.records, self.thresholds, self.settings)

    @property
    def achieved_sparsity(self) -> float | None:
        """The mean sparsity of the masked layers on the calibration data."""
        return self._mean_sparsity.masked if self._mean_sparsity else None

    @property
    def overall_sparsity(self) -> float | None:
        """The mean sparsity of all linear layers, in which a dense layer counts as 0."""
        return self._mean_sparsity.overall if self._mean_sparsity else None

    @property
    def zero_fraction(self) -> float | None:
        """The fraction of inputs that are exactly zero, over the whole model."""
        fractions = {r.layer: r.seen.zero_fraction for r in self.records if r.seen.count}
        return weighted_mean(fractions, self.settings)

    @property
    def coverage(self) -> float | None:
        """The fraction of the linear weights that are in layers with a threshold."""
        total = sum(record.layer.weights for record in self.records)
        return sum(r.layer.weights for r in self.records if r.observed) / total if total else None

    def with_records(self, records: Iterable[Record]) -> "Run":
        """Return a run with these records, the same settings and history, and no folder."""
        return Run(tuple(records), self.settings, self.history)

    def with_settings(self, **settings: Any) -> "Run":
        """Return a copy with some settings changed, which keeps the thresholds of this run.

        Args:
            **settings: New values for fields of `Settings`. None of them may affect a threshold.
        """
        run = replace(self, settings=replace(self.settings, **settings))
        # This fills the cache of the `thresholds` property, which saves solving again.
        vars(run)["thresholds"] = self.thresholds
        return run

    def with_sparsity(self, sparsity: Sparsity | Target) -> "Run":
        """Return this run itself if the target is its own, and otherwise a `retargeted` copy."""
        if (target := check_target(sparsity)) == self.settings.sparsity:
            return self
        warn_of_unused_globs(target, [record.name for record in self.records])
        return self.retargeted(target, self.settings.allocate)

    def retargeted(self, sparsity: Sparsity | Target, allocate: Allocation) -> "Run":
        """Solve the same histograms for another target.

        Args:
            sparsity: The new target.
            allocate: How to divide the target among the layers.

        Returns:
            A new run. It has no learned biases and no history, since those fit only the old target.

        Raises:
            InputError: If this run has no histograms.
        """
        records = self.records_to_solve("give another sparsity")
        old, target = self.settings, check_target(sparsity)
        settings = replace(old, sparsity=target, allocate=allocate, exact=False, correct=False)
        settings = replace(settings, error_over_uniform=None, drifted_to=None, zeros_are_free=True)
        if settings.refine:
            refined_for = old.sparsity if old.refined_for is None else old.refined_for
            settings = replace(settings, refined_for=None if refined_for == target else refined_for)
        return Run(tuple(replace(record, bias=None) for record in records), settings)

    def narrowed(self, include: Patterns, exclude: Patterns) -> "Run":
        """Restrict the run to the layers that some globs select.

        Args:
            include: If there are any of these globs, only the layers that match one are kept.
            exclude: The layers that match one of these globs are left out.

        Returns:
            A run whose default plan masks only the selected layers. The other layers are marked
            as skipped, and keep only their channel statistics, which quantization may still need.
        """
        include, exclude = as_patterns(include), as_patterns(exclude)
        if not include and not exclude:
            return self
        names = [record.name for record in self.records]
        reasons = skip_reasons(names, include, exclude, skip_raster=False)
        records, also_masked = [], []
        for record in self.records:
            layer = record.layer
            if layer.name in reasons:
                bare = Record(layer, channels=record.channels, stored_energy=record.stored_energy)
                record = replace(bare, skipped=reasons[layer.name])
            is_masked = record.observed and (include or self.settings.masks(layer))
            if is_masked and not layer.masked_by_default:
                also_masked.append(layer.name)
            records.append(record)
        settings = replace(
            self.settings,
            include=include or self.settings.include,
            exclude=(*self.settings.exclude, *exclude),
            also_masked=tuple(also_masked),
        )
        return Run(tuple(records), settings)

    def counted_record(self, name: str) -> Record:
        """Look up the record of a layer that has a histogram.

        Args:
            name: The layer's name, as a user gave it.

        Returns:
            The layer's record.

        Raises:
            InputError: If there is no such layer, or if it has no finite input to show.
        """
        by_name = {record.name: record for record in self.records}
        if name not in by_name:
            closest = get_close_matches(str(name), by_name, n=1, cutoff=0.4)
            hint = f": did you mean {closest[0]!r}?" if closest else ""
            raise InputError(f"the run has no layer {name!r}{hint}")
        if not (record := by_name[name]).seen.count:
            raise InputError(f"{name} has no counts: {record.reason or 'none were saved yet'}")
        return record

    def require_counts(self, action: str) -> None:
        """Raise an `InputError` if the run has only thresholds and no histograms.

        Args:
            action: What needs the histograms, as words that follow "this result cannot".
        """
        if self.settings.sparsity is None:
            raise InputError(
                f"this result cannot {action}: it was read from files that hold one threshold per "
                "layer, and not the counts behind it. Calibrate with sparsecal to get those"
            )

    def records_to_solve(self, action: str) -> tuple[Record, ...]:
        """Return the records without their stated values, so that their histograms decide again.

        Args:
            action: What the records are needed for, as in `require_counts`.
        """
        self.require_counts(action)
        if self.has_older_counts:
            warn(
                f"the run did not finish, so to {action} it has only its counts of step "
                f"{self.settings.steps}, which are older than its thresholds"
            )
        return tuple(replace(r, stated_threshold=None, stated_max=None) for r in self.records)
