"""Progress and notes go to stderr. Only the commands and `ship` show any."""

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
