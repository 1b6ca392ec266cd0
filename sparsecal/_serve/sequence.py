"""Generates the tokens of a request. The server and `sparsecal generate` both use this."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparsecal._engine.head import preferring
from sparsecal._serve.model import GENERATION_PROMPT_TOKENS, Cache, ServedModel
from sparsecal._serve.output import Delta, Detokenizer, ReplyFormat, ReplyParser, ToolCall
from sparsecal._serve.sampling import Sampler, SamplingParams, top_logprobs

if TYPE_CHECKING:
    from sparsecal._serve.grammar import Matcher


class GenerationRequest(NamedTuple):
    """One prompt, and how to answer it.

    Attributes:
        prompt: The token ids.
        sampling: How to choose each token.
        max_tokens: The most tokens of one answer.
        stops: The strings before which an answer ends.
        is_chat: Whether the answer is a chat's reply. Otherwise it continues the prompt's text.
        continues_message: Whether a chat's reply has been begun in the prompt.
        n: The number of answers.
        logprobs: How many of the most likely tokens to report, or None for no logprobs at all.
        matcher: The grammar that each answer follows.
        reply_format: How to find reasoning and tool calls in an answer.
        one_call: Whether an answer ends at its first tool call.
        check: Gets the content and the calls of a finished answer, and raises if they are wrong.
    """

    prompt: list[int]
    sampling: SamplingParams
    max_tokens: int
    stops: list[str]
    is_chat: bool = False
    continues_message: bool = False
    n: int = 1
    logprobs: int | None = None
    matcher: "Matcher | None" = None
    reply_format: ReplyFormat | None = None
    one_call: bool = False
    check: Callable[[str, list[ToolCall]], None] | None = None


class Sequence:
    """One answer as it is generated."""

    def __init__(self, model: ServedModel, request: GenerationRequest, index: int = 0) -> None:
        """Start the answer that has this index among the request's choices."""
        self._request, self._index, self._outputs = request, index, model.outputs
        self._end_tokens = model.chat_end_tokens if request.is_chat else model.end_tokens
        self._sampler = Sampler(request.sampling, request.prompt, index)
        self._matcher = request.matcher.copy() if request.matcher else None
        context = [] if request.is_chat and not request.continues_message else request.prompt
        self._detokenizer = Detokenizer(model.tokenizer, request.stops, context)
        self._parser = ReplyParser(model.tokenizer, request.reply_format)
        self._length, self._content = 0, ""
        self._calls: list[ToolCall] = []
        if self._matcher:
            # A grammar ends with any of a chat's end tokens.
            self._end_tokens = model.chat_end_tokens

    @cached_property
    def _allowed(self) -> np.ndarray | None:
        """True at the tokens that the grammar allows next. `advance` clears this."""
        return self._matcher.allowed_tokens()[: self._outputs] if self._matcher else None

    def preferences(self) -> np.ndarray | None:
        """Return what a two-stage head must know of the next choice, as `preferring` takes it."""
        bias = self._request.sampling.logit_bias
        if self._allowed is None and not bias:
            return None
        preferences = np.zeros(self._outputs, np.float32)
        preferences[[token for token, value in bias.items() if value > 0]] = np.inf
        preferences[[token for token, value in bias.items() if value < 0]] = -np.inf
        if self._allowed is not None:
            preferences[~self._allowed] = -np.inf
        return preferences

    def advance(self, logits: np.ndarray) -> Delta:
        """Choose the next token from its logits, fp32 [outputs], and return what it adds."""
        request, matcher = self._request, self._matcher
        delta = Delta(self._index, token := self._sampler.choose(logits, self._allowed))
        del self._allowed
        self._length += 1
        is_end = token in self._end_tokens
        is_complete = is_end or (matcher is not None and matcher.advance(token))
        is_last = is_complete or self._length >= request.max_tokens
        if request.logprobs is not None and not is_end:
            delta.logprobs = top_logprobs(logits, token, request.logprobs)

        for fragment in self._detokenizer.add(None if is_end else token, is_last):
            self._parser.add(fragment, delta)
        has_stopped = self._detokenizer.has_stopped
        if is_last or has_stopped:
            self._parser.finish(delta, is_complete and not has_stopped)
        if request.one_call and delta.tool_calls:
            del delta.tool_calls[1:]
            is_complete = True
        self._content += delta.content
        self._calls += delta.tool_calls

        if is_complete or has_stopped:
            if request.check:
                request.check(self._content, self._calls)
            delta.finish_reason = "tool_calls" if self._calls else "stop"
        elif is_last:
            delta.finish_reason = "length"
        return delta


def generate_tokens(
    model: ServedModel,
    request: GenerationRequest,
    cache: Cache,
    chunk_size: Callable[[], int] | None = None,
    first_index: int = 0,
) -> Iterator[Delta | None]:
    """Prefill a request's prompt, and decode its answers one after another.

    Args:
        model: The model.
        request: The request.
        cache: A cache that holds a proper prefix of the prompt, which may be empty.
        chunk_size: Returns how many tokens of the prompt to prefill next. By default, all at once.
        first_index: The index of the first answer.

    Yields:
        After each call of the back end: the next token's delta, or None while the prefill goes on.
    """
    backend, prompt = model.backend, request.prompt
    # A later turn may share all of this prompt but its last few tokens, and a recurrent state
    # cannot be cut back by those. So a chunk ends before them, where the cache takes a checkpoint.
    shared = len(prompt) - GENERATION_PROMPT_TOKENS if model.is_recurrent else 0
    shared -= shared % model.block_size
    while chunk_size:
        end = cache.tokens + chunk_size()
        if (end := min(end, shared) if cache.tokens < shared else end) >= len(prompt):
            break
        backend.prefill(prompt[cache.tokens : end], cache, is_last=False)
        if end == shared:
            cache.checkpoint()
        yield None
    # All answers begin alike, so the first one's preferences serve for them all.
    sequence = Sequence(model, request, first_index)
    with preferring(sequence.preferences()):
        first_logits = backend.prefill(prompt[cache.tokens :], cache, is_last=True)
    for index in range(first_index, first_index + request.n):
        cache.trim(len(prompt))
        sequence = sequence if index == first_index else Sequence(model, request, index)
        yield (delta := sequence.advance(first_logits))
        while not delta.finish_reason:
            with preferring(sequence.preferences()):
                logits = backend.step(delta.token, cache)
            yield (delta := sequence.advance(logits))
