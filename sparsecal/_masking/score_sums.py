"""Running sums over pairs of outputs and over zeros, and the figures that follow from them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._masking.mask import Mask, RuleMask
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.outputs import divergences
from sparsecal._model.tokens import RowInfo
from sparsecal._run.evaluation import Evaluation
from sparsecal._run.layers import mean_sparsities
from sparsecal._utils import IGNORED_LABEL

_TOKENS_AT_ONCE = 128  # bounds the [tokens, vocabulary] temporaries
_SAME_LOSS = 0.02  # relative. A loss in bf16 is within this of the one in fp32


def _sum_of_cosines(dense: Tensor, sparse: Tensor) -> float:
    cosines = torch.cosine_similarity(dense, sparse, eps=1e-30)
    # Equal rows are alike even where they are all zero, as padding may be.
    return cosines.where((dense != sparse).any(1), 1).sum().item()


def _exp(value: float) -> float:
    return torch.tensor(value, dtype=torch.float64).exp().item()  # infinite where math.exp raises


class _ReadCounter(ZeroCounter):
    """Also counts the zeros that multiply a layer's second rows, if it has any."""

    def __init__(self, hook_point: HookPoint, mask: LayerHook) -> None:
        super().__init__(hook_point)
        self._mask = mask
        self._seconds = (
            ZeroCounter(hook_point, self._second_input) if hook_point.has_residual_rows else None
        )

    def _second_input(self, x: Tensor, rows: RowInfo) -> Tensor:
        x = self._mask.arguments(x, rows).get("second_input", x)
        if (chosen := self._hook_point.second_inputs) is None:
            return x
        has_row = x.new_zeros(len(chosen), x.shape[-1]).scatter(1, chosen.to(x.device).long(), 1)
        return x * has_row[0 if rows.expert is None else rows.expert]

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if self._seconds:
            self._seconds.before(x, rows)
        return super().before(x, rows)

    def bits_read(self) -> list[float]:
        """For each weight, in each layer of the site. NaN for another library's quantised ones."""
        zeros, elements = self.totals.cpu().double()
        rows = 1 - zeros / elements
        if self._seconds:
            rows += 1 - self._seconds.totals[0].cpu() / elements
        if scheme := self._hook_point.scheme:
            return (rows * scheme.row_bits).tolist()
        weight = getattr(self._hook_point.module, self._hook_point.projection or "weight", None)
        if isinstance(weight, Tensor) and weight.is_floating_point():
            return (rows * 8 * weight.itemsize).tolist()
        return [math.nan] * len(rows)


