"""Measures each layer's sensitivity: how much the loss suffers when its small inputs are zeroed.

If a mask drops the vector d from a token's input, the loss changes by about g . d, where g is the
gradient at that input. Here the square of that change is called the token's harm, and |d|^2 is
called its energy. A layer's sensitivity is its total harm over its total energy, with some
safeguards against noise. Squaring the whole dot product, and not each of its terms, takes into
account how a token's errors add up or cancel.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sparsecal._calibration.job import CalibrationJob
from sparsecal._errors import InputError, warn
from sparsecal._masking.mask import Mask
from sparsecal._model.batches import Batch, forward, frozen, non_padding_tokens, to_device
from sparsecal._model.layer_hook import HookPriority, LayerHook
from sparsecal._model.outputs import Loss, holds_logits, main_output
from sparsecal._model.tokens import RowInfo
from sparsecal._run.layers import sparsity_of
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._tuning.recount import default_masks, with_masks
from sparsecal._utils import name_some

# Shorter sequences are joined up to this many tokens, since a ratio of fewer would be too noisy.
_MIN_CHUNK_TOKENS = 200
# Attention sinks come early, so even in a long sequence only this many tokens are taken for them.
_MAX_SINK_TOKENS = 32
# A chunk's ratio of harm to energy is clipped at this many times the median chunk's.
_MAX_OVER_MEDIAN = 3.0
# The joint harm can exceed the harm by up to about this factor by chance alone.
_CHANCE_FACTOR = 3.0
# A trial mask drops at least this fraction of the non-zero inputs. With less, rounding errors would
# dominate the harm.
_MIN_TRIAL_SPARSITY = 0.25


def sink_tokens_of(length: int) -> int:
    """Return how many first tokens of a sequence of this length may be attention sinks."""
    return min(max(length // 8, 1), _MAX_SINK_TOKENS)


class _Sums(NamedTuple):
    """Sums over the tokens of one sequence at one hook point, or of a batch with no sequence axis.

    Attributes:
        batch_number: The number of the batch, among those of all ranks.
        tokens: How many tokens could be masked.
        harm: The sum of the squares of the tokens' changes of the loss.
        energy: The sum of the squares of the dropped values.
        joint_harm: The square of the sum of the tokens' changes of the loss.
    """

    batch_number: int
    tokens: float
    harm: float
    energy: float
    joint_harm: float


class _OnBackward(torch.autograd.Function):
    """Returns a copy of x, and calls `callback(saved, gradient)` when the gradient reaches it.

    A tensor hook would hold `saved` in a closure. This goes through `save_for_backward`, so that
    the caller's `saved_tensors_hooks` can move it to disk.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, saved: Tensor, callback: Callable[..., None]) -> Tensor:
        context.save_for_backward(saved)
        context.callback = callback
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        context.callback(context.saved_tensors[0].float(), gradient.float())
        return gradient, None, None


class _Probe(LayerHook):
    """Collects the harm and the energy of what a mask drops at one hook point.

    Attributes:
        anchor: A scalar zero that requires a gradient.
        applies_mask: Whether the layer gets the masked input. If not, the model stays dense.
        batch_number: The number of the current batch, which the caller keeps up to date.
        sums: The sums of each sequence so far.
    """

    order = HookPriority.MASK

    def __init__(self, mask: Mask, anchor: Tensor, applies_mask: bool) -> None:
        self.mask, self.anchor, self.applies_mask = mask, anchor, applies_mask
        # This lets gradients pass straight through the mask.
        mask.straight_through = True
        self.batch_number = 0
        self.sums: list[_Sums] = []

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        masked = self.mask.before(x, rows)
        # Adding the anchor makes a new tensor that requires a gradient. So layers with one input,
        # such as q, k and v, each get their own gradient.
        layer_input = (masked if self.applies_mask else x) + self.anchor
        return _OnBackward.apply(layer_input, (x - masked).detach(), partial(self._add, rows))

    def _add(self, rows: RowInfo, dropped: Tensor, gradient: Tensor) -> None:
        """Add the sums of one input's sequences. Both tensors are [..., in_features]."""
        change = torch.linalg.vecdot(dropped, gradient)
        energy = torch.linalg.vecdot(dropped, dropped)
        if not self.applies_mask and rows.dense is not None and change.dim() == 2:
            # What a mask does to an attention sink, which all later tokens attend to, is largely
            # luck, and a dense prompt spares such a token. So a change there counts only half.
            is_sink = rows.maskable.cumsum(1) < sink_tokens_of(change.shape[1])  # type: ignore[union-attr]
            change = change.where(~is_sink, change / 2)
        # The four rows become the last four fields of `_Sums`.
        terms = torch.stack([torch.ones_like(energy), change.square(), energy, change])
        terms = terms if rows.maskable is None else terms.where(rows.maskable, 0)
        has_sequences = dropped.dim() > 2
        sums = terms.cpu().double().view(4, len(dropped) if has_sequences else 1, -1).sum(2)
        # Without a sequence axis the rows are unrelated, so their joint harm is just their harm.
        sums[3] = sums[3].square() if has_sequences else sums[1]
        self.sums += [_Sums(self.batch_number, *of_sequence) for of_sequence in sums.T.tolist()]


