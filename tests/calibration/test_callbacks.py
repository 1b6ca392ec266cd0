"""Tests the callbacks for transformers' Trainer and for Lightning's."""

import importlib

import pandas as pd
import pytest
import torch
from support import assert_same, counts, hook_count, mlp, tiny, tokens

import sparsecal
from sparsecal import calibrate, load

pytestmark = pytest.mark.filterwarnings(
    # None of these trainings should give sparsecal a reason to warn.
    "error::sparsecal.SparsecalWarning",
    # Lightning gives these warnings about the tests' small setups, and about its own use of torch.
    "ignore:You defined a `validation_step` but have no `val_dataloader`",
    "ignore:.*does not have many workers",
    "ignore:The dirpath has changed",
    "ignore:Checkpoint directory .* exists and is not empty",
    r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated",
)
ROWS = list(torch.randn(12, 30, 16, generator=torch.Generator().manual_seed(0)))
METRIC_NAMES = {"median_threshold", "max_value", "nonfinite", "achieved_sparsity", "drift"}


def lightning_parts(package, folder, epochs, devices=1, **options):
    """Return a Lightning trainer, a module whose weights never move, and the trainer's callback."""
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            return self.net(x)

        def training_step(self, x):
            return self.net(x).square().mean()

        def validation_step(self, x):
            self(100 * x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    callback = sparsecal.LightningCallback(output=folder / "run", **options)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        log_every_n_steps=3,
        logger=lightning.loggers.CSVLogger(folder),
        callbacks=[callback],
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    return trainer, Module(), callback


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def thresholds(result):
    return list(result.thresholds().values())


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_counts_training_batches_logs_and_resumes(package, tmp_path):
    trainer, module, callback = lightning_parts(package, tmp_path, 1, per_layer=True)
    trainer.fit(module, loader(ROWS), loader(ROWS))
    assert hook_count(module) == 0
    assert_same(callback.result(), calibrate(module, ROWS))
    logged = pd.read_csv(f"{trainer.logger.log_dir}/metrics.csv")
    assert {f"sparsecal/{name}" for name in METRIC_NAMES} < set(logged) and len(logged) == 2
    assert logged["sparsecal/threshold/net.0"].iloc[-1] == thresholds(callback.result())[0]

    checkpoint = trainer.checkpoint_callback.best_model_path
    trainer, module, callback = lightning_parts(package, tmp_path, 2)
    trainer.fit(module, loader(ROWS), loader(ROWS), ckpt_path=checkpoint)
    assert_same(load(tmp_path / "run"), calibrate(module, ROWS * 2))
    steps = set(load(tmp_path / "run").history()["step"])
    assert 6 in steps and max(steps) == trainer.global_step == 12

    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, loader(ROWS))
    assert counts(callback.result()) == counts(calibrate(module, ROWS * 3))


def test_lightning_keeps_a_window_and_removes_its_hooks_after_an_error(tmp_path):
    trainer, module, _ = lightning_parts("lightning.pytorch", tmp_path, 1, recent=4)
    with pytest.raises(RuntimeError):
        trainer.fit(module, loader([*ROWS, torch.randn(0, 3)]))
    assert hook_count(module) == 0
    assert_same(load(tmp_path / "run"), calibrate(module, ROWS[-4:]))


def test_transformers_logs_the_same_names_at_the_optimizers_steps(tmp_path):
    from transformers import Trainer, TrainingArguments

    def train(resume=None):
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
        arguments = TrainingArguments(
            tmp_path, max_steps=4, logging_steps=2, save_steps=3, use_cpu=True, **sizes
        )
        trainer = Trainer(tiny("llama"), arguments, train_dataset=rows)
        options = {"output": tmp_path / "run", "recent": 8, "per_layer": True}
        trainer.add_callback(callback := sparsecal.CalibrationCallback(trainer, **options))
        trainer.train(resume)
        return trainer, callback.result()

    rows = [{"input_ids": ids[0], "labels": ids[0]} for ids in tokens(12)]
    trainer, whole = train()
    logged = [row for row in trainer.state.log_history if "sparsecal/drift" in row]
    assert [row["step"] for row in logged] == [2, 4]
    assert {f"sparsecal/{name}" for name in {*METRIC_NAMES, "max_value/lm_head"}} < set(logged[0])
    assert load(tmp_path / "run").history()["step"].max() == 4
    assert counts(whole)["lm_head"] == 8 * 24 * 32
    assert train(str(tmp_path / "checkpoint-3"))[1].thresholds() == whole.thresholds()


def transformers_trainer(folder, model, trainer_class=None, callbacks=(), **options):
    """Return a Trainer that by default takes four steps, of two sequences each."""
    from transformers import Trainer, TrainingArguments

    options = {"max_steps": 4, "per_device_train_batch_size": 2, "save_strategy": "no"} | options
    arguments = TrainingArguments(folder, use_cpu=True, **options)
    rows = [{"input_ids": ids[0], "labels": ids[0]} for ids in tokens(16)]
    return (trainer_class or Trainer)(model, arguments, train_dataset=rows, callbacks=[*callbacks])


