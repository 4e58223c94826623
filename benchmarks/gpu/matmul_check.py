"""The matmul kernel against plain XLA, and its time beside cuBLAS's and with more experts."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.gpu import machine
from benchmarks.gpu.accuracy import judge
from benchmarks.gpu.harness import Row, Setup
from benchmarks.gpu.timing import Launch, time_in_turns
from jaxserve.layers.moe import likeliest
from jaxserve.ops.formats import FLOATS, WEIGHT_FORMATS
from jaxserve.ops.interface import DenseOps, PackedWeight
from jaxserve.ops.pallas import PallasDense
from jaxserve.ops.xla import XlaDense

EXPERTS_TARGET = 1.5  # the time with many experts, over that with few

_XLA = XlaDense(float32_products=False)


class Product(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    layers: int = 8
    """One launch multiplies by this many matrices, which then can't stay in the cache."""


class Mixture(NamedTuple):
    tokens: int
    width: int
    expert_width: int
    top_k: int
    few: int
    many: int


# Llama-3.1-8B's two MLP products, and the widths of Qwen3-30B-A3B.
PRODUCTS = [
    Product(rows, *shape) for rows in (8, 256, 8192) for shape in ((28672, 4096), (4096, 14336))
]
MIXTURE = Mixture(tokens=8192, width=2048, expert_width=768, top_k=4, few=8, many=64)
TOY_PRODUCTS, TOY_MIXTURE = [Product(2, 32, 32, layers=1)], Mixture(2, 32, 16, 1, few=2, many=3)


def check(setup: Setup) -> Iterator[Row]:
    kernel = PallasDense(interpret=setup.toy)
    for product in TOY_PRODUCTS if setup.toy else PRODUCTS:
        for name in ("int8", "fp8", "int4"):
            yield _against_cublas(kernel, name, product, setup.toy)
    yield from _many_experts_against_few(kernel, TOY_MIXTURE if setup.toy else MIXTURE, setup.toy)


def _against_cublas(kernel: DenseOps, name: str, product: Product, toy: bool) -> Row:
    rows, outputs, inputs, layers = product
    x, matrices = _normal(0, rows, inputs), [_normal(1 + i, outputs, inputs) for i in range(layers)]
    formats = FLOATS, WEIGHT_FORMATS[name]
    plain, rounded = ([_XLA.pack(m, format=kind) for m in matrices] for kind in formats)

    def multiply(ops: DenseOps, x: Array, weights: list[PackedWeight]) -> list[Array]:
        return [ops.linear(x, weight, jnp.int32(rows))[0] for weight in weights]

    launches = {
        "kernel": Launch.of(partial(multiply, kernel), x, rounded),
        "cublas": Launch.of(partial(multiply, _XLA), x, plain),
    }
    results = {key: launch.start()[-1] for key, launch in launches.items()}
    verdict = judge(results["kernel"], multiply(_XLA, x, rounded[-1:])[0])
    ours, cublas = (timing.seconds / layers for timing in time_in_turns(launches, toy).values())
    times = {"us": ours * 1e6, "cublas_us": cublas * 1e6, "speedup": cublas / ours}
    return {"name": f"{name}, {rows} x {inputs} x {outputs}"} | times | verdict


def _many_experts_against_few(kernel: DenseOps, mixture: Mixture, toy: bool) -> Iterator[Row]:
    def mix(
        ops: DenseOps, x: Array, router: Array, gate_up: PackedWeight, down: PackedWeight
    ) -> Array:
        zeros, routing = jnp.zeros(x.shape, jnp.float32), likeliest(router, mixture.top_k, True)
        return ops.add_experts(zeros, x, routing, gate_up, down, jnp.int32(len(x)))

    launches, verdicts = {}, {}
    for count in (mixture.few, mixture.many):
        name, layer = f"{count} experts", jax.jit(partial(_expert_layer, mixture, count))()
        launches[name] = Launch.of(partial(mix, kernel), *layer)
        verdicts[name] = judge(launches[name].start(), jax.jit(partial(mix, _XLA))(*layer))
    (few, base), (many, timing) = time_in_turns(launches, toy).items()
    yield {"name": few, "us": base.seconds * 1e6} | verdicts[few]
    slowdown = timing.seconds / base.seconds
    row = {"name": many, "us": timing.seconds * 1e6, "slowdown": slowdown} | verdicts[many]
    yield row | machine.against_target(slowdown, EXPERTS_TARGET, lower_is_better=True)


def _expert_layer(mixture: Mixture, count: int) -> tuple[Array, Array, PackedWeight, PackedWeight]:
    tokens, width, expert_width = mixture[:3]
    gate, up = (_normal(seed, count, expert_width, width) for seed in (0, 1))
    return (
        _normal(2, tokens, width),
        _normal(3, tokens, count).astype(jnp.float32),
        jax.vmap(partial(_XLA.pack, gated=True))(gate, up),
        jax.vmap(_XLA.pack)(_normal(4, count, width, expert_width)),
    )


def _normal(seed: int, *shape: int) -> Array:
    """Each vector along the last axis has a length of about 1."""
    values = jax.random.normal(jax.random.key(seed), shape) * shape[-1] ** -0.5
    return values.astype(jnp.bfloat16)
