"""Writes a model with its plan as a folder that transformers loads."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from sparsecal._decode.packed import (
    PackedEmbedding,
    PackedLinear,
    packed_weights,
    rounded_copy,
)
from sparsecal._errors import InputError, warn
from sparsecal._hooks.applied import applied_to
from sparsecal._hooks.mask import build_masks
from sparsecal._model.fingerprint import has_other_weights
from sparsecal._model.sites import find_sites
from sparsecal._model.wrappers import is_a, is_transformers_model, unwrap
from sparsecal._resolve import Thresholds, resolve_plan
from sparsecal._run.files import PathLike
from sparsecal._run.manifest import (
    CODE_FILE,
    MANIFEST,
    STAGING,
    VERSION,
    Manifest,
    Origin,
    check_destination,
    checksum,
    is_export,
    write_manifest,
)
from sparsecal._run.plan import Plan, make_plan
from sparsecal._run.widths import Weights, check_weights
from sparsecal._shipping.card import card, origin_of

MODEL_TYPE = "sparsecal"
# A false name for the file of weights: without sparsecal, loading fails and prints it.
_GUARD = (
    "(this model is sparse: install sparsecal, and load it by AutoModel with trust_remote_code)"
)
# A tokenizer's files: those of an earlier export must not be taken for the new one's.
_TOKENIZER_FILES = (
    "tokenizer*",
    "*_tokens*.json",
    "*chat_template*",
    "vocab.*",
    "merges.txt",
)
_CODE = '''"""Lets transformers load this folder. All the work is done by the sparsecal package."""

try:
    from sparsecal._shipping.auto import SparsecalConfig  # noqa: F401
except ImportError as error:
    raise ImportError("this model is sparse, and needs the sparsecal package") from error
'''


def export_hf(
    model: nn.Module,
    result: Thresholds,
    folder: PathLike,
    weights: Weights | None = None,
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
) -> Path:
    """Write a folder that `load_model` and transformers' `from_pretrained` open as a sparse model.

    Args:
        model: A transformers model, which is left as it is. Merge any LoRA adapter first.
        result: A result, a run's folder or, to choose layers or clipping, a plan.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        weights: "int8", "int4" or "int4+4" rounds the weights, for the CPU. None keeps them.
        tokenizer: The tokenizer to save. By default, the one stored with the model's checkpoint.
        overwrite: Replace the files of an earlier export.

    Example:
        >>> folder = sparsecal.export_hf(model, result, "out", weights="int4")
        >>> sparsecal.load_model(folder).lm_head
        PackedLinear(32 -> 97, int8)
    """
    check_weights(weights)
    check_destination(Path(folder), overwrite)
    inner = _exportable(model)
    plan = resolve_plan(result, find_sites(inner))
    write_folder(inner, plan, origin_for(inner, plan), Path(folder), weights, tokenizer)
    return Path(folder)


def origin_for(model: Any, plan: Plan) -> Origin:
    name = model.name_or_path
    is_local = os.path.exists(name)  # noqa: PTH110 (unlike Path.exists, it never raises)
    return origin_of(plan, name, is_local, _is_as_scored(model, plan))


def _is_as_scored(model: Any, plan: Plan) -> bool:
    """A run's stored scores are those of its default plan, on the weights that it came from."""
    sites = find_sites(model)
    if plan.run is None or has_other_weights(sites, plan.fingerprint):
        return False
    try:
        default = make_plan(plan.run, [layer for site in sites for layer in site.layers])
    except InputError:  # it has only layers that stay dense by default
        return False
    return replace(plan, include=(), exclude=()) == default


def _exportable(model: nn.Module) -> Any:
    inner: Any = unwrap(model)
    if not is_transformers_model(inner) or inner.is_remote_code():
        raise InputError(
            f"only transformers' own models can be exported, not {type(inner).__name__}"
        )
    if any(is_a(each, "peft.tuners.tuners_utils.BaseTunerLayer") for each in inner.modules()):
        raise InputError("the model has adapters: export what merge_and_unload() returns")
    if getattr(inner, "hf_quantizer", None) and not packed_weights(inner):
        raise InputError("the model is quantised by another library: export it with plain weights")
    if any(weight.is_meta for weight in inner.parameters()):
        raise InputError("the model is offloaded: load all its weights to export it")
    return inner


