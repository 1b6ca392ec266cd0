"""Tests of scoring models from outside transformers, against their own losses."""

import json
import math

import pytest
import torch
import transformers
from support import counts, mlp, tiny, tokens
from torch import nn
from torch.nn.functional import cross_entropy

import sparsecal
from sparsecal import InputError, SparsecalWarning, calibrate, evaluate

IDS = torch.randint(1, 50, (8, 33), generator=torch.Generator().manual_seed(0))
X, Y = IDS[:, :-1], IDS[:, 1:]


class GPT(nn.Module):
    """A language model with nanoGPT's interface. `returns(logits, loss)` picks its output."""

    def __init__(self, returns=lambda logits, loss: (logits, loss), **loss_options):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.fc, self.lm_head = nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 50)
        # Large logits make the loss depend on which token is the label.
        self.lm_head.weight.data *= 10
        self.returns, self.loss_options = returns, loss_options

    def logits(self, idx):
        return self.lm_head(self.fc(self.wte(idx)))

    def forward(self, idx, targets=None, labels=None):
        logits, targets = self.logits(idx), labels if targets is None else targets
        if targets is None:
            return logits[:, [-1]], None
        loss = cross_entropy(logits.flatten(0, 1), targets.flatten(), **self.loss_options)
        return self.returns(logits, loss)


def perplexities(model, batch, **options):
    """Calibrate and evaluate on one batch. Return the dense and masked perplexity, and the run."""
    result = calibrate(model, [batch])
    scores = evaluate(model, result, [batch], **options)
    return scores.dense_perplexity, scores.perplexity, result


def logit_perplexity(model, targets=Y, **options):
    """Compute the perplexity of a `GPT` on X directly from its logits."""
    return cross_entropy(model.logits(X).flatten(0, 1), targets.flatten(), **options).exp().item()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch", [(X, Y), {"idx": X, "targets": Y}, {"idx": X, "labels": Y}])
@pytest.mark.parametrize(
    "returns",
    [
        lambda logits, loss: (logits, loss),
        lambda logits, loss: {"loss": loss, "logits": logits},
        lambda logits, loss: (logits.flatten(0, 1), loss),
        lambda logits, loss: logits,
        lambda logits, loss: loss,
    ],
    ids=["tuple", "dict", "flattened", "logits alone", "loss alone"],
)
def test_labels_that_are_the_next_tokens_give_the_models_own_perplexity(batch, returns):
    model = GPT(returns)
    dense, sparse, result = perplexities(model, batch)
    assert dense == pytest.approx(logit_perplexity(model), rel=1e-5)
    with sparsecal.sparsify(model, result):
        model.returns = lambda _, loss: loss
        assert sparse == pytest.approx(math.exp(model(X, Y).item()), rel=1e-5) and sparse != dense


def test_ignored_labels_and_a_dense_prompt_score_the_tokens_that_they_name():
    model, targets = GPT(ignore_index=-1), Y.masked_fill(torch.arange(32) < 20, -1)
    expected = logit_perplexity(model, targets, ignore_index=-1)
    for prefix in (1, "prompt"):
        dense, _, result = perplexities(model, (X, targets), dense_prefix=prefix)
        assert dense == pytest.approx(expected, rel=1e-5)
    assert evaluate(model, result, [(X, targets)]).tokens == 8 * 12


def test_a_loss_that_is_not_the_plain_cross_entropy_is_taken_and_named():
    model, targets = GPT(ignore_index=0, reduction="mean", label_smoothing=0.5), Y
    model.returns = lambda logits, loss: (logits, loss + 1)
    with pytest.warns(SparsecalWarning, match="own loss"):
        dense = perplexities(model, (X, targets))[0]
    assert dense == pytest.approx(math.e * logit_perplexity(model, label_smoothing=0.5), rel=1e-5)


@pytest.mark.parametrize("batch", [X, {"idx": X, "labels": Y.flip(0)}], ids=["last", "unrelated"])
def test_no_perplexity_is_guessed(batch):
    with pytest.warns(SparsecalWarning, match="no perplexity"):
        assert perplexities(GPT(lambda logits, _: logits), batch)[0] is None


