"""The adapter: it stands in for a model's `forward`, and gives the engine what it can run.

transformers' `generate` goes on calling the model as ever, so sampling, logits processors,
stopping criteria and streamers need nothing from here. Any call that a step does not cover goes to
the model's own `forward`.

A step streams the weights through the CPU's caches, so the Python after it runs cold, and several
times slower than usual. That is why so little of it is left on this path.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsecal._engine.decoder import NotCoveredError, check_shapes
from sparsecal._hf.acceleration.changes import ChangeDetector, missed_hook
from sparsecal._hf.acceleration.generate_calls import (
    arguments_read,
    causal_output,
    prepares_as_usual,
)
from sparsecal._hf.acceleration.parity import checked_engine
from sparsecal._hf.acceleration.shared_cache import (
    SharedCache,
    begin_sharing,
    cache_fallback_reason,
)
from sparsecal._hf.acceleration.to_decoder import DecoderConverter, step_modules
from sparsecal._hf.quantization.matmul import suits_matrix_unit
from sparsecal._hf.quantization.packed_layers import row_names
from sparsecal._masking.mask_hooks import AttachedMasks
from sparsecal._model.transformers_facts import CACHE_NAMES, cache_in, is_decoding

_NOISE = ("p", "attention_dropout", "jitter_noise")  # what makes a model in training mode random
_TURNS_AHEAD = 64
_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", *CACHE_NAMES}
_UNDERSTOOD |= {"use_cache", "logits_to_keep", "return_dict"}
_OTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_NO_CACHE = "the cache is off (use_cache=False)"


class CachedEngine:
    """One reading of a model, and its engine. They hold until the model changes."""

    reader: DecoderConverter  # these two are there only while there is no obstacle
    engine: Any

    def __init__(self, model: Any, masks: AttachedMasks, on_gpu: bool) -> None:
        modules = step_modules(model)
        self.caches: WeakKeyDictionary[Any, SharedCache] = WeakKeyDictionary()
        self.fallback_reason: str | None = None
        try:
            self.reader = reader = DecoderConverter(model, masks.by_hook_point, masks.dense_prefix)
            check_shapes(reader.decoder)
            if not (reader.is_laid_out and (on_gpu or reader.like.is_cpu)):
                raise NotCoveredError("its weights are not where the kernels read them")
            if any(each.training and any(map(vars(each).get, _NOISE)) for each in modules):
                raise NotCoveredError("gradients or dropout are on")
            if not (fallback_reason := missed_hook(modules)):
                self.engine = checked_engine(model, reader, masks.tokens, on_gpu)
            self.fallback_reason = fallback_reason
        except NotCoveredError as error:
            self.fallback_reason = str(error)
        self.watch = ChangeDetector(model, modules, masks.by_hook_point.values())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """After Ctrl-C, the engine's cache may hold a token that the user's lacks."""
        try:
            yield
        except BaseException:
            self.caches.clear()
            raise


class FusedForward:
    def __init__(
        self,
        model: Any,
        masks: AttachedMasks,
        prepare: Callable[[], bool],
        note: Callable[..., None],
    ) -> None:
        """`prepare` lays the weights out, and says if they are a GPU's. `note` gets obstacles."""
        self._model, self._masks, self._prepare, self.note = model, masks, prepare, note
        self.__wrapped__ = type(model).forward.__get__(model)  # `generate` reads its signature
        self._reading: CachedEngine | None = None
        self._lock, self._next = threading.Lock(), threading.local()
        self._output, self._cache_name = causal_output(model)
        self.unsupported = arguments_read(model) - _UNDERSTOOD

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        ids, cache = args[0] if args else kwargs.get("input_ids"), cache_in(kwargs)
        expected = vars(self._next).pop("step", None)
        is_next = expected is not None and ids is expected[0]
        if not (is_next or is_decoding(args, kwargs)):
            output = None if expected else self._prefill(ids, cache, args, kwargs)
            return output or self._layer_by_layer(args, kwargs, has_scope=expected is None)
        fallback_reason, shared = self._call_fallback_reason(ids, args, kwargs), None
        if not fallback_reason:
            reading = expected[1] if is_next else self._current_reading()
            fallback_reason, shared = (None, expected[2]) if is_next else self._open(reading, cache)
        self.note(fallback_reason)
        if shared is None:
            return self._layer_by_layer(args, kwargs, has_scope=expected is None)

        assert ids is not None
        logits = self._decode(reading, int(ids), shared, is_next, kwargs)
        return self._answer(logits, cache, shared)

    def _prefill(self, ids: Any, cache: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """The output for a prompt on rounded weights, or None if it is the model's to run.

        Between the products, the model's own code takes a third of a short prompt's time.
        """
        is_prompt = type(ids) is Tensor and ids.dim() == 2 and ids.shape[1] > 1
        if not (is_prompt and type(keep := kwargs.get("logits_to_keep")) is int and keep == 1):
            return None
        positions, kinds = kwargs.get("position_ids"), kwargs.get("token_type_ids")
        if (
            self._call_fallback_reason(ids[:, :1], args, kwargs | {"position_ids": None})
            or cache_fallback_reason(cache)
            or not (ids.is_cpu and any(map(row_names, self._model.modules())))
            or (kinds is not None and kinds.any())
        ):
            return None
        reading, seen, count = self._current_reading(), cache.get_seq_length(), ids.shape[1]
        if (
            reading.fallback_reason
            or not reading.engine.has_prefill_kernel
            or reading.reader.depends_on_length
            or suits_matrix_unit(reading.reader.like.new_empty(count, 0))
            or not (positions is None or positions.flatten().equal(torch.arange(count) + seen))
        ):
            return None
        if not seen:
            begin_sharing(cache, reading.reader.decoder)
        if (shared := self._open(reading, cache)[1]) is None:
            return None
        prefix, cos_sin = self._masks.dense_prefix, reading.reader.cos_sin(seen, count)
        dense = count if isinstance(prefix, str) else prefix - seen
        with reading.writing():
            logits = shared.prefill(reading.engine, ids[0].tolist(), cos_sin, dense)
        return self._answer(logits.to(reading.reader.like.dtype), cache, shared)

    def _answer(self, logits: Tensor, cache: Any, shared: SharedCache) -> Any:
        # Its `__init__` alone would take a twentieth of a small model's step.
        output = self._output.__new__(self._output)
        output["logits"] = logits[None, None]
        output[self._cache_name] = cache
        shared.show_in(cache.layers)
        return output

    def _decode(
        self, reading: CachedEngine, token: int, shared: SharedCache, is_next: bool, kwargs: Any
    ) -> Tensor:
        seen, given = shared.own.tokens, kwargs.get("position_ids")
        position = seen if given is None else int(given)
        if (
            not is_next or position not in shared.cos_sin
        ):  # within `generate`, a run of them is kept
            table = reading.reader.cos_sin(position, _TURNS_AHEAD if is_next else 1)
            shared.cos_sin = dict(enumerate(table.split(1), position))
        # Positions that restart, as in packed sequences, count only where there is no mask.
        tokens_before = min(seen, position) if kwargs.get("attention_mask") is None else seen
        dense = self._masks.tokens.first_dense - tokens_before
        with reading.writing():
            logits = shared.step(reading.engine, token, shared.cos_sin[position], dense)
        return logits.to(reading.reader.like.dtype)

    def _layer_by_layer(self, args: Any, kwargs: dict[str, Any], has_scope: bool) -> Any:
        """The model's own forward. `AttachedMasks.enter` opens no scope if it expects a fused step."""
        if not has_scope:
            self._masks.tokens.enter(self._model, args, kwargs)  # its other hook closes it
        return self.__wrapped__(*args, **kwargs)

    def _current_reading(self) -> CachedEngine:
        with self._lock:
            if self._reading is None or self._reading.watch.has_changed():
                self._reading = None  # frees the weights that it holds
                on_gpu = self._prepare()
                self._reading = CachedEngine(self._model, self._masks, on_gpu)
            return self._reading

    def forget_weights(self) -> None:
        self._reading = None

    def _call_fallback_reason(
        self, ids: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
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
        if torch.is_grad_enabled():
            return "gradients or dropout are on"
        if torch.is_autocast_enabled(ids.device.type) or torch.jit.is_tracing():
            return "autocast or tracing is on"
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if mask is not None and not (type(mask) is Tensor and mask.dim() == 2 and mask.all()):
            return (
                cache_fallback_reason(cache_in(kwargs))
                or "the sequence has padding, or its own mask"
            )
        if positions is not None and positions.numel() != 1:
            return "the call gives several positions"
        return None

    def _open(self, reading: CachedEngine, cache: Any) -> tuple[str | None, SharedCache | None]:
        """An obstacle in the model or the cache, or else the engine's side of that cache."""
        config = self._model.config
        if not config.return_dict or any(getattr(config, name, False) for name in _OTHER_OUTPUTS):
            return "the model's config asks for another form of output", None
        if reading.fallback_reason:
            return reading.fallback_reason, None
        if (found := self.sharing(cache)) is not None:
            return None, found[1]
        if fallback_reason := cache_fallback_reason(cache, reading.reader.decoder):
            return fallback_reason, None
        shared = reading.caches[cache] = SharedCache(cache.layers, reading.reader.decoder)
        return None, shared

    def sharing(self, cache: Any) -> tuple[CachedEngine, SharedCache] | None:
        """The reading whose engine holds this whole cache, if there is one."""
        reading = self._reading
        shared = reading.caches.get(cache) if reading and hasattr(cache, "layers") else None
        return (reading, shared) if reading and shared and shared.serves(cache.layers) else None

    def expect(self, ids: Any, sharing: tuple[CachedEngine, SharedCache]) -> None:
        """This thread's next call, if it is of these ids, follows a step of the same `generate`."""
        self._next.step = ids, *sharing

    @property
    def is_next_token(self) -> bool:
        return "step" in vars(self._next)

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
        sharing = forward.sharing(cache) if is_next else None
        is_short = self._is_usual and forward.unsupported.isdisjoint(kwargs)
        if sharing and is_short and args[0].device == sharing[1].device:
            del kwargs["next_sequence_length"]
            if (positions := kwargs.get("position_ids")) is not None:
                kwargs["position_ids"] = positions[..., -1:]
            inputs = kwargs | {"input_ids": args[0][:, -1:]}
        else:
            inputs = self.__wrapped__(*args, **kwargs)
            ids = inputs.get("input_ids")
            if not kwargs.get("is_first_iteration") and ids is not None and ids.shape[-1] > 1:
                self._note_several_tokens(kwargs.get("use_cache") is False, cache_in(inputs))
        if sharing and cache_in(inputs) is cache:
            forward.expect(inputs.get("input_ids"), sharing)
        return inputs

    def _note_several_tokens(self, is_cache_off: bool, cache: Any) -> None:
        if is_cache_off or cache is not None:  # or else the model fills its cache anew, once
            drafts = "it checks several drafted tokens in each call"
            self._forward.note(_NO_CACHE if is_cache_off else drafts)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._model).prepare_inputs_for_generation, self._model)
