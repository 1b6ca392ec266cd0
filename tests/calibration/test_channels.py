"""Tests exact zeros, the statistics of each channel, and histograms, against plain torch."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import hooked, inputs_of, mlp, padded, tiny, tokens
from torch import nn

import sparsecal
from sparsecal import Calibrator, InputError, calibrate, load, plots
from sparsecal._calibration.count_channels import add_channels_on_cpu, add_channels_on_device


def assert_describes(frame, rows):
    """Assert that a frame of `Result.channels` holds the statistics of these inputs."""
    rows = rows.double().flatten(0, -2)
    finite, values = rows.isfinite().sum(0), rows.nan_to_num(0, 0, 0)
    assert frame["max"].tolist() == values.abs().amax(0).tolist()
    np.testing.assert_allclose(frame["rms"], (values.square().sum(0) / finite).sqrt(), rtol=1e-12)
    assert frame["active"].tolist() == ((values != 0).sum(0).double() / finite).tolist()


def relu_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@given(st.integers(2, 300), st.integers(1, 150), st.sampled_from([1e-30, 1e-3, 1, 1e30]))
def test_each_channel_is_described_as_torch_would(dtype, rows, in_features, scale):
    x = (torch.randn(rows, in_features) * scale).relu().clamp(max=torch.finfo(dtype).max).to(dtype)
    x[0, ::3], x[0, 1::5], x[1, ::2] = math.nan, -math.inf, -x[1, ::2]
    model = nn.Sequential(nn.Linear(in_features, 1, dtype=dtype))
    with Calibrator(model, channels=True) as calibrator:
        model(x[: rows // 2]), model(x[rows // 2 :].T.contiguous().T)
        with pytest.warns(sparsecal.SparsecalWarning):
            assert_describes(calibrator.result().channels("0"), x)
            calibrator.close()


@pytest.mark.parametrize("layers", [1, 3])
def test_the_accelerators_operations_and_several_threads_agree(layers):
    x, group = torch.randn(400, 301).relu(), torch.randint(-1, layers, (400,)).sort().values.roll(7)
    x[9, 5] = math.inf
    on_cpu, by_torch = np.zeros((layers, 4, 301)), torch.zeros(layers, 4, 301, dtype=torch.float64)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        add_channels_on_cpu(x, group, on_cpu)
    finally:
        torch.set_num_threads(threads)
    add_channels_on_device(x, group, by_torch)
    np.testing.assert_allclose(on_cpu, by_torch, rtol=1e-12)
    assert on_cpu[:, 3, 0].tolist() == [(group == layer).sum() for layer in range(layers)]


def test_padding_is_left_out_and_each_expert_has_its_own_channels():
    model, sequences = tiny("mixtral"), [tokens()[0][0], tokens()[1][0, :9]]
    routed = []
    experts = model.model.layers[0].mlp.experts
    with experts.register_forward_pre_hook(lambda _, args: routed.append(args[:2])):
        for ids in sequences:
            model(ids[None])
    x, chosen = (torch.cat(parts).detach() for parts in zip(*routed, strict=True))
    result = calibrate(model, [padded(sequences)], channels=True)
    for expert in range(4):
        frame = result.channels(f"model.layers.0.mlp.experts.{expert}.gate_up_proj")
        rows = x[(chosen == expert).any(1)]
        np.testing.assert_allclose(frame["rms"], rows.square().mean(0).sqrt(), rtol=1e-4)


def test_channels_follow_recent_files_merging_and_resuming(tmp_path):
    model, batches = relu_model(), [torch.randn(30, 16) * (30 - step) for step in range(24)]
    hidden = [model[:2](x).detach() for x in batches]
    with Calibrator(model, output=tmp_path / "recent", recent=8, channels=True):
        for x in batches:
            model(x)
    assert_describes(load(tmp_path / "recent").channels("2"), torch.cat(hidden[-8:]))

    first, rest = (calibrate(model, part, channels=True) for part in (batches[:5], batches[5:]))
    assert_describes(first.merge(rest).with_sparsity(0.1).channels("2"), torch.cat(hidden))
    with pytest.raises(InputError, match="channels"):
        first.merge(calibrate(model, batches))

    def interrupted():
        yield from batches[:9]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(model, interrupted(), output=tmp_path / "run", channels=True)
    resumed = calibrate(model, batches, output=tmp_path / "run", channels=True, resume=True)
    assert_describes(resumed.channels("2"), torch.cat(hidden))


def test_a_plain_run_with_channels_serves_int4_plus_and_one_without_says_how():
    model = tiny("llama")
    result = calibrate(model, tokens(), 0.1, channels=True)
    assert sparsecal.evaluate(model, result, tokens(), weights="int4+").weights == "int4+"
    with pytest.raises(InputError, match="channels=True"):
        calibrate(model, tokens()).channels("lm_head")
    with pytest.raises(InputError, match="did you mean 'lm_head'"):
        result.channels("lm-head")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("exact", [False, True])
def test_each_bin_of_a_histogram_holds_the_values_between_its_edges(dtype, exact):
    model, x = relu_model().to(dtype), torch.randn(500, 16).to(dtype)
    bins = calibrate(model, [x], 0.8, exact=exact).histogram("2")
    values = inputs_of(model, [x])["2"].double().abs()
    inside = [
        ((low <= values) & (values < high)).sum() for low, high in bins[["low", "high"]].values
    ]
    assert bins["count"].tolist() == inside and sum(inside) == len(values) and min(inside) > 0


@pytest.mark.filterwarnings("ignore:the activations have drifted")
def test_natural_zeros_are_in_the_frame_metrics_history_summary_and_plots(tmp_path, cli):
    model, zeros = relu_model(), []
    with Calibrator(model, output=tmp_path, recent=8) as calibrator, torch.no_grad():
        for bias in (-0.2, -0.5, -0.9):
            model[0].bias.fill_(bias)
            batches = torch.randn(8, 100, 16)
            for x in batches:
                model(x)
            calibrator.flush()
            with calibrator.paused():
                zeros.append((model[:2](batches) == 0).double().mean().item())
        metrics = calibrator.metrics(per_layer=True)
    result = load(tmp_path)
    assert result.to_frame()["zeros"].tolist() == [0, zeros[-1]] and result.warnings == []
    assert metrics["sparsecal/zeros/2"] == zeros[-1]
    assert metrics["sparsecal/zeros"] == pytest.approx(
        zeros[-1] / 3
    )  # Layer 2 has 1/3 of the weights.
    history = result.history().drop_duplicates(["step", "name"], keep="last").set_index("step")
    assert history.query("name == '2'")["zeros"][[8, 16, 24]].tolist() == zeros
    assert history.query("name == '2'")["sparsity"][[8, 16, 24]].tolist() == zeros
    assert history.query("name == '0'")["sparsity"].tolist() == pytest.approx([0.5] * 3, abs=0.01)
    ax = plots.drift(result, "zeros", layers="2")
    assert ax.lines[0].get_ydata()[-1] == zeros[-1] and "last 8 calls" in ax.get_xlabel()
    assert plots.layer_map(result, "zeros").images[0].get_array().max() == zeros[-1]
    assert f"{zeros[-1] / 3:.1%} of the inputs are exactly zero" in cli("show", tmp_path)[1]
    assert json.loads(cli("show", tmp_path, "--json")[1])["zeros"] == pytest.approx(zeros[-1] / 3)


def test_the_history_of_an_earlier_release_has_no_zeros_to_plot(request):
    earlier = load(request.config.rootpath / "tests/fixtures/version_3/run")
    assert pd.isna(earlier.history()["zeros"]).all() and earlier.to_frame()["zeros"].notna().all()
    with pytest.raises(InputError, match="no history of the zeros"):
        plots.drift(earlier, "zeros")


def test_compare_gives_the_sparsity_of_each_runs_thresholds_on_the_others_inputs(tmp_path, cli):
    model, data = mlp(), {"a": torch.randn(400, 16), "b": 3 * torch.randn(400, 16)}
    runs = {name: calibrate(model, [x], output=tmp_path / name) for name, x in data.items()}
    comparison = json.loads(cli("compare", tmp_path / "a", tmp_path / "b", "--json")[1])
    for source, target in ("ab", "ba"):
        thresholds, below = runs[source].thresholds(), {}

        def note(name, x, thresholds=thresholds, below=below):
            below[name] = (x.abs() < thresholds[name]).double().mean().item()

        with hooked(model, note):
            model(data[target])
        key = f"sparsity_{source}_on_{target}"
        assert {name: row[key] for name, row in comparison["layers"].items()} == below
        assert comparison[key] == pytest.approx((2 * below["0"] + below["2"]) / 3)
    assert "A on B" in cli("compare", tmp_path / "a", tmp_path / "b")[1]
