"""Refuses a body that is too large or too deep, before it is parsed."""

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES, MAX_NESTING = 32 * 2**20, 128

_NOT_SYNTAX = bytes({*range(256)} - {*b'"[]{}'})


class BodyLimits:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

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
            if _is_too_deep(whole):
                raise HTTPException(400, f"the body nests deeper than {MAX_NESTING} levels")
            return {"type": "http.request", "body": whole}

        await self._app(scope, checked_receive, send)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES} bytes")


def _is_too_deep(body: bytes) -> bool:
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_SYNTAX), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    return bool(np.cumsum(steps, dtype=np.int32).max(initial=0) > MAX_NESTING)
