"""/start_profile and /stop_profile"""

import asyncio
from contextlib import ExitStack
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

from jaxserve.utils.profiling import profile_into


def profiler_routes(folder: Path) -> APIRouter:
    router, turn = APIRouter(), asyncio.Lock()
    recording: ExitStack | None = None

    @router.post("/start_profile")
    async def start_profile() -> Response:
        nonlocal recording
        async with turn:
            if recording is not None:
                raise HTTPException(409, "a profile is being recorded already")
            started = ExitStack()
            await asyncio.to_thread(started.enter_context, profile_into(folder))
            recording = started
        return Response()

    @router.post("/stop_profile")
    async def stop_profile() -> Response:
        nonlocal recording
        async with turn:
            if recording is None:
                raise HTTPException(409, "no profile is being recorded")
            stopping, recording = recording, None
            await asyncio.to_thread(stopping.close)
        return Response()

    return router
