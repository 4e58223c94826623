"""/v1/load_lora_adapter and /v1/unload_lora_adapter"""

import asyncio

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from jaxserve.server.errors import UnknownModelError
from jaxserve.server.schemas import LoadAdapterRequest, UnloadAdapterRequest
from jaxserve.server.served_model import ServedModel
from jaxserve.utils.checks import brief


def adapter_routes(model: ServedModel) -> APIRouter:
    """Requests that are open keep the adapter that they started with."""
    router, turn = APIRouter(prefix="/v1"), asyncio.Lock()

    @router.post("/load_lora_adapter")
    async def load_adapter(request: LoadAdapterRequest) -> Response:
        name, path = request.lora_name, request.lora_path
        async with turn:
            await asyncio.to_thread(model.load_adapter, name, path, request.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @router.post("/unload_lora_adapter")
    async def unload_adapter(request: UnloadAdapterRequest) -> Response:
        name = request.lora_name
        if not model.inputs.adapters.named.pop(name, None):
            raise UnknownModelError("lora_name", f"{brief(name)} is not loaded")
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router
