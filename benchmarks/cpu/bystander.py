"""What each of the largest legal requests costs the server, and a stream that runs beside it."""

import asyncio
import json
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple

import aiohttp
import psutil
import typer

from benchmarks.cpu import servers
from benchmarks.cpu.large_requests import CASES, VOCABULARY, WINDOW, Large

_MOST_PAUSE, _MOST_MB, _MOST_AFTERMATH = 0.5, 300, 5
_TINY_MODEL = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": WINDOW,
}
# The pool is small, so that its pages don't count as growth when they are first touched.
_FLAGS = "--load-format dummy --disable-log-stats --kv-cache-memory-bytes 16M --tokenizer"


class Cost(NamedTuple):
    status: int | None
    """None if the sender left first."""
    seconds: float
    pause: float
    megabytes: float
    aftermath: float
    """Seconds from the sender's end until the server has only the bystander."""


def main(
    only: Annotated[list[str] | None, typer.Argument()] = None,
    patience: float = 10,
    scale: float = 1,
) -> None:
    """Each case has a server of its own. Its sender leaves after `patience` seconds."""
    misses = 0
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(_TINY_MODEL))
        print(f"{'Request':34} Status Seconds  Pause     MB  Aftermath")
        for name in only or CASES:
            large = CASES[name](scale)
            with servers.jaxserve(folder, *_FLAGS.split(), servers.SMALL_MODEL) as server:
                cost = asyncio.run(measure(server, large, patience))
            is_miss = (
                cost.status not in ((400,) if large.is_refused else (200, None))
                or cost.pause >= _MOST_PAUSE
                or cost.megabytes >= _MOST_MB
                or cost.aftermath >= _MOST_AFTERMATH
            )
            misses += is_miss
            row = "{:34} {!s:>6} {:7.2f} {:6.2f} {:6.0f} {:10.2f}".format(name, *cost)
            print(row, "MISS" * is_miss, flush=True)
    if misses:
        raise typer.Exit(1)


async def measure(server: servers.Server, large: Large, patience: float) -> Cost:
    """Growth adds up the peaks of the server's processes, which needn't come at one moment."""
    processes, body = server.processes, json.dumps(large.body, separators=(",", ":")).encode()
    headers, no_limit = {"Content-Type": "application/json"}, aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(server.url, headers=headers, timeout=no_limit) as session:
        times: list[float] = []
        bystander = asyncio.create_task(_stream(session, times))
        await asyncio.sleep(0.5)
        usual_threads = {thread.id for process in processes for thread in process.threads()}
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets its peak.
        before, start, status = server.resident_bytes, time.monotonic(), None
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(patience),
                session.post(large.route, data=_pieces(body)) as r,
            ):
                async for piece in r.content.iter_any():
                    if r.status != 200 and not large.is_refused:
                        print(piece[:300].decode())
                status = r.status
        end = time.monotonic()
        while await _is_busy(session, processes, usual_threads):
            pass
        quiet = time.monotonic()
        if bystander.done():
            bystander.result()
        bystander.cancel()
    edges = [start, *(at for at in times if at > start), quiet]
    pause = max(later - earlier for earlier, later in pairwise(edges))
    growth = (sum(_peak_bytes(process.pid) for process in processes) - before) / 1e6
    return Cost(status, end - start, pause, growth, quiet - end)


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), 2**18):
        yield body[start : start + 2**18]


async def _stream(session: aiohttp.ClientSession, times: list[float]) -> None:
    body = {"prompt": [7], "max_tokens": WINDOW - 1, "ignore_eos": True, "stream": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for _ in response.content.iter_any():
            times.append(time.monotonic())
    raise RuntimeError("the bystander's stream ended too soon")


async def _is_busy(
    session: aiohttp.ClientSession, processes: list[psutil.Process], usual_threads: set[int]
) -> bool:
    """With another request, or in a thread or a process that was started for one."""

    def helpers_seconds() -> float:
        threads = (thread for process in processes for thread in process.threads())
        helpers = (thread for thread in threads if thread.id not in usual_threads)
        return sum(thread.user_time + thread.system_time for thread in helpers)

    before = helpers_seconds()
    await asyncio.sleep(0.1)
    async with session.get("/load") as response:
        load = (await response.json())["server_load"]
    has_children = len(processes[0].children(recursive=True)) >= len(processes)
    return load > 1 or has_children or helpers_seconds() > before + 0.02


def _peak_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


if __name__ == "__main__":
    typer.run(main)
