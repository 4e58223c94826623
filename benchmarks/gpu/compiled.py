"""What Llama-3.1-8B's programs launch, move and reserve on an H100, found with no card.

It needs the gpu-compiler extra. docs/gpu-check.md gives the method.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.gpu import deviceless
from benchmarks.gpu.absent_engine import absent_runner, compile_step
from benchmarks.gpu.model import LLAMA_8B
from benchmarks.gpu.traffic import kernel_reads, xla_bytes
from jaxserve.config import EngineConfig
from jaxserve.models.registry import read_spec
from jaxserve.ops.interface import ChoiceOps, Truncation
from jaxserve.ops.pallas import PallasChoice
from jaxserve.runner import Runner
from jaxserve.runner.sizing import Sizing
from jaxserve.sampling.logprobs import pack_scores
from jaxserve.tuning.cards import device_memory

SPEC, CONFIG = read_spec(LLAMA_8B), EngineConfig(model="Llama-3.1-8B")
ROWS = 256
_INTERPRETED_ROWS = 16  # A kernel reads each row on its own, so these stand for all.
_MIXED_TOKENS = 256


def measure() -> dict[str, Any]:
    sizing = default_sizing()
    runner = absent_runner(SPEC, sizing.limits())
    executor, needed = runner.executor, sampling_need(runner)
    if needed > sizing.sampling_reserve:
        sys.exit(f"XLA needs {needed} bytes to sample, and {sizing.sampling_reserve} are reserved")
    return {
        "decode_launches_per_layer": launches_per_layer(tokens=1),
        "mixed_launches_per_layer": launches_per_layer(_MIXED_TOKENS),
        "top_p_extra_gb": round(extra_bytes(top_p) / 1e9, 3),
        "logprobs_extra_gb": round(extra_bytes(logprobs) / 1e9, 3),
        "sampling_reserve_gb": round(sizing.sampling_reserve / 1e9, 3),
        "sampling_needed_gb": round(needed / 1e9, 3),
        "programs": len(executor.idle_commands(served_only=True)),
        "worst_padding": round(worst_padding(runner.token_buckets.sizes), 3),
        "jax": jax.__version__,
    }


def default_sizing() -> Sizing:
    """As `jaxserve serve` would find it."""
    memory = device_memory("h100", CONFIG.gpu_memory_utilization)
    return Sizing(CONFIG, SPEC, np.dtype(jnp.bfloat16), memory, favours_latency=True)


def launches_per_layer(tokens: int) -> float:
    """The difference between two depths leaves out what a step launches only once."""

    def launches(layers: int) -> int:
        runner = absent_runner(replace(SPEC, num_layers=layers), default_sizing().limits())
        return compile_step(runner, "forward", runner.token_buckets.fit(tokens)).device_launches

    return (launches(4) - launches(2)) / 2


def sampling_need(runner: Runner) -> int:
    """The token tables and masks, and XLA's own figure for the largest sampling program."""
    state = runner.executor.state
    held = jax.tree.leaves([state.tables, state.masks])
    step = compile_step(runner, "sample", runner.model.limits.max_logits)
    results = step.memory.output_size_in_bytes - step.memory.alias_size_in_bytes
    state_bytes = sum(array.size * array.dtype.itemsize for array in held)
    return state_bytes + step.memory.temp_size_in_bytes + results


def worst_padding(sizes: tuple[int, ...]) -> float:
    """The most by which a batch of over 128 tokens grows to fit its bucket."""
    pairs = pairwise(sizes)
    return max(size / max(below + 1, 129) for below, size in pairs)


def top_p(ops: ChoiceOps, logits: Array, temperature: Array, share: Array) -> Array:
    """The draw reads a row once whether it is greedy or not, so only the cut-off is extra."""
    off = temperature * 0
    limits = Truncation(min_p=off, top_k=off.astype(jnp.int32), top_p=share)
    return ops.cutoff(logits, temperature, limits, jnp.int32(len(logits)))


def logprobs(ops: ChoiceOps, logits: Array, temperature: Array, share: Array) -> Array:
    token_ids = share.astype(jnp.int32)
    return pack_scores(ops, logits, token_ids, CONFIG.max_logprobs, is_wanted=temperature > 0)


def extra_bytes(stage: Callable[..., Array]) -> float:
    """Of a stage that a greedy step skips, when all `ROWS` rows use it."""

    def arguments(rows: int) -> tuple[np.ndarray, ...]:
        return peaked_logits(rows), np.ones(rows, np.float32), np.full(rows, 0.9, np.float32)

    interpreted = partial(stage, PallasChoice(interpret=True))
    reads = kernel_reads(interpreted, *arguments(_INTERPRETED_ROWS)) * ROWS / _INTERPRETED_ROWS
    return reads + xla_bytes(partial(stage, PallasChoice()), *arguments(ROWS))


def peaked_logits(rows: int) -> np.ndarray:
    """Zipf's law in a random order. From row to row, 90% of the mass takes 600 tokens down to 2."""
    rng = np.random.default_rng(0)
    log_ranks = np.log(np.arange(1, SPEC.vocab_size + 1, dtype=np.float32))
    exponents = np.geomspace(1.3, 3, rows, dtype=np.float32)
    return np.stack([-exponent * rng.permutation(log_ranks) for exponent in exponents])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json = parser.parse_args().json
    if missing := deviceless.missing_packages():
        parser.error(f"this needs {', '.join(missing)}: pip install '.[gpu-compiler]'")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    figures = measure()
    print(json.dumps(figures) if as_json else "\n".join(f"{k:28}{v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
