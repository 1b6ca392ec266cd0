"""history.jsonl: how the thresholds moved."""

import json
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparsecal._errors import warn

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("step", "name", "threshold", "max", "interval_threshold", "interval_max")
_LINE = "{" + ", ".join(f'"{column}": %s' for column in COLUMNS) + "}\n"
_UNTHINNED_BYTES = 5e6
_BYTES_PER_FOLD = 6e6

Row = tuple[Any, ...]  # a value for each of COLUMNS


class History:
    """The file's lines. They are kept in memory, so that a damaged file can be written again."""

    def __init__(self, data: bytes = b"") -> None:
        self._data = bytearray(data)
        self._size = len(data)
        self._appended_at = -math.inf

    @classmethod
    def from_file(cls, path: Path) -> "History":
        """Whole lines only: another process may be halfway through one."""
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return cls()
        except OSError as error:
            warn(f"{path} cannot be read, and is left out: {error.strerror}")
            return cls()
        return cls(data[: data.rfind(b"\n") + 1])

    def is_due(self) -> bool:
        """Whether to add lines now. The larger the file, the longer the pause between them."""
        if self._size < _UNTHINNED_BYTES:
            return True
        return time.monotonic() - self._appended_at > math.exp(self._size / _BYTES_PER_FOLD)

    def append(self, rows: Iterable[Row]) -> None:
        # Several times as fast as `json.dumps` of a dict, and the same for finite numbers.
        lines = (_LINE % (step, json.dumps(name), *values) for step, name, *values in rows)
        data = "".join(lines).encode()
        self._data += data
        self._size += len(data)
        self._appended_at = time.monotonic()

    def read(self, start: int = 0) -> bytes:
        return bytes(self._data[start:])

    def frozen(self) -> "History":
        """A copy that no later write changes."""
        return History(self.read())

    def rows(self) -> list[Row]:
        """Damaged lines are left out, with a warning."""
        parsed = [_parse(line) for line in self.read().splitlines() if line.strip()]
        if damaged := parsed.count(None):
            warn(f"history.jsonl has damaged lines ({damaged} of {len(parsed)}): they are left out")
        return [row for row in parsed if row is not None]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows(), columns=list(COLUMNS))


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
        stored = json.loads(line)
        step, name, *values = (stored[column] for column in COLUMNS)
        is_step = type(step) is int and 0 <= step < 2**63
        if is_step and isinstance(name, str) and all(0 <= value < math.inf for value in values):
            return step, name, *map(float, values)
    return None
