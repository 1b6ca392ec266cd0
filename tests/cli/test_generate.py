"""sparsecal generate"""

import json

import pytest
import torch
from support import linears, masked_by_hand, save_checkpoint, tiny, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsecal

PROMPT = "Once upon"


def calibrated(model, folder):
    sparsecal.calibrate(model, tokens(), sparsity=0.5, output=folder)
    return folder


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    return calibrated(model, tmp_path_factory.mktemp("generate") / "run")


@pytest.fixture
def generate(cli, run, checkpoint):
    def call(*flags, run=run, model=checkpoint):
        common = "--prompt", PROMPT, "--max-new-tokens", 6, "--device", "cpu"
        return cli("generate", run, "-m", model, *common, *flags)

    return call


def figures(outcome):
    status, out, _ = outcome
    assert status == 0
    return json.loads(out)


@torch.no_grad()
@pytest.mark.parametrize("dense", [False, True])
def test_text_and_sparsity_equal_those_of_masking_by_hand(generate, run, checkpoint, dense):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    thresholds, start = {} if dense else sparsecal.load(run).thresholds(), ids.numel()
    inputs, layers = {}, linears(model)
    with masked_by_hand(model, thresholds):
        for name in thresholds.keys() - {"lm_head"}:
            layers[name].register_forward_pre_hook(lambda m, args: inputs.update({m: args[0]}))
        for _ in range(6):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)

    found = figures(generate("--json", *["--dense"] * dense))
    assert (found["text"], found["tokens"]) == (tokenizer.decode(ids[0, start:]), 6)
    assert found["tokens_per_second"] > 0 and found["path"] == ("dense" if dense else "fused step")
    skipped = sum((x[:, start:] == 0).float().mean() * m.weight.numel() for m, x in inputs.items())
    share = None if dense else float(skipped) / sum(m.weight.numel() for m in inputs)
    assert found["sparsity"] == pytest.approx(share, abs=1e-3)


def test_the_text_is_streamed_before_the_figures(generate):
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
    assert figures(generate("--json", "-s", 0.2))["sparsity"] == pytest.approx(0.2, abs=0.05)


def test_one_token_has_no_decoding_to_measure(generate):
    found = figures(generate("--json", "--max-new-tokens", 1))
    assert (found["tokens"], found["tokens_per_second"], found["sparsity"]) == (1, None, None)


def test_sampling_follows_the_seed(generate):
    texts = [figures(generate("--json", "--temperature", 2, "--seed", s))["text"] for s in "001"]
    assert texts[0] == texts[1] != texts[2]


def test_a_bf16_mixture_of_experts_keeps_its_dtype(generate, tmp_path):
    model = tiny("mixtral", vocab_size=300).bfloat16()
    folder = save_checkpoint(model, tmp_path / "model")
    outcome = generate("--json", run=calibrated(model, tmp_path / "run"), model=folder)
    assert figures(outcome)["sparsity"] == pytest.approx(0.5, abs=0.1)
    assert "bfloat16 on cpu" in outcome[2]
    assert figures(outcome)["path"] == "fused step"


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
    assert "no causal language model" in err
