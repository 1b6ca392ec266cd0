"""Writes a model with its plan as a folder that transformers loads, and tries that folder."""

import re
import shutil
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsecal._engine.decoder import NotCoveredError, check_shapes
from sparsecal._engine.folder import Stored, header_of, write_description
from sparsecal._errors import InputError, is_a, warn
from sparsecal._hf.auto import opens_as_causal
from sparsecal._hf.calls import example_for, keeping_weights, undo_rescaling
from sparsecal._hf.config import add_companions, options_in, update_config_file
from sparsecal._hf.describe import Reader
from sparsecal._hf.loaded import dense_copy, make_sparse, own_masks, plan_in
from sparsecal._hf.rounding import rounded_copy, state_size
from sparsecal._masking.resolve import PlanSource, resolve_plan
from sparsecal._model.batches import evaluating, forward
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.outputs import main_output
from sparsecal._model.sites import find_sites, rounded_to
from sparsecal._model.transformers import is_transformers_model
from sparsecal._model.wrappers import unwrap
from sparsecal._run.exports import MANIFEST, check_destination, checksum
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.layers import Patterns
from sparsecal._shipping.card import card, hub_id
from sparsecal._shipping.staging import staged
from sparsecal._widths import Weights, check_weights

DEFAULT_SHARD_SIZE = "50GB"


