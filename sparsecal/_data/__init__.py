"""Turns a user's files and datasets into windows of token ids.

A *window* is one sequence that the model is run on. Plain *prose* is concatenated and cut into
windows of equal length. An *example*, such as a chat, gets a window of its own. The steps are:

1. `source.py` lists the files, and `formats.py` and `arrow.py` stream their records.
2. `layouts.py` recognises a record by its `columns.py`, and reads it as one of the `documents.py`.
   `messages.py` converts the values in it to standard forms.
3. `corpus.py` tokenizes the documents, with the chat template of `template.py`.
4. `windows.py` samples the windows.
"""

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
