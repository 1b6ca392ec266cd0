"""The commands run, merge, eval and sweep, and how they report bad input."""

import json
import subprocess
import sys

import pytest
import torch
from support import assert_same, by_sort, counts, inputs_of, save_checkpoint, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparsecal import calibrate, evaluate, load
from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT

SMALL = ("-n", 4, "--seq-len", 32)


@pytest.fixture
def run_folder(cli, checkpoint, tmp_path):
    """Calibrate the tiny checkpoint with the command, and return the run's folder."""
    assert cli("run", "-m", checkpoint, *SMALL, "-o", tmp_path / "run")[0] == 0
    return tmp_path / "run"


def first_windows(checkpoint, path):
    """Return the batches that `--sampling first` draws from a text file with the SMALL flags."""
    ids = AutoTokenizer.from_pretrained(checkpoint)(path.read_text(encoding="utf-8")).input_ids
    return list(torch.tensor(ids[:128]).view(4, 1, 32))


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from sparsecal._cli import run_cli as r; r(['--help']); r(['run', '-h'])", "torch"),
        ("from sparsecal import *", "transformers matplotlib onnx"),
    ],
)
def test_imports_stay_light(code, absent):
    check = f"import sys; {code}; assert not sys.modules.keys() & {set(absent.split())}"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True).returncode == 0


