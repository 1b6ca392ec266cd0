"""Tests of `firing_rates` and of its plot."""

import pytest
import torch
from support import hook_count, inputs_of, linears, masked_by_hand, padded, tiny, tokens
from torch.testing import assert_close

import sparsecal
from sparsecal import InputError, plots


def test_rates_equal_those_behind_masks_made_by_hand():
    model, batches = tiny("llama"), tokens()
    result = sparsecal.calibrate(model, tokens(seed=2))
    with masked_by_hand(model, result.thresholds()):
        seen = inputs_of(model, batches)
    expected = {
        name: (seen[name].view(-1, 24, layer.in_features)[:, 1:] != 0).float().mean((0, 1))
        for name, layer in linears(model).items()
        if name != "lm_head"
    }
    assert_close(sparsecal.firing_rates(model, result, iter(batches)), expected)
    assert hook_count(model) == 0


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "bart"])
def test_their_mean_is_what_evaluate_finds_under_padding(family):
    model = tiny(family)
    batches = [padded([torch.arange(3, 30), torch.arange(40, 50)])]
    result = sparsecal.calibrate(model, tokens())
    rates = sparsecal.firing_rates(model, result, batches)
    expected = sparsecal.evaluate(model, result, batches).layer_sparsity
    assert {name: 1 - rate.mean().item() for name, rate in rates.items()} == pytest.approx(
        expected, abs=1e-6
    )


def test_batches_with_no_masked_token_are_refused():
    model = tiny("llama")
    result = sparsecal.calibrate(model, tokens())
    for batches in ([], tokens(length=1)):
        with pytest.raises(InputError, match="no token"):
            sparsecal.firing_rates(model, result, batches)


def test_the_plot_shows_the_channels_that_are_never_and_always_kept():
    rates = {f"blocks.{i}.fc": torch.tensor([0, 0, 1e-9, 0.3, 0.99, 1, 1, 1]) for i in range(30)}
    ax = plots.firing(rates)
    widths = {bars.get_label(): [bar.get_width() for bar in bars] for bars in ax.containers}
    assert (widths["never"], widths["always"], widths["over 90%"]) == ([2 / 8], [3 / 8], [1 / 8])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["fc"]
    assert len(plots.firing(rates, "blocks.1?.*").get_yticklabels()) == 10
