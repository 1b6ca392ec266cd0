"""Tests quantized models, above all int4+4, against plain layers that follow the rule by hand."""

import copy
import warnings
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from decoding import assert_nearly_all_close, build, step_by_step
from support import linears, tiny, tokens
from torch.testing import assert_close

import sparsecal
from sparsecal._engine import gemm
from sparsecal._hf.quantization import matmul
from sparsecal._hf.quantization.packed_layers import PackedLinear
from sparsecal._hf.quantization.packing import dequantize_outputs
from sparsecal._hf.quantization.quantize_model import quantized_copy

IDS = tokens(1, size=1, length=40, seed=5)[0]

pytestmark = pytest.mark.usefixtures("no_gradients")
each_scheme = pytest.mark.parametrize("weights", ["int8", "int4", "int4+4"])


def rows_of(layer):
    """Dequantize a layer to fp32 [rows for each input, inputs, outputs]."""
    weights = dequantize_outputs(layer.rows, layer.scales, torch.arange(layer.out_features))
    return weights.view(-1, layer.in_features, layer.out_features)


def by_hand(model, quantized, plan, prefix):
    """Build a plain copy of a model that reads the quantized rows by the documented rule.

    Returns:
        The copy, and a function that gives the mean number of rows that it has read for each input
        of a masked layer.
    """
    plain, thresholds, read = copy.deepcopy(model), plan.thresholds(), Counter()
    sizes = [rule.layer.weights for rule in plan.rules]
    sparsity = sum(r.sparsity * n for r, n in zip(plan.rules, sizes, strict=True)) / sum(sizes)
    for name, layer in linears(plain).items():

        def forward(x, name=name, layer=layer):
            size, main = x.abs(), thresholds.get(name, 0.0)
            is_unmasked_head = name == "lm_head" and name not in thresholds
            residual = 3 * sparsity * size.mean(-1, keepdim=True) if is_unmasked_head else 11 * main
            y = 0 if layer.bias is None else layer.bias
            all_rows = rows_of(quantized.get_submodule(name))
            for rows, threshold in zip(all_rows, (main, residual), strict=False):
                reads = size >= threshold
                reads[:, :prefix] = True
                read[name] += reads[:, prefix:].float().mean() * rows.numel()
                y = y + (x * reads) @ rows
            return y

        layer.forward = forward
    if model.config.tie_word_embeddings:
        plain.get_input_embeddings().weight.copy_(rows_of(quantized.lm_head).sum(0).T)
    return plain, lambda: sum(read[name] for name in thresholds).item() / sum(sizes)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("layers", [{}, {"exclude": "*.0.*"}, {"include": "*"}], ids=str)
def test_every_path_follows_the_two_thresholds(family, layers):
    model = build(family, tie_word_embeddings=True)
    plan = sparsecal.calibrate(model, tokens(), sparsity=0.15).plan(dense_prefix=3, **layers)
    quantized = quantized_copy(model, "int4+4")
    expected = by_hand(model, quantized, plan, 3)[0](IDS).logits[0, 2:]
    for kernels in (False, True):
        with sparsecal.sparsify(quantized, plan, kernels=kernels):
            assert_nearly_all_close(quantized(IDS).logits[0, 2:], expected)
            fused = kernels and family == "qwen2"
            assert_nearly_all_close(step_by_step(quantized, IDS, fused=fused or None)[0], expected)


@pytest.mark.parametrize(("weights", "row_bits"), [("int8", 8.5), ("int4", 4.5), ("int4+4", 4.5)])
def test_scoring_has_the_same_rule_and_counts_the_bits_read(weights, row_bits):
    model = build()
    plan = sparsecal.calibrate(model, tokens(), sparsity=0.15).plan()
    plain, rows_read = by_hand(model, quantized_copy(model, weights), plan, 1)
    dense, sparse = (side(IDS).logits.log_softmax(-1) for side in (model, plain))
    kl = (dense.exp() * (dense - sparse)).sum(-1).mean().item()
    scores = sparsecal.evaluate(model, plan, [IDS], weights=weights)
    assert scores.kl == pytest.approx(kl, rel=1e-3)
    assert scores.bits_read == pytest.approx(row_bits * rows_read(), rel=1e-3)
    assert (scores.bits_read > 1.01 * row_bits * (1 - scores.sparsity)) == (weights == "int4+4")
    assert scores.weights == weights and not isinstance(model.lm_head, PackedLinear)
    row = sparsecal.sweep(model, plan, [IDS], [0.15], weights=weights).iloc[0]
    assert (row["kl"], row["bits_read"]) == (scores.kl, scores.bits_read)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_plain_weights_read_the_bits_of_their_dtype(family, dtype):
    model = tiny(family).to(dtype)
    scores = sparsecal.evaluate(model, sparsecal.calibrate(model, tokens(8)), [IDS])
    assert scores.bits_read == pytest.approx(8 * dtype.itemsize * (1 - scores.sparsity))


