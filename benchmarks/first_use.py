"""Times kernel compilation on a fresh install: for quantizing, decoding and calibrating.

python benchmarks/first_use.py
"""

import os
import tempfile
from functools import partial

with tempfile.TemporaryDirectory() as empty_cache:
    # numba reads this variable when it is imported, so the imports come after it.
    os.environ["NUMBA_CACHE_DIR"] = empty_cache

    import torch
    from common import cpu_name, decode, random_model, seconds

    import sparsecal
    from sparsecal._hf.quantization.quantize_model import pack_model
    from sparsecal._hf.quantization.selection import QuantizationSpec

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model, ids = random_model("llama", num_hidden_layers=1, **sizes), torch.arange(3, 27)[None]
    print(cpu_name())
    print(f"quantizing: {seconds(partial(pack_model, model, QuantizationSpec('int4+4'))):.1f} s")
    with sparsecal.sparsify(model, {"model.layers.0.mlp.up_proj": 0.1}, kernels=True):
        print(f"prefill and the fused step: {seconds(partial(decode, model, ids, 3)):.1f} s")
    dense = random_model("llama", num_hidden_layers=1, **sizes)
    print(f"calibrating: {seconds(partial(sparsecal.calibrate, dense, [ids])):.1f} s")
