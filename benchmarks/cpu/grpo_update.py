"""A GRPO update in float32 with AdamW, against transformers with gradient checkpointing."""

import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

from benchmarks.cpu.servers import SMALL_MODEL
from benchmarks.cpu.turns import compare, print_header
from jaxserve import LLM


def update_on_request(model: str, rows: int, length: int) -> None:
    """As `transformers_update.py` does. The engine sleeps, since that side has none."""
    llm = LLM(model, max_model_len=256, max_num_seqs=8)
    params = jax.tree.map(lambda array: array.astype(jnp.float32), llm.params)
    llm.sleep(2)
    optimizer, rng = optax.adamw(1e-6), np.random.default_rng(0)
    # Placed as an update leaves it, or the second would compile again.
    state = jax.device_put(optimizer.init(params), params["final_norm"].sharding)
    params = jax.device_put(params, params["final_norm"].sharding)
    batch = rng.integers(len(params["embedding"]), size=(rows, length)), rng.normal(size=(rows, 1))

    def loss(params: Any, ids: jax.Array, advantages: jax.Array) -> jax.Array:
        logprobs = llm.token_logprobs(params, ids)
        return -(jnp.exp(logprobs - jax.lax.stop_gradient(logprobs)) * advantages).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, batch: Any) -> Any:
        changes, state = optimizer.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, changes), state

    for _ in sys.stdin:
        start = time.perf_counter()
        params, state = jax.block_until_ready(update(params, state, batch))
        print(time.perf_counter() - start, flush=True)


def seconds(trainer: subprocess.Popen) -> float:
    assert trainer.stdout
    print(file=trainer.stdin, flush=True)
    return float(trainer.stdout.readline())


def peak_mib(trainer: subprocess.Popen) -> float:
    """Since it started, compiling included."""
    [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{trainer.pid}/status").read_text())
    return int(peak) / 1024


def main(
    torch_python: Path, model: str = SMALL_MODEL, rows: int = 1, length: int = 1024, rounds: int = 3
) -> None:
    def start(*command: Any) -> subprocess.Popen:
        pipe = subprocess.PIPE
        return subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True)

    program = f"import {__spec__.name} as m; m.update_on_request({model!r}, {rows}, {length})"
    script = Path(__file__).with_name("transformers_update.py")
    with (
        start(sys.executable, "-c", program) as ours,
        start(torch_python, script, model, rows, length) as theirs,
    ):
        print(f"First updates: {seconds(ours):.0f} s and {seconds(theirs):.0f} s")
        print_header("jaxserve", "transformers")
        compare("An update, s", partial(seconds, ours), partial(seconds, theirs), rounds)
        compare("Peak memory, MiB", partial(peak_mib, ours), partial(peak_mib, theirs), rounds=1)


if __name__ == "__main__":
    typer.run(main)
