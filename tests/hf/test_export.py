"""Tests exporting a model as a folder, and loading that folder in this process."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers
from decoding import step_by_step
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import hook_count, masked_by_hand, tiny, tokens
from torch.testing import assert_close

import sparsecal
from sparsecal import InputError
from sparsecal._hf.quantization.quantize_model import quantization_scheme_of, quantized_copy
from sparsecal._hf.serialization import hf_quantizer
from sparsecal._shipping import write_export

IDS = tokens(1, size=1, length=12)[0]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "export_v1"
CLOSE = {"rtol": 1e-4, "atol": 2e-3}

# Any other warning of sparsecal's fails a test.
EXPECTED = (
    "no tokenizer|these are not plain|the card in|.*(left as it is|unobserved|has other weights)"
)
pytestmark = [
    pytest.mark.filterwarnings("error::sparsecal.SparsecalWarning", f"ignore:{EXPECTED}"),
    pytest.mark.usefixtures("no_gradients"),
]
each_scheme = pytest.mark.parametrize("weights", [None, "int8", "int4", "int4+4"])


def logits_with_hooks(model, plan, weights=None):
    """Return the logits of a quantized copy that hooks alone mask, with no fused step."""
    with sparsecal.sparsify(quantized := quantized_copy(model, weights), plan):
        return quantized(IDS).logits


@each_scheme
def test_the_loaded_model_is_the_masked_one_and_takes_the_fused_step(
    exported, model, plan, weights
):
    loaded = sparsecal.load_model(exported(weights), device="cpu")
    assert_close(loaded(IDS).logits, logits_with_hooks(model, plan, weights), **CLOSE)
    # The reference decodes token by token too. A single forward call has other rounding errors, and
    # an input may then cross its threshold.
    with sparsecal.sparsify(quantized := quantized_copy(model, weights), plan):
        expected = step_by_step(quantized, IDS)[0]
    assert_close(step_by_step(loaded, IDS, fused=True)[0], expected, **CLOSE)
    assert quantization_scheme_of(loaded) == weights


@each_scheme
def test_a_run_loads_as_its_export_does(cli, source, tmp_path, weights):
    run, flags = tmp_path / "run", ["--weights", weights] if weights else []
    assert cli("run", "-m", source, "-n", 4, "--seq-len", 128, "-o", run)[0] == 0
    assert cli("export", run, "--format", "hf", *flags)[0] == 0
    models = sparsecal.load_model(run, weights, device="cpu"), sparsecal.load_model(run / "hf")
    assert_close(*(loaded.cpu()(IDS).logits for loaded in models), **CLOSE)


def test_a_plain_export_can_be_quantized_while_loading_and_a_quantized_one_cannot(
    exported, model, plan, tmp_path
):
    loaded = sparsecal.load_model(exported(), "int4")
    assert_close(loaded(IDS).logits, logits_with_hooks(model, plan, "int4"), **CLOSE)
    loaded.save_pretrained(tmp_path / "int4", max_shard_size="20KB")
    with pytest.raises(InputError, match="weights are int4 already"):
        sparsecal.load_model(tmp_path / "int4", "int8")


@each_scheme
def test_save_pretrained_writes_the_same_kind_of_folder(exported, tmp_path, weights):
    first = sparsecal.load_model(folder := exported(weights), device="cpu")
    first.save_pretrained(again := tmp_path / "again")
    assert {path.name for path in folder.iterdir()} - {path.name for path in again.iterdir()} == {
        "README.md",
        "engine.json",
    }
    second = sparsecal.load_model(again, device="cpu")
    assert torch.equal(first(IDS).logits, second(IDS).logits)


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("family", ["gpt2", "gemma", "mixtral", "qwen2", "bert", "opt", "phi3"])
def test_other_families(family, weights, tmp_path):
    model = tiny(family)
    result = sparsecal.calibrate(model, tokens(8))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    folder = sparsecal.export_hf(model, result, tmp_path / "out", weights)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert hook_count(model) == 0
    loaded = sparsecal.load_model(folder, device="cpu")
    assert_close(loaded(IDS).logits, logits_with_hooks(model, result.plan(), weights), **CLOSE)


def test_a_model_can_be_exported_with_its_kernels_on(model, plan, tmp_path):
    with sparsecal.sparsify(model, plan, kernels=True):
        folder, expected = sparsecal.export_hf(model, plan, tmp_path / "out"), model(IDS).logits
        step_by_step(model, IDS, fused=True)
    assert_close(sparsecal.load_model(folder, device="cpu")(IDS).logits, expected, **CLOSE)


def test_int4_is_stored_with_no_floating_point_matrix(exported):
    stored = load_file(exported("int4") / "model.safetensors")
    assert not any(
        tensor.is_floating_point() and tensor.squeeze().dim() > 1 for tensor in stored.values()
    )


def test_the_folder_has_a_card_with_scores_and_no_path_text_or_pickle(cli, source, tmp_path):
    secret = "The password is swordfish. "
    (text := tmp_path / "notes.txt").write_text(secret * 200)
    run, folder = tmp_path / "run", tmp_path / "out"
    cli("run", "-m", source, "-d", text, "--seq-len", 64, "-o", run)
    scores = json.loads(cli("eval", run, "-n", 2, "--seq-len", 64, "--json")[1])
    assert cli("export", run, "--format", "hf", "-o", folder)[0] == 0
    card = (folder / "README.md").read_text("utf-8")
    assert "own files" in card and "uniform" in card and f"{scores['kl']:.4f}" in card
    for path in folder.iterdir():
        assert path.suffix in (".json", ".safetensors", ".md", ".py", ".jinja")
        for private in ("swordfish", "notes.txt", str(tmp_path.parent)):
            assert private.encode() not in path.read_bytes(), path.name


def edit(name, change):
    """Return a function that applies `change` to the JSON file `name` of a folder."""

    def apply(folder):
        stored = json.loads((folder / name).read_bytes())
        change(stored)
        (folder / name).write_text(json.dumps(stored))

    return apply


def cut(name, keep):
    """Return a function that replaces the bytes of a folder's file `name` by `keep(bytes)`."""
    return lambda folder: (folder / name).write_bytes(keep((folder / name).read_bytes()))


