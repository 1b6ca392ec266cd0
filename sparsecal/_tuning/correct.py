"""Learns a bias for each masked layer that brings the model's output back towards the dense one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sparsecal._calibration.job import CalibrationJob
from sparsecal._errors import InputError
from sparsecal._masking.mask import Mask, add_bias
from sparsecal._model.batches import Batch, forward, frozen, non_padding_tokens
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import HookPriority, LayerHook
from sparsecal._model.outputs import divergences, holds_logits, main_output
from sparsecal._model.tokens import RowInfo
from sparsecal._run.layers import Layer
from sparsecal._run.run import Run
from sparsecal._tuning.recount import default_masks, with_counts_of, with_masks

# The biases move the inputs of later layers, so the thresholds are solved again after each round
# of optimizer steps.
_ROUNDS, _STEPS_PER_ROUND = 8, 8
# A layer's learning rate is this times its median |output|, so it suits a model of any scale.
_RELATIVE_LEARNING_RATE = 0.003


class _OutputMedian(LayerHook):
    """Notes the median magnitude of a layer's last output."""

    changes_output = True
    median = 0.0

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        self.median = y.abs().float().nanmedian().item() if y.numel() else self.median
        return y


class _BiasedMask(LayerHook):
    """Applies a mask and then a trainable bias. Gradients pass straight through the mask."""

    order = HookPriority.MASK
    changes_output = True

    def __init__(self, mask: Mask, bias: Tensor) -> None:
        self.mask, self.bias, mask.straight_through = mask, bias, True

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        return self.mask.before(x, rows)

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        return add_bias(y, self.bias, rows)


def _cycle_batches(job: CalibrationJob) -> Iterator[Batch]:
    """Yield the batches over and over without storing them, or nothing if this rank has none."""
    while True:
        is_empty = True
        for batch in job.batches:
            is_empty = False
            yield batch
        if is_empty:
            return


def _output_medians(job: CalibrationJob, points: list[HookPoint]) -> list[float]:
    """Return each hook point's median |output| on one batch, as the largest over all ranks."""
    hooks = {point: _OutputMedian() for point in points}
    if (batch := next(iter(job.batches), None)) is not None:
        with job.hooked(hooks):
            forward(job.model, batch)
    by_rank = job.gather([hook.median for hook in hooks.values()])
    return [max(medians) for medians in zip(*by_rank, strict=True)]


def distances(job: CalibrationJob, batch: Batch, dense: Tensor, sparse: Tensor) -> Tensor:
    """Return how far the masked output is from the dense one, for each token that is not padding.

    For logits this is the KL divergence. For any other output it is the relative squared error.
    """
    are_logits, is_real = (
        holds_logits(job.model, dense),
        non_padding_tokens(job.model, batch, dense),
    )
    if is_real is not None:
        dense, sparse = dense[is_real], sparse[is_real]
    dense, sparse = dense.float(), sparse.float()
    if are_logits:
        return divergences(dense, sparse)
    return (sparse - dense).square().mean(-1) / dense.square().mean()


def _sum_gradients_over_ranks(job: CalibrationJob, biases: list[Tensor]) -> None:
    for bias in biases:
        # A rank must take part even if it had no batch, or its batch did not reach this layer.
        bias.grad = torch.zeros_like(bias) if bias.grad is None else bias.grad
        if job.ranks > 1:
            dist.all_reduce(bias.grad)


def learn_biases(job: CalibrationJob, run: Run) -> Run:
    """Train the biases with Adam to minimize `distances`, and return the run with those biases.

    The model's weights stay frozen. The returned run has the histograms of the last round.
    """
    points, biases, param_groups = list(default_masks(job, run)), {}, []
    for point, median in zip(points, _output_medians(job, points), strict=True):
        shape = len(point.layers), point.layers[0].out_features
        biases[point] = torch.zeros(shape, device=point.device, requires_grad=True)
        param_groups.append({"params": [biases[point]], "lr": _RELATIVE_LEARNING_RATE * median})
    optimizer = torch.optim.Adam(param_groups, betas=(0.8, 0.99), eps=1e-12)
    steps = _ROUNDS * _STEPS_PER_ROUND
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    batches, latest = _cycle_batches(job), run

    for step in job.progress(range(steps), "learning biases"):
        if step % _STEPS_PER_ROUND == 0:
            observer, masks = job.new_observer(), default_masks(job, latest)
            biased = {point: _BiasedMask(mask, biases[point]) for point, mask in masks.items()}
        if (batch := next(batches, None)) is not None:
            dense = main_output(forward(job.model, batch))
            with with_masks(job, biased, observer.hooks(job.hook_points)), frozen(job.model):
                sparse = main_output(forward(job.model, batch))
                error = distances(job, batch, dense, sparse).mean()
                error.backward(inputs=list(biases.values()))
        _sum_gradients_over_ranks(job, list(biases.values()))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if (step + 1) % _STEPS_PER_ROUND == 0:
            latest = with_counts_of(job, run, observer)
    return _with_biases(latest, biases)


def _with_biases(run: Run, biases: Mapping[HookPoint, Tensor]) -> Run:
    """Return the run with the biases, each [layers, out_features], in its observed records."""
    if not all(bias.isfinite().all() for bias in biases.values()):
        raise InputError("the biases cannot be learned: the model's gradients are not finite")
    by_layer: dict[Layer, np.ndarray] = {}
    for point, bias in biases.items():
        by_layer.update(zip(point.layers, bias.detach().cpu().numpy(), strict=True))
    records = (replace(r, bias=by_layer.get(r.layer)) if r.observed else r for r in run.records)
    return run.with_records(records)
