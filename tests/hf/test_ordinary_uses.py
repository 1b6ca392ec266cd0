"""Tests that a loaded model stays sparse and correct under the usual uses of transformers."""

import copy
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import cpu_offload
from decoding import step_by_step
from safetensors.torch import load_file
from support import masked_by_hand, tiny, tokens
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import AutoModel, AutoModelForCausalLM

import sparsecal

pytestmark = [
    pytest.mark.filterwarnings(
        "error::sparsecal.SparsecalWarning",
        "ignore:no tokenizer",
        # Some tests turn the cache off, wrap a forward, or offload or swap the weights on purpose.
        "ignore:decoding layer by layer.*(the cache is off|has a forward of its own)",
        "ignore:nothing gets faster.*no masked layer suits the kernels",
    ),
    pytest.mark.usefixtures("no_gradients"),
]
IDS = tokens(1, size=1, seed=5)[0]
SOURCE = sparsecal.__path__[0]
GREEDY = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture
def dense():
    model = tiny("llama", eos_token_id=None)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
        # These values are exact in both 16-bit dtypes, so no cast changes them.
        weight.data = weight.data.bfloat16().half().float()
    return model


@pytest.fixture
def result(dense):
    return sparsecal.calibrate(dense, tokens())


@pytest.fixture
def by_hand(dense, result):
    """Return the logits of the dense model, masked with no code of sparsecal."""
    with masked_by_hand(dense, result.thresholds()):
        return dense(IDS).logits


@pytest.fixture
def export(dense, result, tmp_path):
    """Return a function that exports the model with a scheme and the options of a plan."""

    def write(weights=None, **options):
        return sparsecal.export_hf(dense, result.plan(**options), tmp_path / "sparse", weights)

    return write


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def generated(model, ids=IDS, **options):
    """Generate greedily, and return the logits [new tokens, vocabulary]."""
    return torch.cat(model.generate(ids, **GREEDY | options).logits)


def test_a_scoring_call_of_an_export_with_a_dense_prompt_is_masked(export, by_hand):
    model = load(export(dense_prefix="prompt"))
    close(model(IDS, labels=IDS).logits, by_hand)
    close(step_by_step(model, IDS, prompt=1)[0], by_hand[0])


def test_a_prompt_is_a_call_of_generation_or_one_that_asks_for_a_cache_or_the_last_logits(
    export, dense
):
    model, last = load(export(dense_prefix="prompt")), dense(IDS).logits[:, -1]
    close(model(IDS, use_cache=True).logits[:, -1], last)
    close(model(IDS, logits_to_keep=1).logits[:, -1], last)
    close(step_by_step(model, IDS, prompt=IDS.shape[1])[0], last)
    for use_cache in (True, False):
        close(generated(model, use_cache=use_cache)[:1], last)


def test_continuous_batching_gives_each_request_the_answer_that_it_gets_alone(export, dense):
    model = load(export(dense_prefix="prompt"))
    prompts = [IDS[0, :length].tolist() for length in (9, 6, 12)]
    config = transformers.GenerationConfig(max_new_tokens=8, eos_token_id=-1, pad_token_id=0)

    def alone(model):
        answers = (model.generate(torch.tensor([ids]), generation_config=config) for ids in prompts)
        return [ids[0, -8:].tolist() for ids in answers]

    expected = alone(model)
    assert all(one != other for one, other in zip(expected, alone(dense), strict=True))
    pages = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    done = model.generate_batch(
        prompts, config, continuous_batching_config=pages, progress_bar=False
    )
    by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in done.values()}
    assert [by_prompt[tuple(prompt)] for prompt in prompts] == expected


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("block", [0, 1])
@pytest.mark.parametrize("weights", [None, "int4+4"])
def test_a_block_on_disk_changes_no_answer(weights, block, buffers, export, tmp_path):
    folder, parts = export(weights), ("embed_tokens", "rotary_emb", "norm", "layers.0", "layers.1")
    device_map = dict.fromkeys(["lm_head", *(f"model.{part}" for part in parts)], "cpu")
    device_map[f"model.layers.{block}"] = "disk"
    model = load(folder, device_map=device_map, offload_folder=tmp_path, offload_buffers=buffers)
    # A hook makes this model decode layer by layer too. The fused step would round differently.
    (in_memory := load(folder)).model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(sparsecal.SparsecalWarning, match="layer by layer.*has a hook"):
        expected = generated(in_memory)
    close(generated(model), expected)


