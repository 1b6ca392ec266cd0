"""Counts the zeros that masks leave, for scores, firing rates, `hold` and `sparsecal generate`."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsecal._calibration.count_device import countable
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import HookPriority, LayerHook
from sparsecal._model.tokens import RowInfo, layer_of_rows


class ZeroCounter(LayerHook):
    """An observer that counts the zeros in a hook point's masked inputs.

    Padding and dense tokens are not counted.
    """

    order = HookPriority.MEASURE

    def __init__(
        self,
        point: HookPoint,
        view: Callable[[Tensor, RowInfo], Tensor | None] = lambda x, _: x,
        per_channel: bool = False,
    ) -> None:
        """Start with no counts.

        Args:
            point: The hook point that the counter will be attached to.
            view: `view(x, rows)` returns the tensor to count in place of the input x, with the same
                shape, or None to count nothing.
            per_channel: Whether to count each input channel separately, for `kept_fractions`.
        """
        self._point, self._view, self._per_channel = point, view, per_channel
        self.reset()

    def reset(self) -> None:
        """Set all counts to 0."""
        # Row 0 absorbs padding and dense tokens, and each further row belongs to one layer. Column
        # 0 counts tokens, and the other columns count zeros.
        layers = self._point.layers
        shape = 1 + len(layers), 1 + (layers[0].in_features if self._per_channel else 1)
        with torch.inference_mode(False):
            self._sums = torch.zeros(shape, dtype=torch.long, device=self._point.device)

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if (values := self._view(x, rows)) is not None:
            # NaN converts to True, so it does not count as a zero.
            nonzero = countable(values).bool().view(torch.uint8)
            if self._per_channel:
                zeros = 1 - nonzero.long()
            else:
                zeros = nonzero.shape[1] - nonzero.sum(1, keepdim=True, dtype=torch.int32).long()
            ones, group = zeros.new_ones(len(zeros)), layer_of_rows(rows)
            counts = torch.cat([ones[:, None], zeros], 1)
            row = ones if group is None else group + 1
            self._sums = self._sums.to(x.device).index_add(0, row, counts)
        return x

    @property
    def totals(self) -> Tensor:
        """Return the number of zeros and the number of elements, as int64 [2, layers]."""
        tokens, zeros = self._sums[1:, 0], self._sums[1:, 1:].sum(1)
        return torch.stack([zeros, tokens * self._point.layers[0].in_features])

    @property
    def kept_fractions(self) -> Tensor:
        """Return the fraction of tokens at which each channel was not zero, [layers, in_features].

        This needs `per_channel`. The fractions are NaN for a layer that got no token.
        """
        tokens, zeros = self._sums[1:, :1], self._sums[1:, 1:]
        return (tokens - zeros) / tokens
