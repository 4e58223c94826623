"""What the CPU kernels promise beyond the shared suites."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.attention_case import AttentionCase
from jaxserve.ops.cpu import CpuAttention, CpuChoice, CpuDense
from jaxserve.ops.interface import PageShape, RaggedBatch, Truncation
from jaxserve.ops.noise import gumbel
from tests.ops.backends import cpu_kernels

PAGE = PageShape(16, 2, 64)


@pytest.fixture(params=["cpu", "portable"])
def kernels(request):
    return cpu_kernels(request.param)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16)


def assert_same_bits(result, expected):
    np.testing.assert_array_equal(*(np.asarray(x).view(np.uint8) for x in (result, expected)))


def test_a_dense_row_is_the_same_in_any_batch(kernels):
    ops, x = CpuDense(kernels), normal(400, 250).astype(np.float32)
    gate_up = jax.jit(partial(ops.pack, gated=True))(normal(210, 250), normal(210, 250, seed=1))
    down, scale = jax.jit(ops.pack)(normal(250, 210)), normal(250)

    @jax.jit
    def mlp(x, live):
        hidden = ops.gated_linear(ops.rms_norm(x, scale, 1e-5, live), gate_up, live)
        return ops.add_linear(x, hidden, down, live)

    together = np.asarray(mlp(x, 400))
    for live in [0, 1, 2, 3, 4, 5, 6, 7, 13, 193]:
        result = np.asarray(mlp(np.roll(x, -101, axis=0), live))
        assert_same_bits(result[:live], together[101 : 101 + live])
        assert_same_bits(result[live:], np.roll(x, -101, axis=0)[live:])


@pytest.mark.parametrize("window", [None, 300])
def test_attention_is_the_same_however_a_prompt_is_chunked(kernels, window):
    ops = CpuAttention(kernels)
    case = AttentionCase.random([600], [600], 2, PageShape(32, 2, 80), padding=0)
    kv, attend = case.stored_by(ops), jax.jit(partial(ops.attend, scale=0.3, window=window))
    whole = np.asarray(attend(case.queries, kv, case.batch))
    for start, count in [(0, 1), (7, 2), (254, 3), (255, 4), (323, 5), (599, 1), (201, 333)]:
        batch = RaggedBatch(case.batch.page_table, np.int32([start + count]), np.int32([0, count]))
        chunk = np.asarray(attend(np.roll(case.queries, -start, axis=0), kv, batch))
        assert_same_bits(chunk[:count], whole[start : start + count])


@pytest.mark.parametrize(("group", "page"), [(1, PageShape(48, 1, 2)), (50, PageShape(16, 1, 70))])
def test_unusual_heads_and_pages(kernels, group, page):
    case = AttentionCase.random([3, 1], [290, 9], group, page)
    np.testing.assert_allclose(case.run(CpuAttention(kernels)), case.expected(), atol=0.02)


def test_pages_before_the_window_may_be_gone(kernels):
    case = AttentionCase.random([9], [400], 2, PAGE)
    table = case.batch.page_table.at[0, : (400 - 9 - 39) // 16].set(10**6)
    freed = replace(case, batch=case.batch._replace(page_table=table))
    result = freed.run(CpuAttention(kernels), window=40)
    np.testing.assert_allclose(result, case.expected(window=40), atol=0.02)


def test_choice_over_a_real_vocabulary(kernels):
    ops, rng, rows = CpuChoice(kernels), np.random.default_rng(0), 8
    logits = rng.standard_normal((rows, 49152), np.float32) * np.float32([[0.1], [3]] * 4)
    keys, ones = rng.integers(2**32, size=(rows, 2), dtype=np.uint32), np.ones(rows, np.float32)
    top_k = np.int32([1, 2, 50, 51, 3000, 3001, 49000, 49151])
    cutoff = jax.jit(ops.cutoff)(logits, ones, Truncation(0 * ones, top_k, ones), rows)
    is_kept = logits >= np.asarray(cutoff)[:, None]
    np.testing.assert_array_equal(cutoff, np.sort(logits)[np.arange(rows), -top_k])
    scores = np.where(is_kept, logits + jax.jit(gumbel, static_argnums=1)(keys, 49152), -np.inf)
    tokens = jax.jit(ops.draw)(logits, ones, cutoff, keys, rows - 1)
    assert tokens.tolist() == [*scores.argmax(axis=1)[:-1], 0]


def test_callers_on_several_threads_get_their_own_results():
    ops = CpuDense(cpu_kernels())
    weight = jax.jit(ops.pack)(normal(512, 512) / jnp.bfloat16(22))

    @jax.jit
    def chain(x):
        return jax.lax.fori_loop(0, 200, lambda _, x: ops.linear(x, weight, jnp.int32(4))[0], x)

    inputs = [normal(4, 512, seed=seed) for seed in range(24)]
    alone = [np.asarray(chain(x)) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(lambda x: np.asarray(chain(x)), inputs)), alone)


def test_kv_is_neither_copied_nor_shared_between_layers():
    ops, new = CpuAttention(cpu_kernels()), normal(1, 2, 64)
    allocate = jax.jit(lambda: [ops.allocate(64, PAGE, jnp.bfloat16) for _ in range(2)])
    assert " copy(" not in allocate.lower().compile().as_text()
    kv, _ = allocate()
    batch = RaggedBatch(np.int32([[0]]), np.int32([1]), np.int32([0, 1]))

    def step(kv):
        kv = ops.write_kv(kv, new, new, np.int32([0]))
        return kv, ops.attend(new, kv, batch, scale=1)

    compiled = jax.jit(step, donate_argnums=0).lower(kv).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < kv.blocks.nbytes
    address = kv.blocks.unsafe_buffer_pointer()
    assert compiled(kv)[0].blocks.unsafe_buffer_pointer() == address


@pytest.mark.parametrize(
    ("table", "kv_len", "queries", "message"),
    [
        ([0, 4], 17, 1, "outside the KV pool"),
        ([0, 1], 33, 1, "outgrows its page table"),
        ([0, 1], 1, 2, "more queries than keys"),
        ([0, 1], 9, 3, "query_starts"),
    ],
)
def test_attention_refuses_to_leave_its_buffers(table, kv_len, queries, message):
    ops = CpuAttention(cpu_kernels())
    kv = ops.allocate(4, PAGE, jnp.bfloat16)
    batch = RaggedBatch(np.int32([table]), np.int32([kv_len]), np.int32([0, queries]))
    with pytest.raises(Exception, match=message):
        ops.attend(normal(2, 2, 64), kv, batch, scale=1).block_until_ready()


def test_a_slot_outside_the_pool_is_refused():
    ops, new = CpuAttention(cpu_kernels()), normal(1, 2, 64)
    kv = ops.allocate(4, PAGE, jnp.bfloat16)
    with pytest.raises(Exception, match="outside the KV pool"):
        jax.block_until_ready(ops.write_kv(kv, new, new, np.int32([64])))


@pytest.mark.parametrize(
    ("page", "dtype", "message"),
    [
        (PAGE, jnp.float32, "bfloat16"),
        (PageShape(24, 1, 64), jnp.bfloat16, "multiple of 16"),
        (PageShape(16, 1, 63), jnp.bfloat16, "even head size"),
        (PageShape(16, 1, 258), jnp.bfloat16, "up to 256"),
    ],
)
def test_unsupported_pages(page, dtype, message):
    with pytest.raises(ValueError, match=message):
        CpuAttention(cpu_kernels()).allocate(1, page, dtype)


def test_mismatched_dense_operands():
    ops, live = CpuDense(cpu_kernels()), np.int32(1)
    weight = jax.jit(ops.pack)(normal(4, 8))
    with pytest.raises(ValueError, match="bfloat16 weights"):
        ops.pack(np.zeros((4, 8), np.float32))
    with pytest.raises(ValueError, match=r"x must have shape \(1, 8\)"):
        ops.linear(normal(1, 6), weight, live)
    with pytest.raises(ValueError, match="residual must have shape"):
        ops.add_linear(normal(1, 3), normal(1, 8), weight, live)
