"""Tiny random models, test data, and reference implementations that use no sparsecal code."""

import math
import os
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal

import torch
from torch import nn

# No other size of the tiny models is 97, so an axis of this size is always the vocabulary.
VOCABULARY = 97
# These config values make a model tiny. Its large initial weights let masks change its output.
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
# This maps each family's name to its transformers class and its config values.
_FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "smollm3": ("SmolLM3ForCausalLM", _DECODER),
    "qwen": ("Qwen3ForCausalLM", _DECODER),
    "gemma": ("Gemma3ForCausalLM", _DECODER | {"sliding_window": 4}),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"sliding_window": 4}),
    "olmo2": ("Olmo2ForCausalLM", _DECODER),
    "granite": ("GraniteForCausalLM", _DECODER),
    "granitemoe": ("GraniteMoeForCausalLM", _EXPERTS),
    "granite4": (
        "GraniteMoeHybridForCausalLM",
        _DECODER
        | {"num_local_experts": 0, "shared_intermediate_size": 48, "mamba_n_heads": 4}
        | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"},
    ),
    "olmo3": ("Olmo3ForCausalLM", _DECODER),
    "ministral3": ("Ministral3ForCausalLM", _DECODER),
    "arcee": ("ArceeForCausalLM", _DECODER),
    "nemotron": ("NemotronForCausalLM", _DECODER),
    "lfm2": (
        "Lfm2ForCausalLM",
        _DECODER | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "qwen3_5": (
        "Qwen3_5ForCausalLM",
        _DECODER
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 12},
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        _DECODER
        | {"sliding_window": 4, "global_head_dim": 16, "hidden_size_per_layer_input": 8}
        | {"vocab_size_per_layer_input": VOCABULARY},
    ),
    "olmoe": ("OlmoeForCausalLM", _DECODER | {"num_experts": 4, "num_experts_per_tok": 2}),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", _SIZES),
    "opt": ("OPTForCausalLM", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": ("BloomForCausalLM", _SIZES),
    "mamba": ("MambaForCausalLM", _SIZES | {"state_size": 4}),
    "mixtral": ("MixtralForCausalLM", _EXPERTS),
    "qwen_moe": (
        "Qwen3MoeForCausalLM",
        _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gpt_oss": ("GptOssForCausalLM", _EXPERTS),
    "bart": (
        "BartForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
        | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.2},
    ),
    "deepseek": (
        "DeepseekV3ForCausalLM",
        _SIZES
        | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
    ),
    "rwkv": ("RwkvForCausalLM", _SIZES),
    "longformer": ("LongformerForMaskedLM", _SIZES | {"attention_window": 4}),
    "bert": ("BertForMaskedLM", _SIZES),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4}
        | {"num_layers": 2, "decoder_start_token_id": 0},
    ),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 16, "patch_size": 4}),
    "wav2vec2": (
        "Wav2Vec2Model",
        _SIZES
        | {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "feat_extract_norm": "layer"}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    ),
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_VIT = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
# This maps a family to its class that also reads images, its vision config, and other options.
_WITH_IMAGES = {
    "gemma": (
        "Gemma3ForConditionalGeneration",
        _VIT,
        {"mm_tokens_per_image": 4, "image_token_index": VOCABULARY + 1},
    ),
    "ministral3": ("Mistral3ForConditionalGeneration", _VIT | {"head_dim": 8}, {}),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        _VISION
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16},
        {"image_token_id": 2},
    ),
}


def tiny(family, seed=0, **changes):
    """Build a tiny transformers model with random weights, in eval mode.

    Args:
        family: A key of `_FAMILIES`, or one of `_WITH_IMAGES` followed by " with images".
        seed: The seed of the weights.
        changes: Config values that replace the defaults.
    """
    import transformers

    if family.endswith(" with images"):
        text_family = family.removesuffix(" with images")
        name, vision, options = _WITH_IMAGES[text_family]
        text_name, text = _FAMILIES[text_family]
        text = getattr(transformers, text_name).config_class(**text | changes)
        model_class = getattr(transformers, name)
        config = model_class.config_class(text_config=text, vision_config=dict(vision), **options)
        torch.manual_seed(seed)
        return model_class(config).eval()
    name, sizes = _FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(seed)
    return model_class(model_class.config_class(**sizes | changes)).eval()


