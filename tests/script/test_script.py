"""Tests `sparsecal run SCRIPT` against the same script under plain Python and a Calibrator."""

import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from support import assert_close, assert_same, counts, mlp, padded, tiny, tokens, torchrun

from sparsecal import Calibrator, calibrate, load

COMMAND = [sys.executable, "-m", "sparsecal", "run"]
# This expression replaces the word DATA in each script, and gives the same values as BATCHES.
DATA = "torch.randn(6, 20, 16, generator=torch.Generator().manual_seed(0))"
BATCHES = list(torch.randn(6, 20, 16, generator=torch.Generator().manual_seed(0)))


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Return a function that writes a script into a folder, and returns its relative path."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code").mkdir()

    def write(source):
        (tmp_path / "code/train.py").write_text(textwrap.dedent(source).replace("DATA", DATA))
        return "code/train.py"

    return write


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_the_script_cannot_tell_that_python_did_not_start_it(script, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'customized'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    (tmp_path / "code/beside.py").touch()
    path = script("""
        import atexit, logging, os, random, signal, sys, warnings
        import beside, sitecustomize, __main__
        print(sitecustomize.MARK)
        print(sys.argv, sys.path, __name__, __file__, __spec__, __main__.__file__)
        print([signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)])
        print({"torch", "numpy"} & set(sys.modules), sys.stdout.errors)
        print(warnings.showwarning.__name__, warnings.filters, sys.flags)
        logging.basicConfig(stream=sys.stdout)
        atexit.register(print, "at exit")
        os.chdir("code")
        import numpy, torch
        from support import mlp
        random.seed(0), numpy.random.seed(0)
        model = mlp()
        for x in DATA:
            print(model(x).sum().item(), random.random(), numpy.random.rand(), torch.rand(1))
        model(torch.ones(0, 3))
    """)
    arguments = [path, "--help", "-o", "x", "--", "a b"]
    plain, ours = run(sys.executable, *arguments), run(*COMMAND, "-o", "run", *arguments)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.returncode == 1 and "customized" in ours.stdout

    def frames(process):
        """Return the traceback without torch's frames, of which a hooked module has one more."""
        lines = [line for line in process.stderr.splitlines() if line.startswith("  File")]
        return [line for line in lines if "modules/module.py" not in line]

    assert frames(ours) == frames(plain) and plain.stderr.splitlines()[-1] in ours.stderr
    assert_same(load("run"), calibrate(mlp(), BATCHES))
    assert "train.py" in ours.stderr and ours.stderr.endswith(f"wrote {tmp_path / 'run'}\n")


def test_each_model_gets_a_whole_run_from_its_first_call(script):
    path = script("""
        import copy, dataclasses, sys, torch
        from support import mlp, padded, tiny, tokens

        def collate(rows):  # A model that runs in a worker is not a model of the loop.
            mlp()(rows[0])
            return rows[0]

        if __name__ == "__main__":
            t5 = copy.deepcopy(tiny("t5"))
            t5.generate(**padded([tokens()[0][0], tokens()[1][0, :5]]), max_new_tokens=3)
            for seed in (1, 2):
                model = mlp(seed)
                for x in torch.utils.data.DataLoader(DATA, num_workers=1, collate_fn=collate):
                    torch.nn.MSELoss()(torch.nn.Sequential(model)(x), x[:, :8])
            late = mlp(3)
            step = torch.compile(lambda x: late(x).sum(), backend="eager", fullgraph=True)
            for x in DATA:
                step(x)
            compiled = torch.compile(mlp(4), backend="eager", fullgraph=True)
            for x in DATA:
                compiled(x)
            torch.jit.script(model), torch.jit.script(mlp()), torch.jit.trace(model, x)
            dataclasses.dataclass(type("Loss", (torch.nn.MSELoss,), {}), init=False)()(x, x)
            sys.exit(7)
    """)
    done = run(*COMMAND, "-s", "*.2=0.1", "-s", "0.3", "--channels", "-o", "run", path)
    assert done.returncode == 7 and done.stdout == "", done.stderr
    t5, target = tiny("t5"), {"*.2": 0.1, "*": 0.3}
    with pytest.warns(UserWarning, match="matches no"), Calibrator(t5, target) as expected:
        t5.generate(**padded([tokens()[0][0], tokens()[1][0, :5]]), max_new_tokens=3)
    assert_same(load("run"), expected.result())
    for seed, name in enumerate(["Sequential", "Sequential-2", "Sequential-3", "Sequential-4"], 1):
        assert f"run/{name}\n" in done.stderr
        maxima = calibrate(mlp(seed), BATCHES).max_values()
        assert list(load(f"run/{name}").max_values().values()) == list(maxima.values())
        assert list(counts(load(f"run/{name}")).values()) == [120 * 16, 120 * 24]
    assert done.stderr.count("sparsecal wrote") == 5 and len(load("run").channels("lm_head")) == 32


def test_a_script_with_no_model_says_so_and_keeps_the_old_run(script, tmp_path):
    calibrate(mlp(), BATCHES, output="run")
    done = run(*COMMAND, "-o", "run", "--overwrite", script("print('nothing')"))
    assert (done.returncode, done.stdout) == (0, "nothing\n") and "no model" in done.stderr
    assert_same(load("run"), calibrate(mlp(), BATCHES))
    killed = run(*COMMAND, script("import os, signal; os.kill(os.getpid(), signal.SIGTERM)"))
    assert killed.returncode == -signal.SIGTERM


def test_ranks_of_torchrun_pool_one_run_with_a_trainer_inside(script, tmp_path):
    path = script("""
        import os
        from support import tiny, tokens
        from transformers import Trainer, TrainingArguments

        rows = [{"input_ids": ids[0], "labels": ids[0]} for ids in tokens(8)]
        options = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "learning_rate": 0}
        arguments = TrainingArguments("out", use_cpu=True, save_strategy="no", **options)
        Trainer(tiny("llama"), arguments, train_dataset=rows).train()
        # Each rank then scores a model of its own, and the two must not be pooled.
        other = tiny("llama", seed=1 + int(os.environ["RANK"]))
        other(tokens()[0])
    """)
    torchrun("-m", "sparsecal", "run", "--channels", path)
    (folder,) = tmp_path.glob("calibration_data/runs/*")
    expected = calibrate(tiny("llama"), [ids[:1] for ids in tokens(8)], channels=True)
    assert_close(load(folder), expected)
    pooled, alone = (result.channels("lm_head").values for result in (load(folder), expected))
    assert pooled == pytest.approx(alone, rel=1e-4)
    others = [load(path) for path in folder.glob("LlamaForCausalLM*/thresholds.json")]
    maxima = [calibrate(tiny("llama", seed=seed), tokens()[:1]).max_values() for seed in (1, 2)]
    assert sorted(other.max_values()["lm_head"] for other in others) == pytest.approx(
        sorted(values["lm_head"] for values in maxima)
    )


def test_the_processes_that_lightning_starts_are_calibrated_too(script, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    path = script("""
        import lightning, torch
        from support import mlp

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = mlp()

            def training_step(self, x):
                return self.net(x).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)

        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
        lightning.Trainer(max_epochs=1, **options).fit(Module(), torch.utils.data.DataLoader(DATA))
    """)
    done = run(*COMMAND, "-o", "run", path)
    assert done.returncode == 0 and done.stderr.count("sparsecal wrote") == 1, done.stderr
    expected = calibrate(mlp(), BATCHES).thresholds()
    assert load("run").thresholds() == {f"net.{name}": value for name, value in expected.items()}


@pytest.mark.parametrize(
    "flags", ["-m HuggingFaceTB/SmolLM2-135M", "--exact", "--json", "-n 3", "--device cpu"]
)
def test_flags_that_make_no_sense_with_a_script_are_refused(flags, script, cli, monkeypatch):
    monkeypatch.setattr("os.execve", pytest.fail)
    status, _, errors = cli("run", *flags.split(), script(""))
    assert status == 2 and "cannot be used with a script" in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("gpt2", "name it with -m"), ("--recent 0 code", "from 1"), ("--recent 8", "needs a script")],
)
def test_other_mistakes_are_named(arguments, cause, script, cli, monkeypatch):
    monkeypatch.setattr("os.execve", pytest.fail)
    status, _, errors = cli("run", *arguments.split())
    assert status == 2 and cause in errors