def export_hf(
    model: nn.Module,
    result: PlanSource,
    folder: PathLike,
    weights: Weights | None = None,
    *,
    unrounded: Patterns = None,
    tokenizer: Any = None,
    overwrite: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> Path:
    """Write a folder that `load_model` and transformers' `from_pretrained` open as a sparse model.

    Args:
        model: A transformers model, which is left as it is. Merge any LoRA adapter first.
        result: A result, a run's folder or, to choose layers or clipping, a plan.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        weights: "int8", "int4", "int4+" or "int4+4" rounds the weights, for the CPU.
        unrounded: Globs of the layers that are not rounded. Nor are those that no data reached.
        tokenizer: The tokenizer to save. By default, the one stored with the model's checkpoint.
        overwrite: Replace the files of an earlier export.
        max_shard_size: The most for one file of weights: bytes, or a size such as "2GB".

    Example:
        >>> folder = sparsecal.export_hf(model, result, "out", weights="int4")
        >>> sparsecal.load_model(folder).lm_head
        PackedLinear(32 -> 97, int8)
    """
    check_weights(weights, unrounded)
    check_shard_size(max_shard_size)
    check_destination(folder := as_path(folder), overwrite)
    write_export(model, result, folder, weights, unrounded, tokenizer, max_shard_size)
    return folder


def write_export(
    model: nn.Module,
    result: PlanSource,
    folder: Path,
    weights: Weights | None,
    unrounded: Patterns,
    tokenizer: Any,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    evidence: str = "",
) -> None:
    """`export_hf` after its checks. `evidence` is a further part of the card."""
    original = exportable(model)
    undo_rescaling(original)
    plan = resolve_plan(result, find_sites(original))
    saved = rounded_copy(dense_copy(original), weights, unrounded, plan)
    for holder, key in ((saved, "hf_quantizer"), (saved.config, "quantization_config")):
        vars(holder).pop(key, None)  # a pickle of release 3060e90 has them
    vars(saved.config).pop("auto_map", None)
    make_sparse(saved, plan)
    saved.config.name_or_path = ""  # its companions are added below
    with staged(folder) as staging:
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        add_companions(original.name_or_path, staging)
        if not any([*staging.glob("tokenizer*"), *staging.glob("*processor_config.json")]):
            warn("no tokenizer was found for the model, so the folder has none: pass tokenizer=")
        # Under the modules' own names, by which the engine finds its arrays.
        saved.save_pretrained(staging, max_shard_size=max_shard_size, save_original_format=False)
        _seal(staging, saved, original)
        with suppress(NotCoveredError):  # the card says why
            _describe_for_engine(staging, saved)
        (staging / "README.md").write_text(card(original, saved, plan) + evidence, "utf-8")
        try_folder(staging, saved)


def check_shard_size(size: int | str) -> None:
    if not (size > 0 if isinstance(size, int) else re.fullmatch(r"(?i)[\d.]*\d ?[KMGT]B", size)):
        raise InputError(f"a shard's size must be like 500MB or 2GB, not {size!r}")


def _seal(folder: Path, model: Any, original: Any) -> None:
    """Add what lets a loader notice weights or sizes that have changed, and `eval` the original."""
    files = sorted(folder.glob("*.safetensors"))
    seal = {"values": state_size(model), "checksums": {path.name: checksum(path) for path in files}}
    source = {"original": hub_id(original), "fingerprint": fingerprint(find_sites(original))}
    options = options_in(model.config) | seal | source
    update_config_file(folder, quantization_config=options)
    for path in files:  # written for their owner's eyes only
        shutil.copymode(folder / MANIFEST, path)


def _describe_for_engine(folder: Path, model: Any) -> None:
    in_files = {name for path in folder.glob("*.safetensors") for name in header_of(path)[0]}
    state = [(t.data_ptr(), name, t) for name, t in model.state_dict().items() if name in in_files]
    state.sort(key=lambda each: each[0])

    def locate(array: Any) -> Stored:
        start, name, _ = state[bisect_right(state, array.data_ptr(), key=lambda each: each[0]) - 1]
        strides = [stride * array.itemsize for stride in array.stride()]
        return Stored(name, array.data_ptr() - start, array.itemsize, list(array.shape), strides)

    decoder = Reader(model, own_masks(model), plan_in(model).dense_prefix).decoder
    check_shapes(decoder)
    write_description(folder, decoder, locate)


def exportable(model: nn.Module) -> Any:
    inner: Any = unwrap(model)
    if not is_transformers_model(inner) or inner.is_remote_code():
        raise InputError(
            f"only transformers' own models can be exported, not {type(inner).__name__}"
        )
    if any(is_a(each, "peft.tuners.tuners_utils.BaseTunerLayer") for each in inner.modules()):
        raise InputError("the model has adapters: export what merge_and_unload() returns")
    if getattr(inner, "hf_quantizer", None) and not rounded_to(find_sites(inner)):
        raise InputError("the model is quantised by another library: export it with plain weights")
    if any(weight.is_meta for weight in inner.parameters()):
        raise InputError("the model is offloaded: load all its weights to export it")
    return inner


# On another device or attention, rounding moves some inputs across their thresholds. A weight that
# has not been loaded is off by about 1.
_TOLERANCE = 0.25


def _output(model: Any) -> torch.Tensor:
    make_sparse(model, plan_in(model), kernels=False)  # they would copy the weights
    example = example_for(model)
    if example is None:
        raise NotImplementedError(f"no {model.main_input_name} can be made up")
    with keeping_weights(model), evaluating(model):
        return main_output(forward(model, example)).float().cpu()


def try_folder(folder: Path, model: Any) -> None:
    """`model` is the sparse model that was saved there."""
    from transformers import AutoModelForCausalLM

    from sparsecal._hf.loading import open_export

    name = type(model).__name__
    try:
        loaded = open_export(folder, kind=AutoModelForCausalLM if opens_as_causal(model) else None)
    except InputError as error:
        cause = str(error).replace(str(folder), "its folder")
        raise InputError(f"this {name} cannot be exported: {cause}") from error
    if type(loaded) is type(model) and plan_in(loaded) != plan_in(model):
        raise InputError(f"this {name} cannot be exported: its thresholds do not load again")
    try:
        expected = _output(model)
    except InputError:
        raise
    except Exception as error:  # it needs an input that only its user has
        warn(f"the folder loads, but was not tried in a forward pass: {error}")
        return
    if (_output(loaded) - expected).norm() > _TOLERANCE * expected.norm():
        raise InputError(f"this {name} cannot be exported: it gives other outputs once loaded")
