"""Carries the thresholds through a checkpoint, inside the optimizer's state.

Every resumable checkpoint holds the optimizer's `param_groups`, whether it holds the whole model or
only an adapter. An entry there comes back with `load_state_dict`, and leaves the weights' files as
other tools expect them.
"""

import hashlib
from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsecal._training.steering import Course

_KEY = "sparsecal"
_SAME_TARGET = 0.02  # a restarted script may calibrate again, and differ by this much

# The entries that this process has written or read. Any other has just been loaded.
_SEEN: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class Optimizers:
    """The optimizers that train one model."""

    def __init__(self, model: nn.Module, names: Iterable[str], targets: np.ndarray) -> None:
        self._model, self._targets = model, targets
        self._layers = hashlib.sha256("\n".join(names).encode()).hexdigest()[:16]
        self._trains_model: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()

    def includes(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._trains_model:
            own = set(self._model.parameters())
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            self._trains_model[optimizer] = not own.isdisjoint(weights)
        return self._trains_model[optimizer]

    def save(self, optimizer: Optimizer, course: Course) -> None:
        values = torch.from_numpy(np.stack([self._targets, *course]))
        _SEEN[id(values)] = values
        optimizer.param_groups[0][_KEY] = {"version": 1, "layers": self._layers, "values": values}

    def loaded(self, optimizer: Optimizer) -> Course | None:
        """The course in a checkpoint that has just been loaded, if it was for the same targets."""
        stored = optimizer.param_groups[0].get(_KEY)
        if stored is None or stored["version"] != 1 or id(stored["values"]) in _SEEN:
            return None
        _SEEN[id(stored["values"])] = stored["values"]
        targets, *course = stored["values"].cpu().numpy().copy()
        is_ours = stored["layers"] == self._layers
        is_ours = is_ours and np.abs(targets - self._targets).mean() < _SAME_TARGET
        return Course(*course) if is_ours else None
