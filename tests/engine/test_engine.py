"""Tests the engine by itself, opened from an exported folder's files."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from decoding import (
    FAMILIES,
    all_masked_by_hand,
    assert_nearly_all_close,
    build,
    step_by_step,
    varied_thresholds,
)
from support import tokens

import sparsecal
from sparsecal._engine.decoder import UnsupportedModelError
from sparsecal._engine.folder import open_engine

pytestmark = [
    pytest.mark.filterwarnings("ignore:no tokenizer"),
    pytest.mark.usefixtures("no_gradients"),
]
IDS = tokens(1, 1, 120)[0]


def engine_logits(engine, prompt, ids=IDS):
    """Prefill the first `prompt` tokens, decode the rest, and stack the logits of every call."""
    cache, ids = engine.new_cache(), ids[0].tolist()
    logits = [engine.prefill(ids[:prompt], cache), *(engine.step(t, cache) for t in ids[prompt:])]
    return torch.from_numpy(np.stack(logits))


def exported(folder, weights, dtype=torch.bfloat16, **options):
    """Export a tiny Llama at sparsity 0.3 with a dense prompt, and return its folder."""
    model = build(tie_word_embeddings=True).to(dtype)
    plan = sparsecal.calibrate(model, tokens(), sparsity=0.3).plan(dense_prefix="prompt")
    return sparsecal.export_hf(model, plan, folder, weights, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_prefill_and_decoding_give_the_logits_of_masks_made_by_hand(name, tmp_path):
    family, changes = FAMILIES[name]
    model = build(family, **changes)
    thresholds = varied_thresholds(model)
    engine = open_engine(sparsecal.export_hf(model, thresholds, tmp_path))
    with all_masked_by_hand(model, thresholds):
        expected = model(IDS).logits[0]
    assert_nearly_all_close(engine_logits(engine, prompt=50), expected[49:])


@pytest.mark.parametrize("weights", ["int8", "int4", "int4+4"])
def test_quantized_weights_in_shards_give_the_logits_of_the_loaded_model(weights, tmp_path):
    folder = exported(tmp_path, weights, torch.float32, max_shard_size="20KB")
    expected = step_by_step(sparsecal.load_model(folder), IDS, prompt=50)[0]
    assert_nearly_all_close(engine_logits(open_engine(folder), prompt=50), expected)


@pytest.mark.parametrize("length", [1, 7, 50, 600])
def test_a_prompt_of_any_length_gives_the_logits_of_the_loaded_model(length, tmp_path):
    folder, ids = exported(tmp_path, "int4+4"), tokens(1, 1, length)[0]
    expected = sparsecal.load_model(folder, dtype="fp32")(ids, logits_to_keep=1).logits[0]
    logits = engine_logits(open_engine(folder), length, ids)
    assert (logits - expected).norm() < 0.05 * expected.norm()


def test_the_engine_needs_neither_torch_nor_transformers_and_maps_its_weights(tmp_path):
    program = """
import json, sys
import numpy as np
from sparsecal._engine.folder import open_engine

engine = open_engine(sys.argv[1])
engine.prefill([3, 4, 5], cache := engine.new_cache())
logits, rows = engine.step(6, cache), engine.decoder.blocks[1].out.rows
while isinstance(rows, np.ndarray):
    rows = rows.base
heavy = sorted({"torch", "transformers"} & set(sys.modules))
print(json.dumps([heavy, type(rows).__name__, logits.tolist()]))
"""
    command = [sys.executable, "-c", program, folder := exported(tmp_path, "int4+4")]
    heavy, owner, logits = json.loads(subprocess.check_output(command))
    assert (heavy, owner) == ([], "mmap")
    expected = engine_logits(open_engine(folder), 3, torch.tensor([[3, 4, 5, 6]]))[1]
    assert logits == expected.tolist()


def test_bad_tokens_and_a_folder_that_was_saved_again_are_refused(tmp_path):
    engine = open_engine(folder := exported(tmp_path, "int8"))
    with pytest.raises(IndexError, match="vocabulary"):
        engine.prefill([3] * 600 + [97], cache := engine.new_cache())
    with pytest.raises(sparsecal.InputError, match="context is 1,024"):
        engine.prefill([3] * 1025, cache)
    assert cache.tokens == 0
    with pytest.warns(sparsecal.SparsecalWarning, match="card"):
        sparsecal.load_model(folder).save_pretrained(folder)
    with pytest.raises(UnsupportedModelError, match="saved again"):
        open_engine(folder)


@pytest.mark.parametrize("end", [b"", b"x" * 2000], ids=["cut short", "changed"])
def test_a_damaged_file_is_refused(end, tmp_path):
    weights = exported(tmp_path, "int8") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2000] + end)
    with pytest.raises(sparsecal.InputError, match="damaged"):
        open_engine(tmp_path)


def test_generate_gets_the_logits_of_the_engine_to_the_last_bit(tmp_path):
    engine = open_engine(folder := exported(tmp_path, "int4+4"))
    if not engine.has_prefill_kernel:
        pytest.skip("without the GEMM, the loaded model prefills layer by layer")
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = sparsecal.load_model(folder).generate(IDS[:, :20], max_new_tokens=90, **options)
    expected = engine_logits(engine, 20, output.sequences[:, :-1])
    assert torch.equal(torch.cat(output.logits), expected)


@pytest.mark.parametrize(
    ("kv_heads", "window"), [(4, None), (2, None), (1, None), (4, 5), (2, 300)]
)
def test_tiled_attention_is_right_and_does_not_depend_on_the_chunks(kv_heads, window, tmp_path):
    sizes = {"num_key_value_heads": kv_heads, "max_position_embeddings": 1024}
    model, ids = build("mistral", sliding_window=window, **sizes), tokens(1, 1, 700)[0]
    plan = sparsecal.calibrate(model, tokens(), sparsity=0.3).plan(dense_prefix="prompt")
    engine = open_engine(sparsecal.export_hf(model, plan, tmp_path / "fp32"))
    logits = engine.prefill(ids[0].tolist(), engine.new_cache())
    torch.testing.assert_close(
        torch.from_numpy(logits), model(ids).logits[0, -1], atol=1e-3, rtol=0
    )

    engine = open_engine(sparsecal.export_hf(model.bfloat16(), plan, tmp_path / "bf16", "int8"))
    if engine.has_prefill_kernel:
        cache = engine.new_cache()
        for chunk in ids[0].split([1, 2, 250, 13, 1, 290, 143]):
            logits = engine.prefill(chunk.tolist(), cache)
        assert np.array_equal(logits, engine.prefill(ids[0].tolist(), engine.new_cache()))
