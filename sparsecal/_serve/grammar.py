"""Holds an answer to a JSON schema or to a tool call, with llguidance.

A grammar is written in llguidance's dialect of Lark. It covers the whole answer: any reasoning,
which is free, and then the JSON or the calls in the model's own format.
"""

import json
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsecal._errors import InputError
from sparsecal._serve.reply_formats import CallFormat, ReasoningFormat
from sparsecal._serve.schemas import Schema

# With free white space, a small model may write nothing else until it runs out of tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_IN_A_CALL = _ONE_LINE | {"item_separator": ", ?", "key_separator": ": ?"}
_SPACE = r"/[ \n]{1,4}/?"
_ANY_KEY = r"/[\w.-]+/"
_ANY_TEXT = r"/(.|\n)*/"
# Arguments may come in any order, which takes one bit of a 64-bit rule parameter for each.
_MAX_UNORDERED_ARGUMENTS = 64
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$schema", *_DEFINITIONS}
# For each syntax: one argument, and the text between two. KEY and VALUE stand for those.
_ARGUMENT_SYNTAX = {
    "json": ("KEY:~VALUE", ",~"),
    "xml": ("<parameter=KEY>\nVALUE~", ""),
    "gemma": ("KEY:VALUE", ","),
    "python": ("KEY=VALUE", ",~"),
}
_MAX_GRAMMAR_BYTES = 2 << 20
_XML_VALUE_END = "\n</parameter>"


class Tool(NamedTuple):
    """A function that a grammar lets the model call.

    Attributes:
        name: Its name.
        parameters: The schema of its arguments.
        is_strict: Whether the schema must be followed whole. Otherwise the keywords that llguidance
            cannot enforce are left out.
    """

    name: str
    parameters: Schema
    is_strict: bool


