"""The pieces of answers in OpenAI's forms: streamed as chunks, or joined."""

import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from sparsecal._serve.answer import Piece, Question
from sparsecal._serve.grammar import Grammars

Json = dict[str, Any]


def error_body(
    status: int, message: str, option: str | None = None, code: str | None = None
) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": option, "code": code}}


class Writer:
    """For one request to /v1/completions."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, question: Question, grammars: Grammars) -> None:
        self._question, self._grammars = question, grammars
        self._head = {"id": f"{self._PREFIX}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._head["model"] = model
        self._offsets: dict[int, int] = {}  # of each answer that has begun: its tokens' characters

    def chunk(self, piece: Piece) -> Json:
        return self._head | {"object": self._CHUNK, "choices": [self._choice([piece], "delta")]}

    def usage_chunk(self, tokens: int, cached: int) -> Json:
        return self._head | {"object": self._CHUNK, "choices": []} | self._usage(tokens, cached)

    def whole(self, pieces: Sequence[Piece], cached: int) -> Json:
        answers = (
            [each for each in pieces if each.number == n] for n in range(self._question.answers)
        )
        choices = [self._choice(own, "message") for own in answers]
        return (
            self._head
            | {"object": self._WHOLE, "choices": choices}
            | self._usage(len(pieces), cached)
        )

    def _usage(self, tokens: int, cached: int) -> Json:
        prompt = len(self._question.prompt)
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": tokens,
            "total_tokens": prompt + tokens,
        }
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _choice(self, pieces: Sequence[Piece], form: str) -> Json:
        last, text = pieces[-1], "".join(each.text for each in pieces)
        choice = {"index": last.number, "finish_reason": last.finish} | self._body(text, last, form)
        self._offsets.setdefault(last.number, 0)
        chances = [[self._entry(*pair) for pair in each.chances] for each in pieces if each.chances]
        is_wanted = self._question.logprobs is not None
        return choice | {"logprobs": self._logprobs(chances, last.number) if is_wanted else None}

    def _entry(self, token: int, chance: float) -> Json:
        # llguidance marks a special token with a byte that no text has.
        spelt = self._grammars.tokenizer.decode_bytes([token]).removeprefix(b"\xff")
        return {
            "token": spelt.decode(errors="backslashreplace"),
            "logprob": chance,
            "bytes": list(spelt),
        }

    def _body(self, text: str, last: Piece, form: str) -> Json:
        return {"text": text}

    def _logprobs(self, chances: list[list[Json]], number: int) -> Json:
        tokens = [own[0]["token"] for own in chances]
        *offsets, self._offsets[number] = accumulate(
            map(len, tokens), initial=self._offsets[number]
        )
        return {
            "tokens": tokens,
            "token_logprobs": [own[0]["logprob"] for own in chances],
            "top_logprobs": [{each["token"]: each["logprob"] for each in own} for own in chances],
            "text_offset": offsets,
        }


class ChatWriter(Writer):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _body(self, text: str, last: Piece, form: str) -> Json:
        message: Json = {} if last.number in self._offsets else {"role": "assistant"}
        message["content"] = text or None if last.call else text
        if last.call:
            call = {"id": uuid.uuid4().hex[:9], "type": "function"}  # Mistral's templates want nine
            call |= {"index": 0} if form == "delta" else {}  # type: ignore[dict-item]
            message["tool_calls"] = [call | {"function": last.call._asdict()}]
        return {form: message}

    def _logprobs(self, chances: list[list[Json]], number: int) -> Json:
        return {"content": [own[0] | {"top_logprobs": own[1:]} for own in chances]}
