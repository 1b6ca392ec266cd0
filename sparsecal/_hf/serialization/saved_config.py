"""Gives a sparse model a config that, whenever it is saved, writes what loading the model needs.

The config holds sparsecal's options, and its class becomes a "marked" subclass of the original one.
That subclass's `save_pretrained` adds the loader's file, the tokenizer and the licence. This module
also keeps `push_to_hub` from leaving an earlier export's scores on a model card.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError, warn
from sparsecal._hf.checkpoints.origin import Origin
from sparsecal._model.transformers_facts import WEIGHTS_FILE_KEY
from sparsecal._run.export_manifest import (
    CODE_FILE,
    VERSION,
    files_in,
    files_of_export,
    write_manifest,
)

# The options go under this key if the model's remote code or another library's quantization uses
# `auto_map` or `quantization_config`. Such a model runs, but cannot be saved.
_FALLBACK_KEY = "sparsecal_options"
# These entries of config.json send loaders to sparsecal, or stop them.
_LOADER_ENTRIES = {
    "auto_map": {"AutoConfig": "configuration_sparsecal.SparsecalConfig"},
    # This is a false name for the file of weights. Without sparsecal, loading fails and prints it.
    WEIGHTS_FILE_KEY: (
        "(this model is sparse: install sparsecal, and load it by AutoModel with trust_remote_code)"
    ),
}
# An export's model card has these texts, by which `upload_without_scores` finds its parts.
TITLE = "# An activation-sparse model"
TUNED_ROW = "weights tuned since"
SCORES_HEADING = "## Scores"
# This matches the table row and the two sections of a card that hold only for the exported weights.
_OUTDATED = re.compile(
    rf"^\| {TUNED_ROW} .*?\n|^(?:{SCORES_HEADING}|## How it was chosen)\n.*?(?=^#|\Z)", re.M | re.S
)
# This is the contents of `CODE_FILE`, which `auto_map` makes transformers import.
_CODE = '''"""Lets transformers load this folder. All the work is done by the sparsecal package."""

try:
    from sparsecal.hf import SparsecalConfig  # noqa: F401
except ImportError as error:
    raise ImportError("this model is sparse, and needs the sparsecal package") from error
'''


def options_in(config: Any) -> dict[str, Any]:
    """Return sparsecal's options in a config.

    Args:
        config: The config of a sparse model.

    Returns:
        The very dict that `set_options` stored, and no copy. docs/formats.md lists its keys.
    """
    return getattr(config, _FALLBACK_KEY, None) or config.quantization_config


def update_config_file(folder: Path, **keys: Any) -> None:
    """Add or replace top-level entries of a saved config.

    Args:
        folder: The folder that holds config.json.
        **keys: The entries.
    """
    config = json.loads((folder / "config.json").read_bytes()) | keys
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _complete_folder(folder: Path, config: Any) -> None:
    """Add what loading needs to a folder in which the config has just been saved."""
    update_config_file(folder, **_LOADER_ENTRIES)
    (folder / CODE_FILE).write_text(_CODE, "utf-8")
    exported, existing = files_of_export(folder), files_in(folder)
    if "README.md" in exported:
        warn(f"the card in {folder} and its scores are of the model that was exported there")
    name, commit = config.name_or_path, getattr(config, "_commit_hash", None)
    if commit or Path(name).is_dir():
        Origin(name, commit).add_tokenizer_and_licence(folder)
    added = set(files_in(folder)).difference(existing)
    write_manifest(folder, sorted({*exported, *added}))


def upload_without_scores(model: Any, folder: Any, *args: Any, **kwargs: Any) -> Any:
    """Remove an earlier export's scores from the model card in a folder, and upload the folder.

    This replaces `_upload_modified_files`, the last step of `push_to_hub`. By then transformers has
    put the repository's old card into the folder.
    """
    card = Path(folder, "README.md")
    if card.is_file() and TITLE in (text := card.read_text("utf-8")):
        card.write_text(_OUTDATED.sub("", text), "utf-8")
    return type(model)._upload_modified_files(model, folder, *args, **kwargs)


@cache
def _marked_class(stock: Any) -> type:
    """Subclass a config class under the same name, by which the Auto classes look a config up."""

    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(self, _FALLBACK_KEY):
            raise InputError(
                "a sparse model cannot be saved if it has code of its own, or weights that "
                "another library has quantised"
            )
        # The config of an older pickle states an older version, but is saved in the current format.
        self.quantization_config["version"] = VERSION
        stock.save_pretrained(self, save_directory, *args, **kwargs)
        _complete_folder(Path(save_directory), self)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        # pickle cannot find the subclass by its name, so it stores the original class.
        return marked, (stock,), vars(self)

    members = {"save_pretrained": save_pretrained, "__reduce_ex__": reduce, "_stock": stock}
    # transformers would generate these anew for a subclass.
    members |= {name: getattr(stock, name) for name in ("__init__", "__eq__", "__module__")}
    return type(stock.__name__, (stock,), members)


def marked(stock: type) -> Any:
    """Return an empty config of the marked subclass of `stock`, for pickle to fill."""
    return object.__new__(_marked_class(stock))


# Pickles refer to these functions by a module path that never changes.
marked.__module__ = upload_without_scores.__module__ = "sparsecal.hf"


def set_options(config: Any, options: dict[str, Any]) -> None:
    """Store sparsecal's options in a config and mark it, in place, since the modules share it."""
    is_taken = any(getattr(config, key, None) for key in ("quantization_config", "auto_map"))
    setattr(config, _FALLBACK_KEY if is_taken else "quantization_config", options)
    cls: type = type(config)
    config.__class__ = _marked_class(vars(cls).get("_stock", cls))


def remove_options(config: Any) -> None:
    """Undo `set_options`."""
    config.__class__ = type(config).__base__
    delattr(config, _FALLBACK_KEY if hasattr(config, _FALLBACK_KEY) else "quantization_config")
