"""Tests weight quantization, the packed layout, and the GEMV and GEMM that read it."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecal._engine import gemm
from sparsecal._engine.decoder import Matrix
from sparsecal._hf.quantization.matmul import prefill_matmul, sparse_matmul
from sparsecal._hf.quantization.packing import FORMATS, dequantize_outputs, pack, unpack
from sparsecal._schemes import SCHEMES

DTYPES = [dtype for dtype, like in FORMATS.items() if gemm.supports(like)]
# These schemes give a residual row to all inputs or to none. test_int4_plus.py covers the other.
UNIFORM_SCHEMES = [scheme for scheme in SCHEMES.values() if not scheme.lists_residual_inputs]
every_scheme = pytest.mark.parametrize("scheme", UNIFORM_SCHEMES, ids=lambda scheme: scheme.name)
on_x86 = pytest.mark.skipif(not DTYPES, reason="the GEMM needs AVX2")


def unpack_as_documented(rows, scales, bits):
    """Dequantize packed rows into weights [rows, outputs], as docs/formats.md describes."""
    stored = rows.view(len(rows), -1, 16 * bits + 8)
    group_words = stored[..., -8:].contiguous().view(torch.uint16).long()
    if scales[0] < 0:
        mantissas, exponents = 1 + (group_words % 2048).double() / 2048, group_words // 2048 - 31
        group_scales, zero_points = mantissas.ldexp(exponents), group_words % 64 / 4
    else:
        group_scales = stored[..., -8:].contiguous().view(torch.bfloat16).double()
        zero_points = torch.full_like(group_scales, 2 ** (bits - 1))
    output = torch.arange(128)
    words = stored[..., :-8].contiguous().view(torch.int16).int()
    fields = 16 // bits
    half, field = output // 16 // fields, output // 16 % fields
    word = 32 * (half // 2) + 4 * (half % 2) + 8 * (output % 16 // 4) + output % 4
    values = (words[..., word] >> bits * field) % 2**bits - zero_points[..., output % 4]
    weights = (values * group_scales[..., output % 4]).flatten(1)[:, : len(scales)]
    return weights * scales.view(torch.bfloat16)


def fake_quantize(weight, scheme):
    """Quantize and dequantize a weight, adding each input's residual row to its base row."""
    rows = unpack_as_documented(*pack(weight, scheme), scheme.bits)
    return rows.view(-1, *weight.T.shape).sum(0).T


@every_scheme
@settings(max_examples=15)
@given(outputs=st.integers(1, 1300), inputs=st.integers(1, 150))
def test_every_reader_finds_the_quantized_weights_that_were_packed(scheme, outputs, inputs):
    weight = torch.randn(outputs, inputs)
    packed = pack(weight, scheme)
    expected = unpack_as_documented(*packed, scheme.bits).float()
    error = expected.view(-1, inputs, outputs).sum(0) - weight.T
    assert error.norm() <= (0.15 if scheme.name == "int4" else 0.015) * weight.norm()
    assert torch.equal(dequantize_outputs(*packed, torch.arange(outputs)), expected)
    assert torch.equal(unpack(*packed, 0, outputs), expected)


def test_symmetric_int4_of_earlier_releases_is_read_by_every_kernel():
    rows = torch.randint(256, (70, 3, 72), dtype=torch.uint8)
    rows[..., -8:] = torch.randn(70, 3, 4).bfloat16().view(torch.uint8)
    packed, x = (rows.flatten(1), torch.rand(300).bfloat16().view(torch.int16)), torch.randn(8, 70)
    weights = unpack_as_documented(*packed, 4).float()
    assert torch.equal(unpack(*packed, 0, 300), weights)
    assert torch.equal(dequantize_outputs(*packed, torch.arange(300)), weights)
    torch.testing.assert_close(
        sparse_matmul(x, Matrix(70, *packed)), x @ weights, rtol=0, atol=0.02
    )
    for x16 in map(x.to, DTYPES):
        expected = x16.float() @ weights
        assert (prefill_matmul(x16, Matrix(70, *packed)) - expected).norm() < 3e-3 * expected.norm()


