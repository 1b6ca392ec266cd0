"""Implements the update rule that moves each threshold towards its layer's target sparsity.

A layer with too few zeros raises its threshold by a factor, and one with too many lowers it. The
threshold settles where the errors average out, which is at the quantile of all recent inputs
pooled. The step is large while the errors keep their sign, and small while they are only the noise
of single batches (the adaptive smoothing of Trigg and Leach).
"""

from typing import NamedTuple

import numpy as np

# A step is the error times a gain. The low gain is for noise, and the high one for a steady error.
_MIN_GAIN, _MAX_GAIN = 0.03, 0.3
# One step changes the threshold's logarithm by at most this much, however odd its batch is.
_MAX_STEP = 0.5
# The running means of the error keep this fraction at each step, so they span about 20 steps.
_ERROR_DECAY = 0.95
# The running counts of zeros and elements keep this fraction, so they span about 10 steps.
_COUNT_DECAY = 0.9
# An error of this size is too small to raise the gain for.
_NEGLIGIBLE_ERROR = 0.01
# Few tokens give a noisy error, so a layer that saw this many, as a rare expert may, takes half
# a step.
_TOKENS_FOR_HALF_STEP = 4
# A threshold that keeps rising stops here, so that it stays finite in fp32.
_MAX_THRESHOLD = 1e30


class ControllerState(NamedTuple):
    """All that changes during training. Each field is a float64 array [layers].

    Optimizer checkpoints store the fields in this order.

    Attributes:
        thresholds: The current thresholds.
        mean_error: The running mean of the error in sparsity.
        mean_abs_error: The running mean of that error's magnitude.
        zeros: The number of zeros among the recent inputs, in which older steps weigh less.
        elements: The number of recent inputs, weighted in the same way.
    """

    thresholds: np.ndarray
    mean_error: np.ndarray
    mean_abs_error: np.ndarray
    zeros: np.ndarray
    elements: np.ndarray


class ThresholdController(NamedTuple):
    """The fixed settings of the update rule. Each field is an array [layers].

    Attributes:
        targets: The sparsity that each layer should keep.
        in_features: The number of inputs that each layer gets for one token.
        floors: Where a smaller threshold starts to rise from, since no factor can move a 0.
    """

    targets: np.ndarray
    in_features: np.ndarray
    floors: np.ndarray

    def step(
        self, old: ControllerState, zeros: np.ndarray, elements: np.ndarray
    ) -> ControllerState:
        """Return the state after a training step in which the layers' inputs had these counts.

        A layer that got no input keeps its old state.
        """
        targets, tokens = self.targets, elements / self.in_features
        # The error is in log-odds, which follow the threshold's logarithm similarly at any target.
        error = (targets - zeros / elements.clip(min=1)) / (targets * (1 - targets)).clip(min=0.02)
        error *= tokens / (tokens + _TOKENS_FOR_HALF_STEP)
        # This is close to 1 or -1 while the errors keep their sign, and close to 0 for noise.
        steadiness = old.mean_error / (old.mean_abs_error + _NEGLIGIBLE_ERROR)
        # With a lower power, one odd batch would enlarge the steps after it, and bias them.
        gain = _MIN_GAIN + (_MAX_GAIN - _MIN_GAIN) * steadiness**4
        factor = np.exp((gain * error).clip(-_MAX_STEP, _MAX_STEP))
        thresholds = np.maximum(old.thresholds, np.where(error > 0, self.floors, 0)) * factor
        new = ControllerState(
            thresholds.clip(np.minimum(old.thresholds, self.floors), _MAX_THRESHOLD),
            _ERROR_DECAY * old.mean_error + (1 - _ERROR_DECAY) * error,
            _ERROR_DECAY * old.mean_abs_error + (1 - _ERROR_DECAY) * np.abs(error),
            _COUNT_DECAY * old.zeros + zeros,
            _COUNT_DECAY * old.elements + elements,
        )
        return ControllerState(*np.where(elements > 0, new, old))
