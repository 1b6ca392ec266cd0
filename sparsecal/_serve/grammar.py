"""Holds an answer to a JSON schema, or to a call of a tool, with llguidance."""

import json
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsecal._errors import InputError
from sparsecal._serve.model import Model
from sparsecal._utils import require

# What models write before the JSON of a call. Llama 3 may write none of them.
CALL_OPENERS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
# With free white space, a small model may write nothing else until its last token.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]

    @property
    def start(self) -> str:
        """Of the JSON that calls it."""
        return f'{{"name": {json.dumps(self.name)}'


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _ONE_LINE})}"


def grammar_of(
    schema: dict[str, Any] | None, tools: Sequence[Tool], after_opener: bool = False
) -> str:
    """In Lark's notation: JSON that fits the schema, or one call of one of the tools."""
    rules = {} if schema is None else {"answer": _json_rule(schema)}
    for at, tool in enumerate(tools):
        start = json.dumps(f'{tool.start}, "arguments": ')
        rules[f"call{at}"] = f'{start} arguments{at} "}}"'
    # Some models begin a new line there, or a list.
    lead = r'/[ \n]{0,2}/ "["? ' if after_opener else ""
    rules["start"] = f"{lead}({' | '.join(rules)})"
    for at, tool in enumerate(tools):
        rules[f"arguments{at}"] = _json_rule({"type": "object"} | tool.parameters)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


class Matcher:
    """Follows one answer through a grammar."""

    def __init__(self, matcher: Any, tokenizer: Any) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer

    def fresh(self, text: str = "") -> "Matcher | None":
        """A copy that has read this text, or None if the grammar does not allow it."""
        twin, tokens = self._matcher.deep_copy(), self._tokenizer.greedy_tokenize(text)
        return (
            Matcher(twin, self._tokenizer)
            if twin.try_consume_tokens(tokens) == len(tokens)
            else None
        )

    def allowed(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            raise InputError(
                f"the schema is too complex to follow: {self._matcher.get_error()[:200]}"
            )
        return mask

    def add(self, token: int) -> bool:
        """Whether the answer is now whole."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped() and not self._matcher.is_error()


class Grammars:
    """llguidance's view of the tokenizer takes time and memory, so it waits for its first use."""

    def __init__(self, model: Model) -> None:
        self._model, self._lock = model, threading.Lock()
        self._tokenizer: Any = None

    @property
    def tokenizer(self) -> Any:
        with self._lock:
            if self._tokenizer is None:
                text, size = self._model.text, self._model.engine.decoder.head.outputs
                self._tokenizer = require("llguidance", "serve").LLTokenizer(
                    text.path.read_text("utf-8"), n_vocab=size, eos_token=self._model.ends or None
                )
            return self._tokenizer

    def matcher(self, grammar: str, option: str) -> Matcher:
        """`option` names the request's field, in an error."""
        kind = require("llguidance", "serve").LLMatcher
        if (
            matcher := kind(self.tokenizer, kind.grammar_from_lark(grammar), log_level=0)
        ).is_error():
            reason = matcher.get_error().partition("\n")[0][:300]
            raise InputError(f"{option} has a schema that cannot be followed: {reason}")
        return Matcher(matcher, self.tokenizer)