def test_zero_points_beat_the_best_symmetric_grid():
    weight = torch.randn(512, 512)
    # The best scale for each group of 32 leaves a squared error of 0.0067 without zero points.
    assert (fake_quantize(weight, SCHEMES["int4"]) - weight).square().mean() < 0.0055


@pytest.mark.parametrize(
    "weight",
    [torch.ones(128, 64), -torch.ones(128, 64), torch.rand(128, 64) + 3, torch.eye(128, 30_000)],
    ids=["ones", "minus ones", "far from zero", "one weight an output"],
)
def test_zero_points_fit_groups_of_any_shape(weight):
    assert (fake_quantize(weight, SCHEMES["int4"]) - weight).norm() < 0.03 * weight.norm()


@every_scheme
@settings(max_examples=25)
@given(
    outputs=st.integers(1, 300) | st.just(4500),
    inputs=st.integers(1, 150),
    tokens=st.integers(1, 8),
    cutoff=st.sampled_from([(0.0, 0.0), (1.2, 0.0), (9.0, 0.0), (0.0, 1.3)]),
)
def test_the_gemv_masks_clips_and_reads_residual_rows_for_large_inputs(
    scheme, outputs, inputs, tokens, cutoff
):
    packed, x = pack(torch.randn(outputs, inputs), scheme), torch.randn(tokens, inputs)
    dense = torch.rand(tokens, 1) < 0.3
    got = sparse_matmul(x, Matrix(inputs, *packed, None, None, 0.5, 1.5, *cutoff), dense[:, 0])
    base = (x * (dense | (x.abs() >= 0.5))).clamp(-1.5, 1.5)
    is_large = base.abs() >= cutoff[0] + cutoff[1] * base.abs().mean(1, keepdim=True)
    residual = base * (dense | is_large)
    row_inputs = torch.cat([base, residual], 1) if scheme.residual_fraction else base
    weights = dequantize_outputs(*packed, torch.arange(outputs)).double()
    # A lone output may cancel to nearly nothing, so the error is measured against its terms.
    size = (row_inputs.double().square() @ weights.square()).sum().sqrt()
    assert (got - row_inputs.double() @ weights).norm() <= 1e-4 * size


@on_x86
@every_scheme
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 1, 9), (7, 255, 128), (13, 513, 700), (520, 40, 130)]
)
def test_the_gemm_equals_a_dense_matmul(scheme, dtype, tokens, inputs, outputs):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs, dtype=dtype)
    x = (torch.randn(tokens, inputs) * torch.logspace(-2, 2, tokens)[:, None]).to(dtype)
    got = prefill_matmul(x, Matrix(inputs, *pack(weight, scheme), bias))
    expected = x.double() @ fake_quantize(weight, scheme).T + bias
    rounding = (expected.to(dtype) - expected).norm(dim=1)
    assert ((got - expected).norm(dim=1) <= 1e-3 * expected.norm(dim=1) + rounding).all()


@every_scheme
@pytest.mark.parametrize("size", [1e-12, 1 - 2**-24, 1e25])
def test_the_largest_quantized_values_and_factors_do_not_overflow(scheme, size):
    rows, scales = pack(torch.ones(128, 256), scheme)
    # The group words are 1 as bf16, or have the largest scale and the zero point that is farthest.
    for byte, word in ((0, 0xFFFF), (0xFF, 0xFFC0)):
        words = torch.tensor([word if scheme.has_zero_points else 0x3F80] * 4, dtype=torch.uint16)
        rows[:, -8:] = words.view(torch.uint8)
        rows[:, :-8], x = byte, torch.tensor([[size] * 256, [-size] * 256])
        weights = unpack_as_documented(rows, scales, scheme.bits).view(-1, 256, 128).sum(0)
        got = sparse_matmul(x, Matrix(256, rows, scales))
        torch.testing.assert_close(got.double(), x.double() @ weights, rtol=1e-4, atol=0)
        if DTYPES:
            got = prefill_matmul(x := x.bfloat16(), Matrix(256, rows, scales))
            torch.testing.assert_close(got.double(), x.double() @ weights, rtol=2**-8, atol=0)


