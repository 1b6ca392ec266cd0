"""Writes the deltas of answers in OpenAI's forms: as the chunks of a stream, or as one response."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, groupby
from operator import attrgetter

from sparsecal._serve.grammar import GrammarCompiler
from sparsecal._serve.output import Delta, ToolCall
from sparsecal._serve.scheduler import Job
from sparsecal._serve.tokenizer import Json


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> Json:
    """Return OpenAI's form of an error."""
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}


def usage_of(job: Job) -> Json:
    """Return OpenAI's counts of the tokens that a job has read and generated so far."""
    prompt_tokens = sum(len(request.prompt) for request in job.requests)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": job.reported,
        "total_tokens": prompt_tokens + job.reported,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }


class CompletionWriter:
    """Writes the response to one request to /v1/completions."""

    _ID_PREFIX, _RESPONSE_TYPE, _CHUNK_TYPE = "cmpl", "text_completion", "text_completion"

    def __init__(self, model_name: str, job: Job, grammars: GrammarCompiler) -> None:
        self._job, self._grammars = job, grammars
        response_id = f"{self._ID_PREFIX}-{uuid.uuid4().hex}"
        self._header = {"id": response_id, "created": int(time.time()), "model": model_name}
        # For each answer that has begun, this has the characters of its tokens so far.
        self._offsets: dict[int, int] = {}
        self._call_counts = Counter[int]()

    def chunk(self, delta: Delta) -> Json:
        """Return the chunk of a stream that carries one delta."""
        choices = [self._choice([delta], "delta")]
        return self._header | {"object": self._CHUNK_TYPE, "choices": choices}

    def usage_chunk(self) -> Json:
        """Return the chunk that ends a stream with its usage."""
        usage = usage_of(self._job)
        return self._header | {"object": self._CHUNK_TYPE, "choices": [], "usage": usage}

    def response(self, deltas: Sequence[Delta]) -> str:
        """Return the whole response as JSON.

        Each choice is encoded by itself, since the encoder holds up all other threads.
        """
        answers = groupby(deltas, attrgetter("index"))
        choices = (json.dumps(self._choice(list(answer), "message")) for _, answer in answers)
        rest = self._header | {"object": self._RESPONSE_TYPE, "usage": usage_of(self._job)}
        return f'{json.dumps(rest)[:-1]}, "choices": [{", ".join(choices)}]}}'

    def _choice(self, deltas: Sequence[Delta], key: str) -> Json:
        index, logprobs = deltas[0].index, None
        choice = {"index": index, "finish_reason": deltas[-1].finish_reason}
        choice |= self._body(deltas, key)
        self._offsets.setdefault(index, 0)
        if self._job.requests[0].logprobs is not None:
            entries = [[self._entry(*pair) for pair in delta.logprobs] for delta in deltas]
            logprobs = self._logprobs(list(filter(None, entries)), index)
        return choice | {"logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        # llguidance marks a special token with a byte that no text has.
        spelling = self._grammars.vocabulary.decode_bytes([token]).removeprefix(b"\xff")
        text = spelling.decode(errors="backslashreplace")
        # JSON has no infinity, so OpenAI gives this number for a token that is ruled out.
        return {"token": text, "logprob": max(logprob, -9999.0), "bytes": list(spelling)}

    def _body(self, deltas: Sequence[Delta], key: str) -> Json:
        return {"text": "".join(delta.content for delta in deltas)}

    def _logprobs(self, entries: list[list[Json]], index: int) -> Json:
        """Return a choice's logprobs. For each token, `entries` has it and then the top ones."""
        tokens = [chosen["token"] for chosen, *_ in entries]
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        return {
            "tokens": tokens,
            "token_logprobs": [chosen["logprob"] for chosen, *_ in entries],
            "top_logprobs": [
                {entry["token"]: entry["logprob"] for entry in top} for top in entries
            ],
            "text_offset": offsets,
        }


class ChatWriter(CompletionWriter):
    """Writes the response to one request to /v1/chat/completions."""

    _ID_PREFIX, _RESPONSE_TYPE, _CHUNK_TYPE = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _body(self, deltas: Sequence[Delta], key: str) -> Json:
        index = deltas[0].index
        message: Json = {} if index in self._offsets else {"role": "assistant"}
        message["content"] = "".join(delta.content for delta in deltas)
        if reasoning := "".join(delta.reasoning for delta in deltas):
            message["reasoning_content"] = reasoning
        if calls := [self._call(call, index, key) for delta in deltas for call in delta.tool_calls]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {key: message}

    def _call(self, call: ToolCall, index: int, key: str) -> Json:
        # Mistral's templates insist on ids of nine characters.
        written: Json = {"id": uuid.uuid4().hex[:9], "type": "function", "function": call._asdict()}
        if key == "delta":
            written["index"] = self._call_counts[index]
            self._call_counts[index] += 1
        return written

    def _logprobs(self, entries: list[list[Json]], index: int) -> Json:
        return {"content": [chosen | {"top_logprobs": top} for chosen, *top in entries]}
