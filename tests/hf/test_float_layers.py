"""Tests that `sparsify(kernels=True)` gives what the masks alone give, and leaves no trace."""

import copy
import io

import pytest
import torch
from support import (
    hook_count,
    inputs_of,
    linears,
    masked_by_hand,
    padded,
    tiny,
    tokens,
    with_biases,
)
from torch import nn
from torch.testing import assert_close

import sparsecal
from sparsecal._hf.acceleration import float_layers
from sparsecal._hf.quantization import matmul
from sparsecal._hf.quantization.quantize_model import quantized_copy
from sparsecal._model.hook_points import find_hook_points

CLOSE = {"atol": 1e-4, "rtol": 1e-4}

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def calls(monkeypatch):
    """Return a list that gets the input's shape at each call of the sparse CPU kernel."""
    seen, original = [], matmul.sparse_matmul

    def watched(x, *arguments):
        seen.append(x.shape)
        return original(x, *arguments)

    monkeypatch.setattr(matmul, "sparse_matmul", watched)
    return seen


def network(dtype=torch.float32):
    return nn.Sequential(nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 40)).to(dtype)


THRESHOLDS = {"0": 0.5, "2": 0.25}


def by_hand(model, x):
    """Run a `network` with its inputs masked at `THRESHOLDS`, using no code of sparsecal."""
    for name, threshold in THRESHOLDS.items():
        layer = model.get_submodule(name)
        x = nn.functional.linear(x * (x.abs() >= threshold), layer.weight.contiguous(), layer.bias)
        x = x.tanh() if name == "0" else x
    return x


def medians(model):
    """Return a threshold for each layer but the head, just above its median input magnitude."""
    seen = inputs_of(model, tokens())
    return {name: x.abs().median().item() * 1.001 for name, x in seen.items() if name != "lm_head"}


def decode(model, **batch):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return model.generate(**batch, max_new_tokens=5, min_new_tokens=5, **options)


@pytest.mark.parametrize("family", ["bloom", "gpt2"])
def test_generate_equals_masking_the_whole_sequence_by_hand(family, calls):
    model, prompt = tiny(family), tokens(size=1, length=12)[0]
    thresholds = medians(model)
    with sparsecal.sparsify(model, thresholds, kernels=True):
        out = decode(model, input_ids=prompt)
    with masked_by_hand(model, thresholds):
        expected = model(out.sequences[:, :-1]).logits[:, -5:]
    assert_close(torch.stack(out.logits, 1), expected, **CLOSE)
    # In the prefill, only the head gets a single token.
    assert len(calls) == 4 * len(linears(model)) + 1


@pytest.mark.parametrize("family", ["qwen", "gemma", "opt", "bloom", "mixtral", "t5"])
@pytest.mark.parametrize("clip", [False, True])
def test_padded_batches_equal_the_hooks(family, clip, calls):
    model, ids = tiny(family), tokens(size=1)
    extra = {"decoder_input_ids": ids[0]} if family == "t5" else {}
    result = sparsecal.calibrate(model, [{"input_ids": ids[0], **extra}], sparsity=0.4)
    batch = padded([ids[1][0, :1], ids[2][0, :3]], "left")
    logits = []
    for kernels in (False, True):
        with sparsecal.sparsify(model, result, dense_prefix=2, clip=clip, kernels=kernels):
            logits.append(decode(model, **batch).logits)
    assert_close(*logits, **CLOSE)
    assert calls


