"""Drives a server with a workload."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.bench.exchange import Reply, Target, exchange
from jaxserve.bench.workload import BenchError, BenchRequest
from jaxserve.utils.progress import progress_bar

logger = logging.getLogger(__name__)

_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=30)


class Run(NamedTuple):
    replies: list[Reply]
    duration: float
    counters: Counter[str]
    """How much the server's counters rose, by name. One with a position is `name/position`."""


async def run_load(
    target: Target,
    requests: Sequence[BenchRequest],
    arrivals: Sequence[float],
    *,
    max_concurrency: int | None = None,
    warmups: Sequence[BenchRequest] = (),
    profile: bool = False,
    shows_progress: bool = True,
) -> Run:
    slots = asyncio.Semaphore(max_concurrency) if max_concurrency else nullcontext()
    async with _session(target) as session:

        async def send(to: Target, request: BenchRequest, done: Callable[[int], None]) -> Reply:
            async with slots:  # A request's clock starts once it has a slot.
                reply = await exchange(session, to, request)
            done(1)
            return reply

        apart = replace(target, cache_salt=target.cache_salt and f"{target.cache_salt}-warmup")
        with progress_bar("Warming up", len(warmups), shows_progress and bool(warmups)) as advance:
            await asyncio.gather(*(send(apart, request, advance) for request in warmups))

        before = await _read_counters(session, target)
        async with _profiling(session, target) if profile else nullcontext():
            with progress_bar("Requests", len(requests), shows_progress) as advance:
                start, sending = time.perf_counter(), []
                for request, arrival in zip(requests, arrivals, strict=True):
                    await asyncio.sleep(start + arrival - time.perf_counter())
                    sending.append(asyncio.create_task(send(target, request, advance)))
                replies = await asyncio.gather(*sending)
                duration = time.perf_counter() - start
        counters = await _read_counters(session, target)
    counters.subtract(before)
    return Run(replies, duration, counters)


async def served_models(target: Target) -> list[dict[str, str]]:
    """Also shows that the server is there. One that lists no models gives an empty list."""
    url = f"{target.base_url}/v1/models"
    try:
        async with (
            _session(target) as session,
            session.get(url, timeout=_QUERY_TIMEOUT) as response,
        ):
            if response.status in (401, 403):
                raise BenchError(f"{url} gave {response.status}: set OPENAI_API_KEY to its key")
            with suppress(ValueError, KeyError, TypeError):
                return list((await response.json(content_type=None))["data"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"can't reach {target.base_url}: {str(error) or 'no answer'}") from error
    return []


def _session(target: Target) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # The default would cap the load at 100.
        timeout=aiohttp.ClientTimeout(total=6 * 3600),
        headers=target.headers,
    )


async def _read_counters(session: aiohttp.ClientSession, target: Target) -> Counter[str]:
    counters: Counter[str] = Counter()
    with suppress(aiohttp.ClientError, TimeoutError, ValueError):  # Not every server has them.
        async with session.get(f"{target.base_url}/metrics", timeout=_QUERY_TIMEOUT) as response:
            text = await response.text() if response.ok else ""
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name.startswith("vllm:") and sample.name.endswith("_total"):
                    name = sample.name.removeprefix("vllm:").removesuffix("_total")
                    position = sample.labels.get("position")
                    counters[f"{name}/{position}" if position else name] += int(sample.value)
    return counters


@asynccontextmanager
async def _profiling(session: aiohttp.ClientSession, target: Target) -> AsyncIterator[None]:
    async def post(route: str) -> None:
        try:
            async with session.post(target.base_url + route) as response:
                if response.status == 404:
                    raise BenchError(f"the server has no {route}: start it with --profile-dir")
                if not response.ok:
                    text = (await response.text())[:300]
                    raise BenchError(f"{route} gave {response.status}: {text!r}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"{route} failed: {str(error) or 'no answer'}") from error

    await post("/start_profile")
    try:
        yield
    finally:
        try:
            await post("/stop_profile")
        except BenchError as error:  # The run's figures are still worth having.
            logger.warning("The profile may be lost: %s", error)
