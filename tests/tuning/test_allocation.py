"""Tests allocation, also where layers see unequal numbers of tokens, and targets given by globs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from support import by_sort, inputs_of, mlp, tiny, tokens
from torch import nn

import sparsecal
from sparsecal import SparsecalWarning, calibrate
from sparsecal._run.result import Result, run_of
from sparsecal._tuning import allocate

GLOBS = {"*mlp*": 0.6, "*": 0.3}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def whisper():
    """Return a tiny Whisper and its batches, with 400 frames for each 8 tokens of text."""
    sizes = {"d_model": 48, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "vocab_size": 97}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = transformers.WhisperConfig(
        encoder_layers=1,
        decoder_layers=1,
        max_source_positions=400,
        decoder_start_token_id=1,
        init_std=0.15,
        **sizes | ids,
    )
    batches = [
        {"input_features": torch.randn(2, 80, 800), "labels": ids} for ids in tokens(9, length=8)
    ]
    return transformers.WhisperForConditionalGeneration(config).eval(), batches


def bart():
    """Return a tiny BART and its batches, with 400 encoder tokens for each 8 decoder tokens."""
    pairs = zip(tokens(9, length=400), tokens(9, length=8, seed=2), strict=True)
    return tiny("bart"), [{"input_ids": text, "labels": summary} for text, summary in pairs]


@pytest.mark.parametrize("build", [whisper, bart])
def test_a_long_encoder_does_not_take_all_the_sparsity(build):
    model, batches = build()
    allocated = calibrate(model, batches[:6], 0.45, allocate="sensitivity")
    run = run_of(allocated)
    ignoring_tokens = Result(replace(run, settings=replace(run.settings, weighs_tokens=False)))
    candidates = allocated, calibrate(model, batches[:6], 0.45, refine=True), ignoring_tokens
    ours, uniform, naive = (sparsecal.evaluate(model, r, batches[6:]) for r in candidates)
    assert ours.sparsity == pytest.approx(0.45, abs=0.02)
    assert ours.kl < min(uniform.kl, naive.kl)


def test_where_counts_are_equal_they_change_nothing():
    run = run_of(calibrate(tiny("llama"), tokens(6), allocate="sensitivity"))
    ignoring_tokens = replace(run, settings=replace(run.settings, weighs_tokens=False))
    assert run.thresholds == ignoring_tokens.thresholds


def test_an_expert_that_seldom_runs_is_as_sparse_as_the_others():
    model = tiny("mixtral")
    with torch.no_grad():
        model.model.embed_tokens.weight.add_(0.1)
        model.model.layers[0].mlp.gate.weight[0] -= 0.15
    frame = calibrate(model, tokens(12, 4), allocate="sensitivity").to_frame()
    expert_group = frame.filter(regex=r"layers\.0\..*experts.*down_proj", axis=0)
    assert expert_group["count"].min() < expert_group["count"].max() / 3
    assert expert_group["sparsity"].max() - expert_group["sparsity"].min() < 0.02


@pytest.mark.parametrize("loss", [None, lambda output, _: output.logits.logsumexp(-1).mean()])
def test_an_allocation_that_loses_gives_way_to_refined_uniform_thresholds(loss, monkeypatch):
    def inverted(job, run, *arguments, **options):
        """Measure the sensitivities, but make the most sensitive layers seem the least."""
        unmeasured = run.with_records(replace(r, sensitivity=None) for r in run.records)
        run = measure(job, unmeasured, *arguments, **options)
        return run.with_records(
            replace(r, sensitivity=r.sensitivity**-3) if r.sensitivity else r for r in run.records
        )

    model, batches, measure = tiny("llama"), tokens(12), allocate.measure_sensitivities
    refined = calibrate(model, batches, refine=True).thresholds()
    assert calibrate(model, batches, allocate="sensitivity").thresholds() != refined
    monkeypatch.setattr(allocate, "measure_sensitivities", inverted)
    with pytest.warns(SparsecalWarning, match="these are the uniform ones"):
        assert calibrate(model, batches, allocate="sensitivity", loss=loss).thresholds() == refined


def test_no_gradient_comes_from_a_batch_that_checks_the_allocation():
    model, batches, seen = mlp(), list(torch.randn(8, 300, 16)), []

    def loss(output, batch):
        seen.append(batch[0, 0].item())
        return output.square().mean()

    calibrate(model, batches, allocate="sensitivity", loss=loss)
    first_values = [batch[0, 0].item() for batch in batches]
    order = [first_values.index(value) for value in seen]
    assert order[-2:] == [3, 7] and set(order[:-2]) == {0, 1, 2, 4, 5, 6}


class PostNorm(nn.Module):
    """A model in which, as in OLMo, a norm follows each layer and a few tokens have tiny inputs."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(4))

    def forward(self, x):
        scale = torch.where(torch.arange(len(x))[:, None] % 50 == 7, 0.02, 1.0)
        for layer in self.layers:
            x = x + nn.functional.rms_norm(layer(x * scale), [32], eps=1e-10)
        return x


