"""--weights and --max-kl: what is reported is what the shipped model does."""

import json

import pytest
import torch
from chats import chat_checkpoint, turn, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsecal

CHAT = [turn("user", "When is high tide?"), turn("assistant", "At noon, and again at midnight.")]


@pytest.fixture
def run_folder(cli, tmp_path):
    """Calibrate a tiny chat model with the command, and return the run's folder."""
    model = chat_checkpoint(tmp_path / "model")
    assert cli("run", "-m", model, "-n", 4, "--seq-len", 128, "-o", tmp_path / "run")[0] == 0
    return tmp_path / "run"


def json_of(cli, *arguments):
    """Run a command with --json, check that it succeeded, and parse what it printed."""
    status, out, err = cli(*arguments, "--json")
    assert status == 0 and "other weights" not in err, err
    return json.loads(out)


@torch.no_grad()
@pytest.mark.parametrize("weights", ["int8", "int4", "int4+4"])
def test_eval_scores_masks_and_quantization_together_against_the_original(
    cli, run_folder, weights, tmp_path
):
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    printed = json_of(cli, "eval", run_folder, "-d", data, "--weights", weights)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    ids = tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    models = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        sparsecal.load_model(run_folder, weights),
    )
    dense, sparse = (model(ids).logits[0].log_softmax(-1) for model in models)
    by_token = (dense.exp() * (dense - sparse)).sum(-1)
    assert printed["kl"] == pytest.approx(by_token[: printed["tokens"]].mean().item(), rel=1e-3)
    assert printed["weights"] == weights


@pytest.mark.parametrize("layers", [(), ("--include", "*mlp*", "--exclude", "*.0.*")], ids=str)
def test_the_run_that_a_sweep_writes_achieves_what_it_reported(cli, run_folder, tmp_path, layers):
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}] * 3)
    scoring, best = ("-d", data, "--assistant-only", "--weights", "int4"), tmp_path / "best"
    printed = json_of(cli, "sweep", run_folder, *scoring, *layers, "--max-kl", 0.01, "-o", best)
    again = json_of(cli, "eval", best, *scoring)
    assert (again["kl"], again["sparsity"]) == (printed["best"]["kl"], printed["best"]["sparsity"])
    higher = round(printed["best"]["target"] + 0.01, 2)
    assert again["kl"] <= 0.01 < json_of(cli, "eval", best, *scoring, "-s", higher)["kl"]
    assert len(again["layer_sparsity"]) == (3 if layers else 14)


@torch.no_grad()
def test_generate_applies_the_chat_template_to_a_run_and_to_its_export(cli, run_folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    inputs = tokenizer.apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )
    ids = sparsecal.load_model(run_folder, "int4").generate(**inputs, max_new_tokens=8)
    expected = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    cli("export", run_folder, "--format", "hf", "--weights", "int4")
    flags = "--chat", "-p", CHAT[0]["content"], "--max-new-tokens", 8
    assert json_of(cli, "generate", run_folder, "--weights", "int4", *flags)["text"] == expected
    assert json_of(cli, "generate", run_folder / "hf", *flags)["text"] == expected


def test_a_dense_prompt_scores_the_replies_of_chats_and_half_of_plain_text(
    cli, run_folder, tmp_path
):
    chats = write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    (prose := tmp_path / "prose.txt").write_text("The tide comes in twice a day. " * 5)
    flags = "--dense-prefix", "prompt", "--weights", "int4+4", "--seq-len", 128
    replies = json_of(cli, "eval", run_folder, "-d", chats, *flags)
    assistant_only = json_of(cli, "eval", run_folder, "-d", chats, "--assistant-only", *flags)
    assert replies["kl"] == assistant_only["kl"]
    assert json_of(cli, "eval", run_folder, "-d", prose, *flags)["tokens"] == 64
    both = json_of(cli, "eval", run_folder, "-d", chats, "-d", prose, *flags)
    assert both["tokens"] == replies["tokens"] + 64
    (row,) = json_of(cli, "sweep", run_folder, "-d", chats, "-s", 0.5, *flags)["rows"]
    assert (row["kl"], row["bits_read"]) == (replies["kl"], replies["bits_read"])
    stored = sparsecal.load(run_folder)
    assert stored.sweep_frame() is None and stored.evaluation is None


def test_an_export_keeps_its_dense_prompt(cli, run_folder):
    flags = "--dense-prefix", "prompt", "--weights", "int4+4"
    assert cli("export", run_folder, "--format", "hf", *flags)[0] == 0
    sources = (run_folder, *flags), (run_folder / "hf",), (run_folder, *flags[2:])
    from_run, exported, masked = (
        json_of(cli, "generate", *source, "-p", "The tide") for source in sources
    )
    # The two prefill with different kernels, whose rounding moves a few inputs over a threshold.
    assert from_run["sparsity"] == pytest.approx(exported["sparsity"], abs=0.002)
    assert masked["sparsity"] != pytest.approx(exported["sparsity"], abs=0.002)
    assert (exported["text"], exported["path"]) == (from_run["text"], "fused step")


@pytest.mark.parametrize("wrong", ["reply", "-1", "1.5"])
def test_a_dense_prefix_that_is_no_count_is_refused(cli, tmp_path, wrong):
    status, _, err = cli("eval", tmp_path, "--dense-prefix", wrong)
    assert status == 2 and "give prompt or a number" in err
