"""The trainer's attention on cuDNN against plain XLA: its result, its gradients and its time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.gpu.accuracy import judge
from benchmarks.gpu.harness import Row, Setup
from benchmarks.gpu.timing import Launch, time_in_turns
from jaxserve.layers.dense_attention import DenseAttend, Heads
from jaxserve.ops.interface import AttentionOptions


def check(setup: Setup) -> Iterator[Row]:
    length, kv_heads, size = (15, 1, 16) if setup.toy else (4095, 8, 128)
    implementation: Literal["cudnn", "xla"] = "xla" if setup.toy else "cudnn"
    positions = jnp.arange(length)[None] - jnp.array([[0], [length // 3]])  # One is padded.
    is_text = positions >= 0
    attend = DenseAttend(jnp.maximum(positions, 0), is_text)
    heads = Heads._make(
        jax.random.normal(jax.random.key(seed), (2, length, count * kv_heads, size), jnp.bfloat16)
        for seed, count in enumerate((4, 1, 1))
    )

    def with_gradients(attention: Callable[[Heads], Array], heads: Heads) -> list[Array]:
        result, pull_back = jax.vjp(attention, heads)
        result *= is_text[..., None, None]
        return [result, *pull_back(result)[0]]

    for window in (None,) if setup.toy else (None, 1024):
        options = AttentionOptions(size**-0.5, window)
        ways = {
            "fused": partial(attend.fused, options=options, implementation=implementation),
            "blocks": partial(attend.in_blocks, options=options),
        }
        launches = {
            key: Launch.of(partial(with_gradients, way), heads) for key, way in ways.items()
        }
        found, expected = (launch.start() for launch in launches.values())
        fused, blocks = (timing.seconds for timing in time_in_turns(launches, setup.toy).values())
        yield {"name": f"window {window}", "us": fused * 1e6, "speedup": blocks / fused}
        for name, ours, theirs in zip(("result", *Heads._fields), found, expected, strict=True):
            yield {"name": f"window {window}, {name}"} | judge(ours, theirs.reshape(2, -1))
