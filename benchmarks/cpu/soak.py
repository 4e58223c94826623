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
_BLOCK_ROUTES = "/v1/responses", "/v1/messages"
_ROUTES = "/v1/completions", "/v1/chat/completions", *_BLOCK_ROUTES
_MALFORMED = [
    b"{",
    b"[" * 1000,
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "max_tokens": 9999}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
    b'{"input": [{"type": "item_reference"}]}',
    b'{"messages": [{"role": "user", "content": [{"type": "image"}]}], "max_tokens": 1}',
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
                async with session.post(
                    rng.choice(_ROUTES), data=rng.choice(_MALFORMED)
                ) as response:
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
        cases += block_cases(text, plain)
    return cases


def block_cases(text: str, plain: dict[str, Any]) -> list[Case]:
    """The Responses and Messages APIs have no `n`, and their own fields for forms and tools."""
    response = plain | {"input": text}
    message = plain | {"messages": [{"role": "user", "content": text}]}
    shared = [option for option in _OPTIONS if not option.keys() & {"n", "response_format"}]
    form = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    function, tool = {"type": "function", "name": "now"}, {"name": "now", "input_schema": {}}
    responses: list[dict[str, Any]] = [
        {"text": form},
        {"tools": [function], "tool_choice": function},
    ]
    messages: list[dict[str, Any]] = [
        {"output_config": form},
        {"tools": [tool], "tool_choice": {"type": "tool", "name": "now"}},
    ]
    return [
        *(("/v1/responses", response | options) for options in shared + responses),
        *(("/v1/messages", message | options) for options in shared + messages),
    ]


async def answer(session: aiohttp.ClientSession, case: Case, streams: bool) -> Any:
    """What must be the same however busy the server is, streamed or not."""
    route, body = case
    body = body | {"stream": streams, "return_token_ids": route not in _BLOCK_ROUTES}
    async with session.post(route, json=body, raise_for_status=True) as response:
        text = await response.text()
    chunks = re.findall(r"^data: (\{.*)$", text, re.M) if streams else [text]
    events = [json.loads(chunk) for chunk in chunks]
    if route == "/v1/responses":
        return read_response(events[-1]["response"] if streams else events[0])
    if route == "/v1/messages":
        return read_message_stream(events) if streams else read_message(events[0])
    return read_choices(events)


def read_choices(events: list[dict[str, Any]]) -> dict[int, Any]:
    """Each choice's text, ids and finish reason, joined over its chunks."""
    joined: dict[int, Any] = {}
    for event in events:
        for choice in event["choices"]:
            content = choice.get("text") or choice.get("delta", choice.get("message", {})).get(
                "content"
            )
            before, ids, _ = joined.get(choice["index"], ("", [], None))
            ids = ids + choice.get("token_ids", [])
            joined[choice["index"]] = before + (content or ""), ids, choice["finish_reason"]
    return joined


def read_response(response: dict[str, Any]) -> tuple[Any, ...]:
    items = [item.get("content") or item["arguments"] for item in response["output"]]
    return items, response["status"], response["usage"]["output_tokens"]


def read_message(message: dict[str, Any]) -> tuple[Any, ...]:
    text = "".join(block.get("text", "") for block in message["content"])
    return text, message["stop_reason"], message["usage"]["output_tokens"]


def read_message_stream(events: list[dict[str, Any]]) -> tuple[Any, ...]:
    text = "".join(event.get("delta", {}).get("text", "") for event in events)
    ending = events[-2]
    return text, ending["delta"]["stop_reason"], ending["usage"]["output_tokens"]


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
