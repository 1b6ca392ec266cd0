"""Holds the statistics of a layer's input channels: max, RMS and how often each is not zero."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# These index the rows of a channel table, of which there are `STATISTICS`. NONZERO and FINITE count
# tokens. NaN and infinite inputs are left out of all four rows.
MAX, SUM_OF_SQUARES, NONZERO, FINITE = range(4)
STATISTICS = 4


@dataclass(frozen=True, eq=False)
class ChannelStats:
    """The channel statistics of one layer. Adding two gives those of both sets of tokens.

    Attributes:
        table: float64 [STATISTICS, in_features].
    """

    table: np.ndarray

    def __add__(self, other: "ChannelStats") -> "ChannelStats":
        table = self.table + other.table
        np.maximum(self.table[MAX], other.table[MAX], out=table[MAX])
        return ChannelStats(table)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each channel, which is NaN if the channel had no finite input."""
        import pandas as pd

        tokens = np.where(self.table[FINITE] > 0, self.table[FINITE], np.nan)
        columns = {
            "max": np.where(np.isnan(tokens), np.nan, self.table[MAX]),
            "rms": np.sqrt(self.table[SUM_OF_SQUARES] / tokens),
            "active": self.table[NONZERO] / tokens,
        }
        return pd.DataFrame(columns).rename_axis("channel")


def add_channels(first: ChannelStats | None, second: ChannelStats | None) -> ChannelStats | None:
    """Add two sets of statistics of the same layer, either of which may be missing."""
    if first is None or second is None:
        return first or second
    return first + second
