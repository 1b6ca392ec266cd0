"""One thread runs the engine, and lets the requests take turns."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sparsecal._serve.answer import Answer, Piece, Question
from sparsecal._serve.conversations import Conversation, Conversations
from sparsecal._serve.model import Model

MOST_WAITING = 64
# A turn is one decoded token, or this many of a prompt. Longer pieces are faster, and block others.
_ALONE, _AMONG_OTHERS, _WHILE_IDLE = 126, 48, 18
_QUIET_SECONDS = 0.02  # before idle work, so that a client's very next request does not wait for it


@dataclass(eq=False)
class Job:
    question: Question
    # It gets every piece and then None, or an error. The engine's thread calls it.
    report: Callable[[Piece | Exception | None], None]
    is_cancelled: bool = False
    cached_tokens: int = 0
    reply: list[int] = field(default_factory=list)  # the tokens of its latest answer


class Scheduler:
    """A `with` block runs it."""

    def __init__(self, model: Model, parallel: int, context: int) -> None:
        self._model, self._parallel = model, parallel
        self._conversations = Conversations(model.engine, 2 * parallel, parallel * context)
        self._waiting: deque[Job] = deque()
        self._active: dict[Job, tuple[Conversation, Iterator[None]]] = {}
        self._changed, self._is_over = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="sparsecal-engine", daemon=True)

    def __enter__(self) -> "Scheduler":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify()
        self._thread.join()

    def submit(self, job: Job) -> bool:
        """False if the queue is full."""
        with self._changed:
            self._waiting = deque(each for each in self._waiting if not each.is_cancelled)
            if has_room := len(self._waiting) < MOST_WAITING:
                self._waiting.append(job)
                self._changed.notify()
        return has_room

    def _run(self) -> None:
        while not self._is_over:
            try:
                self._admit()
                for job in list(self._active):
                    self._take_turn(job)
                self._conversations.make_room(each for each, _ in self._active.values())
                if not self._active:
                    self._idle()
            except Exception as error:  # such as a want of memory, which dropping the caches cures
                _log(error)
                self._conversations.clear()

    def _admit(self) -> None:
        while len(self._active) < self._parallel:
            with self._changed:
                if not self._waiting:
                    return
                if (job := self._waiting.popleft()).is_cancelled:
                    continue
            try:
                others = (each for each, _ in self._active.values())
                conversation = self._conversations.open(job.question.prompt, others)
            except Exception as error:
                job.report(error)
                raise
            job.cached_tokens = conversation.cache.tokens
            self._active[job] = conversation, self._turns(job, conversation)

    def _take_turn(self, job: Job) -> None:
        conversation, turns = self._active[job]
        try:
            if not job.is_cancelled and next(turns, True) is None:
                return
            self._conversations.keep(conversation, [] if job.is_cancelled else job.reply)
            job.report(None)
        except Exception as error:  # it ends this request alone, whose cache is dropped
            _log(error)
            job.report(error)
        del self._active[job]

    def _turns(self, job: Job, conversation: Conversation) -> Iterator[None]:
        """It yields after each call of the engine. Several answers come one after another."""
        engine, cache, question = self._model.engine, conversation.cache, job.question
        while True:
            size = _ALONE if len(self._active) == 1 or engine.has_experts else _AMONG_OTHERS
            piece = question.prompt[cache.tokens :][:size]
            is_last = cache.tokens + len(piece) == len(question.prompt)
            first_logits = engine.prefill(piece, cache, is_last)
            if is_last:
                break
            yield
        for number in range(question.answers):
            cache.trim(len(question.prompt))
            answer, logits = Answer(self._model, question, number), first_logits
            while not (added := answer.add(logits)).finish:
                job.report(added)
                yield
                logits = engine.step(answer.tokens[-1], cache)
            job.report(added)
            job.reply = answer.tokens

    def _idle(self) -> None:
        """Until a request comes, pass the replies again, as parts of the prompts to come."""
        seconds: float | None = _QUIET_SECONDS
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._waiting or self._is_over, seconds):
                    return
            if conversation := self._conversations.unfinished():
                tokens = conversation.waiting[:_WHILE_IDLE]
                self._model.engine.prefill(tokens, conversation.cache, is_last=False)
            seconds = 0 if conversation else None


def _log(error: Exception) -> None:
    """Its message may quote a prompt."""
    logging.getLogger("sparsecal").error("a request failed with a %s", type(error).__name__)
