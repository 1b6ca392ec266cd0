"""Checks on one batch that a model gives the gradients that allocating and correcting need."""

from itertools import islice

import torch
from torch import Tensor

from sparsecal._calibration.job import CalibrationJob
from sparsecal._errors import InputError
from sparsecal._model.batches import Batch, evaluating, forward, frozen
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.outputs import Loss, main_output
from sparsecal._model.tokens import RowInfo
from sparsecal._run.record import Settings
from sparsecal._tuning.correct import distances
from sparsecal._tuning.sensitivity import loss_of


def check_method(job: CalibrationJob, settings: Settings, loss: Loss | None) -> None:
    """Refuse a method that cannot work on this model, before any sweep has been spent on it.

    Args:
        job: The model and its batches, of which at most one is used.
        settings: The requested settings.
        loss: The user's loss function for allocation, if there is one.

    Raises:
        InputError: If there is no layer to mask, or if the method needs gradients that the model
            does not give. If one rank raises it, all do.
    """
    points = [
        point
        for point in job.hook_points
        if not point.unsupported_reason
        and any(layer.masked_by_default and layer.name not in job.skipped for layer in point.layers)
    ]
    if settings.refine and not points:
        raise InputError(
            "there is no layer to mask, so nothing to refine: the output head, routers and "
            "adapters stay dense, and every other layer is excluded or cannot be hooked"
        )
    if settings.allocate == "uniform" and not settings.correct:
        return
    message = None
    try:
        with evaluating(job.model), torch.inference_mode(False), torch.no_grad():
            for batch in islice(job.batches, 1):
                _try_gradients(job, points, settings, loss, batch)
    except InputError as error:
        message = str(error)
    # The ranks stop together, or the others would hang in their next collective.
    if message := next(filter(None, job.gather(message)), None):
        raise InputError(message)


def _try_gradients(
    job: CalibrationJob,
    points: list[HookPoint],
    settings: Settings,
    loss: Loss | None,
    batch: Batch,
) -> None:
    """Take the gradient that the method will take, and raise an InputError if that fails."""
    # As in the real run, a call without gradients comes first. Some layers repack their weights in
    # such a call.
    dense = forward(job.model, batch)
    anchor = torch.zeros((), requires_grad=True)
    checks = {point: GradientCheck(anchor) for point in points}
    method = "correct" if settings.allocate == "uniform" else "allocate"
    message = f"{method} needs gradients, which this model does not give ({{}}): use refine instead"
    with job.hooked(checks), frozen(job.model):
        output = forward(job.model, batch)
        if blocked := [point for point, check in checks.items() if not check.has_gradient]:
            cause = f"{blocked[0].layers[0].name}, a {type(blocked[0].module).__name__}, stops them"
            raise InputError(message.format(cause))
        if settings.correct:
            objective = distances(job, batch, main_output(dense), main_output(output)).mean()
        if settings.allocate != "uniform":
            objective = loss_of(job, output, batch, loss, seed=0)
        try:
            torch.autograd.grad(objective, anchor)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(message.format(str(error).partition("\n")[0])) from error


class GradientCheck(LayerHook):
    """Makes a layer's input require a gradient, and notes whether the layer's output then does.

    Attributes:
        anchor: A scalar zero that requires a gradient. The weights are frozen, so adding this to
            an input is what makes autograd record a graph.
        has_gradient: Whether every output so far has required a gradient.
    """

    changes_output = True
    has_gradient = True

    def __init__(self, anchor: Tensor) -> None:
        self.anchor = anchor

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        return x + self.anchor

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        if isinstance(y, Tensor) and y.is_floating_point() and torch.is_grad_enabled():
            self.has_gradient &= y.requires_grad
        return y
