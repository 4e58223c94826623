"""The routes."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from jaxserve.server.chat import ChatExchange
from jaxserve.server.completions import CompletionExchange
from jaxserve.server.encoding import json_response
from jaxserve.server.errors import handle_errors
from jaxserve.server.generation import generate
from jaxserve.server.metrics import Metrics
from jaxserve.server.profiler import profiler_routes
from jaxserve.server.schemas import ChatRequest, CompletionRequest
from jaxserve.server.served_model import ServedModel


def create_app(model: ServedModel, profile_dir: Path | None = None) -> FastAPI:
    app = FastAPI(title="jaxserve")
    handle_errors(app)
    metrics = Metrics(model.name, model.limits)
    model.loop.observer = metrics.observe
    if profile_dir:
        app.include_router(profiler_routes(profile_dir))

    @app.post("/v1/completions")
    async def complete(request: CompletionRequest, http: Request) -> Response:
        return await generate(CompletionExchange, model, request, http)

    @app.post("/v1/chat/completions")
    async def chat(request: ChatRequest, http: Request) -> Response:
        return await generate(ChatExchange, model, request, http)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model.card()]})

    @app.get("/health")
    async def check_health() -> Response:
        return Response(status_code=503 if model.loop.stopped.done() else 200)

    @app.get("/metrics")
    async def read_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app
