"""Opens an exported folder on one of the two back ends: the engine, or the transformers model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from sparsecal._engine.decoder import UnsupportedModelError
from sparsecal._engine.folder import open_engine
from sparsecal._engine.gemv import MAX_TOKENS
from sparsecal._errors import InputError
from sparsecal._hub import hub_file, may_be_id
from sparsecal._machine import free_memory
from sparsecal._run.export_manifest import CODE_FILE, is_export
from sparsecal._serve.sampling import SamplingParams
from sparsecal._serve.tokenizer import Json, ServedTokenizer
from sparsecal._utils import one_line

_SAMPLING_SETTINGS = {field.name for field in fields(SamplingParams)}
# These settings of a generation config are followed, or make no difference to an answer.
_KNOWN_SETTINGS = _SAMPLING_SETTINGS | {
    *("do_sample", "max_new_tokens", "max_length", "stop_strings", "eos_token_id"),
    *("bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "transformers_version"),
    *("_from_model_config", "output_attentions", "output_hidden_states", "return_dict_in_generate"),
}
# These settings ask for nothing if they are 1. Any other does if it is 0, false or empty.
_FACTORS = {
    *("typical_p", "num_beams", "num_beam_groups", "num_return_sequences", "length_penalty"),
    *("guidance_scale", "encoder_repetition_penalty"),
}
_TOP_K_OF_TRANSFORMERS = 50
# A template may write this many last tokens of a generation prompt differently once the reply has
# become history.
GENERATION_PROMPT_TOKENS = 8


class Cache(Protocol):
    """The state of one sequence, which holds its first `tokens` tokens."""

    tokens: int

    @property
    def capacity(self) -> int:
        """The number of tokens for which memory has been taken."""

    def checkpoint(self) -> None:
        """Make the present length one that the cache can return to."""

    def reusable_length(self, tokens: int) -> int:
        """Return the longest length, of at most `tokens`, that the cache can return to."""

    def trim(self, tokens: int) -> None:
        """Keep at most this many tokens."""

    def copy(self, tokens: int) -> Self:
        """Return a new cache of the first tokens."""


class Backend(Protocol):
    """Runs a model. `Engine` documents the methods."""

    def new_cache(self) -> Any: ...

    def warm_up(self) -> None: ...

    def prefill(self, tokens: Sequence[int], cache: Any, is_last: bool = True) -> np.ndarray: ...

    def step(self, token: int, cache: Any) -> np.ndarray: ...


@dataclass
class ServedModel:
    """A back end, with all else that generating needs. Nothing here reads the folder again.

    Attributes:
        backend: Runs the model.
        tokenizer: Its tokenizer.
        generation_config: The settings of its generation config that are not None.
        context: The most tokens of a prompt and its answer.
        vocabulary: The number of tokens that the model can read.
        outputs: The number of its logits.
        reuses_prefixes: Whether its caches can be cut back to a prefix, and then be continued.
        block_size: Its prefill handles tokens in blocks of this many, and a token's last bits
            depend on the rest of its block. So only whole blocks are reused.
        is_recurrent: Whether its caches can be cut back only to a checkpoint.
    """

    backend: Backend
    tokenizer: ServedTokenizer
    generation_config: Json
    context: int
    vocabulary: int
    outputs: int
    reuses_prefixes: bool = True
    block_size: int = 1
    is_recurrent: bool = False

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end a completion."""
        stated = self.generation_config.get("eos_token_id", self.tokenizer.tokenizer.eos_token_id)
        return [stated] if isinstance(stated, int) else list(stated or ())

    @cached_property
    def chat_end_tokens(self) -> list[int]:
        """The tokens that end a chat's reply. A tuned model's config may lack its tokenizer's."""
        tokens = [*self.end_tokens, self.tokenizer.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    @property
    def stops(self) -> list[str]:
        """The stop strings of the generation config."""
        stated = self.generation_config.get("stop_strings") or []
        return [stated] if isinstance(stated, str) else stated

    def sampling(self, **requested: Any) -> SamplingParams:
        """Combine a request's sampling settings with the folder's, which stand in for each None.

        Decoding is greedy, unless the folder says to sample, or the request gives a temperature or
        a filter.
        """
        requested = {name: value for name, value in requested.items() if value is not None}
        config = self.generation_config
        defaults = {name: config[name] for name in _SAMPLING_SETTINGS & config.keys()}
        if config.get("do_sample"):
            defaults.setdefault("top_k", _TOP_K_OF_TRANSFORMERS)
        elif not requested.keys() & {"top_p", "top_k", "min_p"}:
            defaults["temperature"] = 0.0
        return SamplingParams(**defaults | requested)


def unfollowed_settings(generation_config: Json) -> list[str]:
    """List the settings of a generation config that ask for something which the sampler lacks."""
    return [
        name
        for name, value in generation_config.items()
        if name not in _KNOWN_SETTINGS and value and not (name in _FACTORS and value == 1)
    ]


def locate(name: str) -> Path:
    """Return an exported folder by its path or its Hub id, and download it if need be."""
    if is_export(folder := Path(name).expanduser()):
        return folder
    if not (may_be_id(name) and (code_file := hub_file(name, CODE_FILE))):
        problem = "is not an exported folder" if folder.exists() else "is not here or on the Hub"
        raise InputError(f"{name} {problem}: give what `ship` or `export --format hf` wrote")
    from huggingface_hub import snapshot_download  # This is slow to import.

    return Path(snapshot_download(name, revision=code_file.parent.name))


def read_json(path: Path) -> Json:
    """Read a JSON object, or return an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def open_tokenizer(folder: Path, parse_control_tokens: bool = False) -> ServedTokenizer:
    """Open a folder's tokenizer without importing torch, which `AutoTokenizer` would do."""
    from transformers import PreTrainedTokenizerFast

    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise InputError(f"{folder} has no usable tokenizer: {one_line(error)}") from error
    return ServedTokenizer(tokenizer, parse_control_tokens)


def open_on_engine(folder: Path, tokenizer: ServedTokenizer, context: int | None) -> ServedModel:
    """Open an exported folder on the engine.

    Args:
        folder: The folder.
        tokenizer: Its tokenizer.
        context: The number of tokens that the engine must be able to hold, if that is known.

    Returns:
        The model.

    Raises:
        UnsupportedModelError: If the engine cannot run the folder as transformers would.
    """
    config = read_json(folder / "config.json")
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    # Weights that are not quantized are copied in any case.
    is_quantized = bool((config.get("quantization_config") or {}).get("weights"))
    engine = open_engine(folder, in_memory=is_quantized and 2 * size < free_memory())
    decoder = engine.decoder
    if context and context > decoder.context:
        raise UnsupportedModelError(f"the engine holds only {decoder.context:,} of its tokens")
    settings = read_json(folder / "generation_config.json")
    settings = {"eos_token_id": config.get("eos_token_id")} | _without_none(settings)
    sizes = decoder.context, decoder.vocabulary, decoder.head.outputs
    block_size = 1 if engine.has_prefill_kernel else MAX_TOKENS
    caching = True, block_size, bool(decoder.recurrences)
    return ServedModel(engine, tokenizer, _without_none(settings), *sizes, *caching)


def wrap_transformers(
    model: Any, tokenizer: ServedTokenizer, **generate_options: Any
) -> ServedModel:
    """Put a loaded transformers model behind the engine's interface.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer.
        generate_options: If any are given, the back end applies the logits processors that
            transformers' `generate` makes from them and from the generation config.

    Returns:
        The model.
    """
    from sparsecal._hf.acceleration.backend import TransformersBackend  # This imports torch.

    backend = TransformersBackend(model, generate_options)
    settings = _without_none(model.generation_config.to_diff_dict())
    sizes = backend.context, backend.vocabulary, backend.outputs
    return ServedModel(backend, tokenizer, settings, *sizes, backend.reuses_prefixes)


def _without_none(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if value is not None}
