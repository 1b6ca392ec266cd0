"""Measures the memory that calibration takes.

python benchmarks/memory.py state | experts | offload

`state` gives a Calibrator's memory per layer, after 10 and after 1,000 batches.
`experts` gives the peak memory per layer of a whole run on 1,024 fp32 experts. It needs Linux.
`offload` gives the peak memory of calibrating a large model whose weights are offloaded.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from common import MODEL
from transformers import (
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

import sparsecal


def resident_bytes():
    return psutil.Process().memory_info().rss


def state():
    model = torch.nn.ModuleList(torch.nn.Linear(576, 1) for _ in range(200))
    sparsecal.calibrate(model[0], torch.randn(4, 512, 576))  # This loads the kernels.
    before = resident_bytes()
    with tempfile.TemporaryDirectory() as folder, sparsecal.Calibrator(model, output=folder) as cal:
        for batch in range(1, 1001):
            x = torch.randn(128, 576)
            for layer in model:
                layer(x)
            if batch in (10, 1000):
                cal.flush()
                size = (resident_bytes() - before) / len(model)
                print(f"{batch} batches: {size / 1e3:.0f} kB a layer")


@torch.no_grad()
def experts():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "head_dim": 16, "vocab_size": 999}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 4}
    config = Qwen3MoeConfig(num_experts=256, num_experts_per_tok=8, **sizes, **heads)
    model, batches = Qwen3MoeForCausalLM(config).eval(), torch.randint(999, (64, 2, 128))
    model(batches[0])
    # This loads the kernels, so that their memory is not measured.
    sparsecal.calibrate(torch.nn.Linear(576, 1), torch.randn(4, 512, 576))
    print("huge pages:", Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text().strip())
    before = resident_bytes()
    for count in (4, 64):
        with tempfile.TemporaryDirectory() as folder:
            layers = len(sparsecal.calibrate(model, batches[:count], output=folder).to_frame())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(
            f"{count} batches: {(peak - before) / layers / 1e3:.0f} kB for each of {layers} layers"
        )


def save_big_model(folder):
    """Save a random Llama, one shard at a time, and return the size of its weights in bytes."""
    from safetensors.torch import save_file

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = LlamaConfig(vocab_size=49152, num_key_value_heads=4, dtype="float32", **sizes)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}
    shards = {name: f"part-{index // 9}.safetensors" for index, name in enumerate(shapes)}
    for shard in set(shards.values()):
        names = [name for name in shapes if shards[name] == shard]
        save_file({name: (torch.rand(shapes[name]) - 0.5) / 16 for name in names}, folder / shard)
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return 4 * sum(shape.numel() for shape in shapes.values())


def offload():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights = save_big_model(folder)
        flags = ["-n", "2", "--seq-len", "128", "--device", "auto", "--max-memory", "500MB"]
        command = [sys.executable, "-m", "sparsecal", "run", "-m", name, "-o", folder / "run"]
        _, status, usage = os.wait4(subprocess.Popen([*command, *flags]).pid, 0)
        assert status == 0
        peak = usage.ru_maxrss * 1024
        print(f"weights {weights / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB: {peak / weights:.0%}")


{"state": state, "experts": experts, "offload": offload}[sys.argv[1]]()
