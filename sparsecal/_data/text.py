"""A source as one stream of text, the same whichever container its records came in."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sparsecal._data import formats
from sparsecal._data.source import Source
from sparsecal._errors import InputError

# Not the end-of-text token: many tokenizers pad with it, and its activations are outliers.
SEPARATOR = "\n\n"

Chat = list[dict[str, Any]]
Render = Callable[[Chat], str]


def read_text(source: Source, render: Render) -> Iterator[str]:
    """Consecutive parts of the text. Where one part ends and the next begins means nothing."""
    pending = ""
    for parts, separator in _documents(source, render):
        for index, part in enumerate(parts):
            yield part if index else pending + part
            pending = separator


def _documents(source: Source, render: Render) -> Iterator[tuple[Iterable[str], str]]:
    """The parts of each document, and what divides it from the next."""
    column = source.text_column
    if source.dataset:
        records = formats.read_dataset(source.dataset, source.config, source.split, column)
        yield from _record_documents(records, column, render)
    for path in source.files():
        if formats.suffix_of(path) in formats.PLAIN:
            yield formats.read_plain(path, source.encoding), SEPARATOR
        elif formats.suffix_of(path) in formats.SUFFIXES:
            records = formats.read_records(path, source.encoding, column)
            yield from _record_documents(records, column, render)


def _record_documents(
    records: Iterable[formats.Record], column: str | None, render: Render
) -> Iterator[tuple[list[str], str]]:
    for where, record in records:
        value = _value(record, column, where)
        if value in (None, "", []):
            continue
        if isinstance(value, str):
            text, separator = value.strip(), SEPARATOR
        else:
            text, separator = _conversation(value, render, where), ""  # a template ends its turns
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{where}: the text holds half of a \\u surrogate pair") from None
        if text:
            yield [text.replace("\r\n", "\n").replace("\r", "\n")], separator


def _value(record: Any, column: str | None, where: str) -> Any:
    if not isinstance(record, dict):
        return record
    name = formats.find_column(record, column, where)
    value = record[name]
    if name.strip().casefold() == "messages" and isinstance(value, str) and value.startswith("[{"):
        return formats.parse_json(value, where)  # how a table's cell holds a chat
    return value


def _conversation(value: Any, render: Render, where: str) -> str:
    if not isinstance(value, list) or not all(isinstance(m, dict) and "role" in m for m in value):
        raise InputError(
            f"{where}: expected text, or a list of messages with a 'role' and a 'content',"
            f" but found {value!r:.60}"
        )
    chat = [_message(message, where) for message in value]
    try:
        return render(chat)
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"{where}: cannot format this chat: {formats.one_line(error)}") from error


def _message(message: dict[str, Any], where: str) -> dict[str, Any]:
    # Parquet gives every message the keys of all the others, as nulls.
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        texts: list[Any] = [p.get("text") if isinstance(p, dict) else p for p in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise InputError(f"{where}: the 'content' of a message is missing or is not text")
    return message | {"content": content}
