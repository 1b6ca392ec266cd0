"""Measures how far the layers' inputs have drifted during a run, and builds the metrics to log."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from sparsecal._run.histogram import Histogram
from sparsecal._run.layers import Layer, mean_sparsities
from sparsecal._run.run import Run, weighted_mean

# A larger `Drift.distance` counts as drift. Two texts of the same kind differ by less than this.
_MAX_DISTANCE = 0.03
# With fewer tokens than this, a large distance may be mere chance.
_MIN_TOKENS = 256


class Drift(NamedTuple):
    """What a run's thresholds do on the inputs of the last few forward calls.

    Attributes:
        layer_sparsity: The sparsity on those inputs, for each layer that the calls reached.
        sparsity: The mean of `layer_sparsity` over the masked layers. None if there is no layer.
        distance: How far a masked layer's sparsity on those inputs is from its sparsity on its
            whole histogram, as a mean over the layers.
        tokens: The most tokens that any layer saw in those calls.
        layer_zeros: For each layer, the fraction of those inputs that were exactly zero.
    """

    layer_sparsity: dict[Layer, float]
    sparsity: float | None
    distance: float
    tokens: float
    layer_zeros: dict[Layer, float]

    @property
    def is_far(self) -> bool:
        """Say whether the drift is large and certain enough to warn about."""
        return self.distance > _MAX_DISTANCE and self.tokens >= _MIN_TOKENS


def measure_drift(run: Run, before: Sequence[Histogram], after: Sequence[Histogram]) -> Drift:
    """Apply a run's thresholds to the inputs of the last few forward calls.

    Args:
        run: The run so far.
        before: For each record, the cumulative histogram from just before those calls.
        after: For each record, the cumulative histogram from just after those calls.

    Returns:
        The sparsity on those inputs, and how far it is from the sparsity on the run's histograms.
    """
    sparsities, zeros, distances, tokens = {}, {}, {}, 0.0
    for record, old, new in zip(run.records, before, after, strict=True):
        layer, count = record.layer, new.count - old.count
        if count and (threshold := run.thresholds.get(layer.name)) is not None:
            sparsities[layer] = (new.zeros_at(threshold) - old.zeros_at(threshold)) / count
            zeros[layer] = (new.zeros_at(0) - old.zeros_at(0)) / count
            distances[layer] = abs(sparsities[layer] - record.seen.sparsity_at(threshold))
            tokens = max(tokens, count / layer.in_features)
    if not sparsities:
        return Drift({}, None, 0.0, 0.0, {})
    masked = run.settings.masked_or_all(sparsities)
    pairs = {layer: (run.thresholds[layer.name], sparsities[layer]) for layer in masked}
    distance = weighted_mean(distances, run.settings) or 0
    return Drift(sparsities, mean_sparsities(pairs).masked, distance, tokens, zeros)


def metrics_of(run: Run, drift: Drift, per_layer: bool) -> dict[str, float]:
    """Build the metrics that a training loop logs. docs/training.md explains each name.

    Args:
        run: The run so far.
        drift: The drift of that run.
        per_layer: Whether to add the metrics of each layer to those of the whole model.

    Returns:
        {"sparsecal/NAME": value}, which is empty while no layer has a threshold.
    """
    if not run.thresholds:
        return {}
    metrics = {
        "median_threshold": median(run.thresholds.values()),
        "max_value": max(run.max_values.values()),
        "nonfinite": sum(record.seen.nonfinite for record in run.records),
    }
    if drift.sparsity is not None:
        metrics |= {"achieved_sparsity": drift.sparsity, "drift": drift.distance}
        metrics["zeros"] = weighted_mean(drift.layer_zeros, run.settings) or 0
    if per_layer:
        metrics |= {f"threshold/{name}": value for name, value in run.thresholds.items()}
        metrics |= {f"max_value/{name}": value for name, value in run.max_values.items()}
        for key, values in (
            ("achieved_sparsity", drift.layer_sparsity),
            ("zeros", drift.layer_zeros),
        ):
            metrics |= {f"{key}/{layer.name}": value for layer, value in values.items()}
    return {f"sparsecal/{name}": float(value) for name, value in metrics.items()}
