"""The caches of earlier conversations, for the next request that begins as one of them does.

A cache is reused only for tokens that were passed as a prompt. A reply was decoded masked, so it is
cut off, and passed again. That makes an answer the same whatever the server did before.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparsecal._engine.engine import Engine
from sparsecal._engine.kv_cache import KVCache

_OPENING = (
    8  # tokens before a reply, which a template may write otherwise once the reply is history
)


@dataclass(eq=False)
class Conversation:
    cache: KVCache
    prompt: list[int]
    reply: list[int]  # empty while it is being answered

    @property
    def waiting(self) -> list[int]:
        """The tokens that its cache lacks."""
        return (self.prompt + self.reply)[self.cache.tokens :]

    def shared_with(self, tokens: list[int]) -> int:
        """How many of the first tokens it has in its cache."""
        own = (self.prompt + self.reply)[: min(self.cache.tokens, len(tokens))]
        differences = np.flatnonzero(np.array(own) != np.array(tokens[: len(own)]))
        return int(differences[0]) if len(differences) else len(own)


class Conversations:
    def __init__(self, engine: Engine, most: int, most_tokens: int) -> None:
        """It keeps up to `most`, and drops the oldest while all caches have over `most_tokens`."""
        self._engine, self._most, self._most_tokens = engine, most, most_tokens
        self._kept: list[Conversation] = []  # the oldest first

    def open(self, prompt: list[int], active: Iterable[Conversation]) -> Conversation:
        """With as much of the prompt in its cache as any other has, but for the last token."""
        others = [*reversed(self._kept), *active]
        counts = [each.shared_with(prompt[:-1]) for each in others]
        if not (shared := max(counts, default=0)):
            return Conversation(self._engine.new_cache(), prompt, [])
        best = others[counts.index(shared)]
        if best in self._kept and shared >= len(best.prompt) - _OPENING:  # this one goes on from it
            self._kept.remove(best)
            best.cache.trim(shared)
            return Conversation(best.cache, prompt, [])
        return Conversation(best.cache.copy(shared), prompt, [])

    def keep(self, conversation: Conversation, reply: list[int]) -> None:
        conversation.cache.trim(len(conversation.prompt))
        conversation.reply = reply
        if not reply:  # its client has left, so the rest of its prompt is not worth passing
            conversation.prompt = conversation.prompt[: conversation.cache.tokens]
        self._kept = [*self._kept, conversation][-self._most :]

    def make_room(self, active: Iterable[Conversation]) -> None:
        room = self._most_tokens - sum(each.cache.capacity for each in active)
        while self._kept and sum(each.cache.capacity for each in self._kept) > room:
            del self._kept[0]

    def clear(self) -> None:
        self._kept = []

    def unfinished(self) -> Conversation | None:
        """The newest whose reply has yet to be passed again."""
        return next((each for each in reversed(self._kept) if each.waiting), None)
