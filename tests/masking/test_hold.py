"""Tests of sparsify(hold=True), whose thresholds follow the training."""

import copy
import gc
import io
import json
import warnings
import weakref

import pytest
import torch
from support import hook_count, masked_by_hand, mlp, padded, tiny, tokens, with_biases
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

from sparsecal import InputError, Plan, SparsecalWarning, calibrate, evaluate, sparsify

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing.* is deprecated")


def train(model, batches, rate=3e-3, optimizer=None):
    """Take an optimizer step for each batch, and return the optimizer."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), rate)
    model.train()
    for batch in batches:
        if isinstance(batch, dict):
            loss = model(**batch).logits.square().mean()
        elif batch.is_floating_point():
            loss = model(batch).square().mean()
        else:
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def sparsities_by_hand(model, plan, batches):
    """Measure each layer's sparsity at the plan's thresholds, with none of sparsecal's hooks."""
    zeros = {}
    with masked_by_hand(model.eval(), plan.thresholds(), zeros=zeros), torch.no_grad():
        for ids in batches:
            model(ids)
    return {name: sum(values) / len(values) for name, values in zeros.items()}


def worst_miss(sparsities, plan):
    """Return the largest difference between a layer's sparsity and its target in the plan."""
    return max(abs(sparsities[entry.layer.name] - entry.sparsity) for entry in plan.rules)


@pytest.mark.parametrize("options", [{}, {"allocate": "sensitivity"}], ids=str)
def test_every_layer_keeps_its_sparsity_where_fixed_masks_drift(options):
    model, held_out = tiny("llama"), tokens(8, size=8, seed=2)
    result = calibrate(model, tokens(8), **options)
    with sparsify(model, result, hold=True) as masks:
        assert masks.achieved_sparsity is None and masks.plan() == result.plan()
        train(model, tokens(120, size=8, seed=3), rate=1e-2)
    sparsities = sparsities_by_hand(model, masks.plan(), held_out)
    assert worst_miss(sparsities, result.plan()) < 0.03
    assert worst_miss(sparsities_by_hand(model, result.plan(), held_out), result.plan()) > 0.1
    assert masks.achieved_sparsity == pytest.approx(0.5, abs=0.02)
    assert hook_count(model) == 0 and not _global_optimizer_post_hooks


@pytest.mark.parametrize("target", [0.1, 0.5, 0.95])
@pytest.mark.parametrize("scale", [0.02, 30])
def test_a_sudden_change_of_scale_is_followed(target, scale):
    model, x = nn.Sequential(nn.Linear(64, 2)), torch.randn(80, 64, 64)
    with sparsify(model, calibrate(model, x[:8], target), hold=True) as masks:
        train(model, x * scale)
    sparsity = ((x * scale).abs() < masks.plan().thresholds()["0"]).float().mean()
    assert sparsity == pytest.approx(target, abs=0.01)


def test_unlike_batches_give_the_pooled_quantile():
    model, x = nn.Sequential(nn.Linear(16, 2)), torch.randn(300, 32, 16)
    x[::10] *= 10
    with sparsify(model, calibrate(model, x[1:9]), hold=True) as masks:
        train(model, x)
    assert (x.abs() < masks.plan().thresholds()["0"]).float().mean() == pytest.approx(0.5, abs=0.02)


def test_a_threshold_of_zero_can_rise():
    model, x = nn.Sequential(nn.Linear(16, 2)), torch.randn(100, 64, 16)
    result = calibrate(model, (x[:9] - 0.5).relu())
    assert result.thresholds() == {"0": 0}
    with sparsify(model, result, hold=True) as masks:
        train(model, x)
    assert masks.achieved_sparsity == pytest.approx(result.achieved_sparsity, abs=0.02)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_masks_as_its_plan_does(family, dtype):
    model, ids = tiny(family).to(dtype), tokens()[0]
    plan = with_biases(calibrate(model, tokens()).plan(clip=True, dense_prefix=2), 0.1)
    with sparsify(model, plan, hold=True) as masks:
        train(model, tokens(4))
        held = model.eval()(ids).logits
    assert masks.plan().thresholds() != plan.thresholds()
    with sparsify(model, Plan.from_dict(json.loads(json.dumps(masks.plan().to_dict())))):
        assert torch.equal(model(ids).logits, held)


