"""Tests the later stages of `calibrate`: refining, allocation by sensitivity and learned biases."""

import pytest
import torch
from support import by_sort, masked_by_hand, mlp, tiny, tokens
from torch import nn

from sparsecal import InputError, SparsecalWarning, calibrate, evaluate, load, sparsify


def test_refining_lands_on_the_target_and_keeps_the_dense_max():
    model, batches = tiny("llama", num_hidden_layers=3), tokens(6, 4)
    plain, refined = (calibrate(model, batches, 0.7, refine=flag) for flag in (False, True))
    errors = [abs(evaluate(model, result, batches).sparsity - 0.7) for result in (plain, refined)]
    assert errors[1] < 0.005 < errors[0]
    assert all(refined.max_values()[name] >= top for name, top in plain.max_values().items())


def test_refined_thresholds_are_quantiles_of_what_the_masks_let_through():
    model, x = mlp(), torch.randn(200, 16)
    result = calibrate(model, [x], refine=True, exact=True)
    first = calibrate(model, [x]).thresholds()["0"]
    hidden = model[1](model[0](x * (x.abs() >= first)))
    assert result.thresholds() == {"0": by_sort(x, 0.5), "2": by_sort(hidden, 0.5)}


class Branches(nn.Module):
    """Three layers on one input. The output needs the first most, and the third not at all."""

    def __init__(self):
        super().__init__()
        self.vital, self.minor, self.unused = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        self.unused(x)
        return self.vital(x) + 0.25 * self.minor(x)


def test_on_independent_inputs_sensitivity_is_each_layers_own_squared_gradient():
    model, x = Branches(), torch.randn(2000, 16)
    with pytest.warns(SparsecalWarning, match="no usable gradient reached unused"):
        result = calibrate(model, [x], allocate="sensitivity", loss=lambda y, batch: y.sum())
    frame = result.to_frame()
    gradients = model.vital.weight.sum(0), 0.25 * model.minor.weight.sum(0)
    expected = (gradients[0].square().mean() / gradients[1].square().mean()).item()
    ratio = frame.loc["vital", "sensitivity"] / frame.loc["minor", "sensitivity"]
    assert ratio == pytest.approx(expected, rel=0.15)
    assert frame.loc["minor", "threshold"] / frame.loc["vital", "threshold"] == pytest.approx(
        ratio**0.5, rel=0.02
    )
    assert result.achieved_sparsity == pytest.approx(0.5, abs=0.003)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_allocation_loses_less_and_answers_other_targets(device, family, tmp_path):
    model, batches, held_out = tiny(family).to(device), tokens(8, 4), tokens(4, 4, seed=2)
    state = torch.get_rng_state()
    result = calibrate(model, batches, allocate="sensitivity", output=tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    allocated = evaluate(model, result, held_out)
    assert allocated.sparsity == pytest.approx(0.5, abs=0.01)
    assert allocated.kl < evaluate(model, calibrate(model, batches, refine=True), held_out).kl
    other = load(tmp_path).with_sparsity(0.3)
    assert other.thresholds() == result.thresholds(0.3)
    assert other.achieved_sparsity == pytest.approx(0.3, abs=0.002)
    assert any("behind the masks for 0.5" in text for text in other.warnings)


def test_a_data_loaders_labels_reach_the_loss_even_in_inference_mode():
    data = torch.utils.data.TensorDataset(torch.randn(64, 16), torch.randint(8, (64,)))
    model, loader = mlp(), torch.utils.data.DataLoader(data, 16)
    with torch.inference_mode():
        result = calibrate(
            model,
            loader,
            allocate="sensitivity",
            loss=lambda output, batch: nn.functional.cross_entropy(output, batch[1]),
        )
    assert result.to_frame()["sensitivity"].gt(0).all()


def test_a_learned_bias_lowers_the_error_and_is_stored(device, tmp_path):
    model, batches = mlp().to(device), list(torch.rand(4, 100, 16, device=device))
    held_out = [torch.rand(400, 16, device=device)]
    result = calibrate(model, batches, correct=True, output=tmp_path)
    with_bias, without = (evaluate(model, r, held_out) for r in (tmp_path, result.thresholds()))
    assert with_bias.output_error < 0.9 * without.output_error
    assert with_bias.sparsity == pytest.approx(0.5, abs=0.02)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_learned_bias_spares_the_dense_prefix(family):
    model, ids = tiny(family, num_hidden_layers=1), tokens()[0]
    result, dense = calibrate(model, tokens(), correct=True), model(ids).logits
    with sparsify(model, result):
        corrected = model(ids).logits
    with masked_by_hand(model, result.thresholds()):
        assert not torch.allclose(model(ids).logits, corrected)
    torch.testing.assert_close(corrected[:, 0], dense[:, 0])
    assert evaluate(model, result, [ids]).kl < evaluate(model, result.thresholds(), [ids]).kl


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allocate": "sensitivity"}, "needs loss="),
        ({"allocate": "sensitivity", "loss": lambda y, _: y}, "scalar"),
        ({"allocate": "greedy"}, "'uniform' or 'sensitivity'"),
        ({"loss": lambda y, _: y.sum()}, "only by allocate"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(InputError, match=message):
        calibrate(mlp(), [torch.randn(9, 16)], **options)


def test_gradients_are_refused_under_the_first_version_of_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel

    class Wrapper(FullyShardedDataParallel):  # The real one needs ranks and an accelerator.
        def __init__(self, module):
            torch.nn.Module.__init__(self)
            self._fsdp_wrapped_module, self.training_state = module, None

    with pytest.raises(InputError, match="FSDP"):
        calibrate(Wrapper(tiny("llama")), tokens(), allocate="sensitivity")
