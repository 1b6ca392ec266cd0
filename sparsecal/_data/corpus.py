"""A source under one tokenizer: prose is cut into windows, and each example gets its own."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import numpy as np

from sparsecal._data import arrow, formats
from sparsecal._data.documents import Chat, Example, Findings, Passage, TokenizedExample
from sparsecal._data.layouts import read_record
from sparsecal._data.messages import check_vocabulary
from sparsecal._data.source import Source
from sparsecal._data.template import Span, Template, common_length, with_reasoning
from sparsecal._errors import InputError

# Where to end a block, best first: tokenizers do not merge a word with the space after it.
CUTS = (re.compile(r"(?<=\w) "), re.compile(r"(?<=\S)\s"))
CHARS_PER_TOKEN = 16  # four times that of English, so that nearly every block fills a window
MIN_BLOCK = 4096  # characters

# What a template is told the date is, so that the same data always gives the same tokens.
_DAY = datetime(2026, 1, 15, 12)

# A window of prose, or an example, which is tokenized only if it is chosen.
WindowCandidate = np.ndarray | Example


@dataclass(frozen=True)
class Window:
    ids: np.ndarray
    is_reply: np.ndarray | None = None  # looked for only if the source asks
    is_cut: bool = False
    has_lost_reply: bool = False  # its example's first reply lies past the cut
    is_prompt: bool = False  # for a reply that the data does not have

    @property
    def has_reply(self) -> bool:
        """Nothing predicts a window's first token, so that one does not count."""
        return self.is_reply is not None and bool(self.is_reply[1:].any())


class Corpus:
    """Each method that iterates reads the source afresh."""

    def __init__(
        self,
        source: Source,
        tokenizer: Any,
        length: int,
        vocabulary: int | None,
        longest: int | None = None,
    ) -> None:
        """A window of prose has `length` tokens. An example has up to as many, or `longest`."""
        self.source, self.length, self.vocabulary = source, longest or length, vocabulary
        self.template = Template(tokenizer, source.template_options, _DAY)
        self.findings = Findings()
        self.encode = self.template.encode
        self.word = self.encode("a")
        wrapped = self.template.implied_bos + tokenizer("a")["input_ids"]
        start = next(
            i for i in range(len(wrapped) + 1) if wrapped[i:][: len(self.word)] == self.word
        )
        self.prefix, self.suffix = wrapped[:start], wrapped[start + len(self.word) :]
        self.room = length - len(self.prefix) - len(self.suffix)
        if self.room < 1:
            raise InputError(f"--seq-len must be at least {length - self.room + 1}, not {length}")

    def pieces(self) -> Iterator[str | Example]:
        """The examples, and the prose in blocks of one to two times a size that fills a window."""
        size, rest = max(MIN_BLOCK, CHARS_PER_TOKEN * self.room), ""
        for part in read_text(self.source, self._checked, self.findings, self.template.read_back):
            if not isinstance(part, str):
                if not self.source.assistant_only or _has_reply(part):
                    yield part
                continue
            if self.source.assistant_only:
                self.findings.warnings.add("--assistant-only leaves out the plain text")
                continue
            rest, start = rest + part, 0
            while len(rest) - start > 2 * size:
                cuts = (cut.search(rest, start + size, start + 2 * size) for cut in CUTS)
                end = next((cut.start() for cut in cuts if cut), start + size)
                yield rest[start:end]
                start = end
            rest = rest[start:]
        if rest:
            yield rest

    def tokens(self) -> Iterator[list[int] | Example]:
        """The examples, and block by block the ids that the prose would give if taken whole."""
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
        """The examples and consecutive windows, of the whole source unless `tokens` is given."""
        ids: list[int] = []
        for more in self.tokens() if tokens is None else tokens:
            if not isinstance(more, list):
                yield more
                continue
            ids, start = ids + more, 0
            while len(body := ids[start : start + self.room]) == self.room:
                if body[:1] == self.prefix[-1:] or body[-1:] == self.suffix[:1]:
                    start += 1  # a special token inside the text would stand twice in a row
                    continue
                yield np.array(self.prefix + body + self.suffix, dtype=np.int64)
                start += self.room
            ids = ids[start:]

    def encode_continuation(self, block: str) -> list[int]:
        """Some tokenizers mark the start of a text, so a throwaway word takes that mark."""
        return self.encode("a" + block)[len(self.word) :] if block[0] == " " else self.encode(block)

    def window(self, candidate: WindowCandidate) -> Window:
        """An example from its start, as far as it fits."""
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
        marks = np.array(is_reply, dtype=bool)[: self.length] if self.source.finds_replies else None
        is_cut, is_prompt = len(ids) > self.length, self._is_prompt(candidate)
        is_lost = is_cut and marks is not None and not marks[1:].any()
        is_lost = is_lost and (is_prompt or _has_reply(candidate))
        return Window(np.array(ids[: self.length], np.int64), marks, is_cut, is_lost, is_prompt)

    def _is_prompt(self, example: Example) -> bool:
        return self.source.marks_prompts and isinstance(example, Chat) and not _has_reply(example)

    def _checked(self, example: Example) -> Example:
        if isinstance(example, TokenizedExample):
            check_vocabulary(example, self.vocabulary or len(self.template.tokenizer))
        return example

    def _tokenize(self, example: Chat | Passage) -> tuple[list[int], list[bool]]:
        """The ids, and, if the source asks, which of them are replies."""
        is_prompt = self._is_prompt(example)
        if isinstance(example, Chat) and not (self.template.exists or example.needs_template):
            self.findings.warnings.add(
                "the model has no chat template, so prompts and replies are joined as plain text"
            )
            example = Passage([*_as_plain_text(example).parts, (SEPARATOR * is_prompt, False)])
        if isinstance(example, Passage):
            text, spans = "", []
            for part, is_reply in example.parts:
                spans += [(len(text), len(text) + len(part))] if is_reply else []
                text += part
            ids = self.encode(text)
            return ids, self._mark(text, ids, spans)
        text = self.template.render(example, add_generation_prompt=is_prompt)
        self._check_tools(example, text)
        if reasoned := with_reasoning(self.template, example, text, self.findings):
            ids = self.encode(reasoned.text)
            return ids, self._mark(reasoned.text, ids, reasoned.replies)
        ids = self.encode(text)
        if self.source.finds_replies and (marks := self.template.marked_replies(example)):
            return ids, marks
        return ids, self._mark(text, ids, self.template.find_replies(example, text))

    def _mark(self, text: str, ids: list[int], spans: Iterable[Span]) -> list[bool]:
        """True for each token that overlaps a span, as far as a window reaches."""
        marks = [False] * len(ids)
        for start, end in spans if self.source.finds_replies else ():
            first = common_length(self.encode(text[:start]), ids)
            if first >= self.length:
                break
            head = self.encode(text[:end])
            shared = common_length(head, ids)
            last = min(len(ids), shared + (shared < len(head)))  # a token may straddle the end
            marks[first:last] = [True] * (last - first)
        return marks

    def _check_tools(self, chat: Chat, text: str) -> None:
        calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
        for kind, items in (("tools", chat.tools), ("tool calls", calls)):
            if any(str(item["function"].get("name", "")) not in text for item in items):
                self.findings.warnings.add(f"the model's chat template leaves out the {kind}")


