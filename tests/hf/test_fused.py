"""Tests the fused step against transformers' own model, masked by hand or by hooks."""

import copy
import gc
import io
import threading
import weakref
from contextlib import suppress

import pytest
import torch
import transformers
from decoding import (
    CACHE_NAME,
    FAMILIES,
    MIXED,
    ROPE,
    all_masked_by_hand,
    assert_nearly_all_close,
    build,
    fused_fallback_reason,
    step_by_step,
    varied_thresholds,
)
from support import hook_count, padded, tiny, tokens, with_biases
from torch import nn
from torch.testing import assert_close

import sparsecal
from sparsecal._hf.quantization.quantize_model import quantized_copy

SDPA = transformers.AttentionInterface()["sdpa"]
CLOSE = {"rtol": 1e-3, "atol": 1e-3}

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize("name", FAMILIES)
def test_hundreds_of_tokens_equal_the_masked_model(name):
    family, changes = FAMILIES[name]
    model, ids = build(family, **changes), tokens(1, size=1, length=400)[0]
    thresholds = varied_thresholds(model)
    with all_masked_by_hand(model, thresholds, prefix=5):
        expected = model(ids).logits[0, 2:]
    with sparsecal.sparsify(model, thresholds, dense_prefix=5, kernels=True):
        assert_nearly_all_close(step_by_step(model, ids, fused=True)[0], expected)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
        ROPE
        | {
            "rope_type": "longrope",
            "original_max_position_embeddings": 16,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
        },
    ],
    ids=["dynamic", "longrope"],
)
def test_frequencies_that_move_with_the_length(rope):
    limit = 16 if rope["rope_type"] == "dynamic" else 64
    model, ids = build(rope_parameters=rope, max_position_embeddings=limit), tokens(1, 1, 40)[0]
    zeros = dict.fromkeys(varied_thresholds(copy.deepcopy(model)), 0.0)
    expected = step_by_step(copy.deepcopy(model), ids)[0]
    with sparsecal.sparsify(model, zeros, kernels=True):
        assert_close(step_by_step(model, ids, fused=True)[0], expected, **CLOSE)


