"""Tests thresholds that follow training with `recent`, and the metrics that a logger gets."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, counts, mlp, tiny, tokens
from torch import nn

import sparsecal
from sparsecal import Calibrator, InputError, SparsecalWarning, calibrate

ROWS = 40
pytestmark = pytest.mark.filterwarnings("ignore:the activations have drifted")


def growing(calls):
    """Return a batch for each call. The values grow by 5% a call, so the thresholds drift."""
    torch.manual_seed(0)
    return [torch.randn(ROWS, 16) * 1.05**step for step in range(calls)]


def watched(model, batches, **options):
    """Return a closed Calibrator that has watched the model run on the batches."""
    with Calibrator(model, **options) as calibrator:
        for x in batches:
            model(x)
    return calibrator


@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 9))
def test_the_counts_are_those_of_nearly_all_the_recent_calls(recent, calls, read_every):
    model, batches = mlp(), growing(calls)
    with Calibrator(model, recent=recent) as calibrator:
        for step, x in enumerate(batches):
            model(x)
            if step % read_every == 0:
                calibrator.metrics()
    kept = counts(calibrator.result())["0"] // (ROWS * 16)
    assert min(calls, recent * 7 / 8 - 1) <= kept <= min(calls, recent)
    assert_same(calibrator.result(), calibrate(model, batches[-kept:]))


def test_a_loop_that_calls_only_layers_has_steps_too():
    model, batches = nn.ModuleDict({"net": mlp()}), growing(20)
    with Calibrator(model, recent=4) as calibrator:
        for x in batches:
            model["net"](x)
    expected = calibrate(model["net"], batches[-4:]).thresholds()
    assert list(calibrator.result().thresholds().values()) == list(expected.values())


def test_the_state_does_not_grow_with_the_calls():
    model, x = mlp(), torch.randn(ROWS, 16)
    early, late = (watched(model, [x] * calls, recent=16).state_dict() for calls in (32, 320))
    assert sum(map(len, late.values())) < 1.02 * sum(map(len, early.values()))


@pytest.mark.parametrize("stop", [5, 32, 37])
def test_a_window_goes_through_a_checkpoint(stop, tmp_path):
    model, batches = mlp(), growing(45)
    torch.save(watched(model, batches[:stop], recent=24).state_dict(), tmp_path / "state.pt")
    with Calibrator(model, recent=24) as resumed:
        resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
        for x in batches[stop:]:
            model(x)
    assert_same(resumed.result(), watched(model, batches, recent=24).result())


def test_pooled_counts_from_a_checkpoint_leave_the_window_in_time():
    model, batches = mlp(), growing(30)
    with Calibrator(model, recent=8) as resumed:
        resumed.load_state_dict(watched(model, batches[:20]).state_dict())
        assert_same(resumed.result(), calibrate(model, batches[:20]))
        for x in batches[20:]:
            model(x)
    assert_same(resumed.result(), calibrate(model, batches[-8:]))


def test_the_folder_holds_the_window_and_merges_only_with_its_like(tmp_path):
    model, batches = mlp(), growing(30)
    watched(model, batches, recent=8, output=tmp_path)
    assert_same(stored := sparsecal.load(tmp_path), last := calibrate(model, batches[-8:]))
    with pytest.raises(InputError, match="recent"):
        stored.merge(last)


@pytest.mark.parametrize("recent", [0, -1, 2.5, True, "8"])
def test_recent_is_a_number_of_calls(recent):
    with pytest.raises(InputError, match="whole number"):
        Calibrator(mlp(), recent=recent)


def test_metrics_give_what_the_thresholds_do_to_the_last_calls():
    model, batches = mlp(), growing(48)
    with Calibrator(model) as calibrator:
        assert calibrator.metrics() == {}
        for x in batches:
            model(x)
        metrics, thresholds = calibrator.metrics(per_layer=True), calibrator.result().thresholds()
    last_inputs = torch.cat(batches[-16:])
    sparsities = {
        name: (x.abs() < thresholds[name]).float().mean().item()
        for name, x in (("0", last_inputs), ("2", model[:2](last_inputs)))
    }
    assert all(type(value) is float for value in metrics.values())
    for name, sparsity in sparsities.items():
        assert metrics[f"sparsecal/achieved_sparsity/{name}"] == pytest.approx(sparsity)
        assert metrics[f"sparsecal/threshold/{name}"] == thresholds[name]
    mean = (2 * sparsities["0"] + sparsities["2"]) / 3  # Layer 0 has twice as many weights.
    assert metrics["sparsecal/achieved_sparsity"] == pytest.approx(mean) and mean < 0.45


def test_metrics_warn_of_drift_once_and_the_run_remembers_it(tmp_path):
    model = mlp()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calibrator = Calibrator(model, output=tmp_path)
        for x in growing(48):
            model(x)
            calibrator.metrics()
    assert sum("drifted" in str(warning.message) for warning in caught) == 1
    with pytest.warns(SparsecalWarning, match="recent=N"):
        calibrator.close()
    assert any("drifted" in text for text in sparsecal.load(tmp_path).warnings)


@pytest.mark.filterwarnings("error")
def test_steady_activations_and_a_head_that_is_never_called_get_no_warning():
    model = tiny("llama")
    with Calibrator(model) as calibrator:
        for ids in tokens(40):
            # A fused loss uses the head's weight in this way, without calling the head.
            model.model(ids).last_hidden_state @ model.lm_head.weight.T
            calibrator.metrics()
    assert len(calibrator.result().plan().thresholds()) == 14
