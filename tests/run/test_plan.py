"""Tests that a Plan is accepted wherever a result is, and that it survives being stored."""

import dataclasses
import json
import pickle

import pytest
import torch
from support import masked_by_hand, tiny, tokens, with_biases

import sparsecal
from sparsecal import InputError, Plan

OPTIONS = {"dense_prefix": 3, "clip": True, "include": "*.mlp.*", "exclude": ["*.0.*"]}


@pytest.fixture(scope="module")
def model():
    return tiny("llama").requires_grad_(False)


@pytest.fixture(scope="module")
def result(model):
    return sparsecal.calibrate(model, tokens())


def logits(model, source, **options):
    """Return the logits of a fixed batch, with the masks of a result or a plan."""
    with sparsecal.sparsify(model, source, **options):
        return model(tokens(seed=2)[0]).logits


def test_a_plan_masks_the_layers_that_it_chose(model, result):
    plan = result.plan(**OPTIONS | {"clip": False})
    chosen = {name: value for name, value in result.thresholds().items() if "1.mlp" in name}
    assert plan.thresholds() == chosen
    with masked_by_hand(model, chosen, prefix=3):
        expected = model(tokens(seed=2)[0]).logits
    assert torch.equal(logits(model, plan), expected)


def test_a_plan_equals_its_arguments_everywhere(model, result):
    plan, batches = result.plan(**OPTIONS), tokens(seed=2)
    assert torch.equal(logits(model, plan), logits(model, result, **OPTIONS))
    scores = sparsecal.evaluate(model, result, batches, **OPTIONS)
    assert sparsecal.evaluate(model, plan, batches) == scores
    assert sparsecal.sweep(model, plan, batches, [0.5])["kl"].tolist() == [scores.kl]


def test_a_plan_is_frozen_and_survives_json_and_pickle(model, result):
    plan = with_biases(result.plan(**OPTIONS))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.clip = False
    pickled = pickle.dumps(plan)
    assert b"sparsecal._" not in pickled
    for copy in (pickle.loads(pickled), Plan.from_dict(json.loads(json.dumps(plan.to_dict())))):
        assert copy == plan and hash(copy) == hash(plan)
        assert torch.equal(logits(model, copy), logits(model, plan))
        with pytest.raises(InputError, match="needs counts"):
            sparsecal.sweep(model, copy, tokens())


@pytest.mark.parametrize(
    "option", [{"dense_prefix": 1}, {"clip": False}, {"include": "*"}, {"exclude": []}], ids=str
)
def test_an_argument_may_repeat_a_plan_but_not_contradict_it(model, result, option):
    plan = result.plan(**OPTIONS)
    assert torch.equal(logits(model, plan, **OPTIONS), logits(model, plan))
    with pytest.raises(InputError, match=f"{next(iter(option))}=.* contradicts the plan"):
        sparsecal.sparsify(model, plan, **option)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: stored.update(version=4), "upgrade"),
        (lambda stored: stored.pop("layers"), "damaged"),
        (lambda stored: stored.update(dense_prefix=10**20), "dense_prefix"),
        (lambda stored: stored["layers"][0].update(threshold="0.1"), "finite"),
        (lambda stored: stored["layers"][0].update(bias="AAAA"), "damaged one: the bias of"),
        (lambda stored: stored["layers"][0].update(role="Linear"), "is 'Linear', and must be"),
        (lambda stored: stored["layers"][0].pop("role"), "lacks the key 'role'"),
        (lambda stored: stored.update(clip="false"), "clip must be true or false"),
    ],
)
def test_a_damaged_plan_is_refused(result, damage, message):
    stored = result.plan().to_dict()
    damage(stored)
    with pytest.raises(InputError, match=message):
        Plan.from_dict(stored)


def test_a_plan_of_another_shape_is_refused(result):
    with pytest.raises(InputError, match="of another model"):
        sparsecal.sparsify(tiny("llama", intermediate_size=64), result.plan())
