"""Implements `export_onnx`, which traces a model while the hooks of `sparsify` are in place."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.onnx import ONNXProgram
from torch.utils._pytree import tree_leaves

from sparsecal._errors import InputError, warn
from sparsecal._masking.mask_hooks import require_dense
from sparsecal._masking.resolve import PlanSource
from sparsecal._model.batches import Batch, evaluating, to_device
from sparsecal._model.transformers_facts import is_transformers_model
from sparsecal._model.wrappers import unwrap
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import PROMPT, DensePrefix
from sparsecal._sparsify import sparsify
from sparsecal._utils import require

# This is the oldest opset that torch writes directly, so it is the one that most runtimes read.
_OPSET = 18
# The first two axes of each input may have any size, and get these names in the graph.
_AXES = ("batch", "sequence")


def _named_arguments(model: nn.Module, example: Batch) -> tuple[dict[str, Any], list[str]]:
    """Return the example's arguments by parameter name, and the names of the positional ones."""
    if isinstance(example, Mapping):
        return dict(example), []
    if not isinstance(example, Tensor | tuple | list):
        name = type(example).__name__
        raise InputError(f"an example is a tensor, a tuple of arguments or a mapping, not a {name}")
    values = [example] if isinstance(example, Tensor) else example
    parameters = inspect.signature(unwrap(model).forward).parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = [positional[i] if i < len(positional) else f"input_{i}" for i in range(len(values))]
    return dict(zip(names, values, strict=True)), names


def _avoid_size_one(tensors: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Double the tensors along an axis of size 1, since tracing takes that size for a constant."""
    if tensors[0].dim() < 2 or tensors[0].shape[axis] != 1:
        return list(tensors)
    return [torch.cat([x, x], axis) if x.shape[axis : axis + 1] == (1,) else x for x in tensors]


class _Traceable(nn.Module):
    """The model as a function from a list of tensors to a dict of tensors.

    Attributes:
        arguments: All the model's arguments by name. Those that are not tensors become constants.
        positional: The names of the arguments that the model gets by position.
        inputs: The names of the arguments that are tensors, which become the graph's inputs.
        example: The tensors to trace with, in the order of `inputs`.
    """

    def __init__(self, model: nn.Module, example: Batch) -> None:
        super().__init__()
        self.model = model
        self.arguments, self.positional = _named_arguments(model, to_device(model, example))
        config: Any = unwrap(model).config if is_transformers_model(unwrap(model)) else None
        if config is not None:
            # Labels would only feed a loss, unless an encoder-decoder makes its inputs from them.
            if not config.is_encoder_decoder or "decoder_input_ids" in self.arguments:
                self.arguments.pop("labels", None)
            if "use_cache" in inspect.signature(unwrap(model).forward).parameters:
                self.arguments["use_cache"] = False
        for name, value in self.arguments.items():
            if not isinstance(value, Tensor) and any(map(torch.is_tensor, tree_leaves(value))):
                raise InputError(f"{name} holds tensors: pass each as an argument of its own")
        self.inputs = [name for name, value in self.arguments.items() if torch.is_tensor(value)]
        if not self.inputs:
            raise InputError("the example holds no tensor")
        # Without the clones, a tensor that is given as two arguments would become a single input.
        self.example = _avoid_size_one([self.arguments[name].clone() for name in self.inputs], 0)
        if config is not None and "input_ids" in self.inputs:
            self.example = _avoid_size_one(self.example, 1)

    def forward(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        keywords = self.arguments | dict(zip(self.inputs, tensors, strict=True))
        output = self.model(*[keywords.pop(name) for name in self.positional], **keywords)
        if isinstance(output, Mapping):
            named = {str(key): value for key, value in output.items() if torch.is_tensor(value)}
            return {"logits": named["logits"]} if "logits" in named else named
        leaves = filter(torch.is_tensor, tree_leaves(output))
        return {f"output_{i}" if i > 0 else "output": leaf for i, leaf in enumerate(leaves)}


@contextmanager
def _quiet_exporter(model: nn.Module) -> Iterator[None]:
    """Silence the exporter's pages of logs, graphs and advice, and report any error in one line."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    # The model's own code runs in the block, and may raise anything.
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0][:300]
        raise InputError(f"{type(model).__name__} cannot be exported to ONNX: {reason}") from error
    finally:
        logging.disable(level)


