"""The migrations: all that is needed only to open what an earlier release stored.

This is also the one module that stored files name. An exported folder imports `SparsecalConfig`
from it, which teaches transformers to load that folder, and today's pickles name no other module.
Earlier pickles name private modules that are gone, and this one answers for those too.
"""

import json
import math
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError
from sparsecal._hub import optional_file
from sparsecal._utils import forwarding

__getattr__ = forwarding(
    __name__,
    {
        "SparsecalConfig": "_hf.serialization.hf_quantizer",
        "Mask": "_masking.mask",
        **dict.fromkeys(
            ["PackedEmbedding", "PackedExperts", "PackedLinear"], "_hf.quantization.packed_layers"
        ),
        **dict.fromkeys(
            ["OwnMasks", "complete_state", "save_guarded"], "_hf.serialization.sparse_model"
        ),
        **dict.fromkeys(
            ["contiguous_state", "experts_forward", "linear_forward"],
            "_hf.acceleration.float_layers",
        ),
        **dict.fromkeys(["inert", "make_inert"], "_model.layer_hook"),
        **dict.fromkeys(["marked", "upload_without_scores"], "_hf.serialization.saved_config"),
        # Of release 97df950.
        "Runtime": "_hf.serialization.sparse_model:OwnMasks",
        "dense_forward": "_hf.acceleration.float_layers:linear_forward",
        **dict.fromkeys(["narrow_state", "widen_state"], "_model.layer_hook:inert"),
        # Of release 3060e90.
        "_Quantizer": "_hf.serialization.hf_quantizer:Quantizer",
        "_QuantizationConfig": "_hf.serialization.hf_quantizer:StoredOptions",
    },
)
_GONE = (
    "_decode _decode.packed _hooks _shipping.auto _shipping.export _shipping.finish _run.manifest"
)
sys.modules.update({f"sparsecal.{name}": sys.modules[__name__] for name in _GONE.split()})


class Manifest:
    """A loaded model of release 3060e90 holds one, and an `Origin`. Nothing reads them."""


Origin = Manifest


# Release 3060e90 gave a loaded model these two as methods, and its pickle no masks.
def convert(model: Any, *arguments: Any, **options: Any) -> Any:
    return type(model)._apply(model, *arguments, **options)


def save_pretrained(model: Any, _plan: Any, _origin: Any, *arguments: Any, **options: Any) -> None:
    if any(type(module).__name__ == "PackedLinear" for module in model.modules()):
        raise InputError("this model has lost its masks, as a copy does: save it with export_hf")
    type(model).save_pretrained(model, *arguments, **options)


# Exported folders.

VERSION_1_FILES = [  # An export of version 1 kept no list of the files that it wrote.
    *("README.md", "generation_config.json", "chat_template.jinja", "merges.txt"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
]
_VERSION_1_PLAN = "sparsecal.json"
_MOST_MANIFEST_BYTES = 1 << 30  # A plan of 30,000 layers with learned biases takes half of this.


def model_type_of(config: Mapping[str, Any]) -> str:
    """Return the model type in an export's config.json. Version 1 kept it under `family`."""
    return config["quantization_config"].get("family", config["model_type"])


def prefetch_version_1_plan(config: Mapping[str, Any], name: str, **hub_options: Any) -> None:
    """Download the plan of a version 1 export, while the user's Hub token is still at hand."""
    if config.get("model_type") == "sparsecal":
        optional_file(name, _VERSION_1_PLAN, **hub_options)


def upgrade_export_options(options: dict[str, Any], weights_file: Path, name: str) -> None:
    """Bring the `quantization_config` of an export up to date, in place.

    Version 1 kept its options and thresholds in sparsecal.json. Its tensors hold no masks, so the
    upgraded options have a `plan`.
    """
    if options["version"] != 1:
        return
    path = weights_file.with_name(_VERSION_1_PLAN)
    snapshots = path.parent.parent  # The Hub's cache has CACHE/REPOSITORY/snapshots/COMMIT/FILE.
    if not path.exists() and snapshots.name == "snapshots":
        optional_file(name, path.name, path.parent.name, cache_dir=snapshots.parents[1])
    try:
        if path.stat().st_size > _MOST_MANIFEST_BYTES:
            raise ValueError(f"it is larger than {_MOST_MANIFEST_BYTES:,} bytes")
        stored = json.loads(path.read_bytes())
        if stored.pop("crc32") != f"{zlib.crc32(json.dumps(stored, sort_keys=True).encode()):08x}":
            raise ValueError("its checksum does not match")
        options |= {key: stored[key] for key in ("plan", "tied", "values", "checksums")}
        options["packed"] = {layer: f"int{bits}" for layer, bits in stored["packed"].items()}
        options |= {"masks": [], "biased": [], "guard": None}
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"the sparsecal.json of {name} is damaged: {error}") from error


def stored_guard_shape(shape: Sequence[int], version: int) -> tuple[int, ...]:
    """Return the guard's shape in a file: it has one more value, or in version 2 one more axis."""
    return (*shape, 1) if version == 2 else (math.prod(shape) + 1,)


def has_int16_scales(version: int) -> bool:
    """Say whether an export of this version stores its scales as int16, and not as their bytes."""
    return version < 3


# Pickled models.


def upgrade_module_state(state: dict[str, Any]) -> None:
    """Bring the attributes of a pickled mask or quantized layer up to date, in place."""
    if "bits" in state:  # Release 3060e90 had only int4 and int8.
        state["weights"] = f"int{state.pop('bits')}"


def drop_old_quantizer(model: Any) -> None:
    """Remove what loading left in a model of release 3060e90, so that it can be exported again."""
    vars(model).pop("hf_quantizer", None)
    vars(model.config).pop("quantization_config", None)


# Runs, and Calibrator states.


def upgrade_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a run's settings with the keys that version 1 lacks."""
    return {"weighs_tokens": False, "also_masked": ()} | settings


def files_in_old_state(state: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, bytes]:
    """Return the files in a Calibrator state from before 0.5.0, which held each as a tensor."""
    keys = (key for key in state if str(key).startswith(prefixes) and hasattr(state[key], "cpu"))
    return {key: state[key].cpu().numpy().tobytes() for key in keys}


def states_in_old_lightning_checkpoint(checkpoint: Mapping[str, Any]) -> Any:
    """Return each rank's Calibrator state from where release 0.4.0 kept it, or None."""
    return checkpoint["callbacks"].get("LightningCallback", {}).get("ranks")
