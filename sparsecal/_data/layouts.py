"""Recognises a record's layout by its columns, and reads it as prose, a chat or tokens."""

import json
import re
from typing import Any

from sparsecal._data import columns
from sparsecal._data.documents import Chat, Example, Findings, Message, Passage
from sparsecal._data.messages import (
    as_messages,
    clean,
    decoded,
    flattened,
    is_filled,
    read_messages,
    read_tokens,
    read_tools,
    template_options,
)
from sparsecal._data.source import Source
from sparsecal._errors import InputError

_MEDIA = {"image": "<image>", "images": "<image>", "videos": "<video>", "audios": "<audio>"}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


def read_record(record: Any, where: str, source: Source, findings: Findings) -> str | Example:
    """What the record holds. An empty record gives an empty string."""
    if not isinstance(record, dict):
        record = {"text": record}
        source = Source()  # a bare value has no columns for --text-column to choose from
    if not source.columns or not columns.is_readable(record, source.columns):
        record = flattened(record)
    names = columns.find_columns(record, source.columns, where)
    try:
        document = _Fields(record, names, where, findings).read(source)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except RecursionError:
        raise InputError(f"{where}: nested too deeply") from None
    if document is None and not columns.is_readable(record, source.columns):
        raise columns.missing_column(record, source.columns, where)
    return document or ""


