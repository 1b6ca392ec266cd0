"""Tests what calibration measures, and that measuring changes nothing in the model."""

import json
import math

import numpy as np
import pytest
import torch
from support import by_sort, counts, hook_count, inputs_of, is_lower_edge, mlp, tiny, tokens
from torch import nn

import sparsecal
from sparsecal import Calibrator, InputError, SparsecalWarning, calibrate


def one_layer(in_features=8):
    return nn.Sequential(nn.Linear(in_features, 2))


@pytest.mark.parametrize("sparsity", [0, 0.3, 0.5, 0.9])
def test_one_sweep_gives_a_bins_lower_edge_and_exact_equals_a_sort(device, sparsity):
    model, batches = mlp().to(device), list(torch.randn(3, 50, 16, device=device))
    quick, exact = (calibrate(model, batches, sparsity, exact=flag) for flag in (False, True))
    for name, values in inputs_of(model, batches).items():
        assert exact.thresholds()[name] == by_sort(values, sparsity)
        assert is_lower_edge(quick.thresholds()[name], by_sort(values, sparsity))
        assert is_lower_edge(exact.thresholds(0.7)[name], by_sort(values, 0.7))
        assert quick.max_values()[name] == values.abs().max().item()


def test_exact_takes_a_generator_and_fp64():
    x = torch.randn(4, 30, 8, dtype=torch.float64)
    result = calibrate(one_layer().double(), (batch for batch in x), exact=True)
    assert result.thresholds() == {"0": by_sort(x, 0.5)}


def test_exact_refuses_inputs_that_change_between_sweeps():
    class Noise:
        def __iter__(self):
            return iter(torch.randn(2, 5000, 8))

    with pytest.raises(InputError, match="same inputs in every sweep"):
        calibrate(one_layer(), Noise(), exact=True)


def test_batches_are_pooled_not_averaged():
    batches = [*torch.randn(90, 10, 8), *torch.randn(10, 10, 8) * 10]
    for order in (batches, batches[::-1]):
        assert calibrate(one_layer(), order, 0.9, exact=True).thresholds() == {
            "0": by_sort(torch.stack(batches), 0.9)
        }


def test_non_negative_inputs_meet_the_target():
    result = calibrate(one_layer(), [torch.rand(4000, 8)])
    assert result.achieved_sparsity == pytest.approx(0.5, abs=0.003)


def test_ties_are_reported():
    x = torch.rand(100, 10) + 1
    x[:80] = 0
    result = calibrate(one_layer(10), [x])
    assert (result.thresholds(), result.achieved_sparsity) == ({"0": 0.0}, 0.8)
    assert not any("ties" in text for text in result.warnings)  # Those zeros are the model's own.
    x[:80] = 1
    assert any("ties" in text for text in calibrate(one_layer(10), [x]).warnings)


def test_non_finite_values_are_counted_apart_and_the_json_stays_strict(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2))
    with pytest.warns(SparsecalWarning) as caught:
        result = calibrate(model, [torch.tensor([math.nan, -math.inf, 2, -3])], output=tmp_path)
    assert any("non-finite" in str(w.message) and str(w.message).endswith("0, 1") for w in caught)
    frame = result.to_frame()
    assert frame[["count", "nonfinite"]].to_numpy().tolist() == [[2, 2], [0, 2]]
    assert frame.loc["1", "reason"] == "every input was NaN or infinite"
    for name in ("thresholds.json", "max_values.json"):
        assert json.loads((tmp_path / name).read_text(), parse_constant=pytest.fail) == {"0": 3}


def test_any_shape_counts_as_its_flattened_values():
    model = one_layer()
    inputs = [torch.randn(*shape, 8) for shape in [(), (3,), (0,), (2, 3), (2, 1, 3, 2)]]
    inputs += [torch.randn(8, 5).T, torch.randn(1, 8).expand(4, 8)]
    pieces = [torch.randn(2, 8), torch.randn(5, 8)]
    with Calibrator(model) as calibrator:
        for x in inputs:
            model(x)
        model[0](input=inputs[1])
        for layout in (torch.strided, torch.jagged):
            model(torch.nested.nested_tensor(pieces, layout=layout))
    values = torch.cat([x.flatten() for x in [*inputs, inputs[1], *pieces, *pieces]])
    assert counts(calibrator.result()) == {"0": len(values)}
    assert is_lower_edge(calibrator.result().thresholds()["0"], by_sort(values, 0.5))


