"""The routes that change a running server. Each group is there only if the operator asks for it."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse

from jaxserve.engine import messages
from jaxserve.server.api.schemas import Schema, Text
from jaxserve.server.encoding import json_response
from jaxserve.server.errors import UnknownModelError
from jaxserve.server.served_model import ServedModel
from jaxserve.utils.checks import brief


class UnloadAdapterRequest(Schema):
    lora_name: Text


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: Text
    load_inplace: bool = False


def adapter_routes(model: ServedModel) -> APIRouter:
    """Requests that are open keep the adapter that they started with."""
    router = APIRouter(prefix="/v1")

    @router.post("/load_lora_adapter")
    async def load_adapter(body: LoadAdapterRequest) -> Response:
        name = body.lora_name
        model.options.check_adapter_name(name, model.root)
        await model.client.call_async(messages.LoadAdapter(name, body.lora_path, body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @router.post("/unload_lora_adapter")
    async def unload_adapter(body: UnloadAdapterRequest) -> Response:
        name = body.lora_name
        if not await model.client.call_async(messages.UnloadAdapter(name)):
            raise UnknownModelError("lora_name", f"{brief(name)} is not loaded")
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router


def profiler_routes(model: ServedModel, folder: Path) -> APIRouter:
    router = APIRouter()

    @router.post("/start_profile")
    async def start_profile() -> Response:
        if not await model.client.call_async(messages.StartProfile(folder)):
            raise HTTPException(409, "a profile is being recorded already")
        return Response()

    @router.post("/stop_profile")
    async def stop_profile() -> Response:
        if not await model.client.call_async(messages.StopProfile()):
            raise HTTPException(409, "no profile is being recorded")
        return Response()

    return router


def development_routes(model: ServedModel) -> APIRouter:
    router = APIRouter()

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        is_done = await model.client.call_async(messages.ResetPrefixCache())
        return json_response({"success": is_done})

    return router
