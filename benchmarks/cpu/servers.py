"""Starts servers on loopback, and measures them through `jaxserve.bench`."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cpu.ceilings import CORES
from jaxserve.bench.exchange import Reply, Target
from jaxserve.bench.load import run_load
from jaxserve.bench.synthetic import Synthesizer
from jaxserve.bench.workload import BenchRequest
from jaxserve.models.files import SMALL_FILES, locate
from jaxserve.text.tokenizer import Tokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def prompt_maker(model: str) -> Synthesizer:
    return Synthesizer(Tokenizer(locate(model, SMALL_FILES)), seed=0, text_seed=None)


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    pid: int
    seconds_to_ready: float
    read_log: Callable[[], str]

    @property
    def processes(self) -> list[psutil.Process]:
        """Its own, and its children."""
        own = psutil.Process(self.pid)
        return [own, *own.children(recursive=True)]

    @property
    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self.processes)

    def send(
        self,
        requests: Sequence[BenchRequest],
        arrivals: Sequence[float] | None = None,
        users: int | None = None,
        **fields: Any,
    ) -> list[Reply]:
        body = {"temperature": 0, "ignore_eos": True} | fields
        target = Target(
            base_url=self.url,
            endpoint="/v1/completions",
            is_chat=False,
            model=self.model,
            body=body,
        )
        arrivals = arrivals or [0] * len(requests)
        load = run_load(target, requests, arrivals, max_concurrency=users, shows_progress=False)
        replies = asyncio.run(load).replies
        for request, reply in zip(requests, replies, strict=True):
            if reply.error or (reply.prompt_len, reply.output_len) != request[1:3]:
                raise RuntimeError(f"{self.url} didn't do the work asked of it: {reply}")
        return replies

    def decode_rate(self, requests: Sequence[BenchRequest], **fields: Any) -> float:
        """Tokens a second, over the time in which every request is decoding."""
        replies = self.send(requests, **fields)
        start = max(reply.chunk_times[0] for reply in replies)
        end = min(reply.chunk_times[-1] for reply in replies)
        if end <= start:
            raise RuntimeError("the requests never all decoded at once")
        tokens = sum(
            sum(start < time <= end for time in reply.chunk_times)
            * request.output_len
            / len(reply.chunk_times)
            for request, reply in zip(requests, replies, strict=True)
        )
        return tokens / (end - start)

    def first_token_seconds(self, request: BenchRequest) -> float:
        [reply] = self.send([request])
        return reply.chunk_times[0] - reply.start


@contextmanager
def jaxserve(model: str, *flags: str, checkout: Path | None = None) -> Iterator[Server]:
    """By default, this checkout's."""
    command = sys.executable, "-m", "jaxserve", "serve", model, *flags
    with _running(model, *command, folder=checkout) as server:
        yield server


@contextmanager
def llama_cpp(model: str, binary: Path, gguf: Path, slots: int, context: int) -> Iterator[Server]:
    """`context` is each slot's. A side cache of old prompts would only cost it time here."""
    sizes = ["--parallel", str(slots), "--ctx-size", str(slots * context), "--cache-ram", "0"]
    with _running(model, binary, "--model", gguf, "--threads", str(CORES), *sizes) as server:
        yield server


@contextmanager
def _running(model: str, *command: str | Path, folder: Path | None = None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, *address], cwd=folder, stdout=log, stderr=log) as process,
    ):
        read_log = Path(log.name).read_text
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} exited: {read_log()[-2000:]}")
                time.sleep(0.1)
            yield Server(url, model, process.pid, time.perf_counter() - start, read_log)
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False
