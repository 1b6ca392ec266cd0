"""Tests the sparse GEMV on float weights, against a masked dense matmul in fp64."""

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


def gemv(x, rows, bias=None, learned_bias=None, dense=None, threshold=0.5, bound=math.inf):
    """Multiply x by `rows` [inputs, outputs]. Tokens that are True in `dense` are not masked."""
    matrix = Matrix(len(rows), rows, None, bias, learned_bias, threshold, bound)
    return sparse_matmul(x, matrix, dense)


def check(x, rows, bias=None, learned_bias=None, dense=None, threshold=0.5, bound=math.inf):
    """Assert that `gemv` agrees with masking and multiplying in fp64."""
    got = gemv(x, rows, bias, learned_bias, dense, threshold, bound)
    is_masked = torch.tensor(True) if dense is None else ~dense[..., None]
    masked = x.double().masked_fill((x.double().abs() < threshold) & is_masked, 0)
    expected = masked.clamp(-bound, bound) @ rows.double()
    expected += 0 if bias is None else bias
    expected += 0 if learned_bias is None else learned_bias * is_masked
    assert got.dtype == x.dtype
    epsilon = torch.finfo(x.dtype).eps
    torch.testing.assert_close(got.double(), expected, rtol=epsilon, atol=2e-4, equal_nan=True)


@every_dtype
@settings(max_examples=25)
@given(
    tokens=st.integers(1, MAX_TOKENS),
    inputs=st.integers(1, 150),
    outputs=st.integers(1, 200),
    threshold=st.sampled_from([0.0, 0.5, 2.0, 100.0]),
    bound=st.sampled_from([math.inf, 1.5, 0.25]),
    uses=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_shape_and_options(dtype, tokens, inputs, outputs, threshold, bound, uses):
    x, rows = torch.randn(tokens, inputs, dtype=dtype), torch.randn(inputs, outputs, dtype=dtype)
    extras = torch.randn(outputs, dtype=dtype), torch.randn(outputs), torch.rand(tokens) < 0.4
    options = (extra if use else None for extra, use in zip(extras, uses, strict=True))
    check(x, rows, *options, threshold, bound)


@every_dtype
def test_a_value_on_the_threshold_is_kept_and_the_one_below_is_not(dtype):
    below = 1 - torch.finfo(dtype).eps / 2
    x = torch.tensor([[1, -1, below, -below]], dtype=dtype)
    assert gemv(x, torch.eye(4, dtype=dtype), threshold=1.0).tolist() == [[1, -1, 0, 0]]


@every_dtype
@pytest.mark.parametrize("bound", [math.inf, 2.0])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_an_input_that_is_not_finite_affects_only_its_own_token(dtype, special, bound):
    x = torch.randn(3, 21, dtype=dtype)
    x[1, 0] = special
    check(x, torch.randn(21, 37, dtype=dtype), bound=bound)


@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_the_rows_of_masked_and_zero_inputs_are_never_read(threshold):
    x, rows = torch.randn(2, 90).relu(), torch.randn(90, 70)
    unused = ((x < threshold) | (x == 0)).all(0)
    poisoned = rows.masked_fill(unused[:, None], math.nan)
    assert unused.any()
    assert gemv(x, poisoned, threshold=threshold).equal(gemv(x, rows, threshold=threshold))


@pytest.mark.parametrize("shape", [(), (1, 1), (2, 4), (2, 1, 3)])
def test_leading_axes_and_strides(shape):
    x, dense = torch.randn(*shape, 100)[..., ::2], torch.rand(shape[::-1]) < 0.5
    dense = dense.permute(tuple(reversed(range(len(shape)))))
    check(x, torch.randn(50, 40), learned_bias=torch.randn(40), dense=dense)


def test_many_rows():
    check(torch.randn(5, 1100), torch.randn(1100, 20))


@every_dtype
@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_divide_up_rows_and_columns(dtype, threads):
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
    got = gemv(x, rows, learned_bias=sums)
    torch.testing.assert_close(got, sums.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_op_traces_into_one_graph():
    x, rows = torch.randn(2, 30), torch.randn(30, 40)
    compiled = torch.compile(
        lambda x: torch.ops.sparsecal.sparse_product(x, rows, None) + 1,
        fullgraph=True,
        backend="aot_eager",
    )
    torch.testing.assert_close(compiled(x), x @ rows + 1)


@every_dtype
def test_rows_are_allocated_on_cache_lines(dtype):
    rows = allocate((13, 7), dtype)
    assert (rows.dtype, rows.stride(), rows.data_ptr() % 64) == (dtype, (7, 1), 0)
