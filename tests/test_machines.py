"""Tests what differs between machines: home folders, containers, and devices without float64."""

import subprocess
import sys

import psutil
import pytest
import torch
from support import tiny, tokens
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import sparsecal
from sparsecal import _machine


@pytest.mark.filterwarnings("ignore:no tokenizer")
def test_a_tilde_is_the_home_folder(checkpoint, cli, tmp_path, monkeypatch):
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    home.mkdir(), elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    model, batches = tiny("llama"), tokens()
    sparsecal.calibrate(model, batches, output="~/a")
    sparsecal.Calibrator(model, output="~/unused").close()
    sparsecal.load("~/a").save("~/b")
    sparsecal.export_hf(model, "~/b", "~/c")
    sparsecal.evaluate(model, "~/c", batches)
    sparsecal.load_model("~/c")
    (home / "model").symlink_to(checkpoint)
    (home / "text.txt").write_text("high tide " * 50)
    flags = "--model=~/model", "--data=~/text.txt", "--output=~/d", "--seq-len=32"
    assert cli("run", *flags)[0] == 0
    assert sorted(path.name for path in home.iterdir()) == ["a", "b", "c", "d", "model", "text.txt"]
    assert not any(elsewhere.iterdir())


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Provide a function that fakes /proc/self/cgroup and the files under /sys/fs/cgroup."""

    def make(process_cgroups, files):
        for name, text in (files | {"cgroup": process_cgroups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(_machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(_machine, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    return make


VERSION_2 = {
    "pod/job/memory.max": "max",
    "pod/job/memory.current": 100,
    "pod/memory.max": 9000,
    "pod/memory.current": 7000,
    "pod/memory.stat": "anon 6000\nactive_file 200\ninactive_file 300",
    "pod/job/cpu.max": "max 100000",
    "pod/cpu.max": "150000 100000",
}
# Docker mounts the container's own cgroup at the root.
VERSION_1 = {
    "memory/memory.limit_in_bytes": 9000,
    "memory/memory.usage_in_bytes": 7000,
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
    "cpu,cpuacct/cpu.cfs_quota_us": 150000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.skipif(not psutil.LINUX, reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("process_cgroups", "files"),
    [("0::/pod/job", VERSION_2), ("3:memory:/docker/a\n2:cpu,cpuacct:/docker/a", VERSION_1)],
)
def test_the_limits_of_a_container_are_found(process_cgroups, files, container, monkeypatch):
    from sparsecal._hf.checkpoints.placement import Placement

    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(64))
    assert _machine.free_memory() > 1e8 and _machine.cpu_quota.__wrapped__() is None
    container(process_cgroups, files)
    assert (_machine.free_memory(), _machine.cpu_quota.__wrapped__()) == (2500, 2)
    assert Placement().fits(400, torch.float32) and not Placement().fits(500, torch.float32)
    assert Placement(device="auto").offloading()["max_memory"]["cpu"] == 2500


def is_cpu(value):
    return isinstance(value, str) and value == "cpu"


class WithoutFloat64(torch.overrides.TorchFunctionMode):
    """Imitates Apple's MPS, which has no float64.

    The weights, and all tensors that are computed from them, claim to be on the device `cpu:0`.
    The mode fails an assertion if any such tensor is float64.
    """

    DEVICE = torch.device("cpu", 0)

    def __init__(self, model):
        super().__init__()
        self.on_device = WeakIdKeyDictionary(dict.fromkeys(model.parameters()))

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__ and args[0] in self.on_device:
            return self.DEVICE
        result, arguments = function(*args, **kwargs or {}), tree_leaves((args, kwargs))
        devices = [arg for arg in arguments if isinstance(arg, torch.device) or is_cpu(arg)]
        if function is torch.Tensor.cpu or (devices and self.DEVICE not in devices):
            # A move to the CPU returns the same tensor here, but on a real device it is a new one.
            is_on_device = torch.is_tensor(result) and result in self.on_device
            return result.view_as(result) if is_on_device else result
        if devices or any(torch.is_tensor(arg) and arg in self.on_device for arg in arguments):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                assert tensor.dtype != torch.float64, function
                self.on_device[tensor] = None
        return result


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_call_works_on_a_device_without_float64(family):
    model, batches = tiny(family, num_hidden_layers=1), tokens(2)
    expected = sparsecal.evaluate(model, result := sparsecal.calibrate(model, batches), batches)
    with WithoutFloat64(model):
        assert sparsecal.evaluate(model, result, batches) == expected
        sparsecal.sweep(model, result, batches, [0.3])
        sparsecal.firing_rates(model, result, batches)
        sparsecal.calibrate(model, batches, allocate="sensitivity")
        with sparsecal.sparsify(model.train(), result, hold=True), sparsecal.Calibrator(model):
            model(batches[0], labels=batches[0]).loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()


def test_a_calibrator_imports_few_files_and_none_that_apply_masks_or_decode():
    program = "import sys; from sparsecal import Calibrator; modules = list(sys.modules.values());"
    program += "print(*(module.__name__ for module in modules))"
    names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    imported = {name for name in names if name.startswith("sparsecal")}
    assert len(imported) <= 60
    assert not imported & {
        f"sparsecal.{part}" for part in ("_masking", "_tuning", "_engine", "_hf")
    }
