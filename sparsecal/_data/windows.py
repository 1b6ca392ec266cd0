"""Cut a stream of text into windows of token ids and choose among them, in flat memory."""

import heapq
import random
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from sparsecal._data.formats import SUFFIXES, suffix_of
from sparsecal._data.source import Source
from sparsecal._data.text import Chat, read_text
from sparsecal._errors import InputError, name_some, warn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

# Where to end a block, best first: tokenizers do not merge a word with the space after it.
CUTS = (re.compile(r"(?<=\w) "), re.compile(r"(?<=\S)\s"))
CHARS_PER_TOKEN = 16  # four times that of English, so that nearly every block fills a window
MIN_BLOCK = 4096  # characters


def sample_windows(
    source: Source,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    count: int,
    length: int,
    seed: int = 0,
    sampling: Literal["random", "even", "first"] = "random",
) -> np.ndarray:
    """Up to `count` windows that neither overlap nor hold padding, as int64 [n, length]."""
    source.check()
    if count < 1:
        raise InputError(f"--num-samples must be at least 1, not {count}")
    if unread := [file.name for file in source.files() if suffix_of(file) not in SUFFIXES]:
        warn(f"left out files of unknown type: {name_some(unread)}")
    corpus = _Corpus(source, tokenizer, length)
    if sampling == "random":
        rows = _random(corpus, count, random.Random(seed))
    elif sampling == "even":
        rows = _even(corpus, count)
    elif sampling == "first":
        rows = list(islice(corpus.windows(), count))
    else:
        raise InputError(f"sampling must be random, even or first, not {sampling!r}")
    if not rows:
        tokens = sum(map(len, corpus.tokens()))
        advice = "give more text or a shorter --seq-len" if tokens else "it is empty"
        raise InputError(
            f"{source.describe()} holds {tokens:,} tokens, too few for a window of {length:,}:"
            f" {advice}"
        )
    return np.stack(rows)


class _Corpus:
    """A source under one tokenizer. Each method that iterates reads the source afresh."""

    def __init__(self, source: Source, tokenizer: "PreTrainedTokenizerBase", length: int) -> None:
        self.source, self.tokenizer = source, tokenizer
        self.word = self.encode("a")
        wrapped = tokenizer("a")["input_ids"]
        start = next(
            i for i in range(len(wrapped) + 1) if wrapped[i:][: len(self.word)] == self.word
        )
        self.prefix, self.suffix = wrapped[:start], wrapped[start + len(self.word) :]
        self.room = length - len(self.prefix) - len(self.suffix)
        if self.room < 1:
            raise InputError(f"--seq-len must be at least {length - self.room + 1}, not {length}")

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_continuation(self, block: str) -> list[int]:
        """Some tokenizers mark the start of a text, so a throwaway word takes that mark."""
        return self.encode("a" + block)[len(self.word) :] if block[0] == " " else self.encode(block)

    def render(self, chat: Chat) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("the model has no chat template; use one that does, or plain text")
        text = str(self.tokenizer.apply_chat_template(chat, tokenize=False))
        return text.removeprefix("".join(self.tokenizer.convert_ids_to_tokens(self.prefix)))

    def blocks(self) -> Iterator[str]:
        size = max(MIN_BLOCK, CHARS_PER_TOKEN * self.room)
        return _blocks(read_text(self.source, self.render), size)

    def tokens(self) -> Iterator[list[int]]:
        """Block by block, the ids that tokenizing the whole text at once would give."""
        for index, block in enumerate(self.blocks()):
            yield self.encode_continuation(block) if index else self.encode(block)

    def windows(self, tokens: Iterable[list[int]] | None = None) -> Iterator[np.ndarray]:
        """Consecutive windows, of the whole text unless `tokens` is given."""
        ids: list[int] = []
        for more in self.tokens() if tokens is None else tokens:
            ids, start = ids + more, 0
            while len(body := ids[start : start + self.room]) == self.room:
                if body[:1] == self.prefix[-1:] or body[-1:] == self.suffix[:1]:
                    start += 1  # a special token inside a chat would stand twice in a row
                    continue
                yield np.array(self.prefix + body + self.suffix, dtype=np.int64)
                start += self.room
            ids = ids[start:]


def _blocks(parts: Iterable[str], size: int) -> Iterator[str]:
    """The same text in blocks of `size` to twice `size` characters, but for the last."""
    rest = ""
    for part in parts:
        rest, start = rest + part, 0
        while len(rest) - start > 2 * size:
            cuts = (cut.search(rest, start + size, start + 2 * size) for cut in CUTS)
            end = next((cut.start() for cut in cuts if cut), start + size)
            yield rest[start:end]
            start = end
        rest = rest[start:]
    if rest:
        yield rest


def _draw(items: Iterable[T], count: int, rng: random.Random) -> list[T]:
    """A uniform sample in random order, holding no more than `count` items at a time."""
    return heapq.nsmallest(count, items, key=lambda _: rng.random())


def _random(corpus: _Corpus, count: int, rng: random.Random) -> list[np.ndarray]:
    """One window from each of some random blocks, so that the others are never tokenized."""
    rows: list[np.ndarray] = []
    blocks = _draw(corpus.blocks(), 2 * count + 8, rng)  # with spares for those that fall short
    for block in blocks if len(blocks) >= count else []:
        ids = corpus.encode_continuation(block)
        start = rng.randint(0, max(0, len(ids) - corpus.room))
        rows += islice(corpus.windows([ids[start:]]), 1)
        if len(rows) == count:
            return rows
    return _draw(corpus.windows(), count, rng)  # a short text, where every window may be needed


def _even(corpus: _Corpus, count: int) -> list[np.ndarray]:
    import torch

    total = sum(1 for _ in corpus.windows())
    count = min(count, total)
    # torch.linspace is how evaluation scripts pick theirs, and its float32 rounding decides which.
    picks = set(torch.linspace(0, total - 1, count).long().tolist())
    if len(picks) < count or total > 2**24:  # beyond float32's resolution
        picks = {i * (total - 1) // max(1, count - 1) for i in range(count)}
    return [row for index, row in enumerate(corpus.windows()) if index in picks]
