"""jaxserve against llama.cpp: both in bfloat16, over HTTP, turn about."""

from functools import partial
from pathlib import Path

import typer

from benchmarks.cpu import servers
from benchmarks.cpu.turns import compare, print_header

DECODE_TARGETS = {1: "1.25", 8: "1.8", 32: "2.2"}
PREFILL_TARGETS = {512: "2.3", 2048: "2.3"}


def main(
    llama_server: Path,
    gguf: Path,
    model: str = servers.SMALL_MODEL,
    context: int = 256,
    tokens: int = 96,
    rounds: int = 5,
) -> None:
    """Each user decodes TOKENS from a prompt of CONTEXT. llama.cpp is sized to each row."""
    prompts, is_small = servers.prompt_maker(model), model == servers.SMALL_MODEL
    peer = partial(servers.llama_cpp, model, llama_server, gguf)

    def decode(server: servers.Server, users: int) -> float:
        return server.decode_rate(prompts.random(users, context, tokens, 0, 0))

    def prefill(server: servers.Server, length: int) -> float:
        return length / server.first_token_seconds(*prompts.random(1, length, 1, 0, 0))

    rows = [
        *(
            (f"Decode, {n} at once", decode, n, n, context + tokens, t)
            for n, t in DECODE_TARGETS.items()
        ),
        *((f"Prefill, {n} tokens", prefill, n, 1, n, t) for n, t in PREFILL_TARGETS.items()),
    ]
    print_header("jaxserve, tokens/s", "llama.cpp")
    with servers.jaxserve(model) as ours:
        for work, measure, size, slots, longest, target in rows:
            with peer(slots, longest + 32) as theirs:
                for server in (ours, theirs):
                    server.send(prompts.random(1, 8, 2, 0, 0))
                sides = partial(measure, ours, size), partial(measure, theirs, size)
                compare(work, *sides, rounds, target if is_small else "1")


if __name__ == "__main__":
    typer.run(main)
