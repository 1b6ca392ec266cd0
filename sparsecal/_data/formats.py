"""One streaming reader per format. Each yields records, and holds one at a time."""

import csv
import gzip
import json
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import ijson

from sparsecal._errors import InputError, name_some, require

PLAIN = (".txt", ".md", ".raw")
SUFFIXES = (*PLAIN, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_RECORD = 16_000_000  # characters
MAX_DEPTH = 100  # of brackets in a .json file
MAX_TITLE = 20  # lines above a table's header
NO_DELIMITER = "\0"  # with one column, a comma is part of the text
READ_SIZE = 1 << 16

Record = tuple[str, Any]  # where it stands, for messages; a string or a mapping of columns


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_plain(path: Path, encoding: str | None) -> Iterator[str]:
    """A text file in parts, whatever the length of its lines."""
    with _open(path, "rt", encoding) as file:
        while part := file.read(READ_SIZE):
            if part.count("\0") > 1 + len(part) // 8:  # UTF-16 can pass for UTF-8
                raise InputError(
                    f"{path} is full of NUL characters: if it is text, give --encoding"
                )
            yield part


def read_records(path: Path, encoding: str | None, column: str | None) -> Iterator[Record]:
    suffix = suffix_of(path)
    with _open(path, "rb" if suffix == ".parquet" else "rt", encoding) as file:
        if suffix == ".parquet":
            yield from _parquet(file, path, column)
        elif suffix in (".csv", ".tsv"):
            yield from _table(file, path, column)
        elif suffix == ".json":
            yield from _json(file, path)
        else:
            yield from _json_lines(file, path)


def read_dataset(
    name: str, config: str | None, split: str | None, column: str | None
) -> Iterator[Record]:
    datasets = require("datasets", "datasets")
    try:
        if any(Path(name, mark).exists() for mark in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config, streaming=True)
        splits = loaded if isinstance(loaded, dict) else {"train": loaded}
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(f"{name} has no split {split!r}: --split takes {name_some(splits)}")
        rows = splits[split]
        if rows.column_names:  # so that no image or sound is decoded
            rows = rows.select_columns([find_column(rows.column_names, column, name)])
        for number, row in enumerate(rows, 1):
            yield f"{name}, row {number}", row
    except InputError:
        raise
    except Exception as error:  # datasets passes on those of every loader and file system
        raise InputError(f"cannot read the dataset {name}: {one_line(error)}") from error


def find_column(names: Collection[str], wanted: str | None, where: str) -> str:
    found = _matches(names, wanted)
    if len(found) == 1:
        return found[0]
    problem = "more than one" if found else "no"
    sought = repr(wanted) if wanted else "'text' or 'messages'"
    has = name_some((repr(name[:40]) for name in names), most=8) or "none"
    raise InputError(f"{where}: {problem} {sought} column (it has {has}); see --text-column")


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _matches(names: Collection[str], wanted: str | None) -> list[str]:
    """The names that spell the wanted column: exactly, or else in any letter case."""
    for target in [wanted] if wanted else ["text", "messages"]:
        exact = [name for name in names if name == target]
        if found := exact or [n for n in names if n.strip().casefold() == target.casefold()]:
            return found
    return []


@contextmanager
def _open(path: Path, mode: str, encoding: str | None) -> Iterator[IO[Any]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    utf8 = (encoding or "utf8").lower() in ("utf8", "utf-8", "utf_8")
    codec = None if "b" in mode else "utf-8-sig" if utf8 else encoding
    try:
        with opener(path, mode, encoding=codec) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text:"
            " name its encoding with --encoding, such as cp1252 or utf-16"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from error


def _too_long(where: str) -> InputError:
    return InputError(f"{where}: a record is longer than the limit of {MAX_RECORD:,} characters")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(f"{path}, line {number}")
        yield line


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", None) or one_line(error)  # .msg has no line of its own
        raise InputError(f"{where}: not valid JSON ({reason})") from error


def _json_lines(file: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(_lines(file, path), 1):
        if not line.isspace():
            where = f"{path}, line {number}"
            if line.strip() in ("[", "{"):
                raise InputError(f"{where}: a record spans several lines, so name the file .json")
            yield where, parse_json(line, where)


def _json_events(file: IO[str], path: Path) -> Iterator[tuple[int, int, str, Any]]:
    """The parser's events, each with its line and the count of characters read so far."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    line, read, last_event = 1, 0, 0
    while True:
        part = file.readline(READ_SIZE)
        try:
            if part:
                parser.send(part.encode())
            elif read:
                parser.close()
        # ijson raises the last two for half a surrogate pair and for thousands of digits.
        except (ijson.JSONError, ValueError, SystemError) as error:
            reason = str(error.__cause__ or error).partition("\n")[0]
            raise InputError(f"{path}, line {line}: not valid JSON ({reason})") from error
        read += len(part)
        last_event = read if events else last_event
        if read - last_event > MAX_RECORD:  # inside one endless string
            raise _too_long(f"{path}, line {line}")
        yield from ((line, read, event, value) for event, value in events)
        if not part:
            return
        events.clear()
        line += part.endswith("\n")


def _json(file: IO[str], path: Path) -> Iterator[Record]:
    """The items of an array, or objects one after another, as `Dataset.to_json` writes them."""
    depth, builder = 0, None
    for line, read, event, value in _json_events(file, path):
        depth += event.startswith("start") - event.startswith("end")
        if builder is None:
            if (event, depth) in (("start_array", 1), ("end_array", 0)):
                continue
            builder, where, start = ijson.ObjectBuilder(), f"{path}, line {line}", read
            outside = depth - event.startswith("start")
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: nested deeper than the limit of {MAX_DEPTH} levels")
        if read - start > MAX_RECORD:
            raise _too_long(where)
        builder.event(event, value)
        if depth == outside:
            yield where, builder.value
            builder = None


def _header(lines: list[str], delimiters: str, column: str | None) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Rows of one cell above it are titles."""
    lone: tuple[int, str, list[str]] = (1, NO_DELIMITER, [])
    for number, line in enumerate(lines, 1):
        rows = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in delimiters}
        for delimiter, names in rows.items():
            if len(names) > 1 and _matches(names, column):
                return number, delimiter, names
        cells = max(([cell for cell in row if cell.strip()] for row in rows.values()), key=len)
        if cells and _matches(lone[2], column):
            break  # no wider header follows, so that was not a title: the table has one column
        if len(cells) > 1:
            return number, NO_DELIMITER, cells  # for the message that lists them
        if cells and (not lone[2] or _matches(cells, column)):
            lone = number, NO_DELIMITER, cells
    return lone


def _table(file: IO[str], path: Path, column: str | None) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines: Iterator[str] = _lines(file, path)
    head = list(islice(lines, MAX_TITLE + 1))
    top, delimiter, header = _header(
        head, "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|", column
    )
    lines = chain(head[top:], lines)
    name = find_column(header, column, f"{path}, line {top}")
    index, where = header.index(name), f"{path}, line {top + 1}"
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            if row != header and any(map(str.strip, row)):
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the header has {len(header)} cells and this row {len(row)}")
                yield where, {name: row[index]}
            where = f"{path}, line {top + rows.line_num + 1}"
    except csv.Error as error:
        raise InputError(
            f"{where}: {one_line(error)}; a cell that holds a delimiter, a quote or a line break"
            " needs quotes around it, and its own quotes doubled"
        ) from error


def _parquet(file: IO[bytes], path: Path, column: str | None) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "parquet")
    try:
        # By default, a whole row group is read at once.
        table = parquet.ParquetFile(file, buffer_size=READ_SIZE, pre_buffer=False)
        name = find_column(table.schema_arrow.names, column, str(path))
        batches = table.iter_batches(batch_size=64, columns=[name], use_threads=False)
        for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except require("pyarrow", "parquet").ArrowException as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from error
