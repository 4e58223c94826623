"""Who is let in: those with a key, or without keys everyone but web pages."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection, Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.server.encoding import json_response
from jaxserve.server.errors import error_response, is_anthropic
from jaxserve.utils.checks import brief

_OPEN_PATHS = ("/health", "/metrics")


class RequireKey:
    """Compares digests, so that the time taken shows neither a key's length nor its letters."""

    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS
        if is_open or self._has_key(Headers(scope=scope)):
            return await self._app(scope, receive, send)
        if is_anthropic(scope):
            refusal = error_response(HTTPException(401, "x-api-key holds no valid key"), scope)
        else:
            refusal = json_response({"error": "Unauthorized"}, 401)
        refusal.headers["WWW-Authenticate"] = "Bearer"
        await refusal(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._is_known(key):
            return True
        return "x-api-key" in headers and self._is_known(headers["x-api-key"])

    def _is_known(self, key: str) -> bool:
        digest = hashlib.sha256(key.encode("latin-1")).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        return any(matches)


class RefuseOtherOrigins:
    """CORS doesn't stop a page whose own name now points here. Proxies may set any `Host`."""

    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        self._app, self._allowed = app, allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = None if scope["type"] == "lifespan" else Headers(scope=scope).get("Origin")
        if origin is None or origin in self._allowed or "*" in self._allowed or _is_local(origin):
            return await self._app(scope, receive, send)
        problem = f"the origin {brief(origin)} needs --allowed-origins, or the server an --api-key"
        await error_response(HTTPException(403, problem), scope)(scope, receive, send)


def _is_local(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        return f".{host}".endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