@pytest.mark.filterwarnings("ignore:the model has other weights")
def test_routed_experts_are_held():
    model = tiny("mixtral")
    result = calibrate(model, tokens(8, size=8))
    for block in model.model.layers:
        block.post_attention_layernorm.weight.data *= 2
    with sparsify(model, result, hold=True) as masks:
        train(model, tokens(80, size=8, seed=3), rate=0)
    sparsities = evaluate(model, masks.plan(), tokens(4, size=32, seed=2)).layer_sparsity
    assert worst_miss(sparsities, result.plan()) < 0.04


def test_evaluation_calls_move_nothing():
    def thresholds(evaluates):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with sparsify(model, calibrate(model, x), hold=True) as masks:
            for batch in x:
                train(model, [2 * batch], optimizer=optimizer)
                for _ in range(9 if evaluates else 0):
                    with torch.no_grad():
                        model.train()(batch * 100)
                    model.eval()(batch * 100)
        return masks.plan(), masks.achieved_sparsity

    x = torch.randn(5, 32, 16)
    assert thresholds(evaluates=True) == thresholds(evaluates=False)


def test_padding_is_not_counted():
    def thresholds(batch):
        model = tiny("llama")
        with sparsify(model, calibrate(model, tokens()), hold=True) as masks:
            train(model, [batch] * 3, rate=0)
        return masks.plan().thresholds()

    batch = padded([tokens()[0][0], tokens()[0][1, :5]])
    longer = {key: nn.functional.pad(value, (0, 40)) for key, value in batch.items()}
    assert thresholds(longer) == pytest.approx(thresholds(batch), rel=1e-3)


