"""Tests of the rewrite rules, on graphs in ONNX's text syntax, against the original graphs."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsecal._onnx.rewrites import tidy


def run(proto, feed):
    """Run a graph in onnxruntime without its optimizations, and return the first output."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)[0]


def tidied(signature, body, **feed):
    """Tidy a graph, check that its output is unchanged and it has settled, and return its ops."""
    text = f'<ir_version: 10, opset_import: ["": 18]> graph {signature} {{ {body} }}'
    before = onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text), data_prop=True)
    model = ir.from_proto(onnx.load_from_string(before.SerializeToString()))
    tidy(model)
    after = ir.to_proto(model)
    onnx.checker.check_model(after, full_check=True)
    np.testing.assert_array_equal(run(after, feed), run(before, feed), strict=True)
    tidy(model)
    assert ir.to_proto(model) == after
    return [node.op_type for node in model.graph]


def numbers(dtype=np.float32):
    """Return a [3, 4] array of negative and positive whole numbers."""
    return np.arange(-6, 6).reshape(3, 4).astype(dtype)


def clip(output, source, low, high):
    """Return the text of a Clip node with constant bounds."""
    return f"""{output}_low = Constant <value_float = {low:.1f}> ()
        {output}_high = Constant <value_float = {high:.1f}> ()
        {output} = Clip(
            {source}, {output}_low, {output}_high)
    """


@pytest.mark.parametrize(
    ("onnx_type", "dtype"), [("float", np.float32), ("double", np.float64), ("int32", np.int32)]
)
@pytest.mark.parametrize(
    "fill",
    [
        "z = ConstantOfShape <value = {onnx_type}[1] {{3}}> (s)",
        "c = Constant <value = {onnx_type} {{1}}> () z = Expand(c, s)",
        "f = ConstantOfShape(s) z = Cast <to = {code}> (f)",
        "c = Constant <value_float = 2.5> () f = Expand(c, s) z = Cast <to = {code}> (f)",
    ],
)
def test_a_full_like_becomes_a_scalar_of_its_dtype(onnx_type, dtype, fill):
    fill = fill.format(onnx_type=onnx_type, code=ir.DataType.from_numpy(np.dtype(dtype)).value)
    body = f"s = Shape(x) {fill} c2 = Less(x, z) w = Where(c2, z, x) y = Max(w, z)"
    ops = tidied(f"({onnx_type}[n, 4] x) => ({onnx_type}[n, 4] y)", body, x=numbers(dtype))
    assert ops == ["Less", "Where", "Max"]


@pytest.mark.parametrize("sizes", [("n, 4", "m, 4"), ("?, 4", "?, 4"), ("n, 4", "1, 4")])
def test_a_fill_that_gives_the_shape_stays(sizes):
    signature = "(float[{}] x, float[{}] v) => (float[?, 4] y)".format(*sizes)
    body = "s = Shape(x) z = ConstantOfShape(s) y = Add(z, v)"
    assert "ConstantOfShape" in tidied(signature, body, x=numbers(), v=numbers()[:1])


def test_of_two_fills_one_stays_to_give_the_shape():
    body = "s = Shape(x) a = ConstantOfShape(s) b = ConstantOfShape <value = float[1] {1}> (s)"
    ops = tidied("(float[n, 4] x) => (float[n, 4] y)", f"{body} y = Sub(a, b)", x=numbers())
    assert ops.count("ConstantOfShape") == 1


def test_a_small_fill_of_fixed_shape_becomes_a_constant():
    body = (
        "s = Constant <value_ints = [1, 4]> () z = ConstantOfShape(s) y = Concat <axis = 0> (x, z)"
    )
    assert tidied("(float[n, 4] x) => (float[m, 4] y)", body, x=numbers()) == ["Concat"]


@given(st.lists(st.tuples(st.integers(-7, 7), st.integers(-7, 7)).map(sorted), max_size=3))
def test_chained_clips_merge(bounds):
    body = "c0 = Relu(x)\n" + "".join(clip(f"c{i + 1}", f"c{i}", *b) for i, b in enumerate(bounds))
    ops = tidied(
        "(float[n, 4] x) => (float[n, 4] y)", f"{body} y = Neg(c{len(bounds)})", x=numbers()
    )
    assert ops == ["Clip" if bounds else "Relu", "Neg"]


def test_two_chains_from_one_tensor_keep_their_own_bounds():
    chains = [("a", "x", -5, 4), ("b", "a", -3, 5), ("c", "x", -1, 2), ("d", "c", -2, 1)]
    body = "".join(clip(*chain) for chain in chains) + "y = Add(b, d)"
    assert tidied("(float[n, 4] x) => (float[n, 4] y)", body, x=numbers()).count("Clip") == 2


@pytest.mark.parametrize(("shape", "clips"), [("", 2), ("[1]", 0)])
def test_min_of_max_is_a_clip_if_its_bounds_are_scalars(shape, clips):
    values = {"a": -1, "b": 2, "c": 3}
    body = "".join(f"{k} = Constant <value = float{shape} {{{v}}}> () " for k, v in values.items())
    body += "p = Max(x, a) q = Min(p, b) r = Max(x, b) s = Min(r, c) y = Add(q, s)"
    assert tidied("(float[n, 4] x) => (float[n, 4] y)", body, x=numbers()).count("Clip") == clips


def test_a_small_epsilon_is_no_zero():
    body = "e = Constant <value_float = 1e-12> () a = Abs(x) d = Add(a, e) y = Div(x, d)"
    assert "Add" in tidied("(float[n, 4] x) => (float[n, 4] y)", body, x=numbers())


def test_is_nan_is_spelled_with_ops_that_mnn_has():
    x = np.array([0, np.nan, np.inf], np.float32)
    assert tidied("(float[n] x) => (bool[n] y)", "y = IsNaN(x)", x=x) == ["Equal", "Not"]
