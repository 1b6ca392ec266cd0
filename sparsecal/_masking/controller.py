"""The rule that moves each threshold towards its layer's sparsity.

A layer with too few zeros raises its threshold by a factor, and one with too many lowers it. The
threshold rests where the errors average out, which is at the quantile of all recent inputs pooled.
The step is large while the errors keep their sign, and small while they are only the noise of
single batches (the adaptive smoothing of Trigg and Leach).
"""

from typing import NamedTuple

import numpy as np

_LEAST_GAIN, _MOST_GAIN = 0.03, 0.3
_LARGEST_STEP = 0.5  # of the threshold's logarithm
_MEMORY = 0.95  # what a running mean of the errors keeps at each step
_RECENT = 0.9  # the same for the counts
_NOISE = 0.01  # an error that is too small to hurry for
_FEW_ROWS = 4  # a layer that saw this many rows, such as a rare expert, takes half a step
_LARGEST_THRESHOLD = 1e30


class ControllerState(NamedTuple):
    """All that changes during training. Each array is float64, with an entry for each layer."""

    thresholds: np.ndarray
    mean_error: np.ndarray
    mean_size: np.ndarray  # of the error, without its sign
    zeros: np.ndarray  # among the recent inputs, with older steps weighing less
    elements: np.ndarray


class ThresholdController:
    """`floors` are the least thresholds to move from, since no factor moves a 0."""

    def __init__(self, targets: np.ndarray, widths: np.ndarray, floors: np.ndarray) -> None:
        self.targets, self._widths, self._floors = targets, widths, floors

    def start(self, thresholds: np.ndarray) -> ControllerState:
        return ControllerState(thresholds, *np.zeros((4, len(thresholds))))

    def moved(
        self, course: ControllerState, zeros: np.ndarray, elements: np.ndarray
    ) -> ControllerState:
        """The course after a step in which each layer had these counts."""
        targets, rows = self.targets, elements / self._widths
        # In units of log-odds, which follow the threshold's logarithm about alike at any target.
        error = (targets - zeros / elements.clip(min=1)) / (targets * (1 - targets)).clip(min=0.02)
        error *= rows / (rows + _FEW_ROWS)
        steadiness = course.mean_error / (course.mean_size + _NOISE)
        # With a lower power, one odd batch would hurry the steps after it, and bias them.
        gain = _LEAST_GAIN + (_MOST_GAIN - _LEAST_GAIN) * steadiness**4
        factor = np.exp((gain * error).clip(-_LARGEST_STEP, _LARGEST_STEP))
        thresholds = np.maximum(course.thresholds, self._floors * (error > 0)) * factor
        moved = ControllerState(
            thresholds.clip(np.minimum(course.thresholds, self._floors), _LARGEST_THRESHOLD),
            _MEMORY * course.mean_error + (1 - _MEMORY) * error,
            _MEMORY * course.mean_size + (1 - _MEMORY) * np.abs(error),
            _RECENT * course.zeros + zeros,
            _RECENT * course.elements + elements,
        )
        return ControllerState(*np.where(elements > 0, moved, course))
