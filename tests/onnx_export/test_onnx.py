"""Tests of exported graphs in onnxruntime and MNN, against `sparsify`. Each is traced once."""

import json
import warnings
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import hook_count, masked_by_hand, mlp, padded, tiny, tokens
from torch import nn

import sparsecal
from sparsecal import InputError, SparsecalWarning
from sparsecal._onnx import rewrites
from sparsecal._run.result import run_of

# Each entry has the sequence lengths of one test batch, and the side that it is padded on.
LENGTHS = [((1,), "right"), ((9, 3, 1), "left"), ((13, 5), "right"), ((4, 4, 4, 4), "right")]


def with_bias(result):
    """Return the result as if each layer had learned a random bias."""
    random = np.random.default_rng(0)
    records = [
        replace(record, bias=random.normal(size=record.layer.out_features).astype(np.float32))
        for record in run_of(result).records
    ]
    return sparsecal.Result(run_of(result).with_records(records))


def text(lengths, side="right"):
    """Return a padded batch of random sequences with these lengths."""
    return padded([torch.randint(3, 97, (length,)) for length in lengths], side)


def in_onnxruntime(path, batch):
    """Run an ONNX file on a batch, and return its first output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {name: x.numpy() for name, x in batch.items()})[0]


def in_torch(model, batch, result, **options):
    """Run the model under `sparsify`, and return its output as a numpy array."""
    with sparsecal.sparsify(model, result, **options), torch.no_grad():
        output = model(**batch)
    return getattr(output, "logits", output).numpy()


def assert_same_outside_padding(got, expected, batch):
    """Assert that two outputs agree at every position that is not padding."""
    assert got.shape == expected.shape
    non_padding = batch["attention_mask"].numpy() > 0 if "attention_mask" in batch else ...
    np.testing.assert_allclose(got[non_padding], expected[non_padding], atol=1e-4)


def op_counts(path):
    """Count the nodes of each op type in an ONNX file."""
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def export(folder, model, result, example, **options):
    """Export the model, and also save its graph from before `tidy` has rewritten it.

    Returns the paths `before` and `after`, and `expected(batch)`, which runs the model in torch.
    """
    tidy, before, after = rewrites.tidy, folder / "before.onnx", folder / "after.onnx"

    def save_and_tidy(graph):
        onnx.save(rewrites.ir.to_proto(graph), before)
        tidy(graph)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr("sparsecal._onnx.rewrites.tidy", save_and_tidy)
        sparsecal.export_onnx(model, result, example, after, **options)
    return SimpleNamespace(
        before=before, after=after, expected=lambda batch: in_torch(model, batch, result, **options)
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Export a Llama from the least informative example: a single token, with labels."""
    model = tiny("llama", num_hidden_layers=1)
    result = with_bias(sparsecal.calibrate(model, tokens(1, 1, 6), sparsity=0.5))
    example = text([1]) | {"labels": torch.tensor([[5]])}
    exported = export(tmp_path_factory.mktemp("onnx"), model, result, example, clip=True)
    return SimpleNamespace(**vars(exported), result=result)


@pytest.mark.parametrize("stage", ["before", "after"])
def test_llama_with_bias_and_clip_at_any_size_and_padding(llama, stage):
    for batch in (text(lengths, side) for lengths, side in LENGTHS):
        got = in_onnxruntime(getattr(llama, stage), batch)
        assert_same_outside_padding(got, llama.expected(batch), batch)


def test_llamas_graph_is_tidy(llama):
    model = onnx.load(llama.after)
    onnx.checker.check_model(model, full_check=True)
    before, after = op_counts(llama.before), op_counts(llama.after)
    # The seven masks merge into four: q with k and v, o, gate with up, and down.
    assert (before["Abs"], after["Abs"], after["Clip"]) == (7, 4, 4)
    constants = {value.name: onnx.numpy_helper.to_array(value) for value in model.graph.initializer}
    clips = [node for node in model.graph.node if node.op_type == "Clip"]
    maxima = {value for name, value in llama.result.max_values().items() if name != "lm_head"}
    bounds = {tuple(constants[name].item() for name in node.input[1:]) for node in clips}
    assert bounds == {(-value, value) for value in maxima}
    assert not after["ConstantOfShape"]
    assert not any(n.op_type == "Expand" and n.input[0] in constants for n in model.graph.node)
    assert b"sparsecal/" not in llama.after.read_bytes()
    values = [*model.graph.input, *model.graph.output]
    assert {v.name: [d.dim_param for d in v.type.tensor_type.shape.dim[:2]] for v in values} == {
        name: ["batch", "sequence"] for name in ("input_ids", "attention_mask", "logits")
    }


