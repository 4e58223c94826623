"""`--root-path`: a proxy serves us under a prefix, which it may or may not strip."""

from starlette.types import ASGIApp, Receive, Scope, Send


class StripRootPath:
    """The guards and the routes then see one path for both spellings."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            if path.startswith(f"{self._prefix}/"):
                path = path.removeprefix(self._prefix)
            scope = {**scope, "path": path, "root_path": self._prefix}  # /docs links by it.
        await self._app(scope, receive, send)