@pytest.mark.parametrize(("threshold", "reads_few"), [(0.02, False), (0.2, True)])
def test_many_masked_tokens_multiply_only_the_residual_rows_that_they_read(
    threshold, reads_few, monkeypatch
):
    monkeypatch.setattr(matmul, "_HAS_AMX", False)
    monkeypatch.setattr(matmul, "sparse_matmul", gemv := Mock(wraps=matmul.sparse_matmul))
    model = quantized_copy(torch.nn.Sequential(torch.nn.Linear(300, 200)).bfloat16(), "int4+4")
    x, (main, residual) = torch.randn(40, 300).bfloat16(), rows_of(model[0])
    size = x.float().abs()
    expected = x.float() * (size >= threshold) @ main + model[0].bias
    expected += x.float() * (size >= 11 * threshold) @ residual
    with sparsecal.sparsify(model, {"0": threshold}):
        assert (model(x) - expected).norm() < 4e-3 * expected.norm()
    assert gemv.called == (reads_few and gemm.supports(matmul.FORMATS[x.dtype]))


@each_scheme
@pytest.mark.parametrize("has_amx", [False, True])
@pytest.mark.parametrize("count", [1, 4, 9, 70])
def test_a_16_bit_prompt_takes_the_fastest_matmul(weights, has_amx, count, monkeypatch):
    prefill = Mock(wraps=matmul.prefill_matmul)
    monkeypatch.setattr(matmul, "_HAS_AMX", has_amx)
    monkeypatch.setattr(matmul, "prefill_matmul", prefill)
    layer = quantized_copy(torch.nn.Sequential(torch.nn.Linear(300, 200)).bfloat16(), weights)[0]
    x = torch.randn(count, 300).bfloat16()
    expected = x.float() @ rows_of(layer).sum(0) + layer.bias
    assert (layer(x) - expected).norm() < 4e-3 * expected.norm()
    assert prefill.called == (
        gemm.supports(matmul.FORMATS[x.dtype]) and count > 1 and not (has_amx and count == 70)
    )


@each_scheme
def test_on_another_device_it_runs_and_warns_once(weights, device, monkeypatch):
    model = build(tie_word_embeddings=True)
    plan, quantized = sparsecal.calibrate(model, tokens()).plan(), quantized_copy(model, weights)
    with sparsecal.sparsify(quantized, plan):
        expected = quantized(IDS).logits[0]
    if device.type == "cpu":
        # This makes the CPU take the path of other devices.
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with sparsecal.sparsify(quantized.to(device), plan, kernels=True):
            assert_nearly_all_close(quantized(IDS.to(device)).logits[0].cpu(), expected)
            assert_nearly_all_close(step_by_step(quantized, IDS.to(device))[0].cpu(), expected[2:])
    assert ["gain no speed" in str(warning.message) for warning in caught] == [True]


@each_scheme
def test_a_layer_keeps_all_its_work_on_its_own_device(weights):
    model = quantized_copy(build(tie_word_embeddings=True), weights).to("meta")
    y = model.lm_head(model.get_input_embeddings()(IDS.to("meta")))
    assert (y.shape, y.device.type) == ((1, 40, 97), "meta")


@torch.enable_grad()
def test_gradients_pass_through_both_rows():
    layer = quantized_copy(torch.nn.Sequential(torch.nn.Linear(40, 30)), "int4+4")[0]
    layer(x := torch.randn(2, 40, requires_grad=True)).sum().backward()
    assert_close(x.grad, rows_of(layer).sum((0, 2)).expand(2, -1))


def test_an_input_of_another_size_is_refused():
    layer = quantized_copy(torch.nn.Sequential(torch.nn.Linear(40, 30)), "int4+4")[0]
    for wrong in (20, 80):
        with pytest.raises(RuntimeError, match="has 40 inputs"):
            layer(torch.ones(1, wrong))


def test_residual_thresholds_cannot_be_held():
    result = sparsecal.calibrate(model := build(), tokens())
    with pytest.raises(sparsecal.InputError, match="train first"):
        sparsecal.sparsify(quantized_copy(model, "int4+4"), result, hold=True)
