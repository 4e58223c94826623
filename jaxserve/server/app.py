"""The routes."""

import asyncio

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware.cors import CORSMiddleware

from jaxserve.requests.sampling_params import MAX_TOKEN_LIST
from jaxserve.server.adapters import adapter_routes
from jaxserve.server.api_key import RequireKey
from jaxserve.server.body_limits import MAX_BODY_BYTES, MAX_PARTS, BodyLimits, ParsingAside
from jaxserve.server.chat import ChatExchange
from jaxserve.server.completions import MAX_PROMPT_TOKENS, MAX_SEQUENCES, CompletionExchange
from jaxserve.server.encoding import json_response
from jaxserve.server.errors import handle_errors
from jaxserve.server.generation import generate
from jaxserve.server.options import ServerOptions
from jaxserve.server.origins import RefuseOtherOrigins
from jaxserve.server.profiler import profiler_routes
from jaxserve.server.schemas import ChatRequest, CompletionRequest
from jaxserve.server.served_model import ServedModel
from jaxserve.server.tokenizing import MAX_TOKENS, tokenizer_routes
from jaxserve.version import VERSION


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
    app.router.route_class = ParsingAside

    @app.post("/v1/completions")
    async def complete(request: CompletionRequest, http: Request) -> Response:
        return await generate(CompletionExchange, model, request, http)

    @app.post("/v1/chat/completions")
    async def chat(request: ChatRequest, http: Request) -> Response:
        return await generate(ChatExchange, model, request, http)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": model.cards()})

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def check_health() -> Response:
        return Response(status_code=503 if model.loop.stopped.done() else 200)

    @app.get("/metrics")
    async def read_metrics() -> Response:
        return Response(model.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/load")
    async def read_load() -> Response:
        return json_response({"server_load": model.capacity.num_requests})

    @app.get("/version")
    async def read_version() -> Response:
        return json_response({"version": VERSION})

    app.include_router(tokenizer_routes(model))
    if options.has_adapter_routes:
        app.include_router(adapter_routes(model))
    if options.profile_dir:
        app.include_router(profiler_routes(options.profile_dir))
    if options.has_dev_routes:

        @app.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            done = model.loop.call(lambda engine: engine.scheduler.reset_prefix_cache())
            return json_response({"success": await asyncio.wrap_future(done)})

    return app
