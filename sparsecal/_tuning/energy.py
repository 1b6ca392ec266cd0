"""How much each input of a layer would gain from a second row of weights."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from sparsecal._calibration.count_device import countable
from sparsecal._masking.mask import Mask
from sparsecal._model.sites import Site
from sparsecal._model.tokens import Rows, row_groups
from sparsecal._model.visitor import Visitor
from sparsecal._run.layers import Layer
from sparsecal._widths import SECOND_MULTIPLE

# A smaller value reads its second row only in a prompt, or at a lower sparsity than the run's.
_WEIGHT_OF_SMALL = 0.25


class EnergyCounter(Visitor):
    """Adds up each input's squares, since a weight's rounding error is multiplied by its input."""

    def __init__(self, site: Site, mask: Mask | None) -> None:
        self._layers = site.layers
        thresholds = mask.limits.thresholds if mask else [0.0] * len(site.layers)
        # Row 0 takes padding and dense tokens.
        self._cuts = SECOND_MULTIPLE * torch.tensor([0.0, *thresholds]).nan_to_num()[:, None]
        self._sums = torch.zeros(len(self._cuts), site.layers[0].in_features)

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        size, group = countable(x).float().abs().nan_to_num_(0, 0), row_groups(rows)
        row = size.new_ones(len(size), dtype=torch.long) if group is None else group + 1
        self._cuts = self._cuts.to(x.device)
        size = size.where(size >= self._cuts[row], size * math.sqrt(_WEIGHT_OF_SMALL))
        self._sums = self._sums.to(x.device).index_add(0, row, size.square_())
        return x

    def by_layer(self) -> Mapping[Layer, np.ndarray]:
        return dict(zip(self._layers, self._sums[1:].cpu().nan_to_num().numpy(), strict=True))
