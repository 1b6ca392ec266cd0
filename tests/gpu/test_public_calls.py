"""Tests every public call that takes a model, on a CUDA device against its result on the CPU.

The tests use a real GPU where there is one. Otherwise test_stand_in.py runs them on a stand-in GPU.
"""

import copy
import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from support import assert_close, counts, mlp, padded, tiny, tokens

import sparsecal
from sparsecal._shipping import benchmark, generation

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, or the stand-in"),
    # The stand-in runs no CUDA C and no Triton, so sparsecal says that it takes other paths.
    pytest.mark.filterwarnings("ignore:counting with torch's slower operations"),
    pytest.mark.filterwarnings("ignore:(decoding layer by layer|nothing gets faster)"),
    pytest.mark.filterwarnings("ignore:(no tokenizer|too few tokens)"),
]
needs_stand_in = pytest.mark.skipif("stand_in_gpu" not in sys.modules, reason="needs the stand-in")
BATCHES = [padded([first[0], first[1, :15]]) for first in tokens(4)]


@pytest.fixture(params=["cpu", "cuda"], ids="default device {}".format)
def on_both(request):
    """Return a helper that calls `function(model)` on the GPU and the CPU, and gives both results.

    The parameter is torch's default device during the call on the GPU.
    """

    def call(function, model):
        expected = function(copy.deepcopy(model))
        with torch.device("cuda") if request.param == "cuda" else nullcontext():
            return function(model.cuda()), expected

    return call


def on_device_of(model, batch):
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def assert_same_scores(on_gpu, expected):
    """Assert that two evaluations have close numbers, and are equal in every other field."""
    for name, value in asdict(expected).items():
        is_numeric = isinstance(value, float | dict)
        close = pytest.approx(value, rel=0.05, abs=2e-3) if is_numeric else value
        assert getattr(on_gpu, name) == close, name


def test_this_file_calls_every_public_name_that_takes_a_model():
    source = Path(__file__).read_text()
    takes_no_model = {"Evaluation", "InputError", "Plan", "Result", "SparsecalWarning", "plots"}
    names = {*sparsecal.__all__, "CalibrationCallback", "LightningCallback"} - takes_no_model
    assert {name for name in names if f"sparsecal.{name}" not in source} == set()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"exact": True, "channels": True}),
        ("llama", {"simulate": "bf16", "refine": True}),
        ("mixtral", {"allocate": "sensitivity"}),
        ("gpt2", {"correct": True}),
    ],
    ids=str,
)
def test_calibrate(family, options, on_both):
    model = tiny(family, num_hidden_layers=1)
    on_gpu, expected = on_both(lambda model: sparsecal.calibrate(model, BATCHES, **options), model)
    assert counts(on_gpu) == counts(expected)
    assert on_gpu.thresholds() == pytest.approx(expected.thresholds(), rel=0.05)
    for name in on_gpu.thresholds():
        assert on_gpu.channels(name).values == pytest.approx(
            expected.channels(name).values, rel=1e-2
        )


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])  # GPT-2 has dropout, Mixtral experts.
def test_a_calibrator_in_a_training_loop(family, on_both, tmp_path):
    def train(model):
        folder, optimizer = tmp_path / model.device.type, torch.optim.SGD(model.parameters(), 0.0)
        with sparsecal.Calibrator(model.train(), output=folder, channels=True) as calibrator:
            for batch in BATCHES:
                model(**on_device_of(model, batch)).logits.sum().backward()
                optimizer.step()
                calibrator.load_state_dict(calibrator.state_dict())
            model(**on_device_of(model, BATCHES[0]))
            metrics = calibrator.metrics()
        return sparsecal.load(folder), metrics

    (on_gpu, metrics), (expected, expected_metrics) = on_both(train, tiny(family))
    assert_close(on_gpu, expected)
    assert metrics == pytest.approx(expected_metrics, abs=5e-3)
    assert on_gpu.channels("lm_head").values == pytest.approx(
        expected.channels("lm_head").values, 1e-3
    )


def test_per_sample_gradients(on_both):
    x = torch.randn(30, 16)

    def run(model):
        with sparsecal.Calibrator(model) as calibrator:
            for _ in range(3):
                torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(
                    x.to(model[0].weight)
                )
        return calibrator.result()

    assert_close(*on_both(run, mlp()))


