"""Rounded weights: their rounding, their layout, and the products that read them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecal._engine import gemm
from sparsecal._engine.decoder import Matrix
from sparsecal._engine.quantize import quantize_weight
from sparsecal._hf.quantization.matmul import prefill_matmul, sparse_matmul
from sparsecal._hf.quantization.packing import FORMATS, pack, unpack, weights_of
from sparsecal._schemes import SCHEMES

DTYPES = [dtype for dtype, like in FORMATS.items() if gemm.takes(like)]
WHOLE = [
    width for width in SCHEMES.values() if not width.chooses_inputs
]  # the rest: test_int4_plus
every_width = pytest.mark.parametrize("width", WHOLE, ids=lambda width: width.name)
on_x86 = pytest.mark.skipif(not DTYPES, reason="the prompt's kernel needs AVX2")


def as_documented(rows, scales, bits):
    """The weights [inputs, outputs], read the way that docs/formats.md describes."""
    stored = rows.view(len(rows), -1, 16 * bits + 8)
    steps = stored[..., -8:].contiguous().view(torch.bfloat16).double()
    output = torch.arange(128)
    words = stored[..., :-8].contiguous().view(torch.int16).int()
    fields = 16 // bits
    half, field = output // 16 // fields, output // 16 % fields
    word = 32 * (half // 2) + 4 * (half % 2) + 8 * (output % 16 // 4) + output % 4
    levels = (words[..., word] >> bits * field) % 2**bits - 2 ** (bits - 1)
    weights = (levels * steps[..., output % 4]).flatten(1)[:, : len(scales)]
    return weights * scales.view(torch.bfloat16)


def summed(weight, width):
    """The weight as it is after rounding, with each input's rows added up."""
    rows = as_documented(*pack(weight, width), width.bits)
    return rows.view(-1, *weight.T.shape).sum(0).T


@every_width
@settings(max_examples=15)
@given(outputs=st.integers(1, 1300), inputs=st.integers(1, 150))
def test_packing_stores_what_rounding_chose_and_every_reader_finds_it(width, outputs, inputs):
    weight = torch.randn(outputs, inputs)
    seconds = np.arange(inputs * width.residual_fraction)
    rounded = quantize_weight(weight, FORMATS[weight.dtype], width, seconds)
    levels, steps, scales = map(torch.from_numpy, rounded)
    levels, steps = (
        each.unflatten(0, (1 + width.residual_fraction, -1)) for each in (levels, steps)
    )
    steps, scales = steps.view(torch.bfloat16), scales.view(torch.bfloat16)
    chosen = (levels * steps.float().repeat(1, 1, 1, 32, 1)).permute(0, 1, 4, 2, 3)
    chosen = (chosen.flatten(3).flatten(1, 2)[:, :inputs, :outputs] * scales).flatten(0, 1)
    packed = pack(weight, width)
    assert torch.equal(as_documented(*packed, width.bits).float(), chosen)
    assert torch.equal(weights_of(*packed, torch.arange(outputs)), chosen)
    assert torch.equal(unpack(*packed, 0, outputs), chosen)


@every_width
@settings(max_examples=25)
@given(
    outputs=st.integers(1, 300) | st.just(4500),
    inputs=st.integers(1, 150),
    tokens=st.integers(1, 8),
    second=st.sampled_from([(0.0, 0.0), (1.2, 0.0), (9.0, 0.0), (0.0, 1.3)]),
)
def test_the_product_follows_the_rule(width, outputs, inputs, tokens, second):
    packed, x = pack(torch.randn(outputs, inputs), width), torch.randn(tokens, inputs)
    dense = torch.rand(tokens, 1) < 0.3
    got = sparse_matmul(x, Matrix(inputs, *packed, None, None, 0.5, 1.5, *second), dense[:, 0])
    first = (x * (dense | (x.abs() >= 0.5))).clamp(-1.5, 1.5)
    is_large = first.abs() >= second[0] + second[1] * first.abs().mean(1, keepdim=True)
    both = torch.cat([first, first * (dense | is_large)][: 1 + width.residual_fraction], 1)
    weights = weights_of(*packed, torch.arange(outputs)).double()
    # A lone output may cancel to nearly nothing, so the error is measured against its terms.
    size = (both.double().square() @ weights.square()).sum().sqrt()
    assert (got - both.double() @ weights).norm() <= 1e-4 * size


@on_x86
@every_width
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 1, 9), (7, 255, 128), (13, 513, 700), (520, 40, 130)]
)
def test_the_prompts_product_is_the_dense_one(width, dtype, tokens, inputs, outputs):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs, dtype=dtype)
    x = (torch.randn(tokens, inputs) * torch.logspace(-2, 2, tokens)[:, None]).to(dtype)
    got = prefill_matmul(x, Matrix(inputs, *pack(weight, width), bias))
    expected = x.double() @ summed(weight, width).T + bias
    rounding = (expected.to(dtype) - expected).norm(dim=1)
    assert ((got - expected).norm(dim=1) <= 1e-3 * expected.norm(dim=1) + rounding).all()


