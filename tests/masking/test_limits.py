"""Tests of the numbers that a mask compares with, and of the count of the zeros that it leaves."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from sparsecal._masking.mask import neighbours
from sparsecal._masking.zeros import ZeroCounter
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.tokens import RowInfo


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@given(st.floats(0, 1e39) | st.floats(0, 4) | st.integers(-160, 127).map(lambda power: 2.0**power))
@example(0.0)
@example(65504.0)
def test_a_threshold_lies_between_two_neighbours_of_the_dtype(dtype, value):
    below, above = neighbours(value, dtype)
    pair = torch.tensor([below, above], dtype=dtype)
    assert pair.tolist() == [below, above] and value <= above
    assert value == 0 or (below < value and pair[0].nextafter(pair[1]) == pair[1])


def test_nan_is_no_zero():
    counter = ZeroCounter(find_hook_points(nn.Linear(4, 1))[0])
    counter.before(torch.tensor([[0, -0.0, math.nan, 1e-40]]), RowInfo())
    assert counter.totals[:, 0].tolist() == [2, 4]
