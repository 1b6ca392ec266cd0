"""The stages that follow the first sweep of `calibrate`: allocate, refine, correct and exact."""

from dataclasses import replace

import torch
from torch import nn

from sparsecal._calibration.job import CalibrationJob
from sparsecal._masking.mask_hooks import holds_masks, require_dense
from sparsecal._model.outputs import Loss
from sparsecal._run.record import Settings
from sparsecal._run.run import Run
from sparsecal._tuning.allocate import allocate_or_not
from sparsecal._tuning.correct import learn_biases
from sparsecal._tuning.exact import make_exact
from sparsecal._tuning.gradient_check import check_method
from sparsecal._tuning.recount import recount

__all__ = ["check_method", "dense_model", "improve"]


def dense_model(model: nn.Module) -> nn.Module:
    """Return the model to calibrate: a loaded model without its masks, or any other as it is."""
    if isinstance(model, nn.Module) and holds_masks(model):
        from sparsecal._hf.serialization.sparse_model import dense_copy  # This is slow to import.

        model = dense_copy(model)
    require_dense(model, "calibrating")
    return model


def improve(
    job: CalibrationJob,
    run: Run,
    settings: Settings,
    loss: Loss | None,
    own_batches: int,
    is_brief: bool,
) -> Run:
    def as_wanted(run: Run) -> Run:
        done = replace(settings, steps=run.settings.steps)
        return Run(run.records, done, run.history.frozen())

    run, masks = as_wanted(run), None
    if settings.allocate == "sensitivity":
        with torch.inference_mode(False), torch.no_grad():
            run = allocate_or_not(job, run, loss, own_batches)
    if settings.refine and not is_brief:
        run = recount(job, run)
    if settings.correct:
        with torch.inference_mode(False), torch.no_grad():
            run = learn_biases(job, run)
    if settings.refine:  # the stages above moved the thresholds, so count again with those masks on
        masks, run = run, recount(job, run)
    return make_exact(job, run, masks) if settings.exact else run
