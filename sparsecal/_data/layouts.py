"""Recognises a record's layout by its columns, and reads it as prose, a chat or token ids."""

import json
import re
from typing import Any

from sparsecal._data import columns
from sparsecal._data.documents import Chat, Example, Findings, Message, Passage
from sparsecal._data.messages import (
    as_list,
    as_messages,
    clean,
    flatten_api_call,
    is_filled,
    parse_nested,
    read_messages,
    read_tokens,
    read_tools,
    template_options,
)
from sparsecal._data.source import Source
from sparsecal._errors import InputError

# This maps each column of media files to the placeholder that stands for one in a message's text.
_PLACEHOLDERS = {"image": "<image>", "images": "<image>", "videos": "<video>", "audios": "<audio>"}
_OPENS_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


def read_record(record: Any, where: str, source: Source, findings: Findings) -> str | Example:
    """Read one record of a data file.

    Args:
        record: A dict of columns, or a bare value such as a text or a list of messages.
        where: The record's place in its file, for errors.
        source: The source, which has the user's options.
        findings: Collects the layout that was recognised, and any content that was left out.

    Returns:
        An example, or a string of prose. An empty record gives an empty string.

    Raises:
        InputError: If the record has no known layout, or is malformed.
    """
    if not isinstance(record, dict):
        # A bare value has no columns for --text-column to choose from, so the options are reset.
        record, source = {"text": record}, Source()
    if not source.columns or not columns.is_readable(record, source.columns):
        record = flatten_api_call(record)
    spellings = columns.find_columns(record, source.columns, where)
    try:
        document = _RecordReader(record, spellings, where, findings).read(source)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except RecursionError:
        raise InputError(f"{where}: nested too deeply") from None
    if document is None and not columns.is_readable(record, source.columns):
        raise columns.missing_column(record, source.columns, where)
    return document or ""


