"""Converts a transformers checkpoint for llama.cpp and runs it there, as a baseline.

This needs `gguf` and `llama-cpp-python`. Build the latter from source, so that it uses this CPU's
instructions, and set LLAMA_CPP to the `vendor/llama.cpp` folder of its source package.
CONTRIBUTING.md has the steps.

On a CPU with AMX, GCC 12 drops part of `ggml_tile_config_init`, and the result crashes with an
illegal instruction. Put a memory barrier before its `_tile_loadconfig`, or use another compiler.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.managers import BaseManager
from pathlib import Path

import gguf
import llama_cpp as api
import numpy as np
import torch
from huggingface_hub import snapshot_download

api.llama_backend_init()
_QUIET = api.llama_log_callback(lambda *_: None)
api.llama_log_set(_QUIET, None)


def instructions():
    """Return llama.cpp's list of the CPU instructions it uses. A generic build would flatter us."""
    return api.llama_print_system_info().decode()


def _f16_gguf(checkpoint, folder):
    """Return the checkpoint as an F16 GGUF file, converting it if the file is missing."""
    if not (path := Path(folder, "F16.gguf")).exists():
        files = checkpoint
        if not Path(checkpoint).is_dir():
            files = snapshot_download(checkpoint, allow_patterns=["*.json", "*.jinja", "model*"])
        script = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
        if not any(Path(files).glob("tokenizer*")):
            script = Path(__file__).with_name("convert_to_gguf.py")
        command = [sys.executable, script, files, "--outtype=f16", "--outfile", f"{path}.part"]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
        Path(f"{path}.part").rename(path)
    return path


@torch.no_grad()
def importance(model, batches):
    """Compute the importance matrix, {llama.cpp's name of a weight: each input's mean square}.

    As in llama-imatrix, the head is left out. Unlike there, fused experts are left out too.
    """
    names, sums = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.model.layers)), {}

    def gguf_names(name):
        # llama.cpp splits the fused projection of Granite 4's MLP.
        name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
        parts = (name.replace("shared_mlp.input_linear", f"mlp.{p}_proj") for p in ("gate", "up"))
        return {f"{names.get_name(part)}.weight" for part in parts}

    def add(name, _, args):
        squares = args[0].float().square().flatten(0, -2).mean(0).numpy()
        sums[name] = sums.get(name, 0) + squares / len(batches)

    with ExitStack() as hooks:
        for name, module in model.model.named_modules(prefix="model"):
            if isinstance(module, torch.nn.Linear):
                for gguf_name in gguf_names(name):
                    hooks.enter_context(module.register_forward_pre_hook(partial(add, gguf_name)))
        for batch in batches:
            model.model(**batch)
    return sums


class _Importance(ctypes.Structure):
    """The struct `llama_model_imatrix_data` of llama.h. An empty one ends an array of them."""

    _fields_ = (("name", ctypes.c_char_p), ("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def convert(checkpoint, folder, format_name, imatrix):
    """Quantize a checkpoint as llama-quantize does, and return the path of the GGUF file.

    Args:
        checkpoint: A local folder, or a name on the Hub.
        folder: Where the GGUF files go. A file that is already there is reused.
        format_name: One of llama.cpp's formats, such as "Q4_0".
        imatrix: The result of `importance`, or an empty dict for none.
    """
    if not (path := Path(folder, f"{format_name}.gguf")).exists():
        source, options = _f16_gguf(checkpoint, folder), api.llama_model_quantize_default_params()
        options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{format_name}")
        options.nthread = torch.get_num_threads()
        entries = [(name.encode(), x.ctypes.data, x.size) for name, x in imatrix.items()]
        table = (_Importance * (len(entries) + 1))(*entries)
        if imatrix:
            options.imatrix = ctypes.cast(table, dict(options._fields_)["imatrix"])
        unfinished = path.with_suffix(".part")
        assert not api.llama_model_quantize(bytes(source), bytes(unfinished), ctypes.byref(options))
        unfinished.rename(path)
    return path


class _Llama:
    """A GGUF model and one context, driven through llama.cpp's C interface."""

    def __init__(self, path, context, threads, flash_attention):
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_threads = options.n_threads_batch = threads
        options.n_ctx = options.n_batch = context
        options.flash_attn_type = int(flash_attention)
        self.context = api.llama_init_from_model(self.model, options)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))

    def _feed(self, ids):
        """Append tokens to the sequence, and return the logits that follow the last one."""
        # The batch holds only this array's address, so a variable must keep the array alive.
        tokens = (api.llama_token * len(ids))(*ids)
        assert api.llama_decode(self.context, api.llama_batch_get_one(tokens, len(ids))) == 0
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.context, -1), (self.vocabulary,))

    def _restart(self):
        api.llama_memory_clear(api.llama_get_memory(self.context), True)

    def speed(self, prompt, tokens):
        """Decode greedily, and return (decoded tokens per second, seconds to first token)."""
        self._restart()
        start = time.perf_counter()
        token = int(self._feed(prompt).argmax())
        first = time.perf_counter()
        for _ in range(tokens - 1):
            token = int(self._feed([token]).argmax())
        return (tokens - 1) / (time.perf_counter() - first), first - start

    def logits(self, ids, first):
        """Return one sequence's logits [tokens, vocabulary], from the position `first` on."""
        self._restart()
        batch = api.llama_batch_init(len(ids), 0, 1)
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, i, i >= first
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        assert api.llama_decode(self.context, batch) == 0
        api.llama_batch_free(batch)
        shape = len(ids) - first, self.vocabulary
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), shape).copy()


class _Process(BaseManager):
    """A child process that hosts a `_Llama`."""


_Process.register("Llama", _Llama)


@contextmanager
def llama_cpp(path, context=512, flash_attention=True):
    """Yield a `_Llama` that runs in its own process, so that it shares no threads with torch."""
    with _Process(ctx=multiprocessing.get_context("spawn")) as process:
        yield process.Llama(path, context, torch.get_num_threads(), flash_attention)
