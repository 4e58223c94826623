"""`--enable-access-log`: a line for each HTTP request, once its reply has ended."""

import json
import logging
import time
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

_MOST_CHARACTERS = 256


class AccessLog:
    """The query and the headers are left out, since they may hold a key."""

    def __init__(self, app: ASGIApp, quiet_paths: Collection[str]) -> None:
        self._app, self._quiet_paths = app, quiet_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._quiet_paths:
            return await self._app(scope, receive, send)
        start, status, size = time.monotonic(), 500, 0

        async def note_and_send(message: Message) -> None:
            nonlocal status, size
            status = message.get("status", status)
            size += len(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receive, note_and_send)
        finally:
            fields = {
                # A proxy's X-Forwarded-For may have put any text here.
                "client": scope["client"][0][:_MOST_CHARACTERS] if scope.get("client") else None,
                "method": scope["method"],
                "path": scope["path"][:_MOST_CHARACTERS],
                "status": status,
                "bytes": size,
                "seconds": round(time.monotonic() - start, 6),
            }
            logger.info("HTTP %s", json.dumps(fields))  # In ASCII, so no line can be forged.