def test_the_callbacks(tmp_path):
    lightning = pytest.importorskip("lightning")
    from transformers import Trainer, TrainingArguments

    class Module(lightning.LightningModule):
        def __init__(self, device):
            super().__init__()
            # The list hides the model, so that Lightning does not move it to the CPU.
            self.nets = [tiny("llama").train().to(device)]

        def on_fit_start(self):
            self.net = self.nets[0]

        def training_step(self, ids):
            return self.net(ids.to(self.net.device)).logits.sum().cpu()

        def configure_optimizers(self):
            return torch.optim.SGD(self.nets[0].parameters(), 0.0)

    def by_lightning(device):
        callback = sparsecal.LightningCallback()
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", barebones=True, callbacks=[callback]
        )
        trainer.fit(Module(device), torch.utils.data.DataLoader(tokens(), batch_size=None))
        return callback.result()

    def by_transformers(device):
        options = {"learning_rate": 0, "optim": "sgd", "dataloader_pin_memory": False}
        options["save_strategy"] = "no"
        arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=device == "cpu", **options)
        rows = [{"input_ids": ids, "labels": ids} for ids in tokens(1, 8)[0]]
        trainer = Trainer(tiny("llama"), arguments, train_dataset=rows)
        trainer.add_callback(callback := sparsecal.CalibrationCallback(trainer))
        trainer.train()
        assert trainer.model.device.type == device
        return callback.result()

    assert_close(by_lightning("cuda"), by_lightning("cpu"))
    expected = sparsecal.calibrate(tiny("llama"), tokens(1, 8))
    assert_close(by_transformers("cuda"), expected)


