"""Times each attention kernel on quantised pages and through a window, beside plain bfloat16."""

from collections.abc import Iterator

import jax.numpy as jnp

from benchmarks.gpu import contenders, machine
from benchmarks.gpu.accuracy import judge
from benchmarks.gpu.harness import Row, Setup
from benchmarks.gpu.timing import time_in_turns
from benchmarks.gpu.workloads import TOY_WORKLOADS, Workload, random_operands
from jaxserve.ops.interface import PageShape

Variants = dict[str, Workload]
"""The first is the one that the others are measured against."""


def _quantised(work: Workload) -> Variants:
    dtypes = {"bfloat16": jnp.bfloat16, "int8": jnp.int8, "fp8": jnp.float8_e4m3fn}
    return {name: work._replace(stored_as=dtype) for name, dtype in dtypes.items()}


def _windowed(work: Workload) -> Variants:
    """At Gemma 3 4B's shape."""
    work = work._replace(heads=8, page=PageShape(16, 4, 256))
    return {"head size 256": work, "head size 256, window 1024": work._replace(window=1024)}


RACES = [
    _quantised(Workload(64, 1, 2048)),
    _quantised(Workload(1, 8192, 8192)),
    _windowed(Workload(16, 1, 8192)),
    _windowed(Workload(1, 8192, 8192)),
]
_TOY = TOY_WORKLOADS[0]
TOY_RACES = [{"bfloat16": _TOY, "int8, window": _TOY._replace(stored_as=jnp.int8, window=20)}]


def compare(setup: Setup) -> Iterator[Row]:
    for variants in TOY_RACES if setup.toy else RACES:
        yield from _race(variants, setup)


def _race(variants: Variants, setup: Setup) -> Iterator[Row]:
    launches, verdicts = {}, {}
    for variant, work in variants.items():
        operands = random_operands(work)
        expected = contenders.xla(work, operands).launch.start()[-1]
        for kernel in machine.kernels(setup):
            name = f"{work.name}, {kernel}, {variant}"
            launches[name] = contenders.pallas(kernel, None, work, operands, setup.toy).launch
            verdicts[name] = judge(launches[name].start()[-1], expected)
    timings = time_in_turns(launches, setup.toy)
    for kernel in machine.kernels(setup):
        names = [f"{work.name}, {kernel}, {variant}" for variant in variants]
        for name in names:
            seconds, plain = timings[name].seconds, timings[names[0]].seconds
            row = {"name": name, "us": seconds / work.layers * 1e6, "speedup": plain / seconds}
            yield row | verdicts[name]
