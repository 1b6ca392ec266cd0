"""How long compiling takes on a fresh install, at each stage of a tiny model's way.

python benchmarks/first_use.py
"""

import os
import tempfile
from functools import partial

with tempfile.TemporaryDirectory() as empty_cache:
    os.environ["NUMBA_CACHE_DIR"] = empty_cache  # numba reads it when it is imported

    import torch
    from common import cpu_name, decode, random_model, seconds

    import sparsecal
    from sparsecal._hf.quantization.quantize_model import pack_model

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model, ids = random_model("llama", num_hidden_layers=1, **sizes), torch.arange(3, 27)[None]
    print(cpu_name())
    print(f"rounding: {seconds(partial(pack_model, model, 'int4+4')):.1f} s")
    with sparsecal.sparsify(model, {"model.layers.0.mlp.up_proj": 0.1}, kernels=True):
        print(f"a prompt and the fused step: {seconds(partial(decode, model, ids, 3)):.1f} s")
    dense = random_model("llama", num_hidden_layers=1, **sizes)
    print(f"calibrating: {seconds(partial(sparsecal.calibrate, dense, [ids])):.1f} s")
