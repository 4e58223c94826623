"""The HTTP application: its guards, and its routes."""

import asyncio
from contextlib import suppress

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware.cors import CORSMiddleware

from jaxserve.engine.messages import GetMetrics, GetStatus
from jaxserve.errors import EngineStoppedError
from jaxserve.requests.sampling_params import MAX_TOKEN_LIST
from jaxserve.server.api.admin import adapter_routes, development_routes, profiler_routes
from jaxserve.server.api.chat_completions import chat_routes
from jaxserve.server.api.completions import MAX_PROMPT_TOKENS, MAX_SEQUENCES, completion_routes
from jaxserve.server.api.messages import message_routes
from jaxserve.server.api.pooling import pooling_routes
from jaxserve.server.api.responses import response_routes
from jaxserve.server.api.tokenize import MAX_TOKENS, tokenizer_routes
from jaxserve.server.encoding import json_response
from jaxserve.server.errors import UnknownModelError, handle_errors
from jaxserve.server.metrics import render_metrics
from jaxserve.server.middleware.access import RefuseOtherOrigins, RequireKey
from jaxserve.server.middleware.body_limits import MAX_BODY_BYTES, MAX_PARTS, BodyLimits
from jaxserve.server.options import ServerOptions
from jaxserve.server.served_model import ServedModel
from jaxserve.utils.checks import brief
from jaxserve.version import VERSION

_HEALTH_SECONDS = 5


def guard(app: FastAPI, options: ServerOptions, max_values: int = MAX_BODY_BYTES) -> FastAPI:
    handle_errors(app)
    app.add_middleware(BodyLimits, max_values=max_values)
    if options.api_keys:
        app.add_middleware(RequireKey, keys=options.api_keys)
    else:
        app.add_middleware(RefuseOtherOrigins, allowed=options.allowed_origins)
    if origins := options.allowed_origins:  # Outermost, since a browser's preflight has no key.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def create_app(model: ServedModel) -> FastAPI:
    options, prompt_ids = model.options, MAX_SEQUENCES * model.limits.max_model_len
    most_ids = max(min(prompt_ids, MAX_PROMPT_TOKENS), MAX_TOKENS) + 2 * MAX_TOKEN_LIST + MAX_PARTS
    app = guard(FastAPI(title="jaxserve", version=VERSION), options, most_ids)
    app.include_router(pooling_routes(model))
    app.include_router(completion_routes(model))
    app.include_router(chat_routes(model))
    app.include_router(response_routes(model))
    app.include_router(message_routes(model))
    app.include_router(tokenizer_routes(model))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": await model.cards()})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        for card in await model.cards():
            if card["id"] == name:
                return json_response(card)
        raise UnknownModelError("model", f"{brief(name)} does not exist: see /v1/models")

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def check_health() -> Response:
        with suppress(TimeoutError, EngineStoppedError):  # A frozen core can't say that it is.
            await asyncio.wait_for(model.client.call_async(GetStatus()), _HEALTH_SECONDS)
            if not model.client.stopped.done():
                return Response()
        return Response(status_code=503)

    @app.get("/metrics")
    async def read_metrics() -> Response:
        metrics, refused = await model.client.call_async(GetMetrics()), model.capacity.load.refused
        page = render_metrics(metrics, model.inputs.info, model.name, options.replica, refused)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    @app.get("/load")
    async def read_load() -> Response:
        return json_response({"server_load": model.capacity.load.requests})

    @app.get("/version")
    async def read_version() -> Response:
        return json_response({"version": VERSION})

    if options.has_adapter_routes:
        app.include_router(adapter_routes(model))
    if options.profile_dir:
        app.include_router(profiler_routes(model, options.profile_dir))
    if options.has_dev_routes:
        app.include_router(development_routes(model))
    return app
