"""A model's chat template: the text and tokens of a chat, and where its replies stand."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from inspect import signature
from itertools import takewhile
from typing import Any, NamedTuple

from sparsecal._data.documents import Chat, Findings, Message, Passage
from sparsecal._errors import InputError
from sparsecal._utils import one_line

Span = tuple[int, int]  # of characters: start and end

_MARK = "\ue000"  # a private-use character, which no template writes
_STAND_IN = {"role": "assistant", "content": _MARK}
_QUESTION = "\ue001"
_PROBE = Chat("", [{"role": "user", "content": _QUESTION}, _STAND_IN])
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


def check_prompt(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid UTF-8") from None


def encode_prompt(
    tokenizer: Any, prompt: str, *, chat: bool = False, options: dict[str, Any] | None = None
) -> list[int]:
    """The token ids from which a model continues a prompt.

    Args:
        tokenizer: The model's tokenizer.
        prompt: The user's text.
        chat: Put it in the chat template as a user's turn, ready for the reply.
        options: Further variables for that template.
    """
    check_prompt(prompt)
    template = Template(tokenizer, options)
    if not chat:
        return template.implied_bos + tokenizer(prompt, verbose=False)["input_ids"]
    if not template.exists:
        raise InputError("--chat needs a model with a chat template, such as an -Instruct one")
    turn = Chat("--chat", [{"role": "user", "content": prompt}])
    return template.encode(template.render(turn, add_generation_prompt=True))


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two share at their start."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _changed(text: str, other: str) -> Span:
    """The part of a text that is not in another, which is alike before and after it."""
    start = common_length(other, text)
    return start, len(text) - common_length(other[start:][::-1], text[start:][::-1])


def _in_parts(messages: list[Message]) -> list[Message]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


class Template:
    def __init__(
        self, tokenizer: Any, options: dict[str, Any] | None = None, now: datetime | None = None
    ) -> None:
        """A template that writes the date writes `now`, if that is given."""
        self.tokenizer, self._options, self._now = tokenizer, options or {}, now
        self.exists = bool(getattr(tokenizer, "chat_template", None))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def render(self, chat: Chat, messages: list[Message] | None = None, **options: Any) -> Any:
        """The chat as text, with other `messages` if they are given."""
        if not self.exists:
            raise InputError(
                f"{chat.where}: the model has no chat template; use one that does, or plain text"
            )
        messages, variables = messages or chat.messages, self._options | chat.options
        if taken := sorted(self._reserved.intersection(variables)):
            raise InputError(
                f"{chat.where}: chat_template_kwargs may set a template's variables, not {taken[0]}"
            )
        try:
            rendered = self.tokenizer.apply_chat_template(
                _in_parts(messages) if self._wants_parts else messages,
                tools=chat.tools or None,
                chat_template=self.source_for(chat),
                **variables | {"tokenize": False} | options,
            )
            if isinstance(rendered, str):
                rendered.encode()  # half a surrogate pair in a tool would crash the tokenizer
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"{chat.where}: cannot format this chat: {one_line(error)}") from error
        return rendered

    def source_for(self, chat: Chat) -> str:
        source, now = self.tokenizer.get_chat_template(tools=chat.tools or None), self._now
        # transformers passes no function to a template, so the call is replaced by its result.
        return _CLOCK.sub(lambda call: repr(now.strftime(call[2])), source) if now else source

    @cached_property
    def _reserved(self) -> set[str]:
        """Arguments that would change how a chat is tokenized, or which template runs."""
        return set(signature(self.tokenizer.apply_chat_template).parameters) - {"documents"}

    @cached_property
    def implied_bos(self) -> list[int]:
        """The BOS that the model expects, if only its template adds it, as some of Gemma's do."""
        bos = getattr(self.tokenizer, "bos_token", None)
        # A token that opens every turn, like SmolLM2's <|im_start|>, is no BOS.
        if not bos or not self._probe.startswith(bos) or self._probe.count(bos) > 1:
            return []
        token = self.tokenizer.bos_token_id
        return [] if self.tokenizer("a")["input_ids"][0] == token else [token]

    def read_back(self, text: str) -> Passage | None:
        """The text with its replies, if it is a chat that this template has written already."""
        text, opening, opener = text.lstrip(), self._opening, self._reply_opener
        if not ((opening and text.startswith(opening)) or (opener and opener in text)):
            return None
        prompt, *turns = text.split(opener) if opener else [text]
        parts = [(prompt, False)]
        for turn in turns:
            stops = (turn.index(each) + len(each) for each in self._endings[:1] if each in turn)
            end = next(stops, len(turn))
            parts += [(opener, False), (turn[:end], True), (turn[end:], False)]
        return Passage(parts)

    @cached_property
    def _opening(self) -> str:
        """The special token that every chat starts with, if there is one."""
        special = self.tokenizer.get_added_vocab() if self._probe else ()
        return max(filter(self._probe.startswith, special), key=len, default="")

    @cached_property
    def _reply_opener(self) -> str:
        """What stands between a question and its reply, unless prose might have that too."""
        between = self._probe.rpartition(_QUESTION)[2].partition(_MARK)[0].partition("<think>")[0]
        return between if re.search(r"[<\[]\S+[>\]]", between) else ""

    def marked_replies(self, chat: Chat) -> list[bool] | None:
        """For each token, whether the template's own generation tags enclose it, if it has any."""
        if not _GENERATION_TAG.search(self.source_for(chat)):
            return None
        found = self.render(
            chat, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
        )
        return list(map(bool, found["assistant_masks"]))

    def find_replies(self, chat: Chat, text: str) -> Iterator[Span]:
        """The span of each reply in the chat's `text`, with the token that ends its turn."""
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                start, end = self._find_reply(chat, index, text)
                ending = next((e for e in self._endings if text.startswith(e, end)), "")
                for first, last in self._find_results(chat, index, text, start):
                    if first < end:
                        yield from [(start, first)] if start < first else []
                        start = max(start, min(last, end))
                if start < end + len(ending):
                    yield start, end + len(ending)

    def _find_results(self, chat: Chat, index: int, text: str, start: int) -> list[Span]:
        """Where the tools' results stand that follow a reply. Gemma 4 puts them inside its turn."""
        before, after = chat.messages[: index + 1], chat.messages[index + 1 :]
        results = list(takewhile(lambda message: message["role"] == "tool", after))
        if not results:
            return []
        rest = after[len(results) :]
        with suppress(InputError):  # without them, the words around each go too
            if (span := _changed(text, self.render(chat, [*before, *rest])))[0] >= start:
                return [span]
        emptied = [each | {"content": _MARK} for each in results]
        return [_changed(text, self.render(chat, [*before, *emptied, *rest]))]

    def _find_reply(self, chat: Chat, index: int, text: str) -> Span:
        """What changes in the text when a stand-in takes the reply's place.

        Rendering the chat turn by turn would be simpler, but many templates write a turn
        differently once another follows it.
        """
        before, after = chat.messages[:index], chat.messages[index + 1 :]
        try:
            other = self.render(chat, [*before, _STAND_IN, *after])
        except InputError:  # some templates refuse a tool's result once its call is gone
            opening = self.render(chat, before, add_generation_prompt=True)
            whole = self.render(chat, chat.messages[: index + 1])
            return common_length(opening, text), common_length(whole.rstrip(), text)
        return _changed(text, other)

    @cached_property
    def _wants_parts(self) -> bool:
        """A multimodal model's template may drop content that is a string and not a list."""

        def shows(messages: list[Message]) -> bool:
            with suppress(Exception):
                return _MARK in self.tokenizer.apply_chat_template(messages, tokenize=False)
            return False

        return not shows(_PROBE.messages) and shows(_in_parts(_PROBE.messages))

    @cached_property
    def _probe(self) -> str:
        with suppress(InputError):
            return self.render(_PROBE)
        return ""

    @cached_property
    def _endings(self) -> list[str]:
        """What may end a reply's turn: the template's own ending, or else any special token."""
        special = sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True)
        ending = self._probe.partition(_MARK)[2].rstrip()
        # The model stops at the first special token, and never writes what follows it.
        stops = [ending.index(token) + len(token) for token in special if token in ending]
        return [each for each in (ending[: min(stops, default=None)], *special) if each.strip()]


