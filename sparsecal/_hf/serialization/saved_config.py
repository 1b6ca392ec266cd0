"""A loaded model's config, which saves what it takes to load that model again."""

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
    mark_folder,
)

# Where the options go if the model's own code, or another library, has the keys that they need.
_SPARE_KEY = "sparsecal_options"
_MARKS = {
    "auto_map": {"AutoConfig": "configuration_sparsecal.SparsecalConfig"},
    # A false name for the file of weights: without sparsecal, loading fails and prints it.
    WEIGHTS_FILE_KEY: (
        "(this model is sparse: install sparsecal, and load it by AutoModel with trust_remote_code)"
    ),
}
# Of an export's card.
TITLE, TUNED_ROW, SCORES_HEADING = (
    "# An activation-sparse model",
    "weights tuned since",
    "## Scores",
)
_OUTDATED = re.compile(
    rf"^\| {TUNED_ROW} .*?\n|^(?:{SCORES_HEADING}|## How it was chosen)\n.*?(?=^#|\Z)", re.M | re.S
)
_CODE = '''"""Lets transformers load this folder. All the work is done by the sparsecal package."""

try:
    from sparsecal.hf import SparsecalConfig  # noqa: F401
except ImportError as error:
    raise ImportError("this model is sparse, and needs the sparsecal package") from error
'''


def options_in(config: Any) -> dict[str, Any]:
    """What `set_options` stored. docs/formats.md lists the keys."""
    return getattr(config, _SPARE_KEY, None) or config.quantization_config


def update_config_file(folder: Path, **keys: Any) -> None:
    config = json.loads((folder / "config.json").read_bytes()) | keys
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _complete(folder: Path, config: Any) -> None:
    """Add what loading needs, to a folder that the config has just been saved in."""
    update_config_file(folder, **_MARKS)
    (folder / CODE_FILE).write_text(_CODE, "utf-8")
    ours, before = files_of_export(folder), files_in(folder)
    if "README.md" in ours:
        warn(f"the card in {folder} and its scores are of the model that was exported there")
    name, commit = config.name_or_path, getattr(config, "_commit_hash", None)
    if commit or Path(name).is_dir():
        Origin(name, commit).add_tokenizer_and_licence(folder)
    mark_folder(folder, sorted({*ours, *set(files_in(folder)).difference(before)}))


def upload_without_scores(model: Any, folder: Any, *others: Any, **options: Any) -> Any:
    """The last step of `push_to_hub`, which has put the repository's old card in the folder."""
    card = Path(folder, "README.md")
    if card.is_file() and TITLE in (text := card.read_text("utf-8")):
        card.write_text(_OUTDATED.sub("", text), "utf-8")
    return type(model)._upload_modified_files(model, folder, *others, **options)


@cache
def _marked_class(stock: type) -> type:
    """A subclass under the same name, by which transformers' Auto classes look a config up."""

    def save_pretrained(self: Any, save_directory: Any, *others: Any, **options: Any) -> None:
        if hasattr(self, _SPARE_KEY):
            raise InputError(
                "a sparse model cannot be saved if it has code of its own, or weights that "
                "another library has quantised"
            )
        self.quantization_config["version"] = VERSION  # an older pickle's config states its own
        stock.save_pretrained(self, save_directory, *others, **options)  # type: ignore[attr-defined]
        _complete(Path(save_directory), self)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return marked, (stock,), vars(self)

    members = {"save_pretrained": save_pretrained, "__reduce_ex__": reduce, "_stock": stock}
    # transformers would make these anew for a subclass.
    members |= {name: getattr(stock, name) for name in ("__init__", "__eq__", "__module__")}
    return type(stock.__name__, (stock,), members)


def marked(stock: type) -> Any:
    """An empty config of the marked class, for pickle to fill."""
    return object.__new__(_marked_class(stock))


marked.__module__ = upload_without_scores.__module__ = "sparsecal.hf"  # the name that pickle stores


def set_options(config: Any, options: dict[str, Any]) -> None:
    """Change the config in place, since the model's modules share it."""
    is_taken = any(getattr(config, key, None) for key in ("quantization_config", "auto_map"))
    setattr(config, _SPARE_KEY if is_taken else "quantization_config", options)
    stock: type = type(config)
    config.__class__ = _marked_class(vars(stock).get("_stock", stock))


def remove_options(config: Any) -> None:
    config.__class__ = type(config).__base__
    delattr(config, _SPARE_KEY if hasattr(config, _SPARE_KEY) else "quantization_config")