def write_folder(
    model: Any,
    plan: Plan,
    origin: Origin,
    folder: Path,
    weights: Weights | None,
    tokenizer: Any,
    **saving: Any,
) -> None:
    """`saving` goes to transformers' `save_pretrained`."""
    build_masks(find_sites(model), plan)  # raises now if loading would
    saved = rounded_copy(model, weights)
    vars(saved).pop("hf_quantizer", None)
    vars(saved.config).pop("quantization_config", None)

    with _staged(folder) as staging:
        type(saved).save_pretrained(saved, staging, **saving)
        _mark_config(staging / "config.json", packed_weights(saved))
        # A tokenizer that the user has saved there before `save_pretrained` is left alone.
        if is_export(folder) or not (folder / "tokenizer_config.json").exists():
            _save_tokenizer(tokenizer, model.name_or_path, staging)
        (staging / CODE_FILE).write_text(_CODE, "utf-8")
        (staging / "README.md").write_text(card(plan, origin, packed_weights(saved)), "utf-8")
        names = {module: name for name, module in saved.named_modules()}
        every_name = list(saved.named_modules(remove_duplicate=False))
        manifest = Manifest(
            replace(plan, fingerprint=None),  # the checksums tie it to its weights
            origin,
            {name: m.weights for m, name in names.items() if isinstance(m, PackedLinear)},
            {name: names[m.heads[0]] for name, m in every_name if isinstance(m, PackedEmbedding)},
            state_size(saved),
            {path.name: checksum(path) for path in sorted(staging.glob("*.safetensors"))},
        )
        write_manifest(manifest, staging)
        for path in staging.glob("*.safetensors"):  # written for their owner's eyes only
            shutil.copymode(staging / MANIFEST, path)


def state_size(model: nn.Module) -> int:
    """How many numbers the parameters and packed weights hold, counted once for each name."""
    packed = (
        m for _, m in model.named_modules(remove_duplicate=False) if isinstance(m, PackedLinear)
    )
    parameters = model.named_parameters(remove_duplicate=False)
    return sum(each.numel() for _, each in parameters) + sum(m.rows.numel() for m in packed)


def _mark_config(path: Path, weights: Weights | None) -> None:
    """Make the config one that nothing loads without sparsecal."""
    config = json.loads(path.read_bytes())
    # Not called `model_type`: transformers would take these few keys for the model's whole config.
    marks = {"version": VERSION, "family": config["model_type"], "weights": weights}
    config |= {
        "model_type": MODEL_TYPE,
        "auto_map": {"AutoConfig": "configuration_sparsecal.SparsecalConfig"},
        "quantization_config": {"quant_method": MODEL_TYPE, **marks},
        "transformers_weights": _GUARD,
    }
    path.write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _save_tokenizer(tokenizer: Any, source: str, folder: Path) -> None:
    from transformers import AutoTokenizer

    if tokenizer is None and source:
        with suppress(OSError, ValueError):
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Where it finds no files, transformers makes up a tokenizer of special tokens alone.
    if tokenizer is None or len(getattr(tokenizer, "tokenizer", tokenizer)) <= len(
        getattr(tokenizer, "all_special_ids", ())
    ):
        warn("no tokenizer was found for the model, so the folder has none: pass tokenizer=")
    else:
        tokenizer.save_pretrained(folder)


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Yield a new folder, whose files go to `folder` only once all are written."""
    folder = folder.resolve()
    # Inside a folder that exists, since that may be a mount point, which no rename can enter.
    staging = (folder if folder.exists() else folder.parent) / f"{STAGING}{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    try:
        yield staging
        if not folder.exists():
            staging.rename(folder)
            return
        new = sorted(staging.iterdir(), key=lambda path: path.name == "config.json")
        # Without its config, which comes back last, nothing loads a mix of old and new files.
        for pattern in (
            "config.json",
            "model*.safetensors*",
            *_TOKENIZER_FILES * is_export(folder),
        ):
            for old in folder.glob(pattern):
                shutil.rmtree(old) if old.is_dir() else old.unlink()
        for path in new:
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def save_pretrained(
    model: Any, loaded: Plan, origin: Origin, save_directory: PathLike, **options: Any
) -> None:
    """The `save_pretrained` of a loaded model: it saves the masks that are on at the time."""
    masks = applied_to(model)
    if masks is None and not packed_weights(model):
        type(model).save_pretrained(model, save_directory, **options)
    elif masks is None:
        raise InputError("this model has lost its masks, as a copy does: save it with export_hf")
    elif options.get("push_to_hub"):
        raise InputError("save the model first, and then upload its folder")
    elif options.get("is_main_process", True):
        plan = masks.plan()
        # Scores describe the weights and the plan that were loaded.
        unchanged = plan == loaded and not has_other_weights(find_sites(model), loaded.fingerprint)
        origin = origin if unchanged else replace(origin, scores=None)
        write_folder(_exportable(model), plan, origin, Path(save_directory), None, None, **options)
