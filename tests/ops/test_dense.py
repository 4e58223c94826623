"""The one suite that every backend's dense layers pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ops.backends import HOST_BACKENDS, dense_backend


@pytest.fixture(params=HOST_BACKENDS)
def ops(request):
    return dense_backend(request.param)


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
