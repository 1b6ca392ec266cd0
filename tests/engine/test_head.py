"""Tests the two-stage head against a sort and a dense matmul, through every path that runs it."""

import copy
import pickle

import numpy as np
import pytest
import torch
from decoding import build, step_by_step
from support import tokens, with_biases

import sparsecal
from sparsecal._engine.folder import open_engine
from sparsecal._engine.head import preferring
from sparsecal._hf.quantization.matmul import merge_residual_rows
from sparsecal._hf.quantization.packing import dequantize_outputs
from sparsecal._hf.quantization.quantize_model import weight_bytes
from sparsecal._hf.quantization.selection import QuantizationSpec
from sparsecal._hf.quantization.token_table import dequantize_tokens, pack_token_table
from sparsecal._serve.model import ServedModel
from sparsecal._serve.sampling import SamplingParams
from sparsecal._serve.sequence import GenerationRequest, Sequence

pytestmark = [
    pytest.mark.filterwarnings("ignore:no tokenizer"),
    pytest.mark.usefixtures("no_gradients"),
]
VOCABULARY, IDS = 8300, tokens(1, 1, 40)[0]


@torch.no_grad()
def export(folder, is_tied=True, dtype=torch.float32, change_plan=lambda plan: plan, **options):
    model = build(vocab_size=VOCABULARY, tie_word_embeddings=is_tied).to(dtype)
    plan = sparsecal.calibrate(model, tokens(), 0.3, channels=True).plan(**options)
    return sparsecal.export_hf(model, change_plan(plan), folder, "int4+")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("two_stage"))


def by_sort(head, x, allowed=None):
    """Return the logits as docs/formats.md defines them, and True at the refined ones."""
    matrix = head.matrix(len(x))
    rows = dequantize_outputs(matrix.rows, matrix.scales, torch.arange(VOCABULARY))
    largest = x.abs().argsort(descending=True)[: int(0.45 * len(x)) + 1]
    bias = 0 if head.bias is None else head.bias
    draft = x[largest] @ merge_residual_rows(rows, matrix)[largest] + bias
    exact, ranked = dequantize_tokens(*head.table()) @ x + bias, draft.argsort(descending=True)
    best = ranked[: int(0.05 * VOCABULARY) + 1]
    is_refined = torch.zeros(VOCABULARY, dtype=torch.bool).index_fill(0, best, True)
    if allowed is not None:
        is_refined[ranked[allowed[ranked]][: len(best)]] = True
    return torch.where(is_refined, exact, draft + (exact - draft)[best].mean()), is_refined


