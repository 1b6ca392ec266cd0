"""Tests the blocks with a recurrent state: in the engine, under `generate`, and in the server."""

import copy

import numpy as np
import pytest
import torch
from chats import chat_tokenizer
from decoding import CACHE_NAME, build, fused_fallback_reason, step_by_step, varied_thresholds
from support import tokens
from torch.testing import assert_close
from transformers import DynamicCache

import sparsecal
from sparsecal._engine.folder import open_engine
from sparsecal._serve.model import open_on_engine
from sparsecal._serve.prefix_cache import PrefixCache
from sparsecal._serve.sampling import SamplingParams
from sparsecal._serve.sequence import GenerationRequest, generate_tokens
from sparsecal._serve.tokenizer import ServedTokenizer

pytestmark = [
    pytest.mark.filterwarnings("ignore:no tokenizer"),
    pytest.mark.usefixtures("no_gradients"),
]
each_family = pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
CLOSE = {"rtol": 1e-3, "atol": 1e-3}
IDS = tokens(1, 1, 300)[0]


def exported(model, folder, weights=None):
    plan = sparsecal.calibrate(model, tokens(), 0.3, channels=True).plan(dense_prefix="prompt")
    return sparsecal.export_hf(model, plan, folder, weights)


@each_family
def test_a_prompt_in_pieces_gives_the_logits_of_transformers(family, tmp_path):
    engine = open_engine(exported(model := build(family), tmp_path))
    cache, expected = engine.new_cache(), model(IDS).logits[0]
    for piece in IDS[0].split([1, 2, 1, 260, 36]):
        logits = torch.from_numpy(engine.prefill(piece.tolist(), cache))
        assert_close(logits, expected[cache.tokens - 1], **CLOSE)


@each_family
def test_a_cache_goes_back_to_the_end_of_either_of_its_last_two_prompts(family, tmp_path):
    engine, ids = open_engine(exported(build(family), tmp_path)), IDS[0].tolist()
    cache, after = engine.new_cache(), {}
    for end in (8, 16, 24):
        engine.prefill(ids[cache.tokens : end], cache)
        after[end] = engine.step(5, cache.copy(end))
    engine.step(7, cache)
    assert [cache.reusable_length(n) for n in (15, 16, 23, 24, 25, 99)] == [0, 16, 16, 24, 25, 25]
    assert np.array_equal(engine.step(5, cache.copy(20)), after[16])
    for end in (24, 24, 16):
        cache.trim(end)
        assert np.array_equal(engine.step(5, cache), after[end])
    cache.trim(15)
    engine.prefill(ids[:8], cache)
    assert np.array_equal(engine.step(5, cache), after[8])


@each_family
@pytest.mark.parametrize(("dtype", "weights"), [(torch.float32, None), (torch.bfloat16, "int4+")])
def test_the_server_reuses_a_state_and_answers_as_if_it_had_not(family, dtype, weights, tmp_path):
    folder = exported(build(family).to(dtype), tmp_path, weights)
    model = open_on_engine(folder, ServedTokenizer(chat_tokenizer()), None)
    model.end_tokens, prefixes = [], PrefixCache(model, max_kept=4, max_tokens=10_000)

    def answer(prompt, cache, n=1, chunk_size=None):
        request = GenerationRequest(prompt, SamplingParams(0), 6, [], n=n, logprobs=3)
        deltas = filter(None, generate_tokens(model, request, cache, chunk_size))
        return [(delta.token, repr(delta.logprobs)) for delta in deltas]

    def reused_tokens(prompt):
        cached = (conversation := prefixes.open(prompt)).cache.tokens
        answers = answer(prompt, conversation.cache, n=2, chunk_size=lambda: 24)
        assert answers == 2 * answer(prompt, model.backend.new_cache())
        prefixes.close(conversation, reply := [token for token, _ in answers[:6]])
        if (kept := prefixes.newest_incomplete()) is not None:
            model.backend.prefill(kept.missing_tokens, kept.cache, is_last=False)
        return cached, reply

    first = IDS[0, :40].tolist()
    assert reused_tokens(first)[0] == 0
    # The same prompt again needs the state from before its last token.
    cached, reply = reused_tokens(first)
    assert cached == 32
    second = first + reply + IDS[0, 40:58].tolist()
    assert reused_tokens(second)[0] == 46 - 46 % model.block_size
    # A template has rewritten the end of the earlier prompt.
    assert reused_tokens(second[:-4] + IDS[0, 70:90].tolist())[0] == 56