def test_llama_runs_in_mnn_with_one_op_a_clip(llama, tmp_path):
    # This avoids MNN.tools.mnnconvert, which installs a package and sends telemetry,
    # as its command does too.
    convert = pytest.importorskip("_tools").mnnconvert
    import MNN

    path, listing = str(tmp_path / "llama.mnn"), tmp_path / "llama.json"
    convert(["", "-f", "ONNX", "--modelFile", str(llama.after), "--MNNModel", path])
    convert(["", "-f", "MNN", "--modelFile", path, "--JsonFile", str(listing)])
    ops = Counter(op["type"] for op in json.loads(listing.read_text())["oplists"])
    assert ops["ReLU6"] == 4  # MNN calls any Clip with constant bounds ReLU6.
    net = MNN.nn.load_module_from_file(path, ["input_ids", "attention_mask"], ["logits"])
    layout = MNN.expr.NCHW
    for batch in (text(lengths, side) for lengths, side in LENGTHS):
        arrays = [x.int().numpy() for x in batch.values()]
        [logits] = net.forward([MNN.expr.const(x, x.shape, layout, MNN.expr.int) for x in arrays])
        logits = MNN.expr.convert(logits, layout)
        assert_same_outside_padding(logits.read(), llama.expected(batch), batch)


def test_gpt2_from_a_bare_tensor_with_a_longer_prefix(tmp_path):
    model = tiny("gpt2", num_hidden_layers=1)
    thresholds = sparsecal.calibrate(model, tokens(), sparsity=0.5).thresholds()
    exported = export(tmp_path, model.train(), thresholds, tokens(1, 1, 5)[0], dense_prefix=3)
    assert model.training and not hook_count(model)
    for ids in (*tokens(1, 3, 11), *tokens(1, 1, 2)):
        with masked_by_hand(model.eval(), thresholds, prefix=3), torch.no_grad():
            expected = model(ids).logits
        for path in (exported.before, exported.after):
            np.testing.assert_allclose(
                in_onnxruntime(path, {"input_ids": ids}), expected, atol=1e-4
            )


def test_mlp_keeps_a_tie_passes_nan_and_has_no_mask_for_zero(tmp_path):
    exported = export(tmp_path, mlp(), {"0": 0.5, "2": 0.0}, torch.randn(1, 3, 16))
    x = torch.randn(4, 5, 16)
    x[0, 0, :3] = torch.tensor([0.5, -0.5, np.nextafter(np.float32(0.5), 0)])
    x[1, 1, 0] = torch.nan
    expected = exported.expected({"input": x})
    assert np.isnan(expected).sum() == 8
    for path in (exported.before, exported.after):
        np.testing.assert_allclose(in_onnxruntime(path, {"input": x}), expected, atol=1e-5)
    assert op_counts(exported.after)["Where"] == 1


