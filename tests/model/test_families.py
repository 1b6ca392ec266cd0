"""Tests of calibration across model families, with padding, experts and adapters."""

import copy
from collections import defaultdict

import pytest
import torch
from support import (
    assert_close,
    assert_same,
    by_sort,
    counts,
    inputs_of,
    padded,
    tiny,
    tokens,
)
from torch import nn

from sparsecal import Calibrator, InputError, SparsecalWarning, calibrate, evaluate, sparsify

DENSE = ["llama", "qwen", "gemma", "phi3", "gpt2", "opt", "bloom", "deepseek", "bert"]
EXPERTS = ["mixtral", "qwen_moe", "gpt_oss"]


def batches_for(family):
    """Return batches of the kind that the family takes: images, audio or token ids."""
    if family == "vit":
        return list(torch.randn(2, 2, 3, 16, 16))
    if family == "wav2vec2":
        return list(torch.randn(2, 2, 80))
    if family == "t5":
        return [{"input_ids": ids, "decoder_input_ids": ids[:, :9]} for ids in tokens()]
    return tokens()


def ragged(*lengths):
    """Return up to three sequences of token ids, with these lengths."""
    return [ids[0, :length] for ids, length in zip(tokens(), lengths, strict=True)]


@pytest.mark.parametrize("family", [*DENSE, "t5", "vit", "wav2vec2"])
def test_every_linear_layer_matches_a_sort(family):
    model, batches = tiny(family), batches_for(family)
    result = calibrate(model, batches, 0.6, exact=True)
    expected = {name: by_sort(x, 0.6) for name, x in inputs_of(model, batches).items()}
    assert result.thresholds() == expected
    assert result.coverage == 1


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", [*DENSE, *EXPERTS])
def test_padding_is_left_out(family, side):
    model, sequences = tiny(family), ragged(20, 7, 13)
    batch = padded(sequences, side)
    if family != "bloom":
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_close(calibrate(model, [batch]), calibrate(model, [ids[None] for ids in sequences]))


@pytest.mark.parametrize("from_labels", [False, True])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_encoder_decoder_and_cross_attention_each_have_their_own_mask(family, from_labels):
    # Both sides are padded to one length, so only the masks tell them apart.
    model, sources, targets = tiny(family), ragged(12, 5, 9), ragged(3, 12, 6)
    decoder, key = padded(targets), "labels" if from_labels else "decoder_input_ids"
    if from_labels:
        side = {key: decoder["input_ids"].masked_fill(decoder["attention_mask"] == 0, -100)}
    else:
        side = {f"decoder_{name}": value for name, value in decoder.items()}
    alone = [{"input_ids": s[None], key: t[None]} for s, t in zip(sources, targets, strict=True)]
    result = calibrate(model, [padded(sources) | side])
    assert_close(result, calibrate(model, alone))
    assert evaluate(model, result, [padded(sources) | side]).tokens == 3 + 12 + 6


@pytest.mark.filterwarnings("ignore:.*unobserved")
def test_a_stacks_own_additive_mask_is_not_taken_for_padding():
    result = calibrate(tiny("longformer"), [padded(ragged(20, 8, 12))])
    assert counts(result)["longformer.encoder.layer.0.intermediate.dense"] == 40 * 32


@pytest.mark.filterwarnings("ignore:.*unobserved.*MultiheadAttention")
@pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
@pytest.mark.parametrize("target_length", [8, 5])
def test_stock_sequence_first_transformer_with_as_many_tokens_as_sequences(target_length):
    model = nn.Transformer(16, 2, 1, 1, 24, dropout=0).eval()
    positions = torch.arange(8).expand(8, 8)
    batch = {"src": torch.randn(8, 8, 16), "tgt": torch.randn(8, 8, 16)}
    batch["src_key_padding_mask"] = positions >= 3
    if target_length < 8:
        batch["tgt_key_padding_mask"] = positions >= target_length
    thresholds, seen = calibrate(model, [batch], exact=True).thresholds(), inputs_of(model, [batch])
    for stack, length in (("encoder", 3), ("decoder", target_length)):
        name = f"{stack}.layers.0.linear1"
        assert thresholds[name] == by_sort(seen[name].view(8, 8, 16)[:length], 0.5)


def test_a_positional_or_prepared_mask_counts_too():
    model, batch = tiny("llama"), padded(ragged(20, 7, 13))
    ids, mask = batch.values()
    allowed = torch.ones(20, 20).tril().bool() & mask.bool()[:, None, None]
    for attention_mask in (mask, allowed, torch.zeros(allowed.shape).masked_fill(~allowed, -1e9)):
        assert_close(calibrate(model, [(ids, attention_mask)]), calibrate(model, [batch]))

    class Wrapper(nn.Sequential):
        def forward(self, batch):
            return self[0](*batch)

    assert counts(calibrate(Wrapper(model), [((ids, allowed),)]))["0.lm_head"] == 40 * 32


@pytest.mark.parametrize("cache", [None, "static"])
def test_generation_counts_each_non_padding_token_once(cache):
    model, batch = tiny("llama"), padded(ragged(9, 4, 6), "left")
    with Calibrator(model) as calibrator:
        model.generate(**batch, max_new_tokens=4, min_new_tokens=4, cache_implementation=cache)
    counted = counts(calibrator.result())
    assert counted["model.layers.1.mlp.up_proj"] == (19 + 3 * 3) * 32
    assert counted["lm_head"] == 3 * 4 * 32