@each_family
def test_the_returned_cache_is_an_ordinary_one(family):
    fast = build(family)
    slow, thresholds = copy.deepcopy(fast), varied_thresholds(fast)
    with sparsecal.sparsify(fast, thresholds, kernels=True), sparsecal.sparsify(slow, thresholds):
        ours, theirs = (
            step_by_step(fast, IDS[:, :12], fused=True)[1],
            step_by_step(slow, IDS[:, :12])[1],
        )
        assert ours.get_seq_length() == 12
        fork, expected = copy.deepcopy(ours), step_by_step(slow, IDS[:, 12:30], 4, theirs)[0]
        for model, cache in ((fast, ours), (slow, copy.deepcopy(fork)), (fast, fork)):
            assert_close(step_by_step(model, IDS[:, 12:30], 4, cache)[0], expected, **CLOSE)


@each_family
def test_a_state_of_another_form_never_reaches_the_kernel(family):
    model = build(family)
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        states = (cache := step_by_step(model, IDS[:, :6])[1]).layers[0].conv_states
        states[0] = states[0].mT.contiguous().mT
        model(IDS[:, :1], **{CACHE_NAME: cache})
        assert "another shape, dtype or device" in fused_fallback_reason(model)


@pytest.mark.parametrize(
    "family", ["lfm2", "qwen3_5", "qwen3_5 with images", "ministral3 with images"]
)
def test_generate_gets_the_logits_of_the_engine_to_the_last_bit(family, tmp_path):
    engine = open_engine(folder := exported(build(family).bfloat16(), tmp_path, "int4+"))
    if not engine.has_prefill_kernel:
        pytest.skip("without the GEMM, the loaded model prefills layer by layer")
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = sparsecal.load_model(folder).generate(IDS[:, :20], max_new_tokens=9, **options)
    cache, ids = engine.new_cache(), output.sequences[0].tolist()
    expected = [engine.prefill(ids[:20], cache), *(engine.step(t, cache) for t in ids[20:-1])]
    assert np.array_equal(torch.cat(output.logits), expected)


@each_family
@pytest.mark.filterwarnings("error::sparsecal.SparsecalWarning")
def test_a_prompt_of_one_token_gets_no_warning(family):
    model = build(family)
    with sparsecal.sparsify(model, varied_thresholds(model), kernels=True):
        model.generate(IDS[:, :1], min_new_tokens=3, max_new_tokens=3)
        assert fused_fallback_reason(model) is None


def test_text_after_an_image_takes_the_step_at_its_shifted_positions():
    model, ids = build("qwen3_5 with images"), torch.tensor([[5, 6, 2, 2, 2, 2, 7, 8]])
    patches = torch.randn(16, 3 * model.config.vision_config.temporal_patch_size * 4 * 4)
    image = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    options = {"mm_token_type_ids": (ids == 2).int(), "max_new_tokens": 6, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": [2]}
    expected = model.generate(ids, **image, **options)
    with sparsecal.sparsify(
        model, dict.fromkeys(varied_thresholds(copy.deepcopy(model)), 0.0), kernels=True
    ):
        output = model.generate(ids, **image, **options)
        assert fused_fallback_reason(model) is None and model.model.rope_deltas.any()
        assert_close(output.logits, expected.logits, **CLOSE)
        model(ids[:, :1], **{CACHE_NAME: output[CACHE_NAME]})
        assert "had images" in fused_fallback_reason(model)


def test_a_cache_without_recurrent_layers_is_refused_as_transformers_refuses_it(tmp_path):
    loaded = sparsecal.load_model(exported(build("lfm2").bfloat16(), tmp_path, "int8"))
    with pytest.raises((ValueError, IndexError)):
        loaded(IDS[:, :9], logits_to_keep=1, **{CACHE_NAME: DynamicCache()})
