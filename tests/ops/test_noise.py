import jax
import numpy as np

from jaxserve.ops.noise import gumbel, noise_keys


def draws(logits, seeds, positions):
    @jax.jit
    def draw(seeds, positions):
        return (logits + gumbel(noise_keys(seeds, positions), len(logits))).argmax(axis=1)

    return np.asarray(draw(np.uint32(seeds), np.int32(positions)))


def assert_follows(tokens, probabilities):
    expected = len(tokens) * probabilities
    counts = np.bincount(tokens, minlength=len(probabilities))
    chi_squared, freedom = ((counts - expected) ** 2 / expected).sum(), len(probabilities) - 1
    assert chi_squared < freedom + 5 * np.sqrt(2 * freedom)


def test_draws_follow_the_softmax_over_positions_and_both_seed_words():
    logits = np.linspace(0, 5, 50, dtype=np.float32)
    probabilities = np.exp(logits) / np.exp(logits).sum()
    counter, zeros = np.arange(100_000), np.zeros(100_000)
    for low, high, positions in np.where(np.eye(3)[:, :, None], counter, zeros):
        assert_follows(draws(logits, np.stack([low, high], 1), positions), probabilities)


def test_neighbouring_positions_and_seeds_are_independent():
    logits, counter = np.zeros(8, np.float32), np.arange(60_000)
    by_position = draws(logits, np.zeros((60_000, 2)), counter)
    by_seed = draws(logits, np.stack([counter, 0 * counter], 1), 0 * counter)
    for tokens in (by_position, by_seed):
        assert_follows(tokens[::2] * 8 + tokens[1::2], np.full(64, 1 / 64))


def test_the_far_tail_that_rare_tokens_need_has_the_right_mass():
    keys = noise_keys(np.zeros((1000, 2), np.uint32), np.arange(1000))
    noise = np.asarray(jax.jit(gumbel, static_argnums=1)(keys, 50_000))
    assert np.isfinite(noise).all()
    for level in (8, 11, 14):
        expected = noise.size * np.exp(-level)
        assert abs((noise > level).sum() - expected) < 4 * np.sqrt(expected)