def test_run_says_what_it_uses_and_writes_a_new_folder(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        status, printed, notes = cli("run", "-m", checkpoint, *SMALL)
    assert status == 0 and len(list((tmp_path / "calibration_data" / "runs").iterdir())) == 2
    assert load(printed.split()[-1]).sparsity == 0.5
    assert "bundled calibration text" in notes and str(checkpoint) in notes and "4/4" in notes
    assert "--refine" in notes.splitlines()[-1]


def test_run_matches_a_sort(cli, checkpoint, tmp_path):
    flags = ["--exact", "--sampling", "first", "-s", 0.3, "--json"]
    status, printed, _ = cli("run", "-m", checkpoint, *SMALL, *flags, "-o", tmp_path)
    assert status == 0 and json.loads(printed)["folder"] == str(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    seen = inputs_of(model, first_windows(checkpoint, CALIBRATION_TEXT))
    assert load(tmp_path).thresholds() == {name: by_sort(x, 0.3) for name, x in seen.items()}


@pytest.mark.parametrize("family", ["bert", "t5", "mixtral"])
def test_other_kinds_of_text_model(cli, family, tmp_path):
    folder = save_checkpoint(tiny(family, vocab_size=300), tmp_path / "model")
    assert (
        cli("run", "-m", folder, *SMALL, "--allocate", "sensitivity", "-o", tmp_path / "r")[0] == 0
    )
    assert load(tmp_path / "r").coverage == 1
    assert json.loads(cli("eval", tmp_path / "r", *SMALL, "--json")[1])["kl"] > 0


def test_offloading_gives_the_same_counts(cli, checkpoint, run_folder, tmp_path):
    flags = ["--device", "auto", "--max-memory", "80KB"]
    assert cli("run", "-m", checkpoint, *SMALL, *flags, "-o", tmp_path / "small")[0] == 0
    offloaded, expected = load(tmp_path / "small"), load(run_folder)
    assert counts(offloaded) == counts(expected)
    assert offloaded.thresholds() == pytest.approx(expected.thresholds(), rel=5e-3)


@pytest.mark.parametrize(("slow", "dtype"), [(True, "float32"), (False, "bfloat16")])
def test_dtype_auto(cli, tmp_path, monkeypatch, slow, dtype):
    monkeypatch.setattr("sparsecal._hf.checkpoints.checkpoint.is_emulated", lambda _: slow)
    folder = save_checkpoint(tiny("llama", vocab_size=300).bfloat16(), tmp_path / "model")
    printed = cli("run", "-m", folder, *SMALL, "--device", "cpu", "-o", tmp_path / "r", "--json")[1]
    assert json.loads(printed)["dtype"] == dtype


def test_remote_code_needs_the_flag(cli, tmp_path):
    folder, marker = save_checkpoint(tiny("llama"), tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    status, _, errors = cli("run", "-m", folder, "-o", tmp_path / "r")
    assert status == 2 and "--trust-remote-code" in errors and not marker.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-s", 50], "for 50%, give 0.5"),
        (["-s", 1], "below 1"),
        (["-s", -0.1], "at least 0"),
        (["-s", "nan"], "not nan"),
        (["-d", "absent.txt"], "absent.txt"),
        (["-d", "short.txt"], "--seq-len"),
        (["-m", "./absent/model/folder"], "cannot load"),
        (["--seq-len", 129], "longer than"),
        (["--device", "abacus"], "--device abacus"),
        (["--max-memory", "1GB"], "--device auto"),
        (["--device", "auto", "--max-memory", "lots"], "8GB"),
        (["--resume"], "needs -o"),
        (["-o", "short.txt"], "not a folder"),
    ],
)
def test_bad_input_gets_one_line(cli, checkpoint, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Too short.")
    status, printed, errors = cli("run", "-m", checkpoint, *flags)
    assert (status, printed, len(errors.splitlines())) == (2, "", 1) and message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["short.txt"]


def test_a_selection_of_no_layers_fails(cli, checkpoint, tmp_path):
    status, _, errors = cli("run", "-m", checkpoint, *SMALL, "--include", "typo", "-o", tmp_path)
    assert status == 2 and "'typo' matches no" in errors and "no layer to calibrate" in errors


def test_a_corrupt_run_gets_one_line(cli, run_folder):
    (run_folder / "calibration.safetensors").write_bytes(b"not a run")
    for command in ("show", "eval", "sweep", "merge"):
        status, _, errors = cli(command, run_folder)
        assert status == 2 and len(errors.splitlines()) == 1 and "corrupt" in errors


def test_merge(cli, checkpoint, run_folder, tmp_path):
    cli("run", "-m", checkpoint, *SMALL, "--seed", 1, "-s", 0.6, "-o", tmp_path / "b")
    status, _, errors = cli("merge", run_folder, tmp_path / "b", "-o", tmp_path / "both")
    assert status == 2 and "sparsity (0.5 and 0.6)" in errors
    cli("run", "-m", checkpoint, *SMALL, "-o", tmp_path / "twin")
    errors = cli("merge", run_folder, tmp_path / "twin", "-o", tmp_path / "twice")[2]
    assert "count double" in errors
    assert "twice" in cli("merge", run_folder, run_folder)[2]
    assert cli("merge", run_folder, tmp_path / "b", "-s", 0.5, "-o", tmp_path / "both")[0] == 0
    assert_same(
        load(tmp_path / "both"), load(run_folder).merge(load(tmp_path / "b").with_sparsity(0.5))
    )
    # The merged run remembers its model, so eval needs no -m.
    assert cli("eval", tmp_path / "both", *SMALL)[0] == 0


def test_eval_prints_and_stores_what_the_api_gives(cli, checkpoint, run_folder):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    expected = evaluate(model, run_folder, first_windows(checkpoint, SCORING_TEXT))
    printed = cli("eval", run_folder, *SMALL, "--sampling", "first")[1]
    assert f"{expected.perplexity:.2f}" in printed
    other = save_checkpoint(tiny("llama", seed=1, vocab_size=300), run_folder.parent / "other")
    for flags in (["--clip"], ["-s", 0.2], ["--simulate", "bf16"], ["-m", other]):
        assert "not stored" in cli("eval", run_folder, *SMALL, *flags)[2]
    assert load(run_folder).evaluation.kl == pytest.approx(expected.kl)
    assert "calibrated on" in cli("eval", run_folder, *SMALL, "-d", CALIBRATION_TEXT)[2]


def test_a_run_of_a_plain_module_needs_its_model_named(cli, tmp_path):
    calibrate(torch.nn.Linear(4, 4), [torch.randn(4)], output=tmp_path)
    assert "-m" in cli("eval", tmp_path)[2]


def test_sweep_is_stored_and_finds_the_highest_target_in_budget(cli, run_folder, tmp_path):
    rows = json.loads(cli("sweep", run_folder, *SMALL, "-s", 0.2, "-s", 0.6, "--json")[1])["rows"]
    assert rows[0]["kl"] < rows[1]["kl"]
    assert load(run_folder).sweep_frame().to_dict("records") == rows
    flags = ["--max-ppl-increase", "1%", "-o", tmp_path / "best", "--json"]
    outcome = json.loads(cli("sweep", run_folder, *SMALL, *flags)[1])
    scores = json.loads(cli("eval", tmp_path / "best", *SMALL, "--json")[1])
    limit = 1.01 * scores["dense_perplexity"]
    assert scores["perplexity"] == outcome["best"]["perplexity"] <= limit
    assert load(tmp_path / "best").sparsity == outcome["best"]["target"]
    assert all(
        row["perplexity"] > limit
        for row in outcome["rows"]
        if row["target"] > outcome["best"]["target"]
    )
    assert "5% or 0.05" in cli("sweep", run_folder, "--max-ppl-increase", 5)[2]
