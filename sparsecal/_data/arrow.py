"""Streaming readers for what Apache Arrow holds: Parquet, Arrow files and datasets."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from sparsecal._data.columns import find_columns, missing_column
from sparsecal._data.formats import READ_SIZE, Entry, open_file, suffix_of
from sparsecal._errors import InputError
from sparsecal._utils import name_some, one_line, require

_ROWS_AT_ONCE = 64


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` of the datasets library wrote this folder."""
    is_split = all((folder / name).is_file() for name in ("state.json", "dataset_info.json"))
    return is_split or (folder / "dataset_dict.json").is_file()


def read_file(path: Path, wanted: tuple[str, ...]) -> Iterator[Entry]:
    pyarrow = require("pyarrow", "parquet")
    read = _parquet if suffix_of(path) == ".parquet" else _ipc
    with open_file(path, "rb") as file:
        try:
            for number, row in enumerate(read(file, wanted, str(path)), 1):
                yield f"{path}, row {number}", row
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {path}: {one_line(error)}") from error


def read_dataset(
    name: str, config: str | None, split: str | None, wanted: tuple[str, ...]
) -> Iterator[Entry]:
    datasets = require("datasets", "datasets")
    name = os.path.expanduser(name)  # noqa: PTH111 (a Hub id must stay as it is written)
    try:
        if is_saved_dataset(Path(name)):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config, streaming=True)
        splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        for rows, start, stop in _slices(splits, split, name):
            names = rows.column_names or []
            if names:  # so that no image or sound is decoded
                rows = rows.select_columns(_worth_reading(names, wanted, name))
            chosen = islice(_filled(rows.with_format(None), names), start, stop)
            for number, row in enumerate(chosen, start + 1):
                yield f"{name}, row {number}", row
    except InputError:
        raise
    except Exception as error:  # datasets passes on those of every loader and file system
        raise InputError(f"cannot read the dataset {name}: {one_line(error)}") from error


def _slices(splits: dict[str, Any], spec: str, name: str) -> list[tuple[Any, int, int | None]]:
    """The rows, start and stop of each term of a --split such as `train[:30]+test[-5%:]`."""
    if spec in splits:
        return [(splits[spec], 0, None)]
    named = [re.split(r"[\[(]", term)[0].strip() for term in spec.split("+")]
    if unknown := [split for split in named if split not in splits]:
        raise InputError(f"{name} has no split {unknown[0]!r}: --split takes {name_some(splits)}")
    # A stream's length costs a pass over it, and only percentages and negative bounds need it.
    needs_length = "%" in spec or "-" in spec
    lengths = {split: _length(splits[split]) if needs_length else sys.maxsize for split in named}
    try:
        instruction = require("datasets", "datasets").ReadInstruction.from_spec(spec.strip())
    except ValueError as error:
        raise InputError(f"--split takes a slice such as train[:30], not {spec!r}") from error
    return [(splits[t.splitname], t.from_, t.to) for t in instruction.to_absolute(lengths)]


def _length(rows: Any) -> int:
    return len(rows) if hasattr(rows, "__len__") else sum(1 for _ in rows.with_format("arrow"))


def _parquet(file: IO[bytes], wanted: tuple[str, ...], where: str) -> Iterator[dict[str, Any]]:
    parquet = require("pyarrow.parquet", "parquet")
    # By default, a whole row group is read at once.
    table = parquet.ParquetFile(file, buffer_size=READ_SIZE, pre_buffer=False)
    names = table.schema_arrow.names
    chosen = _worth_reading(names, wanted, where)
    batches = table.iter_batches(_ROWS_AT_ONCE, columns=chosen, use_threads=False)
    return _filled((row for batch in batches for row in batch.to_pylist()), names)


def _ipc(file: IO[bytes], wanted: tuple[str, ...], where: str) -> Iterator[dict[str, Any]]:
    if file.read(6) == b"ARROW1":  # the file format is the stream format behind 8 bytes
        file.read(2)
    else:
        file.seek(0)
    stream = require("pyarrow.ipc", "parquet").open_stream(file)
    names = stream.schema.names
    chosen = _worth_reading(names, wanted, where)
    return _filled((row for batch in stream for row in batch.select(chosen).to_pylist()), names)


def _worth_reading(names: Collection[str], wanted: tuple[str, ...], where: str) -> list[str]:
    if found := find_columns(names, wanted, where):
        return list(dict.fromkeys(found.values()))
    raise missing_column(names, wanted, where)


def _filled(rows: Iterable[dict[str, Any]], names: Collection[str]) -> Iterator[dict[str, Any]]:
    """The rows as JSON would hold them, with `...` for the columns that were not read."""
    unread = dict.fromkeys(names, ...)
    for row in rows:
        yield unread | {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
