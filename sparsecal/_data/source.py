"""Where the text comes from, and what can be refused without reading it."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparsecal._data.arrow import is_saved_dataset
from sparsecal._data.formats import (
    ARROW,
    NO_TEXT,
    PLAIN,
    READABLE,
    SOURCE_CODE,
    SUFFIXES,
    suffix_of,
)
from sparsecal._errors import InputError
from sparsecal._utils import name_some, require

_PACKAGE = Path(__file__).resolve().parents[1]
_IN_WHEEL = _PACKAGE / "_texts"
_TEXTS = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent / "calibration_data" / "texts"
CALIBRATION_TEXT = _TEXTS / "calibration.txt"
SCORING_TEXT = _TEXTS / "scoring.txt"
_BUNDLED = {CALIBRATION_TEXT: "bundled calibration text", SCORING_TEXT: "bundled scoring text"}


@dataclass(frozen=True)
class Source:
    """Files and folders, or one dataset of the datasets library."""

    paths: tuple[Path, ...] = ()
    dataset: str | None = None
    config: str | None = None
    split: str | None = None
    text_column: str | Sequence[str] | None = None
    encoding: str | None = None  # None is UTF-8, with or without a byte-order mark
    assistant_only: bool = False  # only the replies are scored
    marks_replies: bool = False  # in the same way, but text that has no reply is kept too
    marks_prompts: bool = False  # a chat with no reply ends in the prompt for one, and has no label
    template_options: dict[str, Any] = field(default_factory=dict)  # a row's own come first

    @property
    def finds_replies(self) -> bool:
        return self.assistant_only or self.marks_replies

    @property
    def columns(self) -> tuple[str, ...]:
        """Each --text-column that was given."""
        given = [self.text_column] if isinstance(self.text_column, str) else self.text_column
        return tuple(filter(None, given or ()))

    def check(self) -> None:
        """Refuse what is plainly wrong, so that nobody waits for a model to learn of it."""
        if bool(self.paths) == bool(self.dataset):
            raise InputError("give either --data or --dataset" + ", not both" * bool(self.paths))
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
        """A short name that is safe to store and share: it holds no absolute path."""
        if self.dataset:
            local = Path(os.path.expanduser(self.dataset))  # noqa: PTH111 (never raises)
            is_local = local.is_absolute() or os.path.exists(local)  # noqa: PTH110 (never raises)
            name = local.resolve().name if is_local else self.dataset
        else:
            name = name_some(_BUNDLED.get(p.resolve(), p.resolve().name) for p in self.paths)
        details = ", ".join(filter(None, (self.config, self.split)))
        name = f"{name} ({details})" if details else name
        return name.encode(errors="replace").decode()  # a file's name need not be UTF-8

    def describe(self) -> str:
        """What is stored with a run or its scores."""
        return f"{self.name()}, replies only" if self.assistant_only else self.name()

    def files(self) -> list[Path]:
        """Return each file or saved dataset to read, once and in the order given."""
        return [file for file, is_read in self._found() if is_read]

    def unread_files(self) -> list[Path]:
        """Return the files of unknown type in the folders."""
        return [file for file, is_read in self._found() if not is_read]

    def _found(self) -> list[tuple[Path, bool]]:
        try:
            found = [pair for path in self.paths for pair in _expand(path)]
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        read = {file.resolve() for file, is_read in found if is_read}
        once = {file.resolve(): file for file, _ in found}
        return [(file, place in read) for place, file in once.items()]


def _inside(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Links are followed, and a folder that several lead to is read once."""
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
            yield from _inside(path, visited)
        elif not path.exists():
            raise InputError(f"{path} is a link to {path.readlink()}, which does not exist")


def _expand(path: Path) -> list[tuple[Path, bool]]:
    """List the files that a path stands for, and whether each is read."""
    if path.is_dir():
        files = list(_inside(path, set()))
        data = {file for file in files if file.is_dir() or suffix_of(file) in SUFFIXES}
        code = {file for file in files if suffix_of(file) in SOURCE_CODE}
        # The script that made a dataset is no part of it, but a repository is mostly its code.
        read = data | code if len(code) > len(data) else data
        if not read:
            raise InputError(f"the folder {path} holds no data file: {READABLE}")
        return [(file, file in read) for file in files]
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file: sampling may read it twice")
    if suffix_of(path) in NO_TEXT:
        raise InputError(f"{path} is of an unknown type: {READABLE}")
    return [(path, True)]
