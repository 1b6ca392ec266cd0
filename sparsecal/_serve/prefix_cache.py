"""Keeps the KV caches of earlier requests, for the next one that begins with the same tokens.

Only the KV entries of prefilled tokens are reused. A reply was decoded with masks, but is dense
once it is part of a prompt, so its entries are dropped and prefilled again. That makes an answer
the same whatever the server did before.
"""

from dataclasses import dataclass

from sparsecal._data.template import common_length
from sparsecal._serve.model import GENERATION_PROMPT_TOKENS, Cache, ServedModel


@dataclass(eq=False)
class Conversation:
    """A prompt and its reply, whose first `cache.tokens` tokens are in the cache.

    The reply is empty while it is being generated.
    """

    cache: Cache
    prompt: list[int]
    reply: list[int]

    @property
    def missing_tokens(self) -> list[int]:
        """The tokens that the cache lacks."""
        return (self.prompt + self.reply)[self.cache.tokens :]

    def cached_prefix(self, tokens: list[int]) -> int:
        """Return how many of the first tokens are in the cache."""
        return common_length((self.prompt + self.reply)[: self.cache.tokens], tokens)


class PrefixCache:
    """The conversations that are running, and those that are kept for reuse."""

    def __init__(self, model: ServedModel, max_kept: int, max_tokens: int) -> None:
        """Keep up to `max_kept`, while all caches have room for at most `max_tokens` in all."""
        self._model, self._max_kept, self._max_tokens = model, max_kept, max_tokens
        self._running: list[Conversation] = []
        self._kept: list[Conversation] = []  # The oldest comes first.

    def open(self, prompt: list[int]) -> Conversation:
        """Start a conversation with the longest cached prefix, short of the prompt's last token."""
        self._running.append(conversation := Conversation(self._cache_for(prompt), prompt, []))
        return conversation

    def close(self, conversation: Conversation, reply: list[int] | None) -> None:
        """End a conversation. If `reply` is None, it has failed, and its cache is dropped."""
        self._running.remove(conversation)
        if reply is None or not self._model.reuses_prefixes:
            return
        conversation.cache.trim(self._in_whole_blocks(len(conversation.prompt)))
        tokens = conversation.prompt + reply
        del tokens[self._in_whole_blocks(len(tokens)) :]
        length = len(conversation.prompt)
        conversation.prompt, conversation.reply = tokens[:length], tokens[length:]
        if not reply:
            # Its client has left, so the rest of its prompt is not worth prefilling.
            conversation.prompt = conversation.prompt[: conversation.cache.tokens]
        self._kept = [*self._kept, conversation][-self._max_kept :]

    def evict(self) -> None:
        """Drop the oldest kept conversations until all caches fit."""
        room = self._max_tokens - sum(running.cache.capacity for running in self._running)
        while self._kept and sum(kept.cache.capacity for kept in self._kept) > room:
            del self._kept[0]

    def clear(self) -> None:
        """Drop all kept conversations."""
        self._kept = []

    def newest_incomplete(self) -> Conversation | None:
        """Return the newest kept conversation whose reply has not been prefilled yet."""
        return next((kept for kept in reversed(self._kept) if kept.missing_tokens), None)

    def _in_whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self._model.block_size

    def _cache_for(self, prompt: list[int]) -> Cache:
        others = [*reversed(self._kept), *self._running] if self._model.reuses_prefixes else []
        # The tokens that a running conversation has decoded are not part of its `prompt`.
        lengths = [
            other.cache.reusable_length(self._in_whole_blocks(other.cached_prefix(prompt[:-1])))
            for other in others
        ]
        if not (length := max(lengths, default=0)):
            return self._model.backend.new_cache()
        best = others[lengths.index(length)]
        if best in self._kept and length >= self._in_whole_blocks(
            len(best.prompt) - GENERATION_PROMPT_TOKENS
        ):
            # The new prompt continues that conversation, so it takes the cache over.
            self._kept.remove(best)
            best.cache.trim(length)
            return best.cache
        return best.cache.copy(length)
