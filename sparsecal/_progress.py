"""Prints notes and progress bars to stderr. Only the commands and `ship` show any."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def is_first_rank() -> bool:
    """Say whether this process is rank 0 of a distributed job, or is not part of one."""
    return os.environ.get("RANK", "0") == "0"


def note(text: str) -> None:
    """Print a line without breaking a progress bar. Ranks other than 0 print only errors."""
    if is_first_rank() or text.startswith("error"):
        tqdm.write(text, file=sys.stderr)


def progress(items: Iterable[Any], label: str) -> Iterable[Any]:
    """Show a progress bar on rank 0 while the caller iterates.

    Args:
        items: The batches to iterate over.
        label: The text in front of the bar.

    Returns:
        An iterable of the same items.
    """
    # A log file keeps every redraw of the bar, so the bar is redrawn far less often there.
    seconds = 0.1 if sys.stderr.isatty() else 10
    return tqdm(items, label, unit="batch", mininterval=seconds, disable=not is_first_rank())
