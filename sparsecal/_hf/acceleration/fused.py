"""Replaces a model's `forward`, and sends the calls that the engine can run to the fused step.

The fused step is one compiled call from a decoded token to its logits. transformers' `generate`
still calls the model as usual, so sampling, logits processors, stopping criteria and streamers
need no code here. Any call that the engine does not cover goes to the model's own `forward`.

A step streams all the weights through the CPU's caches. The Python code that follows it therefore
runs with cold caches, several times slower than usual, so this path does as little as it can.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsecal._engine.decoder import UnsupportedModelError, check_shapes
from sparsecal._hf.acceleration.changes import ChangeDetector, hook_fallback_reason
from sparsecal._hf.acceleration.generate_calls import (
    arguments_read,
    causal_output,
    has_default_prepare_inputs,
)
from sparsecal._hf.acceleration.parity import checked_engine
from sparsecal._hf.acceleration.shared_cache import (
    SharedCache,
    add_empty_layers,
    cache_fallback_reason,
)
from sparsecal._hf.acceleration.to_decoder import DecoderConverter, step_modules
from sparsecal._hf.quantization.matmul import suits_amx
from sparsecal._hf.quantization.packed_layers import row_names
from sparsecal._masking.mask_hooks import AttachedMasks
from sparsecal._model.transformers_facts import CACHE_NAMES, cache_in, is_decoding

# A module in training mode is random if one of these attributes is not zero.
_DROPOUT_ATTRIBUTES = ("p", "attention_dropout", "jitter_noise")
# Inside `generate`, RoPE's table is computed for this many positions at once, to save Python calls.
_ROPE_LOOKAHEAD = 64
# The fused step handles these arguments of `forward`.
_SUPPORTED_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", *CACHE_NAMES}
_SUPPORTED_ARGUMENTS |= {"use_cache", "logits_to_keep", "return_dict"}
# These flags ask for outputs that the fused step does not produce.
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_CACHE_IS_OFF = "the cache is off (use_cache=False)"
_IS_TRAINING = "gradients or dropout are on"


def _is_run_from(first: int, positions: Tensor, count: int) -> bool:
    """Say whether `positions` [..., count] count up from `first`, on each of their leading axes."""
    return positions.shape[-1] == count and bool((positions == torch.arange(count) + first).all())


class CachedEngine:
    """The engine built from a model. It is valid until a module, weight, hook or config changes.

    Attributes:
        fallback_reason: Why the model cannot use the fused step, or None. `converter` and `engine`
            may be read only if this is None.
        shared_caches: The engine's side of each transformers cache that it has written to.
        detector: Tells when this object has to be built again.
    """

    converter: DecoderConverter
    engine: Any

    def __init__(self, model: Any, masks: AttachedMasks, on_gpu: bool) -> None:
        modules = step_modules(model)
        self.shared_caches: WeakKeyDictionary[Any, SharedCache] = WeakKeyDictionary()
        self.fallback_reason: str | None = None
        try:
            self.converter = DecoderConverter(model, masks.by_hook_point, masks.dense_prefix)
            check_shapes(self.converter.decoder)
            if not (self.converter.is_laid_out and (on_gpu or self.converter.reference.is_cpu)):
                raise UnsupportedModelError("its weights are not where the kernels read them")
            if any(m.training and any(map(vars(m).get, _DROPOUT_ATTRIBUTES)) for m in modules):
                raise UnsupportedModelError(_IS_TRAINING)
            if reason := hook_fallback_reason(modules):
                raise UnsupportedModelError(reason)
            self.engine = checked_engine(model, self.converter, masks.tokens, on_gpu)
        except UnsupportedModelError as error:
            self.fallback_reason = str(error)
        self.detector = ChangeDetector(model, modules, masks.by_hook_point.values())

    @contextmanager
    def dropping_caches_on_error(self) -> Iterator[None]:
        """Forget the shared caches if the block raises.

        After Ctrl-C, the engine's cache may hold a token that the user's cache lacks.
        """
        try:
            yield
        except BaseException:
            self.shared_caches.clear()
            raise


class FusedForward:
    """A model's `forward` that takes the fused step where it can, and else the class's own.

    Attributes:
        report: The callback that records each token's path.
        unsupported: The arguments that the model's own `forward` acts on and the step does not.
    """

    def __init__(
        self,
        model: Any,
        masks: AttachedMasks,
        prepare: Callable[[], bool],
        report: Callable[[str | None], None],
    ) -> None:
        """Wrap the `forward` of a model's class. The first call that needs the engine builds it.

        Args:
            model: A transformers model of a family that has a fused step.
            masks: The masks that are attached to the model.
            prepare: Transposes the weights for the kernels, and returns True if they are on a GPU.
            report: Called with None for each fused step, and with the reason for each fallback.
        """
        self._model, self._masks, self._prepare, self.report = model, masks, prepare, report
        # `generate` inspects the signature of `forward`, which `inspect` finds through this name.
        self.__wrapped__ = type(model).forward.__get__(model)
        self._cached: CachedEngine | None = None
        self._lock, self._expected = threading.Lock(), threading.local()
        self._output_class, self._cache_name = causal_output(model)
        self.unsupported = arguments_read(model) - _SUPPORTED_ARGUMENTS

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        ids, cache = args[0] if args else kwargs.get("input_ids"), cache_in(kwargs)
        # `NextInputs` announces a call that follows a fused step of the same `generate`. Such a
        # call reuses the engine and the shared cache without checking either again.
        expected = vars(self._expected).pop("step", None)
        is_next = expected is not None and ids is expected[0]
        keeps_fp32 = vars(self._expected).pop("is_generating", False)
        if not (is_next or is_decoding(args, kwargs)):
            output = None if expected else self._prefill(ids, cache, args, kwargs, keeps_fp32)
            return output or self._layer_by_layer(args, kwargs, has_scope=expected is None)
        reason, shared = self._call_fallback_reason(ids, args, kwargs), None
        if not reason:
            cached = expected[1] if is_next else self._current_engine()
            reason, shared = (None, expected[2]) if is_next else self._share_cache(cached, cache)
        self.report(reason)
        if shared is None:
            return self._layer_by_layer(args, kwargs, has_scope=expected is None)

        assert ids is not None
        logits = self._decode(cached, int(ids), shared, is_next, kwargs)
        return self._model_output(logits, cache, shared, keeps_fp32)

    def _prefill(
        self, ids: Any, cache: Any, args: tuple[Any, ...], kwargs: Any, keeps_fp32: bool
    ) -> Any:
        """Run a prompt on quantized weights in the engine, or return None if the model must run it.

        The model's own code between the matmuls would take a third of a short prompt's time.
        """
        is_prompt = type(ids) is Tensor and ids.dim() == 2 and ids.shape[1] > 1
        if not (is_prompt and type(keep := kwargs.get("logits_to_keep")) is int and keep == 1):
            return None
        positions, token_types = kwargs.get("position_ids"), kwargs.get("token_type_ids")
        first_position = None if positions is None else positions[..., :1]
        if (
            self._call_fallback_reason(ids[:, :1], args, kwargs | {"position_ids": first_position})
            or cache_fallback_reason(cache)
            or not (ids.is_cpu and any(map(row_names, self._model.modules())))
            or (token_types is not None and token_types.any())
        ):
            return None
        cached, past, count = self._current_engine(), int(cache.get_seq_length()), ids.shape[1]
        if cached.fallback_reason:
            return None
        has_amx = suits_amx(cached.converter.reference.new_empty(count, 0))
        if (
            not cached.engine.has_prefill_kernel
            or cached.converter.rope_depends_on_length
            or (has_amx and not cached.engine.has_int8_prefill)
            or not (positions is None or _is_run_from(past, positions, count))
        ):
            return None
        if not past:
            add_empty_layers(cache, cached.converter.decoder)
        if (shared := self._share_cache(cached, cache)[1]) is None:
            return None
        prefix, cos_sin = self._masks.dense_prefix, cached.converter.cos_sin(past, count)
        # The only string that a dense prefix can be is "prompt".
        dense = count if isinstance(prefix, str) else prefix - past
        with cached.dropping_caches_on_error():
            logits = shared.prefill(cached.engine, ids[0].tolist(), cos_sin, dense)
        return self._model_output(logits, cache, shared, keeps_fp32)

    def _model_output(
        self, logits: Tensor, cache: Any, shared: SharedCache, keeps_fp32: bool
    ) -> Any:
        """Update the transformers cache, and wrap it and the logits [vocabulary] as an output."""
        shared.update_views(cache.layers)
        # The output's `__init__` is skipped: it would take a twentieth of a small model's step.
        output = self._output_class.__new__(self._output_class)
        dtype = torch.float32 if keeps_fp32 else shared.kv_cache.cache_groups[0].keys.dtype
        output["logits"] = logits.to(dtype)[None, None]
        output[self._cache_name] = cache
        return output

    def _decode(
        self, cached: CachedEngine, token: int, shared: SharedCache, is_next: bool, kwargs: Any
    ) -> Tensor:
        """Run the fused step on one token, and return the logits [vocabulary] that follow it."""
        past, position_ids = shared.kv_cache.tokens, kwargs.get("position_ids")
        position = past if position_ids is None else int(position_ids.flatten()[-1])
        # Between two direct calls the model's RoPE may change, so only `generate` looks ahead.
        if not is_next or position not in shared.cos_sin:
            table = cached.converter.cos_sin(position, _ROPE_LOOKAHEAD if is_next else 1)
            shared.cos_sin = dict(enumerate(table.split(1), position))
        # Positions that restart, as in packed sequences, start a new dense prefix. They count only
        # where there is no attention mask.
        tokens_before = min(past, position) if kwargs.get("attention_mask") is None else past
        dense = self._masks.tokens.first_dense - tokens_before
        with cached.dropping_caches_on_error():
            return shared.step(cached.engine, token, shared.cos_sin[position], dense)

    def _layer_by_layer(self, args: Any, kwargs: dict[str, Any], has_scope: bool) -> Any:
        """Call the model's own `forward`.

        The masks need a scope, which tells them about this call's tokens. Their pre-hook opens none
        if it expects a fused step, so it is opened here. Their forward hook closes it as usual.
        """
        if not has_scope:
            self._masks.tokens.enter(self._model, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _current_engine(self) -> CachedEngine:
        """Return the cached engine, after building it again if the model has changed."""
        with self._lock:
            if self._cached is None or self._cached.detector.has_changed():
                # The old engine goes first, since it keeps the old weights in memory.
                self.drop_engine()
                on_gpu = self._prepare()
                self._cached = CachedEngine(self._model, self._masks, on_gpu)
            return self._cached

    def drop_engine(self) -> None:
        """Drop the cached engine, and with it the references that it holds to the weights."""
        self._cached = None

    def _call_fallback_reason(self, ids: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        """Say why the fused step cannot serve a call with these arguments, or return None."""
        if type(ids) is not Tensor or ids.shape != (1, 1) or ids.is_floating_point():
            return "the call is not of one sequence, as with a batch or beams"
        if args[1:]:
            return "the call has positional arguments besides input_ids"
        if kwargs.get("use_cache") is False:
            return _CACHE_IS_OFF
        for name in kwargs.keys() & self.unsupported:
            # `generate` gives a multimodal model an empty dict for the images that a prompt lacks.
            may_be_empty = name in _EXTRA_OUTPUTS or type(kwargs[name]) is dict
            if kwargs[name] is not None and (not may_be_empty or kwargs[name]):
                return f"the call gives {name}"
        if kwargs.get("return_dict") is False or type(kwargs.get("logits_to_keep") or 0) is not int:
            return "the call asks for another form of output"
        if torch.is_grad_enabled():
            return _IS_TRAINING
        if torch.is_autocast_enabled(ids.device.type) or torch.jit.is_tracing():
            return "autocast or tracing is on"
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if mask is not None and not (type(mask) is Tensor and mask.dim() == 2 and mask.all()):
            # A static cache comes with a prepared mask, and then the cache is the real reason.
            cache_reason = cache_fallback_reason(cache_in(kwargs))
            return cache_reason or "the sequence has padding, or a custom attention mask"
        if positions is None:
            # Qwen3.5 shifts the positions that follow an image by this much.
            shift = vars(self._model.base_model).get("rope_deltas")
            is_shifted = shift is not None and shift.any()
            return (
                "an earlier call had images, and this one has no positions" if is_shifted else None
            )
        # Qwen3.5's last three positions are for time, height and width. They are equal for text.
        if positions.shape[-2:].numel() != 1 or len(set(positions.flatten().tolist()[-3:])) != 1:
            return "the call gives several positions"
        return None

    def _share_cache(
        self, cached: CachedEngine, cache: Any
    ) -> tuple[str | None, SharedCache | None]:
        """Return `(None, the engine's side of the cache)`, or else `(a fallback reason, None)`."""
        config = self._model.config
        if not config.return_dict or any(getattr(config, name, False) for name in _EXTRA_OUTPUTS):
            return "the model's config asks for another form of output", None
        if cached.fallback_reason:
            return cached.fallback_reason, None
        if sharing := self.find_shared(cache):
            return None, sharing[1]
        if reason := cache_fallback_reason(cache, cached.converter.decoder):
            return reason, None
        shared = cached.shared_caches[cache] = SharedCache(cache.layers, cached.converter.decoder)
        return None, shared

    def find_shared(self, cache: Any) -> tuple[CachedEngine, SharedCache] | None:
        """Return the engine and its side of a cache, if the two sides are still in sync."""
        if (cached := self._cached) is None or not hasattr(cache, "layers"):
            return None
        shared = cached.shared_caches.get(cache)
        return (cached, shared) if shared and shared.is_in_sync(cache.layers) else None

    def expect(self, ids: Any, sharing: tuple[CachedEngine, SharedCache]) -> None:
        """Announce that this thread's next call, if it has these ids, continues a `generate`."""
        self._expected.step = ids, *sharing

    def expect_generate(self) -> None:
        """Announce that this thread's next call comes from `generate`, which wants fp32 logits.

        Rounding them to bf16 first would tie tokens that the engine and the server tell apart.
        """
        self._expected.is_generating = True

    @property
    def is_next_token(self) -> bool:
        """Say whether `expect` has announced this thread's call. The masks' pre-hook reads this."""
        return "step" in vars(self._expected)

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy or a pickle of the model the class's own `forward`, with no kernels."""
        return partial, (type(self._model).forward, self._model)


