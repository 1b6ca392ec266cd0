"""Counts the zeros that reach a site, after every mask."""

import torch
from torch import Tensor

from sparsecal._hooks.visitor import Order, Visitor
from sparsecal._kernels.count import countable
from sparsecal._model.positions import Rows, row_groups
from sparsecal._model.sites import Site


class ZeroCounter(Visitor):
    """`totals` is [2, 1 + layers]: zeros, then elements. Column 0 takes padding and dense rows."""

    order = Order.MEASURE

    def __init__(self, site: Site) -> None:
        with torch.inference_mode(False):
            self.totals = torch.zeros(2, len(site.layers) + 1, dtype=torch.long, device=site.device)

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        flat, group = countable(x), row_groups(rows)
        kept = flat.bool().view(torch.uint8).sum(1, dtype=torch.int32).long()  # NaN is not zero
        slot, width = torch.ones_like(kept) if group is None else group + 1, flat.shape[1]
        counts = torch.stack([width - kept, torch.full_like(kept, width)])
        self.totals = self.totals.to(x.device).index_add(1, slot, counts)
        return x
