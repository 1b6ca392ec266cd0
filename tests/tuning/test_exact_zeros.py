"""Tests that the exact zeros behind a ReLU count as free sparsity."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from decoding import assert_nearly_all_close, build, step_by_step
from support import inputs_of, tokens

import sparsecal
from sparsecal._engine.folder import open_engine
from sparsecal._run.evaluation import Evaluation
from sparsecal._run.result import Result, run_of
from sparsecal._shipping.candidates import Candidate, cannot_win
from sparsecal.hf import upgrade_run_settings

pytestmark = pytest.mark.filterwarnings("ignore:no tokenizer")
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
@torch.no_grad()
def model():
    """Return a ReLU² model in which about 85% of the down projections' inputs are zero."""
    model = build("arcee", mlp_bias=True, intermediate_size=256)
    for block in model.model.layers:
        block.mlp.up_proj.bias.data.fill_(-1.2)
    return model


@pytest.mark.filterwarnings("ignore:allocation did worse")
def test_allocation_masks_the_other_layers_as_much_as_uniform_thresholds_do(model):
    run = run_of(sparsecal.calibrate(model, tokens(6), 0.2, allocate="sensitivity"))
    for target in (0.05, 0.2, 0.9):
        allocated, uniform = (run.retargeted(target, way) for way in ("sensitivity", "uniform"))
        assert allocated.achieved_sparsity == pytest.approx(uniform.achieved_sparsity, abs=0.003)
        assert allocated.achieved_sparsity > target - 0.003

    # A run of an earlier release keeps its thresholds, for which the zeros alone met the target.
    assert upgrade_run_settings({})["zeros_are_free"] is False
    settings = replace(run.settings, allocate="sensitivity", zeros_are_free=False)
    frame = (earlier := Result(replace(run, settings=settings))).to_frame()
    assert all(entry.residual_threshold is None for entry in earlier.plan().rules)
    assert (frame["sparsity"] - frame["zeros"])[:-1].max() < 0.001


@pytest.mark.usefixtures("no_gradients")
def test_only_large_inputs_read_a_residual_row_where_the_threshold_is_zero(model, tmp_path):
    result, ids = sparsecal.calibrate(model, tokens(), 0.2), tokens(1, 1, 40)[0]
    plan, x = result.plan(), inputs_of(model, tokens())[DOWN]
    entry = next(entry for entry in plan.rules if entry.layer.name == DOWN)
    cutoff = 10 * 0.2 * float((x == 0).float().mean() * x[x > 0].mean())
    assert entry.threshold == 0 and entry.residual_threshold == pytest.approx(cutoff, rel=0.01)
    assert sparsecal.Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan

    def bits_read(source):
        only_down = replace(source, rules=tuple(e for e in source.rules if e.layer.name == DOWN))
        return sparsecal.evaluate(model, only_down, tokens(), weights="int4+4").bits_read

    rows = (x > 0).float().mean().item(), (x >= cutoff).float().mean().item()
    assert bits_read(plan) == pytest.approx(4.5 * sum(rows), rel=0.1)
    assert bits_read(result.with_sparsity(0).plan()) == pytest.approx(9 * rows[0], rel=0.1)

    folder = sparsecal.export_hf(model, plan, tmp_path, "int4+4")
    loaded, engine = sparsecal.load_model(folder), open_engine(folder)
    assert engine.decoder.blocks[0].mlp.down[0].residual_threshold == pytest.approx(
        cutoff, rel=0.01
    )
    # The head follows the sparsity that the masks make, which is not the model's 0.45.
    assert engine.decoder.head.residual_mean_factor == pytest.approx(3 * 0.2, abs=0.01)
    assert_nearly_all_close(step_by_step(loaded, ids, fused=True)[0], loaded(ids).logits[0, 2:])
    scores = sparsecal.evaluate(loaded, None, tokens(), reference=model)
    assert scores.bits_read == sparsecal.evaluate(model, plan, tokens(), weights="int4+4").bits_read


def test_the_engine_counts_the_zeros_that_it_skips(model, tmp_path):
    plan = sparsecal.calibrate(model, tokens(), 0.2).plan()
    engine, ids = open_engine(sparsecal.export_hf(model, plan, tmp_path)), tokens(1, 1, 60)[0]
    engine.prefill(ids[0, :1].tolist(), cache := engine.new_cache())
    with engine.count_skipped_weights() as counts:
        for token in ids[0, 1:].tolist():
            engine.step(token, cache)
    expected = sparsecal.evaluate(model, plan, [ids]).sparsity
    assert np.divide(*counts.sum(0)) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("scheme", "is_left_out"), [("int4+", False), ("int8", True)])
def test_ship_forecasts_the_bytes_of_a_scheme_with_the_zeros(scheme, is_left_out):
    scores = Evaluation(sparsity=0.5, overall_sparsity=0.5, layer_sparsity={}, bits_read=2.4)
    assert cannot_win(scheme, [Candidate("int4+4", 0.15, scores, True)]) is is_left_out
