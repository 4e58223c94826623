"""The one endpoint. It guards, asks every replica what concerns all, and forwards the rest."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from jaxserve.replicas.forwarded_request import ForwardedRequest, sketch
from jaxserve.replicas.forwarding import Forwarded
from jaxserve.replicas.loopback import keep_to_loopback
from jaxserve.server.app import guard
from jaxserve.server.encoding import json_response
from jaxserve.server.middleware.optional import with_optional_middleware
from jaxserve.server.options import ServerOptions
from jaxserve.utils.logs import set_up_logging

_PATIENCE = 5  # Seconds for which a replica may keep /health and /metrics waiting.

_MOST_SKETCHED = 2**22  # Every stream waits while a body is parsed here. A larger one goes by load.


class Ingress:
    def __init__(self, engines: DeploymentHandle, options: ServerOptions) -> None:
        keep_to_loopback()
        if options.logs_access:
            set_up_logging()
        self._engines, self._options = engines, options

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = guard(FastAPI(openapi_url=None), self._options)

        @app.get("/health")
        @app.api_route("/ping", methods=["GET", "POST"])
        async def check_health() -> Response:
            return Response(status_code=200 if await self._ask_all("check_health") else 503)

        @app.get("/metrics")
        async def read_metrics() -> Response:
            pages = await self._ask_all("read", ForwardedRequest("GET", "/metrics", []))
            return Response(_joined(pages), media_type=CONTENT_TYPE_LATEST)

        @app.get("/load")
        async def read_load() -> Response:
            loads = map(
                json.loads, await self._ask_all("read", ForwardedRequest("GET", "/load", []))
            )
            return json_response({"server_load": sum(load["server_load"] for load in loads)})

        if self._options.has_dev_routes:

            @app.post("/reset_prefix_cache")
            async def reset_prefix_cache() -> Response:
                replies = await self._ask_all(
                    "read", ForwardedRequest("POST", "/reset_prefix_cache", [])
                )
                return json_response({"success": all(json.loads(r)["success"] for r in replies)})

            @app.post("/collective_rpc")
            async def refuse_new_weights() -> Response:
                """A replica that Ray restarts would come back with the first weights."""
                raise HTTPException(501, "reload_weights works on one engine, and not on replicas")

        @app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"])
        async def forward(http: Request) -> Response:
            body = await http.body()
            # The origin is checked here, and a replica would take it for a stranger's.
            headers = [header for header in http.headers.raw if header[0] != b"origin"]
            prompt = sketch(body) if len(body) <= _MOST_SKETCHED else ""
            forwarded = ForwardedRequest(
                http.method, "/" + http.path_params["path"], headers, body, prompt
            )
            return Forwarded(self._engines, forwarded)

        return with_optional_middleware(app, self._options)

    async def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """The answers of those that are up."""
        with suppress(TimeoutError, RayError, RayServeException):
            asked = self._engines.broadcast(method, *arguments)
            waiting = asked.results_async(timeout_s=_PATIENCE, return_exceptions=True)
            answers = await asyncio.wait_for(waiting, _PATIENCE + 1)
            return [answer for answer in answers if not isinstance(answer, BaseException)]
        return []


def _joined(pages: Iterable[bytes]) -> bytes:
    """Prometheus wants the samples of a family together."""
    families: dict[str, Metric] = {}
    for page in pages:
        for family in text_string_to_metric_families(page.decode()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
    return generate_latest(SimpleNamespace(collect=families.values))
