"""The calibrator's memory a layer, and a big model's peak memory when it is offloaded.

python benchmarks/memory.py state | offload
"""

import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import torch
from common import MODEL
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import sparsecal


def state():
    model = torch.nn.ModuleList(torch.nn.Linear(576, 1) for _ in range(20))
    sparsecal.calibrate(model[0], torch.randn(4, 512, 576))  # loads the compiled kernels
    tracemalloc.start()  # the tables and histograms are numpy arrays, which it sees
    with tempfile.TemporaryDirectory() as folder, sparsecal.Calibrator(model, output=folder) as cal:
        for batch in range(1, 1001):
            x = torch.randn(512, 576)
            for layer in model:
                layer(x)
            if batch in (10, 1000):
                cal.flush()
                size = tracemalloc.get_traced_memory()[0] / len(model)
                print(f"{batch} batches: {size / 1e6:.3f} MB a layer")


def save_big_model(folder):
    """A random Llama whose shards are written one at a time."""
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


{"state": state, "offload": offload}[sys.argv[1]]()
