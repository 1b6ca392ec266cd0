"""The routes of the server. To trace a request, start at `_answer`."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sparsecal._errors import InputError
from sparsecal._serve.access import Access, read_body
from sparsecal._serve.grammar import GrammarCompiler
from sparsecal._serve.model import ServedModel
from sparsecal._serve.output import Delta
from sparsecal._serve.requests import BaseRequest, ChatRequest, CompletionRequest
from sparsecal._serve.responses import ChatWriter, CompletionWriter, error_body, usage_of
from sparsecal._serve.scheduler import MAX_WAITING, Job, Scheduler
from sparsecal._serve.sequence import GenerationRequest
from sparsecal._serve.tokenizer import Json

# After SIGTERM or Ctrl-C, the requests that have begun get this long to finish.
SHUTDOWN_SECONDS = 30
_OUT_OF_SCOPE = "{} is out of scope for this server, which has chat completions and completions"

request_log = logging.getLogger("sparsecal.requests")


class Service(NamedTuple):
    """What the routes need: the model under its name, its scheduler and its grammars."""

    name: str
    model: ServedModel
    scheduler: Scheduler
    grammars: GrammarCompiler


def serve(
    listener: socket.socket, name: str, model: ServedModel, parallel: int, access: Access
) -> None:
    """Answer requests until SIGTERM or Ctrl-C.

    Args:
        listener: The socket to accept connections from.
        name: The model's id.
        model: The model.
        parallel: How many requests take turns.
        access: Who may send requests.
    """
    grammars = GrammarCompiler(model.tokenizer.tokenizer, model.outputs, model.chat_end_tokens)
    with Scheduler(model, parallel) as scheduler:
        config = uvicorn.Config(
            _create_app(Service(name, model, scheduler, grammars), access),
            log_level="warning",
            access_log=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        uvicorn.Server(config).run([listener])


def _create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(access.check_key)])
    cors: Json = {"allow_methods": ["*"], "allow_headers": ["*"], "allow_private_network": True}
    app.add_middleware(CORSMiddleware, allow_origins=access.origins, **cors)
    app.add_middleware(_Gate, access=access)
    for error_type in (HTTPException, InputError, ValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, _error_response)
    card = {"id": service.name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "sparsecal"}
    # Clients look for the context under either name.
    card |= dict.fromkeys(["context_length", "max_model_len"], service.model.context)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(card)  # As in a request's `model`, any name means the one model.

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await _answer(service, request, ChatRequest, ChatWriter)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await _answer(service, request, CompletionRequest, CompletionWriter)

    @app.post("/v1/responses")
    async def respond() -> Response:
        raise HTTPException(404, _OUT_OF_SCOPE.format("the Responses API"))

    @app.post("/v1/embeddings")
    async def embed() -> Response:
        raise HTTPException(404, _OUT_OF_SCOPE.format("computing embeddings"))

    return app


class _Gate:
    """The outermost middleware. It checks a request's source, and logs one line about it.

    It also turns an unexpected error into OpenAI's form, so that no traceback logs a prompt.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start, status = Request(scope), time.perf_counter(), None

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._access.check_source(request)
            await self._app(scope, receive, note_status)
        except (Exception, asyncio.CancelledError) as error:
            if status is None:
                response = await _error_response(request, error)
                await response(scope, receive, note_status)
        finally:
            request_log.info(_log_line(request, status, start))


def _log_line(request: Request, status: int | None, start: float) -> str:
    """Describe a finished request. The route stands for its path, which is a client's text."""
    route, state = getattr(request.scope.get("route"), "path", "-"), request.state
    parts = [f"{request.method} {route} {status}"]
    if job := getattr(state, "job", None):
        job.is_cancelled = True  # However the response ended, nobody reads the job any more.
        usage = usage_of(job)
        parts.append(f"{usage['prompt_tokens']} prompt tokens ({job.cached_tokens} cached)")
        parts.append(f"{job.reported} generated")
    if first_token_time := getattr(state, "first_token_time", None):
        parts.append(f"first token after {first_token_time - start:.3f} s")
    if failure := getattr(state, "stream_status", None):
        parts.append(f"the stream ended with error {failure}")
    return ", ".join([*parts, f"{time.perf_counter() - start:.3f} s in all"])


