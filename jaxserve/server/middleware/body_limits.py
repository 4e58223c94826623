"""Refuses a body that is too large, too deep or of too many values, before it is parsed."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES, MAX_NESTING = 32 * 2**20, 128
MAX_PARTS = 2**19
"""Strings, lists and objects, which take many times their bytes once they are parsed."""

_LARGE_BYTES = 2**17  # A smaller body is parsed in a few milliseconds.
_PIECE_BYTES = 2**20
_NOT_SYNTAX = bytes({*range(256)} - {*b'"[]{},'})


class BodyLimits:
    def __init__(self, app: ASGIApp, max_values: int = MAX_BODY_BYTES) -> None:
        self._app, self._max_values = app, max_values

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        body = bytearray()
        is_read = False

        async def checked_receive() -> Message:
            nonlocal is_read
            if is_read:
                return await receive()
            _check_size(int(Headers(scope=scope).get("Content-Length", 0)))
            while not is_read:
                if (message := await receive())["type"] != "http.request":
                    return message
                body.extend(message.get("body", b""))
                _check_size(len(body))
                is_read = not message.get("more_body")
            whole = bytes(body)
            body.clear()
            if len(whole) > _LARGE_BYTES:
                await asyncio.to_thread(self._check_shape, whole)
            elif whole.count(b"[") + whole.count(b"{") > MAX_NESTING:
                self._check_shape(whole)
            return {"type": "http.request", "body": whole}

        await self._app(scope, checked_receive, send)

    def _check_shape(self, body: bytes) -> None:
        syntax = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_SYNTAX)
        depth = quotes = containers = commas = 0
        for start in range(0, len(syntax), _PIECE_BYTES):
            marks = np.frombuffer(syntax[start : start + _PIECE_BYTES], np.uint8)
            is_quote = marks == ord('"')
            marks = marks[~is_quote & (np.logical_xor.accumulate(is_quote) == quotes % 2)]
            opens, is_comma = (marks == ord("[")) | (marks == ord("{")), marks == ord(",")
            depths = depth + np.cumsum(np.where(opens[~is_comma], 1, -1))
            if depths.max(initial=0) > MAX_NESTING:
                raise HTTPException(400, f"the body nests deeper than {MAX_NESTING} levels")
            depth = depths[-1] if len(depths) else depth
            quotes += int(is_quote.sum())
            containers += int(opens.sum())
            commas += int(is_comma.sum())
        if quotes // 2 + containers > MAX_PARTS:
            raise HTTPException(400, f"the body has over {MAX_PARTS} strings, lists and objects")
        if commas > self._max_values:
            raise HTTPException(400, f"the body has over {self._max_values} values")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES} bytes")


class ParsingAside(APIRoute):
    """A route whose large bodies are parsed on a thread."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_aside(request: Request) -> Response:
            return await handle(_Request(request.scope, request.receive))

        return handle_aside


class _Request(Request):
    async def json(self) -> Any:
        body = await self.body()
        return (
            await asyncio.to_thread(_parse, body) if len(body) > _LARGE_BYTES else json.loads(body)
        )


def _parse(body: bytes) -> Any:
    """Each call of a Python function lets other threads run. A token id is also made only once."""
    seen: dict[str, int] = {}

    def integer(text: str) -> int:
        if len(seen) < MAX_PARTS:
            return seen.get(text) or seen.setdefault(text, int(text))
        return int(text)

    return json.loads(body, parse_int=integer, parse_float=lambda text: float(text))
