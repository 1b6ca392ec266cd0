"""Tests what sparsecal assumes of transformers. A failure means that a release has changed it."""

import inspect
import re
import traceback
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from support import tiny, tokens
from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

import sparsecal
from sparsecal._hf import families
from sparsecal._hf.acceleration.generate_calls import causal_output
from sparsecal._hf.acceleration.shared_cache import cache_fallback_reason
from sparsecal._hf.acceleration.to_decoder import step_modules
from sparsecal._hf.checkpoints import auto
from sparsecal._hf.dummy_inputs import example_for
from sparsecal._hf.serialization.hf_quantizer import Quantizer
from sparsecal._model import transformers_facts

IDS = tokens(1, size=1, length=9)[0]

pytestmark = pytest.mark.usefixtures("no_gradients")


def test_no_other_folder_names_a_module_inside_transformers():
    root = Path(sparsecal.__file__).parent
    pattern = re.compile(r"""(from |import |["'])transformers\.[a-z]""")
    naming = {path for path in root.rglob("*.py") if pattern.search(path.read_text("utf-8"))}
    outside = {path.name for path in naming if "_hf" not in path.parts}
    # This one file holds the little that measuring needs.
    assert outside <= {"transformers_facts.py"}


def test_models_and_conv1d_are_where_they_were():
    model = tiny("gpt2")
    layer = model.transformer.h[0].attn.c_attn
    assert transformers_facts.is_transformers_model(model)
    assert not transformers_facts.is_transformers_model(layer)
    assert transformers_facts.is_conv1d(layer)
    assert layer.weight.shape[1] == 3 * layer.weight.shape[0]


@pytest.mark.parametrize(("family", "causal"), [("llama", True), ("mamba", True), ("bert", False)])
def test_a_model_shows_whether_it_is_causal(family, causal):
    assert transformers_facts.is_causal(tiny(family)) is causal


@pytest.mark.parametrize(
    "add_hooks",
    [
        lambda model: model(IDS, output_hidden_states=True),
        lambda model: model.gradient_checkpointing_enable(),
    ],
    ids=["output_hidden_states", "gradient checkpointing"],
)
def test_the_hooks_that_transformers_leaves_behind_are_recognised_and_change_nothing(add_hooks):
    model = tiny("llama")
    before = model(IDS).logits
    add_hooks(model)
    hooks = [hook for module in model.modules() for hook in module._forward_hooks.values()]
    assert hooks and all(map(transformers_facts.is_idle_hook, hooks))
    assert not transformers_facts.is_idle_hook(lambda *_: None)
    assert torch.equal(model(IDS).logits, before)


def test_tied_weights_are_listed_on_the_model():
    model = tiny("llama", tie_word_embeddings=True)
    assert model.all_tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}
    model.lm_head = nn.Identity()
    transformers_facts.drop_broken_ties(model)
    model.tie_weights()
    assert not list(model.lm_head.parameters())


def test_trainers_folders():
    assert transformers_facts.CHECKPOINT_PREFIX == PREFIX_CHECKPOINT_DIR


