"""jaxserve against llama.cpp: over HTTP, turn about."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.cpu import servers
from benchmarks.cpu.turns import compare, print_header

USERS, PREFILL_TOKENS = (1, 8, 32), (512, 2048)


def main(
    llama_server: Path,
    gguf: Path,
    model: str = servers.SMALL_MODEL,
    quantization: str | None = None,
    context: int = 256,
    tokens: int = 96,
    rounds: int = 5,
    brief: Annotated[bool, typer.Option(help="Leave out the largest sizes.")] = False,
) -> None:
    """Each user decodes TOKENS from a prompt of CONTEXT. llama.cpp is sized to each row."""
    prompts = servers.prompt_maker(model)
    peer = partial(servers.llama_cpp, model, llama_server, gguf)

    def decode(server: servers.Server, users: int) -> float:
        return server.decode_rate(prompts.random(users, context, tokens, 0, 0))

    def prefill(server: servers.Server, length: int) -> float:
        return length / server.first_token_seconds(*prompts.random(1, length, 1, 0, 0))

    end = -1 if brief else None
    flags = ["--quantization", quantization] if quantization else []
    rows = [
        *((f"Decode, {n} at once", decode, n, n, context + tokens) for n in USERS[:end]),
        *((f"Prefill, {n} tokens", prefill, n, 1, n) for n in PREFILL_TOKENS[:end]),
    ]
    print_header("jaxserve, tokens/s", "llama.cpp")
    with servers.jaxserve(model, *flags) as ours:
        for work, measure, size, slots, longest in rows:
            with peer(slots, longest + 32) as theirs:
                for server in (ours, theirs):
                    server.send(prompts.random(1, 8, 2, 0, 0))
                sides = partial(measure, ours, size), partial(measure, theirs, size)
                compare(work, *sides, rounds)


if __name__ == "__main__":
    typer.run(main)
