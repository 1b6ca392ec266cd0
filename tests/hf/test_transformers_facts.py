"""What sparsecal assumes of transformers. If one fails, a new release has changed it."""

import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from support import tiny, tokens
from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

import sparsecal
from sparsecal._hf import families
from sparsecal._hf.acceleration.generate_calls import causal_output
from sparsecal._hf.acceleration.shared_cache import cache_fallback_reason
from sparsecal._hf.acceleration.to_decoder import step_modules
from sparsecal._hf.checkpoints import auto
from sparsecal._hf.dummy_inputs import example_for
from sparsecal._model import transformers_facts

IDS = tokens(1, size=1, length=9)[0]

pytestmark = pytest.mark.usefixtures("no_gradients")


def test_no_other_folder_names_a_module_inside_transformers():
    root = Path(sparsecal.__file__).parent
    pattern = re.compile(r"""(from |import |["'])transformers\.[a-z]""")
    naming = {path for path in root.rglob("*.py") if pattern.search(path.read_text("utf-8"))}
    outside = {path.name for path in naming if "_hf" not in path.parts}
    assert outside <= {"transformers_facts.py"}  # the little that measuring needs


def test_models_and_conv1d_are_where_they_were():
    model = tiny("gpt2")
    layer = model.transformer.h[0].attn.c_attn
    assert transformers_facts.is_transformers_model(
        model
    ) and not transformers_facts.is_transformers_model(layer)
    assert (
        transformers_facts.is_conv1d(layer) and layer.weight.shape[1] == 3 * layer.weight.shape[0]
    )


@pytest.mark.parametrize(("family", "causal"), [("llama", True), ("mamba", True), ("bert", False)])
def test_a_model_shows_whether_it_is_causal(family, causal):
    assert transformers_facts.is_causal(tiny(family)) is causal


def test_the_hooks_that_capture_outputs_do_nothing_otherwise():
    before = (model := tiny("llama"))(IDS).logits
    model(IDS, output_hidden_states=True)
    hooks = [hook for module in model.modules() for hook in module._forward_hooks.values()]
    assert all(map(transformers_facts.is_idle_hook, hooks)) and torch.equal(
        model(IDS).logits, before
    )


def test_tied_weights_are_listed_on_the_model():
    model = tiny("llama", tie_word_embeddings=True)
    assert model.all_tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}
    model.lm_head = nn.Identity()
    transformers_facts.forget_lost_ties(model)
    model.tie_weights()
    assert not list(model.lm_head.parameters())


def test_trainers_folders():
    assert transformers_facts.CHECKPOINT_PREFIX == PREFIX_CHECKPOINT_DIR


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_is_made_of_the_parts_that_the_fused_step_knows(family):
    sizes = {"num_hidden_layers": 1, "head_dim": 128}
    config = transformers.AutoConfig.for_model(
        family, **{"text_config": sizes} if family == "gemma3" else sizes
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    parts = (each for each in step_modules(model) if not type(each).__module__.startswith("torch."))
    assert families.family_of(model) is families.FAMILIES[family]
    assert all(families.is_part_of(model, each) for each in parts)
    text = config.get_text_config()
    window = families.window_of(families.FAMILIES[family], text, 0)
    assert window in (None, getattr(text, "sliding_window", None))


@pytest.mark.parametrize("window", [None, 4])
def test_a_dynamic_cache_is_its_tensors_and_a_count(window):
    model, (kind, name) = tiny("mistral", sliding_window=window), causal_output()
    output, filled = model(IDS[:, :8]), model(IDS[:, :2])[name]
    cache = output[name]
    assert type(output) is kind and cache_fallback_reason(cache) is None
    assert cache.layers[0].keys.shape[2] == (window - 1 if window else 8)
    for own, other in zip(filled.layers, cache.layers, strict=True):
        own.keys, own.values, own.cumulative_length = other.keys, other.values, 8
    assert torch.equal(*(model(IDS[:, 8:], **{name: each}).logits for each in (cache, filled)))


def test_other_caches():
    assert "StaticCache" in cache_fallback_reason(
        transformers.StaticCache(tiny("llama").config, 16)
    )
    assert (
        transformers_facts.cache_length(
            transformers_facts.cache_in(tiny("mamba")(IDS, use_cache=True))
        )
        > 0
    )


def test_generate_says_how_many_tokens_are_new_and_passes_a_cache_from_the_start():
    model, seen = tiny("llama"), []
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True)
    model.generate(IDS, max_new_tokens=1)
    assert transformers_facts.cache_in(seen[0]) is not None
    assert (
        "next_sequence_length" in inspect.signature(model.prepare_inputs_for_generation).parameters
    )


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_fused_experts_call_a_registered_forward_and_can_be_taken_apart(family):
    module = tiny(family).model.layers[0].mlp.experts
    x, expert = torch.randn(3, module.config.hidden_size), torch.zeros(3, dtype=torch.long)
    expected, ends = (
        module(x, expert[:, None], torch.ones(3, 1)),
        torch.full([len(module.down_proj)], 3),
    )
    assert transformers_facts.fused_projections(module)["gate_up_proj"][0] == x.shape[1]

    def product(name, rows):
        return transformers_facts.project_experts(
            module, module.config, name, rows, expert, ends.int()
        )

    torch.testing.assert_close(
        transformers_facts.through_experts(module, x, expert, product), expected
    )
    transformers_facts.register_forward("probe", lambda *_: "called")
    module.config._experts_implementation_internal = "probe"
    assert module(x, expert[:, None], torch.ones(3, 1)) == "called"


def test_llama_4_stacks_its_experts():
    with torch.device("meta"):
        model = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(num_hidden_layers=1))
    assert any(map(transformers_facts.is_stacked, model.modules()))


def test_a_false_name_for_the_weights_is_printed(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    setattr(model.config, transformers_facts.WEIGHTS_FILE_KEY, "(a message)")
    with pytest.raises(ValueError, match="a message"):
        type(model).from_pretrained(tmp_path, config=model.config)


def test_the_auto_classes(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    assert auto.text_class(model.config) is type(model) and auto.opens_as_causal(model)
    assert (
        not auto.opens_as_causal(tiny("t5")) and auto.text_class(transformers.ViTConfig()) is None
    )


@pytest.mark.parametrize("family", ["llama", "t5", "vit", "wav2vec2"])
def test_a_config_says_what_input_its_model_takes(family):
    model = tiny(family)
    assert model(**example_for(model))[0].isfinite().all()
