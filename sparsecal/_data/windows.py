"""Samples windows of token ids from a source. Memory does not grow with the size of the source."""

import heapq
import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from sparsecal._data.corpus import Corpus, Window, WindowCandidate
from sparsecal._data.documents import Findings
from sparsecal._data.source import Source
from sparsecal._errors import InputError, warn
from sparsecal._utils import IGNORED_LABEL, name_some

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
Sampling = Literal["random", "even", "first"]

# By default, there are this many full windows, or as many short examples as hold that many tokens.
_DEFAULT_COUNT = 16
# However short the examples are, the default takes no more than this many.
_MAX_DEFAULT_COUNT = 256
# This is not a token id of any model, so padding cannot be mistaken for a token.
PADDING = -1


@dataclass(frozen=True)
class Windows:
    """The windows that were drawn from a source.

    Attributes:
        ids: int64 [windows, tokens]. A shorter example is followed by `PADDING`.
        labels: int64 [windows, tokens], with `IGNORED_LABEL` at the tokens that are not scored.
            It is None unless replies were asked for and some window has a reply or is a prompt.
        length: The most tokens that a window may hold.
        layout: A description of the layouts that were recognised in the source.
        cut: How many examples were too long for a window, and lost their end.
    """

    ids: np.ndarray
    labels: np.ndarray | None
    length: int
    layout: str
    cut: int

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def real_tokens(self) -> int | None:
        """The number of non-padding tokens, or None if every window is full."""
        tokens = int((self.ids != PADDING).sum())
        return None if tokens == len(self) * self.length else tokens

    def describe(self) -> str:
        """Return the size of the data in words, such as "16 x 512 tokens"."""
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
    """Draw windows that do not overlap. Each chat or row of token ids gets a window of its own.

    Args:
        source: The files or the dataset.
        tokenizer: The model's tokenizer.
        count: The most windows to draw. None draws about as many tokens as 16 full windows hold.
        length: The number of tokens in a window of prose, including special tokens.
        seed: The seed for random sampling.
        sampling: Whether to take random windows, evenly spaced ones, or the first ones.
        vocabulary: The number of rows in the model's embedding. By default, the tokenizer's size.
        longest: The most tokens in the window of a chat or a row of ids. By default, `length`.

    Returns:
        The windows. There are fewer than `count` if the source is too small.

    Raises:
        InputError: If the source cannot be read, or is too small for even one window.
    """
    source.check()
    if count is not None and count < 1:
        raise InputError(f"--num-samples must be at least 1, not {count}")
    if unread := [file.name for file in source.unread_files()]:
        warn(f"left out files of unknown type: {name_some(unread)}")
    corpus = Corpus(source, tokenizer, length, vocabulary, longest)
    # `islice` refuses a count above `sys.maxsize`, and random sampling draws twice the count.
    count = min(count or _default_count(corpus), sys.maxsize // 4)
    if sampling == "random":
        chosen = _sample_randomly(corpus, count, random.Random(seed))
    elif sampling == "even":
        chosen = _sample_evenly(corpus, count)
    elif sampling == "first":
        chosen = list(islice(corpus.candidates(), count))
    else:
        raise InputError(f"sampling must be random, even or first, not {sampling!r}")
    windows = [window for window in map(corpus.window, chosen) if len(window.ids)]
    if not windows:
        raise _too_little_error(corpus)
    if source.finds_replies:
        windows = _drop_chats_without_reply(windows, corpus)
    _warn_of_findings(corpus.findings, windows)
    return _stack(windows, corpus)


def _default_count(corpus: Corpus) -> int:
    """Estimate from the first few windows how many hold the default number of tokens."""
    windows = map(corpus.window, islice(corpus.candidates(), _DEFAULT_COUNT))
    sizes = [len(window.ids) for window in windows]
    if not sum(sizes):
        return _DEFAULT_COUNT
    return min(_MAX_DEFAULT_COUNT, _DEFAULT_COUNT * corpus.length * len(sizes) // sum(sizes))


def _reservoir_sample(items: Iterable[T], count: int, rng: random.Random) -> list[T]:
    """Draw a uniform sample in random order, with no more than `count` items in memory."""
    return heapq.nsmallest(count, items, key=lambda _: rng.random())


def _sample_randomly(corpus: Corpus, count: int, rng: random.Random) -> list[WindowCandidate]:
    """Take one window from each of some random pieces, so that no other piece is tokenized."""
    chosen: list[WindowCandidate] = []
    # The spare pieces make up for blocks that turn out to be too short for a window.
    pieces = _reservoir_sample(corpus.pieces(), 2 * count + 8, rng)
    for piece in pieces if len(pieces) >= count else []:
        if isinstance(piece, str):
            ids = corpus.encode_continuation(piece)
            start = rng.randint(0, max(0, len(ids) - corpus.body_length))
            chosen += islice(corpus.candidates([ids[start:]]), 1)
        else:
            chosen.append(piece)
        if len(chosen) == count:
            return chosen
    # The text is so short that every window of it may be needed.
    return _reservoir_sample(corpus.candidates(), count, rng)


def _sample_evenly(corpus: Corpus, count: int) -> list[WindowCandidate]:
    """Take evenly spaced windows, from the first to the last. This reads the source twice."""
    import torch

    total = sum(1 for _ in corpus.candidates())
    count = min(count, total)
    # Evaluation scripts pick their windows with torch.linspace. Its float32 rounding decides which
    # windows those are, so only the same call picks the same ones.
    indices = set(torch.linspace(0, total - 1, count).long().tolist())
    # Beyond float32's resolution, that call would repeat or skip windows.
    if len(indices) < count or total > 2**24:
        indices = {i * (total - 1) // max(1, count - 1) for i in range(count)}
    return [candidate for index, candidate in enumerate(corpus.candidates()) if index in indices]


def _too_little_error(corpus: Corpus) -> InputError:
    """Return the error for a source that gives no window at all."""
    name = corpus.source.name()
    if corpus.source.assistant_only:
        return InputError(f"--assistant-only needs chats with replies, and {name} holds none")
    tokens = sum(len(ids) for ids in corpus.tokens() if isinstance(ids, list))
    length = len(corpus.prefix) + corpus.body_length + len(corpus.suffix)
    advice = "give more text or a shorter --seq-len" if tokens else "it is empty"
    problem = f"{name} holds {tokens:,} tokens, too few for a window of {length:,}"
    return InputError(f"{problem}: {advice}")


def _drop_chats_without_reply(windows: list[Window], corpus: Corpus) -> list[Window]:
    """Drop the chats that are cut before their reply, as their prompts would be scored instead."""
    needs_reply = corpus.source.assistant_only
    kept = [w for w in windows if w.has_reply or not (needs_reply or w.has_lost_reply)]
    problem = f"no reply within their first {corpus.length} tokens"
    if not kept:
        raise InputError(f"the chats have {problem}: give a longer --seq-len")
    if len(kept) < len(windows):
        warn(
            f"left out {len(windows) - len(kept)} of {len(windows)} chats, which have {problem}: "
            "a longer --seq-len keeps them"
        )
    return kept


def _warn_of_findings(findings: Findings, windows: list[Window]) -> None:
    if findings.left_out:
        warn(f"left out the parts that are not text: {name_some(sorted(findings.left_out))}")
    for message in sorted(findings.warnings):
        warn(message)
    # This happens if all chats start with a system prompt that is longer than a window.
    are_identical = all(w.is_cut and np.array_equal(w.ids, windows[0].ids) for w in windows)
    if are_identical and len(windows) > 1:
        warn("every window holds only the same shared prefix: give a longer --seq-len")


def _stack(windows: list[Window], corpus: Corpus) -> Windows:
    """Pad the windows into one array, and build their labels if any has a reply or is a prompt."""
    ids = np.full((len(windows), max(len(w.ids) for w in windows)), PADDING, dtype=np.int64)
    has_labels = any(window.has_reply or window.is_prompt for window in windows)
    labels = np.full_like(ids, IGNORED_LABEL) if has_labels else None
    for row, window in enumerate(windows):
        ids[row, : len(window.ids)] = window.ids
        if labels is not None:
            # Without a reply, all tokens of a text are scored, and no token of a prompt is.
            is_scored: Any = window.is_reply if window.has_reply else not window.is_prompt
            labels[row, : len(window.ids)] = np.where(is_scored, window.ids, IGNORED_LABEL)
    cut = sum(window.is_cut for window in windows)
    return Windows(ids, labels, corpus.length, corpus.findings.describe_layouts(), cut)
