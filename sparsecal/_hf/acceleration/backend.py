"""Puts a transformers model behind the engine's interface of cache, prefill and step.

The server and `sparsecal generate` use this back end for every model that the engine cannot run.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.fused import FusedForward
from sparsecal._model.transformers_facts import context_length, is_causal_language_model

# A model takes its cache, and returns it, under one of these names.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# The warm-up prefills this many tokens, which is enough to use the kernels of a long prompt.
_WARM_UP_TOKENS = 9
# The sampler applies these settings, so transformers' logits processors must not.
_LEFT_TO_SAMPLER = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None}


@dataclass
class TransformersCache:
    """One sequence's state.

    Attributes:
        state: The model's own cache, or None before the first call.
        ids: The tokens in it.
        prompt_state: For a cache that cannot be cut back, a copy of it at the end of the prompt.
        processors: The logits processors for the answer to that prompt, if there are any.
    """

    state: Any = None
    ids: list[int] = field(default_factory=list)
    prompt_state: Any = None
    processors: Any = None

    @property
    def tokens(self) -> int:
        return len(self.ids)

    capacity = tokens

    def checkpoint(self) -> None:
        """Copy the state at the end of a prompt, for a cache that cannot be cut back."""
        self.prompt_state = copy.deepcopy(self.state)

    def reusable_length(self, tokens: int) -> int:
        """Return how many of the first tokens a cache that can be cut back would keep."""
        return min(tokens, self.tokens)

    def trim(self, tokens: int) -> None:
        """Keep at most this many tokens. A recurrent state can only go back to its prompt's end."""
        if tokens >= self.tokens:
            return
        if self.prompt_state is not None:
            self.state = copy.deepcopy(self.prompt_state)
        elif self.state is not None:
            self.state.crop(tokens - self.tokens)
        del self.ids[tokens:]

    def copy(self, tokens: int) -> "TransformersCache":
        """Return a new cache of the first tokens."""
        duplicate = TransformersCache(copy.deepcopy(self.state), list(self.ids))
        duplicate.trim(tokens)
        return duplicate


class TransformersBackend:
    """Runs a transformers model on one sequence at a time.

    Attributes:
        context: The most tokens of a sequence.
        vocabulary: The number of tokens that the model can read.
        outputs: The number of its logits.
        reuses_prefixes: Whether a cache can be cut back and continued. If not, a prompt must be
            prefilled whole, into an empty cache.
    """

    def __init__(self, model: Any, generate_options: dict[str, Any]) -> None:
        """Call the model once, to learn what kind of cache it has.

        Args:
            model: A causal language model.
            generate_options: If not empty, the logits go through the processors that `generate`
                makes from these options and from the generation config.

        Raises:
            InputError: If the model is of another kind.
        """
        if not is_causal_language_model(model):
            raise InputError(f"{type(model).__name__} is not a causal language model")
        self._model, self._generate_options = model, generate_options
        # An offloaded model says that it is on the meta device.
        self._device = "cpu" if model.device.type == "meta" else model.device
        parameters = signature(type(model).forward).parameters
        self._cache_name = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self.context = context_length(model.config)
        self.vocabulary = model.config.get_text_config().vocab_size

        # Some kinds of RoPE change their frequencies once a sequence passes a certain length.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        self._rope_switch = rope["original_max_position_embeddings"] if is_longrope else None
        self.outputs = len(self._forward([0, 0], probe := TransformersCache()))
        if probe.state is None:
            warn("the model returns no cache, so each token runs the whole sequence again")
        layers = getattr(probe.state, "layers", None) or [None]
        self.reuses_prefixes = rope.get("rope_type") not in ("longrope", "dynamic") and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers
        )

    def new_cache(self) -> TransformersCache:
        """Create an empty cache. One that can be cut back keeps tokens past a sliding window."""
        return TransformersCache(DynamicCache() if self.reuses_prefixes else None)

    def warm_up(self) -> None:
        """Compile the kernels, or load them from the disk cache."""
        self._forward([0] * min(_WARM_UP_TOKENS, self.context - 1), cache := self.new_cache())
        self._forward([0], cache)

    def prefill(
        self, tokens: Sequence[int], cache: TransformersCache, is_last: bool = True
    ) -> np.ndarray:
        """Add a prompt, or its next chunk, to the cache, and return the logits that follow."""
        tokens = list(tokens)
        if len(tokens) == 1 and cache.ids:
            # The masks would take a single token for a decoded one.
            tokens.insert(0, cache.ids[-1])
            cache.trim(cache.tokens - 1)
        logits = self._forward(tokens, cache)
        if not self.reuses_prefixes:
            cache.checkpoint()
        if is_last and self._generate_options:
            cache.processors = self._logits_processors(cache.ids)
        return self._process(logits, cache)

    def step(self, token: int, cache: TransformersCache) -> np.ndarray:
        """Decode one token, add it to the cache, and return the logits that follow."""
        if cache.tokens == self._rope_switch:
            # As in `generate`, the earlier tokens are computed again with the new frequencies.
            cache.state = None
        return self._process(self._forward([token], cache), cache)

    @torch.inference_mode()
    def _forward(self, tokens: list[int], cache: TransformersCache) -> torch.Tensor:
        new_tokens = cache.ids + tokens if cache.state is None else tokens
        options: dict[str, Any] = {"use_cache": True} | self._options
        if self._cache_name:
            options[self._cache_name] = cache.state
        if isinstance(self._model.forward, FusedForward):
            self._model.forward.expect_generate()
        output = self._model(input_ids=torch.tensor([new_tokens], device=self._device), **options)
        cache.state = output.get(self._cache_name)
        cache.ids += tokens
        return output.logits[0, -1].float()

    def _logits_processors(self, prompt: list[int]) -> Any:
        """Return the logits processors that `generate` would use for a prompt."""
        ids = torch.tensor([prompt], device=self._device)
        options = self._generate_options | {"num_beams": 1, "repetition_penalty": 1.0}
        return self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            stop_strings=None,
            custom_generate=lambda model, input_ids, logits_processor, **_: logits_processor,
            **options | (_LEFT_TO_SAMPLER if options.get("do_sample") else {}),
        )

    def _process(self, logits: torch.Tensor, cache: TransformersCache) -> np.ndarray:
        if cache.processors:
            # A processor may write into the logits, which a tensor from inference mode forbids.
            logits = logits.clone()
            ids = torch.tensor([cache.ids], device=logits.device)
            logits = cache.processors(ids, logits[None])[0]
        return logits.cpu().numpy()
