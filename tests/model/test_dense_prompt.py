"""Tests of dense_prefix="prompt", under which only decoded tokens are masked and scored."""

import json
import pickle

import pytest
import torch
from decoding import assert_nearly_all_close, build, step_by_step, varied_thresholds
from support import hooked, masked_by_hand, mlp, padded, tiny, tokens, with_biases
from torch.testing import assert_close

import sparsecal
from sparsecal import InputError
from sparsecal._cli.generate_stats import decoded_sparsity
from sparsecal._hf.quantization.quantize_model import quantized_copy
from sparsecal._model.scopes import as_if_decoded

IDS = tokens(1, size=1, length=30, seed=5)[0]

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("length", [1, 2, 12])
def test_the_prompt_is_dense_and_every_later_token_is_masked(family, length, kernels):
    thresholds = varied_thresholds(model := build(family))
    with masked_by_hand(model, thresholds, prefix=length):
        expected = model(IDS).logits[0, length - 1 :]
    with sparsecal.sparsify(model, thresholds, dense_prefix="prompt", kernels=kernels):
        fused = kernels and family == "llama"
        assert_nearly_all_close(step_by_step(model, IDS, length, fused=fused or None)[0], expected)


@pytest.mark.parametrize("family", ["qwen", "mixtral", "deepseek", "mamba", "t5"])
def test_generating_and_replaying_agree_and_the_first_token_is_the_dense_models(family):
    model, is_seq2seq = tiny(family), family == "t5"
    batches = [{"input_ids": ids, "labels": ids} for ids in tokens(6)]
    plan = with_biases(sparsecal.calibrate(model, batches).plan(dense_prefix="prompt"), 0.05)
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    dense = model.generate(IDS[:, :6], max_new_tokens=1, **options).logits
    with sparsecal.sparsify(model, plan):
        out = model.generate(IDS[:, :6], max_new_tokens=9, **options)
        ids = out.sequences[:, :-1]
        batch = (
            {"input_ids": IDS[:, :6], "decoder_input_ids": ids}
            if is_seq2seq
            else {"input_ids": ids}
        )
        unmasked = model(**batch, use_cache=True).logits[0, -9:]
        with as_if_decoded(torch.arange(ids.shape[1])[None] >= ids.shape[1] - 8):
            replayed = model(**batch).logits[0, -9:]
    assert_close(out.logits[0], dense[0])
    assert_close(unmasked, model(**batch).logits[0, -9:])
    assert_close(replayed, torch.cat(out.logits), rtol=1e-3, atol=1e-3)
    assert (replayed - unmasked)[1:].abs().amax(1).min() > 1e-2


def scores_by_hand(model, thresholds, ids, masked, scored):
    """Return the KL at each scored position, and each masked layer's sparsity there."""
    sparsities = []

    def mask(name, x):
        x = x * (~masked[:, None] | (x.abs() >= thresholds.get(name, 0)))
        if name in thresholds:
            sparsities.append((x[0, masked & scored] == 0).float().mean().item())
        return x

    dense = model(ids[None]).logits[0].log_softmax(-1)
    with hooked(model, mask):
        sparse = model(ids[None]).logits[0].log_softmax(-1)
    return (dense.exp() * (dense - sparse)).sum(-1)[scored], sparsities


@pytest.mark.parametrize("side", ["left", "right"])
def test_plain_text_is_masked_and_scored_in_its_second_half(side):
    thresholds, texts = varied_thresholds(model := build()), [IDS[0], IDS[0, 5:16]]
    scores = sparsecal.evaluate(model, thresholds, [padded(texts, side)], dense_prefix="prompt")
    halves = [torch.arange(len(ids)) >= len(ids) // 2 for ids in texts]
    pairs = zip(texts, halves, strict=True)
    kl = torch.cat([scores_by_hand(model, thresholds, ids, half, half)[0] for ids, half in pairs])
    assert (scores.tokens, scores.kl) == (15 + 6, pytest.approx(kl.mean().item(), rel=1e-3))


def test_replies_are_masked_and_scored():
    thresholds, is_reply = varied_thresholds(model := build()), torch.zeros(30, dtype=torch.bool)
    is_reply[4:11] = is_reply[22:] = True
    batch = {"input_ids": IDS, "labels": IDS.where(is_reply, -100)}
    scores = sparsecal.evaluate(model, thresholds, [batch], dense_prefix="prompt")
    kl, sparsities = scores_by_hand(model, thresholds, IDS[0], is_reply, is_reply.roll(-1))
    assert (scores.tokens, scores.kl) == (15, pytest.approx(kl.mean().item(), rel=1e-3))
    assert list(scores.layer_sparsity.values()) == pytest.approx(sparsities)


def test_labels_that_leave_out_only_the_first_token_mark_no_reply():
    thresholds, labels = varied_thresholds(model := build()), IDS.clone()
    labels[:, 0] = -100
    batch = {"input_ids": IDS, "labels": labels}
    assert sparsecal.evaluate(model, thresholds, [batch], dense_prefix="prompt").tokens == 14


def test_firing_rates_and_the_reported_sparsity_count_the_same_tokens():
    model = quantized_copy(build(), "int4+4")
    plan = sparsecal.calibrate(model, tokens()).plan(dense_prefix="prompt")
    scores, rates = (f(model, plan, [IDS]) for f in (sparsecal.evaluate, sparsecal.firing_rates))
    assert {name: 1 - r.mean().item() for name, r in rates.items()} == pytest.approx(
        scores.layer_sparsity
    )
    with sparsecal.sparsify(model, plan, kernels=True):
        sparsity = decoded_sparsity(model, plan, torch.cat([IDS, IDS[:, :1]], 1), 15)
    assert sparsity == pytest.approx(scores.sparsity)


def test_holding_masks_the_training_tokens_and_keeps_the_setting():
    result = sparsecal.calibrate(model := build(), tokens())
    with sparsecal.sparsify(model, result):
        expected = model(IDS).logits
    with sparsecal.sparsify(model, result, dense_prefix="prompt", hold=True) as masks:
        assert_close(model(IDS).logits, expected)
    assert masks.plan().dense_prefix == "prompt"


def test_the_plan_is_stored_and_another_word_is_refused():
    result = sparsecal.calibrate(build(), tokens())
    plan = result.plan(dense_prefix="prompt")
    assert sparsecal.Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan
    assert pickle.loads(pickle.dumps(plan)).dense_prefix == "prompt"
    with pytest.raises(InputError, match="or 'prompt'"):
        result.plan(dense_prefix="reply")


def test_it_is_refused_where_nothing_would_be_masked(tmp_path):
    for model, batches in ((tiny("bert"), tokens()), (mlp(), [torch.randn(9, 16)])):
        with pytest.raises(InputError, match="nothing would be masked"):
            sparsecal.sparsify(model, sparsecal.calibrate(model, batches), dense_prefix="prompt")
    plan = sparsecal.calibrate(model := build(), tokens()).plan(dense_prefix="prompt")
    with pytest.raises(InputError, match="would be dense"):
        sparsecal.export_onnx(model, plan, IDS, tmp_path / "model.onnx")
