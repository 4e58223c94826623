"""Keeps sockets from running out: silent ones time out, and give way to those with a request."""

import asyncio
import logging
import resource
import time
from typing import Any

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jaxserve.server.encoding import to_json
from jaxserve.server.errors import error_body

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 20
"""For which a new connection, or one in the middle of a request, may send nothing."""
_OTHER_FILES = 192  # The process's own, and connections that are being refused.
_MOST_REFUSING = 96
_LOG_SECONDS = 60
_BODY = to_json(error_body(HTTPException(503, "the server has too many connections")))
_REFUSAL = (
    "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    f"Content-Type: application/json\r\nContent-Length: {len(_BODY)}\r\n\r\n{_BODY}"
).encode()


class Sockets:
    """One server's."""

    def __init__(self) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.most = max(files - _OTHER_FILES, files // 2) if files > 0 else 2**20
        self.idle: dict[Connection, None] = {}
        """Those that are waiting for a request, the longest first."""
        self.refusing: dict[Connection, None] = {}
        self._next_log = 0.0

    def connection(self, **arguments: Any) -> "Connection":
        return Connection(self, **arguments)

    def make_room(self, num_open: int) -> None:
        if num_open - len(self.refusing) <= self.most:
            return
        next(iter(self.idle)).refuse()
        if len(self.refusing) > _MOST_REFUSING:
            next(iter(self.refusing)).close()
        if time.monotonic() > self._next_log:
            self._next_log = time.monotonic() + _LOG_SECONDS
            logger.warning("Refusing connections beyond %d: raise `ulimit -n`", self.most)


class Connection(HttpToolsProtocol):
    def __init__(self, sockets: Sockets, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._sockets = sockets
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._sockets.idle[self] = None
        self._close_after(SILENCE_SECONDS)
        self._sockets.make_room(len(self.connections))

    def data_received(self, data: bytes) -> None:
        if self in self._sockets.refusing:
            return self.close()
        if self in self._sockets.idle:
            self._sockets.idle[self] = self._sockets.idle.pop(self)
            self._close_after(SILENCE_SECONDS)
        super().data_received(data)

    def on_message_complete(self) -> None:
        if not (self.cycle and self.cycle.response_complete):  # As after a 401 or a 413.
            self._sockets.idle.pop(self, None)
        self._close_after(None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._sockets.idle[self] = None
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def refuse(self) -> None:
        """It stays open until the request comes. Closed sooner, the client would see a reset."""
        del self._sockets.idle[self]
        self._sockets.refusing[self] = None
        self._close_after(1)
        if not self.transport.is_closing():
            self.transport.write(_REFUSAL)

    def close(self) -> None:
        self._forget()
        self.connections.discard(self)
        self.transport.close()

    def _forget(self) -> None:
        self._sockets.idle.pop(self, None)
        self._sockets.refusing.pop(self, None)
        self._close_after(None)

    def _close_after(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self.loop.call_later(seconds, self.close)
