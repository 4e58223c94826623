"""Keeps web pages from a server that has no key."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.server.encoding import json_response
from jaxserve.server.errors import error_body
from jaxserve.utils.checks import brief


class RefuseOtherOrigins:
    """CORS doesn't stop a page whose own name now points here. Proxies may set any `Host`."""

    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        self._app, self._allowed = app, allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = None if scope["type"] == "lifespan" else Headers(scope=scope).get("Origin")
        if origin is None or origin in self._allowed or "*" in self._allowed or _is_local(origin):
            return await self._app(scope, receive, send)
        problem = f"the origin {brief(origin)} needs --allowed-origins, or the server an --api-key"
        await json_response(error_body(HTTPException(403, problem)), 403)(scope, receive, send)


def _is_local(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        return f".{host}".endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
