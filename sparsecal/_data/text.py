"""A source as one stream, the same whichever container and layout its records came in."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from sparsecal._data import arrow, formats
from sparsecal._data.documents import Example, Findings, Passage
from sparsecal._data.layouts import read_record
from sparsecal._data.source import Source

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
        elif suffix in formats.PLAIN:
            findings.recognise("plain text")
            yield formats.read_plain(path, source.encoding)
        elif suffix in formats.ARROW:
            yield from from_records(arrow.read_file(path, source.columns))
        elif suffix in formats.SUFFIXES:
            yield from from_records(formats.read_records(path, source.encoding, source.columns))
