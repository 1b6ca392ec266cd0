"""One streaming reader for each format of text file, frames and printed arrays included."""

import ast
import csv
import gzip
import importlib
import json
import re
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from sparsecal._data.columns import REPLY_MASKS, find_columns, is_known, is_readable, missing_column
from sparsecal._errors import InputError
from sparsecal._utils import one_line

PLAIN = (".txt", ".md", ".raw")
ARROW = (".parquet", ".arrow")
SUFFIXES = (*PLAIN, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", *ARROW)
SOURCE_CODE = (
    *(".c", ".cc", ".cpp", ".cs", ".css", ".cu", ".go", ".h", ".hpp", ".java", ".js", ".jsx"),
    *(".kt", ".lua", ".php", ".py", ".r", ".rb", ".rs", ".scala", ".sh", ".sql", ".swift"),
    *(".ts", ".tsx"),
)
NO_TEXT = (
    ".doc",
    ".docx",
    ".epub",
    ".ods",
    ".odt",
    ".pdf",
    ".pkl",
    ".tar",
    ".xls",
    ".xlsx",
    ".zip",
)
COMPRESSED = (".gz", ".zst", ".zstd")
READABLE = f"sparsecal reads text, source code and {', '.join(SUFFIXES)}, each also as .gz or .zst"
MAX_RECORD = 16_000_000  # characters
MAX_TITLE = 20  # lines above a table's header
NO_DELIMITER = "\0"  # with one column, a comma is part of the text
READ_SIZE = 1 << 16

Entry = tuple[str, Any]  # where it stands, for messages; a string or a mapping of columns

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_AS_LINES = ". If it is a whole frame, save that with orient='records'"
_NOT_SPACE = re.compile(r"\S")


def suffix_of(path: Path) -> str:
    """The suffix that names the format, under that of any compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name).suffix.lower()


def read_plain(path: Path, encoding: str | None) -> Iterator[str]:
    """A text file in parts, whatever the length of its lines."""
    with open_file(path, "rt", encoding) as file:
        while part := file.read(READ_SIZE):
            if part.count("\0") > 1 + len(part) // 8:  # UTF-16 read as UTF-8 looks so
                raise InputError(
                    f"{path} is full of NUL characters: if it is text, give --encoding"
                )
            yield part


def read_records(path: Path, encoding: str | None, wanted: tuple[str, ...]) -> Iterator[Entry]:
    suffix = suffix_of(path)
    with open_file(path, "rt", encoding) as file:
        if suffix in (".csv", ".tsv"):
            yield from _table(file, path, wanted)
            return
        records = _JsonFile(file, path).records() if suffix == ".json" else _json_lines(file, path)
        head = list(islice(records, 2))
        if len(head) == 1 and (rows := rows_of_frame(head[0][1], wanted)) is not None:
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield from chain(head, records)


@contextmanager
def open_file(path: Path, mode: str, encoding: str | None = None) -> Iterator[IO[Any]]:
    """The file, decompressed. Any failure to read it becomes an InputError."""
    opener: Any = open
    damage: type[Exception] = zlib.error
    if path.suffix.lower() == ".gz":
        opener = gzip.open
    elif path.suffix.lower() in COMPRESSED:
        zstd = importlib.import_module(_ZSTD)
        opener, damage = zstd.open, zstd.ZstdError
    utf8 = (encoding or "utf8").lower() in ("utf8", "utf-8", "utf_8")
    codec = None if "b" in mode else "utf-8-sig" if utf8 else encoding
    try:
        with opener(path, mode, encoding=codec) as file:
            yield file
    except UnicodeError as error:
        if suffix_of(path) not in (*SUFFIXES, *SOURCE_CODE):
            raise InputError(
                f"{path} is of an unknown type, and is not {encoding or 'UTF-8'} text: {READABLE}"
            ) from error
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text:"
            " name its encoding with --encoding, such as cp1252 or utf-16"
        ) from error
    except (OSError, EOFError, damage) as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from error


def _too_long(where: str, advice: str = "") -> InputError:
    limit = f"the limit of {MAX_RECORD:,} characters"
    return InputError(f"{where}: a record is longer than {limit}{advice}")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(f"{path}, line {number}")
        yield line


def _not_json(where: str, error: Exception) -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        reason = one_line(error)
    elif "\0" in error.doc[:4]:
        reason = "it is full of NUL characters: if it is text, give --encoding"
    else:
        place = error.doc[error.pos : error.pos + 30].strip()
        reason = f"{error.msg.removesuffix(' at')} at {repr(place) if place else 'the end'}"
    return InputError(f"{where}: not valid JSON ({reason})")


def _json_lines(file: IO[str], path: Path) -> Iterator[Entry]:
    for number, line in enumerate(_lines(file, path), 1):
        line = line.removeprefix("\ufeff")  # files that were joined keep their byte-order marks
        if line and not line.isspace():
            where = f"{path}, line {number}"
            if line.strip() in ("[", "{"):
                raise InputError(f"{where}: a record spans several lines, so name the file .json")
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(where, error) from error
            yield where, record


class _JsonFile:
    """Walks a .json file's outer array, and leaves each item to the parser of .jsonl files."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path, self.decoder = file, path, json.JSONDecoder()
        self.text, self.at, self.line = "", 0, 1  # what is read, the place in it, and its line

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def records(self) -> Iterator[Entry]:
        """The items of arrays, or objects one after another as `Dataset.to_json` writes them."""
        while self._peek():
            if not self._skip("["):
                yield self._value()
            elif not self._skip("]"):
                yield self._value()
                while self._skip(","):
                    yield self._value()
                if not self._skip("]"):
                    raise InputError(f"{self.where}: not valid JSON (Expecting ',' or ']')")

    def _value(self) -> Entry:
        self._peek()
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                # An error at the end of what is read, or an open string, may only want more text.
                is_cut = len(self.text) - error.pos < 16 or error.msg.startswith("Unterminated")
                if is_cut and len(self.text) - self.at > MAX_RECORD:
                    raise _too_long(self.where, _AS_LINES) from None
                if not (is_cut and self._read_more()):
                    self._move(error.pos)
                    raise _not_json(self.where, error) from error
            except ValueError as error:  # a number of thousands of digits
                raise _not_json(self.where, error) from error
            except RecursionError:
                limit = sys.getrecursionlimit()
                raise InputError(f"{self.where}: nested deeper than some {limit} levels") from None
        where = self.where
        if end - self.at > MAX_RECORD:
            raise _too_long(where, _AS_LINES)
        self._move(end)
        return where, value

    def _peek(self) -> str:
        """Move to the next character that is no white space, and return it; "" at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self._move(len(self.text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def _skip(self, character: str) -> bool:
        is_next = self._peek() == character
        self.at += is_next
        return is_next

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        # Doubling keeps the time to parse a long record linear.
        if more := self.file.read(max(READ_SIZE, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)


def _header(
    lines: list[str], delimiters: str, wanted: tuple[str, ...]
) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Rows of one cell above it are titles."""
    lone: tuple[int, str, list[str]] = (1, NO_DELIMITER, [])
    for number, line in enumerate(lines, 1):
        rows = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in delimiters}
        for delimiter, names in rows.items():
            if len(names) > 1 and is_readable(names, wanted):
                return number, delimiter, names
        cells = max(([cell for cell in row if cell.strip()] for row in rows.values()), key=len)
        if cells and is_readable(lone[2], wanted):
            break  # no wider header follows, so that was not a title: the table has one column
        if len(cells) > 1:
            return number, NO_DELIMITER, cells  # for the message that lists them
        if cells and (not lone[2] or is_readable(cells, wanted)):
            lone = number, NO_DELIMITER, cells
    return lone