@pytest.mark.parametrize("weights", [None, "int8", "int4", "int4+4"])
@pytest.mark.parametrize(
    "options",
    [{"clip": True, "dense_prefix": 6}, {"include": "*", "exclude": ["*.k_proj", "*.gate"]}],
    ids=str,
)
@pytest.mark.parametrize("family", ["qwen2", "gemma", "qwen_moe"])
def test_it_follows_the_plan_on_each_quantization_scheme(family, weights, options):
    model, ids = build(family, tie_word_embeddings=True), tokens(1, size=6, length=20)[0]
    plan = with_biases(sparsecal.calibrate(model, tokens(1, 1, 6)).plan(**options), 0.1)
    model = quantized_copy(model, weights)
    with sparsecal.sparsify(model, plan):
        expected = model(ids).logits[:, 2:]
    with sparsecal.sparsify(model, plan, kernels=True):
        logits = torch.stack([step_by_step(model, row[None], fused=True)[0] for row in ids])
    # An input that rounding moves over a threshold spoils the rest of its sequence, but a fault
    # shows in every sequence. So the two worst of them are left out.
    best = (logits - expected).flatten(1).norm(dim=1).argsort()[:4]
    assert_nearly_all_close(logits[best].flatten(0, 1), expected[best].flatten(0, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_are_as_close_to_fp32_as_transformers_is(dtype):
    model, ids = build("qwen").to(dtype), tokens(1, size=1, length=50)[0]
    exact = copy.deepcopy(model).float()(ids).logits[0, 2:]
    theirs = (step_by_step(model, ids)[0] - exact).norm()
    with sparsecal.sparsify(model, dict.fromkeys(varied_thresholds(model), 0.0), kernels=True):
        ours = step_by_step(model, ids, fused=True)[0]
    assert ours.dtype == dtype and (ours - exact).norm() < theirs


def test_any_number_of_threads():
    family, changes = FAMILIES["six queries a key"]
    model, ids = build(family, **changes), tokens(1, size=1, length=530)[0]
    with sparsecal.sparsify(model, dict.fromkeys(varied_thresholds(model), 0.0), kernels=True):
        expected, before = model(ids).logits[0, 524:], torch.get_num_threads()
        torch.set_num_threads(3)
        try:
            assert_close(step_by_step(model, ids, 525, fused=True)[0], expected, **CLOSE)
        finally:
            torch.set_num_threads(before)


@pytest.fixture
def pair():
    """Yield the same sparse model twice: with kernels, and with hooks alone."""
    fast = build("qwen", **MIXED | {"sliding_window": 6})
    slow, thresholds = copy.deepcopy(fast), varied_thresholds(fast)
    with sparsecal.sparsify(fast, thresholds, kernels=True), sparsecal.sparsify(slow, thresholds):
        yield fast, slow


def generate(model, **options):
    """Generate with a fixed seed and prompt, and return the output with its logits."""
    torch.manual_seed(1)
    options = {
        "input_ids": tokens(1, 1, 5)[0],
        "max_new_tokens": 12,
        "eos_token_id": None,
    } | options
    return model.generate(**options, return_dict_in_generate=True, output_logits=True)


class Streamer(list):
    def put(self, ids):
        self.append(ids.flatten().tolist())

    def end(self):
        self.append("end")


def test_sampling_processors_stopping_and_streamers_work_as_before(pair):
    def stop(ids, *_, **__):
        return torch.tensor([ids.shape[1] >= 14])

    outputs, streamers = [], [Streamer(), Streamer()]
    for model, streamer in zip(pair, streamers, strict=True):
        options = {"do_sample": True, "top_k": 9, "repetition_penalty": 1.3, "streamer": streamer}
        outputs.append(generate(model, stopping_criteria=[stop], **options))
    assert fused_fallback_reason(pair[0]) is None and outputs[0].sequences.shape == (1, 14)
    assert_close(outputs[0].logits, outputs[1].logits, **CLOSE)
    assert streamers[0] == streamers[1]


def test_the_returned_cache_is_an_ordinary_one(pair):
    ids = tokens(1, size=1, length=30)[0]
    (_, ours), (_, theirs) = (step_by_step(model, ids[:, :12]) for model in pair)
    assert type(ours) is transformers.DynamicCache and ours.get_seq_length() == 12
    for layer, other in zip(ours.layers, theirs.layers, strict=True):
        assert_close((layer.keys, layer.values), (other.keys, other.values), **CLOSE)
    fork, expected = copy.deepcopy(ours), step_by_step(pair[1], ids[:, 12:], 4, theirs)[0]
    for model, cache in ((pair[0], ours), (pair[1], copy.deepcopy(fork)), (pair[0], fork)):
        assert_close(step_by_step(model, ids[:, 12:], 4, cache)[0], expected, **CLOSE)


def test_a_returned_cache_holds_no_weight_and_is_only_read_by_a_copy():
    model, ids = build(), tokens(1, size=1, length=8)[0]
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        cache = step_by_step(model, ids, fused=True)[1]
        rows = weakref.ref(square_layer(model).weight.untyped_storage())
    gc.collect()
    assert rows() is None
    before = [(type(layer), dict(vars(layer))) for layer in cache.layers]
    assert copy.deepcopy(cache).get_seq_length() == 8
    for layer, (cls, attributes) in zip(cache.layers, before, strict=True):
        assert type(layer) is cls is transformers.DynamicLayer
        assert all(getattr(layer, name) is value for name, value in attributes.items())


def test_a_hook_on_all_modules_gets_its_calls(pair):
    def double(module, _, y):
        return 2 * y if isinstance(module, nn.Embedding) else y

    with nn.modules.module.register_module_forward_hook(double):
        assert_close(*(generate(model).logits for model in pair), **CLOSE)
    assert "all modules" in fused_fallback_reason(pair[0])


def test_a_position_that_restarts_opens_a_new_dense_prefix(pair):
    ids, logits = tokens(1, size=1, length=5)[0], []
    for model in pair:
        cache = step_by_step(model, ids[:, :4])[1]
        restart = {"position_ids": torch.tensor([[0]]), CACHE_NAME: cache}
        logits.append(model(ids[:, 4:], **restart).logits)
    assert fused_fallback_reason(pair[0]) is None
    assert_close(*logits, **CLOSE)


@pytest.mark.parametrize("token", [-1, 97])
def test_a_token_outside_the_vocabulary_never_reaches_the_kernel(pair, token):
    with pytest.raises(IndexError, match="outside the model's vocabulary"):
        step_by_step(pair[0], torch.tensor([[3, 4, 5, token]]))


@pytest.mark.parametrize(
    "change",
    [lambda x: x[:, :1], lambda x: x[..., :4], lambda x: x.half()],
    ids=["heads", "size", "dtype"],
)
def test_a_cache_of_another_form_never_reaches_the_kernel(pair, change):
    cache = step_by_step(pair[0], tokens(1, size=1, length=4)[0])[1]
    for layer in cache.layers:
        layer.keys, layer.values = change(layer.keys), change(layer.values)
    with suppress(RuntimeError):
        pair[0](torch.tensor([[3]]), **{CACHE_NAME: cache})
    assert "another shape, dtype or device" in fused_fallback_reason(pair[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: setattr(m.model.layers[1].mlp, "up_proj", nn.Linear(32, 8)), "differ in shape"),
        (lambda m: setattr(m.model.norm, "weight", nn.Parameter(torch.ones(1))), "differ in shape"),
        (lambda m: setattr(m.model.norm.weight, "data", torch.ones(64)[::2]), "no plain"),
        (lambda m: setattr(square_layer(m), "bias", nn.Parameter(torch.ones(1))), "no plain"),
        (lambda m: setattr(m.model.layers[0].self_attn, "head_dim", 16), "differ in shape"),
    ],
)
def test_a_model_of_other_sizes_than_it_seems_never_reaches_the_kernel(change, reason):
    model, ids = build(), tokens(1, size=1, length=4)[0]
    cache = step_by_step(model, ids)[1]
    change(model)
    with sparsecal.sparsify(model, {"model.layers.0.mlp.up_proj": 0.1}, kernels=True):
        # torch refuses most of these models too.
        with suppress(RuntimeError):
            model(ids[:, :1], **{CACHE_NAME: cache})
        assert reason in fused_fallback_reason(model)


def test_a_cropped_cache_goes_on_from_where_it_was_cut():
    model, ids = build(), tokens(1, size=1, length=20)[0]
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        expected, cache = step_by_step(model, ids)
        cache.crop(-8)
        assert_close(
            step_by_step(model, ids[:, 12:], 1, cache, fused=True)[0], expected[-8:], **CLOSE
        )


def test_two_threads_decode_at_once(pair):
    texts, logits = tokens(2, size=1, length=40), {}

    def work(index):
        with torch.no_grad():
            logits[index] = step_by_step(pair[0], texts[index])[0]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for index, ids in enumerate(texts):
        assert torch.equal(logits[index], step_by_step(pair[0], ids)[0])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"input_ids": tokens(1, 2, 5)[0]}, "batch"),
        ({"num_beams": 2}, "beams"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"use_cache": False}, "use_cache=False"),
        ({"prompt_lookup_num_tokens": 3, "input_ids": torch.arange(3, 97).repeat(1, 2)}, "drafted"),
        (
            {
                key: value[:1]
                for key, value in padded([torch.arange(3, 6), torch.arange(3, 9)], "left").items()
            },
            "padding",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_calls_go_layer_by_layer_with_the_same_result(pair, options, reason):
    assert_close(*(generate(model, **options).logits for model in pair), **CLOSE)
    assert reason in fused_fallback_reason(pair[0])
    generate(pair[0])
    assert fused_fallback_reason(pair[0]) is None


def square_layer(model):
    """Return a layer whose weight is square, so that a transposed weight still fits."""
    return model.model.layers[0].self_attn.q_proj


CHANGES = {
    "hook": lambda m: m.model.layers[1].register_forward_hook(lambda _, __, y: 2 * y),
    "hook on the embedding": lambda m: m.model.embed_tokens.register_forward_hook(
        lambda _, __, y: -y
    ),
    "activation": lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "forward": lambda m: setattr(m.model.layers[0].mlp, "forward", lambda x: x),
    "new bias": lambda m: setattr(square_layer(m), "bias", nn.Parameter(torch.ones(32))),
    "new weight": lambda m: setattr(square_layer(m), "weight", nn.Parameter(torch.eye(32))),
    "new data": lambda m: setattr(m.model.norm.weight, "data", torch.ones(32)),
    "transposed in place": lambda m: square_layer(m).weight.t_(),
    "transposed data": lambda m: setattr(
        square_layer(m).weight, "data", square_layer(m).weight.data.T
    ),
    "expanded row": lambda m: setattr(
        square_layer(m).weight, "data", square_layer(m).weight.data[:1].expand(32, 32)
    ),
    "cast": lambda m: m.double(),
    "in place": lambda m: [p.data.mul_(1.1) for p in m.parameters()],
    "window": lambda m: setattr(m.config, "sliding_window", 9),
    "kind of block": lambda m: m.config.layer_types.__setitem__(0, "sliding_attention"),
    "epsilon": lambda m: setattr(m.model.layers[1].input_layernorm, "variance_epsilon", 9.0),
    "scaling": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 0.01),
    "frequencies": lambda m: m.model.rotary_emb.inv_freq.mul_(0.3),
    "depth": lambda m: vars(m.config).update(num_hidden_layers=1, layer_types=["full_attention"]),
    "attention function": lambda m: m.set_attn_implementation("sharper"),
}
# After these changes the fused step still runs. After the others the model decodes layer by layer.
FOLLOWED = {"new bias", "new data", "in place", "window", "kind of block", "epsilon", "scaling"}
FOLLOWED |= {"frequencies", "depth", "new weight", "transposed in place", "transposed data"}
transformers.AttentionInterface.register(
    "sharper", lambda module, q, *rest, **options: SDPA(module, 3 * q, *rest, **options)
)


