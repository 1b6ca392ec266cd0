"""Checks on one batch that a model gives the gradients that allocating and correcting need."""

from itertools import islice

import torch
from torch import Tensor

from sparsecal._calibration.job import CalibrationJob
from sparsecal._errors import InputError
from sparsecal._model.batches import (
    Batch,
    evaluating,
    forward,
    frozen,
)
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.outputs import Loss, main_output
from sparsecal._model.tokens import RowInfo
from sparsecal._run.record import Settings
from sparsecal._tuning.correct import distances
from sparsecal._tuning.sensitivity import loss_of


def check_method(job: CalibrationJob, settings: Settings, loss: Loss | None) -> None:
    """Refuse a method that cannot work on this model, at the cost of one batch at most."""
    hook_points = [
        hook_point
        for hook_point in job.hook_points
        if not hook_point.unsupported_reason
        and any(
            each.masked_by_default and each.name not in job.skipped for each in hook_point.layers
        )
    ]
    if settings.refine and not hook_points:
        raise InputError(
            "there is no layer to mask, so nothing to refine: the output head, routers and "
            "adapters stay dense, and every other layer is left out or cannot be seen"
        )
    if settings.allocate == "uniform" and not settings.correct:
        return
    refusal = None
    try:
        with evaluating(job.model), torch.inference_mode(False), torch.no_grad():
            for batch in islice(job.batches, 1):
                _try_gradients(job, hook_points, settings, loss, batch)
    except InputError as error:
        refusal = str(error)
    if refusal := next(filter(None, job.gather(refusal)), None):  # the ranks stop together
        raise InputError(refusal)


def _try_gradients(
    job: CalibrationJob,
    hook_points: list[HookPoint],
    settings: Settings,
    loss: Loss | None,
    batch: Batch,
) -> None:
    # As in the run itself, a pass without gradients comes first: some layers repack in that one.
    dense = forward(job.model, batch)
    anchor = torch.zeros((), requires_grad=True)
    checks = {hook_point: GradientCheck(anchor) for hook_point in hook_points}
    method = "correct" if settings.allocate == "uniform" else "allocate"
    refusal = f"{method} needs gradients, which this model does not give ({{}}): use refine instead"
    with job.hooked(checks), frozen(job.model):
        output = forward(job.model, batch)
        if blocked := [hook_point for hook_point, check in checks.items() if not check.passes]:
            cause = f"{blocked[0].layers[0].name}, a {type(blocked[0].module).__name__}, stops them"
            raise InputError(refusal.format(cause))
        if settings.correct:
            value = distances(job, batch, main_output(dense), main_output(output)).mean()
        if settings.allocate != "uniform":
            value = loss_of(job, output, batch, loss, seed=0)
        try:
            torch.autograd.grad(value, anchor)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(refusal.format(str(error).partition("\n")[0])) from error


class GradientCheck(LayerHook):
    """Notes whether a layer passes a gradient from its output on to its input."""

    changes_output = True
    passes = True

    def __init__(self, anchor: Tensor) -> None:
        self.anchor = anchor

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        return x + self.anchor

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        if isinstance(y, Tensor) and y.is_floating_point() and torch.is_grad_enabled():
            self.passes &= y.requires_grad
        return y
