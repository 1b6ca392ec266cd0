"""How much the loss cares about each layer's small inputs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ._batches import (
    Batch,
    forward,
    frozen,
    is_over_vocabulary,
    main_output,
    real_tokens,
    to_device,
)
from ._errors import InputError, name_some, warn
from ._mask import Mask
from ._passes import DENSE_PREFIX, Job
from ._positions import Rows
from ._recorder import row_groups
from ._result import Result
from ._sparsify import build_masks
from ._statistic import Histogram
from ._visitor import Visitor

Loss = Callable[[Any, Any], Tensor]


class _Probe(Visitor):
    """Weighs what a trial mask would drop at a site against the gradient there.

    Per token, dropping d changes the loss by about gradient . d. Squaring that sum, rather than
    each of its terms, keeps the ways in which a token's errors add up or cancel.
    """

    def __init__(self, trial: Mask, anchor: Tensor) -> None:
        self.trial, self.anchor = trial, anchor
        self.sums = torch.zeros(len(trial.chosen), 2, dtype=torch.float64)  # harm, energy

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        # A tensor of its own: q, k and v share an input, and each needs its own gradient.
        own, x = x + self.anchor, x.detach()
        if own.requires_grad:
            own.register_hook(lambda gradient: self._add(x, rows, gradient))
        return own

    def _add(self, x: Tensor, rows: Rows, gradient: Tensor) -> None:
        dropped, group = (x - self.trial.before(x, rows)).float(), row_groups(rows)
        harm = (gradient * dropped).sum(-1).flatten().cpu().double().square()
        sums = torch.stack([harm, dropped.square().sum(-1).flatten().cpu().double()], 1)
        group = torch.zeros(len(sums), dtype=torch.long) if group is None else group.cpu()
        self.sums.index_add_(0, group[group >= 0], sums[group >= 0])


def _trial_threshold(seen: Histogram) -> float:
    """Drops the smaller half of the non-zero inputs, whatever the target, so it serves for all."""
    return seen.threshold((1 + seen.sparsity_at(0)) / 2) if seen.max else 0.0


def _own_label_loss(job: Job, output: Any, batch: Batch, seed: int) -> Tensor:
    """Cross-entropy on labels drawn from the model itself: its squared gradient estimates the
    Fisher information, which is the curvature of the KL divergence."""
    logits = main_output(output)
    if not is_over_vocabulary(job.model, logits):
        raise InputError("allocate='sensitivity' needs loss= for a model that is no language model")
    real = real_tokens(batch, logits)
    logits = (logits.flatten(0, 1) if real is None else logits[real]).float()
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    cumulative = logits.detach().softmax(-1).cumsum_(-1)
    labels = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).flatten()
    return torch.nn.functional.cross_entropy(
        logits, labels.clamp(max=logits.shape[-1] - 1), reduction="sum"
    )


def measure_sensitivities(job: Job, result: Result, loss: Loss | None) -> Result:
    """Give each masked layer its harm for each unit of energy dropped, from half the batches."""
    anchor = torch.zeros((), requires_grad=True)
    trial = {r.layer.name: _trial_threshold(r.seen) for r in result._records if r.observed}
    probes = {site: _Probe(mask, anchor) for site, mask in build_masks(job.sites, trial).items()}
    with job.visiting(probes, prefix=DENSE_PREFIX), frozen(job.model):
        for number, batch in job.numbered("measuring gradients"):
            if number.bit_count() % 2:  # unlike number % 2, this leaves no rank idle
                continue
            output = forward(job.model, batch)
            if loss is None:
                value = _own_label_loss(job, output, batch, seed=number)
            else:
                value = loss(output, to_device(job.model, batch))
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise InputError("loss must return a scalar tensor that depends on the output")
            torch.autograd.grad(value, anchor)

    sums = torch.cat([probe.sums for probe in probes.values()])
    harm, energy = torch.stack(job.gather(sums)).sum(0).T
    layers = (layer for site in probes for layer in site.layers)
    measured = dict(zip(layers, (harm / energy).tolist(), strict=True))
    usable = {layer: value for layer, value in measured.items() if 0 < value < math.inf}
    if not usable:
        raise InputError("the loss gives no layer a finite gradient other than zero")
    if blind := [layer.name for layer in measured if layer.name in trial and layer not in usable]:
        warn(f"no usable gradient reached {name_some(blind)}; they get the uniform target")
    records = (replace(record, sensitivity=usable.get(record.layer)) for record in result._records)
    return Result(records, result._settings, result._history)