def sequences_counted(result):
    """Return how many sequences of 24 tokens a tiny Llama's result has counted."""
    return counts(result)["model.layers.0.mlp.up_proj"] / (24 * 32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_reference_call_and_another_callbacks_samples_are_not_counted(reentrant, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer, TrainerCallback

    class WithReference(Trainer):
        def compute_loss(self, model, inputs, **options):
            with torch.no_grad(), model.disable_adapter():  # DPO's trainer does this.
                model(**inputs)
            return super().compute_loss(model, inputs, **options)

    class Samples(TrainerCallback):
        def on_substep_end(self, *_, **__):
            model.generate(tokens()[0], max_new_tokens=3)

        def on_step_end(self, *_, **__):
            model(tokens()[0])  # This call leaves gradients on.

    model = get_peft_model(tiny("llama"), LoraConfig(target_modules=["q_proj"], lora_dropout=0.1))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    options = {"gradient_accumulation_steps": 2}
    trainer = transformers_trainer(tmp_path, model, WithReference, [Samples()], **options)
    trainer.add_callback(callback := sparsecal.CalibrationCallback(trainer))
    trainer.train()
    assert sequences_counted(callback.result()) == 16
    assert not any("pooled" in text or "dropout" in text for text in callback.result().warnings)


def test_a_trainer_that_starts_again_replaces_only_its_own_run(tmp_path):
    def runs_out_of_memory(_, args):
        if len(args[0]) > 4:
            raise RuntimeError("CUDA out of memory.")

    model = tiny("llama")
    model.model.layers[1].mlp.register_forward_pre_hook(runs_out_of_memory)
    options = {"per_device_train_batch_size": 5, "auto_find_batch_size": True}
    trainer = transformers_trainer(tmp_path, model, **options)
    trainer.add_callback(sparsecal.CalibrationCallback(trainer, output=tmp_path / "run"))
    for _ in range(2):
        trainer.train()
        assert sequences_counted(load(tmp_path / "run")) == 16
    calibrate(mlp(), ROWS, output=tmp_path / "run", overwrite=True)
    with pytest.raises(sparsecal.InputError, match="already holds a run"):
        trainer.train()


def test_two_callbacks_of_transformers_log_and_resume_apart(tmp_path):
    def train(checkpoint=None):
        options = {"save_strategy": "steps", "save_steps": 3, "logging_steps": 4}
        trainer = transformers_trainer(tmp_path, tiny("llama"), **options)
        callbacks = [sparsecal.CalibrationCallback(trainer, recent=n) for n in (None, 2)]
        for callback in callbacks:
            trainer.add_callback(callback)
        trainer.train(checkpoint)
        logged = {name for row in trainer.state.log_history for name in row}
        assert {"sparsecal/zeros", "sparsecal_2/zeros"} <= logged
        return [sequences_counted(callback.result()) for callback in callbacks]

    assert train() == train(str(tmp_path / "checkpoint-3")) == [8, 4]


def test_two_callbacks_of_lightning_resume_apart(tmp_path):
    checkpoint = None
    for epochs in (1, 2):
        trainer, module, pooled = lightning_parts(
            "lightning.pytorch", tmp_path, epochs, recent=None
        )
        trainer.callbacks.insert(1, last := sparsecal.LightningCallback(recent=3, channels=True))
        trainer.fit(module, loader(ROWS), ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
    assert_same(pooled.result(), calibrate(module, ROWS * 2))
    assert_same(last.result(), calibrate(module, ROWS[-3:]))
    assert len(last.result().channels("net.2")) == 24


def test_lightning_counts_a_frozen_part_without_gradients_and_no_samples(tmp_path):
    trainer, module, callback = lightning_parts("lightning.pytorch", tmp_path, 1)
    module.teacher = mlp(seed=1).requires_grad_(False)

    def training_step(x):
        with torch.no_grad():
            target = module.teacher(x)
            module.net(100 * x)
        return (module.net(x) - target).square().mean()

    module.training_step = training_step
    trainer.fit(module, loader(ROWS))
    parts = (calibrate(part, ROWS) for part in (module.net, module.teacher))
    assert thresholds(callback.result()) == [value for part in parts for value in thresholds(part)]


def test_a_lightning_checkpoint_of_release_0_4_resumes(tmp_path, request):
    checkpoint = request.config.rootpath / "tests/fixtures/release_e33b47c/lightning.ckpt"
    trainer, module, callback = lightning_parts("lightning.pytorch", tmp_path, 2)
    trainer.fit(module, loader(ROWS), ckpt_path=checkpoint)
    assert counts(callback.result())["net.0"] == (2 * 8 + 12 * 30) * 16
