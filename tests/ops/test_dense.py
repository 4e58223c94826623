"""The one suite that every backend's dense layers pass."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.layers.moe import likeliest
from jaxserve.ops.checks.dense_case import dense_error
from jaxserve.ops.formats import FLOATS, INT8
from jaxserve.ops.interface import ClampedSwiGLU, LowRank
from jaxserve.ops.xla import XlaDense
from tests.ops.backends import DENSE_BACKENDS, HOST_BACKENDS, dense_backend


@pytest.fixture(params=HOST_BACKENDS)
def ops(request):
    return dense_backend(request.param)


# The Triton kernel takes only int8 weights and experts.
with_triton = pytest.mark.parametrize("ops", DENSE_BACKENDS, indirect=True)


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape, scale=1: (scale * rng.standard_normal(shape)).astype(jnp.bfloat16)


def padded(x):
    return np.concatenate([x, np.full((3, *x.shape[1:]), np.nan, x.dtype)])


def assert_close(result, expected, bound=0.01):
    result = np.asarray(result)[: len(expected)].astype(float)
    np.testing.assert_allclose(result, expected, atol=bound, rtol=bound)


def product(x, matrix):
    return x.astype(float) @ matrix.astype(float).T


SHAPES = [(1, 576, 192), (7, 64, 64), (45, 130, 77), (130, 2100, 200), (3, 33, 5)]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_matmuls(ops, normal, rows, inputs, outputs):
    x, residual = normal(rows, inputs), normal(rows, outputs).astype(np.float32)
    a, b, c = (normal(n, inputs, scale=inputs**-0.5) for n in (outputs, outputs, 24))

    @jax.jit
    def run(x, residual, a, b, c, live):
        return (
            *ops.linear(x, ops.pack(a, c, b), live),
            ops.gated_linear(x, ops.pack(a, b, gated=True), live),
            ops.add_linear(residual, x, ops.pack(a), live),
            ops.logits(x, ops.pack(b), live),
        )

    xa, xc, xb, gated, added, logits = run(padded(x), padded(residual), a, b, c, np.int32(rows))
    for result, matrix in ((xa, a), (xb, b), (xc, c)):
        assert_close(result, product(x, matrix))
    assert_close(gated, product(x, a) / (1 + np.exp(-product(x, a))) * product(x, b))
    assert_close(added, residual + product(x, a), 1e-4)
    assert_close(logits, product(x, b), 1e-4)
    assert added.dtype == logits.dtype == jnp.float32


@pytest.mark.parametrize(("sizes", "gated"), [((70, 16, 9), False), ((50, 50), True)])
def test_unpack_returns_what_was_packed(ops, normal, sizes, gated):
    matrices = [normal(size, 37) for size in sizes]
    unpacked = jax.jit(lambda *parts: ops.unpack(ops.pack(*parts, gated=gated)))(*matrices)
    for result, matrix in zip(unpacked, matrices, strict=True):
        assert result.dtype == matrix.dtype
        np.testing.assert_array_equal(np.asarray(result, float), matrix.astype(float))


def test_embed(ops, normal):
    table, ids = normal(150, 36), np.int32([149, 0, 64, 63, 0])
    rows = jax.jit(lambda ids, table: ops.embed(ids, ops.pack(table)))(ids, table)
    np.testing.assert_array_equal(rows, table[ids].astype(np.float32), strict=True)


@pytest.mark.parametrize("width", [576, 50])
def test_rms_norm(ops, normal, width):
    x, scale = normal(5, width, scale=0.1).astype(np.float32), normal(width)
    result = jax.jit(lambda x, scale: ops.rms_norm(x, scale, 0.01, jnp.int32(5)))(padded(x), scale)
    assert_close(result, x / np.sqrt((x**2).mean(1, keepdims=True) + 0.01) * scale.astype(float))


@pytest.mark.parametrize("head_dim", [64, 80])
def test_rotate(ops, normal, head_dim):
    x, angle = normal(5, 3, head_dim).astype(np.float32), normal(5, head_dim // 2).astype("f")
    result = jax.jit(ops.rotate)(*map(padded, (x, np.cos(angle), np.sin(angle))), np.int32(5))
    first, second = np.split(x, 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * angle[:, None])
    assert_close(result, np.concatenate([turned.real, turned.imag], axis=-1))


def silu(x):
    return x / (1 + np.exp(-x))


def exact_in_int8(matrix):
    """A matrix like it, whose rows are whole multiples of a power of two, up to 127."""
    largest = np.abs(matrix := matrix.astype(float)).max(axis=-1, keepdims=True)
    codes = np.round(matrix / largest * 127)
    return (codes * 2 ** np.floor(np.log2(largest / 127))).astype(jnp.bfloat16)


def test_int8_rounds_to_the_nearest_step_and_keeps_zeros(ops, normal):
    matrix = normal(70, 99, scale=np.linspace(0, 3, 70)[:, None])
    rows = np.asarray(ops.embed(np.arange(70, dtype=np.int32), ops.pack(matrix, format=INT8)))
    steps = np.abs(matrix.astype(float)).max(axis=1, keepdims=True) / 127
    assert (np.abs(rows - matrix.astype(float)) <= 0.501 * steps).all()


def test_gelu_and_a_norm_with_an_offset(ops, normal):
    x, gate, up = normal(5, 40), normal(9, 40, scale=0.3), normal(9, 40, scale=0.3)
    live, weight, z = jnp.int32(5), ops.pack(gate, up, gated=True), product(x, gate)
    gelu = z / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3)))
    assert_close(ops.gated_linear(x, weight, live, activation="gelu"), gelu * product(x, up))
    scale, x = normal(40), x.astype(np.float32)
    expected = x / np.sqrt((x**2).mean(1, keepdims=True)) * (1 + scale.astype(float))
    assert_close(ops.rms_norm(x, scale, 1e-9, live, offset=1), expected)


@with_triton
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 192), (45, 401, 77)])
def test_int8_weights(ops, normal, rows, inputs, outputs):
    x, ids = normal(rows, inputs), np.int32([outputs - 1, 0, 64])
    sizes = np.linspace(0.1, 2, outputs)[:, None] * inputs**-0.5
    a, b = (exact_in_int8(normal(outputs, inputs, scale=sizes)) for _ in range(2))

    @jax.jit
    def run(x, a, b, live):
        alone, fused = ops.pack(a, format=INT8), ops.pack(a, b, format=INT8)
        gated = ops.gated_linear(x, ops.pack(a, b, gated=True, format=INT8), live)
        results = ops.linear(x, fused, live)[1], ops.logits(x, alone, live), ops.embed(ids, alone)
        return alone, gated, *results, ops.unpack(fused)[1]

    packed, gated, xb, logits, embedded, unpacked = run(padded(x), a, b, np.int32(rows))
    assert packed.data.dtype == jnp.int8
    assert_close(gated, silu(product(x, a)) * product(x, b), 0.02)
    assert_close(xb, product(x, b))
    assert_close(logits, product(x, a), 1e-4)
    assert_close(embedded, a[ids].astype(float), 1e-6)
    assert_close(unpacked, b.astype(float), 1e-6)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs", "rank"), [(9, 70, 90, 16), (200, 33, 5, 1)])
def test_each_token_takes_its_own_low_rank_change(ops, normal, rows, inputs, outputs, rank, int8):
    x, slots = normal(rows, inputs), np.random.default_rng(0).integers(-1, 3, rows + 3, np.int32)
    base = [exact_in_int8(normal(outputs, inputs, scale=inputs**-0.5)) for _ in range(2)]
    pairs = [
        (normal(3, rank, inputs, scale=inputs**-0.5), normal(3, outputs, rank, scale=0.2))
        for _ in base
    ]

    # Apart, as in the engine. Fused with their use, these abort jax 0.12.1's compiler on AVX2.
    factors = {
        (count, gated): jax.jit(jax.vmap(partial(ops.pack_factors, gated=gated)))(pairs[:count])
        for count, gated in ((1, False), (2, False), (2, True))
    }

    @jax.jit
    def run(x, base, factors, live):
        def operands(count, gated=False):
            weight = ops.pack(*base[:count], gated=gated, format=INT8 if int8 else FLOATS)
            return x, weight, live, LowRank(factors[count, gated], slots)

        added = ops.add_linear(jnp.ones((len(x), outputs)), *operands(1))
        return *ops.linear(*operands(2)), ops.gated_linear(*operands(2, gated=True)), added

    results, own = run(padded(x), base, factors, np.int32(rows)), slots[:rows]
    first, second = (
        product(x, matrix)
        + np.einsum("t,ti,tri,tor->to", own >= 0, *(y.astype(float) for y in (x, a[own], b[own])))
        for matrix, (a, b) in zip(base, pairs, strict=True)
    )
    expected = first, second, silu(first) * second, 1 + first
    for result, right in zip(results, expected, strict=True):
        assert_close(result, right, 0.025)


@with_triton
@pytest.mark.parametrize(
    ("rows", "experts", "top_k", "renormalize", "int8"),
    [(1, 8, 2, True, False), (70, 5, 3, False, False), (20, 70, 4, True, True)],
)
def test_experts(ops, normal, rows, experts, top_k, renormalize, int8):
    x, router = normal(rows, 64), normal(rows, experts).astype(np.float32)
    gate, up, down = (
        exact_in_int8(normal(experts, *shape, scale=0.15))
        for shape in ((96, 64), (96, 64), (64, 96))
    )

    @jax.jit
    def run(x, router, gate, up, down, live):
        gate_up = jax.vmap(
            lambda *pair: ops.pack(*pair, gated=True, format=INT8 if int8 else FLOATS)
        )(gate, up)
        down, ones = (
            jax.vmap(lambda one: ops.pack(one, format=INT8 if int8 else FLOATS))(down),
            jnp.ones(x.shape),
        )
        routing = likeliest(router, top_k, renormalize)
        return ops.add_experts(ones, x, routing, gate_up, down, live)

    result = run(padded(x), padded(router), gate, up, down, np.int32(rows))
    weights = np.exp(router) / np.exp(router).sum(axis=1, keepdims=True)
    np.put_along_axis(weights, np.argsort(-router, kind="stable")[:, top_k:], 0, axis=1)
    if renormalize:
        weights /= weights.sum(axis=1, keepdims=True)
    each = [product(silu(product(x, gate[e])) * product(x, up[e]), down[e]) for e in range(experts)]
    assert_close(result, 1 + np.einsum("te,eto->to", weights, each))


@with_triton
@pytest.mark.parametrize(("rows", "adapted"), [(3, (0, 1)), (90, (0, 1)), (20, (1,))])
def test_experts_with_biases_clamps_and_each_tokens_own_adapter(ops, normal, rows, adapted):
    rng, shapes = np.random.default_rng(0), [(72, 64), (72, 64), (64, 72)]
    x, slots = normal(rows, 64), rng.integers(-1, 2, rows + 3, np.int32)
    matrices = [normal(5, *shape, scale=0.15) for shape in shapes]
    pairs = [(normal(2, 5, 4, i, scale=0.15), normal(2, 5, o, 4, scale=0.3)) for o, i in shapes]
    biases, routing = [normal(5, 72), normal(5, 72)], likeliest(jnp.float32(normal(rows + 3, 5)), 3)
    factors = [
        jax.jit(jax.vmap(partial(ops.pack_factors, gated=len(own) == 2)))(own)
        for own in (pairs[:2], pairs[2:])
    ]

    @jax.jit
    def run(x, matrices, factors, biases):
        gate_up = jax.vmap(partial(ops.pack, gated=True))(*matrices[:2])
        weights = gate_up, jax.vmap(ops.pack)(matrices[2])
        changes = tuple(LowRank(factors[n], slots) if n in adapted else None for n in (0, 1))
        options = jnp.int32(rows), ClampedSwiGLU(1.7, 1.0), biases, changes
        return ops.add_experts(jnp.ones(x.shape), x, routing, *weights, *options)

    def through(token, expert):
        def matrix(n):
            a, b = (factor[slots[token], expert].astype(float) for factor in pairs[n])
            return matrices[n][expert] + (slots[token] >= 0 and n // 2 in adapted) * b @ a

        gate, up = (matrix(n) @ x[token].astype(float) + biases[n][expert] for n in (0, 1))
        gate = np.minimum(gate, 1)
        return matrix(2) @ (gate / (1 + np.exp(-1.7 * gate)) * (np.clip(up, -1, 1) + 1))

    experts, weights = map(np.asarray, routing)
    expected = [1 + weights[t] @ [through(t, e) for e in experts[t]] for t in range(rows)]
    assert_close(run(padded(x), matrices, factors, biases), np.array(expected), 0.04)


class ForgetsScales(XlaDense):
    def matmul(self, x, weight, float32_result):
        if weight.format == INT8:
            weight = replace(weight, scales=jnp.full_like(weight.scales, 1e-3))
        return super().matmul(x, weight, float32_result)


class HasOneExpert(XlaDense):
    def tiled_matmul(self, tiles, weights, routes):
        return super().tiled_matmul(tiles, weights, routes._replace(experts=0 * routes.experts))


@pytest.mark.pallas
def test_the_start_up_case_tells_right_from_wrong():
    assert dense_error(dense_backend("triton")) < 0.025
    assert dense_error(ForgetsScales()) > 0.5
    assert dense_error(HasOneExpert()) > 0.5
