"""Tests quantized experts and their kernels against experts with the same weights as floats."""

import copy
import io

import pytest
import torch
from decoding import (
    all_masked_by_hand,
    assert_nearly_all_close,
    build,
    expert_groups,
    step_by_step,
    varied_thresholds,
)
from support import save_checkpoint, tokens
from torch.testing import assert_close

import sparsecal
from sparsecal._hf.quantization.packing import dequantize_outputs
from sparsecal._hf.quantization.quantize_model import quantized_copy

IDS = tokens(1, size=1, length=40)[0]
STRICT = "error::sparsecal.SparsecalWarning"
each_scheme = pytest.mark.parametrize("weights", ["int8", "int4", "int4+4"])

pytestmark = pytest.mark.usefixtures("no_gradients")


def rows_of(experts, projection, expert):
    """Dequantize one expert's projection to fp32 [rows for each input, inputs, outputs]."""
    rows, scales = (getattr(experts, name)[expert] for name in experts.names(projection)[:2])
    weights = dequantize_outputs(rows, scales, torch.arange(len(scales)))
    return weights.unflatten(0, (-1, experts.features[projection][0]))


@each_scheme
@pytest.mark.parametrize("family", ["mixtral", "olmoe"])
def test_each_expert_is_quantized_and_multiplies_as_its_floats_do(family, weights):
    model = build(family)
    (name, original), *_ = expert_groups(model).items()
    packed, floats = quantized_copy(model, weights).get_submodule(name), copy.deepcopy(original)
    for projection in packed.features:
        weight = torch.stack([rows_of(packed, projection, expert).sum(0).T for expert in range(4)])
        error = (weight - getattr(original, projection)).norm() / weight.norm()
        assert 0 < error < (0.12 if weights == "int4" else 0.012)
        getattr(floats, projection).copy_(weight)
    for count in (1, 30):
        routed = torch.randn(count, 32), torch.rand(count, 4).topk(2).indices, torch.rand(count, 2)
        assert_close(packed(*routed), floats(*routed), rtol=1e-3, atol=1e-3)
    assert not list(packed.parameters())


def test_each_expert_reads_its_residual_rows_from_its_own_threshold():
    model = quantized_copy(build("mixtral"), "int4+4")
    (name, experts), *_ = expert_groups(model).items()
    x, thresholds = 3 * torch.randn(1, 32), {1: 0.1, 2: 0.4}
    with sparsecal.sparsify(
        model, {f"{name}.{expert}.gate_up_proj": thresholds[expert] for expert in thresholds}
    ):
        for expert in thresholds:
            main, residual = rows_of(experts, "gate_up_proj", expert)
            both = (
                x * (x.abs() >= thresholds[expert]) @ main
                + x * (x.abs() >= 11 * thresholds[expert]) @ residual
            )
            gate, up = both.chunk(2, -1)
            expected = (
                torch.nn.functional.silu(gate) * up @ rows_of(experts, "down_proj", expert).sum(0)
            )
            got = experts(x, torch.tensor([[expert]]), torch.ones(1, 1))
            assert_close(got, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_take_whole_experts_or_chunks_of_each(threads):
    model = build("mixtral", hidden_size=192, initializer_range=0.08)
    before = torch.get_num_threads()
    with all_masked_by_hand(model, thresholds := varied_thresholds(model)):
        expected = model(IDS).logits[0, 2:]
    torch.set_num_threads(threads)
    try:
        with sparsecal.sparsify(model, thresholds, kernels=True):
            assert_nearly_all_close(step_by_step(model, IDS, fused=True)[0], expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings(STRICT, "ignore:decoding layer by layer.*Olmoe.* is not a family")
def test_another_familys_experts_get_kernels_and_their_layout_back():
    model = build("olmoe")
    state, experts = copy.deepcopy(model.state_dict()), model.model.layers[0].mlp.experts
    with all_masked_by_hand(model, thresholds := varied_thresholds(model)):
        expected = model(IDS).logits[0, 2:]
    with sparsecal.sparsify(model, thresholds, kernels=True):
        assert_nearly_all_close(step_by_step(model, IDS, 30, fused=False)[0], expected[27:])
        assert experts.down_proj.mT.is_contiguous()
        assert_close(model.state_dict(), state, check_stride=True)
    assert experts.down_proj.is_contiguous()


@pytest.mark.filterwarnings(STRICT, "ignore:decoding layer by layer.*experts has a hook")
def test_a_calibrator_on_the_experts_alone_still_sees_decoded_tokens():
    model = build("mixtral")
    with (
        sparsecal.sparsify(model, varied_thresholds(model), kernels=True),
        sparsecal.Calibrator(model, include="*layers.1.*.gate_up_proj") as calibrator,
    ):
        step_by_step(model, IDS, fused=False)
    assert calibrator.result().to_frame()["count"].sum() == 40 * 2 * 32


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("weights", [None, "int4+4"])
@pytest.mark.parametrize("family", ["qwen_moe", "mixtral", "gemma", "gemma with images"])
def test_an_export_its_copies_and_its_own_save_decode_alike(family, weights, tmp_path):
    model = type(model := build(family)).from_pretrained(
        save_checkpoint(model, tmp_path / "source")
    )
    thresholds, quantized = varied_thresholds(model), quantized_copy(model, weights)
    with sparsecal.sparsify(quantized, thresholds):
        expected = quantized(IDS).logits[0, 2:]
    folder = sparsecal.export_hf(model, thresholds, tmp_path / "out", weights)
    loaded = sparsecal.load_model(folder, device="cpu")
    assert_nearly_all_close(step_by_step(loaded, IDS, fused=True)[0], expected)
    loaded.save_pretrained(tmp_path / "saved")
    saved = sparsecal.load_model(tmp_path / "saved", device="cpu")
    for other in (saved, copy.deepcopy(loaded), pickled(loaded)):
        assert_nearly_all_close(step_by_step(other, IDS, fused=True)[0], expected)
    if weights:
        # Only routers, untied embeddings and matrices outside the text model stay floats.
        left = [name for name, weight in loaded.named_parameters() if weight.dim() > 1]
        assert not [name for name in left if "experts" in name or "lm_head" in name]
        assert (family.startswith("gemma")) == all("embed_tokens" not in name for name in left)


def test_gemmas_quantized_embedding_keeps_its_scale():
    model = build("gemma")
    exact = model.model.embed_tokens(IDS)
    quantized = quantized_copy(model, "int8").model.embed_tokens(IDS)
    assert 0 < (exact - quantized).norm() < 0.01 * exact.norm()