class GrammarWriter:
    """Writes the grammar of one answer. The methods return Lark expressions, and collect rules."""

    def __init__(self, added_tokens: dict[str, int], end_tokens: Sequence[int]) -> None:
        """Start an empty grammar.

        Args:
            added_tokens: The id of each token that was added to the vocabulary, such as a marker.
            end_tokens: The tokens that end an answer.
        """
        self._markers = {text: token for text, token in added_tokens.items() if len(text) > 2}
        self._end_tokens = end_tokens
        self._rules: list[str] = []
        self._size = 0

    def grammar(self, answers: list[str], reasoning: ReasoningFormat | None, is_open: bool) -> str:
        """Finish the grammar.

        Args:
            answers: The alternatives for what follows the reasoning.
            reasoning: The markers of the reasoning, or None if the model may not reason.
            is_open: Whether the prompt has opened the reasoning already.

        Returns:
            The grammar's source.
        """
        start = f"({' | '.join(answers)})"
        if reasoning and is_open:
            start = f"{self._anything_through(reasoning.closer)} {_SPACE} {start}"
        elif reasoning:
            thought = f"{self._text(reasoning.opener)} {self._anything_through(reasoning.closer)}"
            start = f"({thought} {_SPACE})? {start}"
        # Forcing would allow only one of the ways to split a fixed text into tokens.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])

    def json(self, schema: dict[str, Any], options: dict[str, Any] = _ONE_LINE) -> str:
        """Match JSON that fits a schema."""
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def calls(self, form: CallFormat, tools: Sequence[Tool], several: bool, optional: bool) -> str:
        """Match tool calls.

        Args:
            form: How the model writes them.
            tools: The tools that it may call.
            several: Whether it may make more than one call.
            optional: Whether it may write text before the calls, or in their place.

        Returns:
            The Lark expression.
        """
        choices = [
            self._text(form.call, NAME=json.dumps(tool.name), ARGUMENTS=self._arguments(form, tool))
            for tool in tools
        ]
        calls = call = self._rule(" | ".join(choices))
        if several and form.separator is not None:
            calls = f"{call} ({self._text(form.separator)} {call})*"
        before, after = map(self._text, form.around)
        calls = f"{before} {calls} {after} {_SPACE}"
        if not form.opener:
            calls = f"{self._text('<|python_tag|>')}? {calls}"
            return rf"({calls} | /\s*[^{{\s](.|\n)*/)" if optional else calls
        if not optional:
            return f"{self._text(form.opener)} {calls}"
        return f"({_ANY_TEXT} | {self._text_through(form.opener)} {calls})"

    def _arguments(self, form: CallFormat, tool: Tool) -> str:
        """Match the arguments that a tool lists, in any order, with all the required ones."""
        schema, syntax = tool.parameters.json, form.arguments
        options = _IN_A_CALL | {"lenient": not tool.is_strict}
        if syntax == "json" and not _is_plain_object(tool.parameters):
            return self.json({"type": "object"} | schema, options)
        definitions = {name: schema[name] for name in _DEFINITIONS if name in schema}
        pattern, separator = _ARGUMENT_SYNTAX[syntax]
        schema = schema if syntax == "json" else tool.parameters.flattened()
        if _has_unlisted_keys(schema):
            argument = self._text(pattern, KEY=_ANY_KEY, VALUE=self._value(syntax, {}, options))
            return f"({argument} ({self._text(separator)} {argument})*)?"
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        keys, arguments = sorted(properties, key=lambda key: key not in required), []
        for key in keys:
            stated = properties[key] if isinstance(properties[key], dict) else {}
            if '"$ref"' in json.dumps(stated):
                stated = stated | definitions
            # Gemma's keys are bare, but its parser reads only a word that way.
            is_quoted = syntax == "json" or (syntax == "gemma" and not re.fullmatch(r"\w+", key))
            written_key = json.dumps(key, ensure_ascii=False) if is_quoted else key
            value = self._value(syntax, stated, options)
            arguments.append(self._text(pattern, KEY=json.dumps(written_key), VALUE=value))
        listed = self._in_any_order(arguments, sum(key in required for key in keys), separator)
        return f'"{{" {listed} "}}"' if syntax == "json" else listed

    def _in_any_order(self, items: list[str], required: int, separator: str) -> str:
        """Match each item at most once, and each of the first `required` items exactly once."""
        if not items:
            return '""'
        # Bit i of the rule's parameter says that item i has been written.
        name, bits = f"rule{len(self._rules)}", f"[0:{len(items)}]"
        choices = [f'"" %if is_ones([0:{required}])' if required else '""']
        for bit, item in enumerate(items):
            rest = f"{item} {name}::set_bit({bit})"
            choices.append(f"{rest} %if is_zeros({bits})")
            is_later = f"and(bit_clear({bit}), not(is_zeros({bits})))"
            choices.append(f"{self._text(separator)} {rest} %if {is_later}")
        self._rules.append(f"{name}::_: " + "\n | ".join(choices))
        return f"{name}::0x0"

    def _value(self, syntax: str, schema: dict[str, Any], options: dict[str, Any]) -> str:
        """Match one argument's value. Outside JSON, only the validator checks some keywords."""
        if syntax == "json":
            return self.json(schema, options)
        is_string = schema.get("type") == "string"
        enum = " | ".join(json.dumps(str(value)) for value in schema.get("enum", ()))
        # Templates write a boolean as Python prints it.
        python_boolean = ' | "True" | "False"' if schema.get("type") == "boolean" else ""
        if syntax == "xml":
            if is_string and enum:
                return f"({enum}) {self._text(_XML_VALUE_END)}"
            if schema.get("type") not in ("number", "integer", "boolean", "array", "object"):
                return self._text_through(_XML_VALUE_END)
            return f"({self.json(schema, options)}{python_boolean}) {self._text(_XML_VALUE_END)}"
        is_python = syntax == "python"
        quote = self._text("'" if is_python else '<|"|>')
        if is_python:
            string = r"""(/'([^'\\\n]|\\.)*'/ | /"([^"\\\n]|\\.)*"/)"""
        else:
            string = f"{quote} " + self._text_through('<|"|>')
        if is_string and enum:
            in_double_quotes = f" | {self.json(schema, options)}" if is_python else ""
            return f"({quote} ({enum}) {quote}{in_double_quotes})"
        if is_string:
            return string
        if schema.get("type") in ("number", "integer", "boolean"):
            return f"({self.json(schema, options)}{python_boolean if is_python else ''})"
        # This rule matches any literal of the syntax, and refers to itself.
        name, comma = f"rule{len(self._rules)}", self._text(",~")
        scalar = "/-?[0-9][0-9.eE+-]*|true|false|null" + ("|True|False|None/" if is_python else "/")
        key = string if is_python else r"/\w+/"
        pair = f'{key} ":" {_SPACE} {name}'
        return self._rule(
            f'{string} | {scalar} | "[" ({name} ({comma} {name})*)? "]"'
            f' | "{{" ({pair} ({comma} {pair})*)? "}}"'
        )

    def _text(self, text: str, **expressions: str) -> str:
        """Match a text in which ~ is optional white space, and keywords stand for expressions."""
        markers = {text_: f"<[{token}]>" for text_, token in self._markers.items() if text_ in text}
        symbols = markers | expressions | {"~": _SPACE}
        parts = re.split(f"({'|'.join(map(re.escape, sorted(symbols, key=len)[::-1]))})", text)
        return " ".join(symbols.get(part) or json.dumps(part) for part in parts if part) or '""'

    def _text_through(self, marker: str) -> str:
        """Match any text up to and including the first occurrence of a marker."""
        if marker in self._markers:
            return f"{_ANY_TEXT} <[{self._markers[marker]}]>"
        return self._rule(f"{_ANY_TEXT} {json.dumps(marker)}", "[lazy]")

    def _anything_through(self, marker: str) -> str:
        """Match as `_text_through` does, but also allow markers other than the answer's end."""
        if marker not in self._markers:
            return self._text_through(marker)
        excluded = ",".join(map(str, sorted({self._markers[marker], *self._end_tokens})))
        return f"<[^{excluded}]>* <[{self._markers[marker]}]>"

    def _rule(self, body: str, attributes: str = "") -> str:
        self._size += len(body)
        if self._size > _MAX_GRAMMAR_BYTES:
            raise InputError(
                f"the tools' schemas make a grammar of over {_MAX_GRAMMAR_BYTES >> 20} MiB"
            )
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _has_unlisted_keys(schema: dict[str, Any]) -> bool:
    """Say whether a tool needs other arguments than a short list of its properties."""
    if "properties" not in schema:
        return bool(schema) and schema.get("additionalProperties") is not False
    listed = schema["properties"] or {}
    return (
        bool(schema.get("additionalProperties"))
        or len(listed) > _MAX_UNORDERED_ARGUMENTS
        or any(key not in listed for key in schema.get("required") or ())
    )


