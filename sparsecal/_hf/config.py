"""A loaded model's config, which saves what it takes to load that model again."""

import json
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sparsecal._errors import InputError, warn
from sparsecal._hf.auto import find_file
from sparsecal._model.transformers import WEIGHTS_FILE_KEY
from sparsecal._run.exports import CODE_FILE, VERSION, files_in, files_of_export, mark_folder

# Where the options go if the model's own code, or another library, has the keys that they need.
_SPARE_KEY = "sparsecal_options"
_MARKS = {
    "auto_map": {"AutoConfig": "configuration_sparsecal.SparsecalConfig"},
    # A false name for the file of weights: without sparsecal, loading fails and prints it.
    WEIGHTS_FILE_KEY: (
        "(this model is sparse: install sparsecal, and load it by AutoModel with trust_remote_code)"
    ),
}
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


def _complete(folder: Path, source: str) -> None:
    """Add what loading needs, to a folder that the config has just been saved in."""
    update_config_file(folder, **_MARKS)
    (folder / CODE_FILE).write_text(_CODE, "utf-8")
    ours, before = files_of_export(folder), files_in(folder)
    if "README.md" in ours:
        warn(f"the card in {folder} and its scores are of the model that was exported there")
    add_companions(source, folder, local_files_only=True)
    mark_folder(folder, sorted({*ours, *set(files_in(folder)).difference(before)}))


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
        _complete(Path(save_directory), self.name_or_path)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return marked, (stock,), vars(self)

    members = {"save_pretrained": save_pretrained, "__reduce_ex__": reduce, "_stock": stock}
    # transformers would make these anew for a subclass.
    members |= {name: getattr(stock, name) for name in ("__init__", "__eq__", "__module__")}
    return type(stock.__name__, (stock,), members)


def marked(stock: type) -> Any:
    """An empty config of the marked class, for pickle to fill."""
    return object.__new__(_marked_class(stock))


marked.__module__ = "sparsecal.hf"  # the name that pickle stores


def set_options(config: Any, options: dict[str, Any]) -> None:
    """Change the config in place, since the model's modules share it."""
    is_taken = any(getattr(config, key, None) for key in ("quantization_config", "auto_map"))
    setattr(config, _SPARE_KEY if is_taken else "quantization_config", options)
    stock: type = type(config)
    config.__class__ = _marked_class(vars(stock).get("_stock", stock))


def remove_options(config: Any) -> None:
    config.__class__ = type(config).__base__
    delattr(config, _SPARE_KEY if hasattr(config, _SPARE_KEY) else "quantization_config")


_LICENCE_FILES = (
    *(name + end for name in ("LICENSE", "LICENCE", "NOTICE") for end in ("", ".txt", ".md")),
    "COPYING",
    "USE_POLICY.md",
)
_PROCESSOR_FILES = (
    *(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre")),
    "chat_template.json",
    "chat_template.jinja",
    "normalizer.json",
)


def add_companions(source: str, folder: Path, **hub_options: Any) -> None:
    """Take those of the checkpoint `source` that the folder lacks. Nothing is replaced."""
    if not source:
        return
    if not any(folder.glob("tokenizer*.json")):
        _add_tokenizer(source, folder, hub_options)
    for name in _LICENCE_FILES + _PROCESSOR_FILES:
        # Without a processor, a chat template is the tokenizer's, which may have none on purpose.
        is_wanted = not name.startswith("chat") or any(folder.glob("*processor_config.json"))
        if is_wanted and (path := find_file(source, name, **hub_options)):
            _add(Path(path), folder)


def _add_tokenizer(source: str, folder: Path, hub_options: dict[str, Any]) -> None:
    from transformers import AutoTokenizer

    with suppress(OSError, ValueError, TypeError), TemporaryDirectory() as scratch:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub_options)
        # Where it finds no files, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) > len(tokenizer.all_special_ids):
            tokenizer.save_pretrained(scratch)
            for path in Path(scratch).iterdir():
                _add(path, folder)


def _add(path: Path, folder: Path) -> None:
    if not (folder / path.name).exists():
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
