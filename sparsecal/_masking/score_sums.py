"""Accumulates the differences between dense and masked outputs, and turns them into scores."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sparsecal._errors import InputError, warn
from sparsecal._masking.mask import Mask, RuleMask
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.outputs import divergences
from sparsecal._model.tokens import RowInfo
from sparsecal._run.evaluation import Evaluation
from sparsecal._run.layers import mean_sparsities
from sparsecal._schemes import DRAFT_INPUT_FRACTION, REFINED_FRACTION
from sparsecal._utils import IGNORED_LABEL

# Outputs are compared in chunks of this many tokens, to bound the [tokens, vocabulary] temporaries.
_CHUNK_TOKENS = 128
# Two losses count as equal within this relative difference, as a loss in bf16 and in fp32 are.
_LOSS_TOLERANCE = 0.02


def _sum_of_cosines(dense: Tensor, sparse: Tensor) -> float:
    """Sum the cosine similarities between the rows of two tensors [rows, size]."""
    cosines = torch.cosine_similarity(dense, sparse, eps=1e-30)
    # Equal rows get a cosine of 1 even if they are all zero, as padding may be.
    return cosines.where((dense != sparse).any(1), 1).sum().item()


def _exp(value: float) -> float:
    """Return e to the power of the value, or infinity where `math.exp` would raise an error."""
    return torch.tensor(value, dtype=torch.float64).exp().item()


class _ReadCounter(ZeroCounter):
    """A `ZeroCounter` that also works out how many bits of weights the kernels would read."""

    def __init__(self, point: HookPoint, mask: LayerHook) -> None:
        super().__init__(point)
        self._mask = mask
        # This second counter counts the inputs that skip their residual row.
        self._residual = ZeroCounter(point, self._residual_x) if point.has_residual_rows else None

    def _residual_x(self, x: Tensor, rows: RowInfo) -> Tensor:
        """Return x with zeros at the inputs that skip their residual row, or that have none."""
        x = self._mask.arguments(x, rows).get("second_input", x)
        if (channels := self._point.second_inputs) is None:
            return x
        channels = channels.to(x.device).long()
        has_row = x.new_zeros(len(channels), x.shape[-1]).scatter(1, channels, 1)
        return x * has_row[0 if rows.expert is None else rows.expert]

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if self._residual:
            self._residual.before(x, rows)
        return super().before(x, rows)

    def bits_read(self) -> list[float]:
        """Return each layer's mean bits read per weight, or NaN if another library quantized it."""
        zeros, elements = self.totals.cpu().double()
        rows_per_input = 1 - zeros / elements
        if self._residual:
            rows_per_input += 1 - self._residual.totals[0].cpu() / elements
        if self._point.is_two_stage:
            # A row of the second stage has about 1.5 times the bits of a row of the draft.
            rows_per_input = rows_per_input.clamp(max=DRAFT_INPUT_FRACTION) + 1.5 * REFINED_FRACTION
        if scheme := self._point.scheme:
            return (rows_per_input * scheme.row_bits).tolist()
        weight = getattr(self._point.module, self._point.projection or "weight", None)
        if isinstance(weight, Tensor) and weight.is_floating_point():
            return (rows_per_input * 8 * weight.itemsize).tolist()
        return [math.nan] * len(rows_per_input)


