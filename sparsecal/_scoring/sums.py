"""Running sums over pairs of outputs, and the figures that follow from them."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._hooks.mask import Mask
from sparsecal._hooks.zeros import ZeroCounter
from sparsecal._model.positions import Rows
from sparsecal._model.scopes import IGNORED_LABEL
from sparsecal._model.sites import Site
from sparsecal._run.scores import Evaluation

_TOKENS_AT_ONCE = 128  # bounds the [tokens, vocabulary] temporaries


class _ReadCounter(ZeroCounter):
    """Also counts the zeros that multiply a layer's second rows, if it has any."""

    def __init__(self, site: Site, mask: Mask) -> None:
        super().__init__(site)
        self._site, self._mask = site, mask
        self._seconds = ZeroCounter(site) if site.has_second_rows else None

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        if self._seconds:
            self._seconds.before(self._mask.arguments(x, rows).get("second_input", x), rows)
        return super().before(x, rows)

    def bits_read(self) -> list[float]:
        """For each weight, in each layer of the site. NaN for another library's quantised ones."""
        zeros, elements = self.totals[:, 1:].double()
        rows = 1 - zeros / elements
        if self._seconds:
            rows += 1 - self._seconds.totals[0, 1:] / elements
        if width := self._site.width:
            return (rows * width.row_bits).tolist()
        weight = getattr(self._site.module, self._site.product or "weight", None)
        if isinstance(weight, Tensor) and weight.is_floating_point():
            return (rows * 8 * weight.itemsize).tolist()
        return [math.nan] * len(rows)


class ScoreSums:
    """Running sums for one set of masks."""

    def __init__(self, masks: Mapping[Site, Mask]) -> None:
        self.masks = masks
        self.counters = {site: _ReadCounter(site, mask) for site, mask in masks.items()}
        self.sums: dict[str, float] = Counter()  # type: ignore[assignment]

    def add_outputs(self, dense: Tensor, sparse: Tensor, real: Tensor | None) -> None:
        if real is not None:
            dense, sparse = dense[real], sparse[real]
        pieces = (each.flatten().split(1 << 20) for each in (dense, sparse))
        for expected, got in zip(*pieces, strict=True):
            self.sums["error"] += (got.float() - expected.float()).square().sum().item()
            self.sums["norm"] += expected.float().square().sum().item()

    def add_sequence(self, dense: Tensor, sparse: Tensor, targets: Tensor) -> None:
        """Logits [tokens, vocabulary] at the scored tokens of one sequence."""
        sums, kl = self.sums, 0.0
        pieces = (each.split(_TOKENS_AT_ONCE) for each in (dense, sparse, targets))
        for p, q, target in zip(*pieces, strict=True):
            p, q = p.float().log_softmax(-1), q.float().log_softmax(-1)
            kl += (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum().item()
            sums["agreed"] += (p.argmax(-1) == q.argmax(-1)).sum().item()
            sums["dense_nll"] += nn.functional.nll_loss(p, target, reduction="sum").item()
            sums["nll"] += nn.functional.nll_loss(q, target, reduction="sum").item()
        tokens = len(targets)
        sums["targets"] += (targets != IGNORED_LABEL).sum().item()
        moments = {"kl": kl, "tokens": tokens, "kl*kl": kl * kl, "kl*tokens": kl * tokens}
        for key, value in (moments | {"tokens*tokens": tokens**2, "sequences": 1}).items():
            sums[key] += value

    def add_metric(self, dense: float, sparse: float, *, examples: int) -> None:
        self.sums["examples"] += examples
        self.sums["dense_metric"] += examples * dense
        self.sums["metric"] += examples * sparse

    def _language_figures(self) -> dict[str, float]:
        sums, sequences = self.sums, self.sums["sequences"]
        if not sums["tokens"]:
            return {}
        kl = sums["kl"] / sums["tokens"]
        figures = {"kl": kl, "top1_agreement": sums["agreed"] / sums["tokens"]}
        if sequences > 1:  # a ratio estimator: tokens of one sequence are not independent
            spread = sums["kl*kl"] - 2 * kl * sums["kl*tokens"] + kl * kl * sums["tokens*tokens"]
            variance = max(spread, 0) * sequences / (sequences - 1)
            figures["kl_stderr"] = math.sqrt(variance) / sums["tokens"]
        if sums["targets"]:
            for figure, key in (("perplexity", "nll"), ("dense_perplexity", "dense_nll")):
                mean = torch.tensor(sums[key] / sums["targets"], dtype=torch.float64)
                figures[figure] = mean.exp().item()  # infinite, where math.exp would raise
        return figures

    def evaluation(self, simulate: str | None) -> Evaluation:
        sums = self.sums
        shares = {
            layer: zeros / elements
            for site, counter in self.counters.items()
            for layer, chosen, (zeros, elements) in zip(
                site.layers,
                self.masks[site].limits.chosen,
                counter.totals.T[1:].tolist(),
                strict=True,
            )
            if chosen and elements
        }
        if self.masks and not shares:
            raise InputError("no input reached a masked layer, outside padding and dense prefix")
        weights = sum(layer.weights for layer in shares) or 1
        bits = sum(
            each * layer.weights
            for site, counter in self.counters.items()
            for layer, each in zip(site.layers, counter.bits_read(), strict=True)
            if layer in shares
        )
        figures: dict[str, Any] = self._language_figures()
        if sums["norm"]:
            figures["output_error"] = math.sqrt(sums["error"] / sums["norm"])
        if sums["examples"]:
            figures |= {key: sums[key] / sums["examples"] for key in ("metric", "dense_metric")}
        if not all(map(math.isfinite, figures.values())):
            warn("the model's output is not finite, so neither are some of its scores")
        return Evaluation(
            sparsity=sum(share * layer.weights for layer, share in shares.items()) / weights,
            layer_sparsity={layer.name: share for layer, share in shares.items()},
            tokens=int(sums["tokens"]),
            simulate=simulate,
            bits_read=bits / weights if shares and math.isfinite(bits) else None,
            **figures,
        )
