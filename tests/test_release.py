"""Programs written for an earlier release keep working, and the files it stored still open."""

import inspect
import json
import pickle
import re
import shutil
from dataclasses import fields
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from decoding import step_by_step
from packaging.version import Version
from safetensors.torch import load_file
from support import tiny, tokens
from torch import nn

import sparsecal
from sparsecal._cli import app
from sparsecal._engine.folder import open_engine

RELEASE = Path(__file__).parent / "fixtures" / "release_5457fc9"
SECOND_RELEASE = RELEASE.with_name("release_3060e90")
THIRD_RELEASE = RELEASE.with_name("release_97df950")
RELEASE_0_4 = RELEASE.with_name("release_e33b47c")
VERSION_3 = RELEASE.with_name("version_3")
SURFACES = {
    folder.name: json.loads((folder / "surface.json").read_text())
    for folder in (RELEASE, THIRD_RELEASE, RELEASE_0_4)
}
# These arguments default to None, which stands for the released default below, so that a Plan can
# tell a given argument from a missing one.
LEFT_TO_THE_PLAN = {"dense_prefix": "1", "clip": "False"}
# These defaults differ from a release's on purpose, and the changelog gives the upgrade step. The
# keys are (function or command, argument), and the values are today's defaults.
CHANGED_DEFAULTS = {("ship", "tokens"): "7500"}
# These flags default to None, and their commands work out the value. The tests of those commands
# check that value.
RESOLVED_BY_THE_COMMAND = {("run", "sparsity"), ("export", "dtype")}
# No doc ever named these, so they were not released.
UNDOCUMENTED = {"Plan.is_held"}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
needs_pickled_transformers = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"),
    reason="the pickles hold objects of transformers 5.27",
)


def for_each_released(part):
    """Parametrize a test over the "names" or the "commands" of every release."""
    pairs = [(release, name) for release, surface in SURFACES.items() for name in surface[part]]
    pairs = [pair for pair in pairs if pair[1] not in UNDOCUMENTED]
    return pytest.mark.parametrize(("release", "name"), pairs)


@pytest.fixture
def expected():
    return torch.load(RELEASE / "expected.pt")


@pytest.fixture
def model(expected):
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32)).eval()
    model.load_state_dict(expected["weights"])
    return model.requires_grad_(False)


def expected_default(name, argument, released_default):
    """Return the repr that a default should have today, given the one that was released."""
    # The changelog has this change too. It applies to every function that takes `recent`.
    if argument == "recent":
        return "'auto'"
    return CHANGED_DEFAULTS.get((name, argument), released_default)


@for_each_released("names")
def test_a_public_name_keeps_its_arguments(release, name):
    member, released = reduce(getattr, name.split("."), sparsecal), SURFACES[release]["names"][name]
    if released is None:
        return
    now = inspect.signature(member).parameters
    for position, (argument, kind, default) in enumerate(released):
        if kind == "POSITIONAL_OR_KEYWORD":
            assert (list(now)[position], now[argument].kind.name) == (argument, kind)
        if default is not None:
            unset = now[argument].default is None and LEFT_TO_THE_PLAN.get(argument) == default
            assert unset or repr(now[argument].default) == expected_default(name, argument, default)
    released_arguments = {argument for argument, _, _ in released}
    assert released_arguments <= set(now)
    added = set(now) - released_arguments
    assert all(now[argument].default is not inspect.Parameter.empty for argument in added)


@pytest.mark.parametrize("surface", SURFACES.values(), ids=SURFACES)
def test_returned_objects_keep_their_members(surface, model):
    assert set(surface["evaluation"]) <= {field.name for field in fields(sparsecal.Evaluation)}
    with sparsecal.sparsify(model, {"0": 0.1}) as masks:
        assert set(surface["masks"]) <= set(dir(masks))


@for_each_released("commands")
def test_a_command_keeps_its_flags(release, name):
    parser = typer.main.get_command(app).commands[name]
    now = {spelling: flag for flag in parser.params for spelling in flag.opts}
    for spellings, (default, choices) in SURFACES[release]["commands"][name].items():
        for spelling in spellings.split():
            flag = now[spelling]
            if (name, flag.name) in RESOLVED_BY_THE_COMMAND:
                assert flag.default is None
            else:
                assert repr(flag.default) == expected_default(name, flag.name, default), spelling
            for choice in choices:
                usage = flag.get_help_record(typer.Context(parser))[0]
                assert choice in re.split(r"[^\w+-]", usage)


