"""Turns generated tokens into what a client sees: text, reasoning and tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from tokenizers.decoders import DecodeStream

from sparsecal._serve.tokenizer import Json, ServedTokenizer

_ARGUMENTS_KEY = re.compile(r'^\s*|"(?:arguments|parameters)"\s*:\s*')


class ToolCall(NamedTuple):
    """A call that the model has made, with its arguments as JSON."""

    name: str
    arguments: str


@dataclass
class Delta:
    """What one generated token adds to an answer.

    Attributes:
        index: The answer's index among the request's choices.
        token: The token's id.
        content: The text that is now certain to be part of the answer.
        reasoning: The same for the model's reasoning.
        tool_calls: The calls that this token completes.
        logprobs: The token and then the most likely ones, each with its logprob, if requested.
        finish_reason: "stop", "length" or "tool_calls" if this is the answer's last token.
    """

    index: int
    token: int
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[tuple[int, float]] = field(default_factory=list)
    finish_reason: str | None = None


class Fragment(NamedTuple):
    """The fewest tokens that decode to whole characters.

    Attributes:
        tokens: The token ids. There are none in what is left of a token that a stop string cuts.
        text: Their text.
        visible: Their text without special tokens.
    """

    tokens: list[int]
    text: str
    visible: str


class Detokenizer:
    """Decodes tokens as they come, and holds back whatever may turn out to be a stop string.

    Attributes:
        has_stopped: Whether a stop string has been written.
    """

    def __init__(
        self, tokenizer: ServedTokenizer, stops: Sequence[str], context: list[int]
    ) -> None:
        """Start an answer.

        Args:
            tokenizer: The model's tokenizer.
            stops: The stop strings, which may be special tokens.
            context: The tokens that the text continues, which decide on a leading space.
        """
        self._backend = tokenizer.tokenizer.backend_tokenizer
        self._special_tokens, self._stops = tokenizer.special_tokens, stops
        self._stream = DecodeStream(context, skip_special_tokens=False)
        self._incomplete: list[int] = []  # These tokens end inside a character.
        self._held: list[Fragment] = []
        self.has_stopped = False

    def add(self, token: int | None, is_last: bool) -> list[Fragment]:
        """Decode a token, or None for an end token. Return the fragments that can be shown."""
        text = None
        if token is not None:
            self._incomplete.append(token)
            try:
                text = self._stream.step(self._backend, token)
            except Exception:  # Invalid bytes have changed the text that was decoded before them.
                self._stream, text = DecodeStream(skip_special_tokens=False), self._decode_rest()
        if text is None and is_last:
            text = self._decode_rest()
        if text:
            visible = text
            for decoded in self._incomplete:
                visible = visible.replace(self._special_tokens.get(decoded, ""), "", 1)
            self._held.append(Fragment(self._incomplete, text, visible))
            self._incomplete = []
        return self._release(is_last)

    def _decode_rest(self) -> str:
        return self._backend.decode(self._incomplete, skip_special_tokens=False)

    def _release(self, is_last: bool) -> list[Fragment]:
        text = "".join(fragment.text for fragment in self._held)
        end = len(text)
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            end, self.has_stopped = min(starts), True
        elif self._stops and not is_last:
            suffixes = (start for start in range(end) if self._begins_a_stop(text[start:]))
            end = next(suffixes, end)
        released = []
        while self._held and len(self._held[0].text) <= end:
            released.append(self._held.pop(0))
            end -= len(released[-1].text)
        if self.has_stopped and end:
            released.append(Fragment([], self._held[0].text[:end], self._held[0].visible[:end]))
        return released

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class ReplyFormat(NamedTuple):
    """How to read a reply with transformers' response parser.

    Attributes:
        template: The response template.
        prefix: The end of the prompt, which may have opened the reasoning.
        tools: The request's tools, whose schemas give types to arguments that are written as text.
        call_body: A regular expression that the text of a whole call matches, if one is known.
    """

    template: Json
    prefix: list[int]
    tools: list[Json]
    call_body: str | None


class ReplyParser:
    """Sorts an answer's text into content, reasoning and tool calls.

    From a call that is malformed or cut off onwards, everything is content, so nothing is lost.
    """

    def __init__(self, tokenizer: ServedTokenizer, reply_format: ReplyFormat | None) -> None:
        """Start an answer. Without a format, all of its text is content."""
        self._parser: Any = None
        self._special_tokens, self._markers = tokenizer.special_tokens, ""
        self._field = "content"
        self._call_text = ""
        self._call_body: str | None = None
        # These are the text that the parser has not yet given out, and the last fragment of it.
        self._unreported = self._latest = ""
        if reply_format:
            template, prefix, tools, self._call_body = reply_format
            self._parser = tokenizer.tokenizer.get_response_parser(
                template, prefix=prefix, tools=tools, token_ids=True
            )
            self._handle(self._parser.initial_events, Delta(0, 0))
            self._markers = json.dumps(template, ensure_ascii=False).replace("\\", "")

    def add(self, fragment: Fragment, delta: Delta) -> None:
        """Add the next fragment's content, reasoning and calls to a delta."""
        if not fragment.tokens:
            self.finish(delta, is_complete=False)
        # A special token that marks nothing is left out, as it is from plain text.
        special = self._special_tokens
        tokens = [token for token in fragment.tokens if special.get(token, "") in self._markers]
        self._latest = fragment.text if tokens and tokens == fragment.tokens else fragment.visible
        if self._parser is None:
            self._append(self._latest, delta)
            return
        self._unreported += self._latest
        try:
            self._handle(self._parser.feed(tokens), delta)
        except Exception:  # A model may write anything, and the tokenizer raises nothing narrower.
            self._give_up(delta)

    def finish(self, delta: Delta, is_complete: bool) -> None:
        """Add all that is held back. `is_complete` says whether the model itself ended the text."""
        if self._parser is None:
            return
        # A call that was cut off might parse although its last arguments are missing.
        if self._field == "tool_calls" and not is_complete and self._call_body is None:
            self._give_up(delta)
            return
        last_field = self._field
        try:
            self._handle(self._parser.finalize()[1], delta)
        except Exception:
            self._give_up(delta)
        self._parser, self._field = None, last_field

    def _handle(self, events: list[Json], delta: Delta) -> None:
        for event in events:
            self._field = event["field"]
            if event["type"] == "region_close":
                if self._field == "tool_calls":
                    if not re.fullmatch(self._call_body or ".*", self._call_text, re.DOTALL):
                        raise ValueError("the call is malformed")
                    delta.tool_calls += list(_read_calls(event["value"], self._call_text))
                if self._field != "content":
                    # It is the fragment after a region that shows where the region has ended.
                    self._unreported = self._latest
                self._field, self._call_text = "content", ""
            elif event["type"] == "region_chunk" and self._field == "tool_calls":
                self._call_text += event["text"]
            elif event["type"] == "region_chunk":
                self._append(event["text"], delta)
                self._unreported = self._unreported.partition(event["text"])[2]

    def _give_up(self, delta: Delta) -> None:
        self._append(self._unreported, delta)
        self._parser = None

    def _append(self, text: str, delta: Delta) -> None:
        if self._field in ("reasoning_content", "reasoning", "thinking"):
            delta.reasoning += text
        else:
            delta.content += text


def _read_calls(parsed: Any, text: str) -> Iterator[ToolCall]:
    """Yield the calls that the response parser has read from a text. Raise if one is malformed."""
    for call in parsed if isinstance(parsed, list) else [parsed]:
        function = call.get("function", call)
        name, arguments = (
            function["name"],
            function.get("arguments", function.get("parameters", {})),
        )
        if isinstance(arguments, str):
            text, arguments = arguments, json.loads(arguments)
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("a call needs a name and an object of arguments")
        yield ToolCall(name, _as_written(arguments, text))


def _as_written(arguments: Json, text: str) -> str:
    """Return a call's arguments as JSON: the model's own if it wrote JSON, so no digit changes."""
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    for key in _ARGUMENTS_KEY.finditer(text):
        with suppress(ValueError):
            value, end = decoder.raw_decode(text, key.end())
            if value == arguments:
                return text[key.end() : end]
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
