"""From users' files and datasets to windows of token ids."""

from sparsecal._data.source import CALIBRATION_TEXT, SCORING_TEXT, Source
from sparsecal._data.windows import sample_windows

__all__ = ["CALIBRATION_TEXT", "SCORING_TEXT", "Source", "sample_windows"]
