"""Makes prompts with transformers' own tokenizer and chat templating."""

import threading
from contextlib import suppress
from functools import cached_property
from inspect import signature
from typing import Any

from sparsecal._errors import InputError
from sparsecal._serve.reply_formats import (
    CALL_FORMATS,
    PROBE_CALL,
    PROBE_TOOL,
    REASONING_FORMATS,
    CallFormat,
    ReasoningFormat,
)
from sparsecal._utils import one_line

Json = dict[str, Any]


class ServedTokenizer:
    """A transformers tokenizer that several threads may use, and what its chat template can do.

    Attributes:
        tokenizer: The transformers tokenizer. Only this class may encode with it.
        special_tokens: The text of each special token, by its id.
    """

    def __init__(self, tokenizer: Any, parse_control_tokens: bool = False) -> None:
        """Wrap a tokenizer.

        Args:
            tokenizer: A fast tokenizer of transformers.
            parse_control_tokens: Whether a control token that a message spells out, such as the
                end of a turn, becomes that token. Otherwise it stays text.
        """
        self.tokenizer, self._sanitize = tokenizer, not parse_control_tokens
        added = tokenizer.added_tokens_decoder.items()
        self.special_tokens = {token_id: str(token) for token_id, token in added if token.special}
        # transformers changes a tokenizer's settings while it encodes.
        self._lock = threading.Lock()

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the number of characters in one token."""
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Return the token ids of plain text."""
        with self._lock:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def render_chat(self, messages: list[Json], **options: Any) -> str:
        """Return a chat's prompt as text. The options are those of `apply_chat_template`."""
        return self._apply_template(messages, tokenize=False, **options)

    def encode_chat(self, messages: list[Json], **options: Any) -> list[int]:
        """Return a chat's prompt as token ids. The options are those of `apply_chat_template`."""
        options |= {"sanitize_control_tokens": self._sanitize, "return_dict": False}
        with self._lock:
            return self._apply_template(messages, tokenizer_kwargs={"verbose": False}, **options)

    def check_template_variables(self, variables: Json) -> None:
        """Refuse a variable that `apply_chat_template` would take for one of its own arguments."""
        reserved = {"messages", "conversations", "self"}
        reserved |= signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if taken := reserved & variables.keys():
            raise InputError(f"chat_template_kwargs may not set {min(taken)}")

    def template_mentions(self, text: str) -> bool:
        """Say whether the source of the chat template contains a text."""
        templates = self.tokenizer.chat_template or ""
        sources = templates.values() if isinstance(templates, dict) else [templates]
        return any(text in source for source in sources)

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """How the model marks its reasoning, or None if its template knows of no reasoning."""
        for reasoning in REASONING_FORMATS:
            if any(self.template_mentions(marker.strip()) for marker in reasoning):
                return reasoning
        return None

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the model writes tool calls, or None if that is not one of the known ways.

        Some templates show the format only in their instructions, and others only where they write
        an earlier call. So this looks at a chat that has both.
        """
        question: Json = {"role": "user", "content": "?"}
        call: Json = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        for messages in ([question, call], [question]):
            with suppress(InputError):
                text = self.render_chat(messages, tools=[PROBE_TOOL])
                return next((form for form in CALL_FORMATS if form.is_in(text)), None)
        return None

    def _apply_template(self, messages: list[Json], **options: Any) -> Any:
        if not self.tokenizer.chat_template:
            raise InputError("the model has no chat template: take an -Instruct one, or plain text")
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            reason = one_line(error)[:500]
            raise InputError(f"the chat template refuses these messages: {reason}") from error
