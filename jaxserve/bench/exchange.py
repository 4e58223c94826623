"""Sends one streamed request to an OpenAI-compatible server, and times its chunks."""

import json
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from jaxserve.bench.workload import BenchRequest


@dataclass(frozen=True, kw_only=True)
class Target:
    base_url: str
    endpoint: str
    is_chat: bool
    model: str
    body: Mapping[str, Any] = field(default_factory=dict)
    """Fields for every request, such as sampling options."""
    headers: Mapping[str, str] = field(default_factory=dict)
    cache_salt: str | None = None

    def payload(self, request: BenchRequest) -> dict[str, Any]:
        payload: dict[str, Any] = {"model": self.model, "stream": True}
        payload["stream_options"] = {"include_usage": True}
        if self.is_chat:
            payload["messages"] = request.messages or [{"role": "user", "content": request.prompt}]
            payload["max_completion_tokens"] = request.output_len
        else:
            payload |= {"prompt": request.prompt, "max_tokens": request.output_len}
        if request.ignores_eos:
            payload["ignore_eos"] = True
        if self.cache_salt:
            payload["cache_salt"] = f"{self.cache_salt}-{request.lap}"
        return {**payload, **self.body}


@dataclass(kw_only=True)
class Reply:
    start: float
    prompt_len: int
    chunk_times: list[float] = field(default_factory=list)
    text: str = ""
    output_len: int | None = None
    cached_tokens: int | None = None
    has_ended: bool = False
    error: str = ""


async def exchange(session: aiohttp.ClientSession, target: Target, request: BenchRequest) -> Reply:
    """A failure is recorded in the reply, never raised."""
    url, payload = target.base_url + target.endpoint, target.payload(request)
    reply = Reply(start=time.perf_counter(), prompt_len=request.prompt_len)
    try:
        async with session.post(url, json=payload) as response:
            if response.status != 200:
                reply.error = f"HTTP {response.status}: {(await response.text())[:300]}"
                return reply
            async for now, data in _events(response):
                if data == b"[DONE]":
                    reply.has_ended = True
                else:
                    _record(reply, json.loads(data), now)
    except (aiohttp.ClientError, TimeoutError, ValueError, TypeError, AttributeError) as error:
        reply.error = f"{type(error).__name__}: {error}"
    if not (reply.chunk_times and reply.has_ended):
        reply.error = reply.error or "the stream ended before its reply did"
    return reply


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    unfinished = b""
    async for received in response.content.iter_any():
        now = time.perf_counter()
        *lines, unfinished = (unfinished + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield now, line[5:].strip()


def _record(reply: Reply, chunk: dict[str, Any], now: float) -> None:
    if error := chunk.get("error"):
        reply.error = f"in the stream: {json.dumps(error)[:300]}"
    if usage := chunk.get("usage"):
        reply.output_len = usage.get("completion_tokens")
        reply.prompt_len = usage.get("prompt_tokens") or reply.prompt_len
        reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if choices := chunk.get("choices"):
        choice = choices[0]
        delta = choice.get("delta") or {}
        reply.text += choice.get("text") or delta.get("content") or ""
        reply.has_ended |= bool(choice.get("finish_reason"))
        # Some servers send the role before the model has run. That is no token.
        is_role_alone = [name for name, value in delta.items() if value] == ["role"]
        if not is_role_alone or choice.get("finish_reason"):
            reply.chunk_times.append(now)
