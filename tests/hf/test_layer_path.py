"""Tests the shortcuts of decoding layer by layer, and the variants that take that path."""

import copy
import pickle
from functools import partial, wraps
from unittest.mock import Mock

import pytest
import torch
from decoding import assert_nearly_all_close, build, step_by_step, varied_thresholds
from support import masked_by_hand, tokens
from torch.testing import assert_close
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

import sparsecal
from sparsecal._engine.attention import attention_kernel
from sparsecal._hf.acceleration import attention_layers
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


@pytest.fixture
def attention_calls(monkeypatch):
    monkeypatch.setattr(attention_layers, "attention_kernel", spy := Mock(wraps=attention_kernel))
    return spy


def sdpa_of(groups):
    """Return transformers' own attention and the one in its table, for a module on the kernel."""
    module = torch.nn.Identity()
    module.num_key_value_groups = groups
    attention_layers.use_kernel(module)
    return partial(sdpa_attention_forward, module), partial(ALL_ATTENTION_FUNCTIONS["sdpa"], module)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scaling", [None, 3.0])
@pytest.mark.parametrize("sizes", [(1, 8, 1, 1, 256), (3, 6, 2, 70, 20), (2, 4, 4, 600, 64)])
def test_the_attention_kernel_gives_what_torch_does(sizes, scaling, dtype, attention_calls):
    batch, heads, kv_heads, length, head_size = sizes
    queries = torch.randn(batch, heads, 1, 2 * head_size).to(dtype)[..., :head_size]
    keys, values = torch.randn(2, batch, kv_heads, length, head_size).to(dtype)
    stock, ours = sdpa_of(heads // kv_heads)
    expected = stock(queries.double(), keys.double(), values.double(), None, scaling=scaling)[0]
    out = ours(queries, keys, values, None, dropout=0.0, scaling=scaling)[0]
    assert_close(out, expected.to(dtype), atol=1e-4, rtol=1e-2 if dtype.itemsize == 2 else 1e-4)
    assert attention_calls.call_count == 1


@pytest.mark.parametrize(
    "case", ["mask", "bias", "two queries", "strides", "value size", "dropout"]
)
def test_any_other_attention_is_left_to_transformers(case, attention_calls):
    queries = torch.randn(1, 4, 2 if case == "two queries" else 1, 8)
    keys = torch.randn(1, 4, 8, 9).mT if case == "strides" else torch.randn(1, 4, 9, 8)
    values = torch.randn(1, 4, 9, 6 if case == "value size" else 8)
    mask = torch.arange(9).view(1, 1, 1, 9) > 3 if case == "mask" else None
    options = {"bias": {"position_bias": torch.randn(1, 4, 1, 9)}, "dropout": {"dropout": 1.0}}
    expected, out = (f(queries, keys, values, mask, **options.get(case, {}))[0] for f in sdpa_of(1))
    assert torch.equal(out, expected) and not attention_calls.called


@pytest.mark.parametrize(("family", "batch"), [("gemma4", 1), ("gpt2", 1), ("llama", 2)])
def test_only_a_model_with_kernels_on_takes_the_attention_kernel(family, batch, attention_calls):
    model, other = build(family), build(family)

    def takes_kernel(model):
        attention_calls.reset_mock()
        model.generate(IDS[:, :3].expand(batch, 3), max_new_tokens=2, min_new_tokens=2)
        return attention_calls.called

    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        assert takes_kernel(model) and not takes_kernel(other)
    assert not takes_kernel(model)


def test_a_full_sliding_window_keeps_the_attention_kernel(attention_calls):
    model = build("gemma4", sliding_window=4)
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        model.generate(IDS[:, :3], max_new_tokens=6, min_new_tokens=6)
    assert attention_calls.call_count == 5 * len(model.model.layers)


def test_an_attention_that_a_user_wraps_around_ours_is_followed(monkeypatch):
    model, other = build("llama"), build("gpt2")
    with sparsecal.sparsify(model, thresholds := varied_thresholds(model), kernels=True):
        ours = ALL_ATTENTION_FUNCTIONS["sdpa"]

    @wraps(ours)
    def sharper(module, queries, *args, **options):
        return ours(module, 9 * queries, *args, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", sharper)
    assert other(IDS).logits.isfinite().all()
    with masked_by_hand(model, thresholds):
        expected = model(IDS).logits[0, 2:]
    with sparsecal.sparsify(model, thresholds, kernels=True):
        assert_nearly_all_close(step_by_step(model, IDS, fused=False)[0], expected)
        # The wrapper must be recognized, since the check at first use sees only a short sequence.
        assert "sdpa" in sparsecal.decoding(model).reason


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
