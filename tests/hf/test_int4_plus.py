"""Tests which inputs int4+ gives a residual row, and that every path reads just those rows."""

import copy
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from decoding import CACHE_NAME, build, step_by_step
from support import hooked, linears, tiny, tokens
from torch.testing import assert_close
from transformers import DynamicCache

import sparsecal
from sparsecal._engine import gemm
from sparsecal._engine.decoder import Matrix
from sparsecal._engine.engine import Engine
from sparsecal._engine.folder import open_engine
from sparsecal._hf.quantization import matmul
from sparsecal._hf.quantization.matmul import prefill_matmul
from sparsecal._hf.quantization.packed_layers import PackedEmbedding, PackedLinear
from sparsecal._hf.quantization.packing import FORMATS, dequantize_outputs, pack
from sparsecal._hf.quantization.quantize_model import quantized_copy, weight_bytes
from sparsecal._hf.quantization.selection import QuantizationSpec
from sparsecal._jit import simd
from sparsecal._model.scopes import as_if_decoded
from sparsecal._run import state_file
from sparsecal._run.result import run_of
from sparsecal._run.store import pool
from sparsecal._schemes import SCHEMES

pytestmark = [
    pytest.mark.filterwarnings("ignore:no tokenizer"),
    pytest.mark.usefixtures("no_gradients"),
]
IDS = tokens(1, size=1, length=40, seed=6)[0]


def refined(model, sparsity=0.1, **options):
    """Calibrate with refinement, which also measures the channel energies that int4+ needs."""
    return sparsecal.calibrate(model, tokens(), sparsity, refine=True, **options)


