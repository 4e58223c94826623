"""The routes that change a running server. Each group is there only if the operator asks for it."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from jaxserve.engine import messages
from jaxserve.errors import InputFileError, RequestError, StartupError
from jaxserve.server.api.schemas import Schema, Text
from jaxserve.server.encoding import json_response
from jaxserve.server.errors import UnknownModelError
from jaxserve.server.served_model import ServedModel
from jaxserve.utils.checks import brief

T = TypeVar("T")


class WorkerCall(Schema):
    method: Literal["reload_weights"]
    args: list[Any] = Field(default_factory=list)
    kwargs: dict[str, Text | None] = Field(default_factory=dict)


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

    @router.post("/collective_rpc")
    async def reload_weights(body: WorkerCall) -> Response:
        if body.args or body.kwargs.keys() - {"weights_path"}:
            raise RequestError("kwargs", "may hold only weights_path, and args nothing")
        if (path := body.kwargs.get("weights_path")) is not None:
            version = await model.client.call_async(messages.LoadCheckpoint(path))
            return json_response({"weight_version": version})
        if not await _read_from_disk(model, messages.ReloadWeights()):
            raise HTTPException(409, "reload_weights needs a weights_path, or a sleeping engine")
        return Response()

    if model.options.has_sleep_routes:
        router.include_router(_sleep_routes(model))
    return router


def _sleep_routes(model: ServedModel) -> APIRouter:
    """Requests that arrive while the engine sleeps wait in the queue."""
    router = APIRouter()

    @router.post("/sleep")
    async def sleep(
        level: Annotated[int, Query(ge=0, le=2)] = 1, mode: Literal["wait", "abort"] = "wait"
    ) -> Response:
        await model.client.call_async(messages.Sleep(level, aborts=mode == "abort"))
        return Response()

    @router.post("/wake_up")
    async def wake_up(
        tags: Annotated[list[Literal["weights", "kv_cache"]] | None, Query()] = None,
    ) -> Response:
        if await model.client.call_async(messages.IsAsleep()):
            only_weights = bool(tags and "kv_cache" not in tags)
            await _read_from_disk(model, messages.WakeUp(reloads=True, only_weights=only_weights))
        return Response()

    @router.get("/is_sleeping")
    async def read_sleep_state() -> Response:
        status = await model.client.call_async(messages.GetStatus())
        return json_response({"is_sleeping": status.sleep_level is not None})

    return router


async def _read_from_disk(model: ServedModel, call: messages.Call[T]) -> T:
    try:
        return await model.client.call_async(call)
    except (StartupError, InputFileError) as error:
        problem = f"the weights can't be read, so the engine is still asleep: {error}"
        raise HTTPException(500, problem) from error
