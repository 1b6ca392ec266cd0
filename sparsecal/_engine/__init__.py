"""The inference engine, which runs a decoder-only model from a plain description and its arrays.

Only the GPU back end imports torch. The modules, from the top down:

- folder.py opens an exported folder, and decoder.py defines the description of a model.
- engine.py offers prefill and decoding on a CPU, with the KV cache of kv_cache.py.
- step.py is the compiled forward pass. It calls attention.py, recurrent.py and norms.py.
- gemv.py is the sparse matmul for decoding, and gemm.py is the dense matmul for prefill. Their
  inner loops are in gemv_instructions.py and gemm_instructions.py.
- head.py is the output head that works in two stages.
- quantize.py quantizes weights, and tiles.py defines how they are packed.
- gpu.py and gpu_kernels.py decode on a GPU.

These terms are used throughout:

- A row is all the weights that one input channel multiplies, so weights are stored input-major, as
  [inputs, outputs]. _schemes.py explains base rows and residual rows.
- A dense token is one that is not masked.
- `like` is a dtype carrier: an empty array from `simd.FORMATS` that stands for the model's dtype.
- A function whose first parameters are `begin` and `end` is a task for the thread pool
  (_jit/pool.py) or for `parallel_for`. Each call does the part `range(begin, end)` of the work.
"""
