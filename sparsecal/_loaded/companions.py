"""The files beside a model's weights: its tokenizer's, its processor's and its licence's."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sparsecal._transformers.auto import find_file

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