def test_accumulated_batches_move_it_as_one():
    def thresholds(parts):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0)
        with sparsify(model, calibrate(model, x), hold=True) as masks:
            for batch in 3 * x:
                for part in batch.chunk(parts):
                    model(part).sum().backward()
                optimizer.step()
        return masks.plan().thresholds()

    x = torch.randn(4, 32, 16)
    assert thresholds(4) == thresholds(1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_thresholds_of_the_original_call(reentrant):
    def gradients(checkpoints):
        model = tiny("llama", use_cache=False)
        result = calibrate(model, tokens(), 0.3)
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with sparsify(model.train(), result, hold=True) as masks:
            # With no optimizer, the last calls each move the thresholds before any backward.
            losses = [model(ids, labels=ids).loss for ids in tokens(20, length=8, seed=5)]
            for loss in losses:
                loss.backward()
        assert masks.plan() != result.plan()
        return [weight.grad for weight in model.parameters()], masks.plan().thresholds()

    torch.testing.assert_close(gradients(True), gradients(False))


def test_compiling_once_is_enough():
    def run(wrap):
        model = tiny("llama", num_hidden_layers=1, use_cache=False)
        with sparsify(model, calibrate(model, tokens()), hold=True) as masks:
            optimizer = train(wrapped := wrap(model), tokens(2))
            with torch.compiler.set_stance("fail_on_recompile"):
                train(wrapped, tokens(4), optimizer=optimizer)
        return masks.plan().thresholds()

    compiled = run(lambda model: torch.compile(model, backend="aot_eager", fullgraph=True))
    assert compiled == pytest.approx(run(lambda model: model), rel=1e-3)


def test_the_optimizer_carries_the_thresholds_through_a_checkpoint():
    x = torch.randn(12, 32, 16)
    result = calibrate(model := mlp(), x)
    with sparsify(model, result, hold=True) as whole:
        optimizer = train(model, 2 * x[:6])
        torch.save([model.state_dict(), optimizer.state_dict()], saved := io.BytesIO())
        halfway = whole.plan()
        train(model, 2 * x[6:], optimizer=optimizer)
    for target, is_restored in [(0.5, True), (0.8, False)]:
        weights, state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
        with sparsify(model := mlp(), result.with_sparsity(target), hold=True) as resumed:
            optimizer = torch.optim.Adam(model.parameters())
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            assert (resumed.plan() == halfway) == is_restored
            train(model, 2 * x[6:], optimizer=optimizer)
        assert (resumed.plan() == whole.plan()) == is_restored


def lora(model, **options):
    """Add a LoRA adapter to every linear layer."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", **options))


@pytest.mark.parametrize("adapt", [lambda model: model, lora], ids=["whole", "lora"])
def test_trainer_resumes_to_the_same_thresholds(tmp_path, adapt):
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": ids[0], "labels": ids[0]} for ids in tokens(24)]
    result = calibrate(tiny("llama"), tokens())

    def thresholds(resume):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=6,
            learning_rate=0.02,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            save_steps=3,
            eval_strategy="steps",
            eval_steps=2,
            use_cpu=True,
            report_to=[],
        )
        model = adapt(tiny("llama"))
        with sparsify(model, result, hold=True) as masks:
            Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2]).train(resume)
        return masks.plan().thresholds()

    whole = thresholds(None)
    assert whole != result.plan().thresholds()
    assert thresholds(str(tmp_path / "checkpoint-3")) == whole


@pytest.mark.parametrize("options", [{"lora_dropout": 0.1}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("masks_first", [False, True])
def test_the_merged_model_under_the_plan_is_the_model_that_was_trained(options, masks_first):
    model, ids = tiny("llama").double(), tokens()[0]
    result = calibrate(model, tokens())
    if not masks_first:
        model = lora(model, **options)
    with sparsify(model, result, hold=True) as masks:
        model = lora(model, **options) if masks_first else model
        train(model, tokens(5), rate=0.05)
        trained = model.eval()(ids).logits
    merged = model.merge_and_unload()
    with warnings.catch_warnings(action="error"), sparsify(merged, masks.plan()):
        torch.testing.assert_close(merged(ids).logits, trained, atol=1e-4, rtol=0)


def test_what_cannot_be_held_is_refused_or_warned_of():
    model, x = mlp(), torch.randn(3, 32, 16)
    result = calibrate(model, x)
    with pytest.raises(InputError, match="each layer's sparsity"):
        sparsify(model, result.thresholds(), hold=True)
    with pytest.raises(InputError, match="only one"):
        sparsify(model, result, hold=True, kernels=True)
    assert hook_count(model) == 0
    with sparsify(model.eval(), result, hold=True):
        train(mlp(), x)  # Another model's optimizer is ignored.
        model(x).sum().backward()
        with pytest.warns(SparsecalWarning, match=r"model\.train\(\)"):
            torch.optim.SGD(model.parameters()).step()


def test_a_copy_is_dense_and_forgotten_masks_free_their_model():
    model, x = mlp(), torch.randn(3, 32, 16)
    dense = model(x)
    sparsify(model, calibrate(model, x), hold=True)
    assert torch.equal(copy.deepcopy(model)(x), dense)
    train(model, x)
    reference, model, dense = weakref.ref(model), None, None
    gc.collect()
    assert reference() is None
    sparsify(model := mlp(), calibrate(model, x), hold=True).remove()
    assert not _global_optimizer_post_hooks


def test_weights_that_are_loaded_after_training_are_a_warning():
    model = tiny("llama")
    best = copy.deepcopy(model.state_dict())
    with sparsify(model, calibrate(model, tokens()), hold=True) as masks:
        train(model, tokens())
        model.load_state_dict(best)
    with pytest.warns(SparsecalWarning, match="load_best_model_at_end"):
        masks.plan()


def test_gradients_pass_straight_through_the_masks():
    model, x = nn.Sequential(nn.Linear(16, 2)), torch.randn(64, 16, requires_grad=True)
    with sparsify(model, result := calibrate(model, [x]), hold=True):
        model(x).sum().backward()
    masked = x.detach() * (x.abs() >= result.thresholds()["0"])
    torch.testing.assert_close(x.grad, model[0].weight.sum(0).expand_as(x))
    torch.testing.assert_close(model[0].weight.grad, masked.sum(0).expand(2, -1))
