"""Measures how far the inputs of the layers have drifted, and gives the metrics to log."""

from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from sparsecal._run.histogram import Histogram
from sparsecal._run.layers import Layer, mean_sparsities
from sparsecal._run.run import Run, weighted_mean

if TYPE_CHECKING:
    pass


_FAR = 0.03  # of sparsity, in the mean over the layers. Other text of one kind differs by less
_FEW_TOKENS = 256  # with fewer, a difference may be chance


class Drift(NamedTuple):
    shares: dict[Layer, float]  # of zeros, in each layer that the last passes reached
    sparsity: float | None  # their mean over the masked layers
    distance: float  # of a masked layer from its sparsity on all the counts, in the mean
    tokens: float
    zeros: dict[Layer, float]  # the fraction of each layer's last inputs that were exactly zero

    @property
    def is_far(self) -> bool:
        return self.distance > _FAR and self.tokens >= _FEW_TOKENS


def measure_drift(run: Run, before: Sequence[Histogram], after: Sequence[Histogram]) -> Drift:
    """Each record has a histogram of all its counts `before` the last passes, and `after` them."""
    shares, zeros, distances, tokens = {}, {}, {}, 0.0
    for record, old, new in zip(run.records, before, after, strict=True):
        layer, count = record.layer, new.count - old.count
        if count and (threshold := run.thresholds.get(layer.name)) is not None:
            shares[layer] = (new.zeros_at(threshold) - old.zeros_at(threshold)) / count
            zeros[layer] = (new.zeros_at(0) - old.zeros_at(0)) / count
            distances[layer] = abs(shares[layer] - record.seen.sparsity_at(threshold))
            tokens = max(tokens, count / layer.in_features)
    if not (masked := list(filter(run.settings.masks, shares)) or list(shares)):
        return Drift({}, None, 0.0, 0.0, {})
    means = mean_sparsities(
        {layer: (run.thresholds[layer.name], shares[layer]) for layer in masked}
    )
    return Drift(shares, means.masked, weighted_mean(distances, run.settings) or 0, tokens, zeros)


def metrics_of(run: Run, drift: Drift, per_layer: bool) -> dict[str, float]:
    """docs/training.md explains each name."""
    if not run.thresholds:
        return {}
    figures = {
        "median_threshold": median(run.thresholds.values()),
        "max_value": max(run.max_values.values()),
        "nonfinite": sum(record.seen.nonfinite for record in run.records),
    }
    if drift.sparsity is not None:
        figures |= {"achieved_sparsity": drift.sparsity, "drift": drift.distance}
        figures["zeros"] = weighted_mean(drift.zeros, run.settings) or 0
    if per_layer:
        figures |= {f"threshold/{name}": value for name, value in run.thresholds.items()}
        figures |= {f"max_value/{name}": value for name, value in run.max_values.items()}
        figures |= {f"achieved_sparsity/{layer.name}": s for layer, s in drift.shares.items()}
        figures |= {f"zeros/{layer.name}": zeros for layer, zeros in drift.zeros.items()}
    return {f"sparsecal/{name}": float(value) for name, value in figures.items()}