def _with_arrays(row: dict[str, Any], columns: dict[str, str], where: str) -> dict[str, Any]:
    try:
        return row | {own: read_cell(row[own], name) for name, own in columns.items()}
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _table(file: IO[str], path: Path, wanted: tuple[str, ...]) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = _lines(file, path)
    head = list(islice(lines, MAX_TITLE + 1))
    if not head:
        return
    delimiters = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
    top, delimiter, header = _header(head, delimiters, wanted)
    columns = find_columns(header, wanted, f"{path}, line {top}")
    if not is_readable(header, wanted):
        raise missing_column(header, wanted, f"{path}, line {top}")
    where, size = f"{path}, line {top + 1}", 0

    def within_limit() -> Iterator[str]:
        nonlocal size
        for line in chain(head[top:], lines):
            size += len(line)
            if size > MAX_RECORD:  # of one row, whose cells may span any number of lines
                raise _too_long(where)
            yield line

    # The space that opens a completion belongs to it, unless every delimiter has one after it.
    is_spaced = "prompt" not in columns or f"{delimiter} " in head[top - 1]
    rows = csv.reader(within_limit(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for row in rows:
            if row != header and any(map(str.strip, row)):
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the header has {len(header)} cells and this row {len(row)}")
                yield where, _with_arrays(dict(zip(header, row, strict=False)), columns, where)
            where, size = f"{path}, line {top + rows.line_num + 1}", 0
    except csv.Error as error:
        raise InputError(
            f"{where}: {one_line(error)}; a cell that holds a delimiter, a quote or a line break"
            " needs quotes around it, and its own quotes doubled"
        ) from error


_MESSAGE_KEYS = {"role", "content", "from", "value", "type"}
_NUMBER_COLUMNS = {"input_ids", "attention_mask", *REPLY_MASKS}
_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_TOKEN = re.compile(rf"{_STRING}|,\s*dtype=[^)]*\)|array\(|[\w.+-]+|\S")
_BEFORE_A_VALUE, _AFTER_A_VALUE = set("[{(,:"), set("]}),:")
_OPENS_STRINGS = re.compile(r"""\s*\[\s*(?:\{\s*'|\[|['"]|array\(|list\()""")
_OPENS_NUMBERS = re.compile(r"\s*\[[\s\[]*(?:-?\d|True|False)")


def rows_of_frame(value: Any, wanted: tuple[str, ...]) -> list[dict[str, Any]] | None:
    """The rows, if a file's one value is a whole frame, in any `orient` that has names."""
    if not (isinstance(value, dict) and value):
        return None
    parts = list(value.values())
    if isinstance(data := value.get("data"), list):
        if isinstance(names := value.get("columns"), list) and _are(data, list):
            return [dict(zip(map(str, names), row, strict=False)) for row in data]
        if "schema" in value:
            return data
    if _are(parts, dict) and all(part.keys() & parts[0].keys() for part in parts):
        if not is_readable(value, wanted):  # by the index, with a row under each label?
            return parts if is_readable(parts[0], wanted) else None
        labels = dict.fromkeys(chain(*parts))
        if not any(label in _MESSAGE_KEYS or is_known(label) for label in labels):
            return [{name: value[name].get(label) for name in value} for label in labels]
    if _are(parts, list) and len(set(map(len, parts))) == 1:
        read = [part for name, part in value.items() if is_known(name) or name in wanted]
        # One record's lists hold messages or token ids, where a column holds texts or such lists.
        if read and all(part and _are(part, str | list | None) for part in read):
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _are(values: list[Any], kind: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def read_cell(cell: str, column: str) -> Any:
    """The list that numpy printed into a cell, with no commas. Any other cell stays as it is."""
    holds_numbers = column in _NUMBER_COLUMNS or not is_known(column)
    if not (_OPENS_STRINGS.match(cell) or (holds_numbers and _OPENS_NUMBERS.match(cell))):
        return cell
    tokens = _TOKEN.findall(cell)
    literal = _as_literal(tokens)
    if literal == tokens:
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in what is just prose
            value = ast.literal_eval("".join(literal))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if "'role':" in cell or "'from':" in cell:
            raise InputError(f"the list of messages in {column!r} cannot be read") from None
        return cell
    if "..." in tokens:
        raise InputError(
            f"numpy left out the middle of the array in {column!r}: save the rows as JSON lines"
        )
    return value


def _as_literal(tokens: list[str]) -> list[str]:
    """With a comma between neighbouring values, and with `array(X, dtype=Y)` as `(X)`."""
    literal: list[str] = []
    for token in tokens:
        if token == "list":  # numpy prints a list inside an array as list([...])
            continue
        if token == "array(" or (token[0] == "," and len(token) > 1):
            token = token[-1]
        if literal and literal[-1] not in _BEFORE_A_VALUE and token not in _AFTER_A_VALUE:
            literal.append(",")
        literal.append(token)
    return literal