# Each entry has a way to damage an export, and a phrase of the error that loading must then raise.
DAMAGE = {
    "newer": (edit("sparsecal.json", lambda s: s.update(version=99)), "upgrade sparsecal"),
    "newer config": (
        edit("config.json", lambda s: s["quantization_config"].update(version=99)),
        "upgrade sparsecal",
    ),
    "fewer blocks": (edit("config.json", lambda s: s.update(num_hidden_layers=1)), "does not fit"),
    "more blocks": (edit("config.json", lambda s: s.update(num_hidden_layers=3)), "does not fit"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "damaged"),
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), "damaged"),
    "short config": (cut("config.json", lambda data: data[:99]), "damaged"),
    "short weights": (cut("model.safetensors", lambda data: data[:-9]), "damaged"),
    "changed weights": (cut("model.safetensors", lambda data: data[:-4] + b"oops"), "damaged"),
}


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_or_newer_folder_is_refused(cli, exported, name, weights):
    damage, cause = DAMAGE[name]
    damage(folder := exported(weights))
    with pytest.raises(InputError, match=cause):
        sparsecal.load_model(folder)
    status, _, err = cli("generate", folder, "-p", "Hello")
    assert status == 2 and err.count("error") == 1


def test_it_is_written_whole_or_not_at_all(exported, model, plan, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    folder = exported()
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match="already holds an export"):
        sparsecal.export_hf(model, plan, folder)
    monkeypatch.setattr(write_export, "card", fail)
    for target in (folder, tmp_path / "new"):
        with pytest.raises(OSError, match="no space"):
            sparsecal.export_hf(model, plan, target, "int8", overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_overwriting_leaves_nothing_of_the_old_tokenizer(exported, plan):
    (folder := exported()).joinpath("LICENSE").write_text("mine")
    sparsecal.export_hf(tiny("llama"), plan.thresholds(), folder, overwrite=True)
    assert not list(folder.glob("*token*")) and not list(folder.glob("chat*"))
    assert (folder / "LICENSE").exists()


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_loaded_model_keeps_its_kernels_when_cast_or_moved(exported, weights, device):
    loaded = sparsecal.load_model(exported(weights), dtype="bf16", device="cpu")
    loaded = loaded.to("cpu" if weights else device, torch.float32)
    ids = IDS.to(loaded.device)
    assert_close(step_by_step(loaded, ids, fused=True)[0], loaded(ids).logits[0, 2:], **CLOSE)


def test_a_model_with_adapters_must_be_merged_first(model, plan, tmp_path):
    import peft

    with pytest.raises(InputError, match="merge_and_unload"):
        sparsecal.export_hf(peft.get_peft_model(model, peft.LoraConfig()), plan, tmp_path / "out")


@pytest.mark.parametrize("name", ["plain", "int4"])
def test_folders_of_format_version_1_load(name):
    loaded = sparsecal.load_model(FIXTURE / name, device="cpu")
    expected = load_file(FIXTURE / "expected.safetensors")
    assert_close(loaded(expected["ids"]).logits, expected[name], **CLOSE)


@pytest.mark.parametrize("name", ["plain", "int4+4"])
def test_folders_of_format_version_2_load(name):
    loaded = sparsecal.load_model(FIXTURE.with_name("export_v2") / name, device="cpu")
    expected = load_file(FIXTURE.with_name("export_v2") / "expected.safetensors")
    assert_close(step_by_step(loaded, expected["ids"], fused=True)[0], expected[name], **CLOSE)


def test_the_masks_are_those_of_masking_by_hand(model, tmp_path):
    thresholds = sparsecal.calibrate(model, tokens()).thresholds()
    del thresholds["lm_head"]
    loaded = sparsecal.load_model(sparsecal.export_hf(model, thresholds, tmp_path), device="cpu")
    with masked_by_hand(model, thresholds):
        assert_close(loaded(IDS).logits, model(IDS).logits, **CLOSE)


def test_a_folder_of_version_1_is_checked_against_its_manifest_and_can_be_replaced(
    model, plan, tmp_path
):
    folder = shutil.copytree(FIXTURE / "int4", tmp_path / "old")
    edit("sparsecal.json", lambda stored: stored["plan"].update(dense_prefix=9))(folder)
    with pytest.raises(InputError, match="checksum"):
        sparsecal.load_model(folder)
    sparsecal.export_hf(model, plan, folder, overwrite=True)
    assert_close(sparsecal.load_model(folder)(IDS).logits, logits_with_hooks(model, plan), **CLOSE)


@pytest.mark.parametrize(
    "damage",
    [lambda folder: (folder / "sparsecal.json").unlink(), cut("sparsecal.json", lambda d: d[:99])],
    ids=["missing", "short"],
)
def test_a_folder_of_version_1_needs_its_whole_manifest(damage, tmp_path):
    damage(folder := shutil.copytree(FIXTURE / "plain", tmp_path / "old"))
    with pytest.raises(InputError, match="damaged"):
        sparsecal.load_model(folder)


def test_an_error_that_is_no_damage_does_not_say_so(exported):
    edit("config.json", lambda stored: stored.update(hidden_act="novel"))(folder := exported())
    with pytest.raises(InputError, match="cannot be loaded"):
        sparsecal.load_model(folder)


def test_an_export_serves_as_a_plan(exported, model, plan):
    with sparsecal.sparsify(model, exported("int4+4")) as masks:
        assert masks.plan().rules == plan.rules and masks.plan().clip


USERS_FILES = [
    "model_best.safetensors",
    "tokenizer_training/corpus.txt",
    "eval_tokens.json",
    "NOTICE",
]


@pytest.mark.parametrize("how", ["save", "export"])
def test_the_users_files_stay(exported, how, tmp_path):
    folder = shutil.copytree(loaded_from := exported(), tmp_path / "other")
    (loaded_from / "NOTICE").write_text("theirs")
    loaded = sparsecal.load_model(loaded_from)
    names = [*USERS_FILES, "README.md", "tokenizer_config.json"] if how == "save" else USERS_FILES
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    if how == "save":
        loaded.save_pretrained(folder)
    else:
        sparsecal.export_hf(loaded, loaded_from, folder, overwrite=True)
    assert [(folder / name).read_text() for name in names] == ["mine"] * len(names)


def test_overwriting_with_several_chat_templates_keeps_the_users_own(exported, model, plan, source):
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(source), exported()
    (users := folder / "additional_chat_templates" / "mine.jinja").parent.mkdir()
    users.write_text("mine")
    for text in ("first", "second"):
        tokenizer.chat_template = dict.fromkeys(["default", "tool_use", "mine"], text)
        sparsecal.export_hf(model, plan, folder, tokenizer=tokenizer, overwrite=True)
    assert (users.read_text(), users.with_name("tool_use.jinja").read_text()) == ("mine", "second")


def test_shards_replace_one_file_and_the_reverse(cli, source, tmp_path):
    cli("run", "-m", source, "-n", 2, "--seq-len", 64, "-o", run := tmp_path / "run")
    for flags, sharded in (((), False), (("--max-shard-size", "40KB"), True), ((), False)):
        assert cli("export", run, "--format", "hf", "--overwrite", *flags)[0] == 0
        assert (len(list(run.glob("hf/*.safetensors*"))) > 1) == sharded
        sparsecal.load_model(run / "hf")
    status, _, err = cli("export", run, "--format", "hf", "--overwrite", "--max-shard-size", "big")
    assert status == 2 and "such as 8GB" in err


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_the_next_export_removes_what_a_killed_one_left(model, plan, tmp_path):
    for _ in ("a new folder", "over an old one"):
        if not (child := os.fork()):
            write_export.card = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            try:
                sparsecal.export_hf(model, plan, tmp_path / "out", overwrite=True)
            finally:
                # The child would otherwise go on to run the other tests.
                os._exit(1)
        os.waitpid(child, 0)
        assert list(tmp_path.rglob(".sparsecal*/*.safetensors"))
        sparsecal.export_hf(model, plan, tmp_path / "out", overwrite=True)
        assert not list(tmp_path.rglob(".sparsecal*"))


def test_an_export_that_is_still_running_is_left_alone(model, plan, tmp_path):
    with write_export.staged(tmp_path / "first") as staging:
        sparsecal.export_hf(model, plan, tmp_path / "second")
        assert staging.exists()


def test_a_folder_that_loads_as_another_model_is_not_handed_on(model, plan, tmp_path, monkeypatch):
    def scrambled(*args, open_export=hf_quantizer.open_export, **options):
        (loaded := open_export(*args, **options)).model.norm.weight.neg_()
        return loaded

    monkeypatch.setattr(hf_quantizer, "open_export", scrambled)
    with pytest.raises(InputError, match="other outputs"):
        sparsecal.export_hf(model, plan, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("family", "kept"), [("t5", "wo"), ("mamba", "dt_proj")])
def test_a_layer_whose_weight_the_model_reads_stays_unquantized(family, kept, tmp_path):
    model, extra = tiny(family), {"decoder_input_ids": IDS} if family == "t5" else {}
    result = sparsecal.calibrate(model, [{"input_ids": IDS, **extra}])
    with pytest.warns(sparsecal.SparsecalWarning, match=f"not quantized: .*{kept}"):
        folder = sparsecal.export_hf(model, result, tmp_path / "out", "int8")
    loaded = sparsecal.load_model(folder)
    assert quantization_scheme_of(loaded) == "int8" and kept in (folder / "README.md").read_text(
        "utf-8"
    )
    with pytest.warns(sparsecal.SparsecalWarning, match="not a family"):
        assert loaded.generate(IDS, min_new_tokens=3, max_new_tokens=3).shape[1] >= 4


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_model_that_rescales_its_weights_as_it_runs_is_left_as_it_was(weights, tmp_path):
    model = tiny("rwkv", rescale_every=1)
    plan, before = sparsecal.calibrate(model, tokens()).plan(), model(IDS).logits
    loaded = sparsecal.load_model(sparsecal.export_hf(model, plan, tmp_path / "out", weights))
    assert torch.equal(model(IDS).logits, before)
    if weights is None:
        assert_close(loaded(IDS).logits, logits_with_hooks(model, plan), **CLOSE)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_multimodal_model_opens_as_its_text_model_too(weights, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    text = sizes | {"vocab_size": 97, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 64}
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    with pytest.warns(sparsecal.SparsecalWarning, match="unobserved"):
        plan = sparsecal.calibrate(model, [IDS]).plan()
    folder = sparsecal.export_hf(model, plan, tmp_path / "out", weights)
    text_model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    assert type(text_model) is not type(model)
    assert_close(text_model(IDS).logits, logits_with_hooks(model, plan, weights), **CLOSE)


def test_the_licence_and_the_processor_go_along(source, plan, tmp_path):
    original = shutil.copytree(source, tmp_path / "original")
    files = {"LICENSE": "Apache", "NOTICE": "Ours", "preprocessor_config.json": "{}"}
    stated = "---\nlicense: apache-2.0\nbase_model: some/base\n---\nText"
    for name, text in (files | {"README.md": stated}).items():
        (original / name).write_text(text)
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    folder = sparsecal.export_hf(model, plan, tmp_path / "out")
    assert {name: (folder / name).read_text() for name in files} == files
    data = ModelCard.load(folder / "README.md").data
    assert (data.license, data.base_model) == ("apache-2.0", "some/base")


@pytest.mark.parametrize("change", ["nothing", "tuned", "sparsity", "clip"])
def test_the_card_has_scores_only_of_this_model_and_plan(cli, source, model, change, tmp_path):
    cli("run", "-m", source, "-n", 2, "--seq-len", 64, "-o", run := tmp_path / "run")
    cli("eval", run, "-n", 2, "--seq-len", 64)
    result = sparsecal.load(run).with_sparsity(0.2) if change == "sparsity" else sparsecal.load(run)
    for weight in model.parameters() if change == "tuned" else ():
        weight.mul_(1.1)
    sparsecal.export_hf(model, result.plan(clip=change == "clip"), tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert ("## Scores" in card) == (change == "nothing")
    assert f"tuned since | {'yes' if change == 'tuned' else 'no'} |" in card


def test_a_model_that_overflows_fp16_is_not_exported_in_it(tmp_path):
    model = tiny("gemma")
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight.data.fill_(40_000)
    result = sparsecal.calibrate(model, tokens())
    with pytest.raises(InputError, match="overflows: use bf16"):
        sparsecal.export_hf(model.half(), result, tmp_path / "out")
    assert not any(tmp_path.iterdir())
