"""Thousands of mixed requests on a small pool, with hang-ups and malformed ones among them."""

import asyncio
import json
import os
import random
import re
from collections import Counter
from contextlib import suppress
from typing import Any

import aiohttp
import typer

from benchmarks.cpu import servers

_FLAGS = "--num-gpu-blocks-override 20 --max-model-len 256 --max-num-seqs 32 --disable-log-stats"
_TOPICS = ["rivers", "the moon and its many craters", "tea", "a long walk in the rain " * 3]
_TOOL = {"type": "function", "function": {"name": "now"}}
_OPTIONS: list[dict[str, Any]] = [
    {},
    {"temperature": 1, "top_p": 0.9, "n": 2},
    {"temperature": 1, "frequency_penalty": 1, "stop": ["e "]},
    {"structured_outputs": {"regex": "[0-9]{4}"}},
    {"response_format": {"type": "json_object"}},
    {"bad_words": ["the"], "min_tokens": 2},
]
_MALFORMED = [
    b"{",
    b"[" * 1000,
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "max_tokens": 9999}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
]

Case = tuple[str, dict[str, Any]]


def main(model: str = servers.SMALL_MODEL, requests: int = 5000, connections: int = 200) -> None:
    """A reply is right if it equals the one that the same request got alone."""
    os.environ["JAX_LOG_COMPILES"] = "1"
    with servers.jaxserve(model, *_FLAGS.split()) as server:
        compiled = server.read_log().count("Compiling jit")
        outcomes = asyncio.run(soak(server, requests, connections))
        outcomes["compiled after ready"] = server.read_log().count("Compiling jit") - compiled
    print(*(f"{name}: {count:g}" for name, count in outcomes.items()), sep="\n")
    if not compiled or any(outcomes[name] for name in ("wrong", "KV use", "compiled after ready")):
        raise typer.Exit(1)


async def soak(server: servers.Server, requests: int, connections: int) -> Counter[str]:
    rng, cases, outcomes = random.Random(0), good_cases(), Counter(wrong=0)
    connector, no_limit = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    headers = {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(
        server.url, connector=connector, timeout=no_limit, headers=headers
    ) as session:
        expected = [(case, await answer(session, case, streams=False)) for case in cases]

        async def send_one() -> str:
            (case, reply), streams, kind = rng.choice(expected), rng.random() < 0.5, rng.random()
            if kind < 0.1:
                async with session.post("/v1/completions", data=rng.choice(_MALFORMED)) as response:
                    return "refused" if response.status == 400 else "wrong"
            if kind < 0.2:
                await hang_up(session, case, streams, rng)
                return "hung up"
            return "right" if await answer(session, case, streams) == reply else "wrong"

        async def connection() -> None:
            for _ in turns:
                outcomes[await send_one()] += 1

        for fifth in range(1, 6):
            turns = iter(range(requests // 5))
            await asyncio.gather(*(connection() for _ in range(connections)))
            memory = server.resident_bytes / 2**20
            print(f"After {fifth * requests // 5} requests: {memory:.0f} MiB", flush=True)

        await asyncio.sleep(2)
        async with session.get("/metrics") as response:
            values = dict(re.findall(r"^vllm:(\w+)\{.*\} (\S+)$", await response.text(), re.M))
    outcomes["preemptions"] = int(float(values["num_preemptions_total"]))
    outcomes["KV use"] = float(values["kv_cache_usage_perc"]) > 0
    return outcomes


def good_cases() -> list[Case]:
    cases = []
    for seed, topic in enumerate(_TOPICS):
        text, plain = f"Tell me about {topic}.", {"temperature": 0, "seed": seed, "max_tokens": 6}
        chat = plain | {"messages": [{"role": "user", "content": text}]}
        for options in _OPTIONS:
            cases.append(("/v1/completions", plain | {"prompt": text, "logprobs": 2} | options))
            cases.append(("/v1/chat/completions", chat | options))
        cases.append(("/v1/chat/completions", chat | {"tools": [_TOOL], "tool_choice": _TOOL}))
    return cases


async def answer(session: aiohttp.ClientSession, case: Case, streams: bool) -> dict[Any, Any]:
    """Each choice's text, ids and finish reason, joined over its chunks."""
    route, body = case
    body = body | {"stream": streams, "return_token_ids": True}
    async with session.post(route, json=body, raise_for_status=True) as response:
        text = await response.text()
    joined: dict[Any, Any] = {}
    for event in re.findall(r"^data: (\{.*)$", text, re.M) if streams else [text]:
        for choice in json.loads(event)["choices"]:
            content = choice.get("text") or choice.get("delta", choice.get("message", {})).get(
                "content"
            )
            before, ids, _ = joined.get(choice["index"], ("", [], None))
            ids = ids + choice.get("token_ids", [])
            joined[choice["index"]] = before + (content or ""), ids, choice["finish_reason"]
    return joined


async def hang_up(
    session: aiohttp.ClientSession, case: Case, streams: bool, rng: random.Random
) -> None:
    """Soon after sending, when it is likely queued, or else at its first chunk."""
    route, body = case
    body = body | {"stream": streams, "max_tokens": 100, "ignore_eos": True}
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(None if streams else 3 * rng.random()),
            session.post(route, json=body) as response,
        ):
            await response.content.readany()
            response.close()


if __name__ == "__main__":
    typer.run(main)
