"""Fixtures for a tiny chat checkpoint, its plan, and its export."""

import shutil

import pytest
from chats import chat_checkpoint
from support import tokens, with_biases
from transformers import AutoModelForCausalLM, GenerationConfig

import sparsecal


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """Return the folder of a tiny chat model with tied embeddings."""
    folder = tmp_path_factory.mktemp("source")
    chat_checkpoint(folder, tie_word_embeddings=True, initializer_range=0.4)
    # Most bytes are no text by themselves, so the model may write only those that are.
    GenerationConfig(eos_token_id=2, suppress_tokens=list(range(97, 300))).save_pretrained(folder)
    return folder


@pytest.fixture
def model(source):
    return AutoModelForCausalLM.from_pretrained(source)


@pytest.fixture
def plan(model):
    """Return a plan that uses a dense prefix, clipping and learned biases."""
    return with_biases(sparsecal.calibrate(model, tokens()).plan(dense_prefix=2, clip=True), 0.05)


@pytest.fixture
def exported(source, plan, tmp_path):
    """Return a function that exports the model with a quantization scheme, or with None.

    It deletes the export's source and moves the export, so that loading can rely on neither path.
    """

    def export(weights=None):
        original = shutil.copytree(source, tmp_path / "original")
        model = AutoModelForCausalLM.from_pretrained(original)
        folder = sparsecal.export_hf(model, plan, tmp_path / "first", weights)
        shutil.rmtree(original, ignore_errors=True)
        return folder.rename(tmp_path / "moved")

    return export
