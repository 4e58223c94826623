"""How many tokens a second the host can stream, with a model too small to matter."""

import asyncio
import json
import re
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

import typer

from benchmarks.cpu import servers
from benchmarks.cpu.turns import compare, print_header

_TOKENS = 200
_TINY_MODEL = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 512,
}
_FLAGS = "--load-format dummy --disable-log-stats --max-num-batched-tokens 2048 --tokenizer"
_CHAT = "/v1/chat/completions"
_MESSAGES = [{"role": "user", "content": "a"}]
_WITH_USAGE = {"max_tokens": _TOKENS, "stream_options": {"include_usage": True}}
_TEMPLATE = "{{ messages[0].content }}"  # The model's own spells tokens beyond this vocabulary.


class Route(NamedTuple):
    body: dict
    chunk_mark: bytes
    """Each chunk of text has it once."""
    baseline: str
    """The other checkout's route to compare with. Every API for chat should keep up with one."""


_ROUTES = {
    "/v1/completions": Route(
        {"prompt": [7] * 16, **_WITH_USAGE}, b'"weight_version"', "/v1/completions"
    ),
    _CHAT: Route({"messages": _MESSAGES, **_WITH_USAGE}, b'"weight_version"', _CHAT),
    "/v1/responses": Route({"input": _MESSAGES, "max_output_tokens": _TOKENS}, b'"delta"', _CHAT),
    "/v1/messages": Route({"messages": _MESSAGES, "max_tokens": _TOKENS}, b'"text_delta"', _CHAT),
}


class Streamed(NamedTuple):
    tokens_per_second: float
    tokens_per_chunk: float
    """Above 1 where an API server falls behind, and sends several steps' tokens at once."""


def main(
    against: Annotated[Path, typer.Argument(help="Another checkout of jaxserve.")],
    users: int = 256,
    rounds: int = 5,
) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        Path(folder, "config.json").write_text(json.dumps(_TINY_MODEL))
        flags = *_FLAGS.split(), servers.SMALL_MODEL, "--chat-template", _TEMPLATE
        serve = partial(servers.jaxserve, folder, *flags, "--max-num-seqs", str(users))
        ours, theirs = (running.enter_context(serve(checkout=path)) for path in (None, against))

        def rate(server: servers.Server, route: str) -> float:
            return asyncio.run(stream(server.url, route, users)).tokens_per_second

        print_header("This checkout, tokens/s", "The other")
        for route, (_, _, baseline) in _ROUTES.items():
            sides = (ours, route), (theirs, baseline)
            merged = [asyncio.run(stream(s.url, r, users)).tokens_per_chunk for s, r in sides]
            name = route if route == baseline else f"{route} against {baseline}"
            work = f"{users} streams of {name}, {merged[0]:.1f} and {merged[1]:.1f} tokens a chunk"
            compare(work, partial(rate, ours, route), partial(rate, theirs, baseline), rounds)


async def stream(url: str, route: str, users: int) -> Streamed:
    """The client shares the server's cores, so it parses nothing until the clock has stopped."""
    options = {"temperature": 0, "ignore_eos": True, "stream": True}
    content = json.dumps(_ROUTES[route].body | options)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    address, loop = urlsplit(url), asyncio.get_running_loop()

    async def read_reply() -> bytes:
        transport, reader = await loop.create_connection(_Reader, "127.0.0.1", address.port or 80)
        transport.write((head + content).encode())
        return await reader.reply

    start = time.perf_counter()
    replies = await asyncio.gather(*(read_reply() for _ in range(users)))
    seconds = time.perf_counter() - start
    for reply in replies:
        if not re.search(rb'"(completion|output)_tokens":%d,' % _TOKENS, reply):
            raise RuntimeError(f"{url} didn't do the work asked of it: {reply[-300:]!r}")
    chunks = sum(reply.count(_ROUTES[route].chunk_mark) for reply in replies)
    return Streamed(users * _TOKENS / seconds, users * _TOKENS / chunks)


class _Reader(asyncio.Protocol):
    def __init__(self) -> None:
        self.reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._pieces: list[bytes] = []

    def data_received(self, data: bytes) -> None:
        self._pieces.append(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.reply.set_result(b"".join(self._pieces))


if __name__ == "__main__":
    typer.run(main)
