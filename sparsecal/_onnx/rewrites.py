"""Simplifies an exported ONNX graph.

It uses onnxscript's passes and rewrite rules, and rules of its own where those are wrong or
missing. A "fill" here is a tensor of one repeated number that is built at run time, as by
`zeros_like`.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

# This only stops rules that never settle. A decoder needs about three rounds.
_MAX_ROUNDS = 100
# A fill of up to this many elements is cheaper to store than to build at run time.
_MAX_STORED_FILL = 8192
# These ops broadcast their inputs, so a scalar can replace a fill in them.
_BROADCASTING_OPS = (
    *("Where", "Min", "Max", "Add", "Sub", "Mul", "Div", "Pow", "Mod", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)


def _fill_value(value: ir.Value) -> np.ndarray | None:
    """Return the number that a fill repeats, in the fill's dtype. Return None for other values."""
    node = value.producer()
    if node is None or not node.inputs or node.inputs[0] is None:
        return None
    if node.op_type == "ConstantOfShape":
        tensor = node.attributes.get_tensor("value")
        return np.zeros((), np.float32) if tensor is None else tensor.numpy().reshape(())
    if node.op_type == "Expand":
        seed = ir.convenience.get_const_tensor(node.inputs[0])
        return seed.numpy().reshape(()) if seed is not None and seed.size == 1 else None
    if node.op_type == "Cast" and (number := _fill_value(node.inputs[0])) is not None:
        return number.astype(ir.DataType(node.attributes["to"].as_int()).numpy())
    return None


def _is_implied(shape: ir.Shape | None, others: list[ir.Shape]) -> bool:
    """Say whether broadcasting the other shapes together is sure to give every axis of `shape`."""
    if shape is None:
        return False
    for axis in range(-len(shape), 0):
        sizes = [other[axis] for other in others if len(other) >= -axis]
        is_matched = shape[axis] in sizes and not shape.is_unknown_dim(axis)
        if not (is_matched or (sizes and shape[axis] == 1)):
            return False
    return True


def _needless_fill(node: ir.Node) -> tuple[int, np.ndarray] | None:
    """Return the index of an input of the node that a scalar can replace, and that scalar."""
    for index, value in enumerate(node.inputs):
        if value is not None and (scalar := _fill_value(value)) is not None:
            others = [other.shape for other in node.inputs if other and other is not value]
            if _is_implied(value.shape, [shape for shape in others if shape is not None]):
                return index, scalar
    return None


def _scalar_for_fill(op_type: str) -> rewriter.RewriteRule:
    """Make a rule that turns Where(c, zeros_like(x), x) into Where(c, 0, x), or the like.

    onnxscript's `expand_before_binary_op_rules` know neither Where nor ConstantOfShape, and they
    assume that any two unknown sizes are equal.
    """

    def pattern(op: Any, first: Any) -> Any:
        return getattr(op, op_type)(first, _allow_other_inputs=True, _outputs=["output"])

    def rewrite(op: Any, output: Any, **_: Any) -> Any:
        node = output.producer()
        if (match := _needless_fill(node)) is None:
            return None
        (index, scalar), inputs = match, list(node.inputs)
        inputs[index] = op.Constant(value=ir.tensor(scalar))
        return getattr(op, op_type)(*inputs, **node.attributes)

    return rewriter.RewriteRule(pattern, rewrite, name=f"ScalarForFill{op_type}")


def _bounds(node: ir.Node) -> list[float] | None:
    """Return [low, high] of a Clip or a Relu, or None if they are not constant."""
    bounds = [0.0 if node.op_type == "Relu" else -math.inf, math.inf]
    for index, value in enumerate(node.inputs[1:]):
        if value is not None:
            if (tensor := ir.convenience.get_const_tensor(value)) is None:
                return None
            bounds[index] = tensor.numpy().item()
    return bounds


def _merge_clips(inner_type: str, outer_type: str) -> rewriter.RewriteRule:
    """Make a rule that merges two clamps in a row, by clamping the first's bounds with the second.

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
        return op.Clip(x, *(op.Constant(value=ir.tensor(np.asarray(bound))) for bound in merged))

    return rewriter.RewriteRule(pattern, rewrite, name=f"OneClipFor{inner_type}{outer_type}")


# At each node, the first of these rules that matches is applied. The optimizer's own list is not
# used, because it drops `x + 1e-9` as an addition of zero. Such an epsilon is there for all-zero
# rows, which masks make likely.
_RULES = [
    *map(_scalar_for_fill, _BROADCASTING_OPS),
    # Attention is exported with an IsNaN, which MNN's converter does not know.
    rewriter.RewriteRule(lambda op, x: op.IsNaN(x), lambda op, x: op.Not(op.Equal(x, x))),
    # A clamp in half precision is exported as Min(Max(x)). onnxscript's `max_min_rule` breaks if
    # two such clamps start from one tensor.
    rewriter.RewriteRule(
        lambda op, x, low, high: op.Min(op.Max(x, low), high),
        lambda op, x, low, high: op.Clip(x, low, high),
        lambda _, x, low, high: low.shape == high.shape == (),
    ),
    _merge_clips("Clip", "Clip"),
    _merge_clips("Relu", "Clip"),
    _merge_clips("Clip", "Relu"),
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
    """Say whether to fold a ConstantOfShape, which the optimizer never does by itself.

    For any other node, return None, which leaves the decision to the optimizer.
    """
    if node.op_type != "ConstantOfShape" or node.inputs[0] is None:
        return None
    shape = ir.convenience.get_const_tensor(node.inputs[0])
    return shape is not None and math.prod(shape.numpy().tolist()) <= _MAX_STORED_FILL


def _one_round(model: ir.Model) -> bool:
    """Fold constants, apply the rules and merge duplicates once. Say whether anything changed."""
    folded = optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_is_small_fill)
    rewritten = ir.passes.Sequential(
        rewriter.RewritePass(_RULES),
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        # Equal thresholds become one constant, so that the masks of q, k and v merge into one.
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )(model)
    return folded.modified or rewritten.modified


def tidy(model: ir.Model) -> None:
    """Simplify a model in place, by folding, rewriting and merging until nothing changes."""
    passes.InlinePass()(model)
    for _ in range(_MAX_ROUNDS):
        if not _one_round(model):
            break
    ir.passes.Sequential(
        passes.RemoveUnusedOpsetsPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
        # The metadata holds stack traces, which would reveal the user's paths.
        passes.ClearMetadataAndDocStringPass(),
    )(model)
