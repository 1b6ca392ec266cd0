"""One reading of a model: its decoder and its step, which hold until the model changes."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

from sparsecal._decode.cache import Slots
from sparsecal._decode.decoder import Decoder, Kernels, NotCoveredError, read_decoder, step_modules
from sparsecal._decode.trial import Step, tried_step
from sparsecal._decode.watch import Settings, Watch, held_tensors
from sparsecal._model.positions import Positions
from sparsecal._transformers.families import functions_of

_NOISE = ("p", "attention_dropout", "jitter_noise")  # what makes a model in training mode random


class Reading:
    decoder: Decoder  # these two are there only while there is no obstacle
    step: Step

    def __init__(self, model: Any, kernels: Kernels) -> None:
        modules = step_modules(model)
        self.watch = Watch(model, held_tensors(model), modules)
        self._settings = Settings(model, modules, functions_of)
        self.has_noise = any(vars(module).get(name) for module in modules for name in _NOISE)
        self.slots: WeakKeyDictionary[Any, Slots] = WeakKeyDictionary()  # of each living cache
        self.obstacle: str | None = None
        self._lock, self._is_tried = threading.Lock(), False
        try:
            self.decoder = read_decoder(model, kernels)
        except NotCoveredError as error:
            self.obstacle = str(error)

    def is_outdated(self) -> bool:
        return bool(self.watch.change()) or self._settings.have_changed()

    def try_step(self, model: Any, positions: Positions, on_gpu: bool) -> str | None:
        """Make and check the step, the first time. It returns any obstacle."""
        with self._lock:
            if not (self.obstacle or self._is_tried):
                try:
                    self.step = tried_step(model, self.decoder, positions, on_gpu)
                except NotCoveredError as error:
                    self.obstacle = str(error)
                self._is_tried = True
        return self.obstacle
