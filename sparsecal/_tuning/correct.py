"""Learns a bias for each masked layer that brings the model's output back towards the dense one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from sparsecal._calibration.job import CalibrationJob
from sparsecal._errors import InputError
from sparsecal._masking.mask import Mask, add_bias
from sparsecal._model.batches import Batch, forward, frozen, real_tokens
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import HookPriority, LayerHook
from sparsecal._model.outputs import divergences, holds_logits, main_output
from sparsecal._model.tokens import RowInfo
from sparsecal._run.run import Run
from sparsecal._tuning.recount import behind_masks, default_masks, with_counts_of

_ROUNDS = 8  # the biases move the inputs, so the thresholds are solved again after each round
_STEPS_A_ROUND = 8
_RATE = 0.003  # times a layer's median |output|, so it suits a model of any scale


class _OutputSize(LayerHook):
    changes_output = True
    median = 0.0

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        self.median = y.abs().float().nanmedian().item() if y.numel() else self.median
        return y


class _Learning(LayerHook):
    """A mask with a bias in training. Gradients pass straight through it."""

    order = HookPriority.MASK
    changes_output = True

    def __init__(self, mask: Mask, bias: Tensor) -> None:
        self.mask, self.bias, mask.is_training = mask, bias, True

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        return self.mask.before(x, rows)

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        return add_bias(y, self.bias, rows)


def _endless(job: CalibrationJob) -> Iterator[Batch]:
    """The batches, over and over; nothing on a rank that has none."""
    while True:
        is_empty = True
        for batch in job.batches:
            is_empty = False
            yield batch
        if is_empty:
            return


def _output_sizes(job: CalibrationJob, hook_points: list[HookPoint]) -> list[float]:
    sizes = {hook_point: _OutputSize() for hook_point in hook_points}
    if (batch := next(iter(job.batches), None)) is not None:
        with job.hooked(sizes):
            forward(job.model, batch)
    shares = job.gather([size.median for size in sizes.values()])
    return [max(medians) for medians in zip(*shares, strict=True)]


def distances(job: CalibrationJob, batch: Batch, dense: Tensor, sparse: Tensor) -> Tensor:
    """For each token: the KL of logits, and the relative squared error of any other output."""
    are_logits, real = holds_logits(job.model, dense), real_tokens(job.model, batch, dense)
    dense, sparse = (
        each.float() if real is None else each[real].float() for each in (dense, sparse)
    )
    if are_logits:
        return divergences(dense, sparse)
    return (sparse - dense).square().mean(-1) / dense.square().mean()


def _add_up_gradients(job: CalibrationJob, biases: list[Tensor]) -> None:
    for bias in biases:  # a rank with no batch, or a layer that it did not reach, adds nothing
        bias.grad = torch.zeros_like(bias) if bias.grad is None else bias.grad
        if job.ranks > 1:
            dist.all_reduce(bias.grad)


def learn_biases(job: CalibrationJob, run: Run) -> Run:
    """Adam on the distance to the dense model, with the weights frozen."""
    hook_points = list(default_masks(job, run))
    biases = {
        hook_point: torch.zeros(
            len(hook_point.layers),
            hook_point.layers[0].out_features,
            device=hook_point.device,
            requires_grad=True,
        )
        for hook_point in hook_points
    }
    groups = [
        {"params": [biases[hook_point]], "lr": _RATE * size}
        for hook_point, size in zip(hook_points, _output_sizes(job, hook_points), strict=True)
    ]
    optimiser = torch.optim.Adam(groups, betas=(0.8, 0.99), eps=1e-12)
    steps = _ROUNDS * _STEPS_A_ROUND
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    batches, latest = _endless(job), run

    for step in job.progress(range(steps), "learning biases"):
        if step % _STEPS_A_ROUND == 0:
            observer, masks = job.new_observer(), default_masks(job, latest)
            learning = {
                hook_point: _Learning(mask, biases[hook_point])
                for hook_point, mask in masks.items()
            }
        if (batch := next(batches, None)) is not None:
            dense = main_output(forward(job.model, batch))
            with behind_masks(job, learning, observer.counters(job.hook_points)), frozen(job.model):
                sparse = main_output(forward(job.model, batch))
                error = distances(job, batch, dense, sparse).mean()
                error.backward(inputs=list(biases.values()))
        _add_up_gradients(job, list(biases.values()))
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if (step + 1) % _STEPS_A_ROUND == 0:
            latest = with_counts_of(job, run, observer)
    return _with_biases(latest, biases)


def _with_biases(run: Run, biases: Mapping[HookPoint, Tensor]) -> Run:
    if not all(bias.isfinite().all() for bias in biases.values()):
        raise InputError("the biases cannot be learned: the model's gradients are not finite")
    rows = {
        layer: row
        for hook_point, bias in biases.items()
        for layer, row in zip(hook_point.layers, bias.detach().cpu().numpy(), strict=True)
    }
    records = (replace(r, bias=rows.get(r.layer)) if r.observed else r for r in run.records)
    return run.with_records(records)
