"""The fused path: stands in for a model's `forward`, and decodes a single token in one call.

transformers' `generate` goes on calling the model as ever, so sampling, logits processors,
stopping criteria and streamers need nothing from here. Any call that a step does not cover goes to
the model's own `forward`.

A step streams the weights through the CPU's caches, so the Python after it runs cold, and several
times slower than usual. That is why so little of it is left on this path.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsecal._decode.cache import Slots, cache_obstacle
from sparsecal._decode.cpu_step import CpuStep
from sparsecal._decode.llama import Decoder, NotCoveredError
from sparsecal._decode.trial import start_gpu_step
from sparsecal._decode.watch import Watch
from sparsecal._errors import warn
from sparsecal._model.positions import Positions
from sparsecal._transformers.caches import CACHE_NAMES, cache_in, causal_output

# (a token, its position, the cache's slots, whether it is in the dense prefix) -> logits
Step = Callable[[int, int, Slots, bool], Tensor]

_OUTPUT, _CACHE_NAME = causal_output()
_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", *CACHE_NAMES}
_UNDERSTOOD |= {"use_cache", "logits_to_keep", "return_dict"}


class FusedForward:
    def __init__(self, model: Any, decoder: Decoder, positions: Positions, on_gpu: bool) -> None:
        self._model, self._decoder, self._positions = model, decoder, positions
        # A GPU's step is tried at its first use. If it fails, this becomes the reason.
        self._step: Step | str | None = None if on_gpu else CpuStep(decoder)
        self.__wrapped__ = type(model).forward.__get__(model)  # `generate` reads its signature
        # A step needs no scope, so this opens the model's own in place of a hook, when it must.
        self._owner = positions.owners.pop(model)
        self._watch = Watch(model, decoder.tensors)
        self._device_type = decoder.device.type
        self._has_dropout = any(m.self_attn.attention_dropout for m in model.model.layers)
        rope_type = decoder.rotary.rope_type
        self._has_moving_rope = "dynamic" in rope_type or rope_type == "longrope"
        self._slots: WeakKeyDictionary[Any, Slots] = WeakKeyDictionary()  # of each living cache
        self.expected: tuple[Any, Slots | None] = None, None  # see `NextInputs`
        self.obstacle: str | None = "no token has been decoded"  # None if the last call was fused

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._layer_by_layer(args, kwargs)
        ids, cache = args[0] if args else kwargs.get("input_ids"), cache_in(kwargs)
        (expected_ids, slots), self.expected = self.expected, (None, None)
        obstacle = self._call_obstacle(ids, args, kwargs) or self._watch.hook()
        if not obstacle and (slots is None or ids is not expected_ids):
            obstacle, slots = self._model_obstacle(), self.slots_of(cache)
            if not (obstacle or slots or (obstacle := cache_obstacle(cache, self._decoder))):
                slots = self._slots[cache] = Slots(cache.layers, self._decoder)
        self.obstacle = obstacle
        if obstacle or slots is None:
            return self._layer_by_layer(args, kwargs)

        # Its `__init__` alone would take a twentieth of a small model's step.
        output = _OUTPUT.__new__(_OUTPUT)
        output["logits"], output[_CACHE_NAME] = self._decode(ids, slots, kwargs), cache
        slots.advance(cache.layers)
        return output

    def _decode(self, ids: Any, slots: Slots, kwargs: dict[str, Any]) -> Tensor:
        token, seen, given = ids.item(), slots.tokens, kwargs.get("position_ids")
        if not 0 <= token < self._decoder.vocabulary:
            raise IndexError(f"token {token} is outside the model's vocabulary")
        position = seen if given is None else int(given)
        if self._has_moving_rope:  # calling it brings its frequencies up to date
            self._decoder.rotary(self._decoder.norm.gains, ids.new_full((1, 1), position))
        # Positions that restart, as in packed sequences, count only where there is no mask.
        tokens_before = min(seen, position) if kwargs.get("attention_mask") is None else seen
        assert callable(self._step)
        return self._step(token, position, slots, tokens_before < self._positions.first_dense)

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
        if type(ids) is not Tensor or ids.shape != (1, 1) or ids.is_floating_point() or args[1:]:
            return "the call is not one token of one sequence, as with a batch or beams"
        if cache_in(kwargs) is None or kwargs.get("use_cache") is False:
            return "the call has no cache"
        for name in kwargs.keys() - _UNDERSTOOD:
            if kwargs[name] is not None and kwargs[name] is not False:
                return f"the call gives {name}"
        if kwargs.get("return_dict") is False or type(kwargs.get("logits_to_keep", 0)) is not int:
            return "the call asks for another form of output"
        if torch.is_grad_enabled() or (self._has_dropout and self._model.training):
            return "gradients or dropout are on"
        if torch.is_autocast_enabled(self._device_type) or torch.jit.is_tracing():
            return "autocast or tracing is on"
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if mask is not None and not (type(mask) is Tensor and mask.dim() == 2 and mask.all()):
            return "the sequence has padding, or a mask of its own"
        if positions is not None and positions.numel() != 1:
            return "the call gives several positions"
        return None

    def _model_obstacle(self) -> str | None:
        config = self._model.config
        if config.output_hidden_states or config.output_attentions or not config.return_dict:
            return "the model's config asks for another form of output"
        return self._watch.change() or self._step_obstacle()

    def _step_obstacle(self) -> str | None:
        if self._step is None:
            try:
                self._step = start_gpu_step(self._model, self._decoder)
            except NotCoveredError as error:
                self._step = str(error)
                warn(f"decoding layer by layer, which is no faster than dense: {error}")
        return self._step if isinstance(self._step, str) else None

    def slots_of(self, cache: Any) -> Slots | None:
        """The slots that hold this whole cache, if there are any and one of them is free."""
        slots = self._slots.get(cache) if hasattr(cache, "layers") else None
        return slots if slots is not None and slots.serves(cache.layers) else None

    @property
    def is_next_token(self) -> bool:
        return self.expected[1] is not None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no kernels."""
        return partial, (type(self._model).forward, self._model)


class NextInputs:
    """Stands in for `prepare_inputs_for_generation`, and shortens it between two fused steps.

    It also tells `forward` that its next call is such a step. So the weights are checked for
    changes only once in each `generate`, but at every direct call.
    """

    def __init__(self, model: Any, forward: FusedForward) -> None:
        self._model, self._forward = model, forward
        self.__wrapped__ = type(model).prepare_inputs_for_generation.__get__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        is_next_token = (
            len(args) == 1
            and kwargs.get("next_sequence_length") == 1
            and kwargs.keys() - _UNDERSTOOD == {"next_sequence_length"}
        )
        slots = self._forward.slots_of(cache_in(kwargs)) if is_next_token else None
        if slots is None or args[0].device != slots.keys.device:
            return self.__wrapped__(*args, **kwargs)
        del kwargs["next_sequence_length"]
        if (positions := kwargs.get("position_ids")) is not None:
            kwargs["position_ids"] = positions[..., -1:]
        kwargs["input_ids"] = args[0][:, -1:]
        self._forward.expected = kwargs["input_ids"], slots
        return kwargs

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._model).prepare_inputs_for_generation, self._model)
