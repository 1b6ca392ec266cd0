"""Tests that a loaded model keeps its sparsity through copying, saving and training."""

import copy
import io
import pickletools
import re
import zipfile
from dataclasses import replace

import pytest
import torch
import transformers
from decoding import step_by_step
from support import masked_by_hand, tiny, tokens
from torch.testing import assert_close

import sparsecal
from sparsecal import InputError, SparsecalWarning, load_model, sparsify
from sparsecal._hf.serialization.sparse_model import plan_in
from sparsecal.hf import SparsecalConfig

IDS = tokens(1, size=1, length=12)[0]
CLOSE = {"rtol": 1e-4, "atol": 2e-3}

pytestmark = pytest.mark.filterwarnings("error::sparsecal.SparsecalWarning", "ignore:no tokenizer")


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


@torch.no_grad()
def decoded(model, fused=True):
    """Decode token by token, assert whether the fused step ran, and return the logits."""
    return step_by_step(model.eval(), IDS, fused=fused)[0]


def pickled(model):
    """Pickle and unpickle a model, and assert that the pickle names only `sparsecal.hf`."""
    torch.save(model, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = (text for op, text, _ in pickletools.genops(data) if op.name == "GLOBAL")
    assert {name.split()[0] for name in names if name.startswith("sparsecal")} == {"sparsecal.hf"}
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def step(model, optimizer):
    """Take one training step."""
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("weights", [None, "int4+4"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_sparse_fast_and_on_its_own(exported, weights, duplicate, tmp_path):
    loaded = load_model(exported(weights), device="cpu")
    expected, x = decoded(loaded), torch.randn(3, 32)
    other, inner = duplicate(duplicate(loaded)), loaded.model.layers[0].mlp(x)
    loaded.model.layers[0].mlp.up_proj.input_mask.thresholds.zero_()
    assert_close(other.model.layers[0].mlp(x), inner, **CLOSE)
    assert torch.equal(decoded(other), expected) and not torch.equal(decoded(loaded), expected)
    transformers.PreTrainedModel.save_pretrained(other, tmp_path / "saved")
    assert torch.equal(decoded(load_model(tmp_path / "saved", device="cpu")), expected)


@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_a_copy_of_another_family_keeps_its_masks(family, tmp_path):
    result = sparsecal.calibrate(model := tiny(family), tokens(8))
    other = pickled(load_model(sparsecal.export_hf(model, result, tmp_path), device="cpu"))
    with sparsify(model, result):
        assert_close(logits(other), logits(model), **CLOSE)


def test_a_copy_that_is_entered_inside_keeps_its_dense_prefix(exported):
    loaded = load_model(exported(), device="cpu")
    assert_close(copy.deepcopy(loaded).model(IDS)[0], loaded.model(IDS)[0], **CLOSE)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_sets_the_thresholds_and_a_dense_state_leaves_them(model, assign, tmp_path):
    result = sparsecal.calibrate(model, tokens())
    low, high = (
        load_model(sparsecal.export_hf(model, result.with_sparsity(s), tmp_path / str(s)))
        for s in (0.2, 0.6)
    )
    assert not torch.equal(decoded(low), decoded(high))
    low.load_state_dict(copy.deepcopy(high.state_dict()), assign=assign)
    # `assign` unties the weights.
    low.tie_weights()
    assert torch.equal(decoded(low), decoded(high))
    low.load_state_dict(model.state_dict())
    assert torch.equal(decoded(low), decoded(high))


def test_no_cast_changes_a_threshold_or_a_bias(exported, plan):
    loaded = load_model(exported(), device="cpu")
    assert plan_in(loaded.half().type(torch.bfloat16).float()).rules == plan.rules


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_that_is_cast_keeps_its_thresholds(exported, plan, assign, tmp_path):
    loaded = load_model(exported(), device="cpu")
    state = {name: tensor.bfloat16() for name, tensor in loaded.state_dict().items()}
    loaded.load_state_dict(state, assign=assign)
    loaded.save_pretrained(tmp_path / "cast", state_dict=state)
    assert plan_in(loaded).rules == plan_in(load_model(tmp_path / "cast")).rules == plan.rules


def test_a_loader_that_gives_every_module_the_whole_state_keeps_its_weights(exported):
    loaded, name = load_model(exported(), device="cpu"), "model.layers.0.mlp.up_proj.input_mask"
    before = dict(state := loaded.state_dict())
    loaded.get_submodule(name)._load_from_state_dict(state, f"{name}.", {}, True, [], [], [])
    assert_close(dict(state), before, rtol=0, atol=0)


def test_an_averaged_state_leaves_the_thresholds_and_a_partial_one_is_refused(exported, plan):
    state = (loaded := load_model(exported(), device="cpu")).state_dict()
    with pytest.warns(SparsecalWarning, match="spoilt"):
        loaded.load_state_dict({name: sum([tensor] * 3) / 3 for name, tensor in state.items()})
    assert plan_in(loaded).rules == plan.rules
    with pytest.raises(RuntimeError, match=r"Missing key.*down_proj\.input_mask"):
        loaded.load_state_dict({k: v for k, v in state.items() if "down_proj.input" not in k})


def test_a_model_that_is_made_shallower_is_saved(exported, tmp_path):
    loaded = load_model(exported("int8"), device="cpu")
    del loaded.model.layers[1]
    loaded.config.num_hidden_layers = 1
    loaded.save_pretrained(tmp_path / "shallow")
    assert torch.equal(decoded(load_model(tmp_path / "shallow")), decoded(loaded))


def test_quantization_config_none_changes_nothing(exported):
    folder = exported("int8")
    expected = logits(load_model(folder))
    options = {"quantization_config": None, "trust_remote_code": False}
    with pytest.raises(Exception, match="install sparsecal"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    config = SparsecalConfig.from_pretrained(folder, quantization_config=None)
    assert torch.equal(
        logits(transformers.LlamaForCausalLM.from_pretrained(folder, config=config)), expected
    )


def test_a_block_gives_the_models_own_masks_back(exported, model, tmp_path):
    loaded, thresholds = load_model(exported(), device="cpu"), {"model.layers.1.mlp.up_proj": 0.9}
    before = decoded(loaded)
    with sparsify(loaded, thresholds), masked_by_hand(model, thresholds):
        loaded.save_pretrained(tmp_path / "inside")
        for sparse in (loaded, load_model(tmp_path / "inside")):
            assert_close(logits(sparse), logits(model), **CLOSE)
    assert torch.equal(decoded(loaded), before)
    with pytest.raises(InputError, match="whole model"):
        sparsify(loaded.model, {"layers.1.mlp.up_proj": 0.9})
    with pytest.raises(InputError, match="load its checkpoint"):
        sparsecal.evaluate(copy.deepcopy(loaded), thresholds, [IDS])


def test_a_calibrator_sees_the_inputs_before_the_mask(exported, model):
    first = "model.layers.0.self_attn.q_proj"
    results = (sparsecal.calibrate(m, [IDS], 0.1) for m in (load_model(exported()), model))
    assert len({result.thresholds()[first] for result in results}) == 1


def test_a_compiled_model_is_masked(exported):
    loaded = load_model(exported(), device="cpu")
    with torch.no_grad():
        compiled = torch.compile(loaded, backend="eager", fullgraph=True)
        assert_close(compiled(IDS, use_cache=False).logits, logits(loaded), **CLOSE)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_it_loads_and_is_copied_in_inference_mode(exported, weights):
    expected = decoded(load_model(folder := exported(weights), device="cpu"))
    with torch.inference_mode():
        other = copy.deepcopy(loaded := load_model(folder, device="cpu"))
        assert torch.equal(decoded(loaded), expected)
    assert torch.equal(decoded(other), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(exported, reentrant):
    plain = load_model(exported(), device="cpu").train()
    (other := copy.deepcopy(plain)).gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, other):
        model(IDS, labels=IDS, use_cache=False).loss.backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in (plain, other)))
    other.zero_grad()
    decoded(other, fused=True)


def test_a_larger_vocabulary_is_saved_and_the_config_loads_another_model(exported, tmp_path):
    decoded(loaded := load_model(exported(), device="cpu"))
    loaded.resize_token_embeddings(320, mean_resizing=False)
    loaded.save_pretrained(tmp_path / "wider")
    again = type(loaded).from_pretrained(tmp_path / "wider", config=loaded.config)
    assert torch.equal(decoded(pickled(again)), decoded(loaded))


def test_a_model_that_holds_a_loaded_one_can_be_masked(exported):
    inner = load_model(exported(), device="cpu")
    before, outer = (
        logits(inner),
        torch.nn.ModuleDict({"inner": inner, "top": torch.nn.Linear(2, 2)}),
    )
    with sparsify(outer, {"inner.model.layers.0.mlp.up_proj": 0.5, "top": 9.0}):
        assert plan_in(inner).thresholds() == {"model.layers.0.mlp.up_proj": 0.5}
        assert torch.equal(outer["top"](torch.ones(2)), outer["top"].bias)
    assert torch.equal(logits(inner), before)


def test_held_thresholds_stay_and_are_saved(exported, plan, tmp_path):
    loaded = load_model(exported(), device="cpu")
    optimizer = torch.optim.SGD(loaded.parameters(), 1e-2)
    with sparsify(loaded.train(), plan, hold=True) as masks:
        step(loaded, optimizer)
    loaded.save_pretrained(tmp_path / "tuned")
    assert plan_in(load_model(tmp_path / "tuned")).rules == masks.plan().rules != plan.rules
    assert_close(decoded(loaded), logits(loaded)[0, 2:], **CLOSE)


@pytest.mark.parametrize(
    "when", ["before the forward call", "before backward", "before the step", "in a copy"]
)
def test_a_fused_optimizer_meets_weights_in_the_layout_of_its_moments(exported, model, plan, when):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    folder = exported()
    with sparsify(model, plan):
        step(model, optimizer)
        loaded = load_model(folder, device="cpu")
        loaded.load_state_dict(model.state_dict())
        state = copy.deepcopy(optimizer.state_dict())
        step(model, optimizer)
    if when in ("before the forward call", "in a copy"):
        logits(loaded)
    loaded = copy.deepcopy(loaded) if when == "in a copy" else loaded
    (optimizer := torch.optim.AdamW(loaded.parameters(), 1e-2, fused=True)).load_state_dict(state)
    loss = loaded(IDS, labels=IDS).loss
    if when == "before backward":
        logits(loaded)
    loss.backward()
    if when == "before the step":
        logits(loaded)
    optimizer.step()
    assert_close(list(loaded.parameters()), list(model.parameters()), rtol=1e-3, atol=1e-4)


def trainer_for(model, folder, **options):
    rows = [{"input_ids": ids[0], "labels": ids[0]} for ids in tokens(8)]
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.02} | options
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, use_cpu=True, report_to=[], **options
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])


