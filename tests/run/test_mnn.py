"""Tests reading and writing MNN's files.

tests/fixtures/mnn holds what the collector of MNN 3.6.1 wrote for SmolLM2-135M (fp16 weights, high
precision) at sparsity 0.5. There are files for token_ids.json, for two short calls, and for a run
that was killed.
"""

import json
import re
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import masked_by_hand, tiny, tokens

import sparsecal
from sparsecal import InputError, SparsecalWarning
from sparsecal._run import mnn
from sparsecal._run.result import run_of

FIXTURES = Path(__file__).parents[1] / "fixtures" / "mnn"


def by_module(path):
    """Read MNN's file without sparsecal, as {module name: value}. A key's last value counts."""
    entries = re.findall(r'"/(.*)/Linear": ([^,\s]+)', path.read_text())
    names = {key: "lm_head" if key == "lm/lm_head" else f"model.{key}" for key, _ in entries}
    return {names[key].replace("/", "."): float(value) for key, value in entries}


def load_text(folder, text):
    """Write a text as a folder's thresholds.json, and load that folder."""
    (folder / "thresholds.json").write_text(text)
    return sparsecal.load(folder)


def contents(folder):
    """Return {file name: bytes} for the files directly in a folder."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def calibrated(family, folder, **options):
    """Calibrate a tiny model of a family into a folder. Return the model and the result."""
    model = tiny(family, **options)
    return model, sparsecal.calibrate(model, tokens(), sparsity=0.5, output=folder)


def test_exact_calibration_matches_mnns_collector():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    ids = torch.tensor([json.loads((FIXTURES / "token_ids.json").read_text())])
    result = sparsecal.calibrate(model, [ids], sparsity=0.5, exact=True)
    assert len(result.thresholds()) == 211
    assert result.thresholds() == pytest.approx(by_module(FIXTURES / "thresholds.json"), rel=2e-4)
    assert result.max_values() == pytest.approx(by_module(FIXTURES / "max_values.json"), rel=2e-4)


@pytest.mark.parametrize("path", [FIXTURES, FIXTURES / "thresholds.json"])
def test_reads_a_folder_or_its_file(path):
    with warnings.catch_warnings(action="error"):
        result = sparsecal.load(path)
    assert list(result.thresholds().items()) == [*by_module(FIXTURES / "thresholds.json").items()]
    assert result.max_values() == by_module(FIXTURES / "max_values.json")
    assert result.sparsity is None and result.achieved_sparsity is None
    assert result.to_frame()["role"].value_counts().to_dict() == {"linear": 210, "head": 1}


@pytest.mark.parametrize(
    ("name", "warning"),
    [("thresholds_two_calls.json", "last value of each wins"), ("thresholds_killed.json", "cut")],
)
def test_reads_what_the_collector_leaves(name, warning):
    with pytest.warns(SparsecalWarning, match=warning):
        result = sparsecal.load(FIXTURES / name)
    assert result.thresholds() == by_module(FIXTURES / name)
    assert len(result.thresholds()) == 211
    # The max_values.json beside these files is of other tokens.
    assert result.max_values() == {}


@pytest.mark.parametrize("digits", [6, 17])
def test_a_cut_at_any_byte_never_gives_a_wrong_value(tmp_path, digits):
    values = np.random.default_rng(0).uniform(1, 10, 16) * 10.0 ** np.arange(-8, 8)
    printed = [f"{value:.{digits}g}" for value in (0.5, 0.25, *values, 0)]
    lines = [f'    "/layers.{i}/mlp/up_proj/Linear": {text}' for i, text in enumerate(printed)]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    for size in range(text.index(",") + 1, text.index("}") + 1):
        with pytest.warns(SparsecalWarning, match="cut off"):
            loaded = list(load_text(tmp_path, text[:size]).thresholds().values())
        assert loaded == [float(number) for number in printed[: len(loaded)]]
        assert len(loaded) >= text[:size].count(",")


@pytest.mark.parametrize(
    ("last", "kept"),
    [("0.0123456", 1), ("41.2436", 1), ("0.25\n", 1), ("0.01234", 0), ("1.23456", 0), ("2e-0", 0)],
)
def test_the_last_value_is_kept_only_if_it_must_be_whole(tmp_path, last, kept):
    with pytest.warns(SparsecalWarning, match="cut off" if kept else f"{last}' is left out"):
        result = load_text(tmp_path, f'{{"a": 0.654321, "b": {last}')
    assert result.thresholds() == {"a": 0.654321} | ({"b": float(last)} if kept else {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("{}", "holds no threshold"),
        ("[0.5]", "not a flat JSON object"),
        ("[" * 100_000, "not a flat JSON object"),
        ('{"a": {"b": 1}}', "'a' must be a finite number"),
        ('{"a": "0.5"}', "'a' must be a finite number"),
        ('{"a": true}', "'a' must be a finite number"),
        ('{"a": -1}', "'a' must be a finite number"),
        ('{"a": NaN}', "'a' must be a finite number"),
        ('{"a": 1e999}', "'a' must be a finite number"),
        ('{\n"a": 1,\n"b": inf,\n"c": 2', "line 3: .*inf"),
        ('{"a": 0,5, "b": 1}', "not valid JSON"),
        (" " * (mnn.MAX_BYTES + 1), "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_refuses_what_is_not_a_list_of_thresholds(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, text)


def test_max_values_are_never_taken_for_thresholds():
    with pytest.raises(InputError, match="holds max values"):
        sparsecal.load(FIXTURES / "max_values.json")


def test_max_values_of_another_run_are_left_out(tmp_path):
    (tmp_path / "max_values.json").write_text('{"a": 9, "b": 0.1}')
    with pytest.warns(SparsecalWarning, match="another run"):
        assert load_text(tmp_path, '{"a": 1, "b": 1}').max_values() == {}


def test_plain_names_any_file_name_and_unknown_ops(tmp_path):
    roles = {"h.0.fc": "linear", "h.0.mlp.gate": "router", "h.0.mlp.experts.3.up_proj": "expert"}
    text = json.dumps(dict.fromkeys([*roles, "/visual/proj/Linear"], 1), indent=1)
    (tmp_path / "half.txt").write_text(text, "utf-8-sig", newline="\r\n")
    with pytest.warns(SparsecalWarning, match="left out: /visual/proj/Linear"):
        result = sparsecal.load(tmp_path / "half.txt")
    assert result.to_frame()["role"].to_dict() == roles


def test_shows_and_saves_but_has_no_other_sparsity(tmp_path, cli):
    result = sparsecal.load(FIXTURES)
    result.save(tmp_path)
    again = sparsecal.load(tmp_path)
    assert (again.thresholds(), again.max_values()) == (result.thresholds(), result.max_values())
    for folder in (FIXTURES, tmp_path):
        status, out, _ = cli("show", folder, "--layers")
        assert status == 0 and "model.layers.29.mlp.down_proj" in out
        status, _, err = cli("show", folder, "-s", 0.7)
        assert status == 2 and "not the counts" in err


def test_export_keeps_mnns_names_order_and_values(tmp_path, cli):
    status, out, _ = cli("export", FIXTURES, "--format", "mnn", "-o", tmp_path, "--json")
    assert status == 0
    for name, path in zip(("thresholds", "max_values"), json.loads(out)["files"], strict=True):
        ours, theirs = (json.loads(p.read_text()) for p in (Path(path), FIXTURES / f"{name}.json"))
        assert list(ours.items()) == list(theirs.items())


def test_exported_files_apply_and_score_as_the_run_does(tmp_path, cli, checkpoint):
    model, result = calibrated("llama", tmp_path, vocab_size=300)
    assert cli("export", tmp_path, "--format", "mnn")[0] == 0
    ids, written = tokens()[0], contents(tmp_path / "mnn")
    with masked_by_hand(model, result.thresholds()):
        expected = model(ids).logits
    with sparsecal.sparsify(model, tmp_path / "mnn", clip=True):
        assert torch.equal(model(ids).logits, expected)

    options = ("-m", checkpoint, "-n", 2, "--seq-len", 32, "--json")
    ours, theirs = (cli("eval", path, *options) for path in (tmp_path, tmp_path / "mnn"))
    assert json.loads(theirs[1]) == json.loads(ours[1])
    assert contents(tmp_path / "mnn") == written and "not stored" in theirs[2]


def test_a_fused_qkv_is_three_ops_and_one_layer_again(tmp_path, cli):
    model, result = calibrated("phi3", tmp_path)
    assert cli("export", tmp_path, "--format", "mnn")[0] == 0
    thresholds, split = result.thresholds(), by_module(tmp_path / "mnn" / "thresholds.json")
    fused = thresholds["model.layers.1.self_attn.qkv_proj"]
    assert [split[f"model.layers.1.self_attn.{part}_proj"] for part in "qkv"] == [fused] * 3
    assert "model.layers.1.mlp.gate_up_proj" in split
    ids = tokens()[0]
    with masked_by_hand(model, thresholds):
        expected = model(ids).logits
    with sparsecal.sparsify(model, result, clip=True):
        clipped = model(ids).logits
    for clip, logits in ((False, expected), (True, clipped)):
        with sparsecal.sparsify(model, tmp_path / "mnn", clip=clip):
            assert torch.equal(model(ids).logits, logits)
    with pytest.raises(InputError, match="qkv_proj is one layer"):
        mnn.renamed_for(thresholds, split | {"model.layers.1.self_attn.k_proj": 2 * fused})


@pytest.mark.parametrize("prefix", ["", "model.", "model.language_model."])
def test_names_follow_the_models_own_prefix(prefix):
    name = f"{prefix}layers.3.mlp.up_proj"
    assert mnn.renamed_for([name], {"model.layers.3.mlp.up_proj": 1}) == {name: 1}


OPS = {
    "model.layers.2.self_attn.kv_a_proj_with_mqa": "/layers.2/self_attn/kv_a_proj_with_mqa/Linear",
    "model.layers.2.self_attn.dense": "/layers.2/self_attn/o_proj/Linear",
    "model.layers.2.linear_attn.in_proj_qkv": "/layers.2/self_attn/in_proj_qkv/Linear",
    "model.layers.2.linear_attn.out_proj": "/layers.2/self_attn/out_proj/Linear",
    "model.layers.2.feed_forward.up_proj": "/layers.2/mlp/up_proj/Linear",
    "model.layers.2.mlp.router": "/layers.2/mlp/gate/Linear",
    "model.layers.2.mlp.shared_expert.up_proj": "/layers.2/mlp/shared_expert/up_proj/Linear",
    "model.layers.2.mlp.experts.11.down_proj": "/expert/2_11/down_proj",
    "model.language_model.layers.2.experts.3.gate_up_proj": "/expert/2_3/gate_up_proj_linear",
    "model.layers.2.per_layer_projection": "/layers.2/per_layer_projection/Linear",
    "model.per_layer_model_projection": "/per_layer_model_projection/Linear",
    "model.text_model.layers.2.mlp.up_proj": "/layers.2/mlp/up_proj/Linear",
    "thinker.lm_head": "/lm/lm_head/Linear",
}


@pytest.mark.parametrize(("name", "op"), OPS.items())
def test_names_are_llmexports_both_ways(tmp_path, name, op):
    assert mnn.op_names(name) == [op]
    read = load_text(tmp_path, json.dumps({op: 0.5})).thresholds()
    assert mnn.renamed_for([name], read) == {name: 0.5}


@pytest.mark.parametrize("tower", ["model.audio_tower", "talker.model", "model.encoder"])
def test_other_towers_have_no_op(tower):
    assert mnn.op_names(f"{tower}.layers.0.self_attn.q_proj") == []


@pytest.mark.parametrize("family", ["qwen_moe", "gpt_oss"])
def test_routed_experts_come_back_with_their_thresholds(tmp_path, cli, family):
    model, result = calibrated(family, tmp_path)
    assert "no name" not in cli("export", tmp_path, "--format", "mnn")[2]
    written = json.loads((tmp_path / "mnn" / "thresholds.json").read_text())
    for projection in ("gate_up_proj", "down_proj"):
        expected = result.thresholds()[f"model.layers.1.mlp.experts.3.{projection}"]
        assert written[f"/expert/1_3/{projection}_linear"] == expected
    logits = []
    for thresholds in (result, tmp_path / "mnn"):
        with sparsecal.sparsify(model, thresholds):
            logits.append(model(tokens()[0]).logits)
    assert torch.equal(*logits)


def test_separate_gate_and_up_ops_fit_a_fused_expert(tmp_path):
    ops = {"/expert/0_1/gate_proj": 0.5, "/expert/0_1/up_proj": 0.5, "/expert/0_1/down_proj": 0.25}
    names = [f"model.layers.0.mlp.experts.1.{name}" for name in ("gate_up_proj", "down_proj")]
    read = load_text(tmp_path, json.dumps(ops)).thresholds()
    assert mnn.renamed_for(names, read) == {names[0]: 0.5, names[1]: 0.25}


def test_export_at_another_sparsity(tmp_path, cli):
    _, result = calibrated("llama", tmp_path)
    assert cli("export", tmp_path, "--format", "mnn", "-s", 0.7)[0] == 0
    assert by_module(tmp_path / "mnn" / "thresholds.json") == result.thresholds(0.7)


def test_export_never_replaces_a_runs_files(tmp_path, cli):
    run, other, foreign = tmp_path / "run", tmp_path / "other", tmp_path / "foreign"
    calibrated("llama", run)
    shutil.copytree(run, other)
    shutil.copytree(FIXTURES, foreign)
    (tmp_path / "link").symlink_to(foreign)
    for source, target in [
        (run, run),
        (run, other),
        (foreign, tmp_path / "link"),
        (foreign / "thresholds_killed.json", foreign),
    ]:
        before = contents(target)
        status, _, err = cli("export", source, "--format", "mnn", "-o", target, "--overwrite")
        assert status == 2 and "holds a run" in err and contents(target) == before


def test_an_older_export_is_replaced_whole_and_only_on_request(tmp_path, cli):
    target = ("--format", "mnn", "-o", tmp_path)
    assert cli("export", FIXTURES, *target)[0] == 0
    status, _, err = cli("export", FIXTURES / "thresholds_killed.json", *target)
    assert status == 2 and "--overwrite" in err
    assert cli("export", FIXTURES / "thresholds_killed.json", *target, "--overwrite")[0] == 0
    assert list(contents(tmp_path)) == ["thresholds.json"]


def test_export_says_what_it_leaves_behind(tmp_path, cli):
    _, result = calibrated("mixtral", None)
    first, *rest = run_of(result).records
    records = [replace(first, bias=np.ones(first.layer.out_features, np.float32)), *rest]
    records.append(replace(first, layer=replace(first.layer, name="model.visual.proj")))
    sparsecal.Result(run_of(result).with_records(records)).save(tmp_path)
    status, _, err = cli("export", tmp_path, "--format", "mnn")
    assert status == 0 and "learned bias is left behind" in err
    assert re.search(r"no name for these layers.*: model.visual.proj$", err, re.MULTILINE)
    assert "visual" not in (tmp_path / "mnn" / "thresholds.json").read_text()


def test_export_refuses_a_model_without_mnn_names_and_onnxs_flags(tmp_path, cli):
    calibrated("gpt2", tmp_path)
    status, _, err = cli("export", tmp_path, "--format", "mnn")
    assert status == 2 and "transformer.h.0.attn.c_attn" in err
    status, _, err = cli("export", tmp_path, "--format", "mnn", "--clip")
    assert status == 2 and "need --format onnx" in err
    assert not (tmp_path / "mnn").exists()