class ScoreSums:
    """Running sums for one set of masks."""

    def __init__(
        self, masks: Mapping[HookPoint, Mask | RuleMask], hook_points: Sequence[HookPoint]
    ) -> None:
        self.masks, self._layers = (
            masks,
            [layer for hook_point in hook_points for layer in hook_point.layers],
        )
        self._kls: list[float] = []  # of every token
        self._metrics: dict[str, dict[Any, float]] = {}
        self.counters = {
            hook_point: _ReadCounter(hook_point, mask) for hook_point, mask in masks.items()
        }
        self.sums: dict[str, float] = Counter()  # type: ignore[assignment]

    def add_outputs(
        self, dense: Tensor, sparse: Tensor, real: Tensor | None, are_logits: bool
    ) -> None:
        """The outputs of any model but a language model. `real` is [batch, tokens]."""
        if are_logits:
            for example, pair in enumerate(zip(dense, sparse, strict=True)):
                p, q = (torch.atleast_2d(x) if real is None else x[real[example]] for x in pair)
                if len(p):
                    self.add_sequence(p, q, p.new_full([len(p)], IGNORED_LABEL, dtype=torch.long))
        if real is not None:
            dense, sparse = dense[real], sparse[real]
        # A row is one embedding, or all of an image.
        rows = (x.flatten(1) if x.dim() > 3 else torch.atleast_2d(x) for x in (dense, sparse))
        pieces = (each.flatten(0, -2).split(_TOKENS_AT_ONCE) for each in rows)
        for expected, got in zip(*pieces, strict=True):
            expected, got = expected.float(), got.float()
            self.sums["error"] += (got - expected).square().sum().item()
            self.sums["norm"] += expected.square().sum().item()
            if not are_logits and expected.shape[1] > 1:
                self.sums["cosine"] += _sum_of_cosines(expected, got)
                self.sums["rows"] += len(expected)

    def add_embeddings(self, dense: Tensor | None, sparse: Tensor | None) -> None:
        """Add pooled embeddings [batch, ...], whose cosine replaces that of the tokens."""
        if dense is not None and sparse is not None:
            pair = (
                embeddings.flatten(1).float().to(dense.device) for embeddings in (dense, sparse)
            )
            self.sums["pooled_cosine"] += _sum_of_cosines(*pair)
            self.sums["pooled_rows"] += len(dense)

    def add_own_loss(self, dense: float, sparse: float, labels: int) -> None:
        """Add the mean loss over some labels, as the model itself returned it."""
        if labels:
            self.sums["own_dense_nll"] += labels * dense
            self.sums["own_nll"] += labels * sparse
            self.sums["own_targets"] += labels

    def add_sequence(self, dense: Tensor, sparse: Tensor, targets: Tensor) -> None:
        """Logits [tokens, vocabulary] at the scored tokens of one sequence."""
        sums, kl = self.sums, 0.0
        pieces = (each.split(_TOKENS_AT_ONCE) for each in (dense, sparse, targets))
        for p, q, target in zip(*pieces, strict=True):
            self._kls += (own := divergences(p, q)).tolist()
            kl += own.sum().item()
            sums["agreed"] += (p.argmax(-1) == q.argmax(-1)).sum().item()
            sums["dense_nll"] += nn.functional.cross_entropy(
                p.float(), target, reduction="sum"
            ).item()
            sums["nll"] += nn.functional.cross_entropy(q.float(), target, reduction="sum").item()
        tokens = len(targets)
        sums["targets"] += (targets != IGNORED_LABEL).sum().item()
        moments = {"kl": kl, "tokens": tokens, "kl*kl": kl * kl, "kl*tokens": kl * tokens}
        for key, value in (moments | {"tokens*tokens": tokens**2, "sequences": 1}).items():
            sums[key] += value

    def add_metric(self, dense: Any, sparse: Any, *, examples: int) -> None:
        """Each is a number, or {name: number}."""
        self.sums["examples"] += examples
        for side, given in (("dense_metric", dense), ("metric", sparse)):
            values = given if isinstance(given, Mapping) else {None: given}
            totals = self._metrics.setdefault(side, dict.fromkeys(values, 0.0))
            if totals.keys() != values.keys():
                raise InputError("metric must return the same names for every batch")
            for name, value in values.items():
                totals[name] += examples * float(value)

    def _mean_metrics(self) -> dict[str, Any]:
        means = {
            side: {name: total / self.sums["examples"] for name, total in totals.items()}
            for side, totals in self._metrics.items()
        }
        return {side: each.get(None, each) for side, each in means.items()}

    def _language_figures(self) -> dict[str, float]:
        sums, sequences = self.sums, self.sums["sequences"]
        if not sums["tokens"]:
            return {}
        kl = sums["kl"] / sums["tokens"]
        figures = {"kl": kl, "top1_agreement": sums["agreed"] / sums["tokens"]}
        with np.errstate(invalid="ignore"):  # at an infinite KL
            figures["kl_p99"] = float(np.quantile(self._kls, 0.99))
        if sequences > 1:  # a ratio estimator: tokens of one sequence are not independent
            spread = sums["kl*kl"] - 2 * kl * sums["kl*tokens"] + kl * kl * sums["tokens*tokens"]
            variance = max(spread, 0) * sequences / (sequences - 1)
            figures["kl_stderr"] = math.sqrt(variance) / sums["tokens"]
        return figures

    def _perplexities(self) -> dict[str, float]:
        """Take them from the model's own loss if it returns one, and else from its logits."""
        sums = self.sums
        own = "own_" if sums["own_targets"] else ""
        if not (targets := sums[f"{own}targets"]):
            return {}
        loss, dense_loss = sums[f"{own}nll"] / targets, sums[f"{own}dense_nll"] / targets
        of_logits = sums["dense_nll"] / sums["targets"] if sums["targets"] else dense_loss
        if abs(of_logits - dense_loss) > _SAME_LOSS * max(dense_loss, 1):
            warn(
                f"the perplexity is that of the model's own loss, {dense_loss:.4g}. That is not "
                f"the mean cross-entropy of its logits, {of_logits:.4g}, so it may hold other "
                "terms, or leave out padding"
            )
        return {"perplexity": _exp(loss), "dense_perplexity": _exp(dense_loss)}

    def evaluation(self, simulate: str | None) -> Evaluation:
        sums = self.sums
        found, chosen_layers = {}, set()
        for hook_point, counter in self.counters.items():
            mask, totals = self.masks[hook_point], counter.totals.T.tolist()
            cuts = mask.limits.thresholds if isinstance(mask, Mask) else [math.inf] * len(totals)
            for layer, chosen, cut, (zeros, elements) in zip(
                hook_point.layers, mask.chosen, cuts, totals, strict=True
            ):
                chosen_layers |= {layer} if chosen else set()
                if chosen and elements:
                    found[layer] = cut, zeros / elements
        shares = {layer: share for layer, (_, share) in found.items()}
        means = mean_sparsities(
            found, (layer for layer in self._layers if layer not in chosen_layers)
        )
        if self.masks and not shares:
            raise InputError("no input reached a masked layer, outside padding and dense prefix")
        weights = sum(layer.weights for layer in shares) or 1
        bits = sum(
            each * layer.weights
            for hook_point, counter in self.counters.items()
            for layer, each in zip(hook_point.layers, counter.bits_read(), strict=True)
            if layer in shares
        )
        figures: dict[str, Any] = self._language_figures() | self._perplexities()
        if sums["norm"]:
            figures["output_error"] = math.sqrt(sums["error"] / sums["norm"])
        if sums["pooled_rows"]:
            figures["cosine"] = sums["pooled_cosine"] / sums["pooled_rows"]
        elif sums["rows"]:
            figures["cosine"] = sums["cosine"] / sums["rows"]
        if not all(map(math.isfinite, figures.values())):
            warn("the model's output is not finite, so neither are some of its scores")
        return Evaluation(
            sparsity=means.masked,
            overall_sparsity=means.overall,
            layer_sparsity={layer.name: share for layer, share in shares.items()},
            tokens=0 if sums["norm"] else int(sums["tokens"]),
            simulate=simulate,
            bits_read=bits / weights if shares and math.isfinite(bits) else None,
            **figures | self._mean_metrics(),
        )
