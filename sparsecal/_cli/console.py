"""Progress and notes go to stderr, results to stdout."""

import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(text: str) -> None:
    if is_first_rank() or text.startswith("error"):
        tqdm.write(text, file=sys.stderr)


def progress(items: Iterable[Any], label: str) -> Iterable[Any]:
    interval = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every redraw
    return tqdm(items, label, unit="batch", mininterval=interval, disable=not is_first_rank())


def print_json(value: Any) -> None:
    """Strict JSON: what is not finite becomes null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_table(rows: Iterable[Iterable[str]], left: int = 1) -> None:
    """Aligned columns: the first `left` to the left, the rest to the right."""
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(padded).rstrip())