@pytest.mark.parametrize("name", CHANGES)
def test_any_change_to_the_model_is_followed(pair, name):
    before = generate(pair[0]).logits
    for model in pair:
        CHANGES[name](model)
    after = generate(pair[0]).logits
    assert_close(after, generate(pair[1]).logits, **CLOSE)
    assert not torch.equal(after[-1], before[-1])
    assert (fused_fallback_reason(pair[0]) is None) == (name in FOLLOWED)


def test_a_calibrator_sees_decoded_tokens_and_the_step_returns_after_it(pair):
    with sparsecal.Calibrator(pair[0]) as calibrator:
        generate(pair[0])
    assert calibrator.result().to_frame()["count"].iloc[0] == (5 + 11) * 32
    generate(pair[0])
    assert fused_fallback_reason(pair[0]) is None


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [("gpt2", {}, "not a family"), ("llama", {"hidden_act": "gelu"}, "act_fn is a GELU")],
)
def test_another_model_says_why_it_is_not_fused(family, changes, reason):
    model = tiny(family, **changes)
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        assert reason in fused_fallback_reason(model)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_dense_and_can_be_fused_again(duplicate):
    model = build()
    dense, thresholds = generate(model).logits, varied_thresholds(model)
    with sparsecal.sparsify(model, thresholds, kernels=True):
        sparse, other = generate(model).logits, duplicate(model)
    assert hook_count(model) == 0 and "forward" not in vars(model)
    model.model.norm.weight.zero_()
    assert_close(generate(other).logits, dense, **CLOSE)
    with sparsecal.sparsify(other, thresholds, kernels=True):
        assert_close(generate(other).logits, sparse, **CLOSE)
        assert fused_fallback_reason(other) is None
