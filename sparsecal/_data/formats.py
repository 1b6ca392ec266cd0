"""Streams the records of text files: plain text, JSON, JSON lines, CSV and TSV.

It also reads two forms that pandas leaves behind: a whole frame saved as one JSON value, and numpy
arrays that were printed into the cells of a table.
"""

import csv
import gzip
import importlib
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from sparsecal._data.columns import REPLY_MASKS, find_columns, is_known, is_readable, missing_column
from sparsecal._data.messages import LITERAL_ERRORS, parse_literal
from sparsecal._errors import InputError
from sparsecal._utils import one_line

# These are the suffixes of data files. A file with any other suffix is read as plain text.
PLAIN = (".txt", ".md", ".raw")
ARROW = (".parquet", ".arrow")
SUFFIXES = (*PLAIN, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", *ARROW)
SOURCE_CODE = (
    *(".c", ".cc", ".cpp", ".cs", ".css", ".cu", ".go", ".h", ".hpp", ".java", ".js", ".jsx"),
    *(".kt", ".lua", ".php", ".py", ".r", ".rb", ".rs", ".scala", ".sh", ".sql", ".swift"),
    *(".ts", ".tsx"),
)
# Users may expect these formats to work, so they are refused before any model is loaded.
NOT_TEXT = (
    *(".doc", ".docx", ".epub", ".odt", ".pdf"),
    *(".ods", ".xls", ".xlsx", ".pkl", ".tar", ".zip"),
)
_COMPRESSED = (".gz", ".zst", ".zstd")
READABLE = f"sparsecal reads text, source code and {', '.join(SUFFIXES)}, each also as .gz or .zst"
# A record may have this many characters. The limit keeps a malformed file from being read whole.
MAX_RECORD = 16_000_000
# Files are read in chunks of this many characters or bytes.
READ_SIZE = 1 << 16
# A spreadsheet may have this many lines of titles above its header.
_MAX_TITLE_LINES = 20
# A table with a single column gets this delimiter, so that a comma in it is part of the text.
_NO_DELIMITER = "\0"

# An entry pairs a record's place in its file, which errors quote, with the record itself. A record
# is a dict of columns or a bare value.
Entry = tuple[str, Any]

_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_FRAME_ADVICE = ". If it is a whole frame, save that with orient='records'"
# UTF-16 that is read as UTF-8 has a NUL after each ASCII character.
_NUL_ADVICE = "is full of NUL characters: if it is text, give --encoding"
_NOT_SPACE = re.compile(r"\S")


def suffix_of(path: Path) -> str:
    """Return the suffix that names a file's format, in lower case: ".csv" for "a.CSV.gz"."""
    return Path(path.stem if path.suffix.lower() in _COMPRESSED else path.name).suffix.lower()


def read_plain(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a text file in chunks of a fixed size, however long its lines are."""
    with open_file(path, "rt", encoding) as file:
        while chunk := file.read(READ_SIZE):
            if chunk.count("\0") > 1 + len(chunk) // 8:
                raise InputError(f"{path} {_NUL_ADVICE}")
            yield chunk


def read_records(path: Path, encoding: str | None, wanted: tuple[str, ...]) -> Iterator[Entry]:
    """Yield the records of a JSON, JSON lines, CSV or TSV file.

    Args:
        path: The file, which may be compressed.
        encoding: The file's encoding. None means UTF-8.
        wanted: The columns that the user named, if any.
    """
    suffix = suffix_of(path)
    with open_file(path, "rt", encoding) as file:
        if suffix in (".csv", ".tsv"):
            yield from _table_rows(file, path, wanted)
            return
        records = _JsonFile(file, path).records() if suffix == ".json" else _json_lines(file, path)
        head = list(islice(records, 2))
        if len(head) == 1 and (rows := _rows_of_frame(head[0][1], wanted)) is not None:
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield from chain(head, records)


@contextmanager
def open_file(path: Path, mode: str, encoding: str | None = None) -> Iterator[IO[Any]]:
    """Open and decompress a file. Any failure to read it becomes an `InputError`."""
    opener: Any = open
    decompression_error: type[Exception] = zlib.error
    if path.suffix.lower() == ".gz":
        opener = gzip.open
    elif path.suffix.lower() in _COMPRESSED:
        zstd = importlib.import_module(_ZSTD_MODULE)
        opener, decompression_error = zstd.open, zstd.ZstdError
    # The codec utf-8-sig also skips a byte-order mark.
    codec = "utf-8-sig" if (encoding or "utf8").lower() in ("utf8", "utf-8", "utf_8") else encoding
    try:
        with opener(path, mode, encoding=None if "b" in mode else codec) as file:
            yield file
    except UnicodeError as error:
        problem = f"is not {encoding or 'UTF-8'} text"
        if suffix_of(path) not in (*SUFFIXES, *SOURCE_CODE):
            raise InputError(f"{path} is of an unknown type, and {problem}: {READABLE}") from error
        advice = "name its encoding with --encoding, such as cp1252 or utf-16"
        raise InputError(f"{path} {problem}: {advice}") from error
    except (OSError, EOFError, decompression_error) as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from error


def _too_long(where: str, advice: str = "") -> InputError:
    limit = f"the limit of {MAX_RECORD:,} characters"
    return InputError(f"{where}: a record is longer than {limit}{advice}")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    """Yield a file's lines, and refuse one that is too long without reading all of it."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(f"{path}, line {number}")
        yield line


def _not_json(where: str, error: Exception) -> InputError:
    """Return the error for invalid JSON, which quotes the text where parsing stopped."""
    if not isinstance(error, json.JSONDecodeError):
        reason = one_line(error)
    elif "\0" in error.doc[:4]:
        reason = f"it {_NUL_ADVICE}"
    else:
        excerpt = error.doc[error.pos : error.pos + 30].strip()
        reason = f"{error.msg.removesuffix(' at')} at {repr(excerpt) if excerpt else 'the end'}"
    return InputError(f"{where}: not valid JSON ({reason})")


def _json_lines(file: IO[str], path: Path) -> Iterator[Entry]:
    for number, line in enumerate(_lines(file, path), 1):
        # Files that were concatenated keep their byte-order marks.
        line = line.removeprefix("\ufeff")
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
    """Streams a .json file. It walks the outer array itself, and lets `json` parse each item.

    Attributes:
        text: The part of the file that is in memory.
        position: The index in `text` up to which the file has been parsed.
        line: The line number at that position.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path, self.decoder = file, path, json.JSONDecoder()
        self.text, self.position, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def records(self) -> Iterator[Entry]:
        """Yield the items of arrays, or consecutive objects as `Dataset.to_json` writes them."""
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
        """Parse the next JSON value, and read more of the file until the value is complete."""
        self._peek()
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                # An error near the end of `text`, or an open string, may only mean that the value
                # continues in the part of the file that has not been read yet.
                is_cut = len(self.text) - error.pos < 16 or error.msg.startswith("Unterminated")
                if is_cut and len(self.text) - self.position > MAX_RECORD:
                    raise _too_long(self.where, _FRAME_ADVICE) from None
                if not (is_cut and self._read_more()):
                    self._move(error.pos)
                    raise _not_json(self.where, error) from error
            except ValueError as error:
                # Python refuses to parse an integer with thousands of digits.
                raise _not_json(self.where, error) from error
            except RecursionError:
                limit = sys.getrecursionlimit()
                raise InputError(f"{self.where}: nested deeper than some {limit} levels") from None
        where = self.where
        if end - self.position > MAX_RECORD:
            raise _too_long(where, _FRAME_ADVICE)
        self._move(end)
        return where, value

    def _peek(self) -> str:
        """Move to the next character that is not white space, and return it, or "" at the end."""
        while not (match := _NOT_SPACE.search(self.text, self.position)):
            self._move(len(self.text))
            if not self._read_more():
                return ""
        self._move(match.start())
        return match[0]

    def _skip(self, character: str) -> bool:
        """Move past the next character if it is this one, and say whether it was."""
        is_next = self._peek() == character
        if is_next:
            self.position += 1
        return is_next

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.position, to)
        self.position = to

    def _read_more(self) -> bool:
        """Drop the parsed text and read more. Return False at the end of the file."""
        # Doubling the unparsed text each time keeps the time to parse a long record linear.
        if more := self.file.read(max(READ_SIZE, len(self.text) - self.position)):
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)


def _find_header(
    lines: list[str], delimiters: str, wanted: tuple[str, ...]
) -> tuple[int, str, list[str]]:
    """Find a table's header among its first lines. Rows of one cell above the header are titles.

    Args:
        lines: The first lines of the file.
        delimiters: The delimiters to try, in order of preference.
        wanted: The columns that the user named, if any.

    Returns:
        The header's line number, the delimiter and the column names. If no line has readable
        columns, the result describes the likeliest header, so that an error can list its names.
    """
    single_column: tuple[int, str, list[str]] = (1, _NO_DELIMITER, [])
    for number, line in enumerate(lines, 1):
        rows = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in delimiters}
        for delimiter, names in rows.items():
            if len(names) > 1 and is_readable(names, wanted):
                return number, delimiter, names
        cells = max(([cell for cell in row if cell.strip()] for row in rows.values()), key=len)
        if cells and is_readable(single_column[2], wanted):
            # No wider header follows the earlier cell, so that cell is the header and not a title.
            break
        if len(cells) > 1:
            return number, _NO_DELIMITER, cells
        if cells and (not single_column[2] or is_readable(cells, wanted)):
            single_column = number, _NO_DELIMITER, cells
    return single_column


def _table_rows(file: IO[str], path: Path, wanted: tuple[str, ...]) -> Iterator[Entry]:
    """Yield the rows of a CSV or TSV file. Blank rows and repeats of the header are skipped."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = _lines(file, path)
    head = list(islice(lines, _MAX_TITLE_LINES + 1))
    if not head:
        return
    delimiters = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
    header_line, delimiter, header = _find_header(head, delimiters, wanted)
    columns = find_columns(header, wanted, f"{path}, line {header_line}")
    if not is_readable(header, wanted):
        raise missing_column(header, wanted, f"{path}, line {header_line}")
    where, row_size = f"{path}, line {header_line + 1}", 0

    def body_lines() -> Iterator[str]:
        """Yield the lines below the header. A row's size is limited, though it may span lines."""
        nonlocal row_size
        for line in chain(head[header_line:], lines):
            row_size += len(line)
            if row_size > MAX_RECORD:
                raise _too_long(where)
            yield line

    # A space at the start of a completion belongs to its text, unless the header shows that the
    # table has a space after every delimiter.
    skips_space = "prompt" not in columns or f"{delimiter} " in head[header_line - 1]
    rows = csv.reader(body_lines(), delimiter=delimiter, skipinitialspace=skips_space, strict=True)
    try:
        for row in rows:
            if row != header and any(map(str.strip, row)):
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the header has {len(header)} cells and this row {len(row)}")
                cells = dict(zip(header, row, strict=False))
                parsed = {key: _read_cell(cells[key], name, where) for name, key in columns.items()}
                yield where, cells | parsed
            where, row_size = f"{path}, line {header_line + rows.line_num + 1}", 0
    except csv.Error as error:
        raise InputError(
            f"{where}: {one_line(error)}; a cell that holds a delimiter, a quote or a line break"
            " needs quotes around it, and its own quotes doubled"
        ) from error


# The rest of this file reads what pandas and numpy leave behind.

_MESSAGE_KEYS = {"role", "content", "from", "value", "type"}
_NUMBER_COLUMNS = {"input_ids", "attention_mask", *REPLY_MASKS}
_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# A lexeme of a printed array is a string, `, dtype=...)`, `array(`, a word or number, or a symbol.
_LEXEME = re.compile(rf"{_STRING}|,\s*dtype=[^)]*\)|array\(|[\w.+-]+|\S")
_BEFORE_A_VALUE, _AFTER_A_VALUE = set("[{(,:"), set("]}),:")
# These match the start of a printed array of strings or objects, and of one of numbers.
_OPENS_STRINGS = re.compile(r"""\s*\[\s*(?:\{\s*'|\[|['"]|array\(|list\()""")
_OPENS_NUMBERS = re.compile(r"\s*\[[\s\[]*(?:-?\d|True|False)")


def _rows_of_frame(value: Any, wanted: tuple[str, ...]) -> list[dict[str, Any]] | None:
    """Return the rows of a pandas frame that is a file's only JSON value, or None if it is not one.

    This reads every `orient` that keeps the names of the columns.
    """
    if not (isinstance(value, dict) and value):
        return None
    parts = list(value.values())
    # These are the orients "split" and "table".
    if isinstance(data := value.get("data"), list):
        if isinstance(names := value.get("columns"), list) and _all_are(data, list):
            return [dict(zip(map(str, names), row, strict=False)) for row in data]
        if "schema" in value:
            return data
    if _all_are(parts, dict) and all(part.keys() & parts[0].keys() for part in parts):
        # With the orient "index", the outer keys label rows. With "columns", the inner keys do.
        if not is_readable(value, wanted):
            return parts if is_readable(parts[0], wanted) else None
        labels = dict.fromkeys(chain(*parts))
        if not any(label in _MESSAGE_KEYS or is_known(label) for label in labels):
            return [{name: value[name].get(label) for name in value} for label in labels]
    # This is the orient "list". A single record can have lists of equal length too, but those hold
    # messages or token ids, whereas a frame's column holds texts or lists.
    if _all_are(parts, list) and len(set(map(len, parts))) == 1:
        columns = [part for name, part in value.items() if is_known(name) or name in wanted]
        if columns and all(column and _all_are(column, str | list | None) for column in columns):
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _all_are(values: list[Any], expected_type: Any) -> bool:
    return all(isinstance(value, expected_type) for value in values)


def _read_cell(cell: str, column: str, where: str) -> Any:
    """Parse a list that numpy printed into a cell, without commas. Other cells stay as they are."""
    holds_numbers = column in _NUMBER_COLUMNS or not is_known(column)
    if not (_OPENS_STRINGS.match(cell) or (holds_numbers and _OPENS_NUMBERS.match(cell))):
        return cell
    lexemes = _LEXEME.findall(cell)
    literal = _as_python_literal(lexemes)
    if literal == lexemes:
        return cell
    try:
        value = parse_literal("".join(literal))
    except LITERAL_ERRORS:
        if "'role':" in cell or "'from':" in cell:
            raise InputError(f"{where}: the messages in {column!r} cannot be read") from None
        return cell
    if "..." in lexemes:
        problem = f"numpy left out the middle of the array in {column!r}"
        raise InputError(f"{where}: {problem}: save the rows as JSON lines")
    return value


def _as_python_literal(lexemes: list[str]) -> list[str]:
    """Insert a comma between neighbouring values, and turn `array(X, dtype=Y)` into `(X)`."""
    literal: list[str] = []
    for lexeme in lexemes:
        # numpy prints a list inside an array as list([...]).
        if lexeme == "list":
            continue
        if lexeme == "array(" or (lexeme[0] == "," and len(lexeme) > 1):
            lexeme = lexeme[-1]
        if literal and literal[-1] not in _BEFORE_A_VALUE and lexeme not in _AFTER_A_VALUE:
            literal.append(",")
        literal.append(lexeme)
    return literal