@pytest.mark.parametrize("length", [6, 20])
def test_a_learned_bias_is_added_outside_the_dense_prefix(length):
    model, ids = tiny("llama"), tokens(size=1, length=length)[0]
    plan = with_biases(sparsecal.calibrate(model, [ids]).plan(dense_prefix=2))
    logits = []
    for kernels in (False, True):
        with sparsecal.sparsify(model, plan, kernels=kernels):
            logits.append(model(ids).logits)
    assert_close(*logits, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("count", [0, 1, 8, 9])
def test_up_to_eight_tokens_take_the_kernel(dtype, count, calls, monkeypatch):
    monkeypatch.setattr(matmul, "_WEIGHTS_AT_ONCE", 1000)
    layer, x = nn.Linear(40, 64, dtype=dtype), torch.randn(count, 40, dtype=dtype)
    # This value is the nearest bf16 number to the threshold, and lies below the threshold.
    x[:, 0] = 0.501 - 1e-3
    masked = x.double() * (x.double().abs() >= 0.501)
    expected = masked @ layer.weight.double().T + layer.bias
    with sparsecal.sparsify(layer, {"": 0.501}, kernels=True):
        assert_close(layer(input=x), expected.to(dtype))
    assert len(calls) == (1 if count in (1, 8) else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.enable_grad()
def test_gradients_take_the_dense_matmul(dtype, calls):
    model, x = network(dtype), torch.randn(2, 40, dtype=dtype)
    expected = torch.autograd.grad(by_hand(model, x).sum(), list(model.parameters()))
    with sparsecal.sparsify(model, THRESHOLDS, kernels=True):
        model(x).sum().backward()
    assert_close([p.grad for p in model.parameters()], list(expected))
    assert all(p.grad.is_contiguous() for p in model.parameters())
    assert not calls


def test_autocast_takes_the_dense_matmul(calls):
    model, x = network(), torch.randn(2, 40)
    with torch.autocast("cpu", cache_enabled=False):
        expected = by_hand(model, x)
        with sparsecal.sparsify(model, THRESHOLDS, kernels=True):
            assert_close(model(x), expected)
    assert not calls


@pytest.mark.parametrize("x", [torch.ones(1, 20), torch.ones(1, 80), torch.ones(1, 40).double()])
def test_an_input_that_does_not_fit_gets_the_error_of_torch(x, calls):
    model = network()
    with sparsecal.sparsify(model, THRESHOLDS, kernels=True), pytest.raises(RuntimeError):
        model(x)
    assert not calls


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_copy_while_on_and_the_same_model_after(family, mode):
    model = tiny(family, tie_word_embeddings=True)
    thresholds, state = medians(model), copy.deepcopy(model.state_dict())

    def traits():
        weights = [(id(p), p.stride(), p.is_inference()) for p in model.parameters()]
        return weights, [set(vars(module)) for module in model.modules()], hook_count(model)

    before = traits()
    with mode(), sparsecal.sparsify(model, thresholds, kernels=True):
        assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert model.lm_head.weight is model.get_input_embeddings().weight
        model(tokens(1)[0])
        assert model.lm_head.weight.T.is_contiguous()
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert traits() == before


def test_a_model_built_in_inference_mode(calls):
    with torch.inference_mode():
        model, x = network(), torch.randn(1, 40)
    with sparsecal.sparsify(model, THRESHOLDS, kernels=True):
        assert_close(model(x), by_hand(model, x))
    assert len(calls) == 2


def test_save_pretrained_while_on(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    with sparsecal.sparsify(model, medians(model), kernels=True):
        model.save_pretrained(tmp_path)
    assert not model._state_dict_hooks
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_dense_and_on_its_own(duplicate, calls):
    model, x = network(), torch.randn(1, 40)
    dense, sparse = model(x), by_hand(model, x)
    with sparsecal.sparsify(model, THRESHOLDS, kernels=True):
        other = duplicate(model)
    model[0].weight.zero_()
    with sparsecal.sparsify(other, THRESHOLDS, kernels=True):
        assert_close(other(x), sparse)
    assert_close(other(x), dense)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(network().state_dict()),
        lambda model: model.load_state_dict(network().state_dict(), assign=True),
        lambda model: model.double(),
    ],
)
def test_weights_that_change_while_on_are_followed(change):
    model = network()
    with sparsecal.sparsify(model, THRESHOLDS, kernels=True):
        change(model)
        x = torch.randn(1, 40, dtype=model[0].weight.dtype)
        assert_close(model(x), by_hand(model, x))
    assert all(p.is_contiguous() for p in model.parameters())


def test_a_weight_of_two_layers_and_two_parameters_on_one_memory(calls):
    model = nn.Sequential(*(nn.Linear(40, 40) for _ in range(4)))
    model[1].weight, model[3].weight.data = model[0].weight, model[2].weight.data
    x, thresholds = torch.randn(1, 40), {"0": 0.5, "2": 0.1}
    with sparsecal.sparsify(model, thresholds):
        expected = model(x)
    with sparsecal.sparsify(model, thresholds, kernels=True):
        assert_close(model(x), expected)
    assert len(calls) == 2
    assert model[2].weight.data_ptr() == model[3].weight.data_ptr()
    assert model[0].weight.is_contiguous()


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def offloaded():
    return pytest.importorskip("accelerate").cpu_offload(network(), torch.device("cpu"))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Doubling(40, 40),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(40, 40)),
        lambda: nn.TransformerEncoderLayer(40, 2, 64, batch_first=True).eval(),
        offloaded,
    ],
)
def test_other_layers_keep_their_hooks_and_say_so(build, calls):
    model, x = build(), torch.randn(1, 2, 40)
    points = find_hook_points(model)
    thresholds = {point.layers[0].name: 0.5 for point in points if not point.unsupported_reason}
    dense = model(x)
    with sparsecal.sparsify(model, thresholds):
        expected = model(x)
    with (
        pytest.warns(sparsecal.SparsecalWarning, match="nothing gets faster"),
        sparsecal.sparsify(model, thresholds, kernels=True),
    ):
        assert_close(model(x), expected)
    assert not calls
    assert not expected.allclose(dense)


