"""The fused path: stands in for a model's `forward`, and decodes a single token in one call.

transformers' `generate` goes on calling the model as ever, so sampling, logits processors,
stopping criteria and streamers need nothing from here. Any call that a step does not cover goes to
the model's own `forward`.

A step streams the weights through the CPU's caches, so the Python after it runs cold, and several
times slower than usual. That is why so little of it is left on this path.
"""

import threading
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsecal._engine.cache import Slots, cache_obstacle
from sparsecal._hf.calls import arguments_read, causal_output, prepares_as_usual
from sparsecal._hf.describe import Decoder, Kernels, NotCoveredError, read_decoder, step_modules
from sparsecal._hf.families import functions_of
from sparsecal._hf.report import FUSED, NOT_YET, Decoding, report_of
from sparsecal._hf.trial import Step, tried_step
from sparsecal._hf.watch import Settings, Watch, held_tensors
from sparsecal._model.tokens import Positions
from sparsecal._model.transformers import CACHE_NAMES, cache_in, is_decoding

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


_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", *CACHE_NAMES}
_UNDERSTOOD |= {"use_cache", "logits_to_keep", "return_dict"}
_OTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_NO_CACHE = "the cache is off (use_cache=False)"


class FusedForward:
    def __init__(self, model: Any, kernels: Kernels, positions: Positions, on_gpu: bool) -> None:
        self._model, self._kernels, self._positions = model, kernels, positions
        self._on_gpu, self._device_type = on_gpu, model.device.type
        self.__wrapped__ = type(model).forward.__get__(model)  # `generate` reads its signature
        # A step needs no scope, so this opens the model's own in place of a hook, when it must.
        self._owner = positions.owners.pop(model)
        self._reading = Reading(model, kernels)
        self._output, self._cache_name = causal_output(model)
        self.unsupported = arguments_read(model) - _UNDERSTOOD
        self.expected: tuple[Any, Slots | None] = None, None  # see `NextInputs`
        self.report = report_of(model)
        self.report.last = Decoding("layer by layer", self._reading.obstacle or NOT_YET)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._layer_by_layer(args, kwargs)
        ids, cache = args[0] if args else kwargs.get("input_ids"), cache_in(kwargs)
        (expected_ids, slots), self.expected = self.expected, (None, None)
        is_next = slots is not None and ids is expected_ids
        if not is_next:
            if not is_decoding(args, kwargs):
                return self._layer_by_layer(args, kwargs)
            if self._reading.is_outdated():
                self._reading = Reading(self._model, self._kernels)
        reading = self._reading
        obstacle = (
            reading.obstacle or self._call_obstacle(ids, args, kwargs) or reading.watch.hook()
        )
        if not (obstacle or is_next):
            obstacle, slots = self._open(reading, cache)
        if obstacle or slots is None:
            self.report.note(Decoding("layer by layer", str(obstacle)))
            return self._layer_by_layer(args, kwargs)

        # Its `__init__` alone would take a twentieth of a small model's step.
        output = self._output.__new__(self._output)
        output["logits"] = self._decode(reading, ids, slots, is_next, kwargs)
        output[self._cache_name], self.report.last = cache, FUSED
        slots.advance(cache.layers)
        return output

    def _decode(
        self, reading: Reading, ids: Any, slots: Slots, is_next: bool, kwargs: dict[str, Any]
    ) -> Tensor:
        token, seen, given = ids.item(), slots.tokens, kwargs.get("position_ids")
        if not 0 <= token < reading.decoder.vocabulary:
            raise IndexError(f"token {token} is outside the model's vocabulary")
        position = seen if given is None else int(given)
        # Positions that restart, as in packed sequences, count only where there is no mask.
        tokens_before = min(seen, position) if kwargs.get("attention_mask") is None else seen
        turns = slots.turns_at(position, is_next)
        return reading.step(token, turns, slots, tokens_before < self._positions.first_dense)

    def _layer_by_layer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._positions.enter(self._owner, args, kwargs)
        output = None
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            self._positions.leave(self._owner, output)
        return output

    def _call_obstacle(self, ids: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why a step cannot answer this call, or None."""
        if type(ids) is not Tensor or ids.shape != (1, 1) or ids.is_floating_point():
            return "the call is not of one sequence, as with a batch or beams"
        if args[1:]:
            return "the call gives more than its tokens by position"
        if kwargs.get("use_cache") is False:
            return _NO_CACHE
        for name in kwargs.keys() & self.unsupported:
            if kwargs[name] is not None and not (name in _OTHER_OUTPUTS and not kwargs[name]):
                return f"the call gives {name}"
        if kwargs.get("return_dict") is False or type(kwargs.get("logits_to_keep") or 0) is not int:
            return "the call asks for another form of output"
        if torch.is_grad_enabled() or (self._reading.has_noise and self._model.training):
            return "gradients or dropout are on"
        if torch.is_autocast_enabled(self._device_type) or torch.jit.is_tracing():
            return "autocast or tracing is on"
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if mask is not None and not (type(mask) is Tensor and mask.dim() == 2 and mask.all()):
            return cache_obstacle(cache_in(kwargs)) or "the sequence has padding, or its own mask"
        if positions is not None and positions.numel() != 1:
            return "the call gives several positions"
        return None

    def _open(self, reading: Reading, cache: Any) -> tuple[str | None, Slots | None]:
        """An obstacle in the model or the cache, or else the cache's slots."""
        config = self._model.config
        if not config.return_dict or any(getattr(config, name, False) for name in _OTHER_OUTPUTS):
            return "the model's config asks for another form of output", None
        if slots := self.slots_of(cache):
            return None, slots
        obstacle = cache_obstacle(cache, reading.decoder)
        if obstacle := obstacle or reading.try_step(self._model, self._positions, self._on_gpu):
            return obstacle, None
        slots = reading.slots[cache] = Slots(cache.layers, reading.decoder)
        return None, slots

    def slots_of(self, cache: Any) -> Slots | None:
        """The slots that hold this whole cache, if there are any and one of them is free."""
        slots = self._reading.slots.get(cache) if hasattr(cache, "layers") else None
        return slots if slots is not None and slots.serves(cache.layers) else None

    @property
    def is_next_token(self) -> bool:
        return self.expected[1] is not None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no kernels."""
        return partial, (type(self._model).forward, self._model)


class NextInputs:
    """Stands in for `prepare_inputs_for_generation`, and shortens it between two fused steps.

    It also tells `forward` that its next call is such a step. So the model is checked for changes
    only once in each `generate`, but at every direct call.
    """

    def __init__(self, model: Any, forward: FusedForward) -> None:
        self._model, self._forward, self._is_usual = model, forward, prepares_as_usual(model)
        self.__wrapped__ = type(model).prepare_inputs_for_generation.__get__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        forward, cache = self._forward, cache_in(kwargs)
        is_prompt = "is_first_iteration" in kwargs
        is_next = not is_prompt and len(args) == 1 and kwargs.get("next_sequence_length") == 1
        slots = forward.slots_of(cache) if is_next else None
        is_short = self._is_usual and forward.unsupported.isdisjoint(kwargs)
        if slots and is_short and args[0].device == slots.keys.device:
            del kwargs["next_sequence_length"]
            if (positions := kwargs.get("position_ids")) is not None:
                kwargs["position_ids"] = positions[..., -1:]
            inputs = kwargs | {"input_ids": args[0][:, -1:]}
        else:
            inputs = self.__wrapped__(*args, **kwargs)
            ids = inputs.get("input_ids")
            if not kwargs.get("is_first_iteration") and ids is not None and ids.shape[-1] > 1:
                self._note_several_tokens(kwargs.get("use_cache") is False, cache_in(inputs))
        if slots and cache_in(inputs) is cache:
            forward.expected = inputs.get("input_ids"), slots
        return inputs

    def _note_several_tokens(self, is_cache_off: bool, cache: Any) -> None:
        if is_cache_off or cache is not None:  # or else the model fills its cache anew, once
            drafts = "it checks several drafted tokens in each call"
            reason = _NO_CACHE if is_cache_off else drafts
            self._forward.report.note(Decoding("layer by layer", reason))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._model).prepare_inputs_for_generation, self._model)
