"""Tests the Triton step, on a GPU if there is one, and otherwise under Triton's interpreter."""

import os
import re
import subprocess
import sys

import pytest
import torch
from decoding import (
    FAMILIES,
    GPU_FAMILIES,
    ROPE,
    assert_nearly_all_close,
    build,
    step_by_step,
    varied_thresholds,
)
from support import masked_by_hand, tokens, with_biases

import sparsecal
from sparsecal._hf.acceleration import parity, switch

triton = pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED or not torch.cuda.is_available() else "cuda"
runs = pytest.mark.skipif(DEVICE == "cpu" and not INTERPRETED, reason="runs in the test below")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Make a model take the GPU's step on any device, however slow that step is."""
    if DEVICE == "cpu":
        monkeypatch.setattr(switch.KernelSwitch, "_wants_gpu_step", lambda _: True)
        monkeypatch.setattr(switch, "_kernels_can_read", lambda *_: True)
    monkeypatch.setattr(parity, "_best_time", lambda _: 1)
    with torch.no_grad():
        yield


@pytest.mark.skipif(DEVICE == "cuda" or INTERPRETED, reason="the tests run directly")
def test_all_pass_under_the_interpreter():
    """This needs its own process, since Triton reads the variable when it is first imported."""
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@runs
@pytest.mark.parametrize(
    "name", GPU_FAMILIES if DEVICE == "cuda" else ["six queries a key", "qwen3", "smollm3", "yarn"]
)
def test_it_equals_the_masked_model(name):
    family, changes = FAMILIES[name]
    # The sequence is long enough for each split of the attention kernel to loop a second time.
    length, steps = 600, 300 if DEVICE == "cuda" else 2
    model, ids = build(family, **changes), tokens(1, size=1, length=length)[0].to(DEVICE)
    thresholds = varied_thresholds(model)
    with masked_by_hand(model.to(DEVICE), thresholds):
        expected = model(ids).logits[0, -steps - 1 :]
    with sparsecal.sparsify(model, thresholds, kernels=True):
        assert_nearly_all_close(step_by_step(model, ids, length - steps, fused=True)[0], expected)


@runs
def test_it_follows_the_plan_in_a_model_of_several_tiles_and_spans():
    sizes = {"hidden_size": 160, "intermediate_size": 600, "initializer_range": 0.08}
    model = build("qwen2", tie_word_embeddings=True, num_hidden_layers=1, **sizes)
    result = sparsecal.calibrate(model, tokens(1, 1, 6))
    plan = with_biases(result.plan(clip=True, dense_prefix=4, include="*"), 0.1)
    ids = tokens(1, size=1, length=6)[0].to(DEVICE)
    with sparsecal.sparsify(model.to(DEVICE), plan):
        expected = model(ids).logits[0, 2:]
    with sparsecal.sparsify(model, plan, kernels=True):
        assert_nearly_all_close(step_by_step(model, ids, fused=True)[0], expected)


@runs
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits(dtype):
    model, ids = build("qwen", num_hidden_layers=1).to(dtype), tokens(1, 1, 5)[0].to(DEVICE)
    zeros = dict.fromkeys(varied_thresholds(model), 0.0)
    expected = model.to(DEVICE)(ids).logits[0, 2:].float()
    with sparsecal.sparsify(model, zeros, kernels=True):
        got = step_by_step(model, ids, fused=True)[0]
    assert got.dtype == dtype and (got - expected).norm() < 0.05 * expected.norm()


@runs
def test_frequencies_that_change_in_place_past_the_original_context():
    rope = ROPE | {"rope_type": "longrope", "original_max_position_embeddings": 128}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = build(num_hidden_layers=1, rope_parameters=rope)
    zeros, ids = dict.fromkeys(varied_thresholds(model), 0.0), tokens(1, 1, 130)[0].to(DEVICE)
    expected = step_by_step(model.to(DEVICE), ids, 127)[0]
    with sparsecal.sparsify(model, zeros, kernels=True):
        assert_nearly_all_close(step_by_step(model, ids, 127, fused=True)[0], expected)


# Each key is a phrase of the warning that its fault must cause.
FAULTS = {
    "off those of the model": lambda patch: patch.setattr(
        "sparsecal._engine.gpu.attend", lambda *_: None
    ),
    "masked matmul is wrong": lambda patch: patch.setattr(
        "sparsecal._engine.gpu_kernels.project", lambda out, *_: out.fill_(1)
    ),
    "2.0 times as long": lambda patch: patch.setattr(
        parity, "_best_time", lambda _, times=[1, 2]: times.pop()
    ),
    "halted": lambda patch: patch.setitem(sys.modules, "sparsecal._engine.gpu", None),
}


@runs
@pytest.mark.parametrize("reason", FAULTS)
def test_a_step_that_fails_its_parity_check_warns_once_and_changes_no_result(reason, monkeypatch):
    model, ids = build(num_hidden_layers=1), tokens(1, 1, 6)[0].to(DEVICE)
    thresholds = varied_thresholds(model)
    with masked_by_hand(model.to(DEVICE), thresholds):
        expected = model(ids).logits[0, 2:]
    FAULTS[reason](monkeypatch)
    with (
        sparsecal.sparsify(model, thresholds, kernels=True),
        pytest.warns(sparsecal.SparsecalWarning, match=reason) as warned,
    ):
        assert_nearly_all_close(step_by_step(model, ids, fused=False)[0], expected)
    assert len(warned) == 1


@pytest.mark.skipif(DEVICE == "cuda" or INTERPRETED, reason="needs the compiler, and no device")
def test_every_launch_compiles_for_a_gpu(monkeypatch):
    """The interpreter forgives much that the compiler does not."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from sparsecal._engine.gpu import GpuEngine
    from sparsecal._hf.acceleration.shared_cache import SharedCache

    class NoDevice:
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 80, 32))

    compiled, run = [], JITFunction.run
    monkeypatch.setattr(driver, "_active", NoDevice())
    monkeypatch.setattr(
        JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k | {"warmup": True}))
    )
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    model = build("qwen", attention_bias=True, num_hidden_layers=1, **sizes).bfloat16()
    plan = with_biases(sparsecal.calibrate(model, tokens(1)).plan())
    with sparsecal.sparsify(model, plan, kernels=True):
        layers = step_by_step(model, tokens(1, 1, 4)[0])[1].layers
        converter = model.forward._cached.converter
        cache = SharedCache(layers, converter.decoder).kv_cache
        # The launches of the parity check do not count.
        compiled.clear()
        GpuEngine(converter.decoder).run([3], cache, converter.cos_sin(4), dense=0)
    assert [kernel.name for kernel in compiled] == ["_project", "_attend", *["_project"] * 4]
    matmuls = [kernel.asm["ptx"] for kernel in compiled if kernel.name == "_project"]
    # A matmul loads 16 bytes of weights at a time.
    assert all("evict_first" in ptx and ".v4.b32" in ptx for ptx in matmuls)
    (attention,) = (kernel.asm["ptx"] for kernel in compiled if kernel.name == "_attend")
    wide, narrow = (len(re.findall(rf"ld\.global\.{size}", attention)) for size in ("v4", "b16"))
    # The wide loads read the cache, and the narrow ones only the gains of two norms.
    assert wide >= 16 and narrow <= 4
    assert all(kernel.metadata.enable_fp_fusion for kernel in compiled)
