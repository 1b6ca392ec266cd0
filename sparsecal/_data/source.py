"""Where the text comes from, and what can be refused without reading it."""

import io
from dataclasses import dataclass
from pathlib import Path

from sparsecal._data.formats import PLAIN, SUFFIXES, suffix_of
from sparsecal._errors import InputError, name_some, require

_PACKAGE = Path(__file__).resolve().parents[1]
_IN_WHEEL = _PACKAGE / "_texts"
_TEXTS = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent / "calibration_data" / "texts"
CALIBRATION_TEXT = _TEXTS / "calibration.txt"
SCORING_TEXT = _TEXTS / "scoring.txt"
_BUNDLED = {CALIBRATION_TEXT: "bundled calibration text", SCORING_TEXT: "bundled scoring text"}
_READABLE = f"sparsecal reads {', '.join(SUFFIXES)}, each also as .gz"


@dataclass(frozen=True)
class Source:
    """Files and folders, or one dataset of the datasets library."""

    paths: tuple[Path, ...] = ()
    dataset: str | None = None
    config: str | None = None
    split: str | None = None
    text_column: str | None = None
    encoding: str | None = None  # None is UTF-8, with or without a byte-order mark

    def check(self) -> None:
        """Refuse what is plainly wrong, so that nobody waits for a model to learn of it."""
        if bool(self.paths) == bool(self.dataset):
            raise InputError("give either --data or --dataset" + ", not both" * bool(self.paths))
        if self.encoding and all(path in _BUNDLED for path in self.paths):
            raise InputError("--encoding applies only to files given with --data")
        if self.dataset:
            require("datasets", "datasets")
            return
        if self.config or self.split:
            raise InputError("--dataset-config and --split need --dataset")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not a known text encoding") from None
        suffixes = {suffix_of(path) for path in self.files()}
        if self.text_column and suffixes.isdisjoint(set(SUFFIXES) - set(PLAIN)):
            raise InputError(f"--text-column does not apply to plain text ({self.describe()})")
        if ".parquet" in suffixes:
            require("pyarrow.parquet", "parquet")

    def describe(self) -> str:
        """A short name that is safe to store and share: it holds no absolute path."""
        if not self.dataset:
            return name_some(_BUNDLED.get(p.resolve(), p.resolve().name) for p in self.paths)
        local = Path(self.dataset)
        name = local.resolve().name if local.exists() or local.is_absolute() else self.dataset
        details = ", ".join(filter(None, (self.config, self.split)))
        return f"{name} ({details})" if details else name

    def files(self) -> list[Path]:
        """Each file once, in the order given. A folder may add some of unknown type."""
        files = (file for path in self.paths for file in _expand(path))
        return list({file.resolve(): file for file in files}.values())


def _expand(path: Path) -> list[Path]:
    if path.is_dir():
        inside = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        files = [path / f for f in sorted(inside) if not any(p.startswith(".") for p in f.parts)]
        if not any(suffix_of(file) in SUFFIXES for file in files):
            raise InputError(f"the folder {path} holds no data file: {_READABLE}")
        return files
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file: sampling may read it twice")
    if suffix_of(path) not in SUFFIXES:
        raise InputError(f"{path} is of an unknown type: {_READABLE}")
    return [path]
