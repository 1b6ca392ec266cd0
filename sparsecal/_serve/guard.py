"""Who may use the server, and how much they may send."""

import ipaddress
import secrets
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

MOST_BODY_BYTES = 4 << 20


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _host_in(address: str) -> str | None:
    try:
        return urlsplit(f"//{address}").hostname
    except ValueError:
        return None


class Guard:
    """A dependency of every route."""

    def __init__(self, api_key: str | None, on_loopback: bool) -> None:
        self._api_key, self._on_loopback = api_key, on_loopback

    async def __call__(self, request: Request) -> None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        # A web page can point a name of its own at this machine, which then stands in `host`.
        if self._on_loopback and not is_loopback(_host_in(host)):
            raise HTTPException(403, "this server answers only to localhost and loopback addresses")
        if origin is not None and origin.partition("://")[2] != host:
            raise HTTPException(403, "web pages of another origin may not use this server")
        if self._api_key and request.scope["path"] != "/health":
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                challenge: Any = {"WWW-Authenticate": "Bearer"}
                raise HTTPException(401, "the API key is missing or wrong", challenge)


async def body_of(request: Request) -> bytes:
    too_large = HTTPException(413, f"a request may have {MOST_BODY_BYTES >> 20} MiB at most")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    return bytes(body)
