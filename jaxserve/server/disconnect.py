"""Stops work that nobody is waiting for."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.types import Receive

T = TypeVar("T")


async def unless_client_leaves(work: Awaitable[T], receive: Receive) -> T | None:
    """The work's result. If the client leaves first, the work is cancelled and this is None."""
    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(_client_left(receive))
    try:
        done, _ = await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    return working.result() if working in done else None


async def _client_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
