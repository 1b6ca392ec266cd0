"""Writing a model's folder, and loading it in this process."""

import json
from pathlib import Path

import pytest
import torch
from decoding import step_by_step
from safetensors.torch import load_file
from support import hook_count, masked_by_hand, tiny, tokens
from torch.testing import assert_close

import sparsecal
from sparsecal import InputError
from sparsecal._decode.packed import packed_weights, rounded_copy
from sparsecal._shipping import export

IDS = tokens(1, size=1, length=12)[0]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "export_v1"
CLOSE = {"rtol": 1e-4, "atol": 2e-3}

pytestmark = pytest.mark.filterwarnings(
    "error::sparsecal.SparsecalWarning", "ignore:no tokenizer", "ignore:these are no plain"
)
each_width = pytest.mark.parametrize("weights", [None, "int8", "int4", "int4+4"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def logits_with_hooks(model, plan, weights=None):
    with sparsecal.sparsify(rounded := rounded_copy(model, weights), plan):
        return rounded(IDS).logits


@each_width
def test_the_loaded_model_is_the_masked_one_and_takes_the_fused_step(
    exported, model, plan, weights
):
    loaded = sparsecal.load_model(exported(weights), device="cpu")
    assert_close(loaded(IDS).logits, logits_with_hooks(model, plan, weights), **CLOSE)
    # Token by token here too: one pass rounds otherwise, and an input may cross its threshold.
    with sparsecal.sparsify(rounded := rounded_copy(model, weights), plan):
        expected = step_by_step(rounded, IDS)[0]
    assert_close(step_by_step(loaded, IDS, fused=True)[0], expected, **CLOSE)
    assert packed_weights(loaded) == weights


@each_width
def test_a_run_loads_as_its_export_does(cli, source, tmp_path, weights):
    run, flags = tmp_path / "run", ["--weights", weights] if weights else []
    assert cli("run", "-m", source, "-n", 4, "--seq-len", 128, "-o", run)[0] == 0
    assert cli("export", run, "--format", "hf", *flags)[0] == 0
    models = sparsecal.load_model(run, weights, device="cpu"), sparsecal.load_model(run / "hf")
    assert_close(*(each.cpu()(IDS).logits for each in models), **CLOSE)


def test_a_plain_export_can_be_rounded_while_loading_and_a_rounded_one_cannot(
    exported, model, plan, tmp_path
):
    loaded = sparsecal.load_model(exported(), "int4")
    assert_close(loaded(IDS).logits, logits_with_hooks(model, plan, "int4"), **CLOSE)
    loaded.save_pretrained(tmp_path / "int4", max_shard_size="20KB")
    with pytest.raises(InputError, match="holds int4 weights"):
        sparsecal.load_model(tmp_path / "int4", "int8")


@each_width
def test_save_pretrained_writes_the_same_kind_of_folder(exported, tmp_path, weights):
    first = sparsecal.load_model(folder := exported(weights), device="cpu")
    first.save_pretrained(again := tmp_path / "again")
    assert {path.name for path in again.iterdir()} == {path.name for path in folder.iterdir()}
    second = sparsecal.load_model(again, device="cpu")
    assert torch.equal(first(IDS).logits, second(IDS).logits)


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("family", ["gpt2", "gemma", "mixtral", "qwen2", "bert", "opt", "phi3"])
def test_other_families(family, weights, tmp_path):
    model = tiny(family)
    result = sparsecal.calibrate(model, tokens(8))
    before = {name: each.clone() for name, each in model.state_dict().items()}
    folder = sparsecal.export_hf(model, result, tmp_path / "out", weights)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert hook_count(model) == 0
    loaded = sparsecal.load_model(folder, device="cpu")
    assert_close(loaded(IDS).logits, logits_with_hooks(model, result.plan(), weights), **CLOSE)


def test_a_model_can_be_exported_with_its_kernels_on(model, plan, tmp_path):
    with sparsecal.sparsify(model, plan, kernels=True):
        folder, expected = sparsecal.export_hf(model, plan, tmp_path / "out"), model(IDS).logits
    assert_close(sparsecal.load_model(folder, device="cpu")(IDS).logits, expected, **CLOSE)


def test_int4_is_stored_with_no_floating_point_matrix(exported):
    stored = load_file(exported("int4") / "model.safetensors")
    assert not any(each.is_floating_point() and each.dim() > 1 for each in stored.values())


def test_the_folder_has_a_card_with_scores_and_no_path_text_or_pickle(cli, source, tmp_path):
    secret = "The password is swordfish. "
    (text := tmp_path / "notes.txt").write_text(secret * 200)
    run, folder = tmp_path / "run", tmp_path / "out"
    cli("run", "-m", source, "-d", text, "--seq-len", 64, "-o", run)
    scores = json.loads(cli("eval", run, "-n", 2, "--seq-len", 64, "--json")[1])
    assert cli("export", run, "--format", "hf", "-o", folder)[0] == 0
    card = (folder / "README.md").read_text("utf-8")
    assert "notes.txt" in card and "uniform" in card and f"{scores['kl']:.4f}" in card
    for path in folder.iterdir():
        assert path.suffix in (".json", ".safetensors", ".md", ".py", ".jinja")
        for private in ("swordfish", str(tmp_path.parent)):
            assert private.encode() not in path.read_bytes(), path.name


def edit(name, change):
    def apply(folder):
        stored = json.loads((folder / name).read_bytes())
        change(stored)
        (folder / name).write_text(json.dumps(stored))

    return apply


def cut(name, keep):
    return lambda folder: (folder / name).write_bytes(keep((folder / name).read_bytes()))


DAMAGE = {
    "newer": (edit("sparsecal.json", lambda s: s.update(version=99)), "upgrade sparsecal"),
    "edited plan": (edit("sparsecal.json", lambda s: s["plan"].update(clip=False)), "checksum"),
    "fewer blocks": (edit("config.json", lambda s: s.update(num_hidden_layers=1)), "does not fit"),
    "more blocks": (edit("config.json", lambda s: s.update(num_hidden_layers=3)), "does not fit"),
    "no manifest": (lambda folder: (folder / "sparsecal.json").unlink(), "damaged"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "damaged"),
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), "damaged"),
    "short manifest": (cut("sparsecal.json", lambda data: data[:99]), "damaged"),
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
    monkeypatch.setattr(export, "write_manifest", fail)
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
    if weights:
        with pytest.warns(sparsecal.SparsecalWarning, match="gain no speed on meta"):
            loaded.to("meta")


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
