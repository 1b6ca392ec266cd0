"""Tests the shortcuts of decoding layer by layer, and the variants that take that path."""

import copy
import pickle

import pytest
import torch
from decoding import assert_nearly_all_close, build, step_by_step, varied_thresholds
from support import masked_by_hand, tokens
from torch.testing import assert_close
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

import sparsecal
from sparsecal._hf.acceleration.norm_layers import kernel_forward

pytestmark = [
    pytest.mark.filterwarnings("ignore:no tokenizer", "ignore:decoding layer by layer"),
    pytest.mark.usefixtures("no_gradients"),
]
IDS = tokens(1, 1, 30)[0]


@pytest.mark.parametrize("norm_class", [LlamaRMSNorm, Gemma3RMSNorm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_on_the_kernel_gives_what_its_own_forward_does(norm_class, dtype):
    norm, x = norm_class(40, eps=0.3).to(dtype), torch.randn(2, 1, 3, 40).to(dtype)
    norm.weight.normal_()
    forward, expected = kernel_forward(norm), copy.deepcopy(norm).float()(x.float()).to(dtype)
    assert_close(forward(x), expected)
    assert torch.equal(forward(x.transpose(0, 2)), norm(x.transpose(0, 2)))
    with torch.enable_grad():
        assert forward(x).requires_grad


def test_another_kind_of_norm_keeps_its_own_forward():
    gated = type("GatedRMSNorm", (Qwen3_5RMSNormGated,), {})(8)
    centered = type("CenteredRMSNorm", (LlamaRMSNorm,), {"forward": torch.nn.LayerNorm.forward})(8)
    vars(centered).update(normalized_shape=(8,), bias=None, eps=1e-6)
    assert kernel_forward(gated) is None and kernel_forward(centered) is None


def test_gemma_4_decodes_as_the_model_masked_by_hand_does():
    model = build("gemma4")
    thresholds = varied_thresholds(model)
    with masked_by_hand(model, thresholds):
        expected = model(IDS).logits[0, 2:]
    with sparsecal.sparsify(model, thresholds, kernels=True):
        assert_nearly_all_close(step_by_step(model, IDS, fused=False)[0], expected)
        assert "forward" in vars(model.model.norm)
    assert "forward" not in vars(model.model.norm)


def test_a_quantized_layer_follows_changes_between_two_tokens(tmp_path):
    model = build("gemma4")
    loaded = sparsecal.load_model(
        sparsecal.export_hf(model, varied_thresholds(model), tmp_path, "int8")
    )
    first, second = (block.mlp.up_proj for block in loaded.model.layers)
    changes = [
        lambda: None,
        lambda: first.input_mask.thresholds.mul_(2),
        lambda: setattr(first, "rows", second.rows.clone()),
        lambda: setattr(first, "bias", torch.nn.Parameter(torch.ones(first.out_features))),
    ]
    x = torch.randn(20, first.in_features)
    for change in changes:
        change()
        # So many tokens at once are multiplied by torch.
        assert_close(first(x[0]), first(x)[0], rtol=1e-3, atol=1e-3)
    expected = step_by_step(loaded, IDS)[0]
    assert torch.equal(step_by_step(pickle.loads(pickle.dumps(loaded)), IDS)[0], expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"layer_types": ["linear_attention", "full_attention"], "mamba_d_state": 4}, "Mamba"),
        ({"num_local_experts": 2}, "experts beside a shared MLP"),
        ({"position_embedding_type": "nope"}, "no RoPE"),
    ],
    ids=["mamba", "experts", "no rope"],
)
def test_a_variant_that_the_engine_lacks_says_why(changes, reason, tmp_path):
    model = build("granite4", **changes)
    folder = sparsecal.export_hf(model, sparsecal.calibrate(model, tokens()), tmp_path, "int8")
    step_by_step(loaded := sparsecal.load_model(folder), IDS[:, :5], fused=False)
    assert reason in sparsecal.decoding(loaded).reason
    assert reason in (folder / "README.md").read_text() and not (folder / "engine.json").exists()
