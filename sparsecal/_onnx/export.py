"""Exports a model with its masks, by tracing it while the hooks of `sparsify` are in place."""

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
from sparsecal._model.hook_points import unwrap
from sparsecal._model.transformers_facts import is_transformers_model
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import PROMPT, DensePrefix
from sparsecal._sparsify import sparsify
from sparsecal._utils import require

OPSET = 18  # the oldest that torch writes directly, so the one that most runtimes read
_AXES = ("batch", "sequence")


def _by_name(model: nn.Module, example: Batch) -> tuple[dict[str, Any], list[str]]:
    """The example's arguments under the model's names for them, and which go by position."""
    if isinstance(example, Mapping):
        return dict(example), []
    if not isinstance(example, Tensor | tuple | list):
        kind = type(example).__name__
        raise InputError(f"an example is a tensor, a tuple of arguments or a mapping, not a {kind}")
    values = [example] if isinstance(example, Tensor) else example
    parameters = inspect.signature(unwrap(model).forward).parameters.values()
    known = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [known[at] if at < len(known) else f"input_{at}" for at in range(len(values))]
    return dict(zip(names, values, strict=True)), names


def _widened(tensors: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Doubled along the axis if it has size 1, which tracing would take for a constant."""
    if tensors[0].dim() < 2 or tensors[0].shape[axis] != 1:
        return list(tensors)
    return [torch.cat([x, x], axis) if x.shape[axis : axis + 1] == (1,) else x for x in tensors]


class _Graph(nn.Module):
    """The model as a function from the example's tensors to tensors, with a name for each."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        super().__init__()
        self.model = model
        self.arguments, self.positional = _by_name(model, to_device(model, example))
        config: Any = unwrap(model).config if is_transformers_model(unwrap(model)) else None
        if config is not None:
            if not config.is_encoder_decoder or "decoder_input_ids" in self.arguments:
                self.arguments.pop("labels", None)  # they would only feed a loss
            if "use_cache" in inspect.signature(unwrap(model).forward).parameters:
                self.arguments["use_cache"] = False
        for name, value in self.arguments.items():
            if not isinstance(value, Tensor) and any(map(torch.is_tensor, tree_leaves(value))):
                raise InputError(f"{name} holds tensors: pass each as an argument of its own")
        self.inputs = [name for name, value in self.arguments.items() if torch.is_tensor(value)]
        if not self.inputs:
            raise InputError("the example holds no tensor")
        # Copies, or a tensor that is passed twice would become one input.
        self.example = _widened([self.arguments[name].clone() for name in self.inputs], 0)
        if config is not None and "input_ids" in self.inputs:
            self.example = _widened(self.example, 1)

    def forward(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        keywords = self.arguments | dict(zip(self.inputs, tensors, strict=True))
        output = self.model(*[keywords.pop(name) for name in self.positional], **keywords)
        if isinstance(output, Mapping):
            named = {str(key): value for key, value in output.items() if torch.is_tensor(value)}
            return {"logits": named["logits"]} if "logits" in named else named
        leaves = filter(torch.is_tensor, tree_leaves(output))
        return {f"output_{at}" if at else "output": leaf for at, leaf in enumerate(leaves)}


@contextmanager
def _exporter_errors(model: nn.Module) -> Iterator[None]:
    """One line in place of the exporter's pages of logs, graphs and advice."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except Exception as error:  # the model's own code runs here, and may raise anything
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0][:300]
        raise InputError(f"{type(model).__name__} cannot be exported to ONNX: {reason}") from error
    finally:
        logging.disable(level)


def _warn_of_fixed_axes(traced: ExportedProgram, inputs: int) -> None:
    """Warn of sizes that tracing has fixed or limited: ONNX would not check them."""
    first = traced.graph.find_nodes(op="placeholder")[-inputs].meta["val"]
    is_ids = first.dim() == 2 and not first.is_floating_point()
    for axis, size in zip(_AXES, first.shape if is_ids else first.shape[:-1][:1], strict=False):
        sizes = traced.range_constraints.get(size.node.expr) if type(size) is torch.SymInt else None
        if sizes is None:
            warn(f"the model's code fixes the {axis} size: the graph takes only {size}")
        elif sizes.upper < 2**31 or sizes.lower > 2:
            lower = [f"at least {sizes.lower}"] if sizes.lower > 2 else []
            upper = [f"at most {sizes.upper}"] if sizes.upper < 2**31 else []
            warn(f"the graph is right only for a {axis} size of {' and '.join(lower + upper)}")


def _name_axes(program: ONNXProgram) -> None:
    names: dict[Any, str] = {}
    for value in program.model.graph.inputs:
        for axis, size in zip(_AXES, value.shape or (), strict=False):
            if not isinstance(size, int) and size.value not in names:
                names[size.value] = f"{value.name}_{axis}" if axis in names.values() else axis
    program.rename_axes(names)


def trace(model: nn.Module, example: Batch) -> ONNXProgram:
    """The model as it stands, hooks included, before any tidying."""
    graph = _Graph(unwrap(model, peft=False), example)
    # The first two axes are free unless the model fixes them, as a weight does its features.
    free = [dict.fromkeys(range(min(x.dim(), len(_AXES))), Dim.AUTO) for x in graph.example]
    with evaluating(graph), _exporter_errors(model):
        traced = torch.export.export(graph, (graph.example,), dynamic_shapes=(free,), strict=False)
        outputs = traced.call_spec.out_spec.context  # the keys of the returned dict
        program = torch.onnx.export(
            traced,
            input_names=graph.inputs,
            output_names=[f"{name}_out" if name in graph.inputs else name for name in outputs],
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    _warn_of_fixed_axes(traced, len(graph.inputs))
    _name_axes(program)
    return program


def _has_bfloat16(program: ONNXProgram) -> bool:
    """Judged by the graph, since autocast or a part of the model may differ from the rest."""
    values = (value for node in program.model.graph.all_nodes() for value in node.inputs)
    return any(v is not None and v.dtype is not None and v.dtype.name == "BFLOAT16" for v in values)


def _save(program: ONNXProgram, path: Path) -> list[Path]:
    """A large model's weights go to `path`.data, a name that the graph records."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        program.save(Path(scratch, path.name))
        files = sorted(Path(scratch).iterdir(), reverse=True)  # the graph last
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
    """Write the model as ONNX, computing what it does under `sparsify` with these options.

    Args:
        model: It must have no masks on.
        result: A result, a plan, a run's folder or a {name: threshold} mapping.
        example: A batch. Its tensors become the graph's inputs, with any batch size and sequence
            length. Give it an `attention_mask` if later batches will be padded.
        path: The file to write.
        clip, dense_prefix, include, exclude: As for `sparsify`.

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
        program = trace(model, example)
    with _exporter_errors(model):
        tidy(program.model)
    files = _save(program, path)
    if _has_bfloat16(program):
        warn(
            "this graph computes in bf16, which onnxruntime's CPU provider cannot run:"
            " for a CPU, export in fp32 or fp16"
        )
    return files