@pytest.mark.parametrize("only_model", [False, True])
def test_trainers_checkpoints_carry_the_thresholds(exported, plan, only_model, tmp_path):
    folder, best = exported(), {"eval_strategy": "steps", "eval_steps": 2}
    # The highest loss counts as the best, so that the best checkpoint is not the last one.
    best |= {"load_best_model_at_end": True, "greater_is_better": True}
    with sparsify(loaded := load_model(folder), plan, hold=True) as masks:
        (trainer := trainer_for(loaded, tmp_path, save_only_model=only_model, **best)).train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    saved = load_model(tmp_path / "checkpoint-2")
    assert masks.plan().rules == plan_in(saved).rules == plan_in(loaded).rules != plan.rules
    assert torch.equal(logits(loaded), logits(saved))
    with sparsify(resumed := load_model(folder), plan, hold=True) as masks:
        first = []
        resumed.register_forward_pre_hook(lambda *_: first.append(masks.plan().rules))
        trainer_for(resumed, tmp_path / "again").train(str(tmp_path / "checkpoint-2"))
    assert first[0] == plan_in(saved).rules


def test_resuming_with_no_thresholds_warns(model, plan, tmp_path):
    with sparsify(model, plan, hold=True):
        trainer_for(model, tmp_path, save_only_model=True, max_steps=2).train()
    with (
        pytest.warns(SparsecalWarning, match="other weights|without their held") as caught,
        sparsify(model, plan, hold=True),
    ):
        trainer_for(model, tmp_path).train(str(tmp_path / "checkpoint-2"))
    assert any(re.search("save_only_model", str(warning.message)) for warning in caught)


