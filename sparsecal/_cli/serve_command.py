"""The command `sparsecal serve`, which checks its flags, opens the model, and starts the server."""

import signal
import socket
from typing import Annotated

from typer import Argument, Option

from sparsecal._errors import InputError, warn
from sparsecal._progress import note
from sparsecal._utils import require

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
) -> None:
    """Serve an exported model over OpenAI's protocol, on the CPU.

    The folder comes from `ship`, or from `export --format hf`. Up to --parallel requests take turns
    at decoding, and further ones wait.
    """
    for module in ("fastapi", "uvicorn", "llguidance"):
        require(module, "serve")
    from sparsecal._serve.guard import Guard, is_loopback

    if not (api_key or is_loopback(host)):
        raise InputError(
            f"others could use the server at {host!r}: give --api-key, or SPARSECAL_API_KEY"
        )

    from sparsecal._engine.decoder import UnsupportedModelError
    from sparsecal._jit.threads import use_threads
    from sparsecal._serve import app
    from sparsecal._serve.model import locate, open_model, other_server, why_not_served

    use_threads(threads)
    try:
        model = open_model(locate(folder))
    except UnsupportedModelError as error:
        raise why_not_served(folder, error) from error
    decoder = model.engine.decoder
    limit = decoder.context
    context = context or min(_CONTEXT, limit)
    if context > limit:
        raise InputError(f"--context {context} is longer than the model allows ({limit:,})")
    # Weights without scales are not quantized, so they could also run on a GPU.
    if decoder.blocks[0].out.scales is None:
        note(f"This server runs on the CPU. For a GPU, use: {other_server(folder)}")
    if model.ignored:
        warn(f"the server does not follow {', '.join(model.ignored)} of generation_config.json")
    model.engine.warm_up()
    with _listen(host, port) as listener:
        url_host = f"[{host}]" if ":" in host else host
        note(f"Serving {folder} at http://{url_host}:{listener.getsockname()[1]}/v1")
        # uvicorn shuts down on SIGTERM, and then raises the signal again. For a server that is a
        # normal end, so it is handled like Ctrl-C.
        old_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            app.serve(listener, folder, model, parallel, context, Guard(api_key, is_loopback(host)))
        except KeyboardInterrupt:
            note("Stopped.")
        finally:
            signal.signal(signal.SIGTERM, old_handler)
