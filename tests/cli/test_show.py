"""The command show, in each of its output formats and while it watches a live run."""

import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from named_runs import AWKWARD, LAYOUTS, Named, random_inputs, random_run, run_on, without_counts

import sparsecal
from sparsecal._cli import run_cli
from sparsecal._run.record import Recipe
from sparsecal._run.result import run_of

EXAMPLE = Path(__file__).parents[2] / "calibration_data" / "example"


@pytest.fixture
def show(capsys):
    """Return a function that runs `sparsecal show`, checks its status, and gives its stdout."""

    def call(*arguments):
        assert run_cli(["show", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return call


def test_211_layers_fit_one_screen_with_no_extra(show, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    lines = show(EXAMPLE).splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80
    assert "211 of 211 layers" in "".join(lines)
    assert f"perplexity {sparsecal.load(EXAMPLE).evaluation.perplexity:.2f}" in "".join(lines)


@pytest.mark.parametrize("layout", ["chain", "patternless", "experts"])
def test_other_layouts_fit_one_screen(layout, show, tmp_path):
    random_run(LAYOUTS[layout], tmp_path)
    assert len(show(tmp_path).splitlines()) < 24


def test_every_format_gives_the_figures_of_another_target(show, tmp_path):
    run_on({"fc": torch.arange(1.0, 201).reshape(25, 8)}, names=["fc", "idle"], output=tmp_path)

    summary = json.loads(show(tmp_path, "-s", 0.9, "--json", "--layers"))
    assert (summary["thresholds"], summary["max_values"]) == ({"fc": 181}, {"fc": 200})
    assert summary["by_layer"]["idle"]["threshold"] is None

    fc, idle = csv.DictReader(io.StringIO(show(tmp_path, "-s", 0.9, "--csv")))
    assert (float(fc["threshold"]), float(fc["int8_scale"])) == (181, 200 / 127)
    assert (idle["threshold"], idle["status"]) == ("", "unobserved")

    text = show(tmp_path, "-s", 0.9, "--layers")
    assert "fc observed 181 200 0.900 200 1.575 200 0" in " ".join(text.split())
    assert "target 0.9, achieved 0.900" in text
    assert "warning: 1 layer unobserved" in text


def test_a_name_never_becomes_a_formula(show, tmp_path):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1"]
    random_run([*formulas, "\t=1", "a\r=1", "a;=1", 'a,"b'], tmp_path)
    text = show(tmp_path, "--csv")
    names = [row["name"] for row in csv.DictReader(io.StringIO(text))]
    assert names == [*(f"'{name}" for name in formulas), r"\t=1", r"a\r=1", "a;=1", 'a,"b']
    assert '"a;=1"' in text


def test_a_name_cannot_steer_the_terminal(show, tmp_path):
    run_on(random_inputs(AWKWARD, rows=1), output=tmp_path)
    for flags in ([], ["--layers"], ["--csv"], ["--json"]):
        assert show(tmp_path, *flags).replace("\n", "").isprintable()


def test_a_result_without_histograms_claims_no_sparsity(show, tmp_path):
    without_counts({"a": 0.5, "b": 0.25}, {"a": 4.0}).save(tmp_path)
    text = " ".join(show(tmp_path).split())
    assert "sparsity unknown" in text
    assert "a 1 0.5 - 4 b 1 0.25 - -" in text
    assert json.loads(show(tmp_path, "--json"))["achieved_sparsity"] is None
    assert "a observed 0.5 4 - - 0.0315" in " ".join(show(tmp_path, "--layers").split())


def test_a_merged_run_does_not_claim_the_size_of_one_part(show, tmp_path):
    recipe, run = Recipe(samples=2, seq_len=64, batch_size=1), run_of(random_run(["fc"]))
    result = sparsecal.Result(replace(run, settings=replace(run.settings, recipe=recipe)))
    result.save(tmp_path / "one")
    result.merge(result).save(tmp_path / "both")
    assert "2 x 64 tokens" in show(tmp_path / "one")
    assert "4 steps" in show(tmp_path / "both")


def test_watch_redraws_on_each_save_and_ends_with_the_run(show, tmp_path, monkeypatch):
    model = Named(["fc"])
    calibrator = sparsecal.Calibrator(model, output=tmp_path)

    def step(then=calibrator.flush):
        model(random_inputs(["fc"]))
        then()

    step()
    while_asleep = iter([lambda: None, step, lambda: step(calibrator.close)])
    monkeypatch.setattr("sparsecal._cli.show_command.sleep", lambda _: next(while_asleep)())
    lines = show(tmp_path, "--watch").splitlines()
    assert [line.split(maxsplit=1)[1] for line in lines if line.startswith("data")] == [
        "1 step, unfinished",
        "2 steps, unfinished",
        "3 steps",
    ]


@pytest.mark.parametrize(
    "arguments",
    [[EXAMPLE, "--json", "--csv"], [EXAMPLE, "-s", 50], [EXAMPLE / "none", "--watch"]],
)
def test_bad_usage_is_one_line(arguments, capsys):
    assert run_cli(["show", *map(str, arguments)]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_output_piped_under_cp1252_spells_out_what_it_cannot_hold(tmp_path):
    random_run(["\u5c42"]).save(tmp_path)
    command = [sys.executable, "-m", "sparsecal", "show", tmp_path, "--layers"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"\u5c42" in printed


def test_reading_a_run_needs_neither_torch_nor_numba():
    code = (
        "import sys, sparsecal; from sparsecal._cli import run_cli;"
        "result = sparsecal.load(sys.argv[1]); result.to_frame(); result.plan().to_dict();"
        "assert run_cli(['show', sys.argv[1]]) == 0;"
        "assert not sys.modules.keys() & {'torch', 'numba'}"
    )
    assert b"coverage" in subprocess.check_output([sys.executable, "-c", code, EXAMPLE])
