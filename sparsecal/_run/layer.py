"""A layer as a run knows it: a name, a role and a shape, with no weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Role = Literal["linear", "expert", "head", "router", "adapter"]
_STRAY_ZEROS = 0.01  # rounding makes fewer inputs zero than this


@dataclass(frozen=True)
class Layer:
    """One weight matrix. Its shape is 0 x 0 if it came from a file that does not say."""

    name: str
    role: Role
    in_features: int
    out_features: int

    @property
    def weights(self) -> int:
        return self.in_features * self.out_features

    @property
    def masked_by_default(self) -> bool:
        return self.role in ("linear", "expert")


class Shares(NamedTuple):
    """Two means of the layers' shares of zero inputs, weighted by their weight counts."""

    masked: float  # over the layers that are masked
    overall: float  # over all, where the others have none. A dense head or router is left out


def _masks_anything(threshold: float, share: float) -> bool:
    """A threshold of 0 leaves a layer dense, unless its zeros are there already, as after ReLU."""
    return threshold > 0 or share > _STRAY_ZEROS


def mean_shares(found: Mapping[Layer, tuple[float, float]], dense: Iterable[Layer] = ()) -> Shares:
    """`found` has layers' thresholds and shares, and `dense` the layers that have no threshold."""
    masked = {layer: each[1] for layer, each in found.items() if _masks_anything(*each)}
    zeros = sum(share * layer.weights for layer, share in masked.items())
    others = (layer for layer in (*found, *dense) if layer not in masked)
    weights = sum(layer.weights for layer in masked)
    every = weights + sum(layer.weights for layer in others if layer.masked_by_default)
    return Shares(zeros / (weights or 1), zeros / (every or 1))
