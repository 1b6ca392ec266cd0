"""Runs the whole examples in the docs, with tiny models in place of those that they name."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from chats import chat_checkpoint, chat_tokenizer

import sparsecal

ROOT = Path(__file__).parents[1]


def example(page, word):
    """Return the first code block of a page in docs/ that contains the word."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    return next(block for block in blocks if word in block)


SHIP, TUNE = example("ship.md", "sparsecal ship"), example("training.md", "LoraConfig")
SPEECH = example("calibrate.md", "Whisper")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# The only warning to expect from sparsecal is that Whisper has no fused step.
pytestmark = pytest.mark.filterwarnings(
    "error::sparsecal.SparsecalWarning", "ignore:.*fused step.*Whisper"
)


def test_ship_a_chat_model_and_then_fine_tune_it(cli, tmp_path, monkeypatch, steady_clock):
    monkeypatch.chdir(shutil.copytree(ROOT / "calibration_data" / "chats", tmp_path / "work"))
    model = str(chat_checkpoint(tmp_path / "model"))
    for line in SHIP.splitlines():
        _, *words = shlex.split(line)
        status, out, err = cli(*(model if word == CHAT_MODEL else word for word in words))
        assert status == 0, err
        # A command prints its warnings, so pytest's filters do not see them.
        assert re.findall(r"warning: .*", err) == []
    assert "fused step" in out
    shipped = json.loads(cli("show", "sparse-chat", "--json")[1])["achieved_sparsity"]

    exec(TUNE.replace(f'"{CHAT_MODEL}"', repr(model)), names := {})
    assert names["scores"].sparsity == pytest.approx(shipped, abs=0.03)
    assert sparsecal.load_model("sparse-tuned").generation_config is not None


def test_a_speech_model(tmp_path):
    features = transformers.WhisperFeatureExtractor(chunk_length=1)
    tokenizer = transformers.WhisperTokenizer(
        tokenizer_object=chat_tokenizer().backend_tokenizer, pad_token="<|endoftext|>"
    )
    transformers.WhisperProcessor(features, tokenizer).save_pretrained(tmp_path)
    sizes = {"d_model": 24, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": 320}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(
        encoder_layers=1, decoder_layers=1, max_source_positions=50, eos_token_id=1, **sizes, **ids
    )
    config.begin_suppress_tokens = None
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    clips = list(np.random.default_rng(0).normal(size=(6, 16000)))
    names = {"clips": clips, "texts": ["When is high tide? At noon."] * 6}
    exec(SPEECH.replace('"openai/whisper-tiny"', repr(str(tmp_path))), names)
    assert names["result"].achieved_sparsity == pytest.approx(0.4, abs=0.02)