def _sensitivity(sums_by_rank: Sequence[list[_Sums]]) -> float | None:
    """Return one hook point's harm over its energy, or None if that is not positive and finite."""
    # A chunk holds the last four fields of `_Sums`, for one long sequence or several short ones.
    chunks = [np.zeros(4)]
    for _, *fields in sorted(chain(*sums_by_rank), key=lambda sums: sums.batch_number):
        if chunks[-1][0] >= _MIN_CHUNK_TOKENS:
            chunks.append(np.zeros(4))
        chunks[-1] += fields
    if not (chunks := [chunk for chunk in chunks if chunk[2] > 0]):
        return None
    _, harm, energy, joint_harm = np.array(chunks).T
    # One chunk can hold most of a layer's harm by chance, so each chunk's ratio is limited. A limit
    # for each token would also cut the harm that comes in every chunk, at its attention sinks.
    ratios = harm / energy
    median = np.median(ratios)
    limit = math.inf if median == 0 else _MAX_OVER_MEDIAN * median
    sensitivity = float(np.average(ratios.clip(max=limit), weights=energy))
    if not 0 < sensitivity < math.inf:
        return None
    # The errors of a sequence's tokens may all push one way, as those of an encoder's frames do.
    # The joint harm shows that. It is noisy, since each sequence gives only one value, so it counts
    # only where it is well above the harm.
    return sensitivity * max(1.0, float(joint_harm.sum() / harm.sum()) / _CHANCE_FACTOR)


def _probe_threshold(run: Run, record: Record) -> float:
    """Return the threshold at which to measure a layer's sensitivity.

    That is the allocated threshold, if the layer has one above 0. Otherwise it is a trial threshold
    that drops the target's fraction of the non-zero inputs, so that it drops some after a ReLU too.
    """
    name, seen, target = record.layer.name, record.seen, run.settings.sparsity
    if record.sensitivity and run.thresholds[name]:
        return run.thresholds[name]
    assert target is not None
    fraction = max(sparsity_of(target, name), _MIN_TRIAL_SPARSITY)
    return seen.threshold(fraction + (1 - fraction) * seen.sparsity_at(0)) if seen.max else 0.0


def _sampled_label_loss(job: CalibrationJob, output: Any, batch: Batch, seed: int) -> Tensor:
    """Return the cross-entropy on labels that are sampled from the model's own predictions.

    Its squared gradient estimates the Fisher information, which is the curvature of the KL
    divergence from the dense model.
    """
    logits = main_output(output)
    if not holds_logits(job.model, logits):
        raise InputError(
            "allocate='sensitivity' needs loss= unless the model is a language model or classifier"
        )
    is_real = non_padding_tokens(job.model, batch, logits)
    logits = (logits.flatten(0, -2) if is_real is None else logits[is_real]).float()
    # A generator of its own leaves the user's random state alone, and gives a batch the same labels
    # on any device and rank.
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    cumulative = logits.detach().softmax(-1).cumsum_(-1)
    labels = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).flatten()
    return cross_entropy(logits, labels.clamp(max=logits.shape[-1] - 1), reduction="sum")


def loss_of(job: CalibrationJob, output: Any, batch: Batch, loss: Loss | None, seed: int) -> Tensor:
    """Return the user's loss of an output, or without one the loss on labels sampled by `seed`."""
    if loss is None:
        value = _sampled_label_loss(job, output, batch, seed)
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
    masks_on: bool = False,
) -> Run:
    """Return the run with a sensitivity in the record of each masked layer.

    If the run has sensitivities already, the new ones are measured at the thresholds that those
    lead to. Old and new are then combined by their geometric mean, or the allocation would
    overshoot.

    Args:
        job: The model.
        run: The run whose histograms give the thresholds to measure at.
        loss: The user's loss function, or None to use the model's own logits.
        batches: This rank's batches to measure on, each with its number.
        masks_on: Whether to take the gradients of the masked model, and not of the dense one.
    """
    anchor = torch.zeros((), requires_grad=True)
    thresholds = {r.layer.name: _probe_threshold(run, r) for r in run.records if r.observed}
    masks = default_masks(job, thresholds)
    probes = {point: _Probe(mask, anchor, masks_on) for point, mask in masks.items()}
    with with_masks(job, probes, {}), frozen(job.model):
        for number, batch in batches:
            for probe in probes.values():
                probe.batch_number = number
            value = loss_of(job, forward(job.model, batch), batch, loss, seed=number)
            # The gradient itself is not needed. The probes collect their sums on its way back.
            torch.autograd.grad(value, anchor)
    sums_by_point = zip(*job.gather([probe.sums for probe in probes.values()]), strict=True)
    sensitivities = dict(zip(probes, map(_sensitivity, sums_by_point), strict=True))
    point_of = {layer: point for point in job.hook_points for layer in point.layers}

    def updated(record: Record) -> Record:
        point, old = point_of[record.layer], record.sensitivity
        new = sensitivities.get(point) if record.observed else None
        mean = math.sqrt(old * new) if old and new else old or new
        return replace(record, sensitivity=mean, expert_group=point.expert_group)

    return run.with_records(map(updated, run.records))


def check_sensitivities(run: Run) -> None:
    """Warn of masked layers that got no sensitivity, and raise an InputError if none got one.

    An expert counts as measured if any expert of its group was.
    """
    masked = [r for r in run.records if r.observed and r.layer.masked_by_default]
    if not (measured := {r.expert_group or r.layer for r in masked if r.sensitivity}):
        raise InputError("the loss gives no layer a finite gradient other than zero")
    if missing := [r.layer.name for r in masked if (r.expert_group or r.layer) not in measured]:
        warn(f"no usable gradient reached {name_some(missing)}; they get the uniform target")
