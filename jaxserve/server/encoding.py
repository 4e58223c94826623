"""JSON as the server writes it."""

import json
from array import array
from collections.abc import Callable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

Json = dict[str, Any]
_PIECE = 2**20


def _expand(part: Callable[[], Any] | array) -> Any:
    """A function stands for what it gives. A large reply is then built a part at a time, and other
    threads run between the parts."""
    return part.tolist() if isinstance(part, array) else part()


# ASCII only: some clients split an event stream's lines at U+0085 and U+2028 too.
to_json = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=_expand
).encode


def named_event(body: Json) -> str:
    """A server-sent event that is named after its `type`."""
    return f"event: {body['type']}\ndata: {to_json(body)}\n\n"


def json_response(body: Json, status: int = 200) -> Response:
    text = to_json(body)
    if len(text) > _PIECE:
        return _InPieces(text, status)
    return Response(text, status, media_type="application/json")


class _InPieces(Response):
    """A large body, which is never copied whole."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(None, status, {"Content-Length": str(len(text))}, "application/json")
        self._text = text

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        opening = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **opening})
        for start in range(0, len(self._text), _PIECE):
            piece = self._text[start : start + _PIECE].encode()
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
