"""The command `sparsecal serve`, which checks its flags, opens the model, and starts the server."""

import logging
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sparsecal._errors import InputError, warn
from sparsecal._progress import note
from sparsecal._utils import require

if TYPE_CHECKING:
    from sparsecal._serve.model import ServedModel

# This is the default context. Some models allow far more tokens, whose KV cache could fill memory.
_CONTEXT = 8192


def _listen(host: str, port: int) -> socket.socket:
    """Open the server's socket, or raise an `InputError` if the address cannot be used."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=512)
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from error
    # Without this option, streamed tokens would be buffered and arrive in bursts.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _open_model(
    folder: Path, device: str | None, context: int | None, parse_control_tokens: bool
) -> "ServedModel":
    """Open a folder on the engine, or else under transformers, and say which runs it and why."""
    from sparsecal._engine.decoder import UnsupportedModelError
    from sparsecal._serve.model import open_on_engine, open_tokenizer, wrap_transformers

    tokenizer, reason = open_tokenizer(folder, parse_control_tokens), f"of --device {device}"
    if device in (None, "cpu"):
        try:
            model = open_on_engine(folder, tokenizer, context)
            note("Back end: sparsecal's engine on the CPU, which covers this model.")
            return model
        except UnsupportedModelError as error:
            reason = str(error)
    # These import torch.
    from sparsecal._hf.acceleration.to_decoder import family_fallback_reason
    from sparsecal._shipping.load_model import load_export

    loaded = load_export(folder, None, None, "auto", device or "cpu")
    reason = family_fallback_reason(loaded) or reason
    note(f"Back end: transformers on {loaded.device}, because {reason}.")
    return wrap_transformers(loaded, tokenizer)


def serve(
    folder: Annotated[str, Argument(help="An exported model's folder or Hub id.")],
    *,
    host: Annotated[
        str, Option(help="The address to listen on. One that other machines reach needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port. 0 takes a free one.")] = 8000,
    threads: Annotated[
        int | None, Option(min=1, max=256, help="CPU threads to use. By default, one per core.")
    ] = None,
    parallel: Annotated[int, Option(min=1, max=256, help="Requests to answer at a time.")] = 4,
    context: Annotated[
        int | None,
        Option(min=2, help=f"The most tokens of prompt plus answer. By default up to {_CONTEXT}."),
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="SPARSECAL_API_KEY", help="The key that requests must carry.")
    ] = None,
    device: Annotated[
        str | None,
        Option(help="A device such as cuda, for weights that are not quantized. By default cpu."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(
            help="A web page that may use the server, such as http://localhost:3000; repeatable."
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(help="Another name for this machine, such as host.docker.internal; repeatable."),
    ] = None,
    parse_control_tokens: Annotated[
        bool,
        Option(
            "--parse-control-tokens",
            help="Let a message spell out control tokens, such as the end of a turn. By default "
            "they stay text, so that no user can forge a system message.",
        ),
    ] = False,
) -> None:
    """Serve an exported model over OpenAI's protocol.

    The folder comes from `ship`, or from `export --format hf`. It runs on sparsecal's engine if
    that covers the model, and otherwise under transformers. Up to --parallel requests take turns at
    decoding, and further ones wait.
    """
    for module in ("fastapi", "uvicorn", "llguidance", "jsonschema_rs"):
        require(module, "serve")
    from sparsecal._serve.access import Access, is_loopback

    if not (api_key or is_loopback(host)):
        raise InputError(
            f"others could use the server at {host!r}: give --api-key, or SPARSECAL_API_KEY"
        )
    origins = [origin.lower().rstrip("/") for origin in allow_origin or ()]
    if wrong := [origin for origin in origins if origin != "*" and "://" not in origin]:
        raise InputError(f"--allow-origin needs a scheme, as in http://{wrong[0]}")
    access = Access(api_key, is_loopback(host), allow_host or (), origins)

    from sparsecal._jit.threads import use_threads
    from sparsecal._serve import app
    from sparsecal._serve.model import locate, unfollowed_settings

    use_threads(threads)
    model = _open_model(locate(folder), device, context, parse_control_tokens)
    if threads and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
    if context and context > model.context:
        raise InputError(f"--context {context} is longer than the model allows ({model.context:,})")
    model.context = context or min(_CONTEXT, model.context)
    if settings := unfollowed_settings(model.generation_config):
        warn(f"the server does not follow {', '.join(settings)} of generation_config.json")
    model.backend.warm_up()
    app.request_log.addHandler(logging.StreamHandler())
    app.request_log.setLevel(logging.INFO)
    app.request_log.propagate = False
    with _listen(host, port) as listener:
        url_host = f"[{host}]" if ":" in host else host
        note(f"Serving {folder} at http://{url_host}:{listener.getsockname()[1]}/v1")
        # uvicorn shuts down on SIGTERM, and then raises the signal again. For a server that is a
        # normal end, so it is handled like Ctrl-C.
        old_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            app.serve(listener, folder, model, parallel, access)
        except KeyboardInterrupt:
            note("Stopped.")
        finally:
            signal.signal(signal.SIGTERM, old_handler)
