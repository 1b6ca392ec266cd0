"""Holds the import paths that stored files name, and the migrations for files of earlier releases.

An exported folder imports `SparsecalConfig` from this module, which teaches transformers to load
that folder. A pickled model names no other module of sparsecal, so private modules are free to
move. Pickles of earlier releases name private modules that no longer exist, and this module is
registered under those names too.
"""

import json
import math
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError
from sparsecal._hub import optional_file
from sparsecal._utils import forwarding

# Each name that a stored file may import, and the module that defines it. If the definition has
# another name there, that name follows a colon.
__getattr__ = forwarding(
    __name__,
    {
        "SparsecalConfig": "_hf.serialization.hf_quantizer",
        "Mask": "_masking.mask",
        **dict.fromkeys(
            ["PackedEmbedding", "PackedExperts", "PackedLinear", "TwoStageHead"],
            "_hf.quantization.packed_layers",
        ),
        **dict.fromkeys(
            ["OwnMasks", "complete_state", "save_guarded"], "_hf.serialization.sparse_model"
        ),
        **dict.fromkeys(
            ["contiguous_state", "experts_forward", "linear_forward"],
            "_hf.acceleration.float_layers",
        ),
        "norm_forward": "_hf.acceleration.norm_layers",
        **dict.fromkeys(["inert", "make_inert"], "_model.layer_hook"),
        **dict.fromkeys(["marked", "upload_without_scores"], "_hf.serialization.saved_config"),
        # Pickles of release 97df950 use these names.
        "Runtime": "_hf.serialization.sparse_model:OwnMasks",
        "dense_forward": "_hf.acceleration.float_layers:linear_forward",
        **dict.fromkeys(["narrow_state", "widen_state"], "_model.layer_hook:inert"),
        # Pickles of release 3060e90 use these names.
        "_Quantizer": "_hf.serialization.hf_quantizer:Quantizer",
        "_QuantizationConfig": "_hf.serialization.hf_quantizer:StoredOptions",
    },
)
# Pickles of earlier releases name these modules. A new module must not take one of these names,
# since the alias would silently shadow it.
_REMOVED = (
    "_decode _decode.packed _hooks _shipping.auto _shipping.export _shipping.finish _run.manifest"
)
sys.modules.update({f"sparsecal.{name}": sys.modules[__name__] for name in _REMOVED.split()})


class Manifest:
    """An empty class that lets a model pickled by release 3060e90 load.

    Such a model holds a `Manifest` and an `Origin`, and nothing reads either.
    """


Origin = Manifest


def convert(model: Any, *arguments: Any, **options: Any) -> Any:
    """Cast or move a model pickled by release 3060e90, which holds this function as `_apply`."""
    return type(model)._apply(model, *arguments, **options)


def save_pretrained(model: Any, _plan: Any, _origin: Any, *arguments: Any, **options: Any) -> None:
    """Save a model pickled by release 3060e90, which holds this function as a method.

    Such a pickle has no masks, so the model can be saved only as a plain, dense checkpoint.
    """
    if any(type(module).__name__ == "PackedLinear" for module in model.modules()):
        raise InputError("this model has lost its masks, as a copy does: save it with export_hf")
    type(model).save_pretrained(model, *arguments, **options)


# Exported folders.