def test_a_model_of_transformers_is_told_that_its_labels_are_shifted_already():
    model, ids = tiny("llama"), tokens()[0]
    with pytest.warns(SparsecalWarning, match="second time"):
        dense = perplexities(model, {"input_ids": ids[:, :-1], "labels": ids[:, 1:].clone()})[0]
    assert dense == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)


def vision_encoder():
    """Build a tiny DINOv2."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.Dinov2Config(**sizes, image_size=16, patch_size=4, initializer_range=0.2)
    return transformers.Dinov2Model(config).eval()


def test_a_vision_encoder_takes_images_with_labels_and_is_scored_by_its_embedding():
    model, images = vision_encoder(), torch.randn(16, 3, 16, 16)
    result = calibrate(model, [(images, torch.arange(16))], 0.7)
    assert counts(result) == counts(calibrate(model, [images]))
    dense = model(images).pooler_output
    with sparsecal.sparsify(model, result):
        expected = torch.cosine_similarity(dense, model(images).pooler_output).mean().item()
    assert evaluate(model, result, [images]).cosine == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match=r"^a budget for the KL needs a language model or a class"):
        sparsecal.sweep(model, result, [images], max_kl=0.05)


def test_a_mapping_is_the_one_argument_of_a_model_that_takes_features():
    class TakesFeatures(nn.Sequential):
        def forward(self, features, **_):
            return super().forward(features["values"])

    assert counts(calibrate(TakesFeatures(*mlp()), [{"values": torch.ones(3, 16)}]))["0"] == 48
    with pytest.raises(InputError, match=r"does not fit GPT.forward.*idx, targets"):
        calibrate(GPT(), [{"idx": X, "answers": Y}])


def test_scoring_gives_each_module_its_mode_back_through_its_own_train():
    class Swaps(nn.Sequential):
        def train(self, mode=True):
            self.kernels = "training" if mode else "inference"
            return super().train(mode)

    model = Swaps(*mlp()).train()
    model[2].eval()
    calibrate(model, [torch.ones(3, 16)])
    assert (model.kernels, [part.training for part in model]) == ("training", [True, True, False])


def test_a_stored_plan_is_taken_by_its_path(tmp_path):
    model, path = tiny("llama"), tmp_path / "plan.json"
    plan = calibrate(model, tokens()).plan(clip=True)
    path.write_text(json.dumps(plan.to_dict(), indent=1), "utf-8-sig", newline="\r\n")
    with sparsecal.sparsify(model, path) as masks:
        assert masks.plan() == plan
    with pytest.raises(InputError, match="is a stored plan"):
        sparsecal.load(path)


def test_a_complex_layer_is_calibrated_but_not_masked():
    model = nn.Sequential(nn.Linear(4, 4, dtype=torch.complex64))
    result = calibrate(model, [torch.randn(300, 4, dtype=torch.complex64)])
    with pytest.raises(InputError, match="complex"):
        sparsecal.sparsify(model, result)


@pytest.mark.filterwarnings("ignore:decoding layer by layer")
@torch.no_grad()
def test_decoding_says_dense_when_the_layers_get_too_many_tokens_for_a_kernel():
    model, llama = GPT().eval(), tiny("llama")
    with sparsecal.sparsify(model, calibrate(model, [X]), kernels=True):
        for length, path in ((32, "dense"), (4, "layer by layer"), (32, "dense")):
            model(X[:1, :length])
            assert sparsecal.decoding(model).path == path
    masks = sparsecal.sparsify(llama, calibrate(llama, tokens()), kernels=True)
    with masks:
        for size, path in ((12, "dense"), (2, "layer by layer"), (1, "fused step")):
            llama.generate(tokens(1, size)[0], min_new_tokens=2, max_new_tokens=2)
            llama(tokens()[0])  # A call that only scores does not change the path.
            assert sparsecal.decoding(llama).path == path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch", [(X, X.flip(1)), {"idx": X, "targets": X.flip(1)}])
def test_targets_of_any_other_task_give_the_models_own_perplexity(batch):
    dense, *_ = perplexities(model := GPT(), batch)
    assert dense == pytest.approx(logit_perplexity(model, X.flip(1)), rel=1e-5)
