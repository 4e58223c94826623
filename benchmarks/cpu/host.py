"""The host's work in a step: scheduling, packing, text and statistics, with no device."""

import statistics
import time
from functools import partial
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
import typer

from benchmarks.cpu.servers import SMALL_MODEL
from benchmarks.cpu.turns import compare, print_header
from jaxserve import SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import Started, start_engine
from jaxserve.runner.executor import Command

STEPS = 64


def main(model: str = SMALL_MODEL, rounds: int = 5) -> None:
    def engine_for(running: int) -> Started:
        sizes: dict[str, Any] = {"max_num_seqs": running, "max_num_batched_tokens": 2048}
        config = EngineConfig(model=model, num_gpu_blocks_override=8 * running, **sizes)
        return start_engine(config, favours_latency=True)

    half, whole = engine_for(128), engine_for(256)
    base = partial(milliseconds, whole, 0)
    print_header("First, ms a step", "Second")
    compare("256 running, and 128", base, partial(milliseconds, half, 0), rounds)
    compare("10,000 waiting, and none", partial(milliseconds, whole, 10_000), base, rounds)


def milliseconds(started: Started, waiting: int) -> float:
    """The mean over a stretch of steps, so that those which fill and hash a block count too."""
    engine, inputs, running = started.engine, started.inputs, started.limits.max_num_seqs
    rng = np.random.default_rng()
    params = SamplingParams(max_tokens=100, ignore_eos=True, stop=["never appears"])
    prompts = rng.integers(inputs.vocab_size, size=(running + waiting, 16)).tolist()
    requests = [inputs.request({"prompt_token_ids": ids}, params, "") for ids in prompts]
    tokens = jnp.asarray(rng.integers(1000, 30_000, size=(running, 64), dtype=np.int32))

    def answer(command: Command) -> Any:
        return tokens if command.program == "sample" else None

    with mock.patch.object(engine.runner.executor, "execute", answer):
        for request in requests:
            engine.add(request)
        seconds = []
        for _ in range(8 + STEPS):
            start = time.perf_counter()
            updates = engine.step()
            engine.take_stats()
            seconds.append(time.perf_counter() - start)
        assert len(updates) == running and len(engine.scheduler.waiting) == waiting
        for request in requests:
            engine.abort(request.key)
        engine.step()
    return 1e3 * statistics.mean(seconds[-STEPS:])


if __name__ == "__main__":
    typer.run(main)
