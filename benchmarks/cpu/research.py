"""What a trainer sees: the cost of an update, the gap in logprobs, and the GRPO example's run."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import typer

from benchmarks.cpu.chat_prompts import EVALUATION
from benchmarks.cpu.servers import SMALL_MODEL
from benchmarks.cpu.turns import compare, print_header
from examples import grpo
from jaxserve import LLM, SamplingParams

SIZES: dict[str, Any] = {"max_model_len": 256, "max_num_seqs": 8}


def milliseconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return 1000 * (time.perf_counter() - start)


def masters_of(llm: LLM) -> Any:
    return jax.tree.map(lambda array: array.astype(jnp.float32), llm.params)


def compare_updates(rounds: int) -> None:
    print_header("Update, ms", "Copy of the engine's weights")
    with LLM(SMALL_MODEL, **SIZES) as llm:
        own, copy = llm.params, jax.jit(partial(jax.tree.map, jnp.copy))
        copying = partial(milliseconds, partial(copy, own))
        copying()
        for name, params in (("bfloat16", own), ("float32", masters_of(llm))):
            updating = partial(milliseconds, partial(llm.update_weights, params))
            compare(f"From {name}", updating, copying, rounds)


def print_gaps() -> None:
    print("\n| Engine | Trainer | Mean gap | Largest |\n|---|---|---|---|")
    sampling = SamplingParams(max_tokens=64, ignore_eos=True, logprobs=0)
    for dtype in ("float32", "bfloat16"):
        with LLM(SMALL_MODEL, dtype=dtype, **SIZES) as llm:
            prompts = [llm.get_tokenizer().encode(text)[:4] for text in EVALUATION[:8]]
            samples = [output.outputs[0] for output in llm.generate(prompts, sampling)]
            trees = {"float32": masters_of(llm), dtype: llm.params}
        ids = np.array([p + sample.token_ids for p, sample in zip(prompts, samples, strict=True)])
        rolled = [[next(iter(top.values())).logprob for top in s.logprobs or ()] for s in samples]
        for name, params in trees.items():
            gaps = np.abs(llm.token_logprobs(params, ids)[:, 3:] - np.array(rolled))
            print(f"| {dtype} | {name} | {gaps.mean():.2g} | {gaps.max():.2g} |", flush=True)


def run_grpo(steps: int) -> tuple[list[float], bytes]:
    """Its rewards, and a digest of its last weights."""
    compiled, memory, start = list[str](), list[float](), time.perf_counter()

    def note_compile(event: str, *_: Any, **details: Any) -> None:
        if event.endswith("jaxpr_to_mlir_module_duration") and memory:
            compiled.append(details["fun_name"])

    def update_and_measure(params: Any) -> None:
        update(params)
        memory.append(psutil.Process().memory_info().rss / 2**20)

    jax.monitoring.register_event_duration_secs_listener(note_compile)
    with LLM(SMALL_MODEL, **grpo.SIZES) as llm:
        llm.warm_up()
        update = llm.update_weights
        with mock.patch.object(llm, "update_weights", update_and_measure):
            rewards = grpo.train(llm, steps, seed=0)
        jax.monitoring.unregister_event_duration_listener(note_compile)
        digest = hashlib.sha256(b"".join(a.tobytes() for a in jax.tree.leaves(llm.params))).digest()
    print(
        f"Reward {np.mean(rewards[:5]):.2f} to {np.mean(rewards[-5:]):.2f} in "
        f"{time.perf_counter() - start:.0f} s, compiling {compiled} after update 1. "
        f"Memory {np.median(memory[5:15]):.0f} MiB, then {np.median(memory[-10:]):.0f}"
    )
    return rewards, digest


def main(rounds: int = 9, steps: int = 50, plot: str = "docs/grpo.png") -> None:
    compare_updates(rounds)
    print_gaps()
    if steps:
        first, second = run_grpo(steps), run_grpo(steps)
        print("The rerun's rewards and weights are", "the same" if first == second else "DIFFERENT")
        grpo.plot(first[0], plot)


if __name__ == "__main__":
    typer.run(main)