@pytest.mark.parametrize("weights", [None, "int8", "int4+", "int4+4"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_evaluate(weights, family, on_both):
    model = tiny(family, tie_word_embeddings=family == "llama", num_hidden_layers=1)
    plan = sparsecal.calibrate(model, BATCHES, 0.2, channels=True).plan(
        dense_prefix="prompt", clip=True
    )
    assert_same_scores(
        *on_both(lambda m: sparsecal.evaluate(m, plan, BATCHES[:2], weights=weights), model)
    )


def test_sweep_firing_rates_and_rules(on_both):
    result = sparsecal.calibrate(model := tiny("llama"), BATCHES)

    def score(model):
        kls = sparsecal.sweep(model, result, BATCHES[:1], [0.2, 0.6])["kl"].tolist()
        kls.append(sparsecal.evaluate(model, sparsecal.rules.n_of_m(2, 4), BATCHES[:1]).kl)
        rates = sparsecal.firing_rates(model, result, BATCHES[:1])
        return [*kls, *(rate.mean().item() for rate in rates.values())]

    on_gpu, expected = on_both(score, model)
    assert on_gpu == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("kernels", [False, True])
def test_sparsify_and_generate(kernels, on_both):
    result = sparsecal.calibrate(model := tiny("llama"), BATCHES, 0.3)

    def generate(model):
        with sparsecal.sparsify(model, result, kernels=kernels):
            ids = model.generate(
                BATCHES[0]["input_ids"][:1].to(model.device), max_new_tokens=4
            ).tolist()
            assert sparsecal.decoding(model).reason
        return ids

    on_gpu, expected = on_both(generate, model)
    assert on_gpu == expected


def test_hold(on_both):
    result = sparsecal.calibrate(model := tiny("llama"), BATCHES)

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        with sparsecal.sparsify(model.train(), result, hold=True) as masks:
            for batch in BATCHES:
                model(**on_device_of(model, batch)).logits.sum().backward()
                optimizer.step()
        return masks.plan().thresholds()

    on_gpu, expected = on_both(train, model)
    assert on_gpu == pytest.approx(expected, rel=0.02) and on_gpu != result.plan().thresholds()


@pytest.mark.parametrize("weights", [None, "int4+"])
def test_export_hf_and_load_model(weights, on_both, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    result, ids = sparsecal.calibrate(model, BATCHES, 0.2, channels=True), tokens()[0]

    def export(model):
        folder = sparsecal.export_hf(model, result, tmp_path / model.device.type, weights)
        loaded = sparsecal.load_model(folder, device=model.device.type)
        logits = loaded(ids.to(model.device)).logits.detach().cpu()
        return (
            (folder / "model.safetensors").read_bytes(),
            (folder / "engine.json").exists(),
            logits,
        )

    on_gpu, expected = on_both(export, model)
    assert on_gpu[:2] == expected[:2]
    assert (on_gpu[2] - expected[2]).norm() < 0.05 * expected[2].norm()


def test_export_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = mlp(), torch.randn(40, 16)
    result = sparsecal.calibrate(model, [x])
    (path,) = sparsecal.export_onnx(copy.deepcopy(model).cuda(), result, x, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (on_gpu,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    with sparsecal.sparsify(model, result):
        torch.testing.assert_close(torch.from_numpy(on_gpu), model(x))


@pytest.fixture
def short_benchmark(monkeypatch):
    """Let `ship` time each candidate only once, and generate sample replies of two tokens."""
    monkeypatch.setattr(generation, "ANSWER_TOKENS", 2)
    monkeypatch.setattr(benchmark, "_MAX_ROUNDS", 1)


@pytest.mark.filterwarnings("ignore:the timings are too noisy")
@pytest.mark.parametrize("weights", ["int4+4", "unrounded"])
def test_ship(weights, short_benchmark, tmp_path, monkeypatch):
    def ship(device, name):
        model = tiny("llama", tie_word_embeddings=True, num_hidden_layers=1).to(device)
        return sparsecal.ship(model, tokens(), tmp_path / name / "out", 0.3, weights=weights)

    on_gpu = ship("cuda" if weights == "unrounded" else "cpu", "with a GPU")
    monkeypatch.setattr("sparsecal._shipping.ship.gpu_with_room", lambda _: None)
    expected = ship("cpu", "without")
    for column in ("target", "kl"):
        assert on_gpu[column].tolist() == pytest.approx(
            expected[column].tolist(), abs=0.03, nan_ok=True
        )


@needs_stand_in
@pytest.mark.filterwarnings("ignore:the timings are too noisy")
def test_ship_goes_on_with_the_cpu_if_the_gpu_runs_out(
    short_benchmark, tmp_path, monkeypatch, capsys
):
    stand_in = sys.modules["stand_in_gpu"]
    monkeypatch.setattr("sparsecal._shipping.ship.gpu_with_room", lambda _: torch.device("cuda"))
    stand_in.set_total_memory(stand_in.ROOM - torch.cuda.mem_get_info()[0] + 2e6)
    try:
        sparsecal.ship(tiny("llama"), tokens(), tmp_path / "out", 0.3, weights="int8")
    finally:
        stand_in.set_total_memory(stand_in.ROOM)
    assert (
        "the CPU takes over" in capsys.readouterr().err and (tmp_path / "out/config.json").exists()
    )


def test_the_commands(cli, checkpoint, tmp_path):
    def outputs(device):
        run, flags = tmp_path / device, ("--device", device, "--json")
        cli("run", "-m", checkpoint, "-n", 2, "--seq-len", 32, "-o", run, *flags)
        kl = json.loads(cli("eval", run, "-n", 2, "--seq-len", 32, *flags)[1])["kl"]
        text = json.loads(cli("generate", run, "-p", "tide", "--max-new-tokens", 3, *flags)[1])[
            "text"
        ]
        return sparsecal.load(run), kl, text

    on_gpu, expected = outputs("cuda"), outputs("cpu")
    assert_close(on_gpu[0], expected[0])
    assert on_gpu[1:] == (pytest.approx(expected[1], rel=0.05), expected[2])


@needs_stand_in
@pytest.mark.filterwarnings("error:the run's files could not be updated")
def test_the_files_follow_an_amd_gpu_though_cuda_bindings_is_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr("sparsecal._calibration.count_cuda.ignore_captures", lambda: 1 / 0)
    with sparsecal.Calibrator(model := mlp().cuda(), output=tmp_path) as calibrator:
        model(torch.randn(300, 16).cuda())
        calibrator._stream._tick()  # The background thread does this.
        assert len(json.loads((tmp_path / "thresholds.json").read_text())) == 2
