"""The one suite that every backend's token choice passes."""

import itertools

import jax
import numpy as np
import pytest

from jaxserve.ops.interface import Truncation
from jaxserve.ops.noise import gumbel, noise_keys
from tests.ops.backends import CHOICE_BACKENDS, choice_backend


@pytest.fixture(params=CHOICE_BACKENDS)
def ops(request):
    return choice_backend(request.param)


def random_logits(rows, vocab_size):
    return 3 * np.random.default_rng(0).standard_normal((rows, vocab_size), np.float32)


def keys_for(rows):
    return noise_keys(np.full((rows, 2), 7, np.uint32), np.arange(rows))


def survivors_by_sorting(logits, temperature, min_p, top_k, top_p):
    mass = np.exp((logits.astype(float) - logits.max()) / temperature)
    keep = (mass >= min_p) & np.isfinite(logits)
    descending = np.sort(logits)[::-1]
    if top_k:
        keep &= logits >= descending[min(top_k, len(logits)) - 1]
    if top_p < 1:
        shares = np.cumsum(np.sort(mass * keep)[::-1]) / (mass * keep).sum()
        keep &= logits >= descending[np.searchsorted(shares, top_p)]
    return keep


def survivors(ops, logits, settings):
    temperature, min_p, top_k, top_p = zip(*settings, strict=True)
    limits = Truncation(np.float32(min_p), np.int32(top_k), np.float32(top_p))
    cutoff = jax.jit(ops.cutoff)(logits, np.float32(temperature), limits, np.int32(len(logits)))
    return (logits >= np.asarray(cutoff)[:, None]) & np.isfinite(logits)


@pytest.mark.parametrize("vocab_size", [37, 5003])
def test_cutoffs_match_a_sort(ops, vocab_size):
    settings = list(
        itertools.product([0.3, 1.5], [0, 0.02, 1], [0, 1, 20, 10**6], [1e-12, 0.5, 0.9, 1])
    )
    logits = random_logits(len(settings), vocab_size)
    logits[::3, 5:30] = -np.inf
    logits[1::2] -= 40
    for row, kept, setting in zip(logits, survivors(ops, logits, settings), settings, strict=True):
        np.testing.assert_array_equal(kept, survivors_by_sorting(row, *setting), str(setting))


def test_ties_at_the_edge_all_stay(ops):
    logits = np.float32([[1, 5, 3, 3, 0, 3], [2, 2, 2, 2, 2, 2]])
    kept = survivors(ops, logits, [(1, 0, 2, 1), (1, 0, 0, 0.1)])
    assert kept.tolist() == [[False, True, True, True, False, True], [True] * 6]


@pytest.mark.parametrize("vocab_size", [37, 5003])
def test_draw_is_the_argmax_under_the_shared_noise(ops, vocab_size):
    logits, keys = random_logits(64, vocab_size), keys_for(64)
    temperature = np.resize(np.float32([0, 0.5, 1, 2]), 64)
    cutoff = np.where(np.arange(64) % 3, -np.inf, 2).astype(np.float32)
    scores = logits + temperature[:, None] * np.asarray(gumbel(keys, vocab_size))
    expected = np.where(logits >= cutoff[:, None], scores, -np.inf).argmax(axis=1)
    tokens = jax.jit(ops.draw)(logits, temperature, cutoff, keys, np.int32(64))
    np.testing.assert_array_equal(tokens, expected)


def test_verify_counts_the_drafts_that_agree(ops):
    """Requests end at rows 3, 7, 10, 11 and 15. The last two rows are padding."""
    logits, keys, live = random_logits(18, 1500), keys_for(18), np.int32(16)
    logits[live:] = np.nan
    temperature, cutoff = np.resize(np.float32([0, 1, 2]), 18), np.full(18, -np.inf, np.float32)
    expected = (logits + temperature[:, None] * np.asarray(gumbel(keys, 1500))).argmax(axis=1)
    drafts = expected.astype(np.int32)
    drafts[[5, 8, 14]] += 1
    drafts[[3, 7, 10, 11, 15, 16, 17]] = -1
    lengths = [0] * 17
    for row in reversed(range(live)):
        lengths[row] = lengths[row + 1] + 1 if drafts[row] == expected[row] else 0

    verify = jax.jit(ops.verify)
    for given, counts in ((drafts, lengths[:live]), (np.full_like(drafts, -1), [0] * live)):
        tokens, accepted = verify(logits, temperature, cutoff, keys, given, live)
        assert tokens[:live].tolist() == expected[:live].tolist()
        assert accepted[:live].tolist() == counts
        assert all(0 <= token < 1500 for token in tokens.tolist())


def test_greedy_takes_the_first_of_equals(ops):
    logits = np.zeros((1, 100), np.float32)
    logits[0, [97, 35, 18]] = 1
    zero, off = np.float32([0]), np.float32([-np.inf])
    assert jax.jit(ops.draw)(logits, zero, off, keys_for(1), np.int32(1)).tolist() == [18]


def test_broken_rows_still_give_valid_ids(ops):
    logits = np.float32([[np.nan] * 70, [-np.inf] * 70, [np.inf] * 70] * 2)
    temperature, live = np.float32([0, 0, 0, 1, 1, 1]), np.int32(6)
    limits = Truncation(np.float32([0.1] * 6), np.int32([5] * 6), np.float32([0.5] * 6))
    cutoff = jax.jit(ops.cutoff)(logits, temperature, limits, live)
    tokens = jax.jit(ops.draw)(logits, temperature, cutoff, keys_for(6), live)
    assert all(0 <= token < 70 for token in tokens.tolist())


def test_cutoffs_are_exact_however_flat_or_crowded_the_logits(ops):
    """The kernel keeps 8 logits of every 1,024th token. These rows need more, or tie in droves."""
    logits = random_logits(6, 20000)
    logits[0] /= 1000
    logits[1] = logits[1].round()
    logits[2, 5::1024] += 20
    logits[3] = 0
    logits[4, ::2], logits[5, 30:] = -0.0, -np.inf
    for setting in [(1, 0, 0, 0.7), (1, 0, 15, 1), (5, 0, 15000, 0.7), (9, 0.1, 0, 0.8)]:
        for row, kept in zip(logits, survivors(ops, logits, 6 * [setting]), strict=True):
            np.testing.assert_array_equal(kept, survivors_by_sorting(row, *setting), str(setting))


@pytest.mark.parametrize(("vocab_size", "k"), [(5003, 20), (5003, 0), (300, 300), (130, 1)])
def test_summaries_match_a_stable_sort(ops, vocab_size, k):
    logits = random_logits(6, vocab_size) + 100
    logits[0, :50] = logits[1, :-3] = -np.inf
    logits[2], logits[3], logits[4] = np.nan, (logits[3] / 3).round(), 7
    is_wanted, token_ids = np.arange(6) != 2, np.full(6, 60, np.int32)
    summary = jax.jit(ops.summarize, static_argnums=2)(logits, token_ids, k, is_wanted)
    normalizer, higher, chosen, top_logits, top_ids = (
        np.asarray(part)[is_wanted] for part in summary
    )
    logits = logits[is_wanted]
    np.testing.assert_array_equal(chosen, logits[:, 60])
    np.testing.assert_allclose(normalizer, np.log(np.exp(logits.astype(float)).sum(1)), atol=2e-5)
    np.testing.assert_array_equal(higher, (logits > chosen[:, None]).sum(axis=1))
    np.testing.assert_array_equal(top_ids, np.argsort(-logits, axis=1, kind="stable")[:, :k])
    np.testing.assert_array_equal(top_logits, np.take_along_axis(logits, top_ids, axis=1))