class NextInputs:
    """Replaces `prepare_inputs_for_generation`, with a shortcut between two fused steps.

    It also tells `FusedForward` that the next call continues the same `generate`. So the model is
    checked for changes only once in each `generate`, but at every direct call.
    """

    def __init__(self, model: Any, forward: FusedForward) -> None:
        self._model, self._forward = model, forward
        self._is_default = has_default_prepare_inputs(model)
        self.__wrapped__ = type(model).prepare_inputs_for_generation.__get__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        forward, cache = self._forward, cache_in(kwargs)
        is_prompt = "is_first_iteration" in kwargs
        is_next = not is_prompt and len(args) == 1 and kwargs.get("next_sequence_length") == 1
        sharing = forward.find_shared(cache) if is_next else None
        has_shortcut = self._is_default and forward.unsupported.isdisjoint(kwargs)
        if sharing and has_shortcut and args[0].device == sharing[1].device:
            del kwargs["next_sequence_length"]
            if (positions := kwargs.get("position_ids")) is not None:
                kwargs["position_ids"] = positions[..., -1:]
            inputs = kwargs | {"input_ids": args[0][:, -1:]}
        else:
            inputs = self.__wrapped__(*args, **kwargs)
            ids = inputs.get("input_ids")
            # `forward` takes a call of several tokens for a prompt, so its reason is reported here.
            if not kwargs.get("is_first_iteration") and ids is not None and ids.shape[-1] > 1:
                if kwargs.get("use_cache") is False:
                    forward.report(_CACHE_IS_OFF)
                # Without a cache, the model is only refilling one that it dropped, as Phi-3 does.
                elif cache_in(inputs) is not None:
                    forward.report("it checks several drafted tokens in each call")
        if sharing and cache_in(inputs) is cache:
            forward.expect(inputs.get("input_ids"), sharing)
        forward.expect_generate()
        return inputs

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy or a pickle of the model the class's own method."""
        return partial, (type(self._model).prepare_inputs_for_generation, self._model)