# An export of version 1 kept no list of the files that it wrote, so these are assumed.
VERSION_1_FILES = [
    *("README.md", "generation_config.json", "chat_template.jinja", "merges.txt"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
]
# An export of version 1 kept its plan in this file.
_VERSION_1_PLAN = "sparsecal.json"
# A plan of 30,000 layers with learned biases takes half of this.
_MAX_MANIFEST_BYTES = 1 << 30


def model_type_of(config: Mapping[str, Any]) -> str:
    """Return the transformers model type of an export.

    Args:
        config: The contents of the export's config.json. Version 1 kept the type under `family`.

    Returns:
        The type, such as "llama".
    """
    return config["quantization_config"].get("family", config["model_type"])


def prefetch_version_1_plan(config: Mapping[str, Any], name: str, **hub_options: Any) -> None:
    """Download the plan of a version 1 export, while the user's Hub token is still at hand.

    Args:
        config: The contents of the export's config.json. For a later version, nothing is fetched.
        name: The export's Hub id or folder.
        **hub_options: The Hub's options that `from_pretrained` was given, such as `token`.
    """
    if config.get("model_type") == "sparsecal":
        optional_file(name, _VERSION_1_PLAN, **hub_options)


def upgrade_export_options(options: dict[str, Any], weights_file: Path, name: str) -> None:
    """Bring the `quantization_config` of an export up to date, in place.

    Version 1 kept its options and thresholds in sparsecal.json. Its tensors hold no masks, so the
    upgraded options have a `plan`.

    Args:
        options: The `quantization_config` of the export's config.json.
        weights_file: One of the export's files of weights, which sparsecal.json lies beside.
        name: The export's Hub id or folder.

    Raises:
        InputError: If the sparsecal.json of a version 1 export is missing or damaged.
    """
    if options["version"] != 1:
        return
    path = weights_file.with_name(_VERSION_1_PLAN)
    # A path in the Hub's cache is CACHE/REPOSITORY/snapshots/COMMIT/FILE.
    snapshots = path.parent.parent
    if not path.exists() and snapshots.name == "snapshots":
        optional_file(name, path.name, path.parent.name, cache_dir=snapshots.parents[1])
    try:
        if path.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError(f"it is larger than {_MAX_MANIFEST_BYTES:,} bytes")
        stored = json.loads(path.read_bytes())
        if stored.pop("crc32") != f"{zlib.crc32(json.dumps(stored, sort_keys=True).encode()):08x}":
            raise ValueError("its checksum does not match")
        options |= {key: stored[key] for key in ("plan", "tied", "values", "checksums")}
        options["packed"] = {layer: f"int{bits}" for layer, bits in stored["packed"].items()}
        options |= {"masks": [], "biased": [], "guard": None}
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"the sparsecal.json of {name} is damaged: {error}") from error


def stored_guard_shape(shape: Sequence[int], version: int) -> tuple[int, ...]:
    """Return the shape in which a file stores the guard.

    The guard is one small weight that is saved in a wrong shape on purpose, so that a loader that
    does not know sparsecal fails.

    Args:
        shape: The weight's real shape.
        version: The version of the export format.

    Returns:
        A flat shape with one more value, or for version 2 the real shape with one more axis.
    """
    return (*shape, 1) if version == 2 else (math.prod(shape) + 1,)


def has_int16_scales(version: int) -> bool:
    """Say whether an export of this version stores its scales as int16, and not as their bytes."""
    return version < 3


def engine_file_1_fits(config: Mapping[str, Any]) -> bool:
    """Say whether an engine.json of version 1 may be trusted with this config.json.

    That version has no digest of the config. The edit that model cards ask for adds a RoPE scaling
    such as YaRN, so a config that has one is left to transformers.
    """
    return not re.search(r'"(rope_)?type": "(yarn|linear|dynamic)"', json.dumps(config))


# Pickled models.


def upgrade_module_state(state: dict[str, Any]) -> None:
    """Bring the attributes of a pickled mask or quantized layer up to date, in place.

    Args:
        state: The attributes that the module's `__setstate__` was given.
    """
    # Release 3060e90 had only int4 and int8, and stored the number of bits.
    if "bits" in state:
        state["weights"] = f"int{state.pop('bits')}"


def drop_old_quantizer(model: Any) -> None:
    """Remove what loading left in a model of release 3060e90, so that it can be exported again.

    Args:
        model: A transformers model, which is changed in place.
    """
    vars(model).pop("hf_quantizer", None)
    vars(model.config).pop("quantization_config", None)


# Runs, and Calibrator states.


def upgrade_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a run's settings with the keys that earlier versions lack.

    Args:
        settings: The settings as a run's state file of any version stores them.

    Returns:
        A new dict, in which each missing key has the value that those versions implied.
    """
    return {"weighs_tokens": False, "zeros_are_free": False, "also_masked": ()} | settings


def files_in_old_state(state: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, bytes]:
    """Return the files in a Calibrator state from before 0.5.0, which held each as a tensor.

    Args:
        state: A stored state dict.
        prefixes: What the keys of the wanted files start with.

    Returns:
        The contents of each file, by its key. The result is empty for a later state.
    """
    keys = (key for key in state if str(key).startswith(prefixes) and hasattr(state[key], "cpu"))
    return {key: state[key].cpu().numpy().tobytes() for key in keys}


def states_in_old_lightning_checkpoint(checkpoint: Mapping[str, Any]) -> Any:
    """Return each rank's Calibrator state from where release 0.4.0 kept it.

    Args:
        checkpoint: A loaded Lightning checkpoint.

    Returns:
        One state for each rank, or None if the checkpoint has none in that place.
    """
    return checkpoint["callbacks"].get("LightningCallback", {}).get("ranks")
