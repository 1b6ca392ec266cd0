"""The command generate: its text, its statistics, and the input that it refuses."""

import json

import pytest
import torch
from support import linears, masked_by_hand, save_checkpoint, tiny, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsecal

PROMPT = "Once upon"


def calibrated(model, folder):
    """Calibrate the model into the folder, and return the folder."""
    sparsecal.calibrate(model, tokens(), sparsity=0.5, output=folder)
    return folder


@pytest.fixture(scope="module")
def run_folder(checkpoint, tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    return calibrated(model, tmp_path_factory.mktemp("generate") / "run")


@pytest.fixture
def generate(cli, run_folder, checkpoint):
    """Return a function that generates six tokens with the command, given further flags."""

    def call(*flags, run_folder=run_folder, model=checkpoint):
        common = "--prompt", PROMPT, "--max-new-tokens", 6, "--device", "cpu"
        return cli("generate", run_folder, "-m", model, *common, *flags)

    return call


def statistics(outcome):
    """Check that a command with --json succeeded, and parse what it printed."""
    status, out, _ = outcome
    assert status == 0
    return json.loads(out)


@torch.no_grad()
@pytest.mark.parametrize("dense", [False, True])
def test_text_and_sparsity_equal_those_of_masking_by_hand(generate, run_folder, checkpoint, dense):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    thresholds, start = {} if dense else sparsecal.load(run_folder).thresholds(), ids.numel()
    inputs, layers = {}, linears(model)
    with masked_by_hand(model, thresholds):
        for name in thresholds.keys() - {"lm_head"}:
            layers[name].register_forward_pre_hook(lambda m, args: inputs.update({m: args[0]}))
        for _ in range(6):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)

    printed = statistics(generate("--json", "--dense") if dense else generate("--json"))
    assert (printed["text"], printed["tokens"]) == (tokenizer.decode(ids[0, start:]), 6)
    assert printed["tokens_per_second"] > 0 and printed["path"] == (
        "dense" if dense else "fused step"
    )
    skipped = sum((x[:, start:] == 0).float().mean() * m.weight.numel() for m, x in inputs.items())
    sparsity = None if dense else float(skipped) / sum(m.weight.numel() for m in inputs)
    assert printed["sparsity"] == pytest.approx(sparsity, abs=1e-3)


def test_the_text_is_streamed_before_the_statistics(generate):
    status, out, _ = generate()
    assert status == 0
    assert out.startswith(PROMPT)
    labels = [line.split("  ")[0] for line in out.splitlines()[-6:]]
    assert labels == [
        "tokens",
        "tokens per second",
        "seconds to first token",
        "sparsity",
        "path",
        "reason",
    ]


def test_another_target(generate):
    assert statistics(generate("--json", "-s", 0.2))["sparsity"] == pytest.approx(0.2, abs=0.05)


def test_one_token_has_no_decoding_to_measure(generate):
    printed = statistics(generate("--json", "--max-new-tokens", 1))
    assert (printed["tokens"], printed["tokens_per_second"], printed["sparsity"]) == (1, None, None)


def test_sampling_follows_the_seed(generate):
    texts = [statistics(generate("--json", "--temperature", 2, "--seed", s))["text"] for s in "001"]
    assert texts[0] == texts[1] != texts[2]


def test_a_bf16_mixture_of_experts_keeps_its_dtype(generate, tmp_path):
    model = tiny("mixtral", vocab_size=300).bfloat16()
    folder = save_checkpoint(model, tmp_path / "model")
    outcome = generate("--json", run_folder=calibrated(model, tmp_path / "run"), model=folder)
    assert statistics(outcome)["sparsity"] == pytest.approx(0.5, abs=0.1)
    assert "bfloat16 on cpu" in outcome[2]
    assert statistics(outcome)["path"] == "fused step"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--prompt", ""), "no tokens"),
        (("--max-new-tokens", 200), "allows (128)"),
        (("--temperature", "nan"), "--temperature"),
        (("--chat",), "template"),
        (("--dense-prefix", "all"), "give prompt or a number"),
    ],
)
def test_bad_input(generate, flags, cause):
    status, out, err = generate(*flags)
    assert (status, out) == (2, "")
    assert cause in err


def test_a_model_that_is_not_causal(generate, tmp_path):
    status, _, err = generate(model=save_checkpoint(tiny("bert", vocab_size=300), tmp_path))
    assert status == 2
    assert "not a causal language model" in err
