"""What serving costs over the bare step, and what prefix caching and chunking save."""

from functools import partial

import numpy as np
import typer

from benchmarks.bare_step import BareStep
from benchmarks.cpu import servers
from benchmarks.cpu.turns import compare, print_header
from jaxserve.bench.synthetic import Synthesizer
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine

CONTEXT, TOKENS = 256, 96
SAMPLING = {"greedy": {}, "top-p": {"temperature": 1, "top_p": 0.9}}


def main(model: str = servers.SMALL_MODEL, rounds: int = 5) -> None:
    prompts = servers.prompt_maker(model)
    with servers.jaxserve(model) as server:
        against_bare_step(server, prompts, rounds)
        print_header("With, ms", "Without")
        prefix_hit(server, prompts, rounds)
        with servers.jaxserve(model, "--no-enable-chunked-prefill") as unchunked:
            gaps = (partial(longest_gap, side, prompts) for side in (server, unchunked))
            work = "Chunking: longest gap as a 4,000-token prompt arrives"
            compare(work, next(gaps), next(gaps), rounds)


def against_bare_step(server: servers.Server, prompts: Synthesizer, rounds: int) -> None:
    """The bare step is greedy in every row, so the cost of top-p counts against the server."""
    started = start_engine(EngineConfig(model=server.model), favours_latency=True)

    def served(users: int, fields: dict) -> float:
        return server.decode_rate(prompts.random(users, CONTEXT, TOKENS, 0, 0), **fields)

    def bare(step: BareStep) -> float:
        return step.tokens / step.seconds()

    print_header("Over HTTP, tokens/s", "Bare step")
    for users in (1, 8, 32):
        step = BareStep(started, users, CONTEXT, TOKENS - users // 2)
        for name, fields in SAMPLING.items():
            sides = partial(served, users, fields), partial(bare, step)
            compare(f"{users} at once, {name}", *sides, rounds)


def prefix_hit(server: servers.Server, prompts: Synthesizer, rounds: int) -> None:
    earlier, *later = prompts.prefix_repetition(rounds + 1, 1, 2000, 16, 1)
    server.send([earlier])
    compare(
        "Prefix hit: TTFT after 2,000 shared tokens",
        lambda: 1e3 * server.first_token_seconds(later.pop()),
        lambda: 1e3 * server.first_token_seconds(*prompts.random(1, 2016, 1, 0, 0)),
        rounds,
    )


def longest_gap(server: servers.Server, prompts: Synthesizer) -> float:
    requests = [*prompts.random(4, 16, 100, 0, 0), *prompts.random(1, 4000, 1, 0, 0)]
    *decoders, long = server.send(requests, arrivals=[0, 0, 0, 0, 0.2])
    if any(reply.chunk_times[-1] < long.chunk_times[0] for reply in decoders):
        raise RuntimeError("a decoder ended before the long prompt did")
    return 1e3 * max(np.diff(reply.chunk_times).max() for reply in decoders)


if __name__ == "__main__":
    typer.run(main)
