"""Tests that a score is the same however its masks, its model or its text were put together."""

import json
import pickle

import peft
import pytest
import torch
import transformers
from support import masked_by_hand, save_checkpoint, tiny, tokens
from torch.testing import assert_close

import sparsecal
from sparsecal import InputError


@pytest.mark.parametrize("prefix", [1, "prompt"])
@pytest.mark.parametrize("labels", [True, False])
def test_packed_documents_score_as_they_do_apart(prefix, labels):
    model = tiny("llama")
    plan = sparsecal.calibrate(model, tokens()).plan(dense_prefix=prefix)
    rows = [{"input_ids": tokens(1, 1, size, size)[0][0].tolist()} for size in (9, 14, 20)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)

    def pack(rows):
        return {key: value for key, value in collate(rows).items() if labels or key != "labels"}

    apart, packed = [pack([row]) for row in rows], [pack(rows)]
    together, alone = (sparsecal.evaluate(model, plan, data) for data in (packed, apart))
    for name in ("kl", "kl_stderr", "perplexity", "tokens", "sparsity"):
        assert getattr(together, name) == pytest.approx(getattr(alone, name), rel=1e-4)
    assert_close(*(sparsecal.firing_rates(model, plan, data) for data in (packed, apart)))
    packed, apart = (sparsecal.calibrate(model, data).max_values() for data in (packed, apart))
    assert packed == pytest.approx(apart, rel=1e-4)


def test_the_same_masks_give_the_same_two_sparsities(cli, tmp_path):
    model, batches = tiny("llama"), tokens()
    by_include = sparsecal.calibrate(model, batches, include="*down_proj")
    by_target = sparsecal.calibrate(model, batches, {"*down_proj": 0.5}, output=tmp_path)
    fraction = 32 * 48 / (3 * 32 * 48 + 2 * 32 * 32 + 2 * 32 * 16)
    chosen_later = sparsecal.calibrate(model, batches).plan(include="*down_proj")
    for source in (by_include, by_target, by_target.thresholds(), chosen_later):
        scores = sparsecal.evaluate(model, source, batches)
        assert scores.sparsity == pytest.approx(0.5, abs=0.02)
        assert scores.overall_sparsity == pytest.approx(scores.sparsity * fraction)
    for result in (by_include, by_target):
        sparsities = result.achieved_sparsity, result.overall_sparsity
        assert sparsities == pytest.approx((0.5, 0.5 * fraction), abs=0.005)
    assert "of the masked layers' inputs and 0.100 of all" in cli("show", tmp_path)[1]


@pytest.mark.filterwarnings("ignore:no tokenizer was found")
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_held_plan_gives_the_trained_model_before_it_is_merged(is_loaded, tmp_path):
    base, ids = tiny("llama"), tokens(1)[0]
    result = sparsecal.calibrate(base, tokens())
    if is_loaded:
        base = sparsecal.load_model(sparsecal.export_hf(base, result, tmp_path / "out"))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")).train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)
    with sparsecal.sparsify(model, result, hold=True) as masks:
        for _ in range(3):
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step(), optimizer.zero_grad()
        trained = model.eval()(input_ids=ids, labels=ids)
    plan = pickle.loads(pickle.dumps(masks.plan()))
    if is_loaded:
        assert_close(model(ids).logits, trained.logits)
    else:
        scores = sparsecal.evaluate(model, plan, [ids])
        assert scores.perplexity == pytest.approx(trained.loss.exp().item(), rel=1e-4)
    with sparsecal.sparsify(model, plan):
        assert_close(model(ids).logits, trained.logits)


@pytest.mark.filterwarnings("ignore:the model has other weights")
def test_a_run_outlasts_added_tokens_but_no_other_layer_size():
    result, grown = sparsecal.calibrate(tiny("llama"), tokens()), tiny("llama")
    grown.resize_token_embeddings(101, mean_resizing=False)
    assert sparsecal.evaluate(grown, result, tokens(), include="*").layer_sparsity["lm_head"] > 0.4
    with pytest.raises(InputError, match="another model"):
        sparsecal.sparsify(tiny("llama", intermediate_size=64), result)


def test_the_dense_prefix_chooses_the_tokens_with_no_masks_too():
    model = tiny("llama")
    assert sparsecal.evaluate(model, None, tokens(), dense_prefix="prompt").tokens == 72
    with pytest.raises(InputError, match="dense_prefix must be"):
        sparsecal.evaluate(model, None, tokens(), dense_prefix=-1)


