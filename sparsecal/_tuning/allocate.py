"""Gives each layer its own sparsity, and keeps that only if it beats one sparsity for all.

A run whose records have sensitivities computes the allocated thresholds itself. This module decides
which batches the sensitivities are measured on, and compares the outcomes on the other batches.
"""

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
from sparsecal._tuning.recount import default_masks, recount, with_masks
from sparsecal._tuning.sensitivity import (
    check_sensitivities,
    loss_of,
    measure_sensitivities,
    sink_tokens_of,
)

# Every fourth batch is held out for the comparison, which leaves most for the sensitivities. The
# held-out batches are kept in memory, so their number is limited.
_HELD_OUT_EVERY, _MAX_HELD_OUT = 4, 8
# The allocation that was measured with masks on wins even with this many times the error of the one
# that was measured on the dense model. It gives the attention-sink tokens more weight, for which it
# gets no credit in the comparison, because the comparison leaves those tokens dense.
_MASKED_TOLERANCE = 1.03
# The sensitivities are measured again with masks on in two rounds. To save time, each round takes
# only one of three shards of the batches.
_MASKED_ROUNDS, _SHARDS = 2, 3


def allocate_if_better(job: CalibrationJob, dense: Run, loss: Loss | None, num_batches: int) -> Run:
    """Return whichever of two allocations and the uniform run does best on held-out batches.

    The first allocation comes from the dense model's gradients. The second starts from the first,
    and measures again with the masks on. That reveals fragile layers which the dense model hides,
    and most models gain by it. But a mask can empty a token whose inputs are all small. A norm
    after that layer, as OLMo has, then multiplies all earlier gradients many times over, and the
    last layers seem not to matter. So both allocations are tried.

    Args:
        job: The model and its batches.
        dense: The run of the first sweep, with the requested settings.
        loss: The user's loss function, or None to use the model's own logits.
        num_batches: How many batches this rank has.
    """
    to_fit, to_hold_out = _split_batches(job, num_batches)
    held_out: list[Batch] = []

    def read(wanted: Sequence[int], to_keep: Sequence[int] = ()) -> Iterator[tuple[int, Batch]]:
        for number, batch in job.numbered("taking gradients"):
            # A held-out batch is kept, since a shuffled source would not give it again.
            if number in to_keep:
                held_out.append(batch)
            if number in wanted:
                yield number, batch

    first = last = measure_sensitivities(job, dense, loss, read(to_fit, to_hold_out))
    check_sensitivities(first)
    for index in range(_MASKED_ROUNDS):
        shard = to_fit[index::_SHARDS] or to_fit[:1]
        last = measure_sensitivities(job, last, loss, read(shard), masks_on=True)
    uniform = replace(first, settings=replace(dense.settings, allocate="uniform"))
    comparison = _comparison_job(job, held_out)
    last_error, first_error, uniform_error = _errors(comparison, [last, first, uniform], loss)
    is_last_good = last_error <= min(_MASKED_TOLERANCE * first_error, uniform_error)
    best, error = (last, last_error) if is_last_good else (first, first_error)
    ratio = error / uniform_error if uniform_error else math.inf
    chosen = best if error <= uniform_error else uniform
    return chosen.with_settings(error_over_uniform=ratio if math.isfinite(ratio) else None)


def _split_batches(job: CalibrationJob, num_batches: int) -> tuple[list[int], list[int]]:
    """Return the numbers of all ranks' batches to fit on, and of those to hold out.

    At least the last batch is held out. If there is only one batch, it serves for both.
    """
    local = [index * job.ranks + job.rank for index in range(num_batches)]
    numbers = sorted(chain(*job.gather(local)))
    held_out = numbers[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY][:_MAX_HELD_OUT] or numbers[-1:]
    return [number for number in numbers if number not in held_out] or numbers, held_out


def _comparison_job(job: CalibrationJob, held_out: list[Batch]) -> CalibrationJob:
    """Return a job on the held-out batches that leaves each sequence's first tokens unmasked.

    Masking those changes the loss so erratically that it hides the difference between candidates.
    """
    lengths = [length for batch in held_out if (length := sequence_length(job.model, batch))]
    shortest = min(chain(*job.gather(lengths)), default=0)
    return replace(job, batches=held_out, dense_prefix=sink_tokens_of(shortest))


def _errors(job: CalibrationJob, runs: list[Run], loss: Loss | None) -> list[float]:
    """Return the error that each run's masks cause on the job's batches.

    Each run is first refined on those batches, so that the runs have the same sparsity. The tokens'
    squared errors are added as their square roots, and the sum is squared again. A few tokens would
    dominate a plain sum, and make it too noisy to choose by.
    """
    candidates = [default_masks(job, recount(job, run)) for run in runs]
    errors = torch.zeros(len(runs), dtype=torch.float64)
    for batch in job.progress(job.batches, "checking against uniform"):
        error_of = _kl_error(job, batch) if loss is None else _loss_error(job, batch, loss)
        for index, masks in enumerate(candidates):
            with with_masks(job, masks, {}):
                errors[index] += error_of(forward(job.model, batch)).sum().item()
    return torch.stack(job.gather(errors)).sum(0).square().nan_to_num(math.inf, math.inf).tolist()


def _kl_error(job: CalibrationJob, batch: Batch) -> Callable[[Any], Tensor]:
    """Return a function from a masked output to the square root of each token's KL divergence."""
    dense = main_output(forward(job.model, batch))
    return lambda output: distances(job, batch, dense, main_output(output)).clamp(min=0).sqrt()


def _loss_error(job: CalibrationJob, batch: Batch, loss: Loss) -> Callable[[Any], Tensor]:
    """Return a function from a masked output to the absolute change of the loss in each row.

    Over a whole batch, the changes would cancel. So each row's change is estimated to first order,
    as the dot product of the change of its output with the gradient of the loss at that output.
    """
    anchor = torch.zeros((), requires_grad=True)
    hooks = {p: GradientCheck(anchor) for p in job.hook_points if not p.unsupported_reason}
    with job.hooked(hooks), frozen(job.model):
        output = forward(job.model, batch)
        dense_loss = loss_of(job, output, batch, loss, seed=0)
        dense = {i: y for i, y in enumerate(output_tensors(output)) if y.dim() and y.requires_grad}
        tensors = list(dense.values())
        gradients = torch.autograd.grad(dense_loss, tensors, allow_unused=True) if dense else ()
    # This holds the index, dense value and gradient of each output tensor that the loss uses.
    pairs = zip(dense, gradients, strict=True)
    used = [(i, dense[i].detach(), gradient) for i, gradient in pairs if gradient is not None]

    def error_of(masked_output: Any) -> Tensor:
        if not used:
            # Only the user's own loss can read this kind of output.
            return (loss(masked_output, to_device(job.model, batch)) - dense_loss.detach()).abs()
        masked = output_tensors(masked_output)
        changes = (torch.linalg.vecdot((masked[i] - y).float(), g.float()) for i, y, g in used)
        return torch.cat([change.abs().flatten() for change in changes])

    return error_of
