"""Reads the arguments of a forward call, to learn which tokens are padding and which stay dense.

What one call of a model, an encoder or a decoder knows about its tokens is a `Scope`. A
`ScopeReader` builds the scope from the call's arguments, and tokens.py keeps the stack of scopes.
"""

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
    OTHER_STATES,
    UNKNOWN_LENGTH,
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

# The arguments of a forward call, by the names of its parameters.
Arguments = Mapping[str, Any]
# The number of tokens that came before a call. It is None if there is a cache that does not say.
PastLength = int | Tensor | None

# These are the padding masks of `torch.nn.Transformer` and its parts.
_TORCH_MASKS = ("tgt_key_padding_mask", "src_key_padding_mask")
# These arguments mark the padding in the encoder states that cross-attention reads.
_ENCODER_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask")
# These arguments show that a model decodes, although it has no cache of transformers' usual kind.
_CUSTOM_CACHE_NAMES = (*OTHER_STATES, "state", "input_pos", "start_pos")
# One token of an image stands for this many pixels, in square patches with a side from 1 to 16.
_PATCH_AREAS = (1, 4, 16, 64, 256)

_thread = threading.local()


class Scope(NamedTuple):
    """What one forward call of a model, an encoder or a decoder knows about its tokens.

    Attributes:
        non_padding: False at padding, [batch, tokens]. None if there is no padding.
        dense: True at the tokens that stay dense, [batch, tokens]. None if no token does.
        encoder_states: The encoder's output, which cross-attention reads.
        encoder_non_padding: False at the padding of the encoder states, [batch, encoder tokens].
        may_project_encoder: Whether the encoder states may go through other layers before
            cross-attention reads them.
        encoder_is_ambiguous: Whether the call may have as many tokens of its own as the encoder
            states have, so that no shape tells the two apart.
        logits_to_keep: The positions that reach the output head, from transformers' argument.
        seq2seq: Whether the module holds both an encoder and a decoder.
        sequence_first: Whether activations are [tokens, batch, ...].
        cache_non_padding: Like `non_padding`, but from the start of the sequences, so
            [batch, cached + tokens].
        covers_inner_models: Whether a model inside this one gets the same tokens, and so reuses
            this scope.
        row_hashes: Inside an MoE block, hashes of the rows that the block may route to its experts.
            See expert_routing.py.
        is_untraced: Whether there is padding, but the rows could not be traced to their tokens.
        may_decode: Whether the tokens are read left to right, so that some may be decoded tokens.
        is_prompt: Whether the user's call may be a prefill. None until a dense prompt needs that.
    """

    non_padding: Tensor | None = None
    dense: Tensor | None = None
    encoder_states: Tensor | None = None
    encoder_non_padding: Tensor | None = None
    may_project_encoder: bool = False
    encoder_is_ambiguous: bool = False
    logits_to_keep: slice | Tensor | None = None
    seq2seq: bool = False
    sequence_first: bool = False
    cache_non_padding: Tensor | None = None
    covers_inner_models: bool = False
    row_hashes: list[Tensor] | None = None
    is_untraced: bool = False
    may_decode: bool = False
    is_prompt: bool | None = None


NO_SCOPE = Scope()


def token_flags(scope: Scope) -> Tensor | None:
    """Return one of a scope's [batch, tokens] tensors, or None if it treats all tokens alike."""
    return scope.dense if scope.non_padding is None else scope.non_padding