def test_a_metric_may_give_several_scores():
    def metric(output, _):
        return {"top": output.logits.max(), "one": 1}

    model, batches = tiny("llama"), tokens()
    result = sparsecal.calibrate(model, batches)
    alone = sparsecal.evaluate(model, result, batches, metric=lambda *args: metric(*args)["top"])
    scores = sparsecal.evaluate(model, result, batches, metric=metric)
    assert scores.metric == {"top": alone.metric, "one": 1} != scores.dense_metric
    frame = sparsecal.sweep(model, result, batches, [0.5], metric=metric)
    assert frame["dense_metric_top"].item() == alone.dense_metric


def test_sweep_searches_within_a_budget_or_marks_its_targets():
    model, batches = tiny("llama"), tokens()
    result = sparsecal.calibrate(model, batches)
    frame = sparsecal.sweep(model, result, iter(batches), max_kl=0.05, weights="int8")
    best = frame.query("best")["target"].item()
    kls = [
        sparsecal.evaluate(model, result.with_sparsity(target), batches, weights="int8").kl
        for target in (best, round(best + 0.01, 2))
    ]
    assert kls[0] <= 0.05 < kls[1]
    marked = sparsecal.sweep(model, result, batches, [0.01, 0.05, 0.9], max_kl=0.05)
    assert marked["within_budget"].tolist() == [True, True, False]
    assert marked["best"].tolist() == [False, True, False]


def test_a_name_as_peft_spells_it_suggests_the_glob():
    for options in ({"include": ["down_proj", "*"]}, {"sparsity": {"down_proj": 0.5}}):
        with pytest.warns(sparsecal.SparsecalWarning, match=r"did you mean '\*down_proj'"):
            sparsecal.calibrate(tiny("llama"), tokens(1), **options)


def test_a_suggested_glob_has_no_doubled_star():
    with pytest.warns(sparsecal.SparsecalWarning, match=r"did you mean '\*mlp\*'"):
        sparsecal.calibrate(tiny("llama"), tokens(1), exclude="*mlp")


class TestAnExport:
    @pytest.fixture
    def folders(self, tmp_path):
        """Return the folders of a checkpoint, of its run, and of its int4 export."""
        source = save_checkpoint(tiny("llama", vocab_size=300), tmp_path / "source")
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        result = sparsecal.calibrate(model, tokens(), 0.3, output=tmp_path / "run")
        plan = result.plan(dense_prefix="prompt", include="*")
        return source, tmp_path / "run", sparsecal.export_hf(model, plan, tmp_path / "out", "int4")

    def test_it_scores_as_its_run_does_with_the_same_flags(self, folders, cli):
        source, run, out = folders
        flags = "-n", 3, "--seq-len", 32, "--json"
        same = "--weights", "int4", "--dense-prefix", "prompt", "--include", "*"
        expected = json.loads(cli("eval", run, *flags, *same)[1])
        assert json.loads(cli("eval", out, "-m", source, *flags)[1]) == expected
        other = save_checkpoint(tiny("llama", seed=5, vocab_size=300), out.with_name("other"))
        assert "other weights" in cli("eval", out, "-m", other, *flags)[2]
        assert "other weights" not in cli("eval", out, "-m", source, *flags)[2]
        assert "give the original with -m" in cli("eval", out)[2]
        assert "cannot be changed" in cli("eval", out, "-m", source, "-s", 0.5)[2]
        assert "exported model" in cli("sweep", out)[2]

    def test_it_is_shown_with_its_head_masked(self, folders, cli, tmp_path):
        _, run, out = folders
        shown, as_json = cli("show", out)[1], json.loads(cli("show", out, "--json")[1])
        assert "int4" in shown and "fused step" in shown and "(dense)" not in shown
        assert "(dense)" in cli("show", run)[1] and "warning" not in shown
        assert as_json["thresholds"] == sparsecal.load(run).thresholds()
        assert as_json["achieved_sparsity"] == pytest.approx(0.3, abs=0.01)
        assert cli("compare", run, out)[0] == cli("report", out, "-o", tmp_path / "a.html")[0] == 0


@torch.no_grad()
def test_kl_p99_is_the_quantile_of_the_tokens():
    model, batches = tiny("llama"), tokens(8)
    result, ids = sparsecal.calibrate(model, batches), torch.cat(batches)
    dense = model(ids).logits.log_softmax(-1)
    with masked_by_hand(model, result.thresholds()):
        kls = (dense.exp() * (dense - model(ids).logits.log_softmax(-1))).sum(-1)
    kl_p99 = sparsecal.evaluate(model, result, batches).kl_p99
    assert kl_p99 == pytest.approx(kls.flatten().sort().values[-5].item(), rel=0.05)
