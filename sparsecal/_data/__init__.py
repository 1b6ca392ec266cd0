"""From users' files and datasets to windows of token ids."""

from sparsecal._data.source import CALIBRATION_TEXT, SCORING_TEXT, Source
from sparsecal._data.template import encode_prompt
from sparsecal._data.windows import Windows, draw_windows

__all__ = [
    "CALIBRATION_TEXT",
    "SCORING_TEXT",
    "Source",
    "Windows",
    "draw_windows",
    "encode_prompt",
]
