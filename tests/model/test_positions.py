"""Tests that each row's token is known, with caches, packing, captions, threads and experts."""

import threading
from collections import defaultdict
from inspect import signature

import pytest
import torch
import transformers
from support import VOCABULARY, assert_close, by_sort, counts, padded, tiny, tokens
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

from sparsecal import Calibrator, SparsecalWarning, calibrate, evaluate, sparsify
from sparsecal._model.transformers_facts import CACHE_NAMES

pytestmark = pytest.mark.filterwarnings("ignore:.*unobserved")

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
HYBRIDS = {
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
    "MiniMax": {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2},
    "RecurrentGemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "Mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4},
}


def dense_rows(model, thresholds, call):
    """Run `call`, and return which input rows of the last masked layer had no zero, per call."""
    rows, layer = [], model.get_submodule(list(thresholds)[-1])
    hook = layer.register_forward_pre_hook(
        lambda _, args: rows.append((args[0] != 0).all(-1).flatten().tolist())
    )
    with torch.no_grad():
        call()
    hook.remove()
    return rows


def everything_masked(model, **options):
    """Zero every input of one layer, so that a dense token stands out.

    Returns the thresholds and the attached masks.
    """
    names = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and "head" not in n]
    thresholds = {names[-1]: 1e9}
    return thresholds, sparsify(model, thresholds, **options)


def build(name):
    """Build a tiny model of a family from support.py or from `HYBRIDS`."""
    if name not in HYBRIDS:
        return tiny(name)
    model_class = getattr(transformers, f"{name}ForCausalLM")
    return model_class(model_class.config_class(**SIZES | HYBRIDS[name])).eval()


@pytest.mark.parametrize("name", ["llama", "gemma", "mamba", *HYBRIDS])
def test_each_kind_of_cache_tells_the_position_with_no_mask(name):
    model, ids = build(name), tokens(size=1)[0]
    thresholds, _ = everything_masked(model, dense_prefix=3)

    def decode():
        key = next(arg for arg in CACHE_NAMES if arg in signature(model.forward).parameters)
        cache = {} if name == "MiniMax" else {key: transformers.DynamicCache(config=model.config)}
        for piece in (ids[:, :2], *ids[:, 2:8].split(1, dim=1)):
            output = model(piece, use_cache=True, **cache)
            cache = cache or {key: list(output.values())[1]}

    assert dense_rows(model, thresholds, decode) == [[True, True], [True]] + [[False]] * 5


@pytest.mark.parametrize("use_cache", [False, True])
def test_each_packed_sequence_has_the_whole_prefix(use_cache):
    model, positions = tiny("llama"), torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3]])
    thresholds, _ = everything_masked(model, dense_prefix=2)
    ids = tokens(size=1, length=8)[0]
    rows = dense_rows(
        model, thresholds, lambda: model(ids, position_ids=positions, use_cache=use_cache)
    )
    assert rows == (positions < 2).tolist()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_sliding_window_shorter_than_a_padded_prompt_read_in_chunks(cache):
    model, ids = tiny("gemma"), tokens()[0]
    batch = padded([ids[0, :12], ids[1, :7]], "left")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "prefill_chunk_size": 4}
    with Calibrator(model) as calibrator:
        model.generate(**batch, **options, cache_implementation=cache)
    assert counts(calibrator.result())["model.layers.1.mlp.up_proj"] == (19 + 2 * 2) * 32


@pytest.mark.parametrize("tokens_at_once", [64, 8])
def test_continuous_batching_decodes_as_generate_does(tokens_at_once):
    model, ids = tiny("llama", eos_token_id=None), tokens()[0]
    prompts = [ids[0, :11].tolist(), ids[1, :5].tolist(), ids[1, 9:10].tolist()]
    config = transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1, pad_token_id=0)
    pages = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=tokens_at_once)

    def one_by_one():
        answers = (model.generate(torch.tensor([prompt]), max_new_tokens=6) for prompt in prompts)
        return [answer[0, -6:].tolist() for answer in answers]

    dense = one_by_one()
    with sparsify(model, calibrate(model, tokens()), dense_prefix=2):
        expected = one_by_one()
        answers = model.generate_batch(
            prompts, generation_config=config, continuous_batching_config=pages, progress_bar=False
        )
    generated = {tuple(answer.prompt_ids): answer.generated_tokens for answer in answers.values()}
    assert [generated[tuple(prompt)] for prompt in prompts] == expected != dense


class Decoder(nn.Module):
    """A hand-written decoder that takes a cache and a position, as Meta's Llama does."""

    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(VOCABULARY, 8), nn.Linear(8, 8)

    def forward(self, ids, cache=None, start_pos=None):
        return self.layer(self.words(ids))


@pytest.mark.filterwarnings("error")
def test_a_position_that_cannot_be_known_is_a_warning():
    model, one = Decoder(), torch.tensor([[5]])
    thresholds, _ = everything_masked(model)
    with pytest.warns(SparsecalWarning, match="cache keeps no length"):
        assert dense_rows(model, thresholds, lambda: model(one, object())) == [[False]]
    with pytest.warns(SparsecalWarning, match="comes alone"):
        model(one)
    rows = dense_rows(model, thresholds, lambda: [model(one, object(), pos) for pos in (0, 7)])
    assert rows == [[True], [False]]


class Denoiser(nn.Module):
    """A diffusion model that projects its caption before cross-attention reads the caption."""

    def __init__(self):
        super().__init__()
        self.caption = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 8))
        self.to_q, self.to_k = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, hidden_states, encoder_hidden_states, encoder_attention_mask):
        return self.to_q(hidden_states) @ self.to_k(self.caption(encoder_hidden_states)).mT


