"""Measures how often each input channel gets past its layer's mask."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._hooks.applied import require_dense
from sparsecal._hooks.precision import rounding
from sparsecal._hooks.rule import KeepRule
from sparsecal._hooks.tap import Tap
from sparsecal._hooks.visitor import Order, Visitor
from sparsecal._kernels.count import countable
from sparsecal._model.batches import Batch, check_batches, evaluating, forward, replay_of
from sparsecal._model.positions import Positions, Rows, row_groups
from sparsecal._model.prompt import as_if_decoded
from sparsecal._model.sequences import unpacked
from sparsecal._model.sites import Site, find_sites
from sparsecal._resolve import PlanSource, resolve_masking
from sparsecal._run.plan import PROMPT


class _KeptCounter(Visitor):
    order = Order.MEASURE

    def __init__(self, site: Site) -> None:
        # A row for each layer of the site, after row 0, which takes padding and the dense prefix.
        self.tokens = torch.zeros(len(site.layers) + 1, dtype=torch.int32)
        self.kept = self.tokens.new_zeros(len(self.tokens), site.layers[0].in_features)

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        is_kept, group = (countable(x) != 0).int(), row_groups(rows)
        ones = is_kept.new_ones(len(is_kept))
        slot = ones if group is None else group + 1
        self.kept = self.kept.to(x.device).index_add_(0, slot, is_kept)
        self.tokens = self.tokens.to(x.device).index_add_(0, slot, ones)
        return x


def firing_rates(
    model: nn.Module, result: PlanSource | KeepRule, batches: Iterable[Batch]
) -> dict[str, Tensor]:
    """For each masked layer, the share of tokens that keep each of its inputs.

    The model runs with its masks on, and an input is kept if it is not zero behind its mask.
    Padding and the dense prefix do not count, and a layer that gets no other token is left out.

    Args:
        model: The model to mask. It must have no masks on.
        result: A result, a plan, a run's folder, a {name: threshold} mapping or a rule.
        batches: The data to measure on.

    Example:
        >>> rates = sparsecal.firing_rates(model, result, batches)
        >>> rates["model.layers.0.mlp.down_proj"].shape
        torch.Size([48])
    """
    check_batches(batches)
    require_dense(model, "firing_rates")
    sites = find_sites(model)
    masking = resolve_masking(result, sites)
    masks, prefix = masking.masks, masking.dense_prefix
    counters = {site: _KeptCounter(site) for site in masks}
    with (
        evaluating(model),
        masking.applied(model, Positions(model, prefix)),
        Tap(Positions(model, prefix), counters),
        rounding(model, sites, masking.simulate),
    ):
        for batch in unpacked(batches):
            decoded = replay_of(model, batch).decoded if prefix == PROMPT else None
            with as_if_decoded(decoded):
                forward(model, batch)
    rates = {
        layer.name: (counter.kept[row] / counter.tokens[row]).cpu()
        for site, counter in counters.items()
        for row, layer in enumerate(site.layers, 1)
        if masks[site].chosen[row - 1] and counter.tokens[row]
    }
    if not rates:
        raise InputError("the batches hold no token outside padding and the dense prefix")
    return rates