@pytest.mark.parametrize("inputs", [1, 100, 128, 300])
def test_the_table_holds_6_bits_in_the_documented_layout(inputs):
    weight = torch.randn(1500, inputs)
    weight[7] = 0
    rows, channel_scales = pack_token_table(weight, None)
    tiles = rows.view(1500, -1, 104)
    a, b, c = tiles[..., :96].long().split(32, -1)
    values = torch.cat([a % 64, b % 64, c % 64, a // 64 + b // 64 * 4 + c // 64 * 16], -1)
    scales = tiles[..., 96:].contiguous().view(torch.bfloat16).repeat_interleave(32, -1)
    expected = ((values - 32).float() * scales).flatten(1)[:, :inputs] * channel_scales
    assert torch.equal(dequantize_tokens(rows, channel_scales), expected)
    assert (expected - weight).norm() < 0.025 * weight.norm() and not expected[7].any()


def test_a_large_channel_gets_finer_weights_and_a_dead_one_keeps_its_own():
    weight, energy = torch.randn(999, 128), np.ones(128)
    energy[3], energy[90] = 1e4, 0
    errors = (dequantize_tokens(*pack_token_table(weight, energy)) - weight).std(0)
    assert errors[3] < errors[40] / 2 and errors[90] < 1.2 * errors[40]


@pytest.mark.parametrize("allowed_fraction", [None, 0.5, 0.01])
@pytest.mark.parametrize("needs_gradient", [False, True], ids=["kernel", "torch"])
def test_the_best_drafts_and_the_best_allowed_ones_are_refined(
    folder, needs_gradient, allowed_fraction
):
    head = sparsecal.load_model(folder).lm_head
    head.bias = torch.nn.Parameter(0.05 * torch.randn(VOCABULARY))
    x = torch.randn(2, 3, head.in_features, requires_grad=needs_gradient)
    allowed = allowed_fraction and torch.rand(VOCABULARY) < allowed_fraction
    preferences = None if allowed is None else allowed.float().log().numpy()
    with preferring(preferences), torch.set_grad_enabled(needs_gradient):
        logits = head(x)
    assert logits.requires_grad == needs_gradient
    for got, token in zip(logits.flatten(0, 1), x.flatten(0, 1), strict=True):
        expected, is_refined = by_sort(head, token, allowed)
        # Rounding may swap two tokens at the cutoff.
        assert ((got - expected).abs() > 1e-3 * expected.std()).sum() <= 2
        assert is_refined[got.argmax()]


def test_an_input_that_is_not_finite_or_is_zero_spoils_no_other_token(folder):
    head = sparsecal.load_model(folder).lm_head
    x = torch.randn(3, head.in_features)
    x[1, 5], x[2] = torch.nan, 0
    logits = head(x)
    assert logits[0].isfinite().all() and logits[1].isnan().all() and not logits[2].any()


@pytest.mark.parametrize(
    "options",
    [{}, {"is_tied": False}, {"include": "*", "clip": True, "change_plan": with_biases}],
    ids=["tied", "untied", "masked head"],
)
def test_scoring_the_fused_step_and_the_engine_follow_one_rule(tmp_path, options):
    model, engine = sparsecal.load_model(export(tmp_path, **options)), open_engine(tmp_path)
    cache, (first, *others) = engine.new_cache(), IDS[0].tolist()
    logits = [engine.prefill([first], cache), *(engine.step(token, cache) for token in others)]
    scored = model(IDS).logits[0]
    for got in (torch.from_numpy(np.stack(logits))[2:], step_by_step(model, IDS)[0]):
        # Rounding swaps a few tokens at the cutoff, and may move an input across its threshold.
        differing = ((got - scored[2:]).abs() > 5e-3 * scored.std()).sum(1)
        assert differing.float().quantile(0.9) <= 2
    assert sparsecal.decoding(model).path == "fused step"


def test_a_bf16_model_passes_the_parity_check_and_its_size_is_forecast(tmp_path):
    model = sparsecal.load_model(export(tmp_path, dtype=torch.bfloat16))
    model.generate(IDS, max_new_tokens=3, min_new_tokens=3)
    assert sparsecal.decoding(model).path == "fused step"
    original = build(vocab_size=VOCABULARY, tie_word_embeddings=True).bfloat16()
    forecast = weight_bytes(original, QuantizationSpec("int4+"))
    assert forecast == pytest.approx(weight_bytes(model), rel=0.02)


def test_the_head_survives_copying_pickling_casting_and_saving(folder, tmp_path):
    model = sparsecal.load_model(folder)
    model.save_pretrained(tmp_path)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), sparsecal.load_model(tmp_path)
    for other in copies:
        assert torch.equal(other(IDS).logits, model(IDS).logits)
    assert model.bfloat16().lm_head.table().channel_scales.dtype == torch.float32


def test_the_engine_refines_what_a_logit_bias_prefers(folder, checkpoint):
    from sparsecal._serve.model import open_tokenizer

    engine, prompt = open_engine(folder), IDS[0].tolist()
    drafts = engine.prefill(prompt, engine.new_cache())
    with preferring(np.full(VOCABULARY, np.inf, np.float32)):
        exact = engine.prefill(prompt, engine.new_cache())
    # The bias favours the worst token, and rules out the best tenth.
    worst, *_ = ranked = drafts.argsort().tolist()
    bias = {worst: 1.0} | dict.fromkeys(ranked[-830:], -100.0)
    served = ServedModel(engine, open_tokenizer(checkpoint), {}, 99, VOCABULARY, VOCABULARY)
    request = GenerationRequest(prompt, SamplingParams(logit_bias=bias), 1, [], is_chat=True)
    with preferring(Sequence(served, request).preferences()):
        logits = engine.prefill(prompt, engine.new_cache())
    wanted = [worst, *ranked[-1200:-830], *ranked[-100:]]
    assert np.array_equal(logits[wanted], exact[wanted])
    assert not np.array_equal(drafts[wanted], exact[wanted])
