"""Counts the zeros that masks leave: for scores, firing rates, `hold` and `generate`."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsecal._calibration.count_device import countable
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import HookPriority, LayerHook
from sparsecal._model.tokens import RowInfo, row_groups


class ZeroCounter(LayerHook):
    order = HookPriority.MEASURE

    def __init__(
        self,
        hook_point: HookPoint,
        view: Callable[[Tensor, RowInfo], Tensor | None] = lambda x, _: x,
        per_input: bool = False,
    ) -> None:
        """`view` gives what to count in place of an input, or None to count nothing."""
        self._hook_point, self._view, self._per_input = hook_point, view, per_input
        self.reset()

    def reset(self) -> None:
        # Row 0 takes padding and dense tokens. A layer's row has its tokens, and then its zeros.
        columns = 1 + (self._hook_point.layers[0].in_features if self._per_input else 1)
        shape, device = (1 + len(self._hook_point.layers), columns), self._hook_point.device
        with torch.inference_mode(False):
            self._sums = torch.zeros(shape, dtype=torch.long, device=device)

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if (seen := self._view(x, rows)) is not None:
            kept = countable(seen).bool().view(torch.uint8)  # NaN is not zero
            if self._per_input:
                zeros = 1 - kept.long()
            else:
                zeros = kept.shape[1] - kept.sum(1, keepdim=True, dtype=torch.int32).long()
            ones, group = zeros.new_ones(len(zeros)), row_groups(rows)
            counts = torch.cat([ones[:, None], zeros], 1)
            row = ones if group is None else group + 1
            self._sums = self._sums.to(x.device).index_add(0, row, counts)
        return x

    @property
    def totals(self) -> Tensor:
        """[2, layers]: the zeros, and the elements."""
        tokens, zeros = self._sums[1:, 0], self._sums[1:, 1:].sum(1)
        return torch.stack([zeros, tokens * self._hook_point.layers[0].in_features])

    @property
    def kept_fractions(self) -> Tensor:
        """With `per_input`, [layers, inputs]. They are NaN for a layer that got no token."""
        tokens, zeros = self._sums[1:, :1], self._sums[1:, 1:]
        return (tokens - zeros) / tokens
