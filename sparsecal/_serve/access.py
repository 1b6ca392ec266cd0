"""Decides who may use the server, and how much they may send."""

import asyncio
import ipaddress
import secrets
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

MAX_BODY_BYTES = 4 << 20
BODY_SECONDS = 30


def is_loopback(host: str | None) -> bool:
    """Say whether a host name or address can be reached only from this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _hostname(address: str) -> str | None:
    try:
        return urlsplit(f"//{address}").hostname
    except ValueError:
        return None


class Access(NamedTuple):
    """The rules for letting a request in.

    Attributes:
        api_key: The bearer token that a request must carry, or None.
        on_loopback: Whether the server listens only on this machine.
        hosts: The names, other than this machine's, by which a server on loopback may be called.
        origins: The web pages of other origins that may use the server. "*" allows all.
    """

    api_key: str | None
    on_loopback: bool
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def check_source(self, request: Request) -> None:
        """Refuse a request that a web page may have sent without its user's consent."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        # A web page can point a name of its own at this machine. That name is then in `host`.
        name = _hostname(host)
        is_listed = name is not None and name in map(_hostname, self.hosts)
        if self.on_loopback and not (is_loopback(name) or is_listed):
            raise HTTPException(403, "this server answers only to localhost, and to --allow-host")
        is_foreign = origin is not None and origin.partition("://")[2] != host
        if is_foreign and origin not in self.origins and "*" not in self.origins:
            raise HTTPException(403, "a web page of another origin needs --allow-origin")

    async def check_key(self, request: Request) -> None:
        """Refuse a request that lacks the API key."""
        if self.api_key and request.scope["path"] != "/health":
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                challenge = {"WWW-Authenticate": "Bearer"}
                raise HTTPException(401, "the API key is missing or wrong", challenge)


async def read_body(request: Request) -> bytes:
    """Read a request's body, unless it is too large or too slow to come."""
    too_large = HTTPException(413, f"a request may have {MAX_BODY_BYTES >> 20} MiB at most")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the request's body took over {BODY_SECONDS} s") from None
    return bytes(body)
