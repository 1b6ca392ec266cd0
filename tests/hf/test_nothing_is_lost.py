"""Tests that an export never replaces what it was not told to, and never holds a wrong model."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsecal
from sparsecal import InputError, calibrate, export_hf
from sparsecal._model.batches import silent
from sparsecal._run.result import run_of
from sparsecal._shipping import benchmark, generation, splits
from sparsecal._shipping.scorer import Scorer

pytestmark = pytest.mark.filterwarnings("ignore:no tokenizer", "ignore:too few tokens")


@pytest.fixture
def model():
    return tiny("llama", vocab_size=300)


@pytest.fixture
def result(model):
    return calibrate(model, tokens(), 0.2)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("other", ["export", "checkpoint"])
def test_what_is_saved_into_the_folder_meanwhile_stays(
    exists, other, model, result, checkpoint, tmp_path
):
    folder, saved = tmp_path / "out", {}
    if exists:
        folder.mkdir()

    class Meanwhile:
        def save_pretrained(self, _):
            if other == "export":
                export_hf(model, result, folder, "int4")
            else:
                shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
            saved.update({p.name: p.read_bytes() for p in folder.glob("[!.]*")})

    with pytest.raises(InputError, match=r"already holds an export|no export"):
        export_hf(model, result, folder, tokenizer=Meanwhile(), overwrite=other == "checkpoint")
    assert contents(folder) == saved and [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("moves", [0, 1, 2, 4, 7])
def test_the_next_export_replaces_one_that_was_cut_short(
    moves, model, result, tmp_path, monkeypatch
):
    (folder := tmp_path / "out").mkdir()
    replace, moved = Path.replace, []

    def dies(source, target):
        if Path(target).parent == folder:
            if len(moved) == moves:
                raise KeyboardInterrupt
            moved.append(target)
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dies)
        export_hf(model, result, folder, max_shard_size="60KB")
    export_hf(model, result, folder, "int8")
    assert (
        contents(folder).keys() == contents(export_hf(model, result, tmp_path / "b", "int8")).keys()
    )
    with pytest.raises(InputError, match="already holds"):
        export_hf(model, result, folder)


def test_a_model_that_was_cast_is_exported_as_one_that_was_loaded_so(tmp_path, monkeypatch):
    # The cast explains the whole difference, so the export's check needs no tolerance.
    monkeypatch.setattr("sparsecal._shipping.write_export._TOLERANCE", 0)
    model = tiny("llama", head_dim=32, initializer_range=0.5)
    folder = export_hf(model.bfloat16(), calibrate(model, tokens(), 0.2), tmp_path)
    assert torch.equal(
        sparsecal.load_model(folder, device="cpu").lm_head.weight, model.lm_head.weight
    )


@pytest.mark.parametrize("size", [2e9, "2GiB"])
def test_a_shards_size_may_be_any_size(size, model, result, tmp_path):
    assert (
        len(list(export_hf(model, result, tmp_path, max_shard_size=size).glob("*.safetensors")))
        == 1
    )
    with pytest.raises(InputError, match="size"):
        export_hf(model, result, tmp_path / "other", max_shard_size=None)


@pytest.mark.filterwarnings("ignore:.*lacks weights")
def test_a_checkpoint_that_lacks_weights_is_not_handed_on(cli, checkpoint, tmp_path):
    source, out = shutil.copytree(checkpoint, tmp_path / "source"), tmp_path / "out"
    weights = load_file(path := source / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if "1.mlp" not in k}, path)
    assert cli("run", "-m", source, "-n", 2, "--seq-len", 32, "-o", tmp_path / "run")[0] == 0
    for command in (["ship", "-m", source], ["export", tmp_path / "run", "--format", "hf"]):
        status, _, err = cli(*command, "-o", out)
        assert status == 2 and "error: " in err and "random ones" in err and not out.exists()
    with pytest.raises(InputError, match="lacks weights"):
        sparsecal.load_model(tmp_path / "run")


def test_mistrals_own_tokenizer_gives_way_to_the_checkpoints_tokenizer_json(
    checkpoint, result, tmp_path, monkeypatch
):
    class MistralCommonBackend:
        save_pretrained = pytest.fail

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: MistralCommonBackend())
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    folder = export_hf(model, result, tmp_path, tokenizer=MistralCommonBackend())
    vocabularies = (
        json.loads((path / "tokenizer.json").read_text())["model"] for path in (folder, checkpoint)
    )
    assert next(vocabularies) == next(vocabularies)


def test_ship_times_the_original_on_its_own_layout(model, tmp_path, monkeypatch):
    def timed(original, models, *_):
        assert all(weight.is_contiguous() for weight in original.parameters())
        assert not models[0].model.layers[0].mlp.down_proj.weight.is_contiguous()
        return [benchmark.Speed(1.0, 0.1)] * (1 + len(models)), 0

    monkeypatch.setattr(benchmark, "time_candidates", timed)
    monkeypatch.setattr(generation, "ANSWER_TOKENS", 2)
    options = {"weights": "int8", "unrounded": "*down_proj"}
    assert sparsecal.ship(model, tokens(), tmp_path / "out", 0.5, **options)["chosen"].sum() == 1


def test_ship_draws_enough_long_chats_to_confirm_its_budget():
    model, labelled = tiny("llama", max_position_embeddings=1024), torch.arange(800) >= 200
    chats = [{"input_ids": ids, "labels": ids.where(labelled, -100)} for ids in tokens(60, 1, 800)]
    assert len(splits.split_data(model, chats, 7500, own_replies=False).confirmation) == 8
    assert len(splits.split_data(model, chats, 3000, own_replies=False).confirmation) < 8


def test_one_score_that_is_not_finite_leaves_the_others_stored(
    model, result, tmp_path, monkeypatch
):
    def scored(_scorer, _model, target, *_):
        return sparsecal.Evaluation(sparsity=target, kl=math.nan if target == 0.2 else target)

    monkeypatch.setattr(Scorer, "_compute_scores", scored)
    scorer = Scorer(model, run_of(result), tmp_path, splits.Splits([], [], []), silent)
    for target in (0.1, 0.2, 0.3):
        scorer.scores(model, "int8", "search", target)
    stored = json.loads((tmp_path / "scores_of_ship.json").read_text())
    assert [scores["kl"] for scores in stored.values()] == [0.1, 0.3]
    assert all(key.startswith(sparsecal.__version__) for key in stored)


def test_the_originals_answers_ignore_its_repetition_penalty(model):
    prompt = tokens()[0][:1]
    expected = model.generate(prompt, max_new_tokens=30, do_sample=False)[0, 24:].tolist()
    model.generation_config.repetition_penalty = 5.0
    assert generation.generate_replies(model, [prompt], None, 30, silent)[0][0] == expected