def _is_plain_object(schema: Schema) -> bool:
    """Say whether a schema only lists properties, each of which can be compiled by itself."""
    keys = {key for key, value in schema.json.items() if value is not False}
    prefixes = tuple(f"#/{name}/" for name in _DEFINITIONS)
    return (
        keys <= _PLAIN_KEYS
        and not _has_unlisted_keys(schema.json)
        and all(reference.startswith(prefixes) for reference in schema.references)
    )


class Matcher:
    """Follows one answer through a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        """Return an independent matcher in the same state."""
        return Matcher(self._matcher.deep_copy())

    def allowed_tokens(self) -> np.ndarray:
        """Return which tokens may come next, as bool [at least the model's outputs]."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            raise InputError(f"the schema is too complex to follow: {_error_of(self._matcher)}")
        return mask

    def advance(self, token: int) -> bool:
        """Consume a token, and say whether the grammar then allows nothing more."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped() and not self._matcher.is_error()


class GrammarCompiler:
    """Compiles grammars for one tokenizer.

    llguidance's view of the vocabulary takes time and memory, so it is built at its first use.
    """

    def __init__(self, tokenizer: Any, outputs: int, end_tokens: list[int]) -> None:
        """Remember a transformers tokenizer, the model's number of logits and its end tokens."""
        self._tokenizer, self._outputs, self._end_tokens = tokenizer, outputs, end_tokens
        self._lock = threading.Lock()
        self._vocabulary: Any = None

    @property
    def vocabulary(self) -> Any:
        """llguidance's tokenizer, which also knows the bytes of each token."""
        import llguidance  # `sparsecal generate` works without the serve extra.

        with self._lock:
            if self._vocabulary is None:
                # Some tokenizers have more tokens than their model has outputs.
                size = max(self._outputs, len(self._tokenizer))
                source = self._tokenizer.backend_tokenizer.to_str()
                self._vocabulary = llguidance.LLTokenizer(source, size, self._end_tokens or None)
            return self._vocabulary

    def writer(self) -> GrammarWriter:
        """Start a grammar."""
        return GrammarWriter(self._tokenizer.get_added_vocab(), self._end_tokens)

    def compile(self, grammar: str, owner: str) -> Matcher:
        """Compile a grammar. `owner` is the request's field that an error names."""
        from llguidance import LLMatcher

        matcher = LLMatcher(self.vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            raise InputError(f"{owner} has a schema that cannot be followed: {_error_of(matcher)}")
        return Matcher(matcher)


def _error_of(matcher: Any) -> str:
    return matcher.get_error().partition("\n")[0][:300]