def _explain(error: BaseException) -> tuple[int, Json]:
    """Return the status and the body for an error."""
    if isinstance(error, HTTPException):
        return error.status_code, error_body(error.status_code, error.detail)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        param, problem = (str(first["loc"][0]) if first["loc"] else None), first["msg"]
        if first["type"] == "extra_forbidden":
            problem = _OUT_OF_SCOPE.format("it") if param == "echo" else "this server lacks it"
        return 400, error_body(400, f"{param or 'the request'}: {problem}", param)
    if isinstance(error, InputError):
        param, code = getattr(error, "param", None), getattr(error, "code", None)
        return 400, error_body(400, str(error), param, code)
    if isinstance(error, ClientDisconnect):
        return 499, error_body(499, "the client has hung up")
    if isinstance(error, asyncio.CancelledError):
        return 503, error_body(503, "the server is shutting down")
    return 500, error_body(500, f"the answer failed: {error!r}")


async def _error_response(_: Request, error: BaseException) -> Response:
    status, body = _explain(error)
    return Response(json.dumps(body), status, getattr(error, "headers", None), "application/json")


async def _answer(
    service: Service,
    request: Request,
    request_type: type[BaseRequest],
    writer_type: type[CompletionWriter],
) -> Response:
    def prepare(body: bytes) -> tuple[BaseRequest, list[GenerationRequest]]:
        fields = request_type.model_validate_json(body)
        return fields, fields.to_generation(service.model, service.grammars)

    fields, generation_requests = await asyncio.to_thread(prepare, await read_body(request))
    job, deltas = _submit(service.scheduler, generation_requests, request)
    writer = writer_type(service.name, job, service.grammars)
    if fields.stream:
        events = _events(request, deltas, writer, bool(fields.stream_options.include_usage))
        return StreamingResponse(events, media_type="text/event-stream")
    body = await asyncio.to_thread(writer.response, [delta async for delta in deltas])
    return Response(body, media_type="application/json")


def _submit(
    scheduler: Scheduler, generation_requests: list[GenerationRequest], request: Request
) -> tuple[Job, AsyncGenerator[Delta, None]]:
    """Queue a job, and return it with an iterator over its deltas."""
    loop, reports = asyncio.get_running_loop(), asyncio.Queue[Delta | Exception | None]()

    def report(item: Delta | Exception | None) -> None:
        with suppress(RuntimeError):  # A second Ctrl-C has closed the loop.
            loop.call_soon_threadsafe(reports.put_nowait, item)

    async def watch_client() -> None:
        # The next message comes when the client hangs up, or when the response is complete.
        await request.receive()
        job.is_cancelled = True
        reports.put_nowait(ClientDisconnect())

    async def deltas() -> AsyncGenerator[Delta, None]:
        while isinstance(item := await reports.get(), Delta):
            if not job.read:
                request.state.first_token_time = time.perf_counter()
            job.read += 1
            yield item
        watcher.cancel()
        if item is not None:
            raise item

    if not scheduler.submit(job := Job(generation_requests, report)):
        problem = f"the server is busy: {MAX_WAITING} requests are waiting already"
        raise HTTPException(503, problem, {"Retry-After": "1"})
    request.state.job, watcher = job, loop.create_task(watch_client())
    return job, deltas()


async def _events(
    request: Request, deltas: AsyncGenerator[Delta, None], writer: CompletionWriter, usage: bool
) -> AsyncIterator[str]:
    """Yield the server-sent events of a stream."""

    def event(body: Any) -> str:
        return f"data: {json.dumps(body)}\n\n"

    try:
        async with aclosing(deltas):
            async for delta in deltas:
                has_text = delta.content or delta.reasoning or delta.tool_calls
                if has_text or delta.logprobs or delta.finish_reason:
                    yield event(writer.chunk(delta))
                    await asyncio.sleep(0)  # Otherwise a backlog would hide a hang-up.
        if usage:
            yield event(writer.usage_chunk())
        yield "data: [DONE]\n\n"
    except Exception as error:  # The status has been sent already.
        request.state.stream_status, body = _explain(error)
        yield event(body)