def test_a_mask_as_long_as_the_static_cache():
    from transformers import StaticCache

    model, batch = tiny("llama"), padded(ragged(9, 4, 6), "left")
    long_mask = nn.functional.pad(batch["attention_mask"], (0, 7))
    cached = (batch["input_ids"], long_mask, None, StaticCache(model.config, 16))
    assert_close(calibrate(model, [cached]), calibrate(model, [batch]))


def test_a_mask_given_by_hand():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 5, 8)
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
    with Calibrator(model) as calibrator, calibrator.attention_mask(mask):
        model(x)
    assert_same(calibrator.result(), calibrate(model, [x[mask == 1]]))


def test_a_speech_encoder_uses_its_shorter_mask_and_names_the_layer_that_has_none():
    mask = (torch.arange(80) < torch.tensor([[80], [40]])).long()
    batch = {"input_values": torch.randn(2, 80), "attention_mask": mask}
    with pytest.warns(SparsecalWarning, match="padding was counted in 1 layer .*projection"):
        result = calibrate(tiny("wav2vec2"), [batch])
    assert counts(result)["encoder.layers.0.attention.q_proj"] == (20 + 10) * 32


@pytest.mark.parametrize("training", [False, True])
def test_stock_transformer_encoder(training):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).train(training), torch.randn(2, 6, 16)
    padding = torch.arange(6) >= torch.tensor([[6], [2]])
    with pytest.warns(SparsecalWarning, match="MultiheadAttention"), torch.no_grad():
        with Calibrator(model) as calibrator:
            # In eval mode, the layers get nested tensors.
            dense = model(x, src_key_padding_mask=padding)
        result = calibrator.result()
        with sparsify(model, result):
            assert not torch.allclose(model(x, src_key_padding_mask=padding), dense)
    frame = result.to_frame()
    assert frame.loc["layers.1.linear2", "count"] == 8 * 24
    assert frame.loc["layers.0.self_attn.out_proj", "status"] == "unobserved"
    assert frame.loc["layers.0.self_attn.in_proj_weight", "weights"] == 3 * 16 * 16
    assert result.coverage == pytest.approx(2 * 16 * 24 / (2 * 16 * 24 + 4 * 16 * 16))


def expert_inputs(model, batches):
    """Return the inputs of each expert's two projections, worked out from the routing."""
    seen, handles = defaultdict(list), []

    def record(name, experts, hidden, chosen):
        for index in chosen.unique().tolist():
            x, weight = hidden[(chosen == index).any(1)], experts.gate_up_proj[index]
            y = x @ (weight if experts.is_transposed else weight.T)
            y = y + experts.gate_up_proj_bias[index] if experts.has_bias else y
            seen[f"{name}.{index}.gate_up_proj"].append(x)
            seen[f"{name}.{index}.down_proj"].append(experts._apply_gate(y))

    for name, module in model.named_modules():
        if name.endswith("experts"):
            hook = lambda m, args, name=name: record(name, m, *args[:2])  # noqa: E731
            handles.append(module.register_forward_pre_hook(hook))
    inputs_of(model, batches)
    for handle in handles:
        handle.remove()
    return {name: torch.cat(parts) for name, parts in seen.items()}


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("family", EXPERTS)
def test_a_threshold_for_each_expert_and_projection(family, implementation):
    model, batches = tiny(family, experts_implementation=implementation), tokens()
    expected, logits = expert_inputs(model, batches), model(batches[0]).logits
    result = calibrate(model, batches, exact=True)
    assert len(expected) == 2 * 4 * 2 and result.coverage == 1
    for name, x in expected.items():
        assert counts(result)[name] == x.numel()
        assert result.thresholds()[name] == pytest.approx(by_sort(x, 0.5), rel=1e-4)
    assert list(result.to_frame()["role"]).count("router") == 2
    with Calibrator(model):
        torch.testing.assert_close(model(batches[0]).logits, logits)
    assert all(m.config is model.config for m in model.modules() if hasattr(m, "has_gate"))


def test_an_expert_that_is_never_routed_to_is_unobserved_and_stays_dense():
    model = tiny("mixtral", num_hidden_layers=1)
    with pytest.warns(SparsecalWarning, match="4 layers unobserved .*no token was routed"):
        result = calibrate(model, [torch.tensor([[5]])])
    scores = evaluate(model, result, tokens())
    unobserved = result.to_frame().query("status == 'unobserved'").index
    assert result.coverage < 1 and not set(unobserved) & set(scores.layer_sparsity)


def test_lora_layers_keep_their_names_and_adapters_stay_dense():
    from peft import LoraConfig, get_peft_model

    base, sequences = tiny("llama"), ragged(20, 7, 13)
    config = LoraConfig(
        r=4, target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"
    )
    # A new LoRA adapter does not change the model's output.
    model = get_peft_model(copy.deepcopy(base), config)
    result, plain = calibrate(model, [padded(sequences)]), calibrate(base, [padded(sequences)])
    assert plain.thresholds().items() <= result.thresholds().items()
    assert counts(result)["model.layers.0.self_attn.q_proj.lora_B.default"] == 40 * 4
    with sparsify(model, plain), sparsify(base, result):
        torch.testing.assert_close(
            model(sequences[0][None]).logits, base(sequences[0][None]).logits
        )
    assert not any("lora" in name for name in evaluate(model, result, tokens()).layer_sparsity)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_offloaded_weights_give_the_in_memory_result(family, tmp_path):
    from accelerate import disk_offload

    expected = calibrate(tiny(family), tokens())
    model = disk_offload(tiny(family), tmp_path, execution_device=torch.device("cpu"))
    assert next(model.parameters()).is_meta
    assert_same(calibrate(model, tokens()), expected)


def test_torchscript_is_refused():
    with pytest.raises(InputError, match="TorchScript"):
        Calibrator(torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(2)))