class _Fields:
    def __init__(
        self, record: dict[str, Any], names: dict[str, str], where: str, findings: Findings
    ) -> None:
        self.record, self.where, self.findings = record, where, findings
        self.values = {name: record[own] for name, own in names.items() if is_filled(record[own])}
        self.used: list[str] = []

    def take(self, *names: str) -> Any:
        """The value of the first of these columns that has one."""
        name = next((name for name in names if name in self.values), None)
        if name is None:
            return None
        self.used.append(name)
        return self.values[name]

    def read(self, source: Source) -> str | Example | None:
        """None if no known column holds anything."""
        values = self.values
        if source.columns:
            is_there = columns.is_readable(self.record, source.columns)
            return (
                self._named(columns.spelled_out(self.record, source.columns)) if is_there else None
            )
        # The Responses API keeps its formatting options under `text`.
        text = decoded(values.get("text")) if "output" in values else values.get("text")
        has_text = "text" in values and not isinstance(text, dict)
        if has_text and not source.finds_replies:
            return self._single("text")
        if chat := next((name for name in columns.CHATS if name in values), None):
            return self._single(chat)
        if "input_ids" in values:
            return self._single("input_ids")
        if "segments" in values and not has_text:
            return self._segments()
        is_logged = not values.keys().isdisjoint(("model", "choices", "error"))
        is_logged = is_logged or any(as_messages(values.get(key)) for key in ("input", "output"))
        if is_logged or columns.is_readable(self.record):
            document = self._exchange()
            if document is not None and (not has_text or {*self.used} & {*columns.REPLIES}):
                return document
        return self._single("text") if has_text else None

    def _named(self, names: list[str]) -> str | Example:
        """The columns of --text-column: one of any kind, or a question's parts and its reply."""
        if len(names) == 1:
            return self._single(names[0]) if names[0] in self.values else ""
        asked = [self.take(name) for name in names[:-1]]
        return self._pair(asked, self.take(names[-1])) or ""

    def _single(self, name: str) -> str | Example:
        value = self.take(name)
        if name == "input_ids" or (isinstance(value, list) and isinstance(value[0], int)):
            self.findings.recognise("token ids", name)
            return read_tokens(value, self.values, self.where)
        if name.casefold() in columns.CHATS and isinstance(value, str):
            value = "" if decoded(value) == [] else decoded(value)
            if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
                raise InputError(f"the chat in {name!r} is not valid JSON")
        if items := as_messages(value):
            messages = read_messages(items, self.findings)
            if messages and messages[-1]["role"] != "assistant":
                messages = self._with_reply(messages, self._reply())
            return self._chat(messages, "conversations", needs_template=True)
        if not isinstance(value, str):
            raise InputError(
                "expected text, or a list of messages with a 'role' and a 'content',"
                f" but found {value!r:.60}"
            )
        self.findings.recognise("text", name)
        return clean(value)

    def _segments(self) -> Passage:
        """Axolotl's template-free layout."""
        segments = decoded(self.take("segments"))
        if not isinstance(segments, list) or not all(
            isinstance(each, dict) and isinstance(each.get("text"), str) for each in segments
        ):
            raise InputError("'segments' must be a list of objects with a 'text' and a 'label'")
        self.findings.recognise("formatted text", *self.used)
        return Passage([(clean(each["text"]), bool(each.get("label"))) for each in segments])

    def _exchange(self) -> str | Example | None:
        """A prompt, a reply or both, each in columns of its own."""
        asked = [self.take(*columns.CONTEXTS), self.take(*columns.PROMPTS, "request")]
        asked.append(self.take("input"))
        if not isinstance(options := decoded(self.values.get("choices")), list):
            options = []
        if options and all(isinstance(option, str) for option in options):  # multiple choice
            asked.append(self.take("choices"))
        return self._pair(asked, self._reply()) or ("" if "error" in self.values else None)

    def _reply(self) -> Any:
        choices = decoded(self.values.get("choices"))
        if isinstance(choices, list) and choices and isinstance(choices[0], dict):
            self.take("choices")
            if "delta" in choices[0]:
                raise InputError("this is one chunk of a streamed response: log whole responses")
            return choices[0].get("message") or choices[0].get("text")
        reply = self.take(*columns.REPLIES)
        if reply is not None and self.used[-1] in ("completions", "answers"):
            reply = decoded(reply)
            reply = reply.get("text", reply) if isinstance(reply, dict) else reply  # as in SQuAD
        if not is_filled(reply):
            return None
        if isinstance(reply, list) and all(isinstance(r, dict) and "rank" in r for r in reply):
            return next((each for each in reply if each["rank"] == 1), reply[0]).get("answer")
        return reply

    def _pair(self, asked: list[Any], reply: Any) -> str | Example | None:
        asked = [part for part in asked if part is not None]
        if not asked and reply is None:
            return None
        layout = "Alpaca" if "instruction" in self.used else "prompts and replies"
        layout = "prompts without replies" if reply is None else layout
        if asked and (items := as_messages(asked[-1])):
            messages = read_messages(items, self.findings)
            return self._chat(self._with_reply(messages, reply), layout, needs_template=True)
        prompt = "\n".join(map(_text, asked))
        if isinstance(reply, str) and self.used[0] == "prompt" and _continues(prompt, reply):
            self.findings.recognise("prompts and their continuations", *self.used)
            return Passage([(prompt, False), (clean(reply), True)])
        messages = self._history() + ([{"role": "user", "content": prompt}] if asked else [])
        messages = self._with_reply(messages, reply)
        if all(message["role"] == "assistant" for message in messages):
            # Many templates refuse a chat that the user does not open.
            self.findings.recognise("replies without prompts", *self.used)
            return Passage([(message["content"], True) for message in messages])
        return self._chat(messages, layout, needs_template=False)

    def _history(self) -> list[Message]:
        """LLaMA-Factory's earlier turns, as [question, answer] pairs."""
        turns = decoded(self.take("history")) or []
        if items := as_messages(turns):
            return read_messages(items, self.findings)
        if not isinstance(turns, list) or any(
            not isinstance(t, list) or len(t) != 2 for t in turns
        ):
            raise InputError(f"'history' must hold [question, answer] pairs, not {turns!r:.60}")
        return [
            {"role": role, "content": _text(text)}
            for turn in turns
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]

    def _with_reply(self, messages: list[Message], reply: Any) -> list[Message]:
        if reply is None:
            return messages
        if not (items := as_messages(reply)):
            return [*messages, {"role": "assistant", "content": _text(reply)}]
        more = read_messages(items, self.findings)
        # Preference data often repeats the whole conversation in `chosen`.
        return more if more and more[0]["role"] in ("system", "user") else messages + more

    def _chat(self, messages: list[Message], layout: str, needs_template: bool) -> str | Chat:
        if not messages:
            return ""
        if messages[0]["role"] != "system" and (system := self.take(*columns.SYSTEMS)):
            opening = as_messages(system) or [{"role": "system", "content": system}]
            messages = read_messages(opening, self.findings) + messages
        for column, placeholder in _MEDIA.items():
            if self.record.get(column):
                self.findings.leave_out(column)
                for message in messages:
                    message["content"] = message["content"].replace(placeholder, "")
        tools, options = self.take(*columns.TOOLS), self.take(columns.TEMPLATE_OPTIONS)
        self.findings.recognise(layout, *self.used)
        tools = read_tools(tools, self.findings) if tools else []
        return Chat(self.where, messages, tools, needs_template, template_options(options))


def _continues(prompt: str, completion: str) -> bool:
    """Whether the two are made to be joined, as "The sky is" and " blue." are."""
    is_sentence = prompt.rstrip().endswith((".", "?", "!"))  # a space after that is a stray one
    return completion[:1].isspace() or (prompt[-1:].isspace() and not is_sentence)


def _text(value: Any) -> str:
    """A list of strings, such as a solution's steps, goes one to a line, and an object as JSON."""
    parts = value if isinstance(value, list) else [value]
    if not all(isinstance(part, str | int | float) for part in parts):
        parts = [json.dumps(value, ensure_ascii=False, default=str)]
    return clean("\n".join(map(str, parts)))
