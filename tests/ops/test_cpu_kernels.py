"""What the CPU kernels promise beyond the shared suites."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.layers.moe import likeliest
from jaxserve.ops.checks.attention_case import AttentionCase
from jaxserve.ops.cpu import CpuAttention, CpuChoice, CpuDense
from jaxserve.ops.formats import FLOATS, INT8
from jaxserve.ops.interface import (
    AttentionOptions,
    LowRank,
    PageShape,
    RaggedBatch,
    Routing,
    Truncation,
)
from jaxserve.ops.noise import gumbel
from jaxserve.ops.quantize import FP8, to_fp8, to_int8
from jaxserve.ops.xla import XlaDense
from tests.ops.backends import cpu_kernels

PAGE = PageShape(16, 2, 64)


@pytest.fixture(params=["cpu", "portable"])
def kernels(request):
    return cpu_kernels(request.param)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16)


def assert_same_bits(result, expected):
    np.testing.assert_array_equal(*(np.asarray(x).view(np.uint8) for x in (result, expected)))


def assert_same_in_any_batch(layer, x, *per_row):
    """`layer(x, *per_row, live)` adds to its 400 rows of `x`, and leaves padding as it was."""
    together = np.asarray(layer(x, *per_row, 400))
    x, *per_row = (np.roll(array, -101, axis=0) for array in (x, *per_row))
    for live in [0, 1, 2, 3, 4, 5, 6, 7, 13, 193]:
        result = np.asarray(layer(x, *per_row, live))
        assert_same_bits(result[:live], together[101 : 101 + live])
        assert_same_bits(result[live:], x[live:])


def stacked_factors(ops, inputs, outputs, rank, gated=False):
    """Of three adapters."""
    pairs = [
        (normal(3, rank, inputs, seed=seed), normal(3, size, rank, seed=seed))
        for seed, size in enumerate(outputs)
    ]
    return jax.jit(jax.vmap(partial(ops.pack_factors, gated=gated)))(pairs)


def expert_layer(ops, gate, up, down, top_k, int8=False):
    gate_up = jax.jit(jax.vmap(partial(ops.pack, gated=True, format=INT8 if int8 else FLOATS)))(
        gate, up
    )
    down = jax.jit(jax.vmap(partial(ops.pack, format=INT8 if int8 else FLOATS)))(down)
    route = partial(likeliest, top_k=top_k)
    return jax.jit(
        lambda x, logits, live: ops.add_experts(x, x, route(logits), gate_up, down, live)
    )


@pytest.mark.parametrize("int8", [False, True])
def test_a_dense_row_is_the_same_in_any_batch_and_beside_any_adapter(kernels, int8):
    ops, x, scale = CpuDense(kernels), normal(400, 250).astype(np.float32), normal(250)
    pack = jax.jit(partial(ops.pack, format=INT8 if int8 else FLOATS), static_argnames="gated")
    gate_up = pack(normal(210, 250), normal(210, 250, seed=1), gated=True)
    down, slots = pack(normal(250, 210)), np.random.default_rng(0).integers(-1, 3, 400, np.int32)
    factors = stacked_factors(ops, 250, [210, 210], 8, True), stacked_factors(ops, 210, [250], 8)

    @jax.jit
    def mlp(x, slots, live):
        first, second = (None if slots is None else LowRank(each, slots) for each in factors)
        hidden = ops.gated_linear(ops.rms_norm(x, scale, 1e-5, live), gate_up, live, first)
        return ops.add_linear(x, hidden, down, live, second)

    assert_same_in_any_batch(mlp, x, slots)
    adapted, plain = np.asarray(mlp(x, slots, 400)), np.asarray(mlp(x, None, 400))
    assert_same_bits(adapted[slots < 0], plain[slots < 0])


@pytest.mark.parametrize("rank", [7, 512])
def test_low_rank_changes_to_matrices_of_unequal_sizes(kernels, rank):
    x, slots, outputs = normal(20, 40), np.int32([2, 0] * 10), (130, 24, 70)

    def changes(ops):
        low_rank = LowRank(stacked_factors(ops, 40, outputs, rank), slots)
        zeros = jax.jit(ops.pack)(*(np.zeros((size, 40), jnp.bfloat16) for size in outputs))
        return np.hstack(jax.jit(ops.linear)(x, zeros, 20, low_rank)).astype(float)

    expected = changes(XlaDense())
    np.testing.assert_allclose(changes(CpuDense(kernels)), expected, atol=0.03 * expected.std())


@pytest.mark.parametrize("slot", [3, -2])
def test_only_a_padding_row_may_have_an_unknown_adapter(slot):
    ops = CpuDense(cpu_kernels())
    low_rank = LowRank(stacked_factors(ops, 8, [4], 2), np.int32([2, slot]))
    linear = partial(jax.jit(ops.linear), normal(2, 8), jax.jit(ops.pack)(normal(4, 8)))
    with pytest.raises(Exception, match="outside the low-rank factors"):
        jax.block_until_ready(linear(2, low_rank))
    jax.block_until_ready(linear(1, low_rank))


@pytest.mark.parametrize("int8", [False, True])
def test_a_routed_row_is_the_same_in_any_batch(kernels, int8):
    gate, up, down = normal(6, 45, 70), normal(6, 45, 70, seed=1), normal(6, 70, 45)
    layer = expert_layer(CpuDense(kernels), gate, up, down, top_k=3, int8=int8)
    assert_same_in_any_batch(layer, normal(400, 70).astype("f"), normal(400, 6).astype("f"))


def test_tied_and_nan_router_logits_choose_the_first_experts(kernels):
    x, matrices = normal(4, 33).astype("f"), [normal(5, 33, 33, seed=seed) for seed in range(3)]
    router = np.float32([[1] * 5, [np.nan] * 5, [0, 2, 0, 0, 0], [0, np.nan, 1, np.nan, 2]])
    first_two = expert_layer(XlaDense(), *(stack[:2] for stack in matrices), top_k=2)
    expected = np.asarray(first_two(x, router[:, :2], 4))
    for stack in matrices:
        stack[2:] = np.nan
    result = expert_layer(CpuDense(kernels), *matrices, top_k=2)(x, router, 4)
    np.testing.assert_allclose(result, expected, atol=1)
    assert np.isnan(expected).all(axis=1).tolist() == [False, True, False, True]


def test_fp8_kv_gives_back_every_bfloat16_as_quantize_rounds_it(kernels):
    ops, ids = CpuAttention(kernels), np.arange(257, dtype=np.int32)
    values = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).reshape(256, 1, 256)
    zeros, batch = np.zeros_like(values), RaggedBatch(ids[:-1, None], np.ones(256, np.int32), ids)
    kv = ops.write_kv(ops.allocate(256, PageShape(16, 1, 256), FP8), zeros, values, 16 * ids[:-1])
    result = ops.attend(zeros, kv, batch, AttentionOptions(1))
    np.testing.assert_array_equal(result.astype("f"), jax.jit(to_fp8)(values).astype("f"))


def test_int8_kv_holds_what_quantize_gives(kernels):
    ops, keys = CpuAttention(kernels), normal(16, 1, 70)
    keys[0], keys[1, 0, 9], keys[2, 0, :4] = 0, np.nan, [127, 0.5, 1.5, -2.5]
    kv = ops.allocate(1, PageShape(16, 1, 70), jnp.int8)
    half = np.asarray(ops.write_kv(kv, keys, keys, np.arange(16, dtype="i")).blocks)[0, 0, 0, 0]
    stored = half[: 16 * 70].reshape(35, 16, 2).swapaxes(0, 1).reshape(16, 70)
    codes, scales = map(np.asarray, to_int8(keys[:, 0]))
    np.testing.assert_allclose(half[-64:].view(np.float32), scales, rtol=2e-7)
    np.testing.assert_array_equal(stored[~np.isnan(scales)], codes[~np.isnan(scales)])


@pytest.mark.parametrize(
    ("window", "stored_as"), [(None, None), (300, None), (300, jnp.int8), (None, FP8)]
)
def test_attention_is_the_same_however_a_prompt_is_chunked(kernels, window, stored_as):
    ops = CpuAttention(kernels)
    case = AttentionCase.random(
        [600], [600], 2, PageShape(32, 2, 80), padding=0, stored_as=stored_as
    )
    kv, attend = (
        case.stored_by(ops),
        jax.jit(partial(ops.attend, options=AttentionOptions(0.3, window))),
    )
    whole = np.asarray(attend(case.queries, kv, case.batch))
    for start, count in [(0, 1), (7, 2), (254, 3), (255, 4), (323, 5), (599, 1), (201, 333)]:
        batch = RaggedBatch(case.batch.page_table, np.int32([start + count]), np.int32([0, count]))
        chunk = np.asarray(attend(np.roll(case.queries, -start, axis=0), kv, batch))
        assert_same_bits(chunk[:count], whole[start : start + count])


@pytest.mark.parametrize("stored_as", [None, jnp.int8])
@pytest.mark.parametrize(("group", "page"), [(1, PageShape(48, 1, 2)), (50, PageShape(16, 1, 70))])
def test_unusual_heads_and_pages(kernels, group, page, stored_as):
    case = AttentionCase.random([3, 1], [290, 9], group, page, stored_as=stored_as)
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
        return kv, ops.attend(new, kv, batch, AttentionOptions(1))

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
        ops.attend(normal(2, 2, 64), kv, batch, AttentionOptions(1)).block_until_ready()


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
        (PageShape(16, 1, 514), jnp.bfloat16, "up to 512"),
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
    with pytest.raises(ValueError, match="the factors fit"):
        ops.linear(normal(1, 8), weight, live, LowRank(stacked_factors(ops, 8, [5], 2), live[None]))


@pytest.mark.parametrize(
    ("chosen", "width", "message"),
    [(2, 4, "does not exist"), (-1, 4, "does not exist"), (1, 6, "what gate_up gives")],
)
def test_mismatched_experts(chosen, width, message):
    ops, x, gate = CpuDense(cpu_kernels()), normal(1, 8), normal(2, 4, 8)
    gate_up = jax.vmap(partial(ops.pack, gated=True))(gate, gate)
    down = jax.vmap(ops.pack)(normal(2, 8, width))
    routing = Routing(np.int32([[chosen]]), np.float32([[1]]))
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(jax.jit(ops.add_experts)(x, x, routing, gate_up, down, 1))
