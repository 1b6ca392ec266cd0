"""The CPU's product on float weights, against the masked dense product in fp64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecal._engine.decoder import Matrix
from sparsecal._engine.gemv import MAX_TOKENS
from sparsecal._hf.quantization.matmul import sparse_matmul
from sparsecal._hf.quantization.packing import FORMATS, allocate

every_dtype = pytest.mark.parametrize("dtype", FORMATS, ids=str)


def run(x, rows, bias=None, correction=None, dense=None, threshold=0.5, bound=math.inf):
    return sparse_matmul(
        x, Matrix(len(rows), rows, None, bias, correction, threshold, bound), dense
    )


def check(x, rows, bias=None, correction=None, dense=None, threshold=0.5, bound=math.inf):
    got = run(x, rows, bias, correction, dense, threshold, bound)
    sparse = torch.tensor(True) if dense is None else ~dense[..., None]
    masked = x.double().masked_fill((x.double().abs() < threshold) & sparse, 0)
    expected = masked.clamp(-bound, bound) @ rows.double()
    expected += 0 if bias is None else bias
    expected += 0 if correction is None else correction * sparse
    assert got.dtype == x.dtype
    rounding = torch.finfo(x.dtype).eps
    torch.testing.assert_close(got.double(), expected, rtol=rounding, atol=2e-4, equal_nan=True)


@every_dtype
@settings(max_examples=25)
@given(
    tokens=st.integers(1, MAX_TOKENS),
    inputs=st.integers(1, 150),
    width=st.integers(1, 200),
    threshold=st.sampled_from([0.0, 0.5, 2.0, 100.0]),
    bound=st.sampled_from([math.inf, 1.5, 0.25]),
    extras=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_shape_and_options(dtype, tokens, inputs, width, threshold, bound, extras):
    x, rows = torch.randn(tokens, inputs, dtype=dtype), torch.randn(inputs, width, dtype=dtype)
    offered = torch.randn(width, dtype=dtype), torch.randn(width), torch.rand(tokens) < 0.4
    chosen = (each if wanted else None for each, wanted in zip(offered, extras, strict=True))
    check(x, rows, *chosen, threshold, bound)


@every_dtype
def test_a_value_on_the_threshold_is_kept_and_the_one_below_is_not(dtype):
    below = 1 - torch.finfo(dtype).eps / 2
    x = torch.tensor([[1, -1, below, -below]], dtype=dtype)
    assert run(x, torch.eye(4, dtype=dtype), threshold=1.0).tolist() == [[1, -1, 0, 0]]


@every_dtype
@pytest.mark.parametrize("bound", [math.inf, 2.0])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_reaches_its_own_token_only(dtype, special, bound):
    x = torch.randn(3, 21, dtype=dtype)
    x[1, 0] = special
    check(x, torch.randn(21, 37, dtype=dtype), bound=bound)


@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_the_rows_of_masked_and_zero_inputs_are_never_read(threshold):
    x, rows = torch.randn(2, 90).relu(), torch.randn(90, 70)
    unused = ((x < threshold) | (x == 0)).all(0)
    poisoned = rows.masked_fill(unused[:, None], math.nan)
    assert unused.any()
    assert run(x, poisoned, threshold=threshold).equal(run(x, rows, threshold=threshold))


@pytest.mark.parametrize("shape", [(), (1, 1), (2, 4), (2, 1, 3)])
def test_leading_axes_and_strides(shape):
    x, dense = torch.randn(*shape, 100)[..., ::2], torch.rand(shape[::-1]) < 0.5
    dense = dense.permute(tuple(reversed(range(len(shape)))))
    check(x, torch.randn(50, 40), correction=torch.randn(40), dense=dense)


def test_many_rows():
    check(torch.randn(5, 1100), torch.randn(1100, 20))


@every_dtype
@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_share_rows_and_columns(dtype, threads):
    x, rows = torch.randn(3, 517, dtype=dtype), torch.randn(517, 3001, dtype=dtype)
    bias, dense = torch.randn(3001, dtype=dtype), torch.tensor([False, True, False])
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(x, rows, bias, torch.randn(3001), dense)
    finally:
        torch.set_num_threads(before)


@every_dtype
def test_sums_are_rounded_as_torch_rounds(dtype):
    bits = torch.randint(-(2**31), 2**31, (4096,), dtype=torch.int32)
    ties = [bits & ~0xFFFF | 0x8000, bits & ~0x1FFF | 0x1000]
    sums = torch.cat([bits, *ties]).view(torch.float32)
    x, rows = torch.zeros(1, dtype=dtype), torch.zeros(1, len(sums), dtype=dtype)
    got = run(x, rows, correction=sums)
    torch.testing.assert_close(got, sums.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_op_traces_into_one_graph():
    x, rows = torch.randn(2, 30), torch.randn(30, 40)
    compiled = torch.compile(
        lambda x: torch.ops.sparsecal.sparse_matmul(x, rows, None) + 1,
        fullgraph=True,
        backend="aot_eager",
    )
    torch.testing.assert_close(compiled(x), x @ rows + 1)


@every_dtype
def test_rows_are_allocated_on_cache_lines(dtype):
    rows = allocate((13, 7), dtype)
    assert (rows.dtype, rows.stride(), rows.data_ptr() % 64) == (dtype, (7, 1), 0)
