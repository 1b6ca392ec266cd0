"""The mask at one site: zero the small inputs, and optionally clip and add a learned bias."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsecal._errors import InputError
from sparsecal._hooks.visitor import Order, Visitor
from sparsecal._model.positions import Rows
from sparsecal._model.sites import Site
from sparsecal._run.plan import Plan, mean_sparsity
from sparsecal._run.widths import HEAD_MULTIPLE, SECOND_MULTIPLE

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def _rounded_up(values: Sequence[Sequence[float]], dtype: torch.dtype) -> Tensor:
    """The least values of the dtype that are not below these.

    torch rounds a Python number to the nearest before comparing, and if that is below the
    threshold, a value that should be masked is kept.
    """
    exact = torch.tensor(values, dtype=torch.float64, device="cpu")
    nearest = exact.to(dtype)
    return nearest.where(nearest >= exact, nearest.nextafter(torch.full_like(nearest, math.inf)))


class Mask(Visitor):
    """`thresholds` and `bounds` have an entry, and `bias` a row, for each layer of the site.

    An expert with no threshold stays dense. On a layer with second rows, an input reads its own
    from a magnitude of `second` on, or from `second_of_mean` times its token's mean magnitude.
    """

    order = Order.MASK

    def __init__(
        self,
        thresholds: Sequence[float | None],
        bounds: Sequence[float] | None = None,
        bias: Tensor | None = None,
        second: float = 0.0,
        second_of_mean: float = 0.0,
    ) -> None:
        self.bias, self.second_of_mean = bias, second_of_mean
        self.second = {dtype: float(_rounded_up([[second]], dtype)) for dtype in _DTYPES}
        self.changes_output = bias is not None
        self.chosen = [threshold is not None for threshold in thresholds]
        self.masks = any(thresholds)
        self.clips = bounds is not None
        limits = [[each or 0.0 for each in thresholds], bounds or [math.inf] * len(thresholds)]
        with torch.inference_mode(False):
            # Per dtype, [2, layers]: the thresholds, then the bounds.
            self._limits = {dtype: _rounded_up(limits, dtype) for dtype in _DTYPES}
        self.threshold = {dtype: float(each[0, 0]) for dtype, each in self._limits.items()}
        self.bound = {dtype: float(each[1, 0]) for dtype, each in self._limits.items()}
        self._largest_masked = {
            dtype: float(each[0, 0].nextafter(each.new_zeros(())))
            for dtype, each in self._limits.items()
        }

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        if x.is_nested:
            parts = [self.before(part, rows) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=x.layout)
        threshold: float | Tensor = self.threshold[x.dtype]
        bound: float | Tensor = self.bound[x.dtype]
        if rows.expert is not None:
            limits = self._limits[x.dtype].to(x.device, non_blocking=True)
            threshold, bound = limits[:, rows.expert, None]  # each [rows, 1]
        masks = self.masks and not rows.is_prompt
        if masks and rows.expert is None and not torch.compiler.is_compiling():
            # The same mask, several times faster in eager mode, where masked_fill branches.
            masked = torch.hardshrink(x, self._largest_masked[x.dtype])
            x = masked if rows.dense is None else torch.where(rows.dense[..., None], x, masked)
        elif masks:
            small = x.abs() < threshold
            x = x.masked_fill(small if rows.dense is None else small & ~rows.dense[..., None], 0)
        return x.clamp(-bound, bound) if self.clips else x  # type: ignore[arg-type]

    def arguments(self, x: Tensor, rows: Rows) -> dict[str, Tensor]:
        if rows.is_prompt or not (self.second_of_mean or self.second[x.dtype]):
            return {}
        size = x.detach().abs()
        if self.second_of_mean:
            small = size < self.second_of_mean * size.mean(-1, keepdim=True, dtype=torch.float32)
        else:
            small = size < self.second[x.dtype]
        small = small if rows.dense is None else small & ~rows.dense[..., None]
        return {"second_input": x.masked_fill(small, 0)}

    def dropped(self, x: Tensor, rows: Rows) -> Tensor:
        """What the mask takes away, as a constant: `x - dropped` passes gradients straight through.

        The true gradient is blind to inputs that cross the threshold. Averaged over the inputs,
        with those jumps counted, a mask's slope is close to 1.
        """
        return x.detach() - self.before(x.detach(), rows)

    def after(self, y: Tensor, rows: Rows) -> Tensor:
        assert self.bias is not None
        if y.is_nested:
            parts = [self.after(part, rows) for part in y.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=y.layout)
        bias = self.bias.to(y)[0 if rows.expert is None else rows.expert]
        return y + bias if rows.dense is None else y + bias * ~rows.dense[..., None]


def build_masks(sites: Sequence[Site], plan: Plan) -> dict[Site, Mask]:
    """A mask for each site that the plan has a rule for, and for a head with second rows."""
    by_name, masks = {rule.layer.name: rule for rule in plan.rules}, {}
    for site in sites:
        rules = [by_name.get(layer.name) for layer in site.layers]
        if not any(rules):
            is_head = site.layers[0].role == "head"
            if is_head and site.has_second_rows and (sparsity := mean_sparsity(plan)):
                masks[site] = Mask([None], second_of_mean=HEAD_MULTIPLE * sparsity)
            continue
        if site.obstacle:
            raise InputError(f"{site.layers[0].name} cannot be masked: {site.obstacle}")
        bounds = [math.inf if r is None or r.max_value is None else r.max_value for r in rules]
        masks[site] = Mask(
            [None if rule is None else rule.threshold for rule in rules],
            bounds if plan.clip else None,
            _stack_biases(site, [None if rule is None else rule.bias for rule in rules]),
            SECOND_MULTIPLE * rules[0].threshold if site.has_second_rows and rules[0] else 0.0,
        )
    return masks


def _stack_biases(site: Site, rows: Sequence[np.ndarray | None]) -> Tensor | None:
    if all(row is None for row in rows):
        return None
    zeros = np.zeros(site.layers[0].out_features, np.float32)
    with torch.inference_mode(False):
        stacked = torch.from_numpy(np.stack([zeros if row is None else row for row in rows]))
        return stacked.to(site.device)