@pytest.mark.parametrize("buffers", [False, True])
def test_cpu_offload_changes_no_answer(buffers, export, by_hand):
    model = cpu_offload(load(export()), torch.device("cpu"), offload_buffers=buffers)
    close(model(IDS).logits, by_hand)


@pytest.mark.parametrize("length", [1, 24, 32, 33])
def test_a_loader_that_checks_no_shape_fails(length, export):
    stock, stored = tiny("llama"), load_file(export() / "model.safetensors")
    for name, weight in stock.named_parameters():
        weight.data = stored[name]
    with pytest.raises(RuntimeError, match="size"):
        stock(tokens(1, 1, length)[0])


@pytest.mark.parametrize("weights", [None, "int4+4"])
def test_functional_call_takes_the_model_s_own_state(weights, export):
    model = load(export(weights))
    close(torch.func.functional_call(model, model.state_dict(), IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_moving_average_of_buffers_keeps_thresholds_and_scales(weights, export):
    model = load(export(weights))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)
    for _ in range(10):
        average.update_parameters(model)
    close(average(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_state_that_was_cast_keeps_thresholds_and_scales(weights, dtype, export):
    model = load(export(weights))
    expected = model(IDS).logits
    model.load_state_dict({name: value.to(dtype) for name, value in model.state_dict().items()})
    assert model(IDS).logits.equal(expected)


@pytest.mark.parametrize("is_taken_early", [False, True])
def test_an_edit_through_the_state_dict_takes_effect(is_taken_early, export):
    model, edited = load(folder := export()), load(folder)
    early = model.state_dict()
    before = generated(model)
    for tensors in (
        early if is_taken_early else model.state_dict(),
        dict(edited.named_parameters()),
    ):
        tensors["model.layers.0.mlp.down_proj.weight"].mul_(0.5)
    close(generated(model), generated(edited))
    assert not torch.allclose(generated(model), before, atol=0.01)
    assert sparsecal.decoding(model).path == "fused step"


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.down_proj", "model.layers.1.mlp", "model"])
def test_a_forward_that_is_wrapped_later_takes_effect(name, wraps, export, dense, result):
    def steer(model):
        module = model.get_submodule(name)
        inner = module.forward

        def forward(*args, **kwargs):
            output = inner(*args, **kwargs)
            (output if torch.is_tensor(output) else output[0]).add_(torch.arange(32).sin())
            return output

        module.forward = functools.wraps(inner)(forward) if wraps else forward
        return model

    model = load(export())
    generated(model)
    ids = torch.cat([IDS, IDS.flip(1)], 1)
    with masked_by_hand(steer(dense), result.thresholds()):
        expected = dense(ids).logits[0, 2:]
    close(step_by_step(steer(model), ids)[0], expected)


def test_merging_an_adapter_changes_nothing(export, by_hand):
    options = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(load(export()), options).eval()
    before = tuned(IDS).logits
    assert not torch.allclose(before, by_hand, atol=0.1)
    close(tuned.merge_and_unload()(IDS).logits, before)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("weights", [None, "int4+4"])
def test_auto_model_gives_the_sparse_base_model(weights, is_tied, tmp_path):
    dense = tiny("llama", tie_word_embeddings=is_tied)
    folder = sparsecal.export_hf(dense, sparsecal.calibrate(dense, tokens()), tmp_path, weights)
    base = AutoModel.from_pretrained(folder, trust_remote_code=True)
    assert type(base).__name__ == "LlamaModel"
    close(base(IDS)[0], load(folder).model(IDS)[0])
    assert not torch.allclose(base(IDS)[0], dense.model(IDS)[0], atol=0.1)


def test_sliding_blocks_keep_little_more_than_their_window():
    sizes = {"num_hidden_layers": 6, "sliding_window": 256, "max_position_embeddings": 4096}
    model, ids = tiny("gemma", eos_token_id=None, head_dim=64, **sizes), tokens(1, 1, 2048)[0]

    def cache_size():
        output = model.generate(ids, **GREEDY)
        cache = next(value for value in output.values() if isinstance(value, transformers.Cache))
        held = [t.untyped_storage() for layer in cache.layers for t in (layer.keys, layer.values)]
        return sum({storage.data_ptr(): storage.nbytes() for storage in held}.values())

    stock = cache_size()
    with sparsecal.sparsify(model, sparsecal.calibrate(model, tokens()), kernels=True):
        assert cache_size() < 1.5 * stock and sparsecal.decoding(model).path == "fused step"


class Interrupter:
    """A profiler that raises KeyboardInterrupt at the `nth` call or return in sparsecal's code."""

    def __init__(self, nth):
        self.nth, self.seen = nth, 0

    def __call__(self, frame, event, _):
        if event in ("call", "return") and frame.f_code.co_filename.startswith(SOURCE):
            self.seen += 1
            if self.seen == self.nth:
                raise KeyboardInterrupt

    def generate(self, model):
        sys.setprofile(self)
        try:
            return generated(model, max_new_tokens=3)
        finally:
            sys.setprofile(None)


@pytest.mark.filterwarnings(
    "ignore:(?s)Exception ignored.*KeyboardInterrupt:pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("weights", [None, "int4+4"])
def test_a_model_works_after_ctrl_c_anywhere_in_its_first_call(weights, export):
    unused = load(export(weights, dense_prefix="prompt"))
    expected, score = generated(copy.deepcopy(unused)), copy.deepcopy(unused)(IDS).logits
    (whole := Interrupter(None)).generate(copy.deepcopy(unused))
    for nth in torch.randint(1, whole.seen, (60,)).tolist():
        model = copy.deepcopy(unused)
        # Python drops an interrupt that comes while it frees an object, so none may arrive here.
        with suppress(KeyboardInterrupt):
            (interrupter := Interrupter(nth)).generate(model)
        assert interrupter.seen == nth
        # An interrupt at the edge of a block that sets the gradient mode may have left it on.
        with torch.no_grad():
            close(model(IDS).logits, score, msg=f"at {nth}")
            close(generated(model), expected, msg=f"at {nth}")
        assert sparsecal.decoding(model).path == "fused step", nth


@pytest.mark.parametrize("interrupted", ["packed_rows_in", "KernelSwitch._patch"])
def test_a_copy_gets_its_kernels_after_ctrl_c_while_they_are_installed(interrupted, export):
    model = copy.deepcopy(load(export(None, dense_prefix="prompt")))
    target = f"sparsecal._hf.acceleration.switch.{interrupted}"
    with mock.patch(target, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        generated(model)
    generated(model)
    assert sparsecal.decoding(model).path == "fused step"


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("weights", [None, "int4+4"])
def test_one_thread_scores_while_another_generates(weights, gradients, export):
    model, alone = load(folder := export(weights, dense_prefix="prompt")), load(folder)

    def score(model):
        with torch.set_grad_enabled(gradients):
            return model(IDS).logits.detach()

    expected = {score: score(alone), generated: generated(alone)}
    with ThreadPoolExecutor(2) as pool:
        jobs = {job: pool.submit(lambda j: [j(model) for _ in range(30)], job) for job in expected}
    for job, future in jobs.items():
        for got in future.result():
            close(got, expected[job])
