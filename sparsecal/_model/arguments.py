"""What the arguments of one call say about its tokens: where they start, and which are padding."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from sparsecal._transformers.caches import CACHE_NAMES, MANY, OTHER_STATES, length_of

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
    return length_of(cache)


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