def _first_given(arguments: Arguments, *names: str) -> Any:
    """Return the first of the named arguments that is not None."""
    for name in names:
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def _is_matrix(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() == 2


def _past_length(arguments: Arguments) -> PastLength:
    """Return how many tokens came before this call, according to its cache."""
    cache = _first_given(arguments, *CACHE_NAMES, *OTHER_STATES)
    if cache is None or isinstance(cache, bool) or (isinstance(cache, tuple | list) and not cache):
        # RWKV keeps its past in a list called `state`, which has no length.
        return UNKNOWN_LENGTH if isinstance(arguments.get("state"), list) else 0
    return cache_length(cache)


def _given_positions(arguments: Arguments, tokens: Tensor) -> Tensor | None:
    """Return each token's position, as [batch, tokens] or [tokens], if the call states it."""
    positions = _first_given(arguments, "position_ids", "input_pos", "cache_position", "start_pos")
    if isinstance(positions, int):
        return positions + torch.arange(tokens.shape[1], device=tokens.device)
    if not isinstance(positions, Tensor) or positions.dim() not in (1, 2):
        return None
    return positions if positions.shape[-1] == tokens.shape[1] else None


def _cache_non_padding(tokens: Tensor | None, mask: Any, past: PastLength) -> Tensor | None:
    """Return [batch, cached + tokens], which is False at padding, or None if that is unknown."""
    if tokens is None or torch.compiler.is_compiling():
        return None
    if _is_matrix(mask):
        return mask > 0
    if not isinstance(past, int) or past in (0, UNKNOWN_LENGTH):
        return None
    return tokens.new_ones((), dtype=torch.bool).expand(len(tokens), past + tokens.shape[1])


def _right_align(mask: Tensor, length: int, past: int | Tensor) -> Tensor:
    """Shift a static cache's attention mask so that it ends with this call's `length` tokens.

    Such a mask is as long as the cache's capacity. Its unused tail moves to the front, as zeros.
    """
    columns = torch.arange(mask.shape[1], device=mask.device) + (past + length - mask.shape[1])
    return mask[:, columns.clamp(0, mask.shape[1] - 1)] * (columns >= 0)


def non_padding_of_packed(ids: Any, positions: Any, pad_ids: Sequence[int]) -> Tensor | None:
    """Find the padding of rows that hold documents end to end.

    Such rows come with no attention mask, and their padding looks like one more document, since
    its positions restart. The padding ends its row, and repeats a single token. A last document of
    only one token counts as padding only if that token is among `pad_ids`.

    Returns:
        A bool tensor [batch, tokens] that is False at padding. None unless `ids` and `positions`
        are both matrices over the same tokens.
    """
    if not (_is_matrix(ids) and _is_matrix(positions) and 1 < ids.shape[1] == positions.shape[1]):
        return None
    repeats_last_token = (ids != ids[:, -1:]).flip(1).cumsum(1).flip(1) == 0
    restarts = torch.nn.functional.pad(positions[:, 1:] == 0, (1, 0)).to(ids.device)
    padding = (repeats_last_token & restarts).cumsum(1) > 0
    is_sure = padding.sum(1, keepdim=True) > 1
    for pad_id in pad_ids:
        is_sure = is_sure | (ids[:, -1:] == pad_id)
    return ~(padding & is_sure)


def _with_features(arguments: Arguments) -> Arguments:
    """Add the entries of a dict of features, as a SentenceTransformer takes, to the arguments."""
    features = [
        value
        for name, value in arguments.items()
        if isinstance(value, Mapping) and name != "attention_mask" and "attention_mask" in value
    ]
    return {**features[0], **arguments} if len(features) == 1 else arguments


def _non_padding_of_prepared(
    arguments: Arguments, mask: Any, tokens: Tensor, past: PastLength
) -> Tensor | None:
    """Return [batch, tokens], False at padding, from `cu_seq_lens_q` or a 3-D or 4-D mask."""
    length, ends = tokens.shape[1], arguments.get("cu_seq_lens_q")
    if isinstance(ends, Tensor) and len(tokens) == 1:
        # The sequences lie end to end in one row, and any padding follows them.
        return torch.arange(length, device=ends.device)[None] < ends[-1]
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    if not isinstance(mask, Tensor) or mask.dim() not in (3, 4):
        return None
    # In a mask [batch, heads, queries, keys], a token attends to itself unless it is padding.
    mask = (mask[:, 0] if mask.dim() == 4 else mask).expand(-1, length, -1)
    queries = torch.arange(length, device=mask.device)
    # A sliding-window cache drops the earliest keys, so there the queries are the last keys.
    last = (queries + mask.shape[-1] - length).clamp(min=0)
    diagonal = mask[:, queries, last if past is None else torch.minimum(queries + past, last)]
    return diagonal > -1 if diagonal.is_floating_point() else diagonal > 0


def first_dense(prefix: DensePrefix) -> int:
    """Return how many tokens at the start of a sequence stay dense, even if they come one by one.

    Args:
        prefix: A plan's `dense_prefix`.

    Returns:
        The prefix if it is a number. For "prompt" it is 1, since a prompt has at least one token.
    """
    return 1 if prefix == PROMPT else prefix


@contextmanager
def as_if_decoded(decoded: Tensor | None) -> Iterator[None]:
    """Make this thread's forward calls over whole sequences treat some tokens as decoded ones.

    Under `dense_prefix="prompt"` only those tokens are masked, so one call imitates a generation.

    Args:
        decoded: True at the decoded tokens, [batch, tokens]. With None, each call's own arguments
            decide, as they do outside the block.
    """
    earlier, _thread.decoded = getattr(_thread, "decoded", None), decoded
    try:
        yield
    finally:
        _thread.decoded = earlier


def _may_be_prefill(arguments: Arguments) -> bool:
    """Say whether a call comes from `generate`, or asks for a cache or only for the last logits."""
    keep = arguments.get("logits_to_keep")
    cache = _first_given(arguments, *CACHE_NAMES, *_CUSTOM_CACHE_NAMES)
    if arguments.get("use_cache") or cache is not None or (isinstance(keep, int) and keep == 1):
        return True
    # With its cache off, `generate` calls some models exactly as a script that scores them does.
    frames = () if torch.compiler.is_compiling() else traceback.walk_stack(None)
    return any(frame.f_code.co_qualname == "GenerationMixin.generate" for frame, _ in frames)


def _decoded_tokens(tokens: Tensor, arguments: Arguments, is_prompt: bool) -> Tensor:
    """Return [batch, tokens], which is True at the tokens of a call that count as decoded.

    In a call that may be a prefill, they are the tokens that come alone. Any other call scores or
    trains the model as it would decode, so all its tokens count. `as_if_decoded` overrides both.
    """
    shape, decoded = tokens.shape[:2], getattr(_thread, "decoded", None)
    if decoded is None:
        ends = arguments.get("cu_seq_lens_q")
        if not (is_prompt and isinstance(ends, Tensor) and shape[0] == 1):
            return tokens.new_full(shape, shape[1] == 1 or not is_prompt, dtype=torch.bool)
        # Continuous batching puts its requests end to end in one row.
        columns = torch.arange(shape[1], device=ends.device, dtype=ends.dtype)
        request = torch.searchsorted(ends[1:].contiguous(), columns, right=True)
        return (ends.diff()[request.clamp(max=len(ends) - 2)] == 1)[None].to(tokens.device)
    if decoded.shape[0] != shape[0] or decoded.shape[1] > shape[1]:
        raise InputError(
            f"the model turns {tuple(decoded.shape)} tokens into {tuple(shape)}, so its prompt "
            "cannot be told from its reply: score it with a number as dense_prefix"
        )
    # Tokens that the model adds, for prompt tuning or for an image, come in front.
    added = shape[1] - decoded.shape[1]
    return torch.nn.functional.pad(decoded.to(tokens.device), (added, 0))


def _none_if_all(flags: Tensor | None, value: bool) -> Tensor | None:
    """Return None if all the flags equal `value`, which saves work at every layer.

    The flags are returned unread if reading them would wait for a GPU or break a traced graph.
    """
    if flags is None or torch.compiler.is_compiling() or not flags.is_cpu or in_func_transform():
        return flags
    return None if bool((flags == value).all()) else flags


def decodes_tokens(model: nn.Module) -> bool:
    """Say whether a model, or a model inside it, may be given its tokens one at a time."""
    flags = [is_causal(module) for module in model.modules() if is_transformers_model(module)]
    return any(flags) if flags else any(isinstance(m, nn.Embedding) for m in model.modules())


class ScopeReader:
    """Builds a `Scope` from the arguments of each forward call of one module.

    Attributes:
        reads_values: Whether the reader needs the values of the module's input, and so must run
            before any mask on that module.
        first_dense: How many tokens at the start of each sequence stay dense.
        has_dense_prompt: Whether the whole prompt stays dense.
        is_model: Whether the module is the root or a transformers model, and not a part of one.
        causal: Whether the module reads left to right. None if it is not a transformers model.
        torch_mask: The name of the module's padding mask, if it follows `torch.nn.Transformer`.
        is_hand_written: Whether the module holds no transformers model.
        backward_scope: The scope of the forward call that gradient checkpointing is recomputing.
        seq2seq, sequence_first, may_decode: As in `Scope`.
    """

    reads_values = False

    def __init__(self, module: nn.Module, is_root: bool, dense_prefix: DensePrefix) -> None:
        self.module, self.parameters = module, parameter_names(module)
        self.first_dense, self.has_dense_prompt = first_dense(dense_prefix), dense_prefix == PROMPT
        self.is_model = is_root or is_transformers_model(module)
        self.causal = is_causal(unwrap(module))
        self.torch_mask = next((name for name in _TORCH_MASKS if name in self.parameters), None)
        self.seq2seq = bool({"decoder_input_ids", "tgt_key_padding_mask"} & set(self.parameters))
        self.sequence_first = self.torch_mask is not None and any(
            isinstance(m, nn.MultiheadAttention) and not m.batch_first for m in module.modules()
        )
        self.is_hand_written = not any(map(is_transformers_model, module.modules()))
        self.may_decode = bool(self.causal)
        if self.causal is None:
            # A module around transformers models reads left to right only if one of them does.
            self.may_decode = self.is_hand_written or decodes_tokens(module)
        self.pad_ids = pad_ids_of(module)
        self.backward_scope = NO_SCOPE

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """Return all the arguments of a call by name."""
        arguments = dict(zip(self.parameters, args, strict=False)) | dict(kwargs)
        return arguments if self.causal is not None else _with_features(arguments)

    def token_tensor(self, arguments: Arguments) -> Tensor | None:
        """Return a call's token ids or embeddings [batch, tokens, ...], if it has any."""
        if self.seq2seq:
            tokens = _first_given(arguments, "decoder_input_ids", "decoder_inputs_embeds", "labels")
        else:
            tokens = _first_given(arguments, "input_ids", "inputs_embeds")
        if tokens is None and self.causal is None and arguments:
            # A plain module may take its token ids under any name, as its first parameter.
            ids = arguments.get(self.parameters[0])
            tokens = ids if _is_matrix(ids) and not ids.is_floating_point() else None
        return tokens if isinstance(tokens, Tensor) and tokens.dim() >= 2 else None

    def _attention_mask(self, arguments: Arguments) -> Any:
        """Return the call's attention mask, in any form. A matrix is positive at non-padding."""
        if _is_matrix(padding := arguments.get(self.torch_mask or "")):
            return padding == 0  # torch.nn's masks are True at the padding.
        if self.seq2seq:
            mask, labels = arguments.get("decoder_attention_mask"), arguments.get("labels")
            if mask is None and _is_matrix(labels):
                # Collators mark the decoder's padding only in the labels. It follows the last
                # token that has a label.
                labeled = labels != IGNORED_LABEL
                if labeled.shape == self.token_tensor(arguments).shape[:2]:  # type: ignore[union-attr]
                    return labeled.flip(1).cumsum(1).flip(1) > 0
            return mask
        mask = arguments.get("attention_mask")
        # A float matrix inside a model is the additive mask that the model has made from its own.
        is_additive = not self.is_model and _is_matrix(mask) and mask.is_floating_point()
        return None if is_additive else mask

    def read(self, arguments: Arguments, outer: Scope | None, given_mask: Tensor | None) -> Scope:
        """Build the scope of one forward call.

        Args:
            arguments: The call's arguments, from `bind`.
            outer: The scope of the enclosing call, or None if this call is the outermost.
            given_mask: The attention mask [batch, tokens] to use if the call has none.
        """
        mask = self._attention_mask(arguments)
        if outer is not None and not _is_matrix(mask):
            is_part = not (self.is_model or self.seq2seq or outer.seq2seq)
            may_be_denoiser = is_part and self.is_hand_written
            if may_be_denoiser and _is_matrix(_first_given(arguments, *_ENCODER_MASKS)):
                return self._with_encoder_states(outer, arguments)
            if is_part or (mask is not None and outer.covers_inner_models):
                # These are the outer call's tokens, whose mask has been prepared for attention.
                return outer._replace(sequence_first=True) if self.sequence_first else outer
            leads_to_decoder = self.seq2seq or arguments.get("encoder_hidden_states") is not None
            if mask is None and outer.seq2seq and leads_to_decoder:
                mask = outer.non_padding
        if mask is None:
            mask = given_mask

        tokens, non_padding, dense = self.token_tensor(arguments), None, None
        past = 0 if tokens is None else _past_length(arguments)
        if _is_matrix(mask):
            if tokens is not None and past is not None and mask.shape[1] > tokens.shape[1]:
                has_unused_tail = is_static(cache_in(arguments))
                mask = _right_align(mask, tokens.shape[1], past) if has_unused_tail else mask
            cached = 0 if tokens is None else mask.shape[1] - tokens.shape[1]
            non_padding = mask[:, cached:] > 0
        elif tokens is not None:
            non_padding = _non_padding_of_prepared(arguments, mask, tokens, past)
            packed = non_padding_of_packed(tokens, arguments.get("position_ids"), self.pad_ids)
            if mask is None and packed is not None:
                non_padding = packed if non_padding is None else non_padding & packed
        if non_padding is not None and tokens is not None and non_padding.shape[0] == 1:
            non_padding = non_padding.expand(tokens.shape[0], -1)

        may_decode = tokens is not None and self.may_decode
        # The outermost transformers model decides whether the call may be a prefill, since that
        # model may create a cache for a model inside it.
        is_prompt = outer.is_prompt if outer is not None else None
        if self.first_dense and tokens is not None and may_decode:
            dense = self._first_tokens(arguments, tokens, mask, non_padding, past)
            if self.has_dense_prompt:
                if is_prompt is None:
                    is_training = self.module.training and torch.is_grad_enabled()
                    is_prompt = not is_training and _may_be_prefill(arguments)
                dense = dense | ~_decoded_tokens(tokens, arguments, is_prompt)
        elif outer is not None and not self.is_model:
            dense, may_decode = outer.dense, outer.may_decode

        keep = arguments.get("logits_to_keep")
        scope = Scope(
            non_padding=_none_if_all(non_padding, True),
            dense=_none_if_all(dense, False),
            logits_to_keep=slice(-keep, None) if isinstance(keep, int) else keep,
            seq2seq=self.seq2seq,
            sequence_first=self.sequence_first,
            cache_non_padding=_cache_non_padding(tokens, mask, past) if self.causal else None,
            covers_inner_models=not self.seq2seq and (non_padding is not None or dense is not None),
            may_decode=may_decode,
            is_prompt=is_prompt if self.causal else None,
        )
        return self._with_encoder_states(scope, arguments)

    def _with_encoder_states(self, scope: Scope, arguments: Arguments) -> Scope:
        """Return the scope with the call's encoder states and their padding, if it has any."""
        states = arguments.get("encoder_hidden_states")
        if not isinstance(states, Tensor):
            return scope
        mask = _first_given(arguments, *_ENCODER_MASKS)
        others = (x for x in arguments.values() if x is not states and x is not mask)
        is_ambiguous = self.is_hand_written and any(_may_match_tokens(x, states) for x in others)
        return scope._replace(
            encoder_states=states,
            encoder_non_padding=mask > 0 if _is_matrix(mask) else None,
            # transformers' decoders hand the encoder states to cross-attention unchanged.
            may_project_encoder=self.is_hand_written,
            encoder_is_ambiguous=is_ambiguous,
        )

    def _first_tokens(
        self,
        arguments: Arguments,
        tokens: Tensor,
        mask: Any,
        non_padding: Tensor | None,
        past: PastLength,
    ) -> Tensor:
        """Return [batch, tokens], True at each sequence's `first_dense` non-padding tokens."""
        batch, length = tokens.shape[:2]
        # `count` numbers the non-padding tokens of this call, starting from 1.
        if non_padding is None:
            count = torch.arange(length, device=tokens.device) + 1
        else:
            count = non_padding.cumsum(1)
        positions = _given_positions(arguments, tokens)
        is_plain_and_unpadded = self.causal is None and non_padding is None
        if _is_matrix(mask) and mask.shape[1] > length:
            # The mask covers the cached tokens too.
            dense = (mask[:, :-length] > 0).sum(1, keepdim=True) + count <= self.first_dense
        elif positions is not None and (past is None or is_plain_and_unpadded):
            # Only the positions tell for a paged cache, or for a cache inside a plain module.
            dense = positions < self.first_dense
        elif past is None:
            _warn_of_unknown_position("the cache keeps no length, so a lone token is masked")
            # Several tokens are taken to start a sequence, and a lone token to continue one.
            dense = count <= (self.first_dense if length > 1 else 0)
        else:
            dense = past + count <= self.first_dense
            if positions is not None and not _is_matrix(mask):
                # The positions of packed sequences restart at 0.
                restarts = positions < self.first_dense
                dense = restarts if self.causal is None else dense | restarts
            elif self.is_hand_written and length == 1 and cache_in(arguments) is None:
                _warn_of_unknown_position("it comes alone, so it stays dense like a first token")
        return dense.expand(batch, length) if non_padding is None else dense & non_padding


def _warn_of_unknown_position(cause: str) -> None:
    if not torch.compiler.is_compiling():
        warn(
            f"a token's position in its sequence cannot be known: {cause}. "
            "Call the model with position_ids, or pass dense_prefix=0"
        )


def _may_match_tokens(value: Any, encoder_states: Tensor) -> bool:
    """Say whether an argument may become as many tokens as the encoder states have.

    An argument with more than three axes is taken for an image, which is cut into patches.
    """
    if not isinstance(value, Tensor) or value.dim() < 2 or encoder_states.dim() < 2:
        return False
    if value.dim() <= 3:
        return value.shape[:2] == encoder_states.shape[:2]
    return any(value.shape[2:].numel() == area * encoder_states.shape[1] for area in _PATCH_AREAS)


def opens_scope(module: nn.Module) -> bool:
    """Say whether the arguments of a module may describe its tokens, so that it needs a reader."""
    if is_transformers_model(module):
        return True
    if "features" in parameter_names(module) and any(map(is_transformers_model, module.children())):
        # sentence-transformers calls the inner model's `forward` directly, which skips its hooks.
        return True
    # A stack of blocks counts too, since a speech model gives it a shorter mask than the audio's.
    is_stack = any(isinstance(child, nn.ModuleList) for child in module.children())
    masks = {"attention_mask", *_TORCH_MASKS} if is_stack else set()
    if module._modules and not type(module).__module__.startswith("transformers."):
        # The module may be the denoiser inside a diffusion pipeline.
        masks.update(_ENCODER_MASKS)
    return bool(masks) and not masks.isdisjoint(parameter_names(module))
