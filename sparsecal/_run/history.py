"""Keeps history.jsonl, which logs each layer's threshold, max value and sparsity during a run."""

import json
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sparsecal._errors import warn
from sparsecal._run.histogram import Histogram

if TYPE_CHECKING:
    import pandas as pd

# Up to this size of the file, every update adds its lines.
_UNTHROTTLED_BYTES = 5e6
# After that, the pause between updates grows by a factor of e with each this many bytes. The
# history of a week of training then stays under 100 MB.
_BYTES_PER_E_FOLD = 6e6


class HistoryRow(NamedTuple):
    """One line of the file, which describes one layer at one step.

    A field that starts with `interval_` covers only the inputs since the layer's previous line. The
    other fields cover the layer's whole histogram.

    Attributes:
        zeros: The fraction of the inputs that are exactly zero.
        sparsity: The fraction of the inputs that are zero after masking with `threshold`.
        interval_threshold: The threshold that the interval's inputs alone would give.
        interval_sparsity: The sparsity that `threshold` gives on the interval's inputs.
    """

    step: int
    name: str
    threshold: float
    max: float
    interval_threshold: float
    interval_max: float
    # Lines that were written before release 0.5.0 lack these four.
    zeros: float | None = None
    sparsity: float | None = None
    interval_zeros: float | None = None
    interval_sparsity: float | None = None

    @classmethod
    def of(
        cls,
        step: int,
        name: str,
        threshold: float,
        seen: Histogram,
        interval_threshold: float,
        interval: Histogram,
    ) -> "HistoryRow":
        """Compute the row of one layer.

        Args:
            step: The number of steps so far.
            name: The layer's name.
            threshold: The layer's current threshold.
            seen: The layer's whole histogram.
            interval_threshold: The threshold that the interval's inputs alone would give.
            interval: The histogram of the inputs since the layer's previous row.

        Returns:
            The row, with every field filled in.
        """
        return cls(
            step,
            name,
            threshold,
            seen.max,
            interval_threshold,
            interval.max,
            seen.zero_fraction,
            seen.sparsity_at(threshold),
            interval.zero_fraction,
            interval.sparsity_at(threshold),
        )


_LINE_FORMAT = "{" + ", ".join(f'"{column}": %s' for column in HistoryRow._fields) + "}\n"


class History:
    """The lines of the file. They are kept in memory, so that a damaged file can be rewritten."""

    def __init__(self, data: bytes = b"") -> None:
        self._data, self._size = bytearray(data), len(data)
        self._appended_at = -math.inf

    @classmethod
    def from_file(cls, path: Path) -> "History":
        """Read a file's complete lines. Another process may be halfway through the last one."""
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return cls()
        except OSError as error:
            warn(f"{path} cannot be read, and is left out: {error.strerror}")
            return cls()
        return cls(data[: data.rfind(b"\n") + 1])

    def is_due(self) -> bool:
        """Say whether to add lines now. The larger the file, the longer the pause between them."""
        if self._size < _UNTHROTTLED_BYTES:
            return True
        return time.monotonic() - self._appended_at > math.exp(self._size / _BYTES_PER_E_FOLD)

    def append(self, rows: Iterable[HistoryRow]) -> None:
        """Add one line for each row. This changes only the copy in memory."""
        # This is several times as fast as `json.dumps`, and gives the same text for finite numbers.
        data = "".join(
            _LINE_FORMAT % (step, json.dumps(name), *("null" if x is None else x for x in values))
            for step, name, *values in rows
        ).encode()
        self._data += data
        self._size += len(data)
        self._appended_at = time.monotonic()

    def read(self, start: int = 0) -> bytes:
        """Return the file's content from the byte offset `start` on."""
        return bytes(self._data[start:])

    def frozen(self) -> "History":
        """Return a copy that later calls of `append` do not change."""
        return History(self.read())

    def rows(self) -> list[HistoryRow]:
        """Parse the lines. Damaged ones are left out, with a warning."""
        parsed = [_parse_line(line) for line in self.read().splitlines() if line.strip()]
        if damaged := parsed.count(None):
            warn(f"history.jsonl has damaged lines ({damaged} of {len(parsed)}): they are left out")
        return [row for row in parsed if row is not None]

    def to_frame(self) -> "pd.DataFrame":
        """Return the rows as a frame, with NaN for a value that an old line lacks."""
        import pandas as pd

        frame = pd.DataFrame(self.rows(), columns=list(HistoryRow._fields))
        return frame.astype(dict.fromkeys(HistoryRow._fields[2:], float))


def _parse_line(line: bytes) -> HistoryRow | None:
    """Return the row in one line of the file, or None if the line is damaged."""
    with suppress(ValueError, AttributeError, TypeError, OverflowError, RecursionError):
        stored = json.loads(line)
        values = {key: stored[key] for key in HistoryRow._fields if stored.get(key) is not None}
        step, name = values.pop("step", None), values.pop("name", None)
        is_step = type(step) is int and 0 <= step < 2**63
        if is_step and isinstance(name, str) and all(0 <= x < math.inf for x in values.values()):
            return HistoryRow(step, name, **{key: float(value) for key, value in values.items()})
    return None
