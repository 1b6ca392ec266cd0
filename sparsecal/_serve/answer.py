"""One answer, token by token: what may be shown, and when it ends."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsecal._serve.grammar import CALL_OPENERS, Matcher, Tool
from sparsecal._serve.model import Model
from sparsecal._serve.sampling import Sampler, Sampling, log_chances
from sparsecal._serve.text import Decoding


class Question(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    most_tokens: int
    stops: Sequence[str] = ()
    continues_text: bool = False  # so its first token may begin with a space
    answers: int = 1
    logprobs: int | None = None  # how many of the likeliest tokens to report
    matcher: Matcher | None = None  # for the whole answer
    tools: Sequence[Tool] = ()  # that it may call
    call_matcher: Matcher | None = None  # for a call that the model begins of its own accord


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class Piece(NamedTuple):
    """What one token adds."""

    number: int  # of its answer
    text: str
    chances: list[tuple[int, float]]  # as `log_chances` gives them, if they were asked for
    finish: str | None = None  # "stop", "length" or "tool_calls"
    call: Call | None = None


def _unfinished_start(text: str, words: Sequence[str]) -> int:
    """Where the end of the text begins one of the words, or else its length."""
    longest = max(map(len, words), default=0)
    places = range(max(len(text) - longest + 1, 0), len(text))
    return next((at for at in places if any(w.startswith(text[at:]) for w in words)), len(text))


class Answer:
    def __init__(self, model: Model, question: Question, number: int = 0) -> None:
        self.tokens: list[int] = []
        self._model, self._question, self._number = model, question, number
        self._sampler = Sampler(question.sampling, question.prompt, number)
        self._decoding = Decoding(model.text.decode, question.prompt * question.continues_text)
        self._matcher = question.matcher and question.matcher.fresh()
        self._openers = CALL_OPENERS if question.call_matcher else ()
        self._held = ""  # text that may yet turn out to be a stop string, or a call
        self._is_start, self._is_call = True, False

    def add(self, logits: np.ndarray) -> Piece:
        """Choose the next token."""
        question, matcher = self._question, self._matcher
        token = self._sampler.choose(logits, matcher.allowed() if matcher else None)
        self.tokens.append(token)
        is_end = token in self._model.ends
        is_whole = is_end or bool(matcher and matcher.add(token))
        is_last = is_whole or len(self.tokens) >= question.most_tokens
        if not self._is_call and (name := self._model.text.name_of(token)) in self._openers:
            self._held += self._decoding.add(None) + name  # decoding would drop a special token
        elif not is_end:
            self._held += self._decoding.add(token)
        self._held += self._decoding.add(None) if is_last else ""

        text, has_stopped = ("", False) if self._is_call else self._release(is_last)
        wanted = None if is_end else question.logprobs
        piece = Piece(
            self._number, text, [] if wanted is None else log_chances(logits, token, wanted)
        )
        if self._is_call and is_whole and (call := _read_call(self._held)):
            return piece._replace(finish="tool_calls", call=call)
        if has_stopped or is_last:
            finish = "stop" if has_stopped or is_whole else "length"
            return piece._replace(text=text + self._held, finish=finish)
        return piece

    def _release(self, is_last: bool) -> tuple[str, bool]:
        """The held text that is now sure to be shown, and whether a stop string ends it."""
        held, stops = self._held, self._question.stops
        starts = [tool.start for tool in self._question.tools] * self._is_start
        if held.lstrip().startswith(tuple(starts)):
            self._begin_call(held.lstrip())
            return "", False
        if not is_last and any(start.startswith(held.lstrip()) for start in starts):
            return "", False
        self._is_start = False
        words = [*stops, *self._openers]
        if found := [(held.index(word), word) for word in words if word in held]:
            at, word = min(found)
            self._held = ""
            if word not in stops:
                self._begin_call(held[at + len(word) :])
            return held[:at], word in stops
        at = _unfinished_start(held, words)
        self._held = held[at:]
        return held[:at], False

    def _begin_call(self, text: str) -> None:
        self._is_call, self._held, own = True, text, self._question.call_matcher
        self._matcher = self._matcher or (own and own.fresh(text))


def _read_call(text: str) -> Call | None:
    try:
        call, _ = json.JSONDecoder().raw_decode(text[text.index("{") :])
        return Call(call["name"], json.dumps(call["arguments"], ensure_ascii=False))
    except (ValueError, LookupError, RecursionError):  # so it is shown as text
        return None
