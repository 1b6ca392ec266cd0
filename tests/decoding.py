"""The models and the loop that the tests of both fused steps share."""

from contextlib import contextmanager
from functools import partial

import torch
import transformers
from support import inputs_of, masked_by_hand, tiny, tokens
from torch.nn.functional import silu

import sparsecal
from sparsecal._hf.acceleration.generate_calls import causal_output

CACHE_NAME = causal_output()[1]
LONG = {"max_position_embeddings": 1024}
SLIDING = {"use_sliding_window": True, "sliding_window": 40}
MIXED = SLIDING | {"layer_types": ["full_attention", "sliding_attention"]}
ROPE = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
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
}


def build(family="llama", **changes):
    """transformers starts biases at 0 and norms at 1, which would hide a step that ignores them."""
    model = tiny(family, **LONG | changes)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def own_thresholds(model):
    """Another quantile for each layer, so that q, k and v differ."""
    seen = inputs_of(model, tokens())
    experts = {
        f"{name}.{expert}.{product}": least * (1 + expert % 3)
        for name, module in expert_groups(model).items()
        for expert in range(1, len(module.down_proj))  # the first stays dense
        for product, least in (("gate_up_proj", 0.25), ("down_proj", 0.05))
    }
    return experts | {
        name: x.abs().float().quantile(0.3 + 0.1 * (at % 4)).item() * 1.001
        for at, (name, x) in enumerate(seen.items())
        if name != "lm_head"
    }


def expert_groups(model):
    return {name: each for name, each in model.named_modules() if name.endswith(".experts")}


@contextmanager
def all_masked_by_hand(model, thresholds, prefix=1):
    """`masked_by_hand`, and one sequence's experts, token by token."""

    def forward(name, module, states, chosen, shares):
        def product(key, expert, x, token):
            least = thresholds.get(f"{name}.{expert}.{key}", 0) if token >= prefix else 0
            return getattr(module, key)[expert] @ (x * (x.abs() >= least))

        out = torch.zeros_like(states)
        for token, x in enumerate(states):
            for expert, share in zip(chosen[token].tolist(), shares[token], strict=True):
                gate, up = product("gate_up_proj", expert, x, token).chunk(2)
                out[token] += share * product("down_proj", expert, silu(gate) * up, token)
        return out

    for name, module in expert_groups(model).items():
        module.forward = partial(forward, name, module)
    with masked_by_hand(model, thresholds, prefix):
        yield
    for module in expert_groups(model).values():
        del module.forward


def fused_obstacle(model):
    found = sparsecal.decoding(model)
    return None if found.path == "fused step" else found.reason


def step_by_step(model, ids, prompt=3, cache=None, fused=None):
    """The logits after each token from the prompt's last on, and the cache."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    logits = [model(ids[:, :prompt], **{CACHE_NAME: cache}).logits[:, -1]]
    for at in range(prompt, ids.shape[1]):
        logits.append(model(ids[:, at : at + 1], **{CACHE_NAME: cache}).logits[:, -1])
        assert fused is None or (fused_obstacle(model) is None) == fused
    return torch.cat(logits), cache


def assert_nearly_all_close(got, expected):
    """Rounding may move one input across its threshold, which shifts that token's logits.

    A token whose logits are all zero is off by 1.
    """
    errors = (got - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.quantile(0.9) < 1e-3 and errors.mean() < 1e-2 and errors.max() < 0.5, errors
