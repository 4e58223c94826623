"""Times the whole engine at Llama-3.1-8B's shape, on dummy weights."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from benchmarks.bare_step import BareStep
from benchmarks.gpu import machine
from benchmarks.gpu.engine import PinnedLLM
from benchmarks.gpu.harness import Row, Setup
from benchmarks.stages import stage_shares
from jaxserve import LoRARequest
from jaxserve.engine.startup import Started
from jaxserve.models.registry import read_spec
from tests.tiny_model import CONFIG

TOKEN_TARGET = 6.0  # ms
BUSY_TARGET = 0.95
# Dummy weights give logits of variance 1. This cold, they are as peaked as a real model's.
TOP_P = {"temperature": 0.2, "top_p": 0.9}

LLAMA_8B = CONFIG | {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": CONFIG["rope_scaling"] | {"original_max_position_embeddings": 8192},
}


class Load(NamedTuple):
    config: dict[str, Any]
    users: int
    tokens_in: int
    tokens_out: int
    budget: int
    repeats: int


FULL_LOAD = Load(LLAMA_8B, users=256, tokens_in=1024, tokens_out=256, budget=8192, repeats=3)
TOY_LOAD = Load(
    CONFIG | {"num_hidden_layers": 1}, users=2, tokens_in=1, tokens_out=2, budget=1, repeats=1
)


def measure(setup: Setup) -> Iterator[Row]:
    """The engine starts as `jaxserve serve` starts it, with the pool that it chooses."""
    load, backend = TOY_LOAD if setup.toy else FULL_LOAD, machine.kernels(setup)[0]
    sizes = {"max_num_seqs": load.users, "max_model_len": 16} if setup.toy else {}
    start = time.perf_counter()
    with _engine(load, backend, setup, **sizes) as llm:
        time_generating(llm, load, 1, 2)
        row = {"name": "start", "backend": backend, "seconds": time.perf_counter() - start}
        yield row | {"pool_tokens": llm.limits.pool_tokens}
        yield {"name": "one user"} | _one_user(llm, load)
        yield {"name": "one user, top-p"} | _one_user(llm, load, **TOP_P)
        yield {"name": "one user's stages, top-p"} | _stages(llm, load)
        yield _many_users(llm, load)


def dummy_engine(
    load: Load, backend: str, setup: Setup, **settings: Any
) -> AbstractContextManager[PinnedLLM]:
    """Its pool just holds all the users."""
    length = load.tokens_in + load.tokens_out
    # Windowed layers may have page tables of their own, each of which takes blocks.
    tables = len(read_spec(load.config).layer_groups.choose(length, 16, keeps_all=False))
    settings |= {
        "max_num_seqs": load.users,
        "block_size": 16,
        "num_gpu_blocks_override": load.users * tables * (length // 16 + 1),
        "max_model_len": length,
    }
    return _engine(load, backend, setup, **settings)


@contextmanager
def _engine(load: Load, backend: str, setup: Setup, **settings: Any) -> Iterator[PinnedLLM]:
    settings |= {"load_format": "dummy", "max_num_batched_tokens": load.budget}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(load.config))
        with PinnedLLM(Path(folder), backend, setup, **settings) as llm:
            yield llm


def _one_user(llm: PinnedLLM, load: Load, **sampling: Any) -> Row:
    """The time to the first token is taken off, so that only decoding counts."""

    def seconds(count: int) -> float:
        times = (time_generating(llm, load, 1, count, **sampling) for _ in range(load.repeats))
        return statistics.median(times)

    first, whole = seconds(1), seconds(load.tokens_out)
    each = (whole - first) / (load.tokens_out - 1) * 1e3
    row = {"first_token_ms": first * 1e3, "ms_per_token": each}
    return row | machine.against_target(each, TOKEN_TARGET, lower_is_better=True)


def _stages(llm: PinnedLLM, load: Load) -> Row:
    """Each stage's share of the time in kernels, and the time of a whole step."""

    def profile(started: Started) -> Row:
        step = BareStep(started, 1, load.tokens_in, min(load.tokens_out, 16), **TOP_P)
        return {"step_ms": step.seconds() * 1e3} | stage_shares(step)

    return llm.on_engine(profile)


def _many_users(llm: PinnedLLM, load: Load) -> Row:
    """The device's time is that of the same launches, replayed with no host work between them.

    A profiler would disturb the host, whose delays are the very thing to be measured.
    """
    executor = llm.executor
    with mock.patch.object(executor, "execute", wraps=executor.execute) as recorder:
        seconds = time_generating(llm, load, load.users, load.tokens_out)
    jax.block_until_ready(executor.state)
    start = time.perf_counter()
    for call in recorder.call_args_list:
        executor.execute(*call.args)
    jax.block_until_ready(executor.state)
    busy = (time.perf_counter() - start) / seconds
    row = {
        "name": f"{load.users} users",
        "launches": recorder.call_count,
        "output_tokens_per_s": load.users * load.tokens_out / seconds,
        "device_busy": busy,
    }
    return row | machine.against_target(busy, BUSY_TARGET)


def time_generating(
    llm: PinnedLLM,
    load: Load,
    users: int,
    tokens_out: int,
    adapters: list[LoRARequest] | None = None,
    **sampling: Any,
) -> float:
    """The seconds that it takes, from an empty prefix cache."""
    shape = users, load.tokens_in
    prompts = np.random.default_rng(0).integers(load.config["vocab_size"], size=shape).tolist()
    llm.reset_prefix_cache()
    start = time.perf_counter()
    outputs = llm.greedy(prompts, tokens_out, adapters, **sampling)
    seconds = time.perf_counter() - start
    if any(out.num_cached_tokens or len(out.outputs[0].token_ids) != tokens_out for out in outputs):
        raise RuntimeError("a request hit the prefix cache or ended early")
    return seconds
