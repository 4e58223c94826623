"""The one suite that every attention backend passes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.attention_case import AttentionCase
from jaxserve.ops.interface import PageShape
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
    result = jax.jit(lambda *args: backend.attend(*args, scale=case.scale))(
        case.queries, kv, case.batch
    )
    expected = replace(case, keys=keys, values=values).expected()
    np.testing.assert_allclose(np.asarray(result, float), expected, atol=BFLOAT16_BOUND)


def test_every_leaf_leads_with_the_page_axis(backend):
    kv = backend.allocate(7, PageShape(16, 2, 64), jnp.bfloat16)
    assert {len(leaf) for leaf in jax.tree.leaves(kv)} == {7}


@pytest.mark.parametrize("name", HOST_BACKENDS)
@pytest.mark.parametrize("head_dim", [16, 80, 256])
def test_other_head_sizes_on_the_host(name, head_dim):
    case = AttentionCase.random([1, 21], [40, 90], 4, PageShape(16, 2, head_dim))
    assert_attends(attention_backend(name), case)


def test_reference_in_float32():
    case = AttentionCase.random([1, 70], [600, 333], 6, PageShape(8, 2, 32), jnp.float32)
    assert_attends(XlaAttention(), case, bound=1e-5)
