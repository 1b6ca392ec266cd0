"""Tests that adapters, quantized and multimodal checkpoints load as the models they stand for."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from chats import TEMPLATE, chat_checkpoint, chat_tokenizer
from safetensors.torch import save_file
from support import save_checkpoint, tiny, tokens

import sparsecal
from sparsecal import InputError
from sparsecal._hf.checkpoints.checkpoint import Checkpoint
from sparsecal._hf.checkpoints.placement import Placement

SMALL = ("-n", 2, "--seq-len", 16)
TEXT = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def loaded(folder, **placement):
    """Load a checkpoint's text model, by default in fp32 on the CPU."""
    return Checkpoint(str(folder)).load(Placement(**{"dtype": "fp32", "device": "cpu"} | placement))


def assert_same_logits(model, expected, tolerance=1e-4):
    ids = tokens()[0]
    torch.testing.assert_close(
        model(input_ids=ids).logits, expected(input_ids=ids).logits, atol=tolerance, rtol=0
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def lora(base, **options):
    """Wrap a model in a random LoRA adapter, which changes its outputs."""
    config = peft.LoraConfig(
        init_lora_weights=False, target_modules=["v_proj", "up_proj"], **options
    )
    return peft.get_peft_model(base, config).eval()


def from_folder(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("form", ["lora", "dora", "more_tokens", "beside_its_base"])
def test_an_adapter_is_merged(checkpoint, tmp_path, form):
    base = from_folder(checkpoint)
    if form == "more_tokens":
        base.resize_token_embeddings(304, mean_resizing=False)
    tuned = lora(base, use_dora=form == "dora")
    if form == "beside_its_base":
        shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    tuned.save_pretrained(tmp_path, save_embedding_layers=form == "more_tokens")
    model = loaded(tmp_path)
    assert_same_logits(model, tuned)
    assert not any("lora" in name for name, _ in model.named_modules())


def test_a_run_on_an_adapter_finds_it_again(cli, checkpoint, tmp_path):
    lora(from_folder(checkpoint)).save_pretrained(tmp_path / "tuned")
    status, _, err = cli("run", "-m", tmp_path / "tuned", "-o", tmp_path / "run", *SMALL)
    assert status == 0 and f"merged into {checkpoint}" in err
    assert sparsecal.load(tmp_path / "run").model == str(tmp_path / "tuned")
    status, _, err = cli("eval", tmp_path / "run", *SMALL)
    assert status == 0 and "merged into" in err and "other weights" not in err


def test_an_adapter_that_cannot_be_merged_is_refused(checkpoint, tmp_path):
    lora(from_folder(checkpoint)).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", target_modules=["k_proj"])
    with pytest.raises(InputError, match=r"cannot merge the adapter.*missing adapter keys"):
        loaded(tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tmp_path / "a" / "b"))
    with pytest.raises(InputError, match="the base of the adapter"):
        loaded(tmp_path)


def quantized(weight, form):
    """Return the tensors that compressed-tensors stores for a weight, and their values."""
    largest = {"fp8": 448, "int8": 127, "int4": 7}[form]
    scale = weight.abs().amax(1, keepdim=True) / largest
    codes = (weight / scale).clamp(-largest, largest)
    codes = codes.to(torch.float8_e4m3fn) if form == "fp8" else codes.round().to(torch.int8)
    stored = {"": codes, "_scale": scale}
    if form == "int4":
        # A word holds eight values, the first in the lowest bits.
        words = ((codes.long() + 8).unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()
        stored = {"_packed": words, "_scale": scale, "_shape": torch.tensor(weight.shape)}
    return stored, codes.float() * scale


@pytest.mark.parametrize(
    ("form", "format"),
    [("fp8", "float-quantized"), ("int8", "int-quantized"), ("int4", "pack-quantized")],
)
def test_compressed_tensors_are_unpacked(cli, tmp_path, form, format):
    pytest.importorskip("compressed_tensors")
    model, folder = tiny("llama", vocab_size=300), tmp_path / "model"
    save_checkpoint(model, folder)
    tensors = {}
    for name, weight in model.state_dict().items():
        stored, dequantized = quantized(weight, form) if "_proj" in name else ({"": weight}, weight)
        tensors |= {name + suffix: tensor for suffix, tensor in stored.items()}
        weight.copy_(dequantized)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    weight_type = {"type": "float" if form == "fp8" else "int", "num_bits": int(form[-1])}
    group = {
        "targets": ["Linear"],
        "weights": weight_type | {"symmetric": True, "strategy": "channel"},
    }
    scheme = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    scheme |= {"quantization_status": "compressed", "config_groups": {"group_0": group}}
    edit_json(folder / "config.json", quantization_config=scheme)
    assert_same_logits(loaded(folder), model)
    status, _, err = cli("run", "-m", folder, "-o", tmp_path / "run", *SMALL, "--correct")
    assert status == 0 and "unpacked from compressed-tensors" in err


@pytest.mark.parametrize("bits", [4, 8])
def test_gradients_pass_through_bitsandbytes(tmp_path, monkeypatch, bits):
    pytest.importorskip("bitsandbytes")
    dense = tiny("llama", vocab_size=300, hidden_size=64, intermediate_size=128, head_dim=16)
    save_checkpoint(dense, tmp_path / "dense")
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    packed = from_folder(tmp_path / "dense", quantization_config=config, device_map="cpu")
    folder = save_checkpoint(packed, tmp_path / "packed")
    unpacked = loaded(folder)
    weights = [model.model.layers[0].mlp.up_proj.weight for model in (unpacked, dense)]
    assert 0 < (weights[0] - weights[1]).norm() / weights[1].norm() < {4: 0.2, 8: 0.02}[bits]
    monkeypatch.setattr(Placement, "fits", lambda *_: False)
    kept = loaded(folder)
    assert not kept.model.layers[0].mlp.up_proj.weight.is_floating_point()
    for model in (unpacked, kept):
        result = sparsecal.calibrate(model, tokens(), sparsity=0.5, allocate="sensitivity")
        assert len(result.thresholds()) == 15


def llava():
    """Return a multimodal model, and the part of it that runs on text, as the next two do."""
    config = transformers.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"}, vision_config=VISION, image_token_index=299
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    return model, model


def blip2():
    config = transformers.Blip2Config(
        text_config=TEXT | {"model_type": "llama"}, vision_config=VISION, qformer_config=VISION
    )
    model = transformers.Blip2ForConditionalGeneration(config).eval()
    return model, model.language_model


def omni():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    thinker = {
        "text_config": TEXT | {"rope_parameters": rope},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 32},
        "audio_config": {"encoder_layers": 1, "d_model": 16, "encoder_attention_heads": 2}
        | {"encoder_ffn_dim": 16, "output_dim": 32},
        "vision_start_token_id": 299,
    }
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    model = transformers.Qwen2_5OmniForConditionalGeneration(config).eval()
    return model, model.thinker


@pytest.mark.parametrize(
    ("build", "file"),
    [(llava, "chat_template.json"), (blip2, "processor_config.json"), (omni, "chat_template.json")],
)
def test_the_text_model_of_a_multimodal_checkpoint(cli, tmp_path, build, file):
    (whole, text_model), folder = build(), tmp_path / "model"
    whole.save_pretrained(folder)
    chat_tokenizer(template=None).save_pretrained(folder)
    (folder / file).write_text(json.dumps({"chat_template": TEMPLATE}))
    assert Checkpoint(str(folder)).tokenizer.chat_template == TEMPLATE
    assert_same_logits(loaded(folder), text_model)
    status, _, err = cli("run", "-m", folder, "-o", tmp_path / "run", *SMALL)
    assert status == 0, err
    assert cli("eval", tmp_path / "run", *SMALL)[0] == 0


@pytest.mark.parametrize(
    ("name", "argument"), [("a.gguf", "a.gguf"), ("blob", "blob"), ("a.gguf", "")]
)
def test_gguf_is_named(tmp_path, name, argument):
    (tmp_path / name).write_bytes(b"GGUF" + bytes(28))
    with pytest.raises(InputError, match=r"is in GGUF.*give the Hub id or folder"):
        Checkpoint(str(tmp_path / argument))


def test_loading_leaves_transformers_logging_alone(checkpoint):
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_warning()
    try:
        loaded(checkpoint)
        assert transformers.logging.get_verbosity() == transformers.logging.WARNING
    finally:
        transformers.logging.set_verbosity(before)


@pytest.mark.filterwarnings(
    "error::sparsecal.SparsecalWarning",
    "ignore:no tokenizer",
    "ignore:Model has `tie_word_embeddings=True`",
    "ignore:Setting `save_embedding_layers`",
)
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head", "embed_tokens"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [5, 6]}, True),
    ],
    ids=str,
)
@torch.no_grad()
def test_an_adapter_on_tied_weights_answers_as_base_and_adapter_do(options, stays_tied, tmp_path):
    base = save_checkpoint(tiny("llama", tie_word_embeddings=True), tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tuned, ids = peft.get_peft_model(model, peft.LoraConfig(r=4, **options)), torch.arange(3, 20)
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.add_(0.1 * torch.randn_like(weight))
    tuned.save_pretrained(tmp_path / "tuned")
    merged = Checkpoint(str(tmp_path / "tuned")).load(Placement(device="cpu"))
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == stays_tied
    folder = sparsecal.export_hf(merged, {"model.layers.0.mlp.up_proj": 0.0}, tmp_path / "out")
    for candidate in (merged, sparsecal.load_model(folder, device="cpu")):
        expected = tuned.eval()(ids[None]).logits
        torch.testing.assert_close(candidate(ids[None]).logits, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "yarn", "original_max_position_embeddings": 128}, 512),
        ({"rope_type": "yarn", "original_max_position_embeddings": 32}, 128),
        ({"rope_type": "linear"}, 512),
        ({"rope_type": "dynamic"}, 512),
    ],
)
def test_a_context_that_rope_scaling_extends(rope, limit, tmp_path):
    model = tiny("llama", rope_parameters=rope | {"factor": 4.0, "rope_theta": 1e4})
    checkpoint = Checkpoint(str(save_checkpoint(model, tmp_path)))
    assert checkpoint.seq_len(limit) == limit
    with pytest.raises(sparsecal.InputError, match=rf"allows \({limit}\)"):
        checkpoint.seq_len(limit + 1)


def test_mistrals_own_tokenizer_gives_way_to_the_one_with_a_template(tmp_path, monkeypatch):
    """mistral-common is not installed here, so this imitates what it makes transformers do."""
    backend = type("MistralCommonBackend", (), {})
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: backend())
    assert Checkpoint(str(chat_checkpoint(tmp_path))).tokenizer.chat_template