class Gated(nn.Module):
    """A model with three layers on one input, and with `zeros_like` and `ones_like`."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, scale=1.0):
        x = torch.where(x > -1, x, torch.zeros_like(x))
        return self.q(x) + self.k(x) * (torch.ones_like(x) - self.v(x)) * scale


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_only_equal_masks_are_shared_and_no_fill_is_built(tmp_path, dtype):
    model, x = Gated().to(dtype), torch.randn(5, 8).to(dtype)
    thresholds, path = {"q": 0.3, "k": 0.3, "v": 0.6}, tmp_path / "model.onnx"
    sparsecal.export_onnx(model, thresholds, (x[:2], 2.0), path)
    got = in_onnxruntime(path, {"x": x})
    expected = in_torch(model, {"x": x, "scale": 2}, thresholds)
    np.testing.assert_allclose(got, expected, atol=10 * torch.finfo(dtype).eps, strict=True)
    ops = op_counts(path)
    assert (ops["Less"], ops["Expand"], ops["ConstantOfShape"], ops["Shape"]) == (2, 0, 0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_models_own_clamp_merges_with_clip(tmp_path, dtype):
    model, x = nn.Sequential(nn.ReLU6(), nn.Linear(8, 8)).to(dtype), torch.randn(9, 8).to(dtype)
    result = sparsecal.calibrate(model, [x], sparsity=0)
    exported, batch = export(tmp_path, model, result, x, clip=True), {"input": 9 * x}
    assert op_counts(exported.after) == {"Clip": 1, "Gemm": 1}
    got, tolerance = in_onnxruntime(exported.after, batch), 10 * torch.finfo(dtype).eps
    np.testing.assert_allclose(got, exported.expected(batch), atol=tolerance, strict=True)


class Custom(nn.Module):
    """A linear layer followed by any function `step`."""

    def __init__(self, step):
        super().__init__()
        self.linear, self.step = nn.Linear(4, 4), step

    def forward(self, x):
        return self.step(self.linear(x))


@pytest.mark.parametrize(
    ("step", "warning"),
    [(lambda y: y / len(y), "takes only 3"), (lambda y: y if y.shape[0] < 9 else -y, "at most 8")],
)
def test_warns_where_the_model_is_not_free_of_the_batch_size(tmp_path, step, warning):
    with pytest.warns(SparsecalWarning, match=warning):
        sparsecal.export_onnx(Custom(step), {"linear": 0.1}, torch.ones(3, 4), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("step", "example", "message"),
    [
        (lambda y: y if y.sum() > 0 else -y, torch.ones(2, 4), "Custom cannot be .*data-dependent"),
        (torch.relu, torch.ones(2, 5), "Custom cannot be .*same reduction dim"),
        (torch.relu, "text", "not a str"),
        (torch.relu, {"x": [torch.ones(2, 4)]}, "x holds tensors"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(tmp_path, capfd, step, example, message):
    model, path = Custom(step), tmp_path / "model.onnx"
    path.write_text("older")
    with pytest.raises(InputError, match=message) as caught:
        sparsecal.export_onnx(model, {"linear": 0.1}, example, path)
    assert "\n" not in str(caught.value) and capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "older"
    assert model.training and not hook_count(model)


def test_large_weights_go_beside_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    model, batch, path = mlp(), {"input": torch.randn(3, 16)}, tmp_path / "new" / "m.onnx"
    files = sparsecal.export_onnx(model, {"0": 0.5}, batch, path)
    assert files == sorted(path.parent.iterdir()) == [path, path.with_name("m.onnx.data")]
    expected = in_torch(model, batch, {"0": 0.5})
    np.testing.assert_allclose(in_onnxruntime(path, batch), expected, atol=1e-5)


def test_the_command_exports_the_runs_model(tmp_path, cli, checkpoint):
    assert cli("run", "-m", checkpoint, "-n", 2, "--seq-len", 32, "-o", tmp_path)[0] == 0
    command = ("export", tmp_path, "--format", "onnx", "--exclude", "*.mlp.*", "--json")
    status, out, _ = cli(*command)
    path, batch = tmp_path / "onnx" / "model.onnx", text((7, 2, 12), "left")
    assert status == 0 and json.loads(out)["files"] == [str(path)]
    expected = in_torch(tiny("llama", vocab_size=300), batch, tmp_path, exclude="*.mlp.*")
    assert_same_outside_padding(in_onnxruntime(path, batch), expected, batch)
    status, _, err = cli(*command)
    assert status == 2 and "--overwrite" in err


def test_a_bf16_graph_is_written_with_a_warning_that_is_true(tmp_path):
    model, x = mlp().bfloat16(), torch.randn(4, 16).bfloat16()
    with pytest.warns(SparsecalWarning, match="bf16, which onnxruntime's CPU provider cannot run"):
        (path,) = sparsecal.export_onnx(model, {"0": 0.5}, x, tmp_path / "model.onnx")
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED|INVALID_GRAPH"):
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    with warnings.catch_warnings(action="error", category=SparsecalWarning):
        sparsecal.export_onnx(model.float(), {"0": 0.5}, x.float(), path)
