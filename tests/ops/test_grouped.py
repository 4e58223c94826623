"""Every backend's products with grouped codes, against a float64 reading of the codes."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxserve.compilation.fingerprint import cpu_features
from jaxserve.ops.checks.random_codes import random_matrix
from jaxserve.ops.formats import INT4, Grouped
from jaxserve.ops.interface import Routing
from tests.ops.backends import DENSE_BACKENDS, dense_backend

FORMATS = [
    Grouped("uint4", 32, is_indexed=True),
    Grouped("uint4", 12),
    Grouped("uint8", 64),
    Grouped("fp4", 16),
    Grouped("fp8"),
    INT4,
]
_FLOATS = {"fp4": ml_dtypes.float4_e2m1fn, "fp8": ml_dtypes.float8_e4m3fn}

pytestmark = pytest.mark.parametrize("backend", DENSE_BACKENDS)


def values_of(matrix):
    code, size = matrix.format.code, matrix.format.size
    index = np.arange(matrix.codes.shape[-1]) // size if matrix.index is None else matrix.index
    entries = np.take_along_axis(matrix.entries, np.broadcast_to(index, matrix.codes.shape), -1)
    if code == "compact4":
        scales = 2.0 ** (entries >> 6) * (1 + (entries >> 2 & 15) / 16)
        scales = scales * matrix.scales * matrix.balance[..., None, :]
        return (matrix.codes - 6.0 - (entries & 3)) * scales
    if code in _FLOATS:
        values = matrix.codes.view(_FLOATS[code]).astype(float)
    else:
        values, entries = matrix.codes - (entries & 255), entries & ~255
    scales = entries if code == "fp4" else entries.view(np.float32)
    return values * scales.astype(float) * matrix.scales


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(jnp.bfloat16)


@pytest.mark.parametrize("format", FORMATS, ids=lambda own: f"{own.code}-{own.size}")
def test_products_at_sizes_that_fill_no_word_or_panel(backend, format):
    ops, x = dense_backend(backend), normal(9, 403)
    first, second = (random_matrix(format, (size, 403), size) for size in (70, 5))
    second = replace(second, index=first.index, balance=first.balance)

    @jax.jit
    def run(x, *matrices):
        weight = ops.pack_quantised(*matrices)
        return ops.linear(x, weight, jnp.int32(len(x))), ops.unpack(weight)

    products, unpacked = run(x, first, second)
    for product, back, matrix in zip(products, unpacked, (first, second), strict=True):
        np.testing.assert_allclose(np.float32(back), values_of(matrix), rtol=2**-7)
        expected = x.astype(float) @ values_of(matrix).T
        np.testing.assert_allclose(np.float32(product), expected, atol=0.03)
    if backend in ("cpu", "portable"):
        np.testing.assert_array_equal(run(x[:1], first, second)[0][0], products[0][:1])


@pytest.mark.parametrize(
    ("format", "most"),
    [(INT4, 0.012), (Grouped("uint4", 64), 1e-4), (Grouped("fp4", 16), 1e-4)],
    ids=["int4", "uint4", "fp4"],
)
def test_four_bits_multiply_as_integers_whatever_the_batch(backend, format, most):
    if backend not in ("cpu", "portable") or "avx2" not in cpu_features():
        pytest.skip("only the kernels for x86 do")
    ops, x, matrix = dense_backend(backend), normal(200, 128), random_matrix(format, (70, 128))
    x[1], x[2], x[3, 40], x[4] = 0, x[2] * 1e20, np.nan, 1
    matrix.codes[0] = 7 if format.code == "fp4" else 15  # With row 4, the largest sum there is.
    weight = jax.jit(ops.pack_quantised)(matrix)
    multiply = jax.jit(lambda x: ops.logits(x, weight, jnp.int32(len(x))))

    product, expected = np.asarray(multiply(x)), x.astype(float) @ values_of(matrix).T
    assert np.isnan(product[3]).all()
    errors, sizes = (
        np.linalg.norm(np.delete(own, 3, 0), axis=1) for own in (product - expected, expected)
    )
    assert (errors <= most * sizes).all()
    np.testing.assert_array_equal(multiply(x[199:]), product[199:])


@pytest.mark.parametrize(
    ("format", "width", "inner"),
    [(FORMATS[0], 72, 44), (Grouped("fp4", 32), 96, 64), (INT4, 96, 64)],
)
def test_each_expert_has_its_own_codes_and_order_of_inputs(backend, format, width, inner):
    ops, x = dense_backend(backend), normal(6, width)
    gate, up, down = (
        random_matrix(format, shape, seed)
        for seed, shape in enumerate([(3, inner, width), (3, inner, width), (3, width, inner)])
    )
    up, chosen = replace(up, index=gate.index, balance=gate.balance), np.int32([2, 0, 1, 1, 2, 0])

    @jax.jit
    def run(gate, up, down):
        gate_up = jax.vmap(partial(ops.pack_quantised, gated=True))(gate, up)
        weights = gate_up, jax.vmap(ops.pack_quantised)(down)
        routing = Routing(jnp.asarray(chosen)[:, None], jnp.ones((6, 1)))
        return ops.add_experts(jnp.zeros(x.shape), jnp.asarray(x), routing, *weights, jnp.int32(6))

    def times(matrix, rows):
        return np.einsum("toi,ti->to", values_of(matrix)[chosen], rows.astype(float))

    hidden = times(gate, x) / (1 + np.exp(-times(gate, x))) * times(up, x)
    most = 0.12 if format == INT4 else 0.04  # It alone may round its inputs to 8 bits.
    np.testing.assert_allclose(run(gate, up, down), times(down, hidden), atol=most)


def test_a_table_gives_its_rows(backend):
    ops, table = dense_backend(backend), random_matrix(Grouped("uint4", 64), (130, 75))
    ids = np.int32([129, 0, 64])
    rows = jax.jit(lambda table: ops.embed(ids, ops.pack_quantised(table)))(table)
    np.testing.assert_allclose(rows, values_of(table)[ids], rtol=2**-7)


def test_int4_keeps_an_inputs_small_weights_beside_large_ones(backend):
    ops, matrix = dense_backend(backend), normal(256, 64)
    matrix[128:, 3] /= 4  # As in the values, beside the queries.
    matrix[:, 40] /= 32
    rounded = jax.jit(lambda own: ops.unpack(ops.pack(own[:128], own[128:], format=INT4)))(matrix)
    second = np.float32(matrix[128:])
    errors = np.linalg.norm(np.float32(rounded[1]) - second, axis=0)
    assert (errors < 0.16 * np.linalg.norm(second, axis=0)).all()
