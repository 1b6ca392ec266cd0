"""Chooses windows of token ids from a source, in flat memory."""

import heapq
import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from sparsecal._data.corpus import Corpus, Window, WindowCandidate
from sparsecal._data.source import Source
from sparsecal._errors import InputError, warn
from sparsecal._utils import IGNORED_LABEL, name_some

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
Sampling = Literal["random", "even", "first"]

DEFAULT_COUNT = 16
MAX_DEFAULT_COUNT = 256  # of short examples
PADDING = -1


@dataclass(frozen=True)
class Windows:
    ids: np.ndarray  # int64 [windows, tokens]; PADDING follows an example that is shorter
    labels: np.ndarray | None  # if replies were asked for and found: -100 outside them
    length: int  # the most tokens that a window may hold
    layout: str  # what was recognised in the source, in words
    cut: int  # how many examples were longer than a window

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def real_tokens(self) -> int | None:
        """How many tokens they hold, or None if every window is full."""
        tokens = int((self.ids != PADDING).sum())
        return None if tokens == len(self) * self.length else tokens

    def describe(self) -> str:
        if self.real_tokens is None:
            size = f"{len(self)} x {self.length} tokens"
        else:
            size = f"{self.real_tokens:,} tokens in {len(self)} windows"
        if self.labels is not None:
            size += f", {int((self.labels != IGNORED_LABEL).sum()):,} of them in replies"
        return size + (f" ({self.cut} cut short by --seq-len)" if self.cut else "")


def draw_windows(
    source: Source,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    count: int | None,
    length: int,
    seed: int = 0,
    sampling: Sampling = "random",
    vocabulary: int | None = None,
    longest: int | None = None,
) -> Windows:
    """Up to `count` windows that do not overlap. A chat or a row of ids starts one of its own.

    Args:
        source: The files or dataset.
        tokenizer: The model's tokenizer.
        count: How many. None takes about the tokens of 16 full windows.
        length: The most tokens in one.
        seed: Seeds random sampling.
        sampling: Which ones to take.
        vocabulary: The size of the model's embedding, if it is not that of the tokenizer.
        longest: The most tokens of a chat or a row of ids, if that is more than `length`.
    """
    source.check()
    if count is not None and count < 1:
        raise InputError(f"--num-samples must be at least 1, not {count}")
    if unread := [file.name for file in source.unread_files()]:
        warn(f"left out files of unknown type: {name_some(unread)}")
    corpus = Corpus(source, tokenizer, length, vocabulary, longest)
    count = min(count or _default_count(corpus), sys.maxsize // 4)
    if sampling == "random":
        chosen = _random(corpus, count, random.Random(seed))
    elif sampling == "even":
        chosen = _even(corpus, count)
    elif sampling == "first":
        chosen = list(islice(corpus.candidates(), count))
    else:
        raise InputError(f"sampling must be random, even or first, not {sampling!r}")
    windows = [window for window in map(corpus.window, chosen) if len(window.ids)]
    if not windows:
        raise _too_little(corpus)
    if source.finds_replies:
        windows = _with_replies(windows, corpus)
    _warn(corpus, windows)
    return _stack(windows, corpus)


def _default_count(corpus: Corpus) -> int:
    """More windows if they are short, judging by the first few."""
    sizes = [len(corpus.window(each).ids) for each in islice(corpus.candidates(), DEFAULT_COUNT)]
    if not sum(sizes):
        return DEFAULT_COUNT
    return min(MAX_DEFAULT_COUNT, DEFAULT_COUNT * corpus.length * len(sizes) // sum(sizes))


def _draw(items: Iterable[T], count: int, rng: random.Random) -> list[T]:
    """A uniform sample in random order, holding no more than `count` items at a time."""
    return heapq.nsmallest(count, items, key=lambda _: rng.random())


def _random(corpus: Corpus, count: int, rng: random.Random) -> list[WindowCandidate]:
    """One window from each of some random pieces, so that the others are never tokenized."""
    chosen: list[WindowCandidate] = []
    pieces = _draw(corpus.pieces(), 2 * count + 8, rng)  # with spares for those that fall short
    for piece in pieces if len(pieces) >= count else []:
        if isinstance(piece, str):
            ids = corpus.encode_continuation(piece)
            start = rng.randint(0, max(0, len(ids) - corpus.room))
            chosen += islice(corpus.candidates([ids[start:]]), 1)
        else:
            chosen.append(piece)
        if len(chosen) == count:
            return chosen
    return _draw(corpus.candidates(), count, rng)  # a short text, where every window may be needed


def _even(corpus: Corpus, count: int) -> list[WindowCandidate]:
    import torch

    total = sum(1 for _ in corpus.candidates())
    count = min(count, total)
    # torch.linspace is how evaluation scripts pick theirs, and its float32 rounding decides which.
    picks = set(torch.linspace(0, total - 1, count).long().tolist())
    if len(picks) < count or total > 2**24:  # beyond float32's resolution
        picks = {i * (total - 1) // max(1, count - 1) for i in range(count)}
    return [each for index, each in enumerate(corpus.candidates()) if index in picks]


def _too_little(corpus: Corpus) -> InputError:
    if corpus.source.assistant_only:
        return InputError(
            f"--assistant-only needs chats with replies, and {corpus.source.name()} holds none"
        )
    tokens = sum(len(ids) for ids in corpus.tokens() if isinstance(ids, list))
    advice = "give more text or a shorter --seq-len" if tokens else "it is empty"
    return InputError(
        f"{corpus.source.name()} holds {tokens:,} tokens, too few for a window of"
        f" {corpus.room + len(corpus.prefix + corpus.suffix):,}: {advice}"
    )


def _with_replies(windows: list[Window], corpus: Corpus) -> list[Window]:
    """Without a chat that is cut before its reply, since its prompt would be scored instead."""
    needs_reply = corpus.source.assistant_only
    kept = [each for each in windows if each.has_reply or not (needs_reply or each.has_lost_reply)]
    problem = f"no reply within their first {corpus.length} tokens"
    if not kept:
        raise InputError(f"the chats have {problem}: give a longer --seq-len")
    if len(kept) < len(windows):
        warn(
            f"left out {len(windows) - len(kept)} of {len(windows)} chats, which have {problem}: "
            "a longer --seq-len keeps them"
        )
    return kept


def _warn(corpus: Corpus, windows: list[Window]) -> None:
    findings = corpus.findings
    if findings.left_out:
        warn(f"left out the parts that are no text: {name_some(sorted(findings.left_out))}")
    for message in sorted(findings.warnings):
        warn(message)
    if len(windows) > 1 and all(
        w.is_cut and np.array_equal(w.ids, windows[0].ids) for w in windows
    ):
        warn("every window holds the same opening and nothing else: give a longer --seq-len")


def _stack(windows: list[Window], corpus: Corpus) -> Windows:
    ids = np.full((len(windows), max(len(w.ids) for w in windows)), PADDING, dtype=np.int64)
    labels = (
        np.full_like(ids, IGNORED_LABEL)
        if any(w.has_reply or w.is_prompt for w in windows)
        else None
    )
    for row, window in enumerate(windows):
        ids[row, : len(window.ids)] = window.ids
        if labels is not None:
            is_labelled: Any = window.is_reply if window.has_reply else not window.is_prompt
            labels[row, : len(window.ids)] = np.where(is_labelled, window.ids, IGNORED_LABEL)
    cut = sum(window.is_cut for window in windows)
    return Windows(ids, labels, corpus.length, corpus.findings.describe_layouts(), cut)
