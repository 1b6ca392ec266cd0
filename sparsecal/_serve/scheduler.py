"""Runs the model on one thread, on which the requests take turns."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

from sparsecal._errors import InputError
from sparsecal._serve.model import ServedModel
from sparsecal._serve.output import Delta
from sparsecal._serve.prefix_cache import PrefixCache
from sparsecal._serve.sequence import GenerationRequest, generate_tokens

MAX_WAITING = 64
# A job pauses while its client has not taken this many deltas, and ends if that lasts too long.
_MAX_UNREAD = 256
STALL_SECONDS = 20.0
# A turn is one decoded token, or one chunk of a prompt. Longer chunks are faster, but hold up other
# requests. Each is a multiple of the 6 or 8 tokens that the prefill kernels take at a time.
_CHUNK_ALONE, _CHUNK_AMONG_OTHERS, _CHUNK_WHILE_IDLE = 120, 48, 24
# Idle work starts only after this pause, so that a client's very next request does not wait for it.
_QUIET_SECONDS = 0.02


@dataclass(eq=False)
class Job:
    """The work for one HTTP request.

    Attributes:
        requests: One for each prompt. They are answered in order.
        report: Gets every delta and then None, or an error. The model's thread calls it.
        is_cancelled: Whether the client has gone.
        cached_tokens: How many tokens of the prompts were not prefilled again.
        reported, read: How many deltas have been reported, and how many the client has taken.
        last_turn: When the job last had a turn, by `time.monotonic`.
    """

    requests: list[GenerationRequest]
    report: Callable[[Delta | Exception | None], None]
    is_cancelled: bool = False
    cached_tokens: int = 0
    reported: int = 0
    read: int = 0
    last_turn: float = 0.0

    @property
    def is_paused(self) -> bool:
        return self.reported - self.read >= _MAX_UNREAD


class Scheduler:
    """Gives each running job one turn after another. A `with` block runs its thread."""

    def __init__(self, model: ServedModel, parallel: int) -> None:
        self._model, self._parallel = model, parallel
        self._prefixes = PrefixCache(model, 2 * parallel, parallel * model.context)
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, Generator[Delta | None, None, None]] = {}
        self._changed, self._is_stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="sparsecal-model", daemon=True)

    def __enter__(self) -> "Scheduler":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()

    def submit(self, job: Job) -> bool:
        """Queue a job, or return False if the queue is full."""
        with self._changed:
            self._waiting = deque(other for other in self._waiting if not other.is_cancelled)
            if has_room := len(self._waiting) < MAX_WAITING:
                self._waiting.append(job)
                self._changed.notify()
        return has_room

    def _run(self) -> None:
        while not self._is_stopping:
            with self._changed:
                while self._waiting and len(self._running) < self._parallel:
                    job = self._waiting.popleft()
                    self._running[job] = self._turns(job)
            for job in list(self._running):
                self._take_turn(job)
            self._prefixes.evict()
            if not self._running:
                self._idle()
            elif all(job.is_paused for job in self._running):
                time.sleep(_QUIET_SECONDS)

    def _take_turn(self, job: Job) -> None:
        turns = self._running[job]
        outcome: Exception | None = None
        if job.is_paused and time.monotonic() > job.last_turn + STALL_SECONDS:
            outcome = InputError(f"the client has read nothing for {STALL_SECONDS:.0f} s")
        elif not job.is_cancelled:
            if job.is_paused:
                return
            try:
                if (delta := next(turns)) is not None:
                    job.reported += 1
                    job.report(delta)
                job.last_turn = time.monotonic()
                return
            except StopIteration:
                pass
            except Exception as error:  # It ends this job alone.
                outcome = self._note_failure(error)
        turns.close()
        del self._running[job]
        job.report(outcome)

    def _turns(self, job: Job) -> Generator[Delta | None, None, None]:
        """Answer a job's prompts, and yield after each call of the back end."""
        chunk_size = self._chunk_size if self._model.reuses_prefixes else None
        for number, request in enumerate(job.requests):
            conversation = self._prefixes.open(request.prompt)
            cache, replies = conversation.cache, dict[int, list[int]]()
            job.cached_tokens += cache.tokens
            reply: list[int] | None = None
            try:
                first_index = number * request.n
                for delta in generate_tokens(self._model, request, cache, chunk_size, first_index):
                    if delta:
                        replies.setdefault(delta.index, []).append(delta.token)
                    yield delta
                reply = replies.popitem()[1]
            except GeneratorExit:
                reply = []
                raise
            finally:
                self._prefixes.close(conversation, reply)

    def _chunk_size(self) -> int:
        # In the engine, a model with experts gains much from long chunks, which fill each expert.
        has_experts = getattr(self._model.backend, "has_experts", False)
        return _CHUNK_ALONE if len(self._running) == 1 or has_experts else _CHUNK_AMONG_OTHERS

    def _idle(self) -> None:
        """Until a request comes, prefill the kept replies, which later prompts will contain."""
        timeout: float | None = _QUIET_SECONDS
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._waiting or self._is_stopping, timeout):
                    return
            if conversation := self._prefixes.newest_incomplete():
                tokens = conversation.missing_tokens[:_CHUNK_WHILE_IDLE]
                try:
                    self._model.backend.prefill(tokens, conversation.cache, is_last=False)
                except Exception as error:
                    self._note_failure(error)
            timeout = 0 if conversation else None

    def _note_failure(self, error: Exception) -> Exception:
        """Log an unexpected error, and drop the kept caches in case memory has run out."""
        if not isinstance(error, InputError):
            # The error's message is not logged, since it may quote a prompt.
            logging.getLogger("sparsecal").error("the model failed with a %s", type(error).__name__)
            self._prefixes.clear()
        return error
