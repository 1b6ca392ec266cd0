"""How much the loss cares about each layer's small inputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsecal._calibration.job import CalibrationJob
from sparsecal._errors import InputError, warn
from sparsecal._masking.mask import Mask
from sparsecal._model.batches import Batch, forward, frozen, real_tokens, to_device
from sparsecal._model.layer_hook import HookPriority, LayerHook
from sparsecal._model.outputs import Loss, holds_logits, main_output
from sparsecal._model.tokens import RowInfo
from sparsecal._run.layers import Target, sparsity_of
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._tuning.recount import behind_masks, default_masks
from sparsecal._utils import name_some

_FEWEST_TOKENS = 200
_LONGEST_OPENING = 32
_MOST_OVER_MEDIAN = 3.0
_CHANCE_FACTOR = 3.0
_LEAST_TRIAL = 0.25  # of the non-zero inputs: with fewer dropped, rounding would rule the harm


def sink_tokens_of(tokens: int) -> int:
    """How many first tokens of a sequence are its opening."""
    return min(max(tokens // 8, 1), _LONGEST_OPENING)


class _Sums(NamedTuple):
    """Over the tokens of one sequence at one site, or over a batch that has no such axis."""

    batch: int  # its number
    tokens: float
    harm: float  # each token's change of the loss, squared
    energy: float  # the squares of what was dropped
    joint_harm: float  # the square of the sum of those changes


class _Meeting(torch.autograd.Function):
    """Calls `meet(kept, gradient)` at x. Unlike a hook, it lets a caller move `kept` to disk."""

    @staticmethod
    def forward(context: Any, x: Tensor, kept: Tensor, meet: Callable[..., None]) -> Tensor:
        context.save_for_backward(kept)
        context.meet = meet
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        context.meet(context.saved_tensors[0].float(), gradient.float())
        return gradient, None, None


class _Probe(LayerHook):
    """Weighs what a mask drops against the gradient there. Unless it `masks`, it only looks.

    Per token, dropping d changes the loss by about gradient . d. Squaring that sum, rather than
    each of its terms, keeps the ways in which a token's errors add up or cancel.
    """

    order = HookPriority.MASK

    def __init__(self, mask: Mask, anchor: Tensor, masks: bool) -> None:
        self.mask, self.anchor, self.masks, mask.is_training = mask, anchor, masks, True
        self.batch = 0  # its number
        self.sequences: list[_Sums] = []

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        # Adding the anchor, a zero that requires grad, gives q, k and v separate gradients.
        masked = self.mask.before(x, rows)
        own, dropped = (masked if self.masks else x) + self.anchor, (x - masked).detach()
        return _Meeting.apply(own, dropped, partial(self._add, rows))

    def _add(self, rows: RowInfo, dropped: Tensor, gradient: Tensor) -> None:
        change, energy = (torch.linalg.vecdot(dropped, each) for each in (gradient, dropped))
        if not self.masks and rows.dense is not None and change.dim() == 2:
            # What a mask does to a token that all later ones attend to is largely luck, and a dense
            # prompt spares it. Such tokens come early, so there a change counts half.
            is_opening = rows.maskable.cumsum(1) < sink_tokens_of(change.shape[1])  # type: ignore[union-attr]
            change = change.where(~is_opening, change / 2)
        tokens = torch.stack([torch.ones_like(energy), change.square(), energy, change])
        tokens = tokens if rows.maskable is None else tokens.where(rows.maskable, 0)
        has_sequences = dropped.dim() > 2
        sums = tokens.cpu().double().view(4, len(dropped) if has_sequences else 1, -1).sum(2)
        sums[3] = sums[3].square() if has_sequences else sums[1]
        self.sequences += [_Sums(self.batch, *each) for each in sums.T.tolist()]


def _sensitivity(shares: Sequence[list[_Sums]]) -> float | None:
    """Harm over energy, from the share of each rank."""
    joined = [np.zeros(4)]
    for _, *sums in sorted(chain(*shares), key=lambda each: each.batch):
        if joined[-1][0] >= _FEWEST_TOKENS:  # short sequences are joined
            joined.append(np.zeros(4))
        joined[-1] += sums
    if not (joined := [each for each in joined if each[2] > 0]):
        return None
    _, harm, energy, joint_harm = np.array(joined).T
    # One window can hold most of a layer's harm by chance. A limit for each token would also cut
    # the harm that comes in every window, at the few tokens that the others attend to.
    ratios = harm / energy
    most = _MOST_OVER_MEDIAN * np.median(ratios) or math.inf
    found = float(np.average(ratios.clip(max=most), weights=energy))
    if not 0 < found < math.inf:
        return None
    # The errors of a sequence's tokens may all push one way, as those of an encoder's frames do.
    # With one figure a sequence that is noisy, so it counts only where it stands well clear.
    return found * max(1.0, float(joint_harm.sum() / harm.sum()) / _CHANCE_FACTOR)


def _trial_threshold(record: Record, target: Target) -> float:
    """Drops the target's share of the non-zero inputs, so that even behind a ReLU it drops some."""
    seen, share = record.seen, max(sparsity_of(target, record.layer.name), _LEAST_TRIAL)
    return seen.threshold(share + (1 - share) * seen.sparsity_at(0)) if seen.max else 0.0


