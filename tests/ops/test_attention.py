"""The one suite that every attention backend passes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.checks.attention_case import AttentionCase
from jaxserve.ops.interface import AttentionOptions, PageShape
from jaxserve.ops.xla import XlaAttention
from tests.ops.backends import HOST_BACKENDS, PALLAS_BACKENDS, attention_backend

BFLOAT16_BOUND = 0.02


@pytest.fixture(params=HOST_BACKENDS + PALLAS_BACKENDS)
def backend(request):
    return attention_backend(request.param)


def assert_attends(backend, case, bound=BFLOAT16_BOUND, **mask):
    np.testing.assert_allclose(case.run(backend, **mask), case.expected(**mask), atol=bound)


@pytest.mark.parametrize(
    ("group", "page"),
    [
        (3, PageShape(16, 2, 64)),
        (4, PageShape(32, 1, 128)),
        (1, PageShape(64, 2, 64)),
        (7, PageShape(16, 1, 128)),
    ],
)
def test_ragged_rows(backend, group, page):
    case = AttentionCase.random([1, 37, 4, 1], [65, 150, 64, 1], group * page.kv_heads, page)
    assert_attends(backend, case)


def test_one_whole_chunk_with_no_padding(backend):
    assert_attends(backend, AttentionCase.random([128], [128], 2, PageShape(16, 1, 64), padding=0))


def test_decodes_of_skewed_lengths(backend):
    assert_attends(backend, AttentionCase.random([1] * 3, [700, 3, 17], 4, PageShape(16, 1, 64)))


@pytest.mark.parametrize("mask", [{"window": 40}, {"causal": False}])
def test_masks(backend, mask):
    case = AttentionCase.random([1, 50, 5], [300, 200, 5], 2, PageShape(16, 1, 64))
    assert_attends(backend, case, **mask)


@pytest.mark.parametrize(
    "options",
    [{"sinks": np.array([-1, 5, 3, 0, 2, 6], jnp.bfloat16)}, {"soft_cap": 0.75}],
    ids=["sinks", "cap"],
)
def test_sinks_and_soft_caps(backend, options):
    """The first request's keys are split, and its sink must count once."""
    case = AttentionCase.random([1, 30, 2], [600, 70, 2], 6, PageShape(16, 2, 64))
    assert np.abs(case.expected(**options) - case.expected())[0].max() > 2 * BFLOAT16_BOUND
    assert_attends(backend, case, **options)


@pytest.mark.parametrize("head_dim", [96, 512])
def test_head_sizes_that_a_gpu_pads_or_hands_to_triton(backend, head_dim):
    assert_attends(backend, AttentionCase.random([1, 21], [40, 30], 2, PageShape(16, 1, head_dim)))


@pytest.mark.parametrize("stored_as", [jnp.bfloat16, jnp.int8])
def test_a_pool_is_recut_for_fewer_and_larger_heads(backend, stored_as):
    case = AttentionCase.random([1, 9], [40, 30], 2, PageShape(16, 1, 128), stored_as=stored_as)
    keys, values = (pool.reshape(-1, 1, 128) for pool in (case.keys, case.values))

    @jax.jit
    def run(queries, keys, values):
        pool = backend.allocate(len(case.keys) // 2, PageShape(16, 4, 64), stored_as)
        kv = backend.recut(pool, len(case.keys), PageShape(16, 1, 128))
        kv = backend.write_kv(kv, keys, values, jnp.arange(len(keys), dtype=jnp.int32))
        return backend.attend(queries, kv, case.batch, AttentionOptions(case.scale))

    result = np.asarray(run(case.queries, keys, values), float)[:10]
    np.testing.assert_allclose(result, case.expected(), atol=BFLOAT16_BOUND)


@pytest.mark.parametrize("stored_as", [jnp.int8, jnp.float8_e4m3fn])
def test_quantised_pages(backend, stored_as):
    case = AttentionCase.random([1, 37], [300, 77], 4, PageShape(16, 2, 64), stored_as=stored_as)
    # Each token and head has a size of its own, so that a misplaced scale shows.
    sizes = np.random.default_rng(1).uniform(0.2, 1.2, (2, *case.keys.shape[:3], 1))
    keys, values = (sizes * (case.keys, case.values)).astype(jnp.bfloat16)
    assert_attends(backend, case := replace(case, keys=keys, values=values))
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(case.stored_by(backend)))
    assert 1.85 * stored <= keys.nbytes + values.nbytes


def test_pages_before_the_window_may_hold_anything_at_head_size_256(backend):
    case = AttentionCase.random([1, 20], [150, 100], 2, PageShape(16, 1, 256))
    expected, table = case.expected(window=30), np.array(case.batch.page_table)
    for request, expired in ((0, 7), (1, 3)):
        case.keys[table[request, :expired]] = case.values[table[request, :expired]] = np.nan
    np.testing.assert_allclose(case.run(backend, window=30), expected, atol=BFLOAT16_BOUND)


def test_skipped_slots_and_neighbours_are_not_written(backend):
    case = AttentionCase.random([1], [32], 2, PageShape(16, 1, 64), padding=0)
    page = int(case.batch.page_table[0, 1])
    keys, values = case.keys.copy(), case.values.copy()
    keys[page, 5], values[page, 5] = case.queries[0, :1], 3
    poison = np.full_like(keys[0, 0], np.nan)

    kv = jax.jit(backend.write_kv)(
        case.stored_by(backend),
        np.stack([keys[page, 5], poison]),
        np.stack([values[page, 5], poison]),
        np.int32([page * 16 + 5, -1]),
    )
    result = jax.jit(lambda *args: backend.attend(*args, AttentionOptions(case.scale)))(
        case.queries, kv, case.batch
    )
    expected = replace(case, keys=keys, values=values).expected()
    np.testing.assert_allclose(np.asarray(result, float), expected, atol=BFLOAT16_BOUND)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8, jnp.float8_e4m3fn])
def test_every_leaf_leads_with_the_page_axis(backend, dtype):
    kv = backend.allocate(7, PageShape(16, 2, 64), dtype)
    assert {len(leaf) for leaf in jax.tree.leaves(kv)} == {7}


@pytest.mark.parametrize("name", HOST_BACKENDS)
@pytest.mark.parametrize("head_dim", [16, 80, 256])
def test_other_head_sizes_on_the_host(name, head_dim):
    case = AttentionCase.random([1, 21], [40, 90], 4, PageShape(16, 2, head_dim))
    assert_attends(attention_backend(name), case)


def test_reference_in_float32():
    case = AttentionCase.random([1, 70], [600, 333], 6, PageShape(8, 2, 32), jnp.float32)
    assert_attends(XlaAttention(), case, bound=1e-5)
