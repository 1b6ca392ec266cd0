"""Statistics of each input channel of a layer: its max, its RMS and how often it is not zero."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# The rows of a channel table. NaN and infinite inputs are left out of all four.
MAX, SUM_OF_SQUARES, NONZERO, FINITE = range(4)
STATISTICS = 4


@dataclass(frozen=True, eq=False)
class ChannelStats:
    """The statistics of one layer. Adding two gives the statistics of both sets of tokens."""

    table: np.ndarray  # float64 [STATISTICS, in_features]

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
    """Add two layers' statistics, either of which may be missing."""
    return first + second if first and second else first or second
