"""How much the loss cares about each layer's small inputs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsecal._calibration.passes import Job, with_counts_of
from sparsecal._errors import InputError, name_some, warn
from sparsecal._hooks.mask import Mask
from sparsecal._hooks.visitor import Order, Visitor
from sparsecal._model.batches import (
    Batch,
    forward,
    frozen,
    is_over_vocabulary,
    main_output,
    real_tokens,
    to_device,
)
from sparsecal._model.positions import Rows, row_groups
from sparsecal._model.sites import Site
from sparsecal._run.histogram import Histogram
from sparsecal._run.layer import Layer
from sparsecal._run.run import Run

Loss = Callable[[Any, Any], Tensor]

_ROUNDS = 3


class _Probe(Visitor):
    """Masks a site, and weighs what the mask drops against the gradient there.

    Per token, dropping d changes the loss by about gradient . d. Squaring that sum, rather than
    each of its terms, keeps the ways in which a token's errors add up or cancel.
    """

    order = Order.MASK

    def __init__(self, mask: Mask, anchor: Tensor) -> None:
        self.mask, self.anchor = mask, anchor
        self.sums = torch.zeros(len(mask.limits.chosen), 2, dtype=torch.float64)  # harm, energy

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        # Adding the anchor, a zero that requires grad, gives q, k and v separate gradients.
        dropped = self.mask.dropped(x, rows)
        own, group = x - dropped + self.anchor, row_groups(rows)
        if own.requires_grad:
            own.register_hook(lambda gradient: self._add(dropped.float(), group, gradient.float()))
        return own

    def _add(self, dropped: Tensor, group: Tensor | None, gradient: Tensor) -> None:
        harm, energy = (torch.linalg.vecdot(dropped, other) for other in (gradient, dropped))
        sums = torch.stack([harm, energy], -1).view(-1, 2).cpu().double()
        sums[:, 0].square_()
        group = torch.zeros(len(sums), dtype=torch.long) if group is None else group.cpu()
        self.sums.index_add_(0, group[group >= 0], sums[group >= 0])


def _trial_threshold(seen: Histogram) -> float:
    """Drops the smaller half of the non-zero inputs, so that even behind a ReLU it drops some."""
    return seen.threshold((1 + seen.sparsity_at(0)) / 2) if seen.max else 0.0


def _own_label_loss(job: Job, output: Any, batch: Batch, seed: int) -> Tensor:
    """Cross-entropy on labels drawn from the model itself: its squared gradient estimates the
    Fisher information, which is the curvature of the KL divergence."""
    logits = main_output(output)
    if not is_over_vocabulary(job.model, logits):
        raise InputError("allocate='sensitivity' needs loss= for a model that is no language model")
    real = real_tokens(job.model, batch, logits)
    logits = (logits.flatten(0, 1) if real is None else logits[real]).float()
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    cumulative = logits.detach().softmax(-1).cumsum_(-1)
    labels = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).flatten()
    return torch.nn.functional.cross_entropy(
        logits, labels.clamp(max=logits.shape[-1] - 1), reduction="sum"
    )


def loss_of(job: Job, output: Any, batch: Batch, loss: Loss | None, seed: int) -> Tensor:
    if loss is None:
        value = _own_label_loss(job, output, batch, seed)
    else:
        value = loss(output, to_device(job.model, batch))
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise InputError("loss must return a scalar tensor that depends on the output")
    return value


def _harm_for_energy(job: Job, probes: Mapping[Site, _Probe]) -> dict[Layer, float]:
    """Over all ranks, for the layers that had something dropped and a gradient."""
    sums = torch.cat([probe.sums for probe in probes.values()])
    harm, energy = torch.stack(job.gather(sums)).sum(0).T
    layers = (layer for site in probes for layer in site.layers)
    ratios = zip(layers, (harm / energy).tolist(), strict=True)
    return {layer: ratio for layer, ratio in ratios if 0 < ratio < math.inf}


def measure_sensitivities(job: Job, dense: Run, loss: Loss | None) -> Run:
    """Measure, for each masked layer, the loss per unit of squared input that is dropped.

    That depends on the masks, so each round measures behind those that the last one led to, on
    its share of the batches. It counts there too, which is a first refinement.
    """
    anchor, found = torch.zeros((), requires_grad=True), dict[Layer, float]()
    thresholds = {r.layer.name: _trial_threshold(r.seen) for r in dense.records if r.observed}
    banks = {layer: site.bank for site in job.sites for layer in site.layers}
    can_share = dense.settings.steps > _ROUNDS
    for turn in range(_ROUNDS):
        masks, recorder = job.masks(thresholds), job.new_recorder()
        probes = {site: _Probe(mask, anchor) for site, mask in masks.items()}
        with job.visiting(recorder.counters, probes), frozen(job.model):
            for number, batch in job.numbered(f"gradients {turn + 1}/{_ROUNDS}"):
                # By bit count: `number % _ROUNDS` could give one rank all of a round's batches.
                if number.bit_count() % _ROUNDS == turn or not can_share:
                    seed = number * _ROUNDS + turn
                    value = loss_of(job, forward(job.model, batch), batch, loss, seed)
                    torch.autograd.grad(value, anchor)
        for layer, fresh in _harm_for_energy(job, probes).items():
            # Averaged with the last round's, or the allocation would overshoot.
            found[layer] = math.sqrt(fresh * found.get(layer, fresh))
        counted = with_counts_of(job, dense, recorder)
        records = [
            replace(r, sensitivity=found.get(r.layer), bank=banks[r.layer]) for r in counted.records
        ]
        run = dense.with_records(records)
        thresholds = run.thresholds

    if not found:
        raise InputError("the loss gives no layer a finite gradient other than zero")
    wanted = (r for r in records if r.observed and r.layer.masked_by_default)
    measured = {banks[layer] or layer for layer in found}
    if blind := [r.layer.name for r in wanted if (r.bank or r.layer) not in measured]:
        warn(f"no usable gradient reached {name_some(blind)}; they get the uniform target")
    return run
