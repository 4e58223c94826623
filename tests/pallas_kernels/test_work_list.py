"""The lists decide every address that a kernel touches, and no tool checks those of a TMA copy."""

from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels import work_list
from pallas_kernels.problem import Problem
from pallas_kernels.work_list import WHOLE, Split, Tile

TOKENS, REQUESTS, PAGE = 96, 8, 16
SHORT, SHARES, MAX_PIECES = 4, 9, 6


@partial(jax.jit, static_argnums=0)
def make_lists(problem, kv_lens, starts):
    long = work_list.cut_queries(problem, kv_lens, starts, 2 * SHORT, longer_than=SHORT)
    short, splits = work_list.cut_keys(
        work_list.short_requests(problem, kv_lens, starts, SHORT),
        step_keys=64,
        shares=SHARES,
        min_keys=64,
        max_pieces=MAX_PIECES,
    )
    return work_list.list_tiles(long), work_list.list_tiles(short), work_list.list_splits(splits)


def plan(q_lens, kv_lens, window=None, causal=True):
    problem = Problem(TOKENS, 1, 1, 64, PAGE, 1.0, window, causal)
    lists = make_lists(problem, np.int32(kv_lens), np.int32(np.cumsum([0, *q_lens])))
    long, short, splits = (table[: used[0]].tolist() for table, used, *_ in jax.device_get(lists))
    return [Tile(*row) for row in long + short], [Split(*row) for row in splits]


def random_lengths(rng):
    q_lens = rng.choice([1, 1, 2, SHORT, SHORT + 1, 9, 17, 60], REQUESTS)
    q_lens = np.diff(np.minimum(np.cumsum([0, *q_lens]), TOKENS))
    q_lens[rng.integers(REQUESTS + 1) :] = 0
    return q_lens, np.where(q_lens, q_lens + rng.choice([0, 15, 64, 333, 2000], REQUESTS), 0)


@pytest.mark.parametrize(("window", "causal"), [(None, True), (150, True), (150, False)])
def test_each_query_meets_each_key_it_sees_once_and_no_needless_page(window, causal):
    rng = np.random.default_rng(0)
    for _ in range(100):
        q_lens, kv_lens = random_lengths(rng)
        tiles, splits = plan(q_lens, kv_lens, window, causal)
        owner = np.repeat(np.arange(REQUESTS), q_lens)
        position = kv_lens[owner] - np.cumsum(q_lens)[owner] + np.arange(len(owner))
        key = np.arange(kv_lens.max())
        seen = key < (position + 1 if causal else kv_lens[owner])[:, None]
        seen &= key > position[:, None] - (window or len(key))

        met = np.zeros(seen.shape, int)
        for tile in tiles:
            tokens = slice(tile.first_token, tile.first_token + tile.tokens)
            met[tokens, tile.kv_start : tile.kv_end] += 1
            assert owner[tokens].tolist() == [tile.request] * tile.tokens
            assert tile.position == position[tile.first_token]
            assert tile.kv_start % PAGE == 0
            assert tile.kv_start < tile.kv_end <= kv_lens[tile.request]
            assert seen[tokens, tile.kv_start : tile.kv_start + PAGE].any()
            assert seen[tokens, tile.kv_end - 1].any()
        assert (met[seen] == 1).all()

        written = sorted((t.piece, t.first_token, t.tokens) for t in tiles if t.piece != WHOLE)
        merged = [
            (s.first_piece + n, s.first_token, s.tokens) for s in splits for n in range(s.pieces)
        ]
        assert written == sorted(merged)
        assert [piece for piece, *_ in written] == list(range(len(written)))
        assert len(written) < 2 * SHARES
        assert all(split.pieces <= MAX_PIECES for split in splits)


def test_a_long_decode_splits_evenly_and_a_short_one_stays_whole():
    tiles, _ = plan([1, 1] + [0] * 6, [20, 64 * 60] + [0] * 6)
    sizes = [(tile.request, tile.kv_end - tile.kv_start) for tile in tiles]
    assert sizes == [(1, 640)] * MAX_PIECES + [(0, 20)]


@pytest.mark.parametrize(
    ("tokens", "keys", "pieces"), [(1, 32768, 32), (32, 32768, 32), (512, 512, 1)]
)
def test_one_request_fills_an_h100_unless_merging_would_cost_more(tokens, keys, pieces):
    problem = Problem(tokens, 8, 4, 128, PAGE, 1.0, None, True)
    whole = work_list.cut_queries(problem, np.int32([keys]), np.int32([0, tokens]), 32)
    sizes = {"step_keys": 128, "min_keys": 256, "max_pieces": 64, "keys_per_token": 16}
    tiles, _ = work_list.cut_keys(whole, shares=2 * 132 // 8, **sizes)
    assert (tiles.tokens > 0).sum() == pieces * (whole.tokens > 0).sum()
