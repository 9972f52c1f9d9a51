"""Decides who is served, and bounds a body before anything parses it."""

import asyncio
import contextlib
import hmac
import re
import time

from fastapi import Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...features.engine import Engine
from .answers import MEDIA_TYPES, UNAVAILABLE, problem
from .api import Api, address_of, is_loopback

# Probes and browsers send no token. None of these tells anything of a request.
_OPEN = "/healthz", "/readyz", "/docs", "/openapi.json"

# How often to ask, while a body is late, whether it is still worth waiting for.
_SECONDS_BETWEEN_LOOKS = 0.25


class Guard:
    def __init__(self, app: ASGIApp, engine: Engine, api: Api) -> None:
        self._app, self._engine, self._api = app, engine, api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reading = scope.get("method") in ("GET", "HEAD")
        if scope["type"] != "http" or (reading and scope["path"].endswith(_OPEN)):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        outcome = self._refusal(scope, headers) or await self._read(headers, receive)
        if isinstance(outcome, Response):
            return await outcome(scope, receive, send)
        body: list[Message] = [{"type": "http.request", "body": outcome or b"{}"}]

        async def replay() -> Message:
            return body.pop() if body else await receive()

        # Every body is JSON, though `curl -d` says otherwise.
        MutableHeaders(scope=scope)["content-type"] = MEDIA_TYPES["json"]
        return await self._app(scope, replay, send)

    def _refusal(self, scope: Scope, headers: Headers) -> Response | None:
        if self._api.token is not None:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            same = hmac.compare_digest(token.strip().encode(), self._api.token.encode())
            if same and scheme.lower() == "bearer":
                return None
            detail = "This server needs the header `Authorization: Bearer TOKEN`, with its token."
            return problem(401, detail, {"WWW-Authenticate": "Bearer"})
        if self._api.anonymous or _is_local(scope, headers):
            return None
        return problem(
            403,
            "Without a token this server answers only programs on its own machine, "
            "at localhost or a loopback address. Start it with a token.",
        )

    async def _read(self, headers: Headers, receive: Receive) -> bytes | Response:
        most, body = self._api.max_body, bytearray()
        declared = headers.get("content-length", "")
        size = float(declared) if declared.isdecimal() else 0
        deadline = time.monotonic() + self._api.timeout
        while max(size, len(body)) <= most:
            message = await self._next(receive, deadline)
            if isinstance(message, Response):
                return message
            if message["type"] == "http.disconnect":
                return hung_up()
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= most:
                return bytes(body)
        return problem(413, f"The body is larger than this server's limit of {most:,} bytes.")

    async def _next(self, receive: Receive, deadline: float) -> Message | Response:
        """A body that stalls must not hold its connection for ever, nor hold up a shutdown."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_BETWEEN_LOOKS):
                    return await receive()
            if not self._engine.ready:
                return problem(503, UNAVAILABLE)
            if time.monotonic() > deadline:
                return problem(408, "The body did not arrive within the server's timeout.")


def hung_up() -> Response:
    """Nobody reads it. The status is for the log and the metrics."""
    return problem(499, "The client closed the connection.")


def _is_local(scope: Scope, headers: Headers) -> bool:
    """A web page can make a browser call loopback, but not hide its own name in doing so."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if origin is not None and origin.partition("://")[2] != host:
        return False
    client, server = (address_of((scope.get(end) or ("",))[0]) for end in ("client", "server"))
    if client is not None and not client.is_loopback:
        return False
    return server is None or is_loopback(re.sub(r":\d+$", "", host))
