"""Tables as pandas and numpy write them: a frame as one JSON object, and an array in a CSV cell."""

import ast
import re
import warnings
from typing import Any

from sparsecal._data.columns import REPLY_MASKS, is_known, is_readable
from sparsecal._errors import InputError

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
    if _are(parts, dict) and all(part.keys() == parts[0].keys() for part in parts):
        if not is_readable(value, wanted):  # by the index, with a row under each label?
            return parts if is_readable(parts[0], wanted) else None
        if not any(label in _MESSAGE_KEYS or is_known(label) for label in parts[0]):
            return [{name: value[name][label] for name in value} for label in parts[0]]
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
