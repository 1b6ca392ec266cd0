"""Between text and tokens, by a folder's tokenizer and chat template, as transformers does it."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from sparsecal._engine.decoder import UnsupportedModelError
from sparsecal._errors import InputError

_RESERVED = {"messages", "tools", "add_generation_prompt"}
_CONTEXT_TOKENS = 4  # before a new one: enough to tell whether it starts with a space


def json_in(path: Path) -> dict[str, Any]:
    """Nothing if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


class _GenerationTags(jinja2.ext.Extension):
    """They mark the replies for training, and change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """jinja's own filter escapes HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, jinja2.ext.loopcontrols]
)
_JINJA.filters["tojson"] = _to_json
_JINJA.globals |= {
    "raise_exception": _refuse,
    "strftime_now": lambda form: datetime.now().strftime(form),
}


class Text:
    def __init__(self, folder: Path) -> None:
        self.path, config = folder / "tokenizer.json", json_in(folder / "tokenizer_config.json")
        if not self.path.exists():
            raise UnsupportedModelError(f"{folder} has no {self.path.name}")
        try:
            self._tokenizer = Tokenizer.from_file(str(self.path))
        except Exception as error:  # it raises nothing narrower
            raise InputError(f"{self.path} is damaged: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
        named = {name: value for name, value in config.items() if name.endswith("_token")}
        self._special = {name: value for name, value in named.items() if isinstance(value, str)}
        paths = [
            *folder.glob("chat_template.jinja"),
            *folder.glob("additional_chat_templates/*.jinja"),
        ]
        self._sources = {path.stem: path.read_text("utf-8") for path in paths}
        self._templates: dict[str, jinja2.Template] = {}

    @property
    def own_ends(self) -> list[int]:
        return self.encode(self._special.get("eos_token", ""))

    @cached_property
    def longest_token(self) -> int:
        """In characters, or more."""
        return max(map(len, self._tokenizer.get_vocab()))

    def encode(self, text: str, with_special: bool = False) -> list[int]:
        # The form for a batch lets other threads run meanwhile.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=with_special)[0].ids

    def encode_opening(self, text: str) -> list[int]:
        """Plain text, with the BOS also where only the template adds it, as some of Gemma's do."""
        tokens, bos = self.encode(text, with_special=True), self._special.get("bos_token")
        with suppress(InputError):  # it has no template
            chat = self.render([{"role": "user", "content": "?"}])
            # A token that opens every turn, like SmolLM2's <|im_start|>, is no BOS.
            if bos and chat.startswith(bos) and chat.count(bos) == 1:
                return tokens if tokens[:1] == self.encode(bos) else self.encode(bos) + tokens
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def name_of(self, token: int) -> str:
        """As the vocabulary spells it. Unlike `decode`, this shows a special token."""
        return self._tokenizer.id_to_token(token) or ""

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """A chat, ready for the reply."""
        name = "tool_use" if tools and "tool_use" in self._sources else "chat_template"
        if name not in self._sources:
            raise InputError(
                "the model has no chat template: take an -Instruct one, or give plain text"
            )
        if taken := _RESERVED.intersection(variables or ()):
            raise InputError(
                f"chat_template_kwargs may set a template's variables, not {min(taken)}"
            )
        given = self._special | {"documents": None} | (variables or {})
        given |= {"messages": messages, "tools": tools, "add_generation_prompt": True}
        try:
            if name not in self._templates:
                self._templates[name] = _JINJA.from_string(self._sources[name])
            (text := self._templates[name].render(given)).encode()
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template refuses these messages: {error}") from error
        return text


class Decoding:
    """Turns tokens into text as they come. A character that spans several waits for the last."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int] = ()) -> None:
        self._decode, self._tokens = decode, list(before[-_CONTEXT_TOKENS:])
        self._known = len(self._tokens)  # how many of them are text already

    def add(self, token: int | None) -> str:
        """None ends the text, and gives whatever has waited."""
        self._tokens += [] if token is None else [token]
        known, text = self._decode(self._tokens[: self._known]), self._decode(self._tokens)
        if len(text) <= len(known) or (text.endswith("\ufffd") and token is not None):
            return ""
        del self._tokens[: self._known]
        self._known = len(self._tokens)
        return text[len(known) :]