class ScoreSums:
    """The running sums from which one set of masks gets its `Evaluation`.

    Attach `counters` while the masked model runs, give each pair of dense and masked outputs to the
    `add_*` methods, and then call `evaluation`.

    Attributes:
        counters: For each masked hook point, the hook that counts its zeros.
    """

    def __init__(
        self, masks: Mapping[HookPoint, Mask | RuleMask], hook_points: Sequence[HookPoint]
    ) -> None:
        """Start with empty sums.

        Args:
            masks: The masks that are scored.
            hook_points: All the model's hook points. The unmasked ones count for overall sparsity.
        """
        self._masks = masks
        self._layers = [layer for point in hook_points for layer in point.layers]
        self._token_kls: list[float] = []
        # Under "metric" and "dense_metric", this holds the sum of each value of the user's metric.
        self._metrics: dict[str, dict[Any, float]] = {}
        self._sums: dict[str, float] = defaultdict(int)
        self.counters = {point: _ReadCounter(point, mask) for point, mask in masks.items()}

    def add_outputs(
        self, dense: Tensor, sparse: Tensor, kept: Tensor | None, are_logits: bool
    ) -> None:
        """Add one batch of outputs of any model but a language model.

        Args:
            dense, sparse: The main outputs [batch, ...] of the dense and the masked model.
            kept: True at the positions to score, [batch, tokens]. None scores the whole output.
            are_logits: Whether the outputs are a classifier's logits, which get a KL, not a cosine.
        """
        if are_logits:
            for example, pair in enumerate(zip(dense, sparse, strict=True)):
                p, q = (torch.atleast_2d(x) if kept is None else x[kept[example]] for x in pair)
                if len(p):
                    self.add_sequence(p, q, p.new_full([len(p)], IGNORED_LABEL, dtype=torch.long))
        if kept is not None:
            dense, sparse = dense[kept], sparse[kept]
        # A row is one embedding, or a whole image.
        rows = (x.flatten(1) if x.dim() > 3 else torch.atleast_2d(x) for x in (dense, sparse))
        chunks = (x.flatten(0, -2).split(_CHUNK_TOKENS) for x in rows)
        for expected, actual in zip(*chunks, strict=True):
            expected, actual = expected.float(), actual.float()
            self._sums["squared_error"] += (actual - expected).square().sum().item()
            self._sums["squared_norm"] += expected.square().sum().item()
            if not are_logits and expected.shape[1] > 1:
                self._sums["cosine"] += _sum_of_cosines(expected, actual)
                self._sums["rows"] += len(expected)

    def add_embeddings(self, dense: Tensor | None, sparse: Tensor | None) -> None:
        """Add pooled embeddings [batch, ...], whose cosine replaces that of the tokens."""
        if dense is not None and sparse is not None:
            pair = (x.flatten(1).float().to(dense.device) for x in (dense, sparse))
            self._sums["pooled_cosine"] += _sum_of_cosines(*pair)
            self._sums["pooled_rows"] += len(dense)

    def add_returned_loss(self, dense: float, sparse: float, labels: int) -> None:
        """Add the mean losses that the dense and the masked model returned for `labels` labels."""
        if labels:
            self._sums["returned_dense_nll"] += labels * dense
            self._sums["returned_nll"] += labels * sparse
            self._sums["returned_targets"] += labels

    def add_sequence(self, dense: Tensor, sparse: Tensor, targets: Tensor) -> None:
        """Add the logits at the scored positions of one sequence.

        Args:
            dense, sparse: The logits [tokens, vocabulary] of the dense and the masked model.
            targets: The token that each position should predict, or IGNORED_LABEL. [tokens].
        """
        sums, kl, tokens = self._sums, 0.0, len(targets)
        chunks = (x.split(_CHUNK_TOKENS) for x in (dense, sparse, targets))
        for p, q, target in zip(*chunks, strict=True):
            token_kls = divergences(p, q)
            self._token_kls += token_kls.tolist()
            kl += token_kls.sum().item()
            sums["top1_matches"] += (p.argmax(-1) == q.argmax(-1)).sum().item()
            sums["dense_nll"] += cross_entropy(p.float(), target, reduction="sum").item()
            sums["nll"] += cross_entropy(q.float(), target, reduction="sum").item()
        sums["targets"] += (targets != IGNORED_LABEL).sum().item()
        # The standard error of the KL needs the second moments of each sequence's KL and length.
        moments = {"kl*kl": kl * kl, "kl*tokens": kl * tokens, "tokens*tokens": tokens**2}
        for key, value in {"kl": kl, "tokens": tokens, "sequences": 1, **moments}.items():
            sums[key] += value

    def add_metric(self, dense: Any, sparse: Any, examples: int) -> None:
        """Add the user's metric for one batch. Each value is a number, or {name: number}."""
        self._sums["examples"] += examples
        for field, metric in (("dense_metric", dense), ("metric", sparse)):
            values = metric if isinstance(metric, Mapping) else {None: metric}
            totals = self._metrics.setdefault(field, dict.fromkeys(values, 0.0))
            if totals.keys() != values.keys():
                raise InputError("metric must return the same names for every batch")
            for name, value in values.items():
                totals[name] += examples * float(value)

    def _mean_metrics(self) -> dict[str, Any]:
        """Return `metric` and `dense_metric`, each in the form that the user's function gave."""
        metrics = {}
        for field, totals in self._metrics.items():
            means = {name: total / self._sums["examples"] for name, total in totals.items()}
            metrics[field] = means.get(None, means)
        return metrics

    def _logit_scores(self) -> dict[str, float]:
        """Return the KL, its spread and the top-1 agreement, if any logits were added."""
        sums, sequences = self._sums, self._sums["sequences"]
        if not sums["tokens"]:
            return {}
        kl = sums["kl"] / sums["tokens"]
        scores = {"kl": kl, "top1_agreement": sums["top1_matches"] / sums["tokens"]}
        # An infinite KL would make numpy warn.
        with np.errstate(invalid="ignore"):
            scores["kl_p99"] = float(np.quantile(self._token_kls, 0.99))
        if sequences > 1:
            # The tokens of one sequence are not independent, so this is the standard error of a
            # ratio estimator, with each sequence as one observation.
            spread = sums["kl*kl"] - 2 * kl * sums["kl*tokens"] + kl * kl * sums["tokens*tokens"]
            variance = max(spread, 0) * sequences / (sequences - 1)
            scores["kl_stderr"] = math.sqrt(variance) / sums["tokens"]
        return scores

    def _perplexities(self) -> dict[str, float]:
        """Return both perplexities, from the model's own loss if it has one, or from its logits."""
        sums = self._sums
        prefix = "returned_" if sums["returned_targets"] else ""
        if not (targets := sums[f"{prefix}targets"]):
            return {}
        loss, dense_loss = sums[f"{prefix}nll"] / targets, sums[f"{prefix}dense_nll"] / targets
        logit_loss = sums["dense_nll"] / sums["targets"] if sums["targets"] else dense_loss
        if abs(logit_loss - dense_loss) > _LOSS_TOLERANCE * max(dense_loss, 1):
            warn(
                f"the perplexity is that of the model's own loss, {dense_loss:.4g}. That is not "
                f"the mean cross-entropy of its logits, {logit_loss:.4g}, so the loss may have "
                "other terms, or leave out padding"
            )
        return {"perplexity": _exp(loss), "dense_perplexity": _exp(dense_loss)}

    def evaluation(self, simulate: str | None) -> Evaluation:
        """Compute the scores of all that has been added.

        Args:
            simulate: The precision that the inputs were downcast to, which is only recorded.

        Returns:
            The evaluation. A score that does not apply to the model is None.

        Raises:
            InputError: If no token was masked.
        """
        # `measured` has the threshold and the sparsity of each masked layer that got any input.
        sums, measured, masked_layers, layer_bits = self._sums, {}, set(), []
        for point, counter in self.counters.items():
            mask, (zeros, elements) = self._masks[point], counter.totals.tolist()
            for i, (layer, bits) in enumerate(zip(point.layers, counter.bits_read(), strict=True)):
                if mask.is_masked[i]:
                    masked_layers.add(layer)
                if mask.is_masked[i] and elements[i]:
                    # A rule has no threshold. Infinity says that it masks something all the same.
                    threshold = mask.limits.thresholds[i] if isinstance(mask, Mask) else math.inf
                    measured[layer] = threshold, zeros[i] / elements[i]
                    layer_bits.append(bits * layer.weights)
        if self._masks and not measured:
            raise InputError("no input reached a masked layer, outside padding and dense prefix")
        dense_layers = (layer for layer in self._layers if layer not in masked_layers)
        means = mean_sparsities(measured, dense_layers)
        bits_read = sum(layer_bits) / (sum(layer.weights for layer in measured) or 1)

        scores: dict[str, Any] = self._logit_scores() | self._perplexities()
        if sums["squared_norm"]:
            scores["output_error"] = math.sqrt(sums["squared_error"] / sums["squared_norm"])
        if sums["pooled_rows"]:
            scores["cosine"] = sums["pooled_cosine"] / sums["pooled_rows"]
        elif sums["rows"]:
            scores["cosine"] = sums["cosine"] / sums["rows"]
        if not all(map(math.isfinite, scores.values())):
            warn("the model's output is not finite, so neither are some of its scores")
        return Evaluation(
            sparsity=means.masked,
            overall_sparsity=means.overall,
            layer_sparsity={layer.name: sparsity for layer, (_, sparsity) in measured.items()},
            # A classifier's examples were added as sequences, but they are not tokens.
            tokens=0 if sums["squared_norm"] else int(sums["tokens"]),
            simulate=simulate,
            bits_read=bits_read if measured and math.isfinite(bits_read) else None,
            **scores | self._mean_metrics(),
        )
