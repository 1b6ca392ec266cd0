"""Tests of `simulate=`, which downcasts the inputs of linear layers to 16 bits."""

import numpy as np
import pytest
import torch
from support import by_sort, mlp
from torch import nn

from sparsecal import InputError, SparsecalWarning, calibrate, evaluate, load
from sparsecal._model.simulate import _DowncastHook
from sparsecal._model.tokens import RowInfo


def downcast(values, precision):
    """Return the values as a layer gets them under `simulate=precision`, as a numpy array."""
    return _DowncastHook(precision).before(torch.as_tensor(values), RowInfo()).numpy()


def every_value_and_midpoint(dtype):
    """Return all 65,536 values as fp32, their midpoints, and the midpoints' neighbours."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).float().numpy()
    ordered = np.unique(values[np.isfinite(values)]).astype(np.float64)
    # Overflow starts at the midpoint between the largest value and this one.
    beyond = 2 * ordered[-1] - ordered[-2]
    ordered = np.concatenate([[-beyond], ordered, [beyond]])
    midpoints = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
    return np.concatenate(
        [values, midpoints, *(np.nextafter(midpoints, to) for to in (-np.inf, np.inf))]
    )


def test_fp16_is_numpys():
    x = every_value_and_midpoint(torch.float16)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(downcast(x, "fp16"), x.astype(np.float16))
    np.testing.assert_array_equal(downcast(x, "fp16"), torch.tensor(x).half().float())


def test_bf16_rounds_to_nearest_even_or_truncates():
    x = every_value_and_midpoint(torch.bfloat16)
    bits = x.view(np.uint32)
    nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    np.testing.assert_array_equal(downcast(x, "bf16"), nearest)
    np.testing.assert_array_equal(downcast(x, "bf16"), torch.tensor(x).bfloat16().float())
    np.testing.assert_array_equal(
        downcast(x, "bf16-truncate"), (bits & 0xFFFF0000).view(np.float32)
    )
    assert (downcast(1.999, "bf16"), downcast(1.999, "bf16-truncate")) == (2, 1.9921875)
    assert np.isnan(downcast(np.array([0x7F800001], np.uint32).view(np.float32), "bf16-truncate"))


@pytest.mark.parametrize("precision", ["fp16", "bf16", "bf16-truncate"])
def test_a_run_counts_and_feeds_on_downcast_inputs_and_records_it(precision, tmp_path):
    model, x = mlp(), torch.randn(100, 16)
    result = calibrate(model, [x], simulate=precision, output=tmp_path)
    first = torch.tensor(downcast(x, precision))
    second = torch.tensor(downcast(model[1](model[0](first)).detach(), precision))
    assert result.thresholds() == {"0": by_sort(first, 0.5), "2": by_sort(second, 0.5)}
    assert evaluate(model, load(tmp_path), [x]).simulate == precision
    error = (model[2](second) - model(x)).norm() / model(x).norm()
    scores = evaluate(model, {"0": 0}, [x], simulate=precision)
    assert scores.output_error == pytest.approx(error.item(), rel=1e-3)
    with pytest.raises(InputError, match="simulate"):
        result.merge(calibrate(model, [x]))


@pytest.mark.parametrize(
    ("scale", "simulate", "message"),
    [(1e5, None, "overflow fp16"), (3e4, "fp16", "overflow in fp16"), (1e-6, "bf16", "underflow")],
)
def test_fp16_range_warnings(scale, simulate, message):
    with pytest.warns(SparsecalWarning, match=message):
        calibrate(nn.Sequential(nn.Linear(8, 2)), [torch.randn(99, 8) * scale], simulate=simulate)


def test_the_table_has_the_int8_scale_and_the_percentile():
    x = torch.randn(10_000, 16)
    row = calibrate(mlp(), [x]).to_frame().loc["0"]
    assert row["int8_scale"] == x.abs().max().item() / 127
    assert row["p99_99"] == pytest.approx(by_sort(x, 0.9999), rel=0.004)