class Pipeline(nn.Sequential):
    """A module that hands several arguments on to the model inside it."""

    def forward(self, *inputs):
        return self[0](*inputs)


@pytest.mark.parametrize("wrap", [lambda model: model, Pipeline])
def test_a_projected_caption_leaves_its_padding_out_or_says_so(wrap):
    model, text = Denoiser(), torch.randn(3, 10, 6)
    mask = torch.arange(10) < torch.tensor([[10], [4], [7]])
    result = calibrate(wrap(model), [(torch.randn(3, 16, 8), text, mask)], exact=True)
    assert list(counts(result).values()) == [21 * 6, 21 * 8, 48 * 8, 21 * 8]
    assert list(result.thresholds().values())[-1] == by_sort(model.caption(text)[mask], 0.5)
    with pytest.warns(SparsecalWarning, match="padding was counted .*to_k"):
        alike = calibrate(wrap(model), [(torch.randn(3, 10, 8), text, mask)])
    assert list(counts(alike).values())[2] == 30 * 8


def test_each_thread_counts_under_the_mask_that_it_gave():
    model, barrier = nn.Sequential(nn.Linear(8, 8)), threading.Barrier(2)

    def work(length):
        with calibrator.attention_mask(torch.arange(10)[None] < length):
            barrier.wait()
            model(torch.randn(1, 10, 8))
            barrier.wait()

    with Calibrator(model) as calibrator:
        threads = [threading.Thread(target=work, args=(length,)) for length in (1, 6)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        model(torch.randn(1, 10, 8))
    assert counts(calibrator.result()) == {"0": (1 + 6 + 10) * 8}


class Mixture(nn.Module):
    """An MoE block with listed experts, whose rows are hard to trace.

    Equal tokens have equal rows here, and an expert gets its tokens sorted by their router rank
    before their position. `routed` records the tokens that each expert last got.
    """

    def __init__(self, expert=lambda: nn.Sequential(nn.Linear(8, 8)), top=2, scale=1):
        super().__init__()
        self.norm, self.gate, self.top, self.scale = nn.LayerNorm(8), nn.Linear(8, 3), top, scale
        self.branches = nn.ModuleList(expert() for _ in range(3))
        self.routed = {}

    def forward(self, hidden):
        x = self.norm(hidden).flatten(0, 1)
        chosen, out = self.gate(x).topk(self.top).indices, torch.zeros_like(x)
        for index, expert in enumerate(self.branches):
            self.routed[index] = token = (index == chosen.T).nonzero()[:, 1]
            out = out.index_add(0, token, expert(x[token] * self.scale))
        return out.view_as(hidden)


class Routed(nn.Module):
    """An embedding followed by one `Mixture`."""

    def __init__(self, **options):
        super().__init__()
        self.words, self.block = nn.Embedding(VOCABULARY, 8), Mixture(**options)

    def forward(self, input_ids, attention_mask=None):
        return self.block(self.words(input_ids))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("options", [{}, {"top": 3}, {"expert": lambda: nn.Linear(8, 8)}])
def test_listed_experts_leave_out_padding_and_spare_the_prefix(options, side):
    model, ids = Routed(**options), torch.randint(12, (3, 20))
    sequences = [ids[0], ids[1, :6], ids[2, :11]]
    batch, alone = padded(sequences, side), [row[None] for row in sequences]
    result = calibrate(model, [batch])
    assert_close(result, calibrate(model, alone))
    together, apart = (evaluate(model, result, data).layer_sparsity for data in ([batch], alone))
    assert together == pytest.approx(apart)

    seen, names = defaultdict(list), [name for name in counts(result) if "branches" in name]
    with sparsify(model, dict.fromkeys(names, 1e9)):
        for name in names:
            layer = model.get_submodule(name)
            layer.register_forward_pre_hook(lambda _, a, name=name: seen[name].append(a[0]))
        model(**batch)
    first = (batch["attention_mask"].cumsum(1) * batch["attention_mask"] == 1).flatten()
    for index, name in enumerate(names):
        assert torch.equal(seen[name][0].any(1), first[model.block.routed[index]])


def test_experts_whose_rows_cannot_be_traced_say_so():
    model, batch = Routed(scale=0.5), padded([torch.arange(20), torch.arange(6)])
    with pytest.warns(SparsecalWarning, match="padding was counted in 3 layers"):
        result = calibrate(model, [batch])
    with sparsify(model, result), pytest.warns(SparsecalWarning, match="prefix cannot be found"):
        model(**batch)


@pytest.mark.parametrize("reentrant", [False, True])
def test_listed_experts_under_gradient_checkpointing(reentrant):
    model, ids = Routed(), torch.randint(12, (3, 20))
    with sparsify(model, calibrate(model, [ids])):
        (expected,) = torch.autograd.grad(model(ids).square().sum(), model.words.weight)
        implementation = wrappers.CheckpointImpl["REENTRANT" if reentrant else "NO_REENTRANT"]
        model.block = wrappers.checkpoint_wrapper(model.block, implementation)
        model(ids).square().sum().backward()
    torch.testing.assert_close(model.words.weight.grad, expected)


def test_the_switch_transformers_experts_leave_out_padding():
    config = transformers.SwitchTransformersConfig(
        vocab_size=VOCABULARY, d_model=16, d_ff=24, d_kv=4, num_heads=4, num_layers=3, num_experts=2
    )
    model, ids = transformers.SwitchTransformersEncoderModel(config).eval(), tokens()[0]
    counted = counts(calibrate(model, [padded([ids[0], ids[1, :7]])]))
    inputs = [count for name, count in counted.items() if "expert" in name and name.endswith("wi")]
    assert inputs and sum(inputs) == len(inputs) // 2 * 31 * 16
