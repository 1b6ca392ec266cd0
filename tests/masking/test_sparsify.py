"""Tests of `sparsify`: which inputs it masks, under caches, checkpointing and compilation."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import hook_count, hooked, inputs_of, masked_by_hand, mlp, padded, tiny, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparsecal import Calibrator, InputError, calibrate, evaluate, sparsify

CAUSAL = [
    "llama",
    "qwen",
    "gemma",
    "phi3",
    "gpt2",
    "opt",
    "bloom",
    "mixtral",
    "gpt_oss",
    "deepseek",
]


def identity(size, dtype=torch.float32):
    """Build a model of one linear layer that returns its masked input."""
    model = nn.Sequential(nn.Linear(size, size, bias=False, dtype=dtype))
    nn.init.eye_(model[0].weight)
    return model


@pytest.mark.parametrize("prefix", [0, 1, 3])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "rwkv"])
def test_masks_equal_plain_hooks_and_leave_no_trace(device, family, prefix):
    model, ids = tiny(family).to(device), tokens()[0].to(device)
    result, dense, hooks = calibrate(model, [ids]), model(ids).logits, hook_count(model)
    with masked_by_hand(model, result.thresholds(), prefix):
        expected = model(ids).logits
    with sparsify(model, result, dense_prefix=prefix):
        assert torch.equal(model(ids).logits, expected)
        assert torch.equal(copy.deepcopy(model)(ids).logits, dense)
    assert torch.equal(model(ids).logits, dense) and hook_count(model) == hooks


def test_a_result_a_folder_and_a_mapping_are_the_same(tmp_path):
    model, x = mlp(), torch.randn(9, 16)
    result, outputs = calibrate(model, [x], output=tmp_path), []
    for source in (result, tmp_path, str(tmp_path), result.thresholds()):
        masks = sparsify(model, source)  # Each call replaces the earlier masks.
        outputs.append(model(x))
    masks.remove()
    assert all(torch.equal(y, outputs[0]) for y in outputs) and hook_count(model) == 0
    assert not torch.equal(model(x), outputs[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@given(threshold=st.floats(0, 4))
def test_exactly_the_values_below_the_threshold_are_zeroed(dtype, threshold):
    near = torch.tensor(threshold, dtype=dtype)
    values = [near, -near, near.nextafter(near + 1), near.nextafter(near - 1)]
    x, model, seen = torch.stack([*values, near * math.nan]), identity(5, dtype), []
    with sparsify(model, {"0": threshold}), hooked(model, lambda _, x: seen.append(x)):
        model(x.repeat(20, 1))  # This is long enough for vector instructions.
    seen = seen[0]
    assert seen[0][:4].tolist() == [0 if abs(v) < threshold else v for v in x[:4].tolist()]
    assert seen[0][4].isnan()


def test_clip_clamps_to_the_max_value():
    model = identity(4)
    result = calibrate(model, [torch.tensor([1.0, 2, 3, -4])])
    with sparsify(model, result, clip=True):
        assert model(torch.tensor([2.0, 3, 9, -9])).tolist() == [0, 3, 4, -4]
    with pytest.raises(InputError, match="clip needs max values"):
        sparsify(model, result.thresholds(), clip=True)


@pytest.mark.parametrize("family", CAUSAL)
def test_left_padding_and_cached_decoding_give_the_logits_of_one_full_call(family):
    # In fp64, rounding moves no value across a threshold. Bloom's padding gives NaN in fp64.
    dtype = torch.float32 if family == "bloom" else torch.float64
    model = tiny(family, experts_implementation="eager").to(dtype)
    prompts = [tokens()[0][0, :9], tokens()[0][1, :1], tokens()[1][0, :4]]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with sparsify(model, calibrate(model, tokens()), dense_prefix=2):
        output = model.generate(**padded(prompts, "left"), **options, eos_token_id=None)
        for row, prompt in enumerate(prompts):
            full = model(output.sequences[row, 9 - len(prompt) : -1][None]).logits[0, -4:]
            stepped = torch.stack([step[row] for step in output.logits])
            torch.testing.assert_close(stepped, full.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_static_and_no_cache_decode_alike(family):
    model, batch = tiny(family).double(), padded([tokens()[0][0, :9], tokens()[0][1, :3]], "left")
    data = [{"input_ids": ids, "labels": ids} for ids in tokens()]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with sparsify(model, calibrate(model, data)):
        caches = [{"use_cache": False}, {}, {"cache_implementation": "static"}]
        plain, *cached = (model.generate(**batch, **options, **cache).logits for cache in caches)
    for logits in cached:
        torch.testing.assert_close(logits, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mamba", "rwkv", "deepseek"])
def test_a_hand_written_decoding_loop_with_no_mask(family):
    model, ids = tiny(family).double(), tokens()[0][:1]
    with sparsify(model, calibrate(model, [ids])), torch.no_grad():
        output = model(ids[:, :-1], use_cache=True)
        name, cache = next((key, value) for key, value in output.items() if key != "logits")
        stepped = model(ids[:, -1:], **{name: cache}).logits
        torch.testing.assert_close(stepped, model(ids).logits[:, -1:], atol=1e-4, rtol=1e-4)


def test_packed_sequences_each_have_a_prefix():
    model, ids = tiny("llama", use_cache=False).double(), tokens()[0]
    positions = torch.arange(24).repeat(2)[None]
    with sparsify(model, calibrate(model, [ids])):
        packed = model(ids.view(1, -1), position_ids=positions).logits
        torch.testing.assert_close(packed.view(2, 24, -1), model(ids).logits)


def test_an_encoder_is_masked_whole():
    model, ids = tiny("bert"), tokens()[0]
    result = calibrate(model, [ids])
    thresholds = {n: t for n, t in result.thresholds().items() if n != "cls.predictions.decoder"}
    with masked_by_hand(model, thresholds, prefix=0):
        expected = model(ids).logits
    with sparsify(model, result):
        assert torch.equal(model(ids).logits, expected)


def test_a_plain_module_called_with_token_ids_counts_as_causal():
    model = nn.Sequential(nn.Embedding(97, 8), nn.Linear(8, 8), nn.Linear(8, 97))
    ids = tokens()[0]
    with masked_by_hand(model, {"1": 0.7}):
        expected = model(ids)
    with sparsify(model, {"1": 0.7, "2": 0.7}):  # Layer 2 is the head, and stays dense.
        assert torch.equal(model(ids), expected)


def test_head_and_routers_stay_dense_unless_included():
    model = tiny("mixtral")
    result = calibrate(model, tokens())
    default = evaluate(model, result, tokens()).layer_sparsity
    assert default.keys() == {n for n in result.thresholds() if not n.endswith(("head", "gate"))}
    named = evaluate(model, result, tokens(), include=["lm_head", "*.gate"]).layer_sparsity
    assert named.keys() == result.thresholds().keys() - default.keys()
    assert all(0.4 < sparsity < 0.6 for sparsity in named.values())


def test_each_expert_is_masked_by_its_own_threshold():
    model = tiny("mixtral", num_hidden_layers=1)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(6, 32)
    chosen, weights = torch.tensor([[0, 2]] * 6), torch.rand(6, 2)
    name = "model.layers.0.mlp.experts.{}.{}".format
    with sparsify(model, {name(0, "gate_up_proj"): 0.5, name(2, "down_proj"): 0.3}):
        got = experts(x, chosen, weights)
    expected = 0
    for slot, (index, first, second) in enumerate([(0, 0.5, 0), (2, 0, 0.3)]):
        intermediate = experts._apply_gate((x * (x.abs() >= first)) @ experts.gate_up_proj[index].T)
        y = (intermediate * (intermediate.abs() >= second)) @ experts.down_proj[index].T
        expected = expected + y * weights[:, slot, None]
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("family", ["llama", "mixtral", "t5"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_under_checkpointing_with_two_calls_before_one_backward(family, reentrant):
    model, ids = tiny(family, use_cache=False, dropout_rate=0).train(), tokens()[0]
    batches = [padded([ids[0], ids[1, :length]], "left") | {"labels": ids} for length in (5, 15)]

    def gradients():
        model.zero_grad()
        sum(model(**batch).loss for batch in batches).backward()
        return [parameter.grad for parameter in model.parameters()]

    with sparsify(model, calibrate(model, batches)):
        expected = gradients()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.testing.assert_close(gradients(), expected)


def test_a_reentrant_checkpoint_around_a_block_that_takes_the_mask_itself():
    model, ids = tiny("t5", use_cache=False, dropout_rate=0), tokens()[0]
    batch, blocks = {"input_ids": ids, "labels": ids}, model.decoder.block

    def gradient():
        model(**batch).loss.backward()
        return model.shared.weight.grad.clone()

    with sparsify(model, calibrate(model, [batch])):
        expected = gradient()
        model.zero_grad()
        blocks[1] = Checkpointed(blocks[1])
        torch.testing.assert_close(gradient(), expected)


class Checkpointed(nn.Module):
    """A wrapper that runs a block under reentrant gradient checkpointing."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return checkpoint(partial(self.block, **kwargs), *args, use_reentrant=True)


