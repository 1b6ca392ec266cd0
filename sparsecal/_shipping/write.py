"""Writes a model with its plan as a folder that transformers loads."""

import re
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from sparsecal._decode.packed import rounded_copy, state_size
from sparsecal._errors import InputError, warn
from sparsecal._imports import is_a
from sparsecal._loaded.companions import add_companions
from sparsecal._loaded.config import options_in, update_config_file
from sparsecal._loaded.state import dense_copy, make_sparse
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.sites import find_sites, rounded_to
from sparsecal._model.wrappers import unwrap
from sparsecal._resolve import PlanSource, resolve_plan
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.manifest import MANIFEST, check_destination, checksum
from sparsecal._run.widths import Weights, check_weights
from sparsecal._shipping.card import card, hub_id
from sparsecal._shipping.staging import staged
from sparsecal._shipping.trial import try_folder
from sparsecal._transformers.example import undo_rescaling
from sparsecal._transformers.models import is_transformers_model

DEFAULT_SHARD_SIZE = "50GB"


def export_hf(
    model: nn.Module,
    result: PlanSource,
    folder: PathLike,
    weights: Weights | None = None,
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> Path:
    """Write a folder that `load_model` and transformers' `from_pretrained` open as a sparse model.

    Args:
        model: A transformers model, which is left as it is. Merge any LoRA adapter first.
        result: A result, a run's folder or, to choose layers or clipping, a plan.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        weights: "int8", "int4" or "int4+4" rounds the weights, for the CPU. None keeps them.
        tokenizer: The tokenizer to save. By default, the one stored with the model's checkpoint.
        overwrite: Replace the files of an earlier export.
        max_shard_size: The most for one file of weights: bytes, or a size such as "2GB".

    Example:
        >>> folder = sparsecal.export_hf(model, result, "out", weights="int4")
        >>> sparsecal.load_model(folder).lm_head
        PackedLinear(32 -> 97, int8)
    """
    check_weights(weights)
    check_shard_size(max_shard_size)
    check_destination(folder := as_path(folder), overwrite)
    write_export(model, result, folder, weights, tokenizer, max_shard_size)
    return folder


def write_export(
    model: nn.Module,
    result: PlanSource,
    folder: Path,
    weights: Weights | None,
    tokenizer: Any,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    evidence: str = "",
) -> None:
    """`export_hf` after its checks. `evidence` is a further part of the card."""
    original = exportable(model)
    undo_rescaling(original)
    plan = resolve_plan(result, find_sites(original))
    saved = rounded_copy(dense_copy(original), weights)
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
        type(saved).save_pretrained(saved, staging, max_shard_size=max_shard_size)
        _seal(staging, saved, original)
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
