"""Tiny models and reference implementations for testing the fused step on a CPU and a GPU."""

from contextlib import contextmanager
from functools import partial

import torch
import transformers
from support import inputs_of, masked_by_hand, tiny, tokens
from torch.nn.functional import silu

import sparsecal
from sparsecal._hf.acceleration.generate_calls import causal_output

# This is the keyword under which a model's forward takes its KV cache.
CACHE_NAME = causal_output()[1]
LONG = {"max_position_embeddings": 1024}
SLIDING = {"use_sliding_window": True, "sliding_window": 40}
MIXED = SLIDING | {"layer_types": ["full_attention", "sliding_attention"]}
ROPE = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Each case has a family of `support.tiny`, and changes to its config. The GPU's step supports these
# first cases, and the CPU's step also supports those that are added below.
FAMILIES = {
    "llama": ("llama", {}),
    "biases and ties": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3, "num_key_value_heads": 4}),
    "yarn": ("llama", {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 16.0}}),
    "six queries a key": (
        "llama",
        {
            "hidden_size": 192,
            "num_attention_heads": 6,
            "num_key_value_heads": 1,
            "head_dim": 40,
            "initializer_range": 0.08,
        },
    ),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", MIXED),
    "qwen3": ("qwen", MIXED),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
}
GPU_FAMILIES = list(FAMILIES)
ALTERNATING = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 6}
PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
SCALES = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 16.0}
GROWING = YARN | {"llama_4_scaling_beta": 0.5}
ROPE_BY_TYPE = {
    "full_attention": YARN,
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
RECURRENT_LAST = {"layer_types": ["full_attention", "linear_attention"]}
FAMILIES |= {
    "gemma2": ("gemma2", ALTERNATING | CAPS | {"attn_implementation": "eager"}),
    "gemma3": ("gemma", ALTERNATING | CAPS),
    "gemma3 with images": ("gemma with images", ALTERNATING),
    "phi3": ("phi3", {"sliding_window": 40}),
    "phi4, with part of each head turned": ("phi3", {"rope_parameters": PARTIAL}),
    "olmo2": ("olmo2", {}),
    "granite": ("granite", SCALES | {"attention_multiplier": 0.1, "mlp_bias": True}),
    "granite with experts": ("granitemoe", SCALES | {"attention_multiplier": 0.1}),
    "qwen3 with experts": ("qwen_moe", SLIDING | {"num_experts": 8, "num_experts_per_tok": 3}),
    "qwen3 with one plain block": ("qwen_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "mixtral": ("mixtral", {"sliding_window": 40}),
    "granite4": ("granite4", SCALES | {"attention_multiplier": 0.1}),
    "olmo3": ("olmo3", ALTERNATING | {"rope_parameters": ROPE_BY_TYPE}),
    "ministral3": ("ministral3", {"rope_parameters": GROWING, "sliding_window": 40}),
    "ministral3 with images": ("ministral3 with images", {"rope_parameters": GROWING}),
    "arcee": ("arcee", {"mlp_bias": True}),
    "nemotron": ("nemotron", {}),
    "lfm2": ("lfm2", {"conv_bias": True}),
    "qwen3.5": ("qwen3_5", {}),
    "qwen3.5 with images": ("qwen3_5 with images", RECURRENT_LAST),
}


def build(family="llama", **changes):
    """Build a tiny model with a long context, and with random biases and norm weights.

    transformers starts biases at 0 and norms at 1, which would hide a kernel that ignores them.
    """
    model = tiny(family, **LONG | changes)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def varied_thresholds(model):
    """Return a threshold for each layer but the head, and for each expert but the first.

    Neighbouring layers get different quantiles of their inputs, so that q, k and v differ.
    """
    inputs = inputs_of(model, tokens())
    experts = {
        f"{name}.{expert}.{projection}": threshold * (1 + expert % 3)
        for name, module in expert_groups(model).items()
        for expert in range(1, len(module.down_proj))
        for projection, threshold in (("gate_up_proj", 0.25), ("down_proj", 0.05))
    }
    return experts | {
        name: x.abs().float().quantile(0.3 + 0.1 * (index % 4)).item() * 1.001
        for index, (name, x) in enumerate(inputs.items())
        if name != "lm_head"
    }


def expert_groups(model):
    """Return the modules that hold fused experts, by name."""
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


@contextmanager
def all_masked_by_hand(model, thresholds, prefix=1):
    """Mask a model as `masked_by_hand` does, and mask its experts too. It takes one sequence."""

    def forward(name, module, states, top_experts, top_weights):
        def project(projection, expert, x, token):
            threshold = thresholds.get(f"{name}.{expert}.{projection}", 0) if token >= prefix else 0
            return getattr(module, projection)[expert] @ (x * (x.abs() >= threshold))

        out = torch.zeros_like(states)
        for token, x in enumerate(states):
            for expert, weight in zip(top_experts[token].tolist(), top_weights[token], strict=True):
                gate, up = project("gate_up_proj", expert, x, token).chunk(2)
                out[token] += weight * project("down_proj", expert, silu(gate) * up, token)
        return out

    for name, module in expert_groups(model).items():
        module.forward = partial(forward, name, module)
    with masked_by_hand(model, thresholds, prefix):
        yield
    for module in expert_groups(model).values():
        del module.forward


def fused_fallback_reason(model):
    """Return why the model's last token did not use the fused step, or None if it did."""
    decoding = sparsecal.decoding(model)
    return None if decoding.path == "fused step" else decoding.reason


def step_by_step(model, ids, prompt=3, cache=None, fused=None):
    """Prefill a prompt, and then feed the remaining tokens to the model one at a time.

    Args:
        model: A causal language model.
        ids: The token ids, [batch, tokens].
        prompt: The number of tokens to prefill.
        cache: The KV cache to use. The default is a new `DynamicCache`.
        fused: Asserts that every decoded token uses the fused step (True), or that none does
            (False). None asserts nothing.

    Returns:
        The logits after the prompt and after each later token, concatenated as [calls * batch,
        vocabulary], and the cache.
    """
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    logits = [model(ids[:, :prompt], **{CACHE_NAME: cache}).logits[:, -1]]
    for position in range(prompt, ids.shape[1]):
        logits.append(model(ids[:, position : position + 1], **{CACHE_NAME: cache}).logits[:, -1])
        assert fused is None or (fused_fallback_reason(model) is None) == fused
    return torch.cat(logits), cache


def assert_nearly_all_close(got, expected):
    """Assert that logits [tokens, vocabulary] agree closely for all but a few tokens.

    A rounding error may move one input across its threshold, which shifts that token's logits. The
    limit on the largest error still catches a token whose logits are all zero, as its error is 1.
    """
    errors = (got - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.quantile(0.9) < 1e-3 and errors.mean() < 1e-2 and errors.max() < 0.5, errors