class _RecordReader:
    """Reads one record, and keeps track of the columns that it takes.

    Attributes:
        values: The known and wanted columns that are not empty, under their standard names.
        used: The names of the columns that have been taken, in order.
    """

    def __init__(
        self, record: dict[str, Any], spellings: dict[str, str], where: str, findings: Findings
    ) -> None:
        self.record, self.where, self.findings = record, where, findings
        values = {name: record[spelling] for name, spelling in spellings.items()}
        self.values = {name: value for name, value in values.items() if is_filled(value)}
        self.used: list[str] = []

    def take(self, *names: str) -> Any:
        """Return the value of the first of these columns that is not empty, or None."""
        for name in names:
            if name in self.values:
                self.used.append(name)
                return self.values[name]
        return None

    def read(self, source: Source) -> str | Example | None:
        """Return what the record holds, or None if no known column holds anything."""
        values = self.values
        if source.columns:
            if not columns.is_readable(self.record, source.columns):
                return None
            return self._read_wanted(columns.split_wanted(self.record, source.columns))
        # The Responses API keeps its formatting options under `text`, as an object.
        text = parse_nested(values.get("text")) if "output" in values else values.get("text")
        has_text = "text" in values and not isinstance(text, dict)
        # If replies are asked for, a column that shows where they are is better than `text`.
        if has_text and not source.finds_replies:
            return self._read_column("text")
        for name in (*columns.CHATS, "input_ids"):
            if name in values:
                return self._read_column(name)
        if "segments" in values and not has_text:
            return self._read_segments()
        has_api_fields = not values.keys().isdisjoint(("model", "choices", "error"))
        has_api_messages = any(as_messages(values.get(key)) for key in ("input", "output"))
        if has_api_fields or has_api_messages or columns.is_readable(self.record):
            document = self._read_exchange()
            if document is not None and (not has_text or set(self.used) & set(columns.REPLIES)):
                return document
        return self._read_column("text") if has_text else None

    def _read_wanted(self, names: list[str]) -> str | Example:
        """Read the columns of --text-column. Of several, the last is the reply to the others."""
        if len(names) == 1:
            return self._read_column(names[0]) if names[0] in self.values else ""
        prompt_parts = [self.take(name) for name in names[:-1]]
        return self._join_prompt_and_reply(prompt_parts, self.take(names[-1])) or ""

    def _read_column(self, name: str) -> str | Example:
        """Read a column that holds a whole document: token ids, a chat or text."""
        value = self.take(name)
        if name == "input_ids" or (isinstance(value, list) and isinstance(value[0], int)):
            self.findings.recognise("token ids", name)
            return read_tokens(value, self.values, self.where)
        if name.casefold() in columns.CHATS and isinstance(value, str):
            value = "" if parse_nested(value) == [] else parse_nested(value)
            if isinstance(value, str) and _OPENS_LIST_OF_OBJECTS.match(value):
                raise InputError(f"the chat in {name!r} is not valid JSON")
        if items := as_messages(value):
            messages = read_messages(items, self.findings)
            if messages and messages[-1]["role"] != "assistant":
                messages = self._with_reply(messages, self._take_reply())
            return self._make_chat(messages, "conversations", needs_template=True)
        if not isinstance(value, str):
            expected = "text, or a list of messages with a 'role' and a 'content'"
            raise InputError(f"expected {expected}, but found {value!r:.60}")
        self.findings.recognise("text", name)
        return clean(value)

    def _read_segments(self) -> Passage:
        """Read Axolotl's template-free layout, in which each segment says if it is a reply."""
        segments = parse_nested(self.take("segments"))
        if not isinstance(segments, list) or not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in segments
        ):
            raise InputError("'segments' must be a list of objects with a 'text' and a 'label'")
        self.findings.recognise("formatted text", *self.used)
        return Passage([(clean(part["text"]), bool(part.get("label"))) for part in segments])

    def _read_exchange(self) -> str | Example | None:
        """Read a prompt, a reply or both, from separate columns."""
        groups = columns.CONTEXTS, (*columns.PROMPTS, "request"), ("input",)
        prompt_parts = [self.take(*names) for names in groups]
        # If `choices` holds strings, they are the options of a multiple-choice question.
        choices = parse_nested(self.values.get("choices"))
        if choices and isinstance(choices, list) and all(isinstance(c, str) for c in choices):
            prompt_parts.append(self.take("choices"))
        document = self._join_prompt_and_reply(prompt_parts, self._take_reply())
        # The log of a failed API call is an empty record, and not an unreadable one.
        return document or ("" if "error" in self.values else None)

    def _take_reply(self) -> Any:
        """Return the record's reply, as a text or as raw messages, or None if it has none."""
        choices = parse_nested(self.values.get("choices"))
        if isinstance(choices, list) and choices and isinstance(choices[0], dict):
            self.take("choices")
            if "delta" in choices[0]:
                raise InputError("this is one chunk of a streamed response: log whole responses")
            return choices[0].get("message") or choices[0].get("text")
        reply = self.take(*columns.REPLIES)
        if reply is not None and self.used[-1] in ("completions", "answers"):
            reply = parse_nested(reply)
            # SQuAD has an object here, with the answers under `text`.
            reply = reply.get("text", reply) if isinstance(reply, dict) else reply
        if not is_filled(reply):
            return None
        # Nectar has several ranked answers, of which the best one is read.
        if isinstance(reply, list) and all(isinstance(r, dict) and "rank" in r for r in reply):
            return next((answer for answer in reply if answer["rank"] == 1), reply[0]).get("answer")
        return reply

    def _join_prompt_and_reply(self, prompt_parts: list[Any], reply: Any) -> str | Example | None:
        """Make an example of a prompt and its reply. Any of the values may be None."""
        prompt_parts = [part for part in prompt_parts if part is not None]
        if not prompt_parts and reply is None:
            return None
        layout = "Alpaca" if "instruction" in self.used else "prompts and replies"
        layout = "prompts without replies" if reply is None else layout
        if prompt_parts and (items := as_messages(prompt_parts[-1])):
            messages = read_messages(items, self.findings)
            return self._make_chat(self._with_reply(messages, reply), layout, needs_template=True)
        prompt = "\n".join(map(_as_text, prompt_parts))
        if isinstance(reply, str) and self.used[0] == "prompt" and _is_continuation(prompt, reply):
            self.findings.recognise("prompts and their continuations", *self.used)
            return Passage([(prompt, False), (clean(reply), True)])
        question = [{"role": "user", "content": prompt}] if prompt_parts else []
        messages = self._with_reply(self._take_history() + question, reply)
        if all(message["role"] == "assistant" for message in messages):
            # Many templates refuse a chat that does not start with the user, so none is applied.
            self.findings.recognise("replies without prompts", *self.used)
            return Passage([(message["content"], True) for message in messages])
        return self._make_chat(messages, layout, needs_template=False)

    def _take_history(self) -> list[Message]:
        """Return the earlier turns, which LLaMA-Factory gives as [question, answer] pairs."""
        turns = parse_nested(self.take("history")) or []
        if items := as_messages(turns):
            return read_messages(items, self.findings)
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in as_list(turns)):
            raise InputError(f"'history' must hold [question, answer] pairs, not {turns!r:.60}")
        return [
            {"role": role, "content": _as_text(text)}
            for turn in turns
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]

    def _with_reply(self, messages: list[Message], reply: Any) -> list[Message]:
        """Return the messages followed by a reply, which is a text, raw messages or None."""
        if reply is None:
            return messages
        if not (items := as_messages(reply)):
            return [*messages, {"role": "assistant", "content": _as_text(reply)}]
        replies = read_messages(items, self.findings)
        # Preference data often repeats the whole conversation in `chosen`.
        is_whole_chat = replies and replies[0]["role"] in ("system", "user")
        return replies if is_whole_chat else messages + replies

    def _make_chat(self, messages: list[Message], layout: str, needs_template: bool) -> str | Chat:
        """Make a chat of some messages, with the record's system prompt, tools and options."""
        if not messages:
            return ""
        if messages[0]["role"] != "system" and (system := self.take(*columns.SYSTEMS)):
            items = as_messages(system) or [{"role": "system", "content": system}]
            messages = read_messages(items, self.findings) + messages
        for column, placeholder in _PLACEHOLDERS.items():
            if self.record.get(column):
                self.findings.leave_out(column)
                for message in messages:
                    message["content"] = message["content"].replace(placeholder, "")
        tools, options = self.take(*columns.TOOLS), self.take(columns.TEMPLATE_OPTIONS)
        self.findings.recognise(layout, *self.used)
        tools = read_tools(tools, self.findings) if tools else []
        return Chat(self.where, messages, tools, needs_template, template_options(options))


def _is_continuation(prompt: str, completion: str) -> bool:
    """Say whether a completion continues its prompt, as " blue." continues "The sky is"."""
    # A space after a finished sentence is a stray one, and does not ask for a continuation.
    is_sentence = prompt.rstrip().endswith((".", "?", "!"))
    return completion[:1].isspace() or (prompt[-1:].isspace() and not is_sentence)


def _as_text(value: Any) -> str:
    """Convert a value to text. A flat list gets one line per item, and an object becomes JSON."""
    parts = as_list(value)
    if not all(isinstance(part, str | int | float) for part in parts):
        parts = [json.dumps(value, ensure_ascii=False, default=str)]
    return clean("\n".join(map(str, parts)))
