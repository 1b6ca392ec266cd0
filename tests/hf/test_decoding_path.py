"""Tests that the fused step runs after a parity check, and that any other path warns once."""

import functools
import json
import warnings
from types import MethodType

import pytest
import torch
import transformers
from decoding import CACHE_NAME, FAMILIES, build, step_by_step, varied_thresholds
from support import save_checkpoint, tiny, tokens
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import sparsecal

IDS = tokens(1, size=1, length=6)[0]

pytestmark = pytest.mark.usefixtures("no_gradients")


def logits_of(model, ids=IDS, **options):
    """Generate four tokens, and return their logits."""
    options |= {"max_new_tokens": 4, "eos_token_id": None}
    return model.generate(ids, output_logits=True, return_dict_in_generate=True, **options).logits


def path_of(model, **options):
    """Generate, and return the path that the last token took."""
    logits_of(model, **options)
    return sparsecal.decoding(model).path


@pytest.fixture
def warned():
    """Yield a function that returns the messages of sparsecal's warnings so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if w.category is sparsecal.SparsecalWarning]


def exported(model, folder, weights=None):
    """Save a model as a checkpoint, and export it from there."""
    source = save_checkpoint(model, folder / "source")
    model = type(model).from_pretrained(source)
    return sparsecal.export_hf(model, varied_thresholds(model), folder / "out", weights)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_generate_takes_the_step_in_every_family_without_a_warning(name, dtype, warned):
    model = build(FAMILIES[name][0], **FAMILIES[name][1])
    thresholds = varied_thresholds(model)
    with sparsecal.sparsify(model.to(dtype), thresholds, kernels=True):
        assert path_of(model) == "fused step"
    assert not warned()


def test_what_decoding_says_at_each_stage():
    model = build()
    assert sparsecal.decoding(model).path == "dense"
    with sparsecal.sparsify(model, varied_thresholds(model)):
        assert path_of(model) == "dense" and "kernels=True" in sparsecal.decoding(model).reason
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        assert "no token" in sparsecal.decoding(model).reason
        assert path_of(model) == "fused step"
        # This call decodes nothing, so it must not change the answer.
        model(IDS)
        assert sparsecal.decoding(model).path == "fused step"
    assert "no masks" in sparsecal.decoding(model).reason
    with pytest.raises(sparsecal.InputError, match="not str"):
        sparsecal.decoding("model")


def test_arguments_that_the_model_ignores_leave_the_step_on(tmp_path, warned):
    folder = exported(tiny("llama", vocab_size=300), tmp_path)
    model = sparsecal.load_model(folder, device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert path_of(model, tokenizer=tokenizer) == "fused step"
    assert path_of(model, tokenizer=tokenizer, stop_strings=["zzz"]) == "fused step"
    cache, ignored = step_by_step(model, IDS)[1], {"cache_position": torch.tensor([6]), "note": 1}
    model(IDS[:, :1], **ignored, **{CACHE_NAME: cache})
    assert sparsecal.decoding(model).path == "fused step" and not warned()
    assert model(IDS[:, :1], labels=IDS[:, :1], **{CACHE_NAME: cache}).loss is not None
    assert "labels" in sparsecal.decoding(model).reason


def test_a_checkpoint_with_the_cache_off_or_stop_strings(tmp_path, cli, warned):
    model = tiny("llama", vocab_size=300, use_cache=False, eos_token_id=None)
    model.generation_config.stop_strings = ["zzz"]
    folder = exported(model, tmp_path)
    status, out, _ = cli("generate", folder, "-p", "Tide", "--max-new-tokens", 4, "--json")
    assert status == 0 and json.loads(out)["path"] == "fused step"
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        assert path_of(model, stop_strings=None) == "fused step"
    assert model.generation_config.use_cache is False and not warned()


@pytest.mark.parametrize(
    ("family", "change", "options", "path", "reason"),
    [
        ("gpt2", lambda _: None, {}, "layer by layer", "GPT2LMHeadModel is not a family"),
        ("llama", lambda _: None, {"num_beams": 2}, "layer by layer", "beams"),
        ("llama", lambda _: None, {"use_cache": False}, "layer by layer", "use_cache=False"),
        ("llama", lambda model: model.train(), {}, "layer by layer", "dropout"),
        (
            # accelerate leaves a model like this after training in bf16.
            "llama",
            lambda m: setattr(m, "forward", torch.autocast("cpu")(m.forward)),
            {},
            "layer by layer",
            "autocast",
        ),
    ],
)
def test_a_loaded_model_that_misses_the_step_says_why_once(
    family, change, options, path, reason, tmp_path, warned
):
    folder = exported(tiny(family, attention_dropout=0.1), tmp_path)
    change(model := sparsecal.load_model(folder, device="cpu"))
    model(IDS)
    assert not warned()
    assert [path_of(model, **options) for _ in range(2)] == [path] * 2
    (message,) = warned()
    assert reason in message and reason in sparsecal.decoding(model).reason


@pytest.mark.parametrize(
    ("family", "weights", "words"),
    [
        ("llama", None, "by the fused step, on a CPU or a CUDA GPU"),
        ("mixtral", "int8", "by the fused step, on a CPU"),
        ("gpt2", None, "layer by layer, with no fused step: GPT2LMHeadModel is not a family"),
    ],
)
def test_export_and_the_card_predict_the_path(family, weights, words, tmp_path, cli):
    model = type(model := tiny(family)).from_pretrained(save_checkpoint(model, tmp_path / "source"))
    sparsecal.calibrate(model, tokens(), output=tmp_path / "run")
    flags = ["--weights", weights] if weights else []
    status, _, notes = cli("export", tmp_path / "run", "--format", "hf", *flags)
    assert status == 0 and words in notes
    assert f"| one sequence decodes | {words}" in (tmp_path / "run/hf/README.md").read_text()
    loaded = sparsecal.load_model(tmp_path / "run/hf", device="cpu")
    assert words.removeprefix("by the ").startswith(path_of(loaded))


@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_a_kernel_from_the_hub_keeps_the_step_if_it_means_the_same(factor):
    def norm(self, x):
        return factor * torch.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)

    model = build()
    for module in model.modules():
        if isinstance(module, modeling_llama.LlamaRMSNorm):
            # The kernels package leaves a module like this.
            vars(module).update(forward=MethodType(norm, module), _kernel_repo="a repository")
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        assert (path_of(model) == "fused step") == (factor == 1)


def halved_angles(rope):
    """Wrap `apply_rotary_pos_emb` so that it rotates by other angles."""
    return lambda q, k, cos, sin, *rest: rope(q, k, ((1 + cos) / 2).sqrt(), sin / 2, *rest)


def doubled(forward):
    """Wrap a `forward` so that it doubles its output and keeps its name."""
    return functools.wraps(forward)(lambda *args: 2 * forward(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "patch", "where"),
    [
        (modeling_llama, "apply_rotary_pos_emb", halved_angles, "keys of block 0"),
        (modeling_llama.LlamaMLP, "forward", doubled, "mlp has a forward of its own"),
    ],
)
def test_a_patched_function_turns_the_fused_step_off(
    owner, name, patch, where, is_late, dtype, monkeypatch, warned
):
    model = build()
    thresholds = dict.fromkeys(varied_thresholds(model), 0.0)
    with sparsecal.sparsify(model.to(dtype), thresholds, kernels=True):
        if is_late:
            assert path_of(model) == "fused step"
        with monkeypatch.context() as patching:
            patching.setattr(owner, name, patch(getattr(owner, name)))
            assert path_of(model) == "layer by layer"
        (message,) = warned()
        assert where in message and path_of(model) == "fused step"


def test_keys_as_large_as_qwens_pass_the_parity_check_in_bf16():
    """Qwen2.5's first block has biases in the hundreds, in the pairs that RoPE rotates slowly."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    heads = {"head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 16}
    model = build("qwen2", rope_parameters=rope, initializer_range=0.05, **heads).bfloat16()
    attention = model.model.layers[0].self_attn
    for seed in range(20):
        torch.manual_seed(seed)
        for layer, largest in ((attention.k_proj, 170), (attention.q_proj, 70)):
            layer.bias.view(-1, 32)[:, 16:].uniform_(-1, 1).pow_(3).mul_(largest)
        with sparsecal.sparsify(model, {"model.layers.0.mlp.up_proj": 0.1}, kernels=True):
            assert path_of(model) == "fused step", seed


def test_phi3_fills_its_cache_anew_past_the_original_context():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = build("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    ids, logits = tokens(1, size=1, length=15)[0], []
    for kernels in (False, True):
        with sparsecal.sparsify(
            model, dict.fromkeys(varied_thresholds(model), 0.0), kernels=kernels
        ):
            logits.append(logits_of(model, ids))
            assert (sparsecal.decoding(model).path == "fused step") == kernels
    assert_close(*logits, rtol=1e-3, atol=1e-3)


def test_the_step_comes_back_once_dropout_is_off(tmp_path, warned):
    folder = exported(tiny("llama", attention_dropout=0.1), tmp_path)
    model = sparsecal.load_model(folder, device="cpu")
    paths = [path_of(model.train(mode)) for mode in (False, True, False)]
    assert paths == ["fused step", "layer by layer", "fused step"]
    assert ["dropout" in message for message in warned()] == [True]