def save_checkpoint(model, folder):
    """Save the model with a byte-level tokenizer of 256 tokens, and return the folder."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def mlp(seed=0):
    """Build a two-layer MLP with 16 inputs and 8 outputs."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 8))


def tokens(batches=3, size=2, length=24, seed=1):
    """Return a list of `batches` tensors [size, length] of random ids, with no special tokens."""
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randint(3, VOCABULARY, (batches, size, length), generator=generator))


def padded(sequences, side="right"):
    """Pad 1-D tensors of token ids into one batch, with `input_ids` and `attention_mask`."""
    pad = nn.utils.rnn.pad_sequence
    ids = pad(sequences, batch_first=True, padding_side=side)
    mask = pad([torch.ones_like(row) for row in sequences], batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": mask}


def by_sort(values, sparsity):
    """Compute the exact threshold by sorting: the smallest finite magnitude that is kept."""
    magnitudes = values.detach().flatten().float().abs()
    magnitudes = magnitudes[magnitudes.isfinite()].sort(descending=True).values
    kept = max(1, math.floor(len(magnitudes) * (1 - Decimal(str(sparsity)))))
    return magnitudes[kept - 1].item() if sparsity else 0.0


def is_lower_edge(threshold, exact):
    """Say whether a threshold is at most one histogram bin below the exact threshold."""
    return exact * (1 - 2**-8) - 2**-134 <= threshold <= exact


def linears(model):
    """Return the model's linear layers by name, including GPT-2's Conv1D."""
    class_names = ("Linear", "Conv1D")
    return {name: m for name, m in model.named_modules() if type(m).__name__ in class_names}


@contextmanager
def hooked(model, hook):
    """Call `hook(name, x)` before every linear layer. A tensor that it returns replaces x."""
    handles = [
        module.register_forward_pre_hook(lambda _, args, name=name: hook(name, args[0]))
        for name, module in linears(model).items()
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def inputs_of(model, batches):
    """Run the batches, and return all the inputs of each linear layer as one flat tensor."""
    seen = defaultdict(list)
    with hooked(model, lambda name, x: seen[name].append(x.flatten().clone())), torch.no_grad():
        for batch in batches:
            model(**batch) if isinstance(batch, dict) else model(batch)
    return {name: torch.cat(parts) for name, parts in seen.items()}


def masked_by_hand(model, thresholds, prefix=1, zeros=None):
    """Return a context manager that masks the model with plain PyTorch hooks.

    Args:
        model: A model whose layers get unpadded inputs [batch, tokens, in_features].
        thresholds: The threshold of each layer, by name. The output head always stays dense.
        prefix: How many tokens at the start of each sequence stay dense.
        zeros: If given, a dict that collects each layer's sparsity at every call.
    """

    def mask(name, x):
        if name in ("lm_head", "head") or name not in thresholds:
            return x
        keep = x.abs() >= thresholds[name]
        keep[:, :prefix] = True
        if zeros is not None:
            zeros.setdefault(name, []).append(((x * keep)[:, prefix:] == 0).float().mean().item())
        return x * keep

    return hooked(model, mask)


def torchrun(*arguments):
    """Run a script in two processes on the loopback address, and return what they printed."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    process = subprocess.run(
        [sys.executable, *launcher, *address, *map(str, arguments)],
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def hook_count(model):
    """Count the forward hooks and pre-hooks on all of a model's modules."""
    return sum(len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model.modules())


def counts(result):
    """Return how many input values a result has counted for each layer."""
    return result.to_frame()["count"].to_dict()


def assert_same(result, expected):
    """Assert that two results have exactly the same counts, max values and thresholds."""
    assert counts(result) == counts(expected)
    assert result.max_values() == expected.max_values()
    for sparsity in (None, 0.1, 0.9):
        assert result.thresholds(sparsity) == expected.thresholds(sparsity)


def assert_close(result, expected):
    """Assert that two results counted equally many values, which agree up to rounding."""
    import pytest

    assert counts(result) == counts(expected)
    assert result.max_values() == pytest.approx(expected.max_values(), rel=1e-3)
    assert result.thresholds() == pytest.approx(expected.thresholds(), rel=5e-3)


def with_biases(plan, size=1.0):
    """Return the plan with a random learned bias, of standard deviation `size`, at each layer."""
    entries = (
        replace(e, packed_bias=(size * torch.randn(e.layer.out_features)).numpy().tobytes())
        for e in plan.rules
    )
    return replace(plan, rules=tuple(entries))
