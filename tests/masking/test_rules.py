"""Tests of rules, against masks made by hand from a sort."""

import pickle

import pytest
import torch
from support import hooked, padded, tiny, tokens
from torch.testing import assert_close

import sparsecal
from sparsecal import InputError, rules

IDS = tokens(1, size=2, length=12)[0]

pytestmark = pytest.mark.usefixtures("no_gradients")


def by_sort(x, kept, group):
    """Zero all but the `kept` largest magnitudes in every `group` consecutive inputs."""
    groups = x.unflatten(-1, (-1, group))
    smallest = groups.abs().sort(descending=True).values[..., kept - 1 : kept]
    return (groups * (groups.abs() >= smallest)).flatten(-2)


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (rules.top_k(0.75), lambda size: (size // 4, size)),
        (rules.n_of_m(2, 4), lambda _: (2, 4)),
        (pickle.loads(pickle.dumps(rules.n_of_m(8, 16))), lambda _: (8, 16)),
    ],
)
def test_it_masks_the_chosen_layers_after_the_dense_prefix(rule, shape):
    def mask(name, x):
        is_dense = name == "lm_head" or "k_proj" in name
        return x if is_dense else torch.cat([x[:, :3], by_sort(x[:, 3:], *shape(x.shape[-1]))], 1)

    with hooked(model := tiny("llama"), mask):
        expected = model(IDS).logits
    with sparsecal.sparsify(model, rule, dense_prefix=3, exclude="*k_proj"):
        assert_close(model(IDS).logits, expected)
    assert not model(IDS).logits.allclose(expected)


def test_ties_keep_exactly_the_fraction():
    assert rules.top_k(0.9)(None, torch.ones(3, 10)).sum(1).tolist() == [1] * 3
    assert rules.n_of_m(2, 4)(None, torch.ones(1, 8)).view(2, 4).sum(1).tolist() == [2, 2]


@pytest.mark.parametrize("prefix", [1, "prompt"])
def test_a_rule_that_pools_its_tokens_sees_no_padding(prefix):
    def above_the_mean(layer, x):
        assert x.shape[1:] == (layer.in_features,)
        return x.abs() > x.abs().mean()

    model, row = tiny("llama"), IDS[0, :7]
    batch = {name: value[:1] for name, value in padded([row, IDS[1]]).items()}
    alone, with_padding = (
        sparsecal.evaluate(model, above_the_mean, [inputs], dense_prefix=prefix)
        for inputs in (row[None], batch)
    )
    assert with_padding.kl == pytest.approx(alone.kl, rel=1e-3) and alone.kl > 0


def test_experts_and_the_head_follow_include():
    scores = sparsecal.evaluate(
        tiny("mixtral"), rules.top_k(0.5), tokens(), include=["lm_head", "*.0.*.1.down_proj"]
    )
    assert scores.layer_sparsity == {"model.layers.0.mlp.experts.1.down_proj": 0.5, "lm_head": 0.5}


@pytest.mark.parametrize(
    "use",
    [
        lambda model, rule, _: sparsecal.sparsify(model, rule, kernels=True),
        lambda model, rule, _: sparsecal.sparsify(model, rule, hold=True),
        lambda model, rule, _: sparsecal.sweep(model, rule, [IDS]),
        lambda model, rule, folder: sparsecal.export_hf(model, rule, folder / "out"),
        lambda model, rule, folder: sparsecal.export_onnx(model, rule, IDS, folder / "a.onnx"),
        lambda _, rule, __: sparsecal.load_model(rule),
    ],
)
def test_what_needs_thresholds_refuses_a_rule(use, tmp_path):
    with pytest.raises(InputError, match="a rule has no thresholds"):
        use(tiny("llama"), rules.top_k(0.5), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda: lambda _, x: x.abs(), "boolean tensor"),
        (lambda: lambda _, x: x[:, :1] > 0, "boolean tensor"),
        (lambda: rules.n_of_m(2, 5), "q_proj: its 32 inputs do not split into groups of 5"),
        (lambda: rules.n_of_m(5, 4), "1 <= n <= m"),
        (lambda: rules.top_k(50), "give 0.5"),
    ],
)
def test_a_bad_rule_is_named(rule, cause):
    with pytest.raises(InputError, match=cause):
        sparsecal.evaluate(tiny("llama"), rule(), [IDS])