def test_backward_after_the_masks_are_gone_is_refused_under_checkpointing():
    model, ids = tiny("llama").train(), tokens()[0]
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with sparsify(model, calibrate(model, [ids])):
        loss = model(ids, labels=ids).loss
    with pytest.raises(InputError, match="removed before backward"):
        loss.backward()


def test_a_compiled_model_follows_the_masks_on_and_off():
    model, ids = tiny("llama", num_hidden_layers=1), tokens()[0]
    batch, result = padded([ids[0], ids[1, :5]], "left"), calibrate(model, [ids])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    dense = compiled(**batch).logits
    with sparsify(compiled, result):
        torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits)
        assert not torch.allclose(compiled(**batch).logits, dense)
    torch.testing.assert_close(compiled(**batch).logits, dense)
    assert evaluate(compiled, result, [batch]) == evaluate(model, result, [batch])


def test_a_calibrator_sees_inputs_before_their_own_mask():
    model, x = identity(8), torch.randn(50, 8)
    expected = calibrate(model, [x]).thresholds()
    with sparsify(model, {"0": 10}), Calibrator(model) as calibrator:
        assert not model(x).any()
    assert calibrator.result().thresholds() == expected


@pytest.mark.parametrize(
    ("thresholds", "message"),
    [
        ({"0": 1, "3": 1}, "no linear layer 3"),
        ({"0": -1}, "at least 0"),
        ({"0": math.nan}, "finite"),
        ({"0": "1"}, "finite"),
        ({}, "no layer to mask"),
        (0.5, "expected a result"),
    ],
)
def test_bad_thresholds_are_refused_and_nothing_is_attached(thresholds, message):
    model = mlp()
    with pytest.raises(InputError, match=message):
        sparsify(model, thresholds)
    assert hook_count(model) == 0


def test_a_result_of_another_shape_is_refused():
    with pytest.raises(InputError, match="another model"):
        sparsify(tiny("llama", intermediate_size=64), calibrate(tiny("llama"), tokens()))


def test_masks_do_not_nest_or_stand_in_for_the_dense_model():
    model, x = mlp(), torch.randn(9, 16)
    with sparsify(model, {"0": 1}):
        with pytest.raises(InputError, match="already"):
            sparsify(model, {"0": 2})
        with pytest.raises(InputError, match="dense model"):
            evaluate(model, {"0": 2}, [x])
        assert inputs_of(model, [x])["0"].equal((x * (x.abs() >= 1)).flatten())
