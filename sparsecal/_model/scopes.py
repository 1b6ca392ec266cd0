"""Reads one call's arguments: which tokens are padding, which open a sequence, which are prompt."""

import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError, warn
from sparsecal._model.modes import in_func_transform
from sparsecal._model.transformers_facts import (
    CACHE_NAMES,
    MANY,
    OTHER_STATES,
    cache_in,
    cache_length,
    is_causal,
    is_static,
    is_transformers_model,
    pad_ids_of,
    parameter_names,
)
from sparsecal._model.wrappers import unwrap
from sparsecal._run.plan import PROMPT, DensePrefix
from sparsecal._utils import IGNORED_LABEL

Arguments = Mapping[str, Any]


def first(arguments: Arguments, *names: str) -> Any:
    for name in names:
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def is_matrix(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() == 2


def cached_tokens(arguments: Arguments) -> int | Tensor | None:
    """How many tokens came before this call. None if there is a cache that does not say."""
    cache = first(arguments, *CACHE_NAMES, *OTHER_STATES)
    if cache is None or isinstance(cache, bool) or (isinstance(cache, tuple | list) and not cache):
        return MANY if isinstance(arguments.get("state"), list) else 0  # RWKV's
    return cache_length(cache)


def given_positions(arguments: Arguments, tokens: Tensor) -> Tensor | None:
    """[batch, tokens] or [tokens]: each token's place in its sequence, if the call says it."""
    given = first(arguments, "position_ids", "input_pos", "cache_position", "start_pos")
    if isinstance(given, int):
        return given + torch.arange(tokens.shape[1], device=tokens.device)
    if not isinstance(given, Tensor) or given.dim() not in (1, 2):
        return None
    return given if given.shape[-1] == tokens.shape[1] else None


def with_cached(tokens: Tensor, mask: Any, past: int | Tensor | None) -> Tensor | None:
    """[batch, cached + tokens]: False at padding, from the start of the sequences."""
    if torch.compiler.is_compiling():
        return None
    if is_matrix(mask):
        return mask > 0
    if not isinstance(past, int) or past in (0, MANY):
        return None
    return tokens.new_ones((), dtype=torch.bool).expand(len(tokens), past + tokens.shape[1])


def ending_now(mask: Tensor, tokens: int, past: int | Tensor) -> Tensor:
    """A static cache's mask runs on to the cache's capacity: move that blank tail to the front."""
    columns = torch.arange(mask.shape[1], device=mask.device) + (past + tokens - mask.shape[1])
    return mask[:, columns.clamp(0, mask.shape[1] - 1)] * (columns >= 0)


def real_in_packed(ids: Any, positions: Any, pad_ids: Sequence[int]) -> Tensor | None:
    """[batch, tokens]: False at the padding of rows that hold documents end to end.

    They come with no mask, and the padding looks like one more document: its positions restart.
    It ends its row, and is one token over and over. If that comes once, it is one of `pad_ids`.
    """
    if not (is_matrix(ids) and is_matrix(positions) and 1 < ids.shape[1] == positions.shape[1]):
        return None
    is_tail = (ids != ids[:, -1:]).flip(1).cumsum(1).flip(1) == 0
    restarts = torch.nn.functional.pad(positions[:, 1:] == 0, (1, 0)).to(ids.device)
    padding = (is_tail & restarts).cumsum(1) > 0
    is_sure = padding.sum(1, keepdim=True) > 1
    for token in pad_ids:
        is_sure = is_sure | (ids[:, -1:] == token)
    return ~(padding & is_sure)


def with_features(arguments: Arguments) -> Arguments:
    """With the entries of the one dict of features among them, as a SentenceTransformer gets."""
    found = [
        value
        for name, value in arguments.items()
        if isinstance(value, Mapping) and name != "attention_mask" and "attention_mask" in value
    ]
    return {**found[0], **arguments} if len(found) == 1 else arguments


def real_in_prepared(
    arguments: Arguments, mask: Any, tokens: Tensor, past: int | Tensor | None
) -> Tensor | None:
    """[batch, tokens]: False at padding, for a call that has no [batch, tokens] mask."""
    length, ends = tokens.shape[1], arguments.get("cu_seq_lens_q")
    if isinstance(ends, Tensor) and len(tokens) == 1:  # sequences end to end, then any padding
        return torch.arange(length, device=ends.device)[None] < ends[-1]
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    if not isinstance(mask, Tensor) or mask.dim() not in (3, 4):
        return None
    # In [batch, heads, queries, keys], a real token attends to itself.
    mask = (mask[:, 0] if mask.dim() == 4 else mask).expand(-1, length, -1)
    queries = torch.arange(length, device=mask.device)
    last = (queries + mask.shape[-1] - length).clamp(min=0)  # a sliding cache drops earlier keys
    own = mask[:, queries, last if past is None else torch.minimum(queries + past, last)]
    return own > -1 if own.is_floating_point() else own > 0


_OWN_CACHES = (*OTHER_STATES, "state", "input_pos", "start_pos")  # of models with their own kind
_replay = threading.local()


def first_dense(prefix: DensePrefix) -> int:
    """How many tokens at the start of a sequence stay dense, even if they come one at a time."""
    return 1 if prefix == PROMPT else prefix


@contextmanager
def as_if_decoded(decoded: Tensor | None) -> Iterator[None]:
    """Let one pass over whole sequences treat these tokens [batch, tokens] as decoded ones."""
    earlier, _replay.decoded = getattr(_replay, "decoded", None), decoded
    try:
        yield
    finally:
        _replay.decoded = earlier


def _asks_for_a_prompt(arguments: Arguments) -> bool:
    """Whether a call comes from generation, or asks for a cache or for the last logits alone."""
    keep, cache = arguments.get("logits_to_keep"), first(arguments, *CACHE_NAMES, *_OWN_CACHES)
    if arguments.get("use_cache") or cache is not None or (isinstance(keep, int) and keep == 1):
        return True
    # With its cache off, `generate` calls some models exactly as a script that scores them does.
    frames = () if torch.compiler.is_compiling() else traceback.walk_stack(None)
    return any(frame.f_code.co_qualname == "GenerationMixin.generate" for frame, _ in frames)


def decoded_among(tokens: Tensor, arguments: Arguments, is_prompt: bool) -> Tensor:
    """[batch, tokens]: True at those of a call's tokens [batch, tokens, ...] that count as decoded.

    In a call that may be a prompt, they are the tokens that come alone. Any other call scores or
    trains the model as it would decode, so all its tokens count.
    """
    shape, replayed = tokens.shape[:2], getattr(_replay, "decoded", None)
    if replayed is None:
        ends = arguments.get("cu_seq_lens_q")
        if not (is_prompt and isinstance(ends, Tensor) and shape[0] == 1):
            return tokens.new_full(shape, shape[1] == 1 or not is_prompt, dtype=torch.bool)
        # Continuous batching puts its requests end to end in one row.
        places = torch.arange(shape[1], device=ends.device, dtype=ends.dtype)
        request = torch.searchsorted(ends[1:].contiguous(), places, right=True)
        return (ends.diff()[request.clamp(max=len(ends) - 2)] == 1)[None].to(tokens.device)
    if replayed.shape[0] != shape[0] or replayed.shape[1] > shape[1]:
        raise InputError(
            f"the model turns {tuple(replayed.shape)} tokens into {tuple(shape)}, so its prompt "
            "cannot be told from its reply: score it with a number as dense_prefix"
        )
    added = shape[1] - replayed.shape[1]  # as by prompt tuning, or for an image, in front
    return torch.nn.functional.pad(replayed.to(tokens.device), (added, 0))


_TORCH_MASKS = ("tgt_key_padding_mask", "src_key_padding_mask")
_MEMORY_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask")
_PATCH_AREAS = (1, 4, 16, 64, 256)


class Scope(NamedTuple):
    """What one call of a model, encoder or decoder knows about its tokens."""

    real: Tensor | None = None  # [batch, tokens]
    dense: Tensor | None = None  # [batch, tokens]
    memory: Tensor | None = None  # the encoder's output, which cross-attention reads
    memory_real: Tensor | None = None
    memory_may_change: bool = False  # it may pass other layers before cross-attention
    # Whether its own tokens may be as many as the memory's, so that no shape tells them apart.
    memory_is_alike: bool = False
    head_tokens: slice | Tensor | None = None  # transformers' logits_to_keep
    seq2seq: bool = False
    sequence_first: bool = False
    with_cached: Tensor | None = None  # [batch, cached + tokens]: `real`, from the sequence's start
    serves_inner_models: bool = False  # a model inside it gets the same tokens, so reuses it
    routed: list[Tensor] | None = None  # what a block of experts deals out; see tokens.py
    lost: bool = False  # there is padding, but these rows could not be traced to their tokens
    may_decode: bool = False  # its tokens come left to right, so some may be decoded ones
    is_prompt: bool | None = None  # whether the user's call may be one. None until that matters


NO_SCOPE = Scope()


def _unless_all(rows: Tensor | None, value: bool) -> Tensor | None:
    """None if all equal `value`, which spares every layer work. A GPU is not waited for."""
    if rows is None or torch.compiler.is_compiling() or not rows.is_cpu or in_func_transform():
        return rows
    return None if bool((rows == value).all()) else rows


def decodes_tokens(model: nn.Module) -> bool:
    """Whether this model, or one inside it, may be given its tokens one at a time."""
    flags = [is_causal(module) for module in model.modules() if is_transformers_model(module)]
    return any(flags) if flags else any(isinstance(m, nn.Embedding) for m in model.modules())


class Owner:
    """A module that opens a scope, and how to read its arguments."""

    reads_values = False  # whether it must see its input before any mask does

    def __init__(self, module: nn.Module, is_root: bool, dense_prefix: DensePrefix) -> None:
        self.dense_prefix, self.keeps_prompt = first_dense(dense_prefix), dense_prefix == PROMPT
        self.parameters = parameter_names(module)
        self.is_model = is_root or is_transformers_model(module)
        self.causal = is_causal(unwrap(module))
        self.torch_mask = next((name for name in _TORCH_MASKS if name in self.parameters), None)
        self.seq2seq = bool({"decoder_input_ids", "tgt_key_padding_mask"} & set(self.parameters))
        self.sequence_first = self.torch_mask is not None and any(
            isinstance(each, nn.MultiheadAttention) and not each.batch_first
            for each in module.modules()
        )
        self.module = module
        self.is_hand_written = not any(map(is_transformers_model, module.modules()))
        # A wrapper reads left to right only if a model inside it does.
        self.may_decode = self.causal is not False and (
            bool(self.causal) or self.is_hand_written or decodes_tokens(module)
        )
        self.pad_ids = pad_ids_of(module)
        self.replay = NO_SCOPE  # what its layers saw in the forward pass being recomputed

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        arguments = dict(zip(self.parameters, args, strict=False)) | dict(kwargs)
        return arguments if self.causal is not None else with_features(arguments)

    def tokens(self, arguments: Arguments) -> Tensor | None:
        """A tensor whose first two axes are [batch, tokens] of this call."""
        if self.seq2seq:
            found = first(arguments, "decoder_input_ids", "decoder_inputs_embeds", "labels")
        else:
            found = first(arguments, "input_ids", "inputs_embeds")
        if found is None and self.causal is None and arguments:
            ids = arguments.get(self.parameters[0])  # a plain module's token ids, by any name
            found = ids if is_matrix(ids) and not ids.is_floating_point() else None
        return found if isinstance(found, Tensor) and found.dim() >= 2 else None

    def mask(self, arguments: Arguments) -> Any:
        if is_matrix(padding := arguments.get(self.torch_mask or "")):
            return padding == 0  # torch.nn marks the padding, not the tokens
        if self.seq2seq:
            mask, labels = arguments.get("decoder_attention_mask"), arguments.get("labels")
            if mask is None and is_matrix(labels):  # collators mark padding in the labels alone
                scored = labels != IGNORED_LABEL
                if scored.shape == self.tokens(arguments).shape[:2]:  # type: ignore[union-attr]
                    return scored.flip(1).cumsum(1).flip(1) > 0  # up to the last scored token
            return mask
        mask = arguments.get("attention_mask")
        is_additive = not self.is_model and is_matrix(mask) and mask.is_floating_point()
        return None if is_additive else mask  # a model's own form of the mask that it was given

    def read(self, arguments: Arguments, outer: Scope | None, given_mask: Tensor | None) -> Scope:
        """The scope of one call, inside `outer`. `given_mask` stands in for a missing mask."""
        mask, memory = self.mask(arguments), arguments.get("encoder_hidden_states")
        if outer is not None and not is_matrix(mask):
            is_part = not (self.is_model or self.seq2seq or outer.seq2seq)
            if is_part and self.is_hand_written and is_matrix(first(arguments, *_MEMORY_MASKS)):
                return self._with_memory(outer, arguments)
            if is_part or (mask is not None and outer.serves_inner_models):
                # The same tokens, with the mask already prepared for attention.
                return outer._replace(sequence_first=True) if self.sequence_first else outer
            if mask is None and outer.seq2seq and (self.seq2seq or memory is not None):
                mask = outer.real  # on the way to the decoder
        if mask is None:
            mask = given_mask

        tokens, real, dense = self.tokens(arguments), None, None
        past = 0 if tokens is None else cached_tokens(arguments)
        if is_matrix(mask):
            if tokens is not None and past is not None and mask.shape[1] > tokens.shape[1]:
                has_tail = is_static(cache_in(arguments))
                mask = ending_now(mask, tokens.shape[1], past) if has_tail else mask
            cached = 0 if tokens is None else mask.shape[1] - tokens.shape[1]
            real = mask[:, cached:] > 0
        elif tokens is not None:
            real = real_in_prepared(arguments, mask, tokens, past)
            packed = real_in_packed(tokens, arguments.get("position_ids"), self.pad_ids)
            if mask is None and packed is not None:
                real = packed if real is None else real & packed
        if real is not None and tokens is not None and real.shape[0] == 1:
            real = real.expand(tokens.shape[0], -1)
        may_decode = tokens is not None and self.may_decode
        # The outermost model of transformers decides, since it may make a cache for one inside it.
        is_prompt = outer.is_prompt if outer is not None else None
        if self.dense_prefix and tokens is not None and may_decode:
            dense = self._prefix(arguments, tokens, mask, real, past)
            if self.keeps_prompt:
                if is_prompt is None:
                    is_training = self.module.training and torch.is_grad_enabled()
                    is_prompt = not is_training and _asks_for_a_prompt(arguments)
                dense = dense | ~decoded_among(tokens, arguments, is_prompt)
        elif outer is not None and not self.is_model:
            dense, may_decode = outer.dense, outer.may_decode

        keep = arguments.get("logits_to_keep")
        is_cached = self.causal and tokens is not None
        scope = Scope(
            real=_unless_all(real, True),
            dense=_unless_all(dense, False),
            head_tokens=slice(-keep, None) if isinstance(keep, int) else keep,
            seq2seq=self.seq2seq,
            sequence_first=self.sequence_first,
            with_cached=with_cached(tokens, mask, past) if is_cached else None,  # type: ignore[arg-type]
            serves_inner_models=not self.seq2seq and (real is not None or dense is not None),
            may_decode=may_decode,
            is_prompt=is_prompt if self.causal else None,
        )
        return self._with_memory(scope, arguments)

    def _with_memory(self, scope: Scope, arguments: Arguments) -> Scope:
        memory, mask = arguments.get("encoder_hidden_states"), first(arguments, *_MEMORY_MASKS)
        if not isinstance(memory, Tensor):
            return scope
        others = (each for each in arguments.values() if each is not memory and each is not mask)
        return scope._replace(
            memory=memory,
            memory_real=mask > 0 if is_matrix(mask) else None,
            memory_may_change=self.is_hand_written,  # transformers' decoders pass it on as it is
            memory_is_alike=self.is_hand_written and any(_as_many(x, memory) for x in others),
        )

    def _prefix(
        self,
        arguments: Arguments,
        tokens: Tensor,
        mask: Any,
        real: Tensor | None,
        past: int | Tensor | None,
    ) -> Tensor:
        """[batch, tokens]: True at the first `dense_prefix` real tokens of each sequence."""
        batch, length = tokens.shape[:2]
        count = torch.arange(length, device=tokens.device) + 1 if real is None else real.cumsum(1)
        given = given_positions(arguments, tokens)
        if is_matrix(mask) and mask.shape[1] > length:  # it covers the cached tokens too
            dense = (mask[:, :-length] > 0).sum(1, keepdim=True) + count <= self.dense_prefix
        elif given is not None and (past is None or (self.causal is None and real is None)):
            dense = given < self.dense_prefix  # a paged cache, or a plain module's own
        elif past is None:
            _warn_of_position("the cache keeps no length, so a lone token is masked")
            dense = count <= self.dense_prefix * (length > 1)  # a lone token is not a first one
        else:
            dense = past + count <= self.dense_prefix
            if given is not None and not is_matrix(mask):  # packed sequences restart at 0
                restarts = given < self.dense_prefix
                dense = restarts if self.causal is None else dense | restarts
            elif self.is_hand_written and length == 1 and cache_in(arguments) is None:
                _warn_of_position("it comes alone, so it stays dense as a sequence's first token")
        return dense.expand(batch, length) if real is None else dense & real


def _warn_of_position(cause: str) -> None:
    if not torch.compiler.is_compiling():
        warn(
            f"a token's place in its sequence cannot be known: {cause}. "
            "Call the model with position_ids, or pass dense_prefix=0"
        )


def _as_many(value: Any, memory: Tensor) -> bool:
    """Whether an argument may come to as many tokens as the memory has: an image, in patches."""
    if not isinstance(value, Tensor) or value.dim() < 2 or memory.dim() < 2:
        return False
    if value.dim() <= 3:
        return value.shape[:2] == memory.shape[:2]
    return any(value.shape[2:].numel() == area * memory.shape[1] for area in _PATCH_AREAS)


def opens_scope(module: nn.Module) -> bool:
    if is_transformers_model(module):
        return True
    if "features" in parameter_names(module) and any(map(is_transformers_model, module.children())):
        return True  # sentence-transformers calls that model's `forward` past its hooks
    # A stack of blocks counts too: a speech model gives it a mask shorter than the audio's.
    is_stack = any(isinstance(child, nn.ModuleList) for child in module.children())
    masks = {"attention_mask", *_TORCH_MASKS} if is_stack else set()
    if module._modules and not type(module).__module__.startswith("transformers."):
        masks.update(_MEMORY_MASKS)  # a denoiser inside a pipeline
    return bool(masks) and not masks.isdisjoint(parameter_names(module))
