"""Tests of `evaluate` and `sweep`, against scores computed with plain PyTorch."""

import math
from statistics import mean, stdev

import pytest
import torch
from support import masked_by_hand, mlp, padded, tiny, tokens

from sparsecal import InputError, calibrate, evaluate, sparsify, sweep


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scores_match_plain_pytorch(device, family):
    model = tiny(family).to(device)
    result, ids, zeros = calibrate(model, tokens()), torch.cat(tokens(seed=2)).to(device), {}
    dense = model(ids, labels=ids)
    with masked_by_hand(model, result.thresholds(), zeros=zeros):
        sparse = model(ids, labels=ids)
    p, q = dense.logits.log_softmax(-1), sparse.logits.log_softmax(-1)
    kls = (p.exp() * (p - q)).sum(-1).mean(-1).tolist()
    weights = {name: model.get_submodule(name).weight.numel() for name in zeros}

    scores = evaluate(model, result, [ids])
    assert scores.dense_perplexity == pytest.approx(dense.loss.exp().item(), rel=1e-4)
    assert scores.perplexity == pytest.approx(sparse.loss.exp().item(), rel=1e-4)
    assert scores.kl == pytest.approx(mean(kls), rel=1e-4)
    assert scores.kl_stderr == pytest.approx(stdev(kls) / math.sqrt(len(kls)), rel=1e-3)
    assert scores.top1_agreement == pytest.approx(
        (p.argmax(-1) == q.argmax(-1)).float().mean().item()
    )
    assert scores.layer_sparsity == pytest.approx({name: z[0] for name, z in zeros.items()})
    assert scores.sparsity == pytest.approx(
        sum(zeros[name][0] * size for name, size in weights.items()) / sum(weights.values())
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_not_scored(side):
    model = tiny("llama").double()
    result, sequences = calibrate(model, tokens()), [tokens()[0][0], tokens()[1][0, :7]]
    together = evaluate(model, result, [padded(sequences, side)])
    apart = evaluate(model, result, [ids[None] for ids in sequences])
    for score in ("sparsity", "perplexity", "kl", "kl_stderr", "top1_agreement", "tokens"):
        assert getattr(together, score) == pytest.approx(getattr(apart, score), rel=1e-4)


def test_an_encoder_has_no_perplexity_and_an_encoder_decoder_that_of_its_labels():
    bert, t5, ids = tiny("bert"), tiny("t5"), tokens()[0]
    scores = evaluate(bert, calibrate(bert, [ids]), [ids])
    assert scores.perplexity is None and scores.kl > 0
    batch = {"input_ids": ids, "labels": ids[:, :9].contiguous()}
    scores = evaluate(t5, calibrate(t5, [batch]), [batch])
    assert scores.dense_perplexity == pytest.approx(t5(**batch).loss.exp().item(), rel=1e-4)


def test_other_models_get_output_error_and_the_users_metric():
    model, x = mlp(), torch.randn(30, 16)
    result, dense = calibrate(model, [x]), model(x)
    with sparsify(model, result):
        sparse = model(x)
    scores = evaluate(model, result, [x[:7], x[7:]], metric=lambda output, batch: output.mean())
    assert scores.output_error == pytest.approx(((sparse - dense).norm() / dense.norm()).item())
    assert scores.metric == pytest.approx(sparse.mean().item(), abs=1e-6)
    assert scores.dense_metric == pytest.approx(dense.mean().item(), abs=1e-6)
    assert scores.kl is scores.perplexity is None
    with pytest.raises(InputError, match="no batches"):
        evaluate(model, result, [])


def test_a_sweep_is_evaluate_at_each_target():
    model = tiny("llama")
    result = calibrate(model, tokens(), allocate="sensitivity")
    frame = sweep(model, result, iter(tokens(seed=2)), [0.3, 0.6]).set_index(["target", "allocate"])
    assert len(frame) == 4
    for target in (0.3, 0.6):
        expected = evaluate(model, result.thresholds(target), tokens(seed=2))
        assert frame.loc[(target, "sensitivity"), "kl"] == expected.kl
