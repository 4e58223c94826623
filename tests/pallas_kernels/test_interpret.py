"""What the suite that all backends share (tests/ops/test_attention.py) doesn't reach."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.checks.attention_case import AttentionCase
from jaxserve.ops.interface import PageShape
from jaxserve.ops.pallas import PallasAttention
from pallas_kernels import MosaicTuning, Tiling, TritonTuning, mosaic_attention, triton_attention
from pallas_kernels.byte_pairs import as_pairs, widen_pairs
from pallas_kernels.work_list import SplitList
from tests.ops.backends import require_pallas

# A wrong count of arrivals at a barrier hangs the interpreter where no signal reaches it.
pytestmark = [pytest.mark.pallas, pytest.mark.timeout(200, method="thread")]

# Each block gets several jobs and goes round its ring of stages, and the first request splits.
CROWDED = MosaicTuning(
    Tiling(2, 64, 2), Tiling(1, 64, 2), pieces_per_block=3, min_piece_keys=64, blocks=2
)
KERNELS = {
    "mosaic": partial(mosaic_attention, tuning=CROWDED),
    "triton": partial(
        triton_attention, tuning=TritonTuning(pieces_per_block=3, min_piece_keys=64, blocks=2)
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_step_that_writes_donated_pages_and_attends_through_a_window(name, capfd):
    require_pallas(name)
    window, page = 100, PageShape(32, 1, 64)
    case = AttentionCase.random([3, 18, 1], [299, 170, 9], 16, page)
    table = np.array(case.batch.page_table)
    keys, values = case.keys.copy(), case.values.copy()
    for request, expired in ((0, 6), (1, 1)):
        keys[table[request, :expired]] = values[table[request, :expired]] = np.nan
        table[request, :expired] = 10**6
    fresh = table[2, 0]
    keys[fresh] = values[fresh] = np.nan

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(keys, values, queries):
        keys, values = (
            keys.at[fresh].set(case.keys[fresh]),
            values.at[fresh].set(case.values[fresh]),
        )
        attend = partial(KERNELS[name], scale=case.scale, window=window, interpret=True)
        return keys, values, 2 * attend(queries, keys, values, table, *case.batch[1:])

    pool = jax.device_put((keys, values), may_alias=False)
    *_, result = step(*pool, case.queries)

    expected = case.expected(window=window)
    np.testing.assert_allclose(np.asarray(result, float)[: len(expected)] / 2, expected, atol=0.02)
    assert pool[0].is_deleted()
    assert "RACE DETECTED" not in capfd.readouterr().out  # jax 0.11.2 only prints a race


@pytest.mark.parametrize("name", KERNELS)
def test_a_short_turn_and_a_decode_on_long_prefixes_are_split_and_merged(name, capfd, monkeypatch):
    """Mosaic's second consumer gets one token of the turn. A merge of nothing must show."""
    require_pallas(name)
    case = AttentionCase.random([1, 5], [200, 330], 16, PageShape(64, 1, 64))

    def errors():
        jax.clear_caches()
        operands = case.queries, case.keys, case.values, *case.batch
        result = KERNELS[name](*operands, scale=case.scale, interpret=True)
        return np.abs(np.asarray(result, float)[:6] - case.expected()).max(axis=(1, 2))

    assert (errors() < 0.02).all()
    assert "RACE DETECTED" not in capfd.readouterr().out
    with monkeypatch.context() as patch:
        patch.setattr(SplitList, "num_jobs", lambda self, q_heads: 0 * self.used[0])
        assert not (errors() < 0.02).any()
    jax.clear_caches()


def test_the_widener_goes_round_its_rings_from_job_to_job(capfd):
    require_pallas("mosaic")
    case = AttentionCase.random([5, 1], [135, 170], 16, PageShape(32, 1, 128), stored_as=jnp.int8)
    sizes = np.random.default_rng(1).uniform(0.2, 1.2, (*case.keys.shape[:3], 1))
    case = replace(case, values=(sizes * case.values).astype(jnp.bfloat16))
    kv = case.stored_by(PallasAttention("mosaic"))
    attend = partial(mosaic_attention, tuning=replace(CROWDED, blocks=1), interpret=True)

    result = attend(case.queries, kv.keys, kv.values, *case.batch, kv.scales, scale=case.scale)

    np.testing.assert_allclose(np.asarray(result, float)[:6], case.expected(), atol=0.02)
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_every_code_widens_exactly(dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    codes = np.stack([codes, codes[::-1]])  # Each is the low byte of a pair once.
    widened = jax.jit(lambda codes: widen_pairs(as_pairs(codes), dtype))(codes)
    np.testing.assert_array_equal(np.asarray(widened, float), codes.astype(float))
