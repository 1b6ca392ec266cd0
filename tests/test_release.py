"""The two promises: programs written for a release keep working, and what it stored still opens."""

import inspect
import json
import re
from dataclasses import fields
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import typer
from packaging.version import Version
from safetensors.torch import load_file
from torch import nn

import sparsecal
from sparsecal._cli import app

RELEASE = Path(__file__).parent / "fixtures" / "release_5457fc9"
SECOND_RELEASE = RELEASE.with_name("release_3060e90")
SURFACE = json.loads((RELEASE / "surface.json").read_text())
# None now stands for these defaults, so that a Plan can tell a given argument from a missing one.
LEFT_TO_THE_PLAN = {"dense_prefix": "1", "clip": "False"}


@pytest.fixture
def expected():
    return torch.load(RELEASE / "expected.pt")


@pytest.fixture
def model(expected):
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32)).eval()
    model.load_state_dict(expected["weights"])
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_public_name_keeps_its_arguments(name):
    member, released = reduce(getattr, name.split("."), sparsecal), SURFACE["names"][name]
    if released is None:
        return
    now = inspect.signature(member).parameters
    for position, (argument, kind, default) in enumerate(released):
        if kind == "POSITIONAL_OR_KEYWORD":
            assert (list(now)[position], now[argument].kind.name) == (argument, kind)
        if default is not None:
            unset = now[argument].default is None and LEFT_TO_THE_PLAN.get(argument) == default
            assert unset or repr(now[argument].default) == default
    assert {each[0] for each in released} <= set(now)
    added = set(now) - {each[0] for each in released}
    assert all(now[argument].default is not inspect.Parameter.empty for argument in added)


def test_returned_objects_keep_their_members(model):
    assert set(SURFACE["evaluation"]) <= {each.name for each in fields(sparsecal.Evaluation)}
    with sparsecal.sparsify(model, {"0": 0.1}) as masks:
        assert set(SURFACE["masks"]) <= set(dir(masks))


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_flags(command):
    parser = typer.main.get_command(app).commands[command]
    now = {spelling: each for each in parser.params for spelling in each.opts}
    for spellings, (default, choices) in SURFACE["commands"][command].items():
        for spelling in spellings.split():
            flag = now[spelling]
            # A flag whose default is None has it worked out later, which other tests cover.
            assert flag.default is None or repr(flag.default) == default
            for choice in choices:
                assert choice in re.split(r"[^\w-]", flag.get_help_record(typer.Context(parser))[0])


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


@pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"), reason="they hold objects of that release"
)
@pytest.mark.filterwarnings("ignore:no tokenizer")
@pytest.mark.parametrize("name", ["plain", "int4"])
def test_a_pickle_of_a_loaded_export_gives_what_it_gave(name, tmp_path):
    model = torch.load(SECOND_RELEASE / f"{name}.pt", weights_only=False)
    stored = load_file(SECOND_RELEASE / "expected.safetensors")
    torch.testing.assert_close(model(stored["ids"]).logits, stored[name], rtol=1e-4, atol=1e-4)
    folder = RELEASE.with_name("export_v1") / name
    again = sparsecal.load_model(
        sparsecal.export_hf(model.to("cpu"), folder, tmp_path), device="cpu"
    )
    expected = sparsecal.load_model(folder, device="cpu")(stored["ids"]).logits
    torch.testing.assert_close(again(stored["ids"]).logits, expected)


def test_a_plan_of_version_1_opens():
    plan = sparsecal.Plan.from_dict(json.loads((SECOND_RELEASE / "plan.json").read_text()))
    assert plan == sparsecal.load(RELEASE.with_name("v2")).plan(dense_prefix=2, clip=True)