def _own_label_loss(job: CalibrationJob, output: Any, batch: Batch, seed: int) -> Tensor:
    """Cross-entropy on labels drawn from the model itself: its squared gradient estimates the
    Fisher information, which is the curvature of the KL divergence."""
    logits = main_output(output)
    if not holds_logits(job.model, logits):
        raise InputError(
            "allocate='sensitivity' needs loss= for a model that is no language model or classifier"
        )
    real = real_tokens(job.model, batch, logits)
    logits = (logits.flatten(0, -2) if real is None else logits[real]).float()
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    cumulative = logits.detach().softmax(-1).cumsum_(-1)
    labels = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).flatten()
    return torch.nn.functional.cross_entropy(
        logits, labels.clamp(max=logits.shape[-1] - 1), reduction="sum"
    )


def loss_of(job: CalibrationJob, output: Any, batch: Batch, loss: Loss | None, seed: int) -> Tensor:
    if loss is None:
        value = _own_label_loss(job, output, batch, seed)
    else:
        value = loss(output, to_device(job.model, batch))
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise InputError("loss must return a scalar tensor that depends on the output")
    return value


def measure_sensitivities(
    job: CalibrationJob,
    run: Run,
    loss: Loss | None,
    batches: Iterable[tuple[int, Batch]],
    masks_on: bool,
) -> Run:
    """The run with each masked layer's loss per unit of squared input that is dropped.

    If the run has sensitivities already, these are measured at its thresholds, and are averaged
    with its own, or the allocation would overshoot.
    """
    anchor, target = torch.zeros((), requires_grad=True), run.settings.sparsity
    assert target is not None
    thresholds = {
        r.layer.name: (r.sensitivity and run.thresholds[r.layer.name])
        or _trial_threshold(r, target)
        for r in run.records
        if r.observed
    }
    masks = default_masks(job, thresholds)
    probes = {hook_point: _Probe(mask, anchor, masks_on) for hook_point, mask in masks.items()}
    with behind_masks(job, probes, {}), frozen(job.model):
        for number, batch in batches:
            for probe in probes.values():
                probe.batch = number
            value = loss_of(job, forward(job.model, batch), batch, loss, seed=number)
            torch.autograd.grad(value, anchor)
    shares = zip(*job.gather([probe.sequences for probe in probes.values()]), strict=True)
    by_hook_point = dict(zip(probes, map(_sensitivity, shares), strict=True))
    hook_points = {
        layer: hook_point for hook_point in job.hook_points for layer in hook_point.layers
    }

    def updated(record: Record) -> Record:
        hook_point, old = hook_points[record.layer], record.sensitivity
        new = by_hook_point.get(hook_point) if record.observed else None
        mean = math.sqrt(old * new) if old and new else old or new
        return replace(record, sensitivity=mean, expert_group=hook_point.expert_group)

    return run.with_records(map(updated, run.records))


def check_sensitivities(run: Run) -> None:
    wanted = [r for r in run.records if r.observed and r.layer.masked_by_default]
    if not (measured := {r.expert_group or r.layer for r in wanted if r.sensitivity}):
        raise InputError("the loss gives no layer a finite gradient other than zero")
    if blind := [r.layer.name for r in wanted if (r.expert_group or r.layer) not in measured]:
        warn(f"no usable gradient reached {name_some(blind)}; they get the uniform target")