def _warn_of_fixed_axes(traced: ExportedProgram, input_count: int) -> None:
    """Warn of sizes of the first input that tracing has fixed or limited, as ONNX would not."""
    # The placeholders of the inputs come after those of the weights.
    first = traced.graph.find_nodes(op="placeholder")[-input_count].meta["val"]
    # Token ids have a batch and a sequence axis. Of any other input, only a batch axis is checked.
    is_ids = first.dim() == 2 and not first.is_floating_point()
    for axis, size in zip(_AXES, first.shape if is_ids else first.shape[:-1][:1], strict=False):
        valid = traced.range_constraints.get(size.node.expr) if type(size) is torch.SymInt else None
        if valid is None:
            warn(f"the model's code fixes the {axis} size: the graph takes only {size}")
        # Tracing assumes that every free size is at least 2, so that lower bound means nothing.
        elif valid.upper < 2**31 or valid.lower > 2:
            lower = [f"at least {valid.lower}"] if valid.lower > 2 else []
            upper = [f"at most {valid.upper}"] if valid.upper < 2**31 else []
            warn(f"the graph is right only for a {axis} size of {' and '.join(lower + upper)}")


def _name_axes(program: ONNXProgram) -> None:
    """Name the free axes. A second, independent axis of one kind gets its input's name in front."""
    names: dict[Any, str] = {}
    for value in program.model.graph.inputs:
        for axis, size in zip(_AXES, value.shape or (), strict=False):
            if not isinstance(size, int) and size.value not in names:
                names[size.value] = f"{value.name}_{axis}" if axis in names.values() else axis
    program.rename_axes(names)


def _trace(model: nn.Module, example: Batch) -> ONNXProgram:
    """Export the model with its hooks to an ONNX program, without optimizing the graph."""
    graph = _Traceable(unwrap(model, peft=False), example)
    # The first two axes are free, unless the model fixes them, as a weight fixes its in_features.
    free = [dict.fromkeys(range(min(x.dim(), len(_AXES))), Dim.AUTO) for x in graph.example]
    with evaluating(graph), _quiet_exporter(model):
        traced = torch.export.export(graph, (graph.example,), dynamic_shapes=(free,), strict=False)
        # The context of the output's spec holds the keys of the returned dict.
        outputs = traced.call_spec.out_spec.context
        program = torch.onnx.export(
            traced,
            input_names=graph.inputs,
            output_names=[f"{name}_out" if name in graph.inputs else name for name in outputs],
            opset_version=_OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    _warn_of_fixed_axes(traced, len(graph.inputs))
    _name_axes(program)
    return program


def _has_bfloat16(program: ONNXProgram) -> bool:
    """Say whether any node takes bf16, which autocast or one part of the model may cause."""
    values = (value for node in program.model.graph.all_nodes() for value in node.inputs)
    return any(v is not None and v.dtype is not None and v.dtype.name == "BFLOAT16" for v in values)


def _save(program: ONNXProgram, path: Path) -> list[Path]:
    """Write the program through a temporary folder, and return the files.

    A large model's weights go to `path` plus ".data". The graph records that name, so the files
    have their final names in the temporary folder already.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        program.save(Path(scratch, path.name))
        # The graph is moved last, so that it never appears without its weights.
        files = sorted(Path(scratch).iterdir(), reverse=True)
        return sorted(file.replace(path.with_name(file.name)) for file in files)


def export_onnx(
    model: nn.Module,
    result: PlanSource,
    example: Batch,
    path: PathLike,
    clip: bool | None = None,
    *,
    dense_prefix: DensePrefix | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> list[Path]:
    """Write an ONNX graph that computes what the model does under `sparsify` with these options.

    Args:
        model: The model to export. It must have no masks on.
        result: A result, a plan, a run's folder or a {name: threshold} mapping.
        example: A batch. Its tensors become the graph's inputs, with any batch size and sequence
            length. Give it an `attention_mask` if later batches will be padded.
        path: The file to write.
        clip, dense_prefix, include, exclude: As for `sparsify`.

    Returns:
        The files that were written: `path`, and for a large model a file of weights beside it.

    Example:
        >>> written = sparsecal.export_onnx(model, result, batches[0], "model.onnx")
        >>> [path.name for path in written]
        ['model.onnx']
    """
    require("onnxscript", "onnx")
    from sparsecal._onnx.rewrites import tidy

    path = as_path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder: name the file to write, such as model.onnx")
    require_dense(model, "an export")
    with sparsify(
        model, result, dense_prefix=dense_prefix, clip=clip, include=include, exclude=exclude
    ) as masks:
        if masks.plan().dense_prefix == PROMPT:
            raise InputError(
                f"an ONNX graph has no cache and decodes nothing, so with dense_prefix={PROMPT!r} "
                "it would be dense: give a number"
            )
        program = _trace(model, example)
    with _quiet_exporter(model):
        tidy(program.model)
    files = _save(program, path)
    if _has_bfloat16(program):
        warn(
            "this graph computes in bf16, which onnxruntime's CPU provider cannot run:"
            " for a CPU, export in fp32 or fp16"
        )
    return files
