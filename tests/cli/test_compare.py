"""The command compare, in the terminal, as JSON and as an HTML page."""

import json
import math

import pytest
from support import mlp, tiny, tokens
from torch import nn, randn

import sparsecal


@pytest.fixture
def runs(tmp_path):
    """Return the folders of two runs that differ only in the targets of two layers."""
    model = tiny("llama")
    targets = {"a": 0.5, "b": {"*1.mlp.up_proj": 0.9, "*0.mlp.up_proj": 0.6, "*": 0.5}}
    for name, target in targets.items():
        sparsecal.calibrate(model, tokens(8), target, output=tmp_path / name)
    return tmp_path / "a", tmp_path / "b"


def test_it_lists_the_settings_and_the_layers_that_differ_most_first(cli, runs):
    status, out, _ = cli("compare", *runs)
    listed = [line.split()[0] for line in out.splitlines() if line.startswith("model.layers")]
    assert status == 0 and listed == ["model.layers.1.mlp.up_proj", "model.layers.0.mlp.up_proj"]
    rows = [line.split()[:2] for line in out.splitlines()]
    assert ["sparsity", "A"] in rows and ["method", "both"] in rows


def test_json_has_the_ratios_of_the_thresholds(cli, runs):
    a, b = (sparsecal.load(folder).thresholds() for folder in runs)
    printed = json.loads(cli("compare", *runs, "--json", "--top", 99)[1])
    ratios = {name: row["ratio"] for name, row in printed["layers"].items()}
    assert ratios == pytest.approx({name: b[name] / a[name] for name in a})
    distances = [abs(math.log(ratio)) for ratio in ratios.values()]
    assert distances == sorted(distances, reverse=True)


def test_a_run_is_the_same_as_itself(cli, runs):
    assert "Every threshold is the same" in cli("compare", runs[0], runs[0])[1]


def test_runs_of_other_models_say_so_and_names_stay_text_on_the_page(cli, runs, tmp_path):
    model = nn.Sequential()
    model.add_module("<script>x", mlp())
    sparsecal.calibrate(model, [randn(300, 16)], output=(other := tmp_path / "<b>"))
    status, out, _ = cli("compare", runs[0], other, "-o", tmp_path / "page.html")
    assert status == 0 and "Only B has a threshold for <script>x.0" in out
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "different weights" in page and "share no layer" in page
    assert "<script" not in page and "<b>" not in page


def test_the_page_has_the_plots_and_the_layers(cli, runs, tmp_path):
    assert cli("compare", *runs, "-o", tmp_path / "page.txt")[0] == 2
    assert cli("compare", *runs, "-o", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count("<img") == 2 and "<td>model.layers.1.mlp.up_proj</td>" in page