@pytest.mark.parametrize("file", ["model_with_hooks.pt", "model_with_kernels.pt"])
def test_a_pickled_model_opens_dense_and_can_be_masked_again(file, expected):
    model, x = torch.load(RELEASE / file, weights_only=False), expected["batches"][0]
    torch.testing.assert_close(model(x), expected["dense"])
    torch.testing.assert_close(dict(model.state_dict()), dict(expected["weights"]))
    with sparsecal.sparsify(model, RELEASE / "corrected", kernels=True), torch.no_grad():
        torch.testing.assert_close(model(x[:4]), expected["corrected"][:4])


def test_a_calibrator_state_opens(model, expected):
    with sparsecal.Calibrator(model) as calibrator:
        calibrator.load_state_dict(torch.load(RELEASE / "calibrator_state.pt"))
    assert calibrator.result().thresholds() == expected["thresholds"]


def test_an_allocated_and_corrected_run_gives_what_it_gave(model, expected, tmp_path):
    stored = json.loads((RELEASE / "corrected" / "thresholds.json").read_text())
    sparsecal.load(RELEASE / "corrected").save(tmp_path)
    for folder in (RELEASE / "corrected", tmp_path):
        assert sparsecal.load(folder).thresholds() == stored
        with sparsecal.sparsify(model, folder):
            torch.testing.assert_close(model(expected["batches"][0]), expected["corrected"])


@needs_pickled_transformers
@pytest.mark.filterwarnings("ignore:no tokenizer")
@pytest.mark.parametrize("name", ["plain", "int4"])
def test_a_pickle_of_a_loaded_export_gives_what_it_gave(name, tmp_path):
    model = torch.load(SECOND_RELEASE / f"{name}.pt", weights_only=False)
    stored = load_file(SECOND_RELEASE / "expected.safetensors")
    torch.testing.assert_close(model(stored["ids"]).logits, stored[name], **CLOSE)
    folder = RELEASE.with_name("export_v1") / name
    again = sparsecal.load_model(
        sparsecal.export_hf(model.to("cpu"), folder, tmp_path), device="cpu"
    )
    expected = sparsecal.load_model(folder, device="cpu")(stored["ids"]).logits
    torch.testing.assert_close(again(stored["ids"]).logits, expected)


def test_a_plan_of_version_1_opens():
    plan = sparsecal.Plan.from_dict(json.loads((SECOND_RELEASE / "plan.json").read_text()))
    assert plan == sparsecal.load(RELEASE.with_name("v2")).plan(dense_prefix=2, clip=True)


def assert_decodes_as_it_did(model, name):
    """Check the fused step's logits against those that the third release stored under a name."""
    stored = load_file(THIRD_RELEASE / "expected.safetensors")
    with torch.no_grad():
        logits = step_by_step(model, stored["ids"], fused=True)[0]
    torch.testing.assert_close(logits, stored[name], **CLOSE)


@needs_pickled_transformers
def test_a_plan_of_version_2_its_run_and_its_pickled_model_give_what_they_gave():
    model = torch.load(THIRD_RELEASE / "own_model.pt", weights_only=False)
    stored = load_file(THIRD_RELEASE / "expected.safetensors")
    torch.testing.assert_close(model(stored["ids"]).logits, stored["dense"], **CLOSE)
    plans = [
        sparsecal.Plan.from_dict(json.loads((THIRD_RELEASE / "plan.json").read_text())),
        pickle.loads((THIRD_RELEASE / "plan.pickle").read_bytes()),
        sparsecal.load(THIRD_RELEASE / "allocated").plan(dense_prefix="prompt", clip=True),
    ]
    for plan in plans:
        with sparsecal.sparsify(model, plan, kernels=True):
            assert_decodes_as_it_did(model, "allocated")


@needs_pickled_transformers
@pytest.mark.parametrize("name", ["plain", "int4+4", "experts"])
def test_a_pickled_loaded_model_stays_sparse_and_can_be_saved(name, tmp_path):
    model = torch.load(THIRD_RELEASE / f"{name}.pt", weights_only=False)
    assert_decodes_as_it_did(model, name)
    model.save_pretrained(tmp_path)
    assert_decodes_as_it_did(sparsecal.load_model(tmp_path, device="cpu"), name)


def test_an_export_with_experts_loads():
    loaded = sparsecal.load_model(THIRD_RELEASE / "experts", device="cpu")
    assert_decodes_as_it_did(loaded, "experts")


def test_a_calibrator_state_of_version_2_opens():
    with sparsecal.Calibrator(tiny("llama", num_hidden_layers=1)) as calibrator:
        calibrator.load_state_dict(torch.load(THIRD_RELEASE / "calibrator_state.pt"))
    stored = json.loads((THIRD_RELEASE / "calibrator_thresholds.json").read_text())
    assert calibrator.result().thresholds() == stored