def test_autocast_and_a_layer_fed_three_dtypes():
    model = one_layer()
    inputs = [torch.randn(50, 8).to(dtype) for dtype in (torch.float, torch.half, torch.bfloat16)]
    with torch.autocast("cpu", torch.bfloat16):
        result = calibrate(model, inputs, exact=True)
    assert result.thresholds() == {"0": by_sort(torch.cat([x.float() for x in inputs]), 0.5)}


def test_no_forward_call_says_so_and_writes_nothing(tmp_path):
    with pytest.warns(SparsecalWarning, match="no forward pass"):
        with Calibrator(mlp(), output=tmp_path) as calibrator:
            pass
        assert calibrator.result().thresholds() == {}
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="no batches"):
        calibrate(mlp(), [])


class Named(nn.Module):
    """A model whose modules' names and types could mislead the search for linear layers."""

    class Copy(nn.Module):
        def forward(self, x):
            return x.clone()

    class Subclass(nn.Linear):
        pass

    def __init__(self):
        super().__init__()
        self.linear_copy, self.copy_gate = self.Copy(), self.Subclass(8, 8)
        self.Raster_0, self.module = nn.Linear(8, 8), nn.Linear(8, 8)
        self.alias = self.module

    def forward(self, x):
        return self.alias(self.module(self.Raster_0(self.copy_gate(self.linear_copy(x)))))


def test_layers_are_chosen_by_type_and_pooled_under_one_name():
    result = calibrate(Named(), [torch.randn(5, 8)])
    assert counts(result) == {"copy_gate": 40, "Raster_0": 0, "module": 80}
    assert result.to_frame().loc["Raster_0", "status"] == "skipped"
    assert result.coverage == pytest.approx(2 / 3)


def test_globs():
    def measured(**globs):
        return list(calibrate(Named(), [torch.randn(5, 8)], **globs).thresholds())

    assert measured(include="*") == ["copy_gate", "module"]
    assert measured(include=["Raster*", "m*"]) == ["Raster_0", "module"]
    assert measured(exclude="copy*") == ["module"]
    with pytest.warns(SparsecalWarning, match="'typo' matches no linear layer"):
        assert measured(exclude="typo") == ["copy_gate", "module"]


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_no_output_gradient_or_random_state_changes(family):
    model, ids = tiny(family, attention_dropout=0.1).train(), tokens()[0]

    def step():
        torch.manual_seed(5)
        model.zero_grad()
        output = model(ids, labels=ids)
        output.loss.backward()
        return [output.logits, torch.get_rng_state(), *(p.grad for p in model.parameters())]

    expected, hooks = step(), hook_count(model)
    with Calibrator(model):
        assert all(map(torch.equal, step(), expected))
    assert hook_count(model) == hooks


def test_calibrate_leaves_each_module_in_its_mode():
    model = nn.Sequential(nn.Dropout(0.9), nn.Linear(8, 2).eval())
    x = torch.randn(50, 8)
    assert calibrate(model, [x], exact=True).thresholds() == {"1": by_sort(x, 0.5)}
    assert [module.training for module in model.modules()] == [True, True, False]


@pytest.mark.parametrize("sparsity", [50, 1, -0.1, math.nan, None, "half"])
def test_a_bad_sparsity_is_refused(sparsity):
    with pytest.raises(InputError, match="sparsity must be"):
        Calibrator(mlp(), sparsity)


def test_a_numpy_sparsity_keeps_its_digits():
    x = torch.arange(1.0, 101).view(-1, 4)
    assert calibrate(one_layer(4), [x], np.float32(0.7), exact=True).thresholds() == {"0": 71}


def test_a_model_with_nothing_to_measure_is_refused():
    with pytest.raises(InputError, match="no linear layer"):
        Calibrator(nn.Conv2d(1, 1, 1))


def test_every_public_name_resolves():
    assert all(getattr(sparsecal, name).__doc__ for name in sparsecal.__all__)