def model_of(family, **text):
    """Build the class that `FAMILIES` names, in a variant that has only blocks with attention."""
    if family == "granitemoehybrid":
        text = {"layer_types": ["full_attention"] * text["num_hidden_layers"]} | text
        text |= {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_heads": 4}
    if text_family := {"gemma3": "gemma", "mistral3": "ministral3", "qwen3_5": "qwen3_5"}.get(
        family
    ):
        return tiny(f"{text_family} with images", **text)
    config = transformers.AutoConfig.for_model(family, **text)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_is_made_of_the_parts_that_the_fused_step_knows(family):
    with torch.device("meta"):
        model = model_of(family, num_hidden_layers=2, num_key_value_heads=2, head_dim=128)
    modules = (m for m in step_modules(model) if not type(m).__module__.startswith("torch."))
    assert families.family_of(model) is families.FAMILIES[family]
    assert all(families.is_family_module(model, module) for module in modules)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_block_attends_to_as_many_tokens_as_its_family_says(family):
    """Every config asks for a window in the first block only. Families read that differently."""
    text = {"vocab_size": 97, "pad_token_id": 0, "hidden_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    text |= {"intermediate_size": 16, "moe_intermediate_size": 16}
    text |= {"use_sliding_window": True, "sliding_window": 4}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    if family.startswith(("granitemoehybrid", "qwen3_5", "lfm2")):
        # These have no code for a block with a window.
        text["layer_types"] = ["full_attention"] * 2
    model = model_of(family, **text)
    model.set_attn_implementation("eager")
    attentions = model.eval()(IDS, output_attentions=True, use_cache=False).attentions
    attended = [int(weights[0, 0, -1].count_nonzero()) for weights in attentions]
    windows = [
        families.window_of(families.FAMILIES[family], model.config.get_text_config(), block)
        for block in range(2)
    ]
    assert attended == [window or IDS.shape[1] for window in windows]


@pytest.mark.parametrize("window", [None, 4])
def test_a_dynamic_cache_is_its_tensors_and_a_count(window):
    model, (output_class, name) = tiny("mistral", sliding_window=window), causal_output()
    output, filled = model(IDS[:, :8]), model(IDS[:, :2])[name]
    cache = output[name]
    assert type(output) is output_class and cache_fallback_reason(cache) is None
    assert cache.layers[0].keys.shape[2] == (window - 1 if window else 8)
    for layer, other in zip(filled.layers, cache.layers, strict=True):
        layer.keys, layer.values, layer.cumulative_length = other.keys, other.values, 8
    assert torch.equal(*(model(IDS[:, 8:], **{name: past}).logits for past in (cache, filled)))


def test_other_caches():
    static = transformers.StaticCache(tiny("llama").config, 16)
    assert "StaticCache" in cache_fallback_reason(static)
    recurrent = transformers_facts.cache_in(tiny("mamba")(IDS, use_cache=True))
    assert transformers_facts.cache_length(recurrent) > 0


def test_generate_says_how_many_tokens_are_new_and_passes_a_cache_from_the_start():
    model, seen = tiny("llama"), []
    model.register_forward_pre_hook(lambda _, __, kwargs: seen.append(kwargs), with_kwargs=True)
    model.generate(IDS, max_new_tokens=1)
    assert transformers_facts.cache_in(seen[0]) is not None
    assert (
        "next_sequence_length" in inspect.signature(model.prepare_inputs_for_generation).parameters
    )


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_generate_is_on_the_stack_under_its_own_name_while_it_calls_the_model(family):
    """With the cache off, `_model/scopes.py` tells a prompt from a scoring call only by this."""
    model, is_on_stack = tiny(family), []

    def look_at_stack(*_):
        names = [frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None)]
        is_on_stack.append("GenerationMixin.generate" in names)

    model.register_forward_pre_hook(look_at_stack)
    model.generate(IDS, min_new_tokens=2, max_new_tokens=2, use_cache=False)
    model(IDS)
    assert is_on_stack == [True, True, False]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_fused_experts_call_a_registered_forward_and_can_be_taken_apart(family):
    module = tiny(family).model.layers[0].mlp.experts
    x, expert = torch.randn(3, module.config.hidden_size), torch.zeros(3, dtype=torch.long)
    expected = module(x, expert[:, None], torch.ones(3, 1))
    ends = torch.full([len(module.down_proj)], 3, dtype=torch.int32)
    assert transformers_facts.fused_projections(module)["gate_up_proj"][0] == x.shape[1]

    def project(name, rows):
        return transformers_facts.project_experts(module, module.config, name, rows, expert, ends)

    torch.testing.assert_close(
        transformers_facts.through_experts(module, x, expert, project), expected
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


@pytest.mark.filterwarnings("ignore:no tokenizer")
def test_a_quantizer_can_change_the_config_before_the_file_of_weights_is_looked_up(tmp_path):
    assert "update_attn_implementation" in vars(Quantizer).keys() & vars(HfQuantizer).keys()
    model = tiny("llama")
    folder = sparsecal.export_hf(model, {"model.layers.0.mlp.up_proj": 0.1}, tmp_path)
    # The model's own config class keeps the false name of the weights, so only the quantizer can
    # remove that name in time.
    config = type(model.config).from_pretrained(folder)
    loader_keys = {"auto_map", transformers_facts.WEIGHTS_FILE_KEY}
    assert loader_keys <= vars(config).keys()
    loaded = type(model).from_pretrained(folder, config=config)
    assert loader_keys.isdisjoint(vars(loaded.config))


def test_push_to_hub_ends_with_a_method_of_the_model_that_gets_the_folder_and_card(monkeypatch):
    model, api, uploads = tiny("llama"), Mock(), []
    monkeypatch.setattr("transformers.utils.hub.hf_api", lambda: api)
    monkeypatch.setattr(
        "transformers.utils.hub.create_and_tag_model_card", lambda *_, **__: ModelCard("Old card")
    )

    def upload(folder, *_, **__):
        uploads.append({path.name: path.read_bytes() for path in Path(folder).iterdir()})

    assert callable(type(model)._upload_modified_files)
    model._upload_modified_files = upload
    model.push_to_hub("me/model")
    (files,) = uploads
    assert b"Old card" in files["README.md"] and "model.safetensors" in files
    api.create_commit.assert_not_called()


def test_the_auto_classes(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    assert auto.text_class(model.config) is type(model) and auto.opens_as_causal(model)
    assert not auto.opens_as_causal(tiny("t5"))
    assert auto.text_class(transformers.ViTConfig()) is None


@pytest.mark.parametrize("family", ["llama", "t5", "vit", "wav2vec2"])
def test_a_config_says_what_input_its_model_takes(family):
    model = tiny(family)
    assert model(**example_for(model))[0].isfinite().all()