# Puts back the reasoning of a chat's last reply, where the template drops it.
# Such a template is made for history, in which reasoning is left out. But the model decodes all of
# it, so the text to calibrate on is the prompt for that reply, and then what the model writes.

_OPEN, _CLOSE = "<think>", "</think>"
_KEYS = ("reasoning_content", "reasoning", "thinking")  # by API, and by template


class Reasoned(NamedTuple):
    text: str
    replies: list[Span]


def _thought_of(message: Message) -> tuple[str, str]:
    """The reasoning as it stands between its tags, and the white space behind them."""
    before, tag, answer = message["content"].rpartition(_CLOSE)
    if tag:
        return before.lstrip().removeprefix(_OPEN), answer[: len(answer) - len(answer.lstrip())]
    apart = (message[key] for key in _KEYS if isinstance(message.get(key), str))
    return f"\n{next(apart, '').strip()}\n", "\n\n"


def with_reasoning(
    template: Template, chat: Chat, text: str, findings: Findings
) -> Reasoned | None:
    """None if `text`, which is the rendered chat, lacks nothing that the model would decode."""
    *history, last = chat.messages
    thought, gap = _thought_of(last)
    if last["role"] != "assistant" or not history or thought.strip() in text:
        return None
    if _CLOSE not in template.source_for(chat):
        # The template may read it under another name.
        chat = replace(chat, messages=[*history, last | dict.fromkeys(_KEYS, thought.strip())])
        if thought.strip() in (text := template.render(chat)):
            return Reasoned(text, list(template.find_replies(chat, text)))
        findings.warnings.add("the model's chat template has no place for the replies' reasoning")
        return None
    prompt = template.render(chat, history, add_generation_prompt=True)
    if prompt.rstrip().endswith(_CLOSE):  # thinking is turned off, so none would be decoded
        return None
    *earlier, (start, end) = template.find_replies(chat, text)
    if prompt.rstrip().endswith(_OPEN):
        thought = thought.lstrip() if prompt[-1].isspace() else thought
    else:
        thought = _OPEN + thought
    # The template may have written an empty pair of tags in its place.
    answer = text[start:end].rpartition(_CLOSE)[2].lstrip()
    decoded = prompt + thought + _CLOSE + gap + answer
    shared = [span for span in earlier if span[1] <= common_length(prompt, text)]
    return Reasoned(decoded + text[end:], [*shared, (len(prompt), len(decoded))])
