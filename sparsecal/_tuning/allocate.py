"""Gives each layer its own sparsity, and keeps that only if it beats one sparsity for all."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from sparsecal._calibration.job import CalibrationJob
from sparsecal._model.batches import Batch, forward, frozen, sequence_length, to_device
from sparsecal._model.outputs import Loss, main_output, output_tensors
from sparsecal._run.run import Run
from sparsecal._tuning.correct import distances
from sparsecal._tuning.gradient_check import GradientCheck
from sparsecal._tuning.recount import behind_masks, default_masks, recount
from sparsecal._tuning.sensitivity import (
    check_sensitivities,
    loss_of,
    measure_sensitivities,
    sink_tokens_of,
)

_HELD_OUT_EVERY, _MOST_HELD_OUT = 4, 8  # batches
_NEARLY = 1.03
_ROUNDS_BEHIND_MASKS, _SHARES = 2, 3  # each of these rounds takes a third of the batches


def allocate_or_not(job: CalibrationJob, dense: Run, loss: Loss | None, own_batches: int) -> Run:
    """Of two allocations and the uniform run, the one that does best on held-out batches.

    One allocation is from the dense model's gradients, and the other goes on behind its masks. That
    shows weak layers which the dense model hides, and most models gain by it. But a mask can empty
    a token whose inputs are all small. A norm behind that layer, as OLMo has, then multiplies all
    earlier gradients many times over, and the last layers seem not to matter.
    """
    to_fit, to_check = _divided(job, own_batches)
    held_out: list[Batch] = []

    def read(numbers: Sequence[int]) -> Iterator[tuple[int, Batch]]:
        for number, batch in job.numbered("taking gradients"):
            if number in to_check and numbers is to_fit:
                held_out.append(batch)  # kept, since a shuffled source would not give it again
            if number in numbers:
                yield number, batch

    first = last = measure_sensitivities(job, dense, loss, read(to_fit), masks_on=False)
    check_sensitivities(first)
    for turn in range(_ROUNDS_BEHIND_MASKS):
        share = to_fit[turn::_SHARES] or to_fit[:1]
        last = measure_sensitivities(job, last, loss, read(share), masks_on=True)
    rivals = [last, first, replace(first, settings=replace(dense.settings, allocate="uniform"))]
    errors = _errors(_past_the_opening(replace(job, batches=held_out)), rivals, loss)
    of_last, of_first, of_uniform = errors
    # The last one gives the opening more weight, which the check cannot credit it with.
    is_last_good = of_last <= min(_NEARLY * of_first, of_uniform)
    best, error = (last, of_last) if is_last_good else (first, of_first)
    ratio = error / of_uniform if of_uniform else math.inf
    chosen = best if error <= of_uniform else rivals[2]
    return chosen.noting(error_over_uniform=ratio if math.isfinite(ratio) else None)


def _past_the_opening(job: CalibrationJob) -> CalibrationJob:
    """With the opening of each sequence dense, since its luck would drown any comparison."""
    lengths = [length for batch in job.batches if (length := sequence_length(job.model, batch))]
    return replace(job, dense_prefix=sink_tokens_of(min(chain(*job.gather(lengths)), default=0)))


def _divided(job: CalibrationJob, own_batches: int) -> tuple[list[int], list[int]]:
    """The numbers of all ranks' batches: those to fit on, and every fourth, to check on."""
    own = [index * job.ranks + job.rank for index in range(own_batches)]
    every = sorted(number for numbers in job.gather(own) for number in numbers)
    to_check = every[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY][:_MOST_HELD_OUT] or every[-1:]
    return [number for number in every if number not in to_check] or every, to_check


def _errors(job: CalibrationJob, runs: list[Run], loss: Loss | None) -> list[float]:
    """Of each run's masks. They are refined on these batches, so that their sparsities agree.

    The tokens' errors are added as their square roots. A few tokens would rule a plain sum, and
    make it too noisy to choose by.
    """
    rivals = [default_masks(job, recount(job, run)) for run in runs]
    errors = torch.zeros(len(runs), dtype=torch.float64)
    for batch in job.progress(job.batches, "checking against uniform"):
        error_of = _by_kl(job, batch) if loss is None else _by_loss(job, batch, loss)
        for index, masks in enumerate(rivals):
            with behind_masks(job, masks, {}):
                errors[index] += error_of(forward(job.model, batch)).sum().item()
    return torch.stack(job.gather(errors)).sum(0).square().nan_to_num(math.inf, math.inf).tolist()


def _by_kl(job: CalibrationJob, batch: Batch) -> Callable[[Any], Tensor]:
    dense = main_output(forward(job.model, batch))
    return lambda output: distances(job, batch, dense, main_output(output)).clamp(min=0).sqrt()


def _by_loss(job: CalibrationJob, batch: Batch, loss: Loss) -> Callable[[Any], Tensor]:
    """The change of the loss, example by example. Over a whole batch, changes cancel."""
    anchor = torch.zeros((), requires_grad=True)
    layer_hooks = {
        hook_point: GradientCheck(anchor)
        for hook_point in job.hook_points
        if not hook_point.unsupported_reason
    }
    with job.hooked(layer_hooks), frozen(job.model):
        value = loss_of(job, output := forward(job.model, batch), batch, loss, seed=0)
        dense = {
            at: y for at, y in enumerate(output_tensors(output)) if y.dim() and y.requires_grad
        }
        slopes = (
            torch.autograd.grad(value, list(dense.values()), allow_unused=True) if dense else ()
        )
    used = [
        (at, dense[at].detach(), s) for at, s in zip(dense, slopes, strict=True) if s is not None
    ]

    def error_of(sparse: Any) -> Tensor:
        if not used:  # only the user's own loss can read this output
            return (loss(sparse, to_device(job.model, batch)) - value.detach()).abs()
        got = output_tensors(sparse)
        changes = (torch.linalg.vecdot((got[at] - y).float(), s.float()) for at, y, s in used)
        return torch.cat([change.abs().flatten() for change in changes])

    return error_of