@every_width
@pytest.mark.parametrize("size", [1e-12, 1 - 2**-24, 1e25])
def test_the_largest_levels_and_factors_do_not_overflow(width, size):
    rows, scales = pack(torch.ones(128, 256), width)
    rows[:, -8:] = torch.ones(4).bfloat16().view(torch.uint8)
    for byte in (0, 0xFF):
        rows[:, :-8], x = byte, torch.tensor([[size] * 256, [-size] * 256])
        weights = as_documented(rows, scales, width.bits).view(-1, 256, 128).sum(0)
        got = sparse_matmul(x, Matrix(256, rows, scales))
        torch.testing.assert_close(got.double(), x.double() @ weights, rtol=1e-4, atol=0)
        if DTYPES:
            got = prefill_matmul(x := x.bfloat16(), Matrix(256, rows, scales))
            torch.testing.assert_close(got.double(), x.double() @ weights, rtol=2**-8, atol=0)


@every_width
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_an_input_that_is_not_finite_spoils_its_own_token_only(width, special):
    packed, x = pack(torch.randn(200, 90), width), torch.randn(3, 90)
    x[1, 7], x[2] = special, 0
    products = [sparse_matmul(x, Matrix(90, *packed, threshold=0.5))]
    products += [prefill_matmul(x.to(dtype), Matrix(90, *packed)) for dtype in DTYPES]
    for y in products:
        assert y[0].isfinite().all() and not y[1].isfinite().any() and not y[2].any()


def q4_0(weight):
    """llama.cpp's rounding: groups of 32 inputs, and the step that just fits the largest."""
    groups = weight.reshape(-1, 32)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    return ((groups / steps).round().clamp(-8, 7) * steps).view_as(weight)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
def test_outputs_of_any_size_are_rounded_better_than_by_q4_0(dtype):
    weight = (torch.randn(256, 320) * torch.logspace(-3, 2, 256)[:, None]).to(dtype)

    def error(rounded):
        return ((rounded - weight).norm(dim=1) / weight.float().norm(dim=1)).mean()

    ours = {name: error(summed(weight, width)) for name, width in SCHEMES.items() if width in WHOLE}
    assert ours["int4"] < 0.97 * error(q4_0(weight.float()))
    assert max(ours["int8"], ours["int4+4"]) < ours["int4"] / 14


def test_the_first_rows_of_two_are_those_of_int4():
    weight = torch.randn(200, 90)
    one, two = (pack(weight, SCHEMES[name])[0] for name in ("int4", "int4+4"))
    assert torch.equal(two[:90], one)


@every_width
def test_zeros_stay_zero_and_what_is_not_finite_shows_in_its_scale(width):
    weight = torch.randn(40, 70)
    weight[3], weight[:, 5], weight[7, 1], weight[8, 2] = 0, 0, math.nan, math.inf
    finite = pack(weight, width)[1].view(torch.bfloat16).isfinite()
    assert (~finite).nonzero().flatten().tolist() == [7, 8]
    rounded = summed(weight, width)[finite]
    assert not rounded[weight[finite] == 0].any() and rounded.isfinite().all()


@every_width
def test_a_row_that_no_input_needs_is_not_read_and_nor_are_its_steps(width):
    (rows, scales), x = pack(torch.randn(200, 90), width), torch.randn(1, 90)
    unused = torch.cat([x.T.abs() < 0.5, x.T.abs() < 1.5][: 1 + width.residual_fraction])
    poisoned = rows.masked_fill(unused, 0xFF)  # as a step, that is NaN
    limits = 0.5, math.inf, 1.5
    products = (
        sparse_matmul(x, Matrix(90, r, scales, None, None, *limits)) for r in (rows, poisoned)
    )
    assert torch.equal(*products)


def test_an_id_outside_the_vocabulary_is_refused():
    packed = pack(torch.randn(5, 4), SCHEMES["int8"])
    for wrong in (-1, 5):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|DATA bounds)"):
            weights_of(*packed, torch.tensor([wrong]))


@on_x86
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=20)
@given(
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 600), st.integers(1, 700)),
    is_by_output=st.booleans(),
)
def test_the_prompts_product_takes_16_bit_floats_in_either_layout(dtype, sizes, is_by_output):
    tokens, inputs, outputs = sizes
    rows = (torch.randn(inputs, outputs) * torch.logspace(-3, 1, outputs)).to(dtype)
    rows = rows.T.contiguous().T if is_by_output else rows
    x, bias = torch.randn(tokens, inputs).to(dtype), (1e-3 * torch.randn(outputs)).to(dtype)
    got, expected = prefill_matmul(x, Matrix(inputs, rows, None, bias)), x.double() @ rows.double()
    size = x.double().norm(dim=1, keepdim=True) * rows.double().norm(dim=0)
    rounding = ((expected + bias).abs() + torch.finfo(dtype).tiny) * torch.finfo(dtype).eps
    assert ((got - expected - bias).abs() <= 1e-3 * size + rounding).all()
