"""Applies a model's chat template, and finds where the replies are in the text that it writes.

Templates are arbitrary programs, so this module learns about one by experiment. It renders a chat
with a marker in place of some content, and looks at where the text changes.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from inspect import signature
from itertools import takewhile
from typing import Any

from sparsecal._data.documents import Chat, Findings, Message, Passage
from sparsecal._errors import InputError
from sparsecal._utils import one_line

# A span is the start and the end of some characters in a text.
Span = tuple[int, int]

# The markers are private-use characters, which no template writes by itself.
_REPLY_MARKER, _QUESTION_MARKER = "\ue000", "\ue001"
_MARKER_REPLY = {"role": "assistant", "content": _REPLY_MARKER}
# Rendering this chat shows what the template writes around a question and a reply.
_PROBE = Chat("", [{"role": "user", "content": _QUESTION_MARKER}, _MARKER_REPLY])
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_THINK_START, _THINK_END = "<think>", "</think>"
# APIs and templates keep a reply's reasoning under one of these keys.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def check_prompt(prompt: str) -> None:
    """Raise an `InputError` for a prompt that is not valid UTF-8, as tokenizers crash on it."""
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid UTF-8") from None


def encode_prompt(
    tokenizer: Any, prompt: str, *, chat: bool = False, options: dict[str, Any] | None = None
) -> list[int]:
    """Tokenize a prompt for generation.

    Args:
        tokenizer: The model's tokenizer.
        prompt: The user's text.
        chat: Whether to put the text into the chat template as a user's turn, followed by the
            generation prompt.
        options: Further variables for that template.

    Returns:
        The token ids, with the BOS that the model expects.

    Raises:
        InputError: If the text is not valid UTF-8, or if `chat` is set and there is no template.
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
    """Return the length of the longest prefix that two strings or lists have in common."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _changed_span(text: str, other: str) -> Span:
    """Return the span of `text` between the prefix and the suffix that `other` has too."""
    start = common_length(other, text)
    return start, len(text) - common_length(other[start:][::-1], text[start:][::-1])


def _with_typed_content(messages: list[Message]) -> list[Message]:
    """Wrap the text of each message in a list of typed parts, as multimodal templates expect."""
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


class Template:
    """A tokenizer's chat template.

    Attributes:
        exists: Whether the tokenizer has a template. `encode` and `implied_bos` work without one.
    """

    def __init__(
        self, tokenizer: Any, options: dict[str, Any] | None = None, now: datetime | None = None
    ) -> None:
        """Wrap a tokenizer.

        Args:
            tokenizer: The model's tokenizer.
            options: Further variables for the template. A chat's own options override these.
            now: The date for a template that writes the date. By default, the real one.
        """
        self.tokenizer, self._options, self._now = tokenizer, options or {}, now
        self.exists = bool(getattr(tokenizer, "chat_template", None))

    def encode(self, text: str) -> list[int]:
        """Tokenize a text without adding special tokens."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def render(self, chat: Chat, messages: list[Message] | None = None, **options: Any) -> Any:
        """Apply the template to a chat.

        Args:
            chat: The chat, with its tools and options.
            messages: Messages to render instead of the chat's own.
            **options: Further arguments of `apply_chat_template`.

        Returns:
            The text, unless the options ask for tokens.

        Raises:
            InputError: If there is no template, or if it fails on this chat.
        """
        if not self.exists:
            advice = "use a model that has one, or plain text"
            raise InputError(f"{chat.where}: the model has no chat template; {advice}")
        messages, variables = messages or chat.messages, self._options | chat.options
        if reserved := sorted(self._reserved_names.intersection(variables)):
            rule = "chat_template_kwargs may set a template's variables"
            raise InputError(f"{chat.where}: {rule}, not {reserved[0]}")
        try:
            rendered = self.tokenizer.apply_chat_template(
                _with_typed_content(messages) if self._needs_typed_content else messages,
                tools=chat.tools or None,
                chat_template=self.source_for(chat),
                **variables | {"tokenize": False} | options,
            )
            if isinstance(rendered, str):
                # This raises for half a surrogate pair in a tool, which would crash the tokenizer.
                rendered.encode()
        except Exception as error:
            # A template is a program, and may raise any error.
            raise InputError(f"{chat.where}: cannot format this chat: {one_line(error)}") from error
        return rendered

    def source_for(self, chat: Chat) -> str:
        """Return the Jinja source for a chat. A tokenizer may have another template for tools."""
        source, now = self.tokenizer.get_chat_template(tools=chat.tools or None), self._now
        if now is None:
            return source
        # transformers cannot pass a function to a template, so the call is replaced by its result.
        return _STRFTIME_CALL.sub(lambda call: repr(now.strftime(call[2])), source)

    @cached_property
    def _reserved_names(self) -> set[str]:
        """The arguments that would change how a chat is tokenized, or which template runs."""
        return set(signature(self.tokenizer.apply_chat_template).parameters) - {"documents"}

    @cached_property
    def implied_bos(self) -> list[int]:
        """[BOS id] if the template adds a BOS but the tokenizer does not, as for some Gemmas."""
        bos = getattr(self.tokenizer, "bos_token", None)
        # A token that starts every turn, like SmolLM2's <|im_start|>, is not really a BOS.
        if not bos or not self._probe_text.startswith(bos) or self._probe_text.count(bos) > 1:
            return []
        token = self.tokenizer.bos_token_id
        return [] if self.tokenizer("a")["input_ids"][0] == token else [token]

    def parse_rendered(self, text: str) -> Passage | None:
        """Find the replies in a chat that this template has already rendered, or return None."""
        text, first_token, header = text.lstrip(), self._first_token, self._reply_header
        if not ((first_token and text.startswith(first_token)) or (header and header in text)):
            return None
        prompt, *turns = text.split(header) if header else [text]
        parts = [(prompt, False)]
        for turn in turns:
            ends = (turn.index(end) + len(end) for end in self._turn_endings[:1] if end in turn)
            stop = next(ends, len(turn))
            parts += [(header, False), (turn[:stop], True), (turn[stop:], False)]
        return Passage(parts)

    @cached_property
    def _first_token(self) -> str:
        """The special token that every chat starts with, or an empty string."""
        special = self.tokenizer.get_added_vocab() if self._probe_text else ()
        return max(filter(self._probe_text.startswith, special), key=len, default="")

    @cached_property
    def _reply_header(self) -> str:
        """The text between a question and its reply. It is empty if prose might contain it too."""
        after_question = self._probe_text.rpartition(_QUESTION_MARKER)[2]
        header = after_question.partition(_REPLY_MARKER)[0].partition(_THINK_START)[0]
        # A tag such as <|assistant|> or [/INST] is what sets the header apart from prose.
        return header if re.search(r"[<\[]\S+[>\]]", header) else ""

    def tagged_replies(self, chat: Chat) -> list[bool] | None:
        """Say for each token whether `{% generation %}` tags enclose it. None if there are none."""
        if not _GENERATION_TAG.search(self.source_for(chat)):
            return None
        options: dict[str, Any] = {"return_dict": True, "return_assistant_tokens_mask": True}
        return list(map(bool, self.render(chat, tokenize=True, **options)["assistant_masks"]))

    def find_replies(self, chat: Chat, text: str) -> Iterator[Span]:
        """Locate the text that the model itself would write in a chat.

        Args:
            chat: The chat.
            text: What `render` returned for that chat.

        Yields:
            The span of each reply, with the token that ends its turn. A reply that has the results
            of tools inside it gives the spans before and after those results.
        """
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                start, end = self._find_reply(chat, index, text)
                ending = next((e for e in self._turn_endings if text.startswith(e, end)), "")
                results = self._find_tool_results(chat, index, text, start)
                if results and results[0] < end:
                    if start < results[0]:
                        yield start, results[0]
                    start = max(start, min(results[1], end))
                if start < end + len(ending):
                    yield start, end + len(ending)

    def _find_tool_results(self, chat: Chat, index: int, text: str, start: int) -> Span | None:
        """Return the span of the tool results that follow the reply at `index`, if there are any.

        Gemma 4 puts those results inside the reply's turn, which begins at `start` in the text.
        """
        before, after = chat.messages[: index + 1], chat.messages[index + 1 :]
        results = list(takewhile(lambda message: message["role"] == "tool", after))
        if not results:
            return None
        rest = after[len(results) :]
        # Removing the results also removes the text that the template writes around each of them.
        # If the template refuses that, or changes earlier text, only their content is replaced.
        with suppress(InputError):
            span = _changed_span(text, self.render(chat, [*before, *rest]))
            if span[0] >= start:
                return span
        marked = [result | {"content": _REPLY_MARKER} for result in results]
        return _changed_span(text, self.render(chat, [*before, *marked, *rest]))

    def _find_reply(self, chat: Chat, index: int, text: str) -> Span:
        """Return the span of the text that changes when a marker replaces the reply at `index`.

        Rendering the chat turn by turn would be simpler, but many templates write a turn
        differently once another follows it.
        """
        before, after = chat.messages[:index], chat.messages[index + 1 :]
        try:
            return _changed_span(text, self.render(chat, [*before, _MARKER_REPLY, *after]))
        except InputError:
            # Some templates refuse a tool's result once the call that it answers is gone.
            prompt = self.render(chat, before, add_generation_prompt=True)
            with_reply = self.render(chat, chat.messages[: index + 1])
            return common_length(prompt, text), common_length(with_reply.rstrip(), text)

    @cached_property
    def _needs_typed_content(self) -> bool:
        """Say whether the template drops content that is a string, as a multimodal one may."""

        def shows_reply(messages: list[Message]) -> bool:
            with suppress(Exception):
                return _REPLY_MARKER in self.tokenizer.apply_chat_template(messages, tokenize=False)
            return False

        plain = _PROBE.messages
        return not shows_reply(plain) and shows_reply(_with_typed_content(plain))

    @cached_property
    def _probe_text(self) -> str:
        """The rendered probe. It is empty if there is no template, or if the template fails."""
        with suppress(InputError):
            return self.render(_PROBE)
        return ""

    @cached_property
    def _turn_endings(self) -> list[str]:
        """The texts that may end a reply's turn: the template's own, then any special token."""
        special = sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True)
        ending = self._probe_text.partition(_REPLY_MARKER)[2].rstrip()
        # The model stops at the first special token, and never writes what follows that token.
        stops = [ending.index(token) + len(token) for token in special if token in ending]
        return [text for text in (ending[: min(stops, default=None)], *special) if text.strip()]


