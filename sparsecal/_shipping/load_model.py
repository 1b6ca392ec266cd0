"""Loads a sparse model, from an exported folder or from a run and its checkpoint.

`as_run` describes a loaded export as a run, for the commands `show`, `compare` and `report`.
"""

import os
from typing import Any

import torch

from sparsecal._errors import InputError
from sparsecal._hf.acceleration.switch import expected_decoding
from sparsecal._hf.checkpoints.placement import DTYPES, Placement
from sparsecal._hf.quantization.quantize_model import (
    needs_quantizing,
    pack_model,
    quantization_scheme_of,
    weight_bytes,
)
from sparsecal._hf.quantization.selection import QuantizationSpec
from sparsecal._hf.quantization.weight_memory import release
from sparsecal._hf.serialization.sparse_model import make_dense, make_sparse, plan_in
from sparsecal._hub import hub_file, may_be_id
from sparsecal._masking.resolve import resolve_plan
from sparsecal._model.hook_points import find_hook_points
from sparsecal._run.export_manifest import CODE_FILE, is_export
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import Plan, read_plan
from sparsecal._run.record import Record, Settings
from sparsecal._run.result import Result, run_of
from sparsecal._run.run import Run
from sparsecal._schemes import Weights, check_weights


def load_model(
    source: PathLike | Result | Plan,
    weights: Weights | None = None,
    *,
    unrounded: Patterns = None,
    model: PathLike | None = None,
    dtype: str = "auto",
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a transformers model that holds its masks, and decodes with the sparse kernels.

    Args:
        source: An exported folder or its Hub id; or a run's folder, a result or a plan.
        weights: A quantization scheme for the CPU, which is applied while loading: "int8", "int4",
            "int4+" or "int4+4". None keeps the weights as they are stored.
        unrounded: Globs of the layers that stay unquantized. So do the layers that saw no
            calibration data.
        model: The Hub id or folder of the checkpoint. By default, the one that the run names.
        dtype: "fp32", "fp16" or "bf16", for all that is not quantized. "auto" is the checkpoint's.
        device: By default a CUDA GPU, if there is one and the weights are not quantized, and
            otherwise the CPU.
        trust_remote_code: Let a checkpoint's own Python code run. An export needs none.

    Returns:
        The sparse model, which is used like any other transformers model.

    Example:
        >>> folder = sparsecal.export_hf(model, result, "out")
        >>> sparse = sparsecal.load_model(folder, weights="int8")
        >>> sparse.generate(batches[0][:1], max_new_tokens=4).shape
        torch.Size([1, 28])
    """
    check_weights(weights, unrounded)
    if dtype not in ("auto", *DTYPES):
        raise InputError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    if isinstance(source, str | os.PathLike) and (is_export(source) or _is_on_hub(source)):
        if model is not None:
            raise InputError(f"{source} holds its own model: leave out model=")
        return load_export(source, weights, unrounded, dtype, device)

    # This import is late because it imports transformers.
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

    if isinstance(source, str | os.PathLike):
        source = read_plan(as_path(source)) or source
    plan_or_run = source if isinstance(source, Plan) else run_of(source)
    revision = None
    if model is None:
        run = plan_or_run.run if isinstance(plan_or_run, Plan) else plan_or_run
        if run is None or not run.settings.recipe.pretrained:
            raise InputError("this does not record a Hub id or folder: name its model with model=")
        model, revision = run.settings.model, run.settings.recipe.revision
    checkpoint = Checkpoint(os.fspath(model), trust_remote_code, revision)
    # Decoding is bound by memory bandwidth, so 16-bit weights are not upcast, on any CPU.
    precision = checkpoint.stored_dtype if dtype == "auto" else dtype
    loaded = checkpoint.load(Placement(precision, device or _default_device(weights)))
    checkpoint.require_all_weights()
    plan = resolve_plan(plan_or_run, find_hook_points(loaded))
    return quantize_and_mask(loaded, plan, weights, unrounded)


def quantize_and_mask(model: Any, plan: Plan, weights: Weights | None, unrounded: Patterns) -> Any:
    """Quantize a model in place, and give it the masks of a plan in place of any that it has.

    Args:
        model: A transformers model.
        plan: The thresholds and their options.
        weights: The quantization scheme, or None to keep the weights.
        unrounded: Globs of the layers that stay unquantized.

    Returns:
        The same model.
    """
    make_dense(model)
    if weights:
        pack_model(model, QuantizationSpec(weights, unrounded, plan), release)
    make_sparse(model, plan)
    return model


def _is_on_hub(name: PathLike) -> bool:
    """Say whether the name is the Hub id of an export."""
    return may_be_id(name) and hub_file(str(name), CODE_FILE) is not None


def _default_device(weights: Weights | None) -> str:
    """Choose a device that has kernels: CUDA for unquantized weights, and otherwise the CPU."""
    return "cuda" if torch.cuda.is_available() and not weights else "cpu"


def load_export(
    source: PathLike, weights: Weights | None, unrounded: Patterns, dtype: str, device: str | None
) -> Any:
    """Load an exported model, and quantize it if it is to be quantized and is not yet.

    Args:
        source: The exported folder, or its Hub id.
        weights: The quantization scheme, or None to keep the weights as they are stored.
        unrounded: Globs of the layers that stay unquantized.
        dtype: "auto", "fp32", "fp16" or "bf16".
        device: The device, or None for one that has kernels for the model's weights.

    Returns:
        The sparse model.
    """
    # This import is late because it imports transformers.
    from sparsecal._hf.serialization.hf_quantizer import open_export

    model = open_export(source, dtype)
    if needs_quantizing(model, weights, unrounded):
        quantize_and_mask(model, plan_in(model), weights, unrounded)
    return model.to(
        Placement(device=device or _default_device(quantization_scheme_of(model))).first_device
    )


def as_run(model: Any) -> Run:
    """Describe an exported model as a run, so that it can be shown and compared like one.

    Args:
        model: A model that has just been loaded from an exported folder.

    Returns:
        A run that states each masked layer's threshold, but has no histograms.
    """
    from sparsecal._hf.serialization.hf_quantizer import SparsecalConfig

    stored = SparsecalConfig.from_pretrained(model.name_or_path).quantization_config
    plan, weights = plan_in(model), quantization_scheme_of(model)
    layers = [layer for point in find_hook_points(model) for layer in point.layers]
    records = {layer: Record(layer, skipped="it is not masked") for layer in layers}
    for rule in plan.rules:
        records[rule.layer] = Record(
            rule.layer,
            stated_threshold=rule.threshold,
            stated_max=rule.max_value,
            stated_sparsity=rule.sparsity,
        )
    settings = Settings(
        None,
        model=stored.get("original") or type(model).__name__,
        dtype=str(model.dtype).removeprefix("torch."),
        simulate=plan.simulate,
        also_masked=tuple(r.layer.name for r in plan.rules if not r.layer.masked_by_default),
    )
    export = {
        "weights": weights,
        "bytes": weight_bytes(model),
        "decodes": expected_decoding(model, plan, weights),
        "dense_prefix": plan.dense_prefix,
        "clip": plan.clip,
    }
    return Run(tuple(records.values()), settings, export=export)
