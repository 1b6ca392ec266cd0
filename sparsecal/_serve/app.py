"""The routes. To trace a request, start at `_answer`, and go on in scheduler.py."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sparsecal._errors import InputError
from sparsecal._serve import requests
from sparsecal._serve.answer import Piece, Question
from sparsecal._serve.grammar import Grammars
from sparsecal._serve.guard import Guard, body_of
from sparsecal._serve.model import Model
from sparsecal._serve.responses import ChatWriter, Json, Writer, error_body
from sparsecal._serve.scheduler import MOST_WAITING, Job, Scheduler


class Service(NamedTuple):
    name: str
    model: Model
    context: int
    scheduler: Scheduler
    grammars: Grammars


def serve(
    listener: socket.socket, name: str, model: Model, parallel: int, context: int, guard: Guard
) -> None:
    """Until SIGTERM or Ctrl-C, after which the answers that have begun are finished."""
    with Scheduler(model, parallel, context) as scheduler:
        app = _app(Service(name, model, context, scheduler, Grammars(model)), guard)
        options: Json = {
            "log_level": "warning",
            "access_log": False,
            "ws": "none",
            "lifespan": "off",
        }
        uvicorn.Server(uvicorn.Config(app, **options)).run([listener])


def _app(service: Service, guard: Guard) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "sparsecal",
    }
    for kind in (HTTPException, InputError, ValidationError, ClientDisconnect, _Failure):
        app.add_exception_handler(kind, _refusal)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await _answer(service, request, requests.ChatRequest, ChatWriter)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await _answer(service, request, requests.CompletionRequest, Writer)

    return app


class _Failure(Exception):
    """The engine's thread could not answer."""


def _explain(error: Exception) -> tuple[int, Json]:
    if isinstance(error, HTTPException):
        return error.status_code, error_body(error.status_code, error.detail)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        option = str(first["loc"][0]) if first["loc"] else None
        problem = (
            "this server lacks that option" if first["type"] == "extra_forbidden" else first["msg"]
        )
        return 400, error_body(400, f"{option or 'the request'}: {problem}", option)
    status = 500 if isinstance(error, _Failure) else 400
    details = (getattr(error, name, None) for name in ("option", "code"))
    return status, error_body(status, str(error), *details)


async def _refusal(_: Request, error: Exception) -> Response:
    status, body = _explain(error)
    return JSONResponse(body, status, getattr(error, "headers", None))


async def _answer(
    service: Service, request: Request, kind: type[requests.Request], writing: type[Writer]
) -> Response:
    def read(body: bytes) -> tuple[requests.Request, Question]:
        asked = kind.model_validate_json(body)
        question = asked.question(service.model, service.grammars, service.context)
        if question.logprobs is not None:
            _ = (
                service.grammars.tokenizer
            )  # made here, where its first use holds up no other answer
        return asked, question

    asked, question = await asyncio.to_thread(read, await body_of(request))
    job, pieces = _submit(service.scheduler, question, request)
    writer = writing(service.name, question, service.grammars)
    if not asked.stream:
        return JSONResponse(writer.whole([piece async for piece in pieces], job.cached_tokens))
    events = _events(job, pieces, writer, asked.stream_options.include_usage)
    return StreamingResponse(events, media_type="text/event-stream")


def _submit(
    scheduler: Scheduler, question: Question, request: Request
) -> tuple[Job, AsyncIterator[Piece]]:
    loop, reports = asyncio.get_running_loop(), asyncio.Queue[Piece | Exception | None]()

    def report(what: Piece | Exception | None) -> None:
        with suppress(RuntimeError):  # a second Ctrl-C has closed the loop
            loop.call_soon_threadsafe(reports.put_nowait, what)

    async def watch() -> None:
        """The next message comes when the client hangs up, or when the response is complete."""
        await request.receive()
        job.is_cancelled = True
        reports.put_nowait(ClientDisconnect())

    async def pieces() -> AsyncIterator[Piece]:
        while isinstance(what := await reports.get(), Piece):
            yield what
        watcher.cancel()
        if isinstance(what, InputError | ClientDisconnect):
            raise what
        if what is not None:
            raise _Failure(f"the answer failed: {what!r}")

    if not scheduler.submit(job := Job(question, report)):
        problem = f"the server is busy: {MOST_WAITING} requests are waiting already"
        raise HTTPException(503, problem, {"Retry-After": "1"})
    watcher = loop.create_task(watch())
    return job, pieces()


async def _events(job: Job, pieces: Any, writer: Writer, with_usage: bool) -> AsyncIterator[str]:
    def event(body: Json) -> str:
        return f"data: {json.dumps(body)}\n\n"

    tokens = 0
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                tokens += 1
                if piece.text or piece.chances or piece.finish:
                    yield event(writer.chunk(piece))
                    await asyncio.sleep(0)  # or a backlog would keep a hang-up from being seen
        if with_usage:
            yield event(writer.usage_chunk(tokens, job.cached_tokens))
        yield "data: [DONE]\n\n"
    except (InputError, ClientDisconnect, _Failure) as error:  # the status has been sent already
        yield event(_explain(error)[1])