def _reasoning_of(message: Message) -> tuple[str, str]:
    """Return a reply's reasoning as it stands between its tags, and the white space after them."""
    before, tag, answer = message["content"].rpartition(_THINK_END)
    if tag:
        return before.lstrip().removeprefix(_THINK_START), answer.removesuffix(answer.lstrip())
    texts = (message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str))
    return f"\n{next(texts, '').strip()}\n", "\n\n"


def with_reasoning(
    template: Template, chat: Chat, text: str, findings: Findings
) -> tuple[str, list[Span]] | None:
    """Put back the reasoning of a chat's last reply, if the template has dropped it.

    Such a template is made for past turns, whose reasoning is left out. But the model decodes all
    of its reasoning. So the text to calibrate on is the generation prompt for the last reply,
    followed by everything that the model writes.

    Args:
        template: The chat template.
        chat: The chat.
        text: What the template rendered for that chat.
        findings: Gets a warning if the template has no place for reasoning.

    Returns:
        The text with the reasoning, and the spans of its replies. None if `text` lacks nothing
        that the model would decode.
    """
    *history, last = chat.messages
    reasoning, space = _reasoning_of(last)
    if last["role"] != "assistant" or not history or reasoning.strip() in text:
        return None
    if _THINK_END not in template.source_for(chat):
        # The template may expect the reasoning under another key than the data uses.
        last = last | dict.fromkeys(_REASONING_KEYS, reasoning.strip())
        chat = replace(chat, messages=[*history, last])
        if reasoning.strip() in (text := template.render(chat)):
            return text, list(template.find_replies(chat, text))
        findings.warnings.add("the model's chat template has no place for the replies' reasoning")
        return None
    prompt = template.render(chat, history, add_generation_prompt=True)
    if prompt.rstrip().endswith(_THINK_END):
        # Thinking is turned off, so the model would decode no reasoning.
        return None
    *earlier, (start, end) = template.find_replies(chat, text)
    if not prompt.rstrip().endswith(_THINK_START):
        reasoning = _THINK_START + reasoning
    elif prompt[-1].isspace():
        reasoning = reasoning.lstrip()
    # The template may have written an empty pair of tags in place of the reasoning.
    answer = text[start:end].rpartition(_THINK_END)[2].lstrip()
    restored = prompt + reasoning + _THINK_END + space + answer
    # The span of an earlier reply still holds if the prompt and the text agree up to its end.
    spans = [span for span in earlier if span[1] <= common_length(prompt, text)]
    return restored + text[end:], [*spans, (len(prompt), len(restored))]
