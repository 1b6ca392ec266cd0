"""What the callbacks of transformers' Trainer and of Lightning's have in common."""

import importlib

import pandas as pd
import pytest
import torch
from support import assert_same, counts, hook_count, mlp, tiny, tokens

import sparsecal
from sparsecal import calibrate, load

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = list(torch.randn(12, 30, 16, generator=torch.Generator().manual_seed(0)))
NAMES = {"median_threshold", "max_value", "nonfinite", "achieved_sparsity", "drift"}


def lightning_parts(package, folder, epochs, devices=1, **options):
    """A trainer, a module whose weights never move, and the callback."""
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
    assert {f"sparsecal/{name}" for name in NAMES} < set(logged) and len(logged) == 2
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


def test_lightning_keeps_a_window_and_lets_go_after_an_error(tmp_path):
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
    assert {f"sparsecal/{name}" for name in {*NAMES, "max_value/lm_head"}} < set(logged[0])
    assert load(tmp_path / "run").history()["step"].max() == 4
    assert counts(whole)["lm_head"] == 8 * 24 * 32
    assert train(str(tmp_path / "checkpoint-3"))[1].thresholds() == whole.thresholds()
