"""Measures a generation: its speed as it runs, and afterwards the sparsity that it had."""

import time
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._hooks.mask import Mask, build_masks
from sparsecal._hooks.tap import Tap
from sparsecal._hooks.zeros import ZeroCounter
from sparsecal._model.positions import Positions, Rows
from sparsecal._model.prompt import as_if_decoded, first_dense
from sparsecal._model.sites import Site, find_sites
from sparsecal._run.plan import Plan


class Stopwatch:
    """A streamer for transformers' `generate`, which passes the tokens on to another."""

    def __init__(self, streamer: Any = None) -> None:
        self._streamer = streamer
        self._times: list[float] = []  # of the prompt, and then of each new token

    def put(self, ids: Tensor) -> None:
        self._times.append(time.perf_counter())
        if self._streamer is not None:
            self._streamer.put(ids)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    @property
    def tokens(self) -> int:
        return len(self._times) - 1

    @property
    def seconds_to_first_token(self) -> float:
        return self._times[1] - self._times[0]

    @property
    def tokens_per_second(self) -> float | None:
        """Of decoding alone: the first new token comes from the prefill."""
        return (self.tokens - 1) / (self._times[-1] - self._times[1]) if self.tokens > 1 else None


class _MaskedZeros(ZeroCounter):
    """Masks for itself, since a kernel's mask comes after every hook."""

    def __init__(self, site: Site, mask: Mask) -> None:
        super().__init__(site)
        self.mask = mask

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        super().before(self.mask.before(x, rows), rows)
        return x


@torch.no_grad()
def decoded_sparsity(model: nn.Module, plan: Plan, ids: Tensor, prompt_length: int) -> float | None:
    """Model-wide sparsity over the decoding steps that gave `ids` [1, tokens].

    The model has these masks on. One more pass replays the steps, since counting would slow them.
    """
    masks = build_masks(find_sites(model), plan)
    counters = {
        site: _MaskedZeros(site, mask) for site, mask in masks.items() if any(mask.limits.chosen)
    }
    decoded = torch.arange(ids.shape[1] - 1, device=ids.device)[None] >= prompt_length
    counting = Positions(model, max(prompt_length, first_dense(plan.dense_prefix)))
    with Tap(counting, counters), as_if_decoded(decoded):
        model(ids[:, :-1], use_cache=False)
    skipped = total = 0
    for site, counter in counters.items():
        zeros, elements = counter.totals[:, 1:].sum(1).tolist()
        skipped += zeros * site.layers[0].out_features
        total += elements * site.layers[0].out_features
    return skipped / total if total else None
