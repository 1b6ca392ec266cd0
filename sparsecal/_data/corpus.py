"""Tokenizes a source. Prose is cut into windows, and each example gets a window of its own."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from sparsecal._data import arrow, formats
from sparsecal._data.documents import Chat, Example, Findings, Passage, TokenizedExample
from sparsecal._data.layouts import read_record
from sparsecal._data.messages import check_vocabulary
from sparsecal._data.source import Source
from sparsecal._data.template import Span, Template, common_length, with_reasoning
from sparsecal._errors import InputError

# Prose is tokenized in blocks. These patterns find where a block may end, best first. Ending it
# before a space changes no token, since tokenizers do not merge a word with the space after it.
_BLOCK_ENDS = (re.compile(r"(?<=\w) "), re.compile(r"(?<=\S)\s"))
# This is four times the length of an English token, so that nearly every block fills a window.
_CHARS_PER_TOKEN = 16
# Even for short windows, a block is this long, so that the tokenizer is not called too often.
_MIN_BLOCK_CHARS = 4096
# This goes between two documents. The end-of-text token is not used, because many tokenizers pad
# with that token, and its activations are outliers.
_SEPARATOR = "\n\n"
# A chat template is told that this is the date, so that the same data always gives the same tokens.
_FIXED_DATE = datetime(2026, 1, 15, 12)

# A candidate is either the ids of a window of prose, or an example. An example is tokenized only
# if it is chosen.
WindowCandidate = np.ndarray | Example


@dataclass(frozen=True)
class Window:
    """One sequence of tokens for the model.

    Attributes:
        ids: int64 [tokens].
        is_reply: bool [tokens]. It is None for prose, and if the source does not ask for replies.
        is_cut: Whether the window holds only the start of its example.
        has_lost_reply: Whether the example's first reply would begin only after the cut.
        is_prompt: Whether the window ends in the generation prompt for a reply that the data lacks.
    """

    ids: np.ndarray
    is_reply: np.ndarray | None = None
    is_cut: bool = False
    has_lost_reply: bool = False
    is_prompt: bool = False

    @property
    def has_reply(self) -> bool:
        """Say whether a reply token can be scored. The first token is never predicted."""
        return self.is_reply is not None and bool(self.is_reply[1:].any())


class Corpus:
    """A source together with a tokenizer. Each method that iterates reads the source again.

    Attributes:
        length: The most tokens in the window of an example.
        prefix, suffix: The special tokens that the model expects around a text, such as a BOS.
        body_length: The number of tokens of prose in a window, between `prefix` and `suffix`.
        findings: What the user is to be told about the records that were read.
    """

    def __init__(
        self,
        source: Source,
        tokenizer: Any,
        length: int,
        vocabulary: int | None,
        longest: int | None = None,
    ) -> None:
        """Prepare to read a source. The arguments are those of `draw_windows`."""
        self.source, self.length, self.vocabulary = source, longest or length, vocabulary
        self.template = Template(tokenizer, source.template_options, _FIXED_DATE)
        self.findings = Findings()
        self.encode = self.template.encode
        # Encoding one word with and without special tokens shows which tokens surround a text.
        word = self._word_ids = self.encode("a")
        wrapped = self.template.implied_bos + tokenizer("a")["input_ids"]
        start = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(word)] == word)
        self.prefix, self.suffix = wrapped[:start], wrapped[start + len(word) :]
        special = len(self.prefix) + len(self.suffix)
        if length <= special:
            raise InputError(f"--seq-len must be at least {special + 1}, not {length}")
        self.body_length = length - special

    def pieces(self) -> Iterator[str | Example]:
        """Yield the examples, and the prose in blocks that are each enough for a window."""
        # Every block but the last has between one and two times this many characters.
        size = max(_MIN_BLOCK_CHARS, _CHARS_PER_TOKEN * self.body_length)
        text = ""
        for part in self._read():
            if not isinstance(part, str):
                if not self.source.assistant_only or part.has_reply:
                    yield part
            elif self.source.assistant_only:
                self.findings.warnings.add("--assistant-only leaves out the plain text")
            else:
                text, start = text + part, 0
                while len(text) - start > 2 * size:
                    stop = _find_block_end(text, start + size, start + 2 * size)
                    yield text[start:stop]
                    start = stop
                text = text[start:]
        if text:
            yield text

    def tokens(self) -> Iterator[list[int] | Example]:
        """Yield the examples, and the ids of each block of prose.

        Together, the blocks' ids are those that tokenizing all the prose at once would give.
        """
        is_first = True
        for piece in self.pieces():
            if isinstance(piece, str):
                yield self.encode(piece) if is_first else self.encode_continuation(piece)
                is_first = False
            else:
                yield piece

    def candidates(
        self, tokens: Iterable[list[int] | Example] | None = None
    ) -> Iterator[WindowCandidate]:
        """Yield the examples, and the prose as consecutive windows with their special tokens.

        Args:
            tokens: The blocks of ids and the examples to use. By default, the whole source.
        """
        ids: list[int] = []
        for piece in self.tokens() if tokens is None else tokens:
            if not isinstance(piece, list):
                yield piece
                continue
            ids, start = ids + piece, 0
            while len(body := ids[start : start + self.body_length]) == self.body_length:
                # The text itself may hold a special token, which must not stand twice in a row.
                if body[:1] == self.prefix[-1:] or body[-1:] == self.suffix[:1]:
                    start += 1
                    continue
                yield np.array(self.prefix + body + self.suffix, dtype=np.int64)
                start += self.body_length
            ids = ids[start:]

    def encode_continuation(self, block: str) -> list[int]:
        """Encode a block of prose that continues an earlier one."""
        if block[0] != " ":
            return self.encode(block)
        # Some tokenizers mark the start of a text. A throwaway word in front takes that mark.
        return self.encode("a" + block)[len(self._word_ids) :]

    def window(self, candidate: WindowCandidate) -> Window:
        """Make the window of a candidate. An example that is too long loses its end."""
        if isinstance(candidate, np.ndarray):
            return Window(candidate)
        if isinstance(candidate, TokenizedExample):
            ids, is_reply = candidate.ids, candidate.is_reply
            if ids[: len(self.prefix)] != self.prefix:
                self.findings.warnings.add("some rows of token ids lack the model's BOS")
        else:
            ids, is_reply = self._tokenize(candidate)
            if ids[: len(self.prefix)] != self.prefix:
                ids, is_reply = self.prefix + ids, [False] * len(self.prefix) + is_reply
        mask = np.array(is_reply, dtype=bool)[: self.length] if self.source.finds_replies else None
        is_cut, is_prompt = len(ids) > self.length, self._is_prompt(candidate)
        shows_no_reply = mask is not None and not mask[1:].any()
        has_lost_reply = is_cut and shows_no_reply and (is_prompt or candidate.has_reply)
        kept_ids = np.array(ids[: self.length], np.int64)
        return Window(kept_ids, mask, is_cut, has_lost_reply, is_prompt)

    def _is_prompt(self, example: Example) -> bool:
        return self.source.marks_prompts and isinstance(example, Chat) and not example.has_reply

    def _tokenize(self, example: Chat | Passage) -> tuple[list[int], list[bool]]:
        """Return an example's ids, and for each of them whether it belongs to a reply."""
        is_prompt = self._is_prompt(example)
        if isinstance(example, Chat) and not (self.template.exists or example.needs_template):
            self.findings.warnings.add(
                "the model has no chat template, so prompts and replies are joined as plain text"
            )
            example = _as_plain_text(example, is_prompt)
        if isinstance(example, Passage):
            text, spans = "", []
            for part, is_reply in example.parts:
                if is_reply:
                    spans.append((len(text), len(text) + len(part)))
                text += part
            return self._encode_marked(text, spans)
        text = self.template.render(example, add_generation_prompt=is_prompt)
        self._warn_of_dropped_tools(example, text)
        if restored := with_reasoning(self.template, example, text, self.findings):
            return self._encode_marked(*restored)
        if self.source.finds_replies and (mask := self.template.tagged_replies(example)):
            return self.encode(text), mask
        return self._encode_marked(text, self.template.find_replies(example, text))

    def _encode_marked(self, text: str, replies: Iterable[Span]) -> tuple[list[int], list[bool]]:
        """Return a text's ids, and for each of them whether it overlaps one of the replies.

        Replies are marked only if the source asks for them, and only as far as a window reaches.
        """
        ids = self.encode(text)
        is_reply = [False] * len(ids)
        for start, end in replies if self.source.finds_replies else ():
            first = common_length(self.encode(text[:start]), ids)
            if first >= self.length:
                break
            up_to_end = self.encode(text[:end])
            last = common_length(up_to_end, ids)
            # If the ids part ways before the reply ends, a token straddles the reply's end.
            if last < len(up_to_end):
                last = min(last + 1, len(ids))
            is_reply[first:last] = [True] * (last - first)
        return ids, is_reply

    def _warn_of_dropped_tools(self, chat: Chat, text: str) -> None:
        calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
        for label, items in (("tools", chat.tools), ("tool calls", calls)):
            if any(str(item["function"].get("name", "")) not in text for item in items):
                self.findings.warnings.add(f"the model's chat template leaves out the {label}")

    def _read(self) -> Iterator[str | Example]:
        """Yield the examples, and the prose in parts of any length, with its documents joined."""
        separator = ""
        for document in self._documents():
            if isinstance(document, TokenizedExample):
                check_vocabulary(document, self.vocabulary or len(self.template.tokenizer))
            if isinstance(document, Example):
                yield document
                continue
            for index, part in enumerate(document):
                yield part if index else separator + part
                separator = _SEPARATOR

    def _documents(self) -> Iterator[Iterable[str] | Example]:
        """Yield each example, and each document of prose as an iterable of its parts."""
        source = self.source
        if source.dataset:
            yield from self._from_dataset(source.dataset)
        for path in source.files():
            suffix = formats.suffix_of(path)
            if path.is_dir():
                yield from self._from_dataset(str(path))
            elif suffix in formats.PLAIN or suffix not in formats.SUFFIXES:
                self.findings.recognise("plain text")
                yield formats.read_plain(path, source.encoding)
            elif suffix in formats.ARROW:
                yield from self._from_records(arrow.read_file(path, source.columns))
            else:
                records = formats.read_records(path, source.encoding, source.columns)
                yield from self._from_records(records)

    def _from_dataset(self, name: str) -> Iterator[list[str] | Example]:
        rows = arrow.read_dataset(name, self.source.config, self.source.split, self.source.columns)
        return self._from_records(rows)

    def _from_records(self, records: Iterable[formats.Entry]) -> Iterator[list[str] | Example]:
        for where, record in records:
            document = read_record(record, where, self.source, self.findings)
            if not isinstance(document, str):
                yield document
            elif passage := self.template.parse_rendered(document):
                self.findings.recognise("chats that have been through the template")
                yield passage
            elif prose := document.strip():
                yield [prose]


def _find_block_end(text: str, earliest: int, latest: int) -> int:
    """Return the best place between two indices of a text to end a block of prose."""
    matches = (pattern.search(text, earliest, latest) for pattern in _BLOCK_ENDS)
    return next((match.start() for match in matches if match), earliest)


def _as_plain_text(chat: Chat, is_prompt: bool) -> Passage:
    """Join a chat's messages with blank lines. A prompt ends in one too, ready for its reply."""
    parts = []
    for message in chat.messages:
        parts += [(message["content"], message["role"] == "assistant"), (_SEPARATOR, False)]
    return Passage(parts if is_prompt else parts[:-1])