def test_a_trainer_resumes_to_the_thresholds_of_the_unbroken_training(tmp_path):
    from transformers import Trainer, TrainingArguments

    folder = shutil.copytree(THIRD_RELEASE / "trainer", tmp_path / "trainer")
    export = RELEASE.with_name("export_v2") / "plain"
    model = sparsecal.load_model(export, device="cpu")
    rows = [{"input_ids": ids[0], "labels": ids[0]} for ids in tokens(8)]
    options = {"per_device_train_batch_size": 2, "learning_rate": 0.02, "optim": "sgd"}
    arguments = TrainingArguments(folder, max_steps=4, use_cpu=True, **options)
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.add_callback(callback := sparsecal.CalibrationCallback(trainer, sparsity=0.4))
    with sparsecal.sparsify(model, export, hold=True) as masks:
        trainer.train(str(folder / "checkpoint-2"))
    stored = json.loads((folder / "after_four_steps.json").read_text())
    assert masks.plan().thresholds() == pytest.approx(stored["held"], rel=1e-3)
    assert callback.result().thresholds() == pytest.approx(stored["calibrated"], rel=5e-3)


def test_a_run_and_a_calibrator_state_of_version_3_open():
    stored = json.loads((VERSION_3 / "run" / "thresholds.json").read_text())
    assert sparsecal.load(VERSION_3 / "run").thresholds() == stored
    with sparsecal.Calibrator(tiny("llama", num_hidden_layers=1), 0.15, recent=2) as calibrator:
        calibrator.load_state_dict(torch.load(VERSION_3 / "calibrator_state.pt"))
    assert calibrator.result().thresholds() == stored


def test_a_run_and_a_calibrator_state_of_version_4_open_with_their_channels():
    folder = RELEASE.with_name("run_v4")
    model = tiny("llama", num_hidden_layers=1)
    with sparsecal.Calibrator(model, 0.15, recent=2, channels=True) as calibrator:
        calibrator.load_state_dict(torch.load(folder / "calibrator_state.pt"))
    run = sparsecal.load(folder / "run")
    assert run.history()["sparsity"].between(0.14, 0.16).all()
    channels = pd.read_csv(folder / "channels_of_lm_head.csv", index_col="channel")
    for result in (run, calibrator.result()):
        assert result.thresholds() == json.loads((folder / "run" / "thresholds.json").read_text())
        pd.testing.assert_frame_equal(result.channels("lm_head"), channels)


@pytest.mark.parametrize("name", ["plain", "int4+4"])
def test_an_export_of_version_3_loads_in_transformers_and_in_the_engine(name):
    stored = load_file(VERSION_3 / "expected.safetensors")
    with torch.no_grad():
        loaded = sparsecal.load_model(VERSION_3 / name, device="cpu")
        torch.testing.assert_close(step_by_step(loaded, stored["ids"])[0], stored[name], **CLOSE)
    engine, ids = open_engine(VERSION_3 / name), stored["ids"][0].tolist()
    engine.prefill(ids[:3], cache := engine.new_cache())
    logits = torch.stack([torch.from_numpy(engine.step(token, cache)) for token in ids[3:]])
    torch.testing.assert_close(logits, stored[name][1:], **CLOSE)


@needs_pickled_transformers
@pytest.mark.parametrize("name", ["plain", "int4+"])
def test_a_loaded_model_that_release_0_4_pickled_decodes_as_it_did_and_can_be_saved(name, tmp_path):
    stored = load_file(RELEASE_0_4 / "expected.safetensors")
    model = torch.load(RELEASE_0_4 / f"{name}.pt", weights_only=False)
    model.save_pretrained(tmp_path)
    for opened in (model, sparsecal.load_model(tmp_path, device="cpu")):
        with torch.no_grad():
            logits = step_by_step(opened, stored["ids"], fused=True)[0]
        torch.testing.assert_close(logits, stored[name], **CLOSE)


def test_an_export_of_version_4_loads_in_transformers_and_in_the_engine():
    folder, ids = RELEASE.with_name("export_v4"), torch.arange(3, 15)
    expected = torch.from_numpy(np.load(folder / "logits.npy"))
    with torch.no_grad():
        loaded = sparsecal.load_model(folder / "int4+", device="cpu")
        torch.testing.assert_close(loaded(ids[None]).logits[0], expected, **CLOSE)
    engine = open_engine(folder / "int4+")
    cache = engine.new_cache()
    logits = np.stack([engine.step(token, cache) for token in ids.tolist()])
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=1e-3)


def test_the_changelog_begins_with_this_version():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    assert re.search(r"^## (\S+)", changelog, re.MULTILINE)[1] == sparsecal.__version__
