"""Streams the rows of Parquet files, Arrow files, and datasets of the `datasets` library."""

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

# Parquet is read in batches of this many rows, so that memory stays small even for long documents.
_PARQUET_BATCH_ROWS = 64


def is_saved_dataset(folder: Path) -> bool:
    """Say whether a folder was written by `save_to_disk` of the `datasets` library."""
    is_split = all((folder / name).is_file() for name in ("state.json", "dataset_info.json"))
    return is_split or (folder / "dataset_dict.json").is_file()


def read_file(path: Path, wanted: tuple[str, ...]) -> Iterator[Entry]:
    """Yield the rows of a Parquet or Arrow file. `wanted` has the columns that the user named."""
    pyarrow = require("pyarrow", "parquet")
    read = _parquet_rows if suffix_of(path) == ".parquet" else _ipc_rows
    with open_file(path, "rb") as file:
        try:
            for number, row in enumerate(read(file, wanted, str(path)), 1):
                yield f"{path}, row {number}", row
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {path}: {one_line(error)}") from error


def read_dataset(
    name: str, config: str | None, split: str | None, wanted: tuple[str, ...]
) -> Iterator[Entry]:
    """Yield the rows of a dataset, without downloading all of it.

    Args:
        name: A Hub id or a local folder.
        config: The dataset's configuration, if it has several.
        split: A split or a slice such as "train[:30]". By default, the only split, or "train".
        wanted: The columns that the user named, if any.
    """
    datasets = require("datasets", "datasets")
    # A `Path` would normalize the name, but a Hub id must stay as it is written.
    name = os.path.expanduser(name)  # noqa: PTH111
    try:
        if is_saved_dataset(Path(name)):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config, streaming=True)
        splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        for rows, start, stop in _parse_split(splits, split, name):
            # Only the useful columns are read, so that no image or audio is decoded.
            if names := rows.column_names or []:
                rows = rows.select_columns(_columns_to_read(names, wanted, name))
            records = islice(_as_records(rows.with_format(None), names), start, stop)
            for number, record in enumerate(records, start + 1):
                yield f"{name}, row {number}", record
    except InputError:
        raise
    except Exception as error:
        # The library passes on the errors of every loader and file system that it uses.
        raise InputError(f"cannot read the dataset {name}: {one_line(error)}") from error


def _parse_split(splits: dict[str, Any], spec: str, name: str) -> list[tuple[Any, int, int | None]]:
    """Return (dataset, start, stop) for each term of a split such as `train[:30]+test[-5%:]`."""
    if spec in splits:
        return [(splits[spec], 0, None)]
    named = [re.split(r"[\[(]", term)[0].strip() for term in spec.split("+")]
    if unknown := [split for split in named if split not in splits]:
        raise InputError(f"{name} has no split {unknown[0]!r}: --split takes {name_some(splits)}")
    # Finding a stream's length means reading all of it. Only percentages and negative bounds need
    # the length.
    needs_length = "%" in spec or "-" in spec
    lengths = {split: _length(splits[split]) if needs_length else sys.maxsize for split in named}
    try:
        instruction = require("datasets", "datasets").ReadInstruction.from_spec(spec.strip())
    except ValueError as error:
        raise InputError(f"--split takes a slice such as train[:30], not {spec!r}") from error
    terms = instruction.to_absolute(lengths)
    return [(splits[term.splitname], term.from_, term.to) for term in terms]


def _length(rows: Any) -> int:
    return len(rows) if hasattr(rows, "__len__") else sum(1 for _ in rows.with_format("arrow"))


def _parquet_rows(file: IO[bytes], wanted: tuple[str, ...], where: str) -> Iterator[dict[str, Any]]:
    parquet = require("pyarrow.parquet", "parquet")
    # Without these options, pyarrow would read a whole row group into memory at once.
    table = parquet.ParquetFile(file, buffer_size=READ_SIZE, pre_buffer=False)
    names = table.schema_arrow.names
    columns = _columns_to_read(names, wanted, where)
    batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
    return _as_records((row for batch in batches for row in batch.to_pylist()), names)


def _ipc_rows(file: IO[bytes], wanted: tuple[str, ...], where: str) -> Iterator[dict[str, Any]]:
    # Arrow's file format is its stream format after a header of 8 bytes.
    if not file.read(8).startswith(b"ARROW1"):
        file.seek(0)
    stream = require("pyarrow.ipc", "parquet").open_stream(file)
    names = stream.schema.names
    columns = _columns_to_read(names, wanted, where)
    rows = (row for batch in stream for row in batch.select(columns).to_pylist())
    return _as_records(rows, names)


def _columns_to_read(names: Collection[str], wanted: tuple[str, ...], where: str) -> list[str]:
    """Return the columns that the user named or that a known layout uses. There must be one."""
    if columns := find_columns(names, wanted, where):
        return list(dict.fromkeys(columns.values()))
    raise missing_column(names, wanted, where)


def _as_records(rows: Iterable[dict[str, Any]], names: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yield the rows as JSON would hold them, with `...` for each column that was not read."""
    unread = dict.fromkeys(names, ...)
    for row in rows:
        yield unread | {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Remove the null keys that Arrow adds to an object because others in its column have them."""
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
