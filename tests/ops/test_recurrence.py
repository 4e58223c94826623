"""The one suite that every backend's recurrence passes."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.cache.spec import RecurrentState
from jaxserve.ops.checks.recurrence_case import RecurrenceCase
from jaxserve.ops.interface import RowBatch
from tests.ops.backends import DENSE_BACKENDS, HOST_BACKENDS, recurrence_backend

DELTA = RecurrentState(0, 0, 2, 4, key_dim=32, value_dim=64, is_delta=True)


def batch_of(*requests):
    """Each is a row, a first token, a length and a position. A padding request follows."""
    rows, starts, lengths, positions = np.array([*requests, (10**6, 0, 0, 0)], np.int32).T
    return RowBatch(rows, starts, lengths, lengths, positions)


@pytest.mark.parametrize("name", DENSE_BACKENDS)
@pytest.mark.parametrize(
    "state", [DELTA, RecurrentState(0, 0, 1, 3, 16, 16)], ids=["delta", "mamba"]
)
def test_prefills_decodes_and_drafts_in_one_batch(name, state):
    case = RecurrenceCase.random([70, 1, 4, 32, 2, *[5] * 8], state)
    assert case.error(recurrence_backend(name)) < 1e-4


@pytest.mark.parametrize("name", HOST_BACKENDS)
def test_sizes_that_fill_no_vector(name):
    case = RecurrenceCase.random([9, 1], replace(DELTA, key_dim=5, value_dim=43))
    assert case.error(recurrence_backend(name)) < 1e-4


@pytest.mark.parametrize("name", ["xla", pytest.param("triton", marks=pytest.mark.pallas)])
def test_a_chunk_of_one_repeated_key_keeps_its_digits(name):
    case = RecurrenceCase.random([64], DELTA)
    keys, ones = np.repeat(case.writes.keys[:1], 65, 0), np.ones_like(case.writes.rates)
    writes = case.writes._replace(keys=keys, rates=ones, log_decays=0 * ones)
    assert replace(case, writes=writes).error(recurrence_backend(name)) < 1e-4


def test_the_cpu_gives_the_same_bits_however_a_sequence_is_cut():
    ops, case = recurrence_backend("cpu"), RecurrenceCase.random([50], DELTA)
    scan = jax.jit(partial(ops.scan, is_delta=True, max_drafts=0))
    whole, last = scan(case.matrices, case.queries, case.writes, batch_of((0, 0, 50, 0)))
    matrices = case.matrices
    for start, end in (0, 1), (1, 18), (18, 19), (19, 50):
        part, matrices = scan(
            matrices, case.queries, case.writes, batch_of((0, start, end - start, start))
        )
        np.testing.assert_array_equal(part[start:end], whole[start:end])
    np.testing.assert_array_equal(matrices[0], last[0])


@pytest.mark.parametrize("name", HOST_BACKENDS)
@pytest.mark.parametrize("silu", [False, True])
def test_a_convolution_goes_on_from_its_window_after_rejected_drafts(name, silu):
    rng, channels = np.random.default_rng(0), 1030
    x = rng.standard_normal((2, 20, channels), np.float32)
    taps, bias = (
        rng.standard_normal(shape).astype(jnp.bfloat16) for shape in ((4, channels), channels)
    )
    padded = np.pad(x, ((0, 0), (3, 0), (0, 0)))
    expected = sum(padded[:, n : n + 20] * taps[n].astype(float) for n in range(4)) + bias.astype(
        float
    )
    expected = expected / (1 + np.exp(-expected)) if silu else expected

    convolve = jax.jit(partial(recurrence_backend(name).convolve, silu=silu))
    windows = np.full((3, 3 + 2, channels), np.nan, np.float32)
    for (start, end), (other, other_end) in (
        ((0, 1), (0, 9)),
        ((1, 12), (9, 10)),
        ((12, 13), (10, 11)),
    ):
        rejected = np.full((2 * (end - start == 1), channels), np.nan, np.float32)
        first = np.concatenate([x[0, start:end], rejected])
        flat = np.full((16, channels), np.nan, np.float32)
        flat[: len(first)], flat[len(first) :][: other_end - other] = first, x[1, other:other_end]
        batch = batch_of((2, 0, len(first), start), (0, len(first), other_end - other, other))
        out, windows = convolve(windows, flat, taps, bias, batch)
        np.testing.assert_allclose(out[: end - start], expected[0, start:end], atol=1e-5)
        second = out[len(first) :][: other_end - other]
        np.testing.assert_allclose(second, expected[1, other:other_end], atol=1e-5)


def test_the_cpu_refuses_a_row_outside_the_state():
    case = RecurrenceCase.random([2], DELTA)
    with pytest.raises(Exception, match="outside the batch or the recurrent state"):
        operands = case.matrices, case.queries, case.writes, batch_of((2, 0, 2, 0))
        jax.block_until_ready(recurrence_backend("cpu").scan(*operands, True, 0))


@pytest.mark.parametrize("name", ["xla", "cpu"])
def test_a_state_comes_back_from_pages_bit_for_bit(name):
    ops, rng = recurrence_backend(name), np.random.default_rng(0)
    states = [
        rng.integers(2**32, size=size, dtype=np.uint32).view(np.float32)
        for size in ((3, 701), (3, 4, 9))
    ]
    pools = [jnp.zeros((9, 16, 20), dtype) for dtype in (jnp.bfloat16, jnp.int8, jnp.float32)]
    blocks, nowhere = np.int32([7, 2]), np.int32([99, 99])
    pools = jax.jit(ops.save)(pools, states, np.int32(1), blocks)
    pools = jax.jit(ops.save)(pools, states, np.int32(0), nowhere)
    restored = jax.jit(ops.restore)(states, pools, np.int32(2), blocks)
    for new, old in zip(restored, states, strict=True):
        assert np.asarray(new).tobytes() == old[[0, 1, 1]].tobytes()
    assert not any(np.asarray(pool)[[0, 1, 3, 6, 8]].any() for pool in pools)
