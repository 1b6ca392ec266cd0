"""Opens a sparse model: to run it, or as a run with no counts, for `show` and `report`."""

import os
from typing import Any

import torch

from sparsecal._errors import InputError
from sparsecal._hf.acceleration.switch import expected_decoding
from sparsecal._hf.checkpoints.placement import DTYPES, Placement
from sparsecal._hf.quantization.quantize_model import (
    needs_quantizing,
    pack_model,
    packed_weights,
    size_of,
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
    """A transformers model that holds its masks, and decodes with the kernels.

    Args:
        source: An exported folder or its Hub id; or a run's folder, a result or a plan.
        weights: "int8", "int4", "int4+" or "int4+4" rounds the weights while loading, for the CPU.
            None keeps them as they are stored.
        unrounded: Globs of the layers that are not rounded. Nor are those that no data reached.
        model: The Hub id or folder of the checkpoint. By default, the one that the run names.
        dtype: "fp32", "fp16" or "bf16", for all that is not rounded. "auto" is the checkpoint's.
        device: By default a CUDA GPU, if there is one and the weights are not rounded.
        trust_remote_code: Let a checkpoint's own Python code run. An export needs none.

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

    from sparsecal._hf.checkpoints.checkpoint import Checkpoint  # late, as it imports transformers

    if isinstance(source, str | os.PathLike):
        source = read_plan(as_path(source)) or source
    wanted = source if isinstance(source, Plan) else run_of(source)
    revision = None
    if model is None:
        run = wanted.run if isinstance(wanted, Plan) else wanted
        if run is None or not run.settings.recipe.pretrained:
            raise InputError("this does not record a Hub id or folder: name its model with model=")
        model, revision = run.settings.model, run.settings.recipe.revision
    checkpoint = Checkpoint(os.fspath(model), trust_remote_code, revision)
    # Decoding is bound by memory, so 16-bit weights are best left so, on any CPU.
    precision = checkpoint.own_dtype if dtype == "auto" else dtype
    loaded = checkpoint.load(Placement(precision, device or _default_device(bool(weights))))
    checkpoint.require_all_weights()
    return sparse_from(loaded, resolve_plan(wanted, find_hook_points(loaded)), weights, unrounded)


def sparse_from(model: Any, plan: Plan, weights: Weights | None, unrounded: Patterns) -> Any:
    """The same model, rounded in place and holding the plan."""
    make_dense(model)
    if weights:
        pack_model(model, QuantizationSpec(weights, unrounded, plan), release)
    make_sparse(model, plan)
    return model


def _is_on_hub(name: PathLike) -> bool:
    return may_be_id(name) and hub_file(str(name), CODE_FILE) is not None


def _default_device(is_quantized: bool) -> str:
    """Other accelerators have no kernels, so there the CPU is the one that gains."""
    return "cuda" if torch.cuda.is_available() and not is_quantized else "cpu"


def load_export(
    source: PathLike, weights: Weights | None, unrounded: Patterns, dtype: str, device: str | None
) -> Any:
    from sparsecal._hf.serialization.hf_quantizer import (
        open_export,  # late, as it imports transformers
    )

    model = open_export(source, dtype)
    if needs_quantizing(model, weights, unrounded):
        sparse_from(model, plan_in(model), weights, unrounded)
    return model.to(
        Placement(device=device or _default_device(bool(packed_weights(model)))).first_device
    )


def as_run(model: Any) -> Run:
    """`model` has just been loaded from a folder."""
    from sparsecal._hf.serialization.hf_quantizer import SparsecalConfig

    stored = SparsecalConfig.from_pretrained(model.name_or_path).quantization_config
    plan, weights = plan_in(model), packed_weights(model)
    records = {
        layer: Record(layer, skipped="it is not masked")
        for hook_point in find_hook_points(model)
        for layer in hook_point.layers
    }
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
        "bytes": size_of(model),
        "decodes": expected_decoding(model, plan, weights),
    }
    export |= {"dense_prefix": plan.dense_prefix, "clip": plan.clip}
    return Run(tuple(records.values()), settings, export=export)