@pytest.mark.parametrize(
    "more",
    [
        {"modules_to_save": ["down_proj", "input_layernorm", "post_attention_layernorm"]},
        {"use_dora": True},
    ],
    ids=["copies", "dora"],
)
def test_lora_wraps_a_masked_layer_and_merges_into_it(exported, plan, more, tmp_path):
    import peft

    if "use_dora" in more:
        # DoRA rescales a learned bias too, but only until it is merged.
        plan = replace(plan, rules=tuple(replace(rule, packed_bias=None) for rule in plan.rules))
    options = peft.LoraConfig(target_modules=["q_proj", "up_proj"], **more)
    wrapped = peft.get_peft_model(loaded := load_model(exported(), device="cpu"), options)
    assert_close(logits(wrapped), logits(load_model(loaded.name_or_path)), **CLOSE)
    with sparsify(wrapped.train(), plan, hold=True) as masks:
        step(wrapped, torch.optim.SGD(wrapped.parameters(), 0.1))
        expected = logits(wrapped)
    wrapped.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = load_model(tmp_path / "merged", device="cpu")
    assert plan_in(merged).rules == masks.plan().rules
    assert_close(logits(merged), expected, **CLOSE)


@pytest.fixture
def one_rank(tmp_path):
    """Yield the device mesh of a process group that has only this process."""
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*single process")
def test_fsdp2_and_distributed_checkpoints(exported, plan, one_rank, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    folder = exported()
    plain, sharded, resumed = (load_model(folder, device="cpu") for _ in range(3))
    for model in (sharded, resumed):
        decoded(model)
        for part in (*model.train().model.layers, model):
            fully_shard(part, mesh=one_rank)
    for model in (plain, sharded):
        optimizer = torch.optim.SGD(model.parameters(), 1e-2)
        with sparsify(model, plan, hold=True):
            for _ in range(2):
                step(model.train(), optimizer)
                logits(model)
    checkpoint.save(get_model_state_dict(sharded), checkpoint_id=tmp_path / "state")
    checkpoint.load(state := get_model_state_dict(resumed), checkpoint_id=tmp_path / "state")
    set_model_state_dict(resumed, state)
    for model in (sharded, resumed):
        assert_close(logits(model), logits(plain), **CLOSE)
