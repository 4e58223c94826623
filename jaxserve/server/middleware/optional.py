"""The middleware that flags ask for. Without its flag, none is in a request's way."""

from fastapi import FastAPI

from jaxserve.server.middleware.access_log import AccessLog
from jaxserve.server.middleware.root_path import StripRootPath
from jaxserve.server.options import ServerOptions
from jaxserve.server.spans import NoteTraceHeaders


def with_optional_middleware(app: FastAPI, options: ServerOptions) -> FastAPI:
    """It goes outside the app's guards, so a request that they refuse is logged too."""
    if options.otlp_traces_endpoint:
        app.add_middleware(NoteTraceHeaders)
    if options.logs_access:
        app.add_middleware(AccessLog, quiet_paths=options.unlogged_paths)
    if options.root_path:
        app.add_middleware(StripRootPath, prefix=options.root_path)
    return app
