"""A mask's thresholds and bounds, as the numbers that each dtype compares with."""

import math
from collections.abc import Sequence

import torch

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FORMATS = {dtype: torch.finfo(dtype) for dtype in _DTYPES}


def neighbours(value: float, dtype: torch.dtype) -> tuple[float, float]:
    """The dtype's largest magnitude below the value (or 0), and its least one that is not below.

    torch rounds a Python number to the nearest before comparing, and if that is below the
    threshold, a value that should be masked is kept.
    """
    form = _FORMATS[dtype]
    if value > form.max:
        return form.max, math.inf
    _, exponent = math.frexp(max(math.nextafter(value, 0), form.tiny))
    spacing = math.ldexp(form.eps, exponent - 1)
    above = math.ceil(value / spacing) * spacing
    return max(above - spacing, 0.0), above


class Limits:
    """There is a threshold and a bound for each layer of a site. NaN stands for no threshold.

    The numbers are those of the first layer. A table is [3, layers]: thresholds, bounds, and the
    thresholds of second rows, which are `second_multiple` times the first.
    """

    def __init__(
        self, thresholds: Sequence[float], bounds: Sequence[float], second_multiple: float = 0.0
    ) -> None:
        self.thresholds = thresholds
        self.chosen = [not math.isnan(each) for each in thresholds]
        thresholds = [0.0 if math.isnan(each) else each for each in thresholds]
        bounds = [math.inf if math.isnan(each) else each for each in bounds]
        exact = thresholds, bounds, [second_multiple * each for each in thresholds]
        self.masks = any(thresholds)
        self.threshold, self.bound, self.second, self.table = {}, {}, {}, {}
        for dtype in _DTYPES:
            rows = [[neighbours(each, dtype)[1] for each in row] for row in exact]
            self.threshold[dtype], self.bound[dtype], self.second[dtype] = (row[0] for row in rows)
            with torch.inference_mode(False):
                self.table[dtype] = torch.tensor(rows, dtype=dtype, device="cpu")