def _has_reply(example: Example) -> bool:
    if isinstance(example, Chat):
        return any(message["role"] == "assistant" for message in example.messages)
    if isinstance(example, Passage):
        return any(is_reply for _, is_reply in example.parts)
    return any(example.is_reply or ())


def _as_plain_text(chat: Chat) -> Passage:
    parts = []
    for message in chat.messages:
        parts += [(SEPARATOR, False), (message["content"], message["role"] == "assistant")]
    return Passage(parts[1:])


T = TypeVar("T")

# Not the end-of-text token: many tokenizers pad with it, and its activations are outliers.
SEPARATOR = "\n\n"


def read_text(
    source: Source,
    render: Callable[[Example], T],
    findings: Findings | None = None,
    as_templated: Callable[[str], Passage | None] = lambda _: None,
) -> Iterator[str | T]:
    """Consecutive parts of the prose, and what `render` makes of each example among it.

    Where one part of the prose ends and the next begins means nothing. `as_templated` tells
    a record's text that is a chat, and has been through the template already.
    """
    separator = ""
    for document in _documents(source, findings or Findings(), as_templated):
        if isinstance(document, Example):
            yield render(document)
            continue
        for index, part in enumerate(document):
            yield part if index else separator + part
            separator = SEPARATOR


def _documents(
    source: Source, findings: Findings, as_templated: Callable[[str], Passage | None]
) -> Iterator[Iterable[str] | Example]:
    """Each example, and each document of prose in parts."""

    def from_records(records: Iterable[formats.Entry]) -> Iterator[list[str] | Example]:
        for where, record in records:
            document = read_record(record, where, source, findings)
            if not isinstance(document, str):
                yield document
            elif passage := as_templated(document):
                findings.recognise("chats that have been through the template")
                yield passage
            elif prose := document.strip():
                yield [prose]

    def from_dataset(name: str) -> Iterator[list[str] | Example]:
        return from_records(arrow.read_dataset(name, source.config, source.split, source.columns))

    if source.dataset:
        yield from from_dataset(source.dataset)
    for path in source.files():
        suffix = formats.suffix_of(path)
        if path.is_dir():
            yield from from_dataset(str(path))
        elif suffix in formats.PLAIN or suffix not in formats.SUFFIXES:
            findings.recognise("plain text")
            yield formats.read_plain(path, source.encoding)
        elif suffix in formats.ARROW:
            yield from from_records(arrow.read_file(path, source.columns))
        else:
            yield from from_records(formats.read_records(path, source.encoding, source.columns))