def test_a_calibrator_sees_inputs_before_the_mask(calls):
    model, x = network(), torch.randn(4, 40)
    with (
        sparsecal.sparsify(model, THRESHOLDS, kernels=True),
        sparsecal.Calibrator(model, sparsity=0.25, output=None) as calibrator,
    ):
        model(x)
    expected = x.abs().flatten().sort().values[40].item()
    assert calibrator.result().thresholds()["0"] == pytest.approx(expected, rel=4e-3)
    assert len(calls) == 2


def test_a_compiled_model_calls_the_op():
    model, ids, graphs = tiny("llama", num_hidden_layers=1), tokens(size=1, length=4)[0], []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled, thresholds = torch.compile(model, backend=backend, fullgraph=True), medians(model)
    with masked_by_hand(model, thresholds):
        expected = model(ids).logits
    with sparsecal.sparsify(compiled, thresholds, kernels=True):
        assert_close(compiled(ids, use_cache=False).logits, expected, **CLOSE)
    assert "".join(graphs).count("sparsecal.sparse_product") == 8
    assert_close(compiled(ids, use_cache=False).logits, model(ids).logits, **CLOSE)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.t_(),
        lambda weight: setattr(weight, "data", weight.data.T),
        lambda weight: setattr(weight, "data", weight.data[:30]),
        lambda weight: setattr(weight, "data", weight.data[:1].expand(40, 40)),
        lambda weight: setattr(weight, "data", weight.data.view(torch.float16)),
        lambda weight: weight.data.mul_(2),
    ],
)
def test_a_weight_that_changes_at_the_same_address_is_followed(change):
    layer = nn.Linear(40, 40, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    with sparsecal.sparsify(layer, {"": 0.0}, kernels=True):
        change(layer.weight)
        x = torch.randn(1, 40, dtype=layer.weight.dtype)
        assert_close(layer(x), (x.double() @ layer.weight.double().T).to(x.dtype))


@pytest.mark.parametrize("bias", [torch.ones(1), torch.ones(128)[::2]], ids=["short", "strided"])
def test_a_bias_that_the_kernel_would_misread_takes_the_dense_matmul(bias, calls):
    model, x = network(), torch.randn(1, 40)
    with sparsecal.sparsify(model, THRESHOLDS, kernels=True):
        model[0].bias = nn.Parameter(bias)
        assert_close(model(x), by_hand(model, x))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rows", lambda x: x[:-1]),
        ("rows", lambda x: x.T.contiguous().T),
        ("scales", torch.Tensor.int),
    ],
)
def test_packed_weights_of_another_form_never_reach_a_kernel(name, change):
    layer = quantized_copy(network(), "int4")[0]
    layer(x := torch.randn(1, layer.in_features))
    setattr(layer, name, change(getattr(layer, name)))
    with pytest.raises(RuntimeError):
        layer(x)


def test_a_failure_part_of_the_way_is_undone(monkeypatch):
    model, original = network(), float_layers._switch_layout

    def scarce(matrix):
        if len(matrix) == 40:
            raise MemoryError
        return original(matrix)

    monkeypatch.setattr(float_layers, "_switch_layout", scarce)
    with pytest.raises(MemoryError):
        sparsecal.sparsify(model, THRESHOLDS, kernels=True)
    assert model[0].weight.is_contiguous()
    assert "forward" not in vars(model[0])
