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
from ._layers import Site
from ._passes import DENSE_PREFIX, Job
from ._positions import Rows
from ._recorder import row_groups
from ._result import Result
from ._visitor import Visitor

Loss = Callable[[Any, Any], Tensor]


class _Probe(Visitor):
    """Sums the squared gradient at a site's input."""

    def __init__(self, site: Site, anchor: Tensor) -> None:
        self.anchor = anchor
        self.squares = torch.zeros(len(site.layers), dtype=torch.float64)

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        # A tensor of its own: q, k and v share an input, and each needs its own gradient.
        own, group = x + self.anchor, row_groups(rows)
        if own.requires_grad:
            own.register_hook(lambda gradient: self._add(gradient, group))
        return own

    def _add(self, gradient: Tensor, group: Tensor | None) -> None:
        squares = gradient.float().square().sum(-1).flatten().cpu().double()
        group = torch.zeros(len(squares), dtype=torch.long) if group is None else group.cpu()
        self.squares.index_add_(0, group[group >= 0], squares[group >= 0])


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
    """Give each masked layer its mean squared input gradient, from every other batch."""
    anchor = torch.zeros((), requires_grad=True)
    wanted = {r.layer for r in result._records if r.observed and r.layer.masked_by_default}
    probes = {site: _Probe(site, anchor) for site in job.sites if wanted & set(site.layers)}
    with job.visiting(probes, prefix=DENSE_PREFIX), frozen(job.model):
        for number, batch in job.numbered("measuring gradients"):
            if number % 2:
                continue
            output = forward(job.model, batch)
            if loss is None:
                value = _own_label_loss(job, output, batch, seed=number)
            else:
                value = loss(output, to_device(job.model, batch))
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise InputError("loss must return a scalar tensor that depends on the output")
            torch.autograd.grad(value, anchor)

    shares = job.gather([probe.squares.tolist() for probe in probes.values()])
    squares = {
        layer: sum(share[at][index] for share in shares)
        for at, site in enumerate(probes)
        for index, layer in enumerate(site.layers)
        if layer in wanted
    }
    if blind := [layer.name for layer, total in squares.items() if not 0 < total < math.inf]:
        if len(blind) == len(squares):
            raise InputError("the loss gives no layer a finite gradient other than zero")
        warn(f"no usable gradient reached {name_some(blind)}; they get the uniform target")
    records = [
        replace(record, sensitivity=squares[record.layer] / record.seen.count)
        if 0 < squares.get(record.layer, 0) < math.inf
        else record
        for record in result._records
    ]
    return Result(records, result._settings, result._history)
