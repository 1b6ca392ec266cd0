"""Tests of packed weights, Llama 4's experts, layers that no hook can see, and output heads."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
import transformers
from support import VOCABULARY, assert_close, assert_same, by_sort, counts, padded, tiny, tokens
from torch import nn

from sparsecal import Calibrator, SparsecalWarning, calibrate, evaluate, sparsify


class Packed(nn.Module):
    """Another library's int8 layer. `spelling` names its shape attributes, or None omits them."""

    def __init__(self, layer, spelling="{}_features"):
        super().__init__()
        if spelling:
            setattr(self, spelling.format("in"), layer.in_features)
            setattr(self, spelling.format("out"), layer.out_features)
        self.register_buffer("qweight", (layer.weight.detach() * 64).round().to(torch.int8))

    def forward(self, x):
        return nn.functional.linear(x, self.qweight / 64)


def packed_and_plain(**options):
    """Return a Llama with `Packed` layers, and one with the same weights in plain layers."""
    packed, plain = tiny("llama"), tiny("llama")
    for name, layer in plain.named_modules():
        if name.endswith("proj"):
            packed.set_submodule(name, Packed(layer, **options))
            layer.weight.data = packed.get_submodule(name).qweight / 64
    return packed, plain


@pytest.mark.parametrize("spelling", ["{}_features", "{}features"])
def test_packed_layers_are_measured_and_masked_like_plain_ones(spelling):
    packed, plain = packed_and_plain(spelling=spelling)
    result = calibrate(packed, tokens(), allocate="sensitivity")
    assert_same(result, calibrate(plain, tokens(), allocate="sensitivity"))
    assert result.coverage == 1
    # The bits per weight of another library's layer are unknown.
    expected = replace(evaluate(plain, result, tokens()), bits_read=None)
    assert evaluate(packed, result, tokens()) == expected


def test_packed_weights_of_no_stated_shape_count_against_coverage():
    packed, plain = packed_and_plain(spelling=None)
    with pytest.warns(SparsecalWarning, match=r"14 layers unobserved .*Packed.*q_proj\.qweight"):
        result = calibrate(packed, tokens())
    weights = calibrate(plain, tokens()).to_frame()["weights"]
    assert result.coverage == pytest.approx(weights["lm_head"] / weights.sum())


def test_mxfp4_experts_count_against_coverage_at_their_true_size():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = tiny("gpt_oss")
    frame = calibrate(model, tokens()).to_frame()
    for block in model.model.layers:
        block.mlp.experts = Mxfp4GptOssExperts(model.config)
        # The real forward needs a GPU.
        block.mlp.experts.forward = lambda hidden, *_, **__: hidden
    with pytest.warns(SparsecalWarning, match=r"quantised experts.*mlp\.experts\.gate_up_proj"):
        result = calibrate(model, tokens())
    seen = frame.query("role != 'expert'")["weights"].sum()
    assert result.coverage == pytest.approx(seen / frame["weights"].sum())


@pytest.fixture
def llama4():
    """Build a one-layer Llama 4 with three experts."""
    sizes = {"hidden_size": 32, "intermediate_size": 24, "head_dim": 8, "num_hidden_layers": 1}
    config = transformers.Llama4TextConfig(
        **sizes, vocab_size=VOCABULARY, num_attention_heads=4, num_key_value_heads=2
    )
    config.num_local_experts, config.initializer_range = 3, 0.2
    return transformers.Llama4ForCausalLM(config).eval()


def test_llama4_experts_count_only_the_tokens_routed_to_them(llama4):
    experts, ids, seen = llama4.model.layers[0].feed_forward.experts, tokens()[0], []
    hook = experts.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    logits = llama4(ids).logits
    hook.remove()
    result = calibrate(llama4, [ids], exact=True)
    assert result.coverage == 1
    for index, x in enumerate(seen[0].view(3, -1, 32)):
        x = x[x.any(1)]
        gate, up = (x @ experts.gate_up_proj[index]).chunk(2, -1)
        for projection, inputs in (("gate_up_proj", x), ("down_proj", up * experts.act_fn(gate))):
            name = f"model.layers.0.feed_forward.experts.{index}.{projection}"
            assert counts(result)[name] == inputs.numel()
            assert result.thresholds()[name] == pytest.approx(by_sort(inputs, 0.5), rel=1e-4)
    with Calibrator(llama4):
        assert torch.equal(llama4(ids).logits, logits)
    assert "forward" not in vars(experts)


def test_llama4_experts_are_masked_but_for_padding_the_prefix_and_copies(llama4):
    ids = tokens()[0]
    sequences, dense = [ids[0], ids[1, :9]], llama4(ids).logits
    apart = calibrate(llama4, [row[None] for row in sequences])
    assert_close(calibrate(llama4, [padded(sequences)]), apart)
    plan = calibrate(llama4, tokens(), refine=True).plan(include="*.experts.*")
    assert evaluate(llama4, plan, tokens()).sparsity == pytest.approx(0.5, abs=0.1)
    with sparsify(llama4, plan):
        masked = llama4(ids).logits
        copies = copy.deepcopy(llama4), pickle.loads(pickle.dumps(llama4))
    assert torch.equal(masked[:, 0], dense[:, 0]) and not torch.allclose(masked, dense)
    for clone in copies:
        assert torch.equal(clone(ids).logits, dense)
        assert_same(calibrate(clone, [ids]), calibrate(llama4, [ids]))
        assert torch.equal(clone(ids).logits, dense)


@pytest.mark.parametrize(
    ("tables", "outputs", "role"),
    [
        ({"words": 99, "positions": 16}, 16, "linear"),
        ({"a": 16, "b": 99}, 16, "linear"),
        ({"words": 10, "wpe": 24}, 24, "linear"),
        ({"pos_emb": 16}, 16, "linear"),
        ({"words": 10, "positions": 24}, 10, "head"),
        ({"words": 16, "positions": 24}, 16, "head"),
    ],
)
def test_a_plain_modules_head_has_an_output_for_each_token_id(tables, outputs, role):
    class Encoder(nn.ModuleDict):
        def forward(self, ids):
            return self.last(self.first(sum(self[name](ids) for name in tables)))

    model = Encoder({name: nn.Embedding(size, 16) for name, size in tables.items()})
    model.update({"first": nn.Linear(16, 16), "last": nn.Linear(16, outputs)})
    batches = [torch.randint(10, (2, 8))]
    result = calibrate(model, batches)
    assert result.to_frame().loc["last", "role"] == role
    assert (evaluate(model, result, batches).kl is not None) == (role == "head")