def test_a_norm_after_an_emptied_token_does_not_dominate_the_sensitivities():
    model, batches = PostNorm(), list(torch.randn(8, 400, 32))
    signs = torch.randn(400, 32)
    frame = calibrate(
        model, batches, 0.3, allocate="sensitivity", loss=lambda y, _: (y * signs).sum()
    ).to_frame()
    assert frame["sensitivity"].max() < 100 * frame["sensitivity"].min()
    assert frame["sparsity"].between(0.15, 0.45).all()


def test_a_sensitivity_is_the_squared_change_of_the_loss_over_the_energy_dropped():
    model, x, signs = nn.Linear(16, 8), torch.randn(200, 16), torch.randn(200, 8)
    result = calibrate(model, [x], 0.4, allocate="sensitivity", loss=lambda y, _: (y * signs).sum())
    dropped = x * (x.abs() < calibrate(model, [x], 0.4).thresholds()[""])
    expected = ((signs @ model.weight) * dropped).sum(1).square().sum() / dropped.square().sum()
    assert result.to_frame()["sensitivity"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_one_odd_batch_does_not_dominate_a_sensitivity():
    def sensitivity(odd):
        def loss(y, x):
            return y.sum() * (odd if x[0, 0] == batches[1][0, 0] else 1)

        result = calibrate(model, batches, allocate="sensitivity", loss=loss)
        return result.to_frame()["sensitivity"]

    model, batches = mlp(), list(torch.randn(12, 256, 16))
    assert (sensitivity(100) / sensitivity(1)).between(1, 1.4).all()


@pytest.mark.parametrize("family", ["mixtral", "qwen_moe", "olmo2"])
def test_allocation_loses_no_more_than_uniform_thresholds(family):
    model, batches = tiny(family), tokens(32, 8)
    ours, uniform = (
        sparsecal.evaluate(model, calibrate(model, batches[:16], 0.4, **method), batches[16:])
        for method in ({"allocate": "sensitivity"}, {"refine": True})
    )
    assert ours.sparsity == pytest.approx(uniform.sparsity, abs=0.005) and ours.kl < uniform.kl


@pytest.mark.parametrize("name", ["v1_unequal_tokens", "v2"])
def test_a_stored_run_keeps_its_thresholds_also_when_saved_again(name, tmp_path):
    stored = json.loads((FIXTURES / name / "thresholds.json").read_bytes())
    (result := sparsecal.load(FIXTURES / name)).save(tmp_path)
    assert result.thresholds() == stored == sparsecal.load(tmp_path).thresholds()
    assert any("calibrate again" in text for text in result.warnings) == (name != "v2")


def test_each_layer_takes_the_first_glob_that_matches(tmp_path):
    model, batches = tiny("llama"), tokens()
    calibrate(model, batches, GLOBS, exact=True, output=tmp_path)
    expected = {
        name: by_sort(x, 0.6 if "mlp" in name else 0.3)
        for name, x in inputs_of(model, batches).items()
    }
    result = sparsecal.load(tmp_path)
    assert (result.sparsity, result.thresholds()) == (GLOBS, expected)


def test_globs_are_merged_and_refined_like_one_target():
    model, batches = tiny("llama"), tokens(6)
    with sparsecal.Calibrator(model, GLOBS) as calibrator:
        model(batches[0])
    merged = calibrator.result().merge(calibrate(model, batches[1:], GLOBS))
    assert merged.thresholds() == calibrate(model, batches, GLOBS).thresholds()
    with pytest.raises(sparsecal.InputError, match="differ"):
        merged.merge(calibrate(model, batches, 0.3))
    refined = calibrate(model, batches, GLOBS, refine=True)
    for name, sparsity in sparsecal.evaluate(model, refined, batches).layer_sparsity.items():
        assert sparsity == pytest.approx(0.6 if "mlp" in name else 0.3, abs=0.02)


def test_a_glob_that_matches_nothing_is_a_warning():
    with pytest.warns(SparsecalWarning, match="'.ffn.' matches no"):
        calibrate(nn.Linear(4, 4), [torch.randn(300, 4)], {"*ffn*": 0.6, "*": 0.3})


def test_the_command_takes_repeated_globs(cli, checkpoint, tmp_path):
    flags = "-m", checkpoint, "-n", 2, "--seq-len", 32, "-o", tmp_path / "run"
    assert cli("run", *flags, "-s", "*mlp*=60")[0] == 2
    assert cli("run", *flags, "-s", "*mlp*=0.6", "-s", "0.3")[0] == 0
    assert sparsecal.load(tmp_path / "run").sparsity == GLOBS
