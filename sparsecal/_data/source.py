"""Describes where the text comes from, lists its files, and checks it without reading them."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparsecal._data.arrow import is_saved_dataset
from sparsecal._data.formats import (
    ARROW,
    NOT_TEXT,
    PLAIN,
    READABLE,
    SOURCE_CODE,
    SUFFIXES,
    suffix_of,
)
from sparsecal._errors import InputError
from sparsecal._utils import name_some, require

# The bundled texts are inside the package in a wheel, and beside the package in a checkout.
_PACKAGE = Path(__file__).resolve().parents[1]
_IN_WHEEL = _PACKAGE / "_texts"
_TEXTS = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent / "calibration_data" / "texts"
CALIBRATION_TEXT = _TEXTS / "calibration.txt"
SCORING_TEXT = _TEXTS / "scoring.txt"
_BUNDLED = {CALIBRATION_TEXT: "bundled calibration text", SCORING_TEXT: "bundled scoring text"}


@dataclass(frozen=True)
class Source:
    """The files and folders to read, or else one dataset, with the options for reading them.

    Attributes:
        dataset: A Hub id or a folder for the `datasets` library, instead of `paths`.
        config, split: The dataset's configuration, and its split or a slice such as "train[:30]".
        text_column: The columns to read, if the layout is not one that is recognised.
        encoding: The files' encoding. None means UTF-8, with or without a byte-order mark.
        assistant_only: Label only the replies, and leave out all text that has no reply.
        marks_replies: Label only the replies of a chat too, but keep the text that has no reply.
        marks_prompts: End a chat that has no reply with the generation prompt, and label none of
            its tokens.
        template_options: Variables for the chat template. A row's own variables override these.
    """

    paths: tuple[Path, ...] = ()
    dataset: str | None = None
    config: str | None = None
    split: str | None = None
    text_column: str | Sequence[str] | None = None
    encoding: str | None = None
    assistant_only: bool = False
    marks_replies: bool = False
    marks_prompts: bool = False
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def finds_replies(self) -> bool:
        """Say whether the tokens of replies have to be located."""
        return self.assistant_only or self.marks_replies

    @property
    def columns(self) -> tuple[str, ...]:
        """The values of --text-column, as a tuple that is empty if there are none."""
        names = [self.text_column] if isinstance(self.text_column, str) else self.text_column
        return tuple(filter(None, names or ()))

    def check(self) -> None:
        """Check all that can be checked without reading, so that no model is loaded in vain.

        Raises:
            InputError: If options contradict each other, or if a file or a library is missing.
        """
        if bool(self.paths) == bool(self.dataset):
            raise InputError(f"give either --data or --dataset{', not both' if self.paths else ''}")
        if self.encoding and all(path in _BUNDLED for path in self.paths):
            raise InputError("--encoding applies only to files given with --data")
        if self.assistant_only and self.paths and all(path in _BUNDLED for path in self.paths):
            raise InputError("--assistant-only needs chats: give them with --data or --dataset")
        if self.dataset:
            require("datasets", "datasets")
            return
        files = self.files()
        has_dataset = any(path.is_dir() for path in files)
        if self.config or (self.split and not has_dataset):
            raise InputError("--dataset-config and --split need --dataset")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(f"--encoding {self.encoding} is not a known text encoding") from None
        suffixes = set(map(suffix_of, files))
        if has_dataset:
            require("datasets", "datasets")
        elif self.columns and suffixes.isdisjoint(set(SUFFIXES) - set(PLAIN)):
            raise InputError(f"--text-column does not apply to plain text ({self.describe()})")
        if suffixes.intersection(ARROW):
            require("pyarrow.parquet", "parquet")

    def name(self) -> str:
        """Return a short name that is safe to store and publish, as it has no absolute path."""
        if self.dataset:
            # Unlike the methods of `Path`, these two functions never raise an error.
            local = Path(os.path.expanduser(self.dataset))  # noqa: PTH111
            is_local = local.is_absolute() or os.path.exists(local)  # noqa: PTH110
            name = local.resolve().name if is_local else self.dataset
        else:
            name = name_some(_BUNDLED.get(p.resolve(), p.resolve().name) for p in self.paths)
        details = ", ".join(filter(None, (self.config, self.split)))
        name = f"{name} ({details})" if details else name
        # A file's name need not be valid UTF-8.
        return name.encode(errors="replace").decode()

    def describe(self) -> str:
        """Return the description of the data that is stored with a run or its scores."""
        return f"{self.name()}, replies only" if self.assistant_only else self.name()

    def files(self) -> list[Path]:
        """Return each file or saved dataset to read, once and in the order given."""
        return [file for file, is_read in self._list_files() if is_read]

    def unread_files(self) -> list[Path]:
        """Return the files in the folders that are left out because of their type."""
        return [file for file, is_read in self._list_files() if not is_read]

    def _list_files(self) -> list[tuple[Path, bool]]:
        """List each file once, however many paths lead to it, and say whether it is read."""
        try:
            listed = [pair for path in self.paths for pair in _expand(path)]
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        to_read = {file.resolve() for file, is_read in listed if is_read}
        unique = {file.resolve(): file for file, _ in listed}
        return [(file, resolved in to_read) for resolved, file in unique.items()]


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the visible files and the saved datasets under a folder, in sorted order.

    Links are followed. A folder that several links lead to is visited only once.
    """
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    if is_saved_dataset(folder):
        yield folder
        return
    for path in sorted(folder.iterdir()):
        # LLaMA-Factory lists a folder's files in dataset_info.json, which holds no text itself.
        if path.name.startswith(".") or path.name == "dataset_info.json":
            continue
        if path.is_file():
            yield path
        elif path.is_dir():
            yield from _walk(path, visited)
        elif not path.exists():
            raise InputError(f"{path} is a link to {path.readlink()}, which does not exist")


def _expand(path: Path) -> list[tuple[Path, bool]]:
    """List the files that a path stands for, and whether each is read."""
    if path.is_dir():
        files = list(_walk(path, set()))
        data = {file for file in files if file.is_dir() or suffix_of(file) in SUFFIXES}
        code = {file for file in files if suffix_of(file) in SOURCE_CODE}
        # Source code is read only from a folder that is mostly code, such as a repository. In a
        # folder of data, it is more likely to be the script that made the data.
        to_read = data | code if len(code) > len(data) else data
        if not to_read:
            raise InputError(f"the folder {path} holds no data file: {READABLE}")
        return [(file, file in to_read) for file in files]
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file: sampling may read it twice")
    if suffix_of(path) in NOT_TEXT:
        raise InputError(f"{path} is of an unknown type: {READABLE}")
    return [(path, True)]
