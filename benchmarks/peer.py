"""llama.cpp, on the weights of a transformers Llama or Qwen3-MoE.

Needs `gguf` and `llama-cpp-python`, built from source so that it uses this CPU's instructions:
pip install gguf llama-cpp-python --no-binary llama-cpp-python

On a CPU with AMX, GCC 12 drops part of `ggml_tile_config_init`, and the result crashes with an
illegal instruction. Put a memory barrier before its `_tile_loadconfig`, or use another compiler.
"""

import ctypes
import multiprocessing
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.managers import BaseManager
from pathlib import Path

import gguf
import llama_cpp as api
import numpy as np
import torch
from transformers import AutoModelForCausalLM

api.llama_backend_init()
_QUIET = api.llama_log_callback(lambda *_: None)
api.llama_log_set(_QUIET, None)


def _weights(model):
    """A tied head is left out, and experts' gates and ups come apart, as llama.cpp expects."""
    for name, weight in model.named_parameters():
        name, weight = name.removesuffix(".weight") + ".weight", weight.detach()
        if "gate_up_proj" in name:
            halves = zip(("gate", "up"), weight.chunk(2, 1), strict=True)
            yield from ((name.replace("gate_up", half), own.contiguous()) for half, own in halves)
        else:
            yield name, weight


def _write_f16(checkpoint, path):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    config, has_experts = model.config, model.config.model_type == "qwen3_moe"
    family = gguf.MODEL_ARCH.QWEN3MOE if has_experts else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family])
    if has_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    for name, weight in _weights(model):
        if not has_experts and ("q_proj" in name or "k_proj" in name):  # its RoPE pairs neighbours
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).swapaxes(1, 2).flatten(0, 2)
        stored = weight.float() if weight.dim() == 1 or "mlp.gate." in name else weight.half()
        writer.add_tensor(names.get_name(name, [".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def importance(model, batches):
    """{llama.cpp's name of a weight: each input's mean square}, as llama-imatrix measures it.

    Like that tool, it leaves the head out.
    """
    names, sums = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.model.layers)), {}

    def add(name, _, args):
        sums[name] = sums.get(name, 0) + args[0].square().mean((0, 1)).numpy() / len(batches)

    with ExitStack() as hooks:
        for name, module in model.model.named_modules(prefix="model"):
            if isinstance(module, torch.nn.Linear):
                hook = partial(add, f"{names.get_name(name)}.weight")
                hooks.enter_context(module.register_forward_pre_hook(hook))
        for batch in batches:
            model.model(**batch)
    return sums


class _Importance(ctypes.Structure):
    """`llama_model_imatrix_data` of llama.h. A list of them ends with an empty one."""

    _fields_ = (("name", ctypes.c_char_p), ("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def convert(checkpoint, folder, kind, pure=False, imatrix=None):
    """The GGUF file of a kind such as "Q4_0", as llama-quantize makes it.

    That gives the head more bits, unless `pure`. `imatrix` is from `importance`. Files that are in
    the folder are used again.
    """
    source = Path(folder, "F16.gguf")
    path = Path(folder, f"{kind}{'-pure' * pure}{'-imatrix' * bool(imatrix)}.gguf")
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        _write_f16(checkpoint, source)
    if kind == "F16":
        return source
    if not path.exists():
        options = api.llama_model_quantize_default_params()
        options.ftype, options.pure = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}"), pure
        options.nthread = torch.get_num_threads()
        if imatrix:
            entries = [(name.encode(), x.ctypes.data, x.size) for name, x in imatrix.items()]
            table = (_Importance * (len(entries) + 1))(*entries)
            options.imatrix = ctypes.cast(table, dict(options._fields_)["imatrix"])
        unfinished = path.with_suffix(".part")
        assert not api.llama_model_quantize(bytes(source), bytes(unfinished), ctypes.byref(options))
        unfinished.rename(path)
    return path


class _Llama:
    def __init__(self, path, context, threads):
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_threads = options.n_threads_batch = threads
        options.n_ctx = options.n_batch = context
        self.context = api.llama_init_from_model(self.model, options)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))

    def _feed(self, ids):
        """The logits after these further tokens."""
        tokens = (api.llama_token * len(ids))(*ids)  # named, since the batch holds only its address
        assert api.llama_decode(self.context, api.llama_batch_get_one(tokens, len(ids))) == 0
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.context, -1), (self.vocabulary,))

    def _restart(self):
        api.llama_memory_clear(api.llama_get_memory(self.context), True)

    def speed(self, prompt, tokens):
        """Greedy decoding: tokens a second after the first, and seconds to the first."""
        self._restart()
        start = time.perf_counter()
        token = int(self._feed(prompt).argmax())
        first = time.perf_counter()
        for _ in range(tokens - 1):
            token = int(self._feed([token]).argmax())
        return (tokens - 1) / (time.perf_counter() - first), first - start

    def logits(self, ids, first):
        """[tokens, vocabulary] for one sequence, from its token number `first` on."""
        self._restart()
        batch = api.llama_batch_init(len(ids), 0, 1)
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, at >= first
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        assert api.llama_decode(self.context, batch) == 0
        api.llama_batch_free(batch)
        shape = len(ids) - first, self.vocabulary
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), shape).copy()


class _Process(BaseManager):
    pass


_Process.register("Llama", _Llama)


@contextmanager
def llama_cpp(path, context=512):
    """A `_Llama` in a process of its own, so that it shares no threads with torch."""
    with _Process(ctx=multiprocessing.get_context("spawn")) as process:
        yield process.Llama(path, context, torch.get_num_threads())