def assert_nearly_all_close(got, expected):
    """Compare logits [tokens, vocabulary], the first few tightly and the later ones loosely.

    With two thresholds, more inputs lie near one, and each input that crosses moves later logits.
    """
    errors = (got - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors[:6].max() < 1e-3 and errors.max() < 0.03, errors


def energies(result):
    """Return each layer's sums of squared activations, by the layer's name."""
    return {record.layer.name: record.energy for record in run_of(result).records}


def test_its_rows_are_some_of_those_of_int4_4():
    weight, chosen = torch.randn(2100, 150), torch.randperm(150)[:70].sort().values
    both, some = pack(weight, SCHEMES["int4+4"])[0], pack(weight, SCHEMES["int4+"], chosen)[0]
    assert torch.equal(some, torch.cat([both[:150], both[150 + chosen]]))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_every_path_gives_what_int4_4_does_with_its_other_residual_rows_emptied(
    family, is_tied, tmp_path
):
    model = build(family, tie_word_embeddings=is_tied)
    plan = refined(model).plan(dense_prefix=3)
    ours, oracle = (quantized_copy(model, scheme, plan=plan) for scheme in ("int4+", "int4+4"))
    for name, module in ours.named_modules():
        for key, chosen in vars(module).items():
            if key.endswith("second_inputs") and chosen is not None:
                rows = getattr(oracle.get_submodule(name), key.replace("second_inputs", "rows"))
                residuals = rows[..., rows.shape[-2] // 2 :, :]
                is_kept = torch.zeros(residuals.shape[:-1]).scatter(-1, chosen.long(), 1).byte()
                residuals *= is_kept[..., None]
    if not is_tied:
        embedding = oracle.get_input_embeddings()
        packed = pack(embedding.weight, SCHEMES["int4"])
        embedding.weight = torch.nn.Parameter(dequantize_outputs(*packed, torch.arange(97)).T)
    assert isinstance(ours.get_input_embeddings(), PackedEmbedding)
    with sparsecal.sparsify(oracle, plan):
        expected = oracle(IDS).logits[0, 2:]
    loaded = sparsecal.load_model(sparsecal.export_hf(model, plan, tmp_path, "int4+"))
    for sparse in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_nearly_all_close(sparse(IDS).logits[0, 2:], expected)
        assert_nearly_all_close(step_by_step(sparse, IDS, fused=family != "gpt2")[0], expected)
    if family != "gpt2":
        engine, ids = open_engine(tmp_path), IDS[0].tolist()
        cache = engine.new_cache()
        logits = [engine.prefill(ids[:9], cache), *(engine.step(t, cache) for t in ids[9:])]
        assert_nearly_all_close(torch.from_numpy(np.stack(logits)), expected[6:])


def test_refining_keeps_each_inputs_energy_and_a_plain_run_none(tmp_path):
    model, seen = build(), {}
    refined(model, 0.3, output=tmp_path)
    name = "model.layers.1.mlp.down_proj"
    with hooked(model, lambda layer, x: seen.setdefault(layer, []).append(x.flatten(0, 1))):
        model(torch.cat(tokens()))
    expected = seen[name][0].double().square().sum(0)
    assert_close(torch.tensor(energies(sparsecal.load(tmp_path))[name]), expected)
    assert set(energies(sparsecal.calibrate(model, tokens())).values()) == {None}


def test_the_energies_of_several_ranks_add_up():
    model, batches = build(), tokens(4)
    whole, *halves = (
        sparsecal.calibrate(model, data, 0, refine=True)
        for data in (batches, batches[:2], batches[2:])
    )
    shards = [state_file.decode(state_file.encode(run_of(half)), "a rank") for half in halves]
    assert_close(energies(sparsecal.Result(pool(shards))), energies(whole))


def test_a_tenth_of_the_rows_go_to_large_inputs_of_sensitive_layers():
    model = build(hidden_size=128, intermediate_size=256)
    model.model.layers[0].input_layernorm.weight[[5, 77]] *= 30
    run = run_of(refined(model))
    favoured = "model.layers.1.mlp.up_proj"
    sensitive = run.with_records(
        replace(r, sensitivity=(1e3 if r.layer.name == favoured else 1) / r.energy.mean())
        for r in run.records
    )
    for source in (run, sensitive):
        quantized = quantized_copy(model, "int4+", plan=sparsecal.Result(source).plan())
        body = [layer for layer in quantized.model.modules() if isinstance(layer, PackedLinear)]
        residuals = sum(len(layer.second_inputs) * layer.out_features for layer in body)
        assert residuals / sum(m.in_features * m.out_features for m in body) == pytest.approx(
            0.1, 0.1
        )
        assert {5, 77} <= set(quantized.model.layers[0].self_attn.k_proj.second_inputs.tolist())
        assert (len(quantized.get_submodule(favoured).second_inputs) > 64) == (source is sensitive)
    assert weight_bytes(model, QuantizationSpec("int4+")) == pytest.approx(
        weight_bytes(quantized), rel=0.05
    )


def test_scoring_counts_only_the_residual_rows_that_exist():
    result = refined(model := build(), 0.02)
    int4, some, every = (
        sparsecal.evaluate(model, result, [IDS], weights=scheme).bits_read
        for scheme in ("int4", "int4+", "int4+4")
    )
    assert int4 + 0.2 < some < int4 + 0.55 < every - 2


def test_a_run_that_has_no_energies_is_told_how_to_get_them(tmp_path):
    model = build()
    stored = sparsecal.Plan.from_dict(refined(model).plan().to_dict())
    for source in (sparsecal.calibrate(model, tokens()), stored):
        with pytest.raises(sparsecal.InputError, match="Calibrate with --refine"):
            sparsecal.export_hf(model, source, tmp_path / "out", "int4+")
    assert not (tmp_path / "out").exists()


def test_unrounded_layers_keep_their_weights_on_every_path(tmp_path):
    model = build().bfloat16()
    globs, plan = ["*lm_head", "*.0.mlp.*", "*embed*"], refined(model).plan(dense_prefix="prompt")
    loaded = sparsecal.load_model(
        sparsecal.export_hf(model, plan, tmp_path, "int4+", unrounded=globs)
    )
    kept = {"lm_head", *(f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down"))}
    assert linears(loaded).keys() == kept
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)
    expected = loaded(IDS, use_cache=True).logits[0, -1].float()
    got = open_engine(tmp_path).prefill(IDS[0].tolist(), open_engine(tmp_path).new_cache())
    assert (torch.from_numpy(got) - expected).norm() < 0.05 * expected.norm()
    spared = sparsecal.evaluate(model, plan, [IDS], weights="int4", unrounded="*.1.*")
    assert spared.bits_read > 8
    with pytest.raises(sparsecal.InputError, match="needs weights"):
        sparsecal.load_model(tmp_path, unrounded="*")
    with pytest.warns(sparsecal.SparsecalWarning, match="did you mean '\\*q_proj'"):
        quantized_copy(model, "int4", "q_proj")


@pytest.mark.parametrize("source", ["text", "thresholds alone", "images"])
def test_a_tower_is_quantized_only_if_data_reached_it(source):
    model, batches = tiny("gemma with images"), tokens()
    if source == "images":
        ids = torch.tensor([[3, 98, 98, 98, 98, 5, 6]])
        batches = [{"input_ids": ids, "pixel_values": torch.randn(1, 3, 8, 8)}]
    plan = sparsecal.calibrate(model, batches).plan()
    plan = replace(plan, run=None) if source == "thresholds alone" else plan
    quantized = quantized_copy(model, "int4", plan=plan)
    assert not linears(quantized.get_decoder()) and isinstance(quantized.lm_head, PackedLinear)
    assert bool(linears(quantized.model.vision_tower.encoder)) == (source != "images")


@pytest.mark.skipif(not gemm.supports(FORMATS[torch.bfloat16]), reason="it needs AVX2")
@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral"])
@pytest.mark.parametrize("prefix", ["prompt", 7])
def test_a_prompt_under_transformers_goes_through_the_engine(family, prefix, monkeypatch):
    model = build(family, **{"sliding_window": 20} if family == "mistral" else {}).bfloat16()
    plan = refined(model, 0.05).plan(dense_prefix=prefix)
    quantized, runs, run = quantized_copy(model, "int4+", plan=plan), [], Engine.run

    def recording_run(engine, ids, *args, **kwargs):
        runs.append(len(ids))
        return run(engine, ids, *args, **kwargs)

    monkeypatch.setattr(Engine, "run", recording_run)

    def last_logits(sparse):
        cache = {CACHE_NAME: DynamicCache(config=model.config), "logits_to_keep": 1}
        return torch.cat([sparse(ids, **cache).logits[0] for ids in IDS.split([25, 14, 1], 1)])

    in_fp32 = copy.deepcopy(quantized).float()
    with sparsecal.sparsify(in_fp32, replace(plan, fingerprint=None)):
        expected = last_logits(in_fp32)
    with sparsecal.sparsify(quantized, plan, kernels=True):
        got = last_logits(quantized)
    assert runs[-3:] == [25, 14, 1]
    assert ((got - expected).norm(dim=1) < 0.1 * expected.norm(dim=1)).all()


@pytest.mark.skipif(not gemm.supports(FORMATS[torch.bfloat16]), reason="it needs AVX2")
def test_a_prompt_gives_the_same_bits_however_it_is_cut_up(tmp_path):
    plan = refined(model := build().bfloat16()).plan(dense_prefix="prompt")
    engine, ids = open_engine(sparsecal.export_hf(model, plan, tmp_path, "int4+")), IDS[0].tolist()
    cache = engine.new_cache()
    for piece in (ids[:1], ids[1:20], ids[20:39]):
        engine.prefill(piece, cache, is_last=False)
    assert np.array_equal(engine.prefill(ids[39:], cache), engine.prefill(ids, engine.new_cache()))


@pytest.mark.skipif(not simd.HAS_VNNI, reason="8-bit inputs need VNNI")
@pytest.mark.parametrize("inputs", [256, 333, 1030])
@pytest.mark.parametrize("count", [1, 4, 13])
def test_a_matmul_at_8_bits_is_within_its_rounding_error(inputs, count):
    listed = torch.arange(0, inputs, 9, dtype=torch.int32)
    rows, scales = pack(torch.randn(200, inputs), SCHEMES["int4+"], listed)
    matrix, x = (
        Matrix(inputs, rows, scales, second_inputs=listed),
        torch.randn(count, inputs).half(),
    )
    weights = dequantize_outputs(rows, scales, torch.arange(200))
    expected = x.float() @ weights[:inputs].index_add(0, listed, weights[inputs:])
    error = (prefill_matmul(x, matrix, is_int8=True) - expected).norm() / expected.norm()
    assert 0.005 < error < 0.015
    assert not gemm.suits_int8(matrix)
    matrix = matrix.masked((0.0, float("inf"), 0.0, 0.0))
    # The scales of a matrix from before zero points are positive.
    assert gemm.suits_int8(matrix) and not gemm.suits_int8(matrix._replace(scales=scales & 0x7FFF))


@pytest.mark.skipif(not simd.HAS_VNNI, reason="8-bit inputs need VNNI")
@pytest.mark.parametrize("sizes", [[100], [3000, 60, -60], [40] * 6, [2000] * 21])
def test_with_outliers_a_matmul_at_8_bits_stays_near_one_at_16(sizes):
    weight, x = torch.randn(200, 256), torch.randn(15, 256).half()
    listed = torch.randperm(256)[: len(sizes)].sort().values.int()
    x[1::2, listed] = torch.tensor(sizes).half()
    # The last case has the most outliers that a block can have. In the others, they have small
    # weights, so that they do not hide the error of the other inputs.
    weight[:, listed] /= torch.tensor(sizes) if len(sizes) < 21 else 1
    matrix = Matrix(256, *pack(weight, SCHEMES["int4+"], listed), second_inputs=listed)
    y, at_16_bits = prefill_matmul(x, matrix, is_int8=True), prefill_matmul(x, matrix).float()
    # At 16 bits, the huge outliers leave an error of their own.
    limit = 0.02 if max(sizes) < 1000 else 0.08
    assert ((y - at_16_bits).norm(dim=1) < limit * at_16_bits.norm(dim=1)).all()
    assert torch.equal(y, torch.cat([prefill_matmul(row, matrix, True) for row in x.split(1)]))


@pytest.mark.skipif(not simd.HAS_VNNI, reason="8-bit inputs need VNNI")
@pytest.mark.parametrize(("prefix", "sparsity"), [("prompt", 0.05), ("prompt", 0), (20, 0.05)])
def test_only_a_dense_prompt_takes_8_bits_and_scoring_follows_that(prefix, sparsity, tmp_path):
    model = build(hidden_size=256, initializer_range=0.05).half()
    folder = sparsecal.export_hf(
        model, refined(model, sparsity).plan(dense_prefix=prefix), tmp_path, "int4+"
    )
    is_decoded = torch.arange(IDS.shape[1])[None] >= 20

    def first_values(dtype):
        """Return the first block's cached values of each token, as scoring computes them."""
        with as_if_decoded(is_decoded):
            output = sparsecal.load_model(folder, dtype=dtype)(IDS, use_cache=True)
        return output[CACHE_NAME].layers[0].values[0].transpose(0, 1).flatten(1).float()

    exact, scored = first_values("fp32"), first_values("fp16")
    engine = open_engine(folder)
    engine.prefill(IDS[0, :20].tolist(), cache := engine.new_cache())
    cached = torch.from_numpy(cache.cache_groups[0].values[0, :, :20, :8].view(np.float16))
    for values in (scored[:20], cached.transpose(0, 1).flatten(1)):
        error = (values - exact[:20]).norm() / exact[:20].norm()
        assert 0.005 < error < 0.015 if prefix == "prompt" else error < 0.002
    assert ((scored - exact).norm(dim=1) / exact.norm(dim=1))[20:].median() < 0.002

    whole = engine.prefill(IDS[0].tolist(), engine.new_cache())
    assert prefix != "prompt" or np.array_equal(engine.prefill(IDS[0, 20:].tolist(), cache), whole)


@pytest.mark.parametrize("exclude", [["*k_proj", "*up_proj"], ["*q_proj", "*gate_proj"]])
def test_layers_with_one_input_may_take_8_and_16_bits_side_by_side(exclude, tmp_path):
    model = build(hidden_size=256, initializer_range=0.05).half()
    plan = refined(model).plan(dense_prefix="prompt", exclude=exclude)
    engine = open_engine(folder := sparsecal.export_hf(model, plan, tmp_path, "int4+"))
    expected = sparsecal.load_model(folder, dtype="fp32")(IDS, use_cache=True).logits[0, -1]
    logits = torch.from_numpy(engine.prefill(IDS[0].tolist(), engine.new_cache()))
    assert (logits - expected).norm() < 0.06 * expected.norm()
    assert engine.has_int8_prefill == simd.HAS_VNNI


@pytest.mark.skipif(not simd.HAS_VNNI, reason="8-bit inputs need VNNI")
@pytest.mark.parametrize("keep", [0, 1], ids=["scoring", "the fused prefill"])
def test_a_cpu_with_amx_takes_the_same_8_bits(keep, tmp_path, monkeypatch):
    model, ids = build(hidden_size=256, intermediate_size=256).bfloat16(), IDS.repeat(1, 2)
    plan = refined(model, 0.05).plan(dense_prefix="prompt")
    loaded = sparsecal.load_model(sparsecal.export_hf(model, plan, tmp_path, "int4+"))

    def first_values():
        output = loaded(ids, logits_to_keep=keep, **{CACHE_NAME: DynamicCache()})
        return output[CACHE_NAME].layers[0].values

    monkeypatch.setattr(matmul, "_HAS_AMX", False)
    expected = first_values()
    monkeypatch.setattr(matmul, "_HAS_AMX", True)
    assert torch.equal(first_values(), expected)


def test_the_commands_take_both_flags(cli, checkpoint, tmp_path):
    run, out, text = tmp_path / "run", tmp_path / "out", ["-n", 2, "--seq-len", 32]
    flags = ["--weights", "int4+", "--unrounded", "*lm_head"]
    assert cli("run", "-m", checkpoint, "--refine", "-o", run, *text)[0] == 0
    for command in (["eval", *text], ["sweep", "-s", 0.2, *text], ["generate", "-p", "a"]):
        assert cli(command[0], run, *command[1:], *flags)[0] == 0
    assert cli("export", run, "--format", "hf", "-o", out, *flags)[0] == 0
    packed = json.loads((out / "config.json").read_text())["quantization_config"]["packed"]
    assert "lm_head" not in packed and packed["model.layers.0.mlp.up_proj"] == "int4+"


def test_a_stored_export_and_its_run_open():
    stored, ids = Path(__file__).parents[1] / "fixtures/version_3_int4_plus", torch.arange(3, 11)
    expected = torch.from_numpy(np.load(stored / "logits.npy"))
    assert_nearly_all_close(sparsecal.load_model(stored / "export")(ids[None]).logits[0], expected)
    engine = open_engine(stored / "export")
    got = torch.from_numpy(engine.prefill(ids[:4].tolist(), engine.new_cache()))
    assert_nearly_all_close(got[None], expected[3:4])
    assert energies(sparsecal.load(stored / "run"))["lm_head"].shape == (32,)


def test_the_base_model_of_a_masked_language_model_loads_with_its_tied_embedding(tmp_path):
    from transformers import AutoModel

    model, ids = tiny("bert"), tokens()[0]
    plan = sparsecal.calibrate(model, tokens(), 0.2, channels=True).plan()
    folder = sparsecal.export_hf(model, plan, tmp_path, "int4+")
    expected = sparsecal.load_model(folder).bert(ids).last_hidden_state
    base = AutoModel.from_pretrained(folder, trust_remote_code=True)
    torch.testing.assert_close(base(ids).last_hidden_state, expected)
