"""Tests that a Calibrator warns when it has pooled training calls with evaluation calls."""

import warnings

import pytest
import torch
from support import mlp
from torch import nn

from sparsecal import Calibrator, SparsecalWarning, load

X = torch.ones(8, 16)


def train(model):
    model.train()(X).sum().backward()


def validate(model, mode="eval"):
    with torch.no_grad():
        model.train(mode == "train")(X)


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("compiled", [False, True])
def test_validation_is_warned_of_and_remembered(tmp_path, mode, compiled):
    model = torch.compile(mlp(), backend="eager", fullgraph=True) if compiled else mlp()
    with (
        pytest.warns(SparsecalWarning, match=r"training and evaluation.*paused\(\)"),
        Calibrator(model, output=tmp_path) as calibrator,
    ):
        train(model)
        validate(model, mode)
    assert any("paused()" in text for text in load(tmp_path).warnings)
    with pytest.warns(SparsecalWarning, match="paused"), Calibrator(model) as resumed:
        resumed.load_state_dict(calibrator.state_dict())


def test_a_loop_that_calls_only_the_parts():
    parts = nn.ModuleList([mlp()])
    with pytest.warns(SparsecalWarning, match="paused"), Calibrator(parts):
        parts.train()[0](X)
        parts.eval()[0](X)


def test_one_kind_of_call_is_not_warned_of():
    model = mlp()
    with warnings.catch_warnings(action="error"):
        with Calibrator(model) as calibrator:
            validate(model)
            calibrator.reset()
            train(model)
            with calibrator.paused():
                validate(model)
        with Calibrator(model):
            validate(model)
            model(X)  # This call has gradients, but is still in eval mode.
