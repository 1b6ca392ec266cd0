"""Tests that a score covers the tokens, the batches and the model that the user expects."""

import copy
import math
import warnings

import pytest
import torch
from support import inputs_of, masked_by_hand, save_checkpoint, tiny, tokens
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

import sparsecal
from sparsecal import InputError, SparsecalWarning, calibrate, evaluate


def divergence(dense, sparse):
    """Compute the mean KL(dense || sparse) of two tensors of logits."""
    dense, sparse = dense.log_softmax(-1), sparse.log_softmax(-1)
    return (dense.exp() * (dense - sparse)).sum(-1).mean().item()


def fine_tuned(model, size=1e-3):
    """Return a copy of the model whose weights have relative noise of this size."""
    tuned = copy.deepcopy(model)
    for weight in tuned.parameters():
        weight.data.mul_(1 + size * torch.randn_like(weight))
    return tuned


@torch.no_grad()
def test_every_score_covers_the_labelled_tokens():
    model, (ids,) = tiny("llama"), tokens(1)
    result, labels = calibrate(model, tokens()), ids.masked_fill(torch.arange(24) < 15, -100)
    # The scored positions are those that predict a label.
    dense, scored = model(ids).logits, slice(14, 23)
    with masked_by_hand(model, result.thresholds()):
        sparse, seen = model(ids, labels=labels), inputs_of(model, [ids])
    scores = evaluate(model, result, [{"input_ids": ids, "labels": labels}])
    agreement = (dense.argmax(-1) == sparse.logits.argmax(-1))[:, scored].float().mean()
    assert (scores.tokens, scores.top1_agreement) == (18, pytest.approx(agreement.item()))
    assert scores.kl == pytest.approx(divergence(dense[:, scored], sparse.logits[:, scored]), 1e-4)
    assert scores.perplexity == pytest.approx(math.exp(sparse.loss), 1e-4)
    for name, sparsity in scores.layer_sparsity.items():
        zeros = seen[name].view(2, 24, -1)[:, scored] == 0
        assert sparsity == pytest.approx(zeros.float().mean().item())


class Stream(IterableDataset):
    """A dataset that hides a one-shot iterator."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items


@pytest.mark.parametrize(
    "wrap",
    [iter, lambda it: tqdm(it, disable=True), lambda it: DataLoader(Stream(it), batch_size=None)],
    ids=["iterator", "progress bar", "DataLoader"],
)
@pytest.mark.parametrize("method", [{"exact": True}, {"allocate": "sensitivity"}], ids=str)
def test_batches_that_can_be_read_once_give_the_result_of_a_list(wrap, method):
    model, batches = tiny("llama"), tokens(4)
    once = calibrate(model, wrap(iter(batches)), **method)
    assert once.thresholds() == calibrate(model, batches, **method).thresholds()


@pytest.mark.parametrize("kernels", [False, True])
def test_a_part_of_a_masked_model_is_not_scored(kernels):
    model = tiny("llama")
    of_the_part = calibrate(model.model, tokens())
    with (
        sparsecal.sparsify(model, calibrate(model, tokens()), kernels=kernels),
        pytest.raises(InputError, match="remove the masks"),
    ):
        evaluate(model.model, of_the_part, tokens())


def test_other_weights_are_a_warning_and_another_dtype_is_none():
    model = tiny("llama")
    result = calibrate(model, tokens())
    with pytest.warns(SparsecalWarning, match="other weights"):
        evaluate(fine_tuned(model), result, tokens())
    with warnings.catch_warnings():
        warnings.simplefilter("error", SparsecalWarning)
        evaluate(model.bfloat16(), result, tokens())


def test_the_scores_of_other_weights_are_not_stored(cli, tmp_path):
    model, run, size = tiny("llama", vocab_size=300), tmp_path / "run", ("-n", 2, "--seq-len", 32)
    cli("run", "-m", save_checkpoint(model, tmp_path / "model"), "-o", run, *size)
    fine_tuned(model).save_pretrained(tmp_path / "model")
    for command in ("eval", "sweep"):
        status, _, err = cli(command, run, *size)
        assert status == 0 and "other weights" in err and "not stored" in err
    assert not (run / "eval.json").exists() and not (run / "sweep.json").exists()


@torch.no_grad()
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_tuned_model_is_scored_against_its_reference(is_masked):
    original, (ids,) = tiny("llama"), tokens(1)
    tuned = fine_tuned(original, 0.1)
    result = calibrate(tuned, tokens()) if is_masked else None
    with masked_by_hand(tuned, result.thresholds() if is_masked else {}):
        expected = divergence(original(ids).logits, tuned(ids).logits)
    scores = evaluate(tuned, result, [ids], reference=original)
    assert scores.kl == pytest.approx(expected, 1e-4)
    assert scores.dense_perplexity == pytest.approx(math.exp(original(ids, labels=ids).loss), 1e-4)