@every_scheme
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_an_input_that_is_not_finite_spoils_its_own_token_only(scheme, special):
    packed, x = pack(torch.randn(200, 90), scheme), torch.randn(3, 90)
    x[1, 7], x[2] = special, 0
    results = [sparse_matmul(x, Matrix(90, *packed, threshold=0.5))]
    results += [prefill_matmul(x.to(dtype), Matrix(90, *packed)) for dtype in DTYPES]
    for y in results:
        assert y[0].isfinite().all() and not y[1].isfinite().any() and not y[2].any()


def q4_0(weight):
    """Quantize as llama.cpp's Q4_0 does: each 32 inputs get the scale that fits the largest."""
    groups = weight.reshape(-1, 32)
    group_scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    return ((groups / group_scales).round().clamp(-8, 7) * group_scales).view_as(weight)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
def test_outputs_of_any_size_are_quantized_better_than_by_q4_0(dtype):
    weight = (torch.randn(256, 320) * torch.logspace(-3, 2, 256)[:, None]).to(dtype)

    def error(quantized):
        return ((quantized - weight).norm(dim=1) / weight.float().norm(dim=1)).mean()

    ours = {scheme.name: error(fake_quantize(weight, scheme)) for scheme in UNIFORM_SCHEMES}
    assert ours["int4"] < 0.97 * error(q4_0(weight.float()))
    assert max(ours["int8"], ours["int4+4"]) < ours["int4"] / 14


def test_the_base_rows_of_int4_plus_4_are_those_of_int4():
    weight = torch.randn(200, 90)
    int4, with_residual = (pack(weight, SCHEMES[name])[0] for name in ("int4", "int4+4"))
    assert torch.equal(with_residual[:90], int4)


@every_scheme
def test_zeros_stay_zero_and_what_is_not_finite_shows_in_its_scale(scheme):
    weight = torch.randn(40, 70)
    weight[3], weight[:, 5], weight[7, 1], weight[8, 2] = 0, 0, math.nan, math.inf
    finite = pack(weight, scheme)[1].view(torch.bfloat16).isfinite()
    assert (~finite).nonzero().flatten().tolist() == [7, 8]
    quantized = fake_quantize(weight, scheme)[finite]
    assert not quantized[weight[finite] == 0].any() and quantized.isfinite().all()


@every_scheme
def test_a_row_that_no_input_needs_is_not_read_and_nor_are_its_group_scales(scheme):
    (rows, scales), x = pack(torch.randn(200, 90), scheme), torch.randn(1, 90)
    cutoffs = (0.5, 1.5) if scheme.residual_fraction else (0.5,)
    unused = torch.cat([x.T.abs() < cutoff for cutoff in cutoffs])
    poisoned = rows.masked_fill(unused, 0xFF)  # As a group scale, this is NaN or huge.
    limits = 0.5, math.inf, 1.5
    results = (
        sparse_matmul(x, Matrix(90, r, scales, None, None, *limits)) for r in (rows, poisoned)
    )
    assert torch.equal(*results)


def test_an_id_outside_the_vocabulary_is_refused():
    packed = pack(torch.randn(5, 4), SCHEMES["int8"])
    for wrong in (-1, 5):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|DATA bounds)"):
            dequantize_outputs(*packed, torch.tensor([wrong]))


@on_x86
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=20)
@given(
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 600), st.integers(1, 700)),
    is_output_major=st.booleans(),
)
def test_the_gemm_takes_16_bit_floats_in_either_layout(dtype, sizes, is_output_major):
    tokens, inputs, outputs = sizes
    rows = (torch.randn(inputs, outputs) * torch.logspace(-3, 1, outputs)).to(dtype)
    rows = rows.T.contiguous().T if is_output_major else rows
    x, bias = torch.randn(tokens, inputs).to(dtype), (1e-3 * torch.randn(outputs)).to(dtype)
    got, expected = prefill_matmul(x, Matrix(inputs, rows, None, bias)), x.double() @ rows.double()
    size = x.double().norm(dim=1, keepdim=True) * rows.double().norm(dim=0)
    rounding = ((expected + bias).abs() + torch.finfo(dtype).tiny) * torch.finfo(dtype).eps
    assert ((got - expected - bias).abs() <= 1e-3 * size + rounding).all()
