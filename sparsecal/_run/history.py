"""history.jsonl: how each layer's threshold, max value and sparsity moved during a run."""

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

_UNTHINNED_BYTES = 5e6
_BYTES_PER_FOLD = 6e6


class HistoryRow(NamedTuple):
    """One line. An `interval_` value covers only the inputs since the layer's previous line."""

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
    interval_sparsity: float | None = None  # what `threshold` gives on the interval's inputs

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
        """Describe a layer by its threshold and histogram, and by those of the last interval."""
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


_LINE = "{" + ", ".join(f'"{column}": %s' for column in HistoryRow._fields) + "}\n"


class History:
    """The file's lines. They are kept in memory, so that a damaged file can be written again."""

    def __init__(self, data: bytes = b"") -> None:
        self._data, self._size = bytearray(data), len(data)
        self._appended_at = -math.inf

    @classmethod
    def from_file(cls, path: Path) -> "History":
        """Read the whole lines only, since another process may be halfway through one."""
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
        if self._size < _UNTHINNED_BYTES:
            return True
        return time.monotonic() - self._appended_at > math.exp(self._size / _BYTES_PER_FOLD)

    def append(self, rows: Iterable[HistoryRow]) -> None:
        # This is several times as fast as `json.dumps`, and the same for finite numbers.
        data = "".join(
            _LINE % (step, json.dumps(name), *("null" if v is None else v for v in values))
            for step, name, *values in rows
        ).encode()
        self._data += data
        self._size += len(data)
        self._appended_at = time.monotonic()

    def read(self, start: int = 0) -> bytes:
        return bytes(self._data[start:])

    def frozen(self) -> "History":
        """Return a copy that no later write changes."""
        return History(self.read())

    def rows(self) -> list[HistoryRow]:
        """Parse the lines. Damaged ones are left out, with a warning."""
        parsed = [_parse(line) for line in self.read().splitlines() if line.strip()]
        if damaged := parsed.count(None):
            warn(f"history.jsonl has damaged lines ({damaged} of {len(parsed)}): they are left out")
        return [row for row in parsed if row is not None]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        frame = pd.DataFrame(self.rows(), columns=list(HistoryRow._fields))
        return frame.astype(dict.fromkeys(HistoryRow._fields[2:], float))


def _parse(line: bytes) -> HistoryRow | None:
    with suppress(ValueError, AttributeError, TypeError, OverflowError, RecursionError):
        stored = json.loads(line)
        values = {key: stored[key] for key in HistoryRow._fields if stored.get(key) is not None}
        step, name = values.pop("step", None), values.pop("name", None)
        is_step = type(step) is int and 0 <= step < 2**63
        if is_step and isinstance(name, str) and all(0 <= v < math.inf for v in values.values()):
            return HistoryRow(step, name, **{key: float(value) for key, value in values.items()})
    return None
