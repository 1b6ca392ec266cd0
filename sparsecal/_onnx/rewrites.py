"""Tidies an exported graph with onnxscript's passes and rules, and ours where those fall short."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

_MAX_ROUNDS = 100  # a decoder needs about three
_SMALL = 8192  # elements of a constant that is cheaper to store than to build
_BROADCASTING = (
    *("Where", "Min", "Max", "Add", "Sub", "Mul", "Div", "Pow", "Mod", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)


def _fill(value: ir.Value) -> np.ndarray | None:
    """The one number in a tensor that is built at run time, as by `zeros_like`, in its dtype."""
    node = value.producer()
    if node is None or not node.inputs or node.inputs[0] is None:
        return None
    if node.op_type == "ConstantOfShape":
        given = node.attributes.get_tensor("value")
        return np.zeros((), np.float32) if given is None else given.numpy().reshape(())
    if node.op_type == "Expand":
        seed = ir.convenience.get_const_tensor(node.inputs[0])
        return seed.numpy().reshape(()) if seed is not None and seed.size == 1 else None
    if node.op_type == "Cast" and (number := _fill(node.inputs[0])) is not None:
        return number.astype(ir.DataType(node.attributes["to"].as_int()).numpy())
    return None


def _is_implied(shape: ir.Shape | None, others: list[ir.Shape]) -> bool:
    """Whether broadcasting the others is sure to give every axis of the shape."""
    return shape is not None and all(
        any(
            len(other) >= -axis
            and (
                shape[axis] == 1 or (shape[axis] == other[axis] and not shape.is_unknown_dim(axis))
            )
            for other in others
        )
        for axis in range(-len(shape), 0)
    )


def _needless_fill(node: ir.Node) -> tuple[int, np.ndarray] | None:
    """The position of an operand that a scalar can stand in for, and that scalar."""
    for at, value in enumerate(node.inputs):
        if value is not None and (scalar := _fill(value)) is not None:
            others = [each.shape for each in node.inputs if each and each is not value]
            if _is_implied(value.shape, [shape for shape in others if shape is not None]):
                return at, scalar
    return None


def _scalar_for_fill(op_type: str) -> rewriter.RewriteRule:
    """Where(c, zeros_like(x), x) becomes Where(c, 0, x), and so on.

    onnxscript's `expand_before_binary_op_rules` know neither Where nor ConstantOfShape, and take
    any two sizes that are unknown for equal.
    """

    def pattern(op: Any, first: Any) -> Any:
        return getattr(op, op_type)(first, _allow_other_inputs=True, _outputs=["output"])

    def rewrite(op: Any, output: Any, **_: Any) -> Any:
        node = output.producer()
        if (found := _needless_fill(node)) is None:
            return None
        (at, scalar), inputs = found, list(node.inputs)
        inputs[at] = op.Constant(value=ir.tensor(scalar))
        return getattr(op, op_type)(*inputs, **node.attributes)

    return rewriter.RewriteRule(pattern, rewrite, name=f"ScalarForFill{op_type}")


def _bounds(node: ir.Node) -> list[float] | None:
    """[low, high] of a Clip or a Relu, if they are constant."""
    bounds = [0.0 if node.op_type == "Relu" else -math.inf, math.inf]
    for at, value in enumerate(node.inputs[1:]):
        if value is not None:
            if (given := ir.convenience.get_const_tensor(value)) is None:
                return None
            bounds[at] = given.numpy().item()
    return bounds


def _one_clip(inner_type: str, outer_type: str) -> rewriter.RewriteRule:
    """Two clamps in a row are one, whose bounds are the first's clamped by the second.

    onnxscript's `successive_clip_rule` is wrong for ranges that do not overlap, and leaves a
    broken graph where two chains start from one tensor.
    """

    def pattern(op: Any, x: Any) -> Any:
        inner = getattr(op, inner_type)(x, _allow_other_inputs=True, _outputs=["inner"])
        return getattr(op, outer_type)(inner, _allow_other_inputs=True, _outputs=["outer"])

    def rewrite(op: Any, x: Any, inner: Any, outer: Any) -> Any:
        first, second = _bounds(inner.producer()), _bounds(outer.producer())
        if first is None or second is None or not (x.dtype and x.dtype.is_floating_point()):
            return None
        merged = np.clip([min(first), first[1]], second[0], second[1]).astype(x.dtype.numpy())
        return op.Clip(x, *(op.Constant(value=ir.tensor(np.asarray(each))) for each in merged))

    return rewriter.RewriteRule(pattern, rewrite, name=f"OneClipFor{inner_type}{outer_type}")


# In order of priority: at each node, the first rule that fits is applied. The optimiser's own list
# is not used, because it drops `x + 1e-9` as an addition of zero, and an epsilon is there for the
# all-zero rows that masks make likely.
RULES = [
    *map(_scalar_for_fill, _BROADCASTING),
    # Attention is exported with an IsNaN, which MNN's converter does not know.
    rewriter.RewriteRule(lambda op, x: op.IsNaN(x), lambda op, x: op.Not(op.Equal(x, x))),
    # A clamp in half precision. onnxscript's `max_min_rule` breaks on two from one tensor.
    rewriter.RewriteRule(
        lambda op, x, low, high: op.Min(op.Max(x, low), high),
        lambda op, x, low, high: op.Clip(x, low, high),
        lambda _, x, low, high: low.shape == high.shape == (),
    ),
    _one_clip("Clip", "Clip"),
    _one_clip("Relu", "Clip"),
    _one_clip("Clip", "Relu"),
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.reshape_reshape_rule,
    rules.materialize_reshape_shape_rule,
]


def _is_small_fill(node: ir.Node) -> bool | None:
    """The optimiser never folds a ConstantOfShape by itself. None leaves a node to it."""
    if node.op_type != "ConstantOfShape" or node.inputs[0] is None:
        return None
    shape = ir.convenience.get_const_tensor(node.inputs[0])
    return shape is not None and math.prod(shape.numpy().tolist()) <= _SMALL


def _one_round(model: ir.Model) -> bool:
    """Whether anything changed."""
    folded = optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_is_small_fill)
    rewritten = ir.passes.Sequential(
        rewriter.RewritePass(RULES),
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        # Equal thresholds become one constant, and then the masks of q, k and v one mask.
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )(model)
    return folded.modified or rewritten.modified


def tidy(model: ir.Model) -> None:
    """Fold, rewrite and merge until nothing changes."""
    passes.InlinePass()(model)
    for _ in range(_MAX_ROUNDS):
        if not _one_round(model):
            break
    ir.passes.Sequential(
        passes.RemoveUnusedOpsetsPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # stack traces, with the user's paths
    )(model)
