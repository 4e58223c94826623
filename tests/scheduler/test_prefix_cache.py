"""Blocks hold 4 tokens here."""

import pytest

from tests.scheduler.simulation import Simulation


def hit(simulation, prompt, **options):
    return simulation.complete(prompt, **options).num_cached_tokens


@pytest.mark.parametrize(("length", "cached"), [(4, 0), (5, 4), (8, 4), (9, 8), (20, 12)])
def test_a_hit_is_whole_blocks_and_leaves_a_token_to_compute(length, cached):
    simulation = Simulation()
    simulation.complete(range(14))
    assert hit(simulation, range(length)) == cached
    cache = simulation.scheduler.cache.prefixes
    assert (cache.queried_tokens, cache.hit_tokens) == (14 + length, cached)


def test_a_block_is_named_by_its_whole_prefix():
    simulation = Simulation()
    simulation.complete([5] * 4 + [6] * 4 + [9])
    simulation.complete([7] * 4 + [9])
    assert hit(simulation, [7] * 4 + [6] * 4 + [9]) == 4


@pytest.mark.parametrize("overlaps", [False, True])
def test_generated_blocks_are_cached(overlaps):
    simulation = Simulation(async_scheduling=overlaps)
    reply = simulation.complete([7, 8], 11)
    assert hit(simulation, [*reply.token_ids, 9]) == 12


def test_generated_blocks_are_offered_while_their_request_runs():
    simulation = Simulation()
    running = simulation.add([7, 8], 20)
    while len(running.token_ids) < 9:
        simulation.step()
    assert hit(simulation, running.token_ids) == 8


def test_blocks_recomputed_after_preemption_are_cached_again():
    simulation = Simulation(num_blocks=4)
    simulation.add([7] * 4, 12)
    victim = simulation.add([8] * 4, 6)
    simulation.run()
    assert simulation.scheduler.num_preemptions == 1
    assert hit(simulation, victim.token_ids) == 8


def test_the_last_sampled_token_has_no_kv_to_offer():
    simulation = Simulation()
    reply = simulation.complete([7, 8], 6)
    assert hit(simulation, [*reply.token_ids, 9]) == 4


def test_requests_of_one_step_share_blocks():
    simulation = Simulation(num_blocks=4)
    first, second = simulation.add(range(9)), simulation.add(range(10))
    assert simulation.run() == [{first: 9, second: 2}]


def test_salts_keep_prefixes_apart():
    simulation = Simulation()
    salts = [None, "None", "a", "b", "\ud800"]
    assert [hit(simulation, range(9), cache_salt=salt) for salt in salts * 2] == [0] * 5 + [8] * 5


def test_the_least_recently_used_prefix_goes_first():
    simulation = Simulation(num_blocks=3)
    old, new = [5] * 5, [6] * 5
    for prompt in (old, new, old, [7] * 5):
        simulation.complete(prompt)
    assert [hit(simulation, prompt) for prompt in (old, new)] == [4, 0]


def test_a_suffix_goes_before_its_prefix():
    simulation = Simulation(num_blocks=4)
    simulation.complete(range(13))
    simulation.complete([9] * 5)
    assert hit(simulation, range(13)) == 8


def test_blocks_that_cache_nothing_are_reused_first():
    simulation = Simulation(num_blocks=3)
    simulation.complete(range(9))
    for _ in range(5):
        simulation.complete([9])
    assert hit(simulation, range(9)) == 8


def test_a_prompt_to_score_is_computed_though_cached():
    simulation = Simulation(budget=4)
    simulation.complete(range(10))
    sequence = simulation.complete(range(10), 0, scores_prompt=True)
    assert simulation.device.scored[sequence] == list(range(1, 10))
    assert (sequence.token_ids, sequence.finish_reason) == (list(range(10)), "length")


def test_samples_of_one_prompt_count_as_one_query():
    simulation = Simulation()
    simulation.add_samples(range(10), range(3), 2)
    simulation.run()
    cache = simulation.scheduler.cache.prefixes
    assert (cache.queried_tokens, cache.hit_tokens) == (10, 0)


def test_caching_can_be_off():
    simulation = Simulation(enable_prefix_caching=False)
    assert [hit(simulation, range(9)) for _ in range(2)] == [0, 0]
    assert simulation.scheduler.cache.prefixes.queried_tokens == 0


def test_a_reset_waits_for_an_idle_scheduler():
    simulation = Simulation()
    simulation.add(range(9), 3)
    simulation.step()
    assert not simulation.scheduler.reset_prefix_cache()
    assert hit(simulation, range(9)) == 8
    assert simulation.scheduler.reset_prefix_cache()
    assert hit(simulation, range(9)) == 0


def test_the_self_check_notices_a_leak():
    scheduler = Simulation().scheduler
    scheduler.cache.pool.allocate(1)
    with pytest.raises(AssertionError, match="block 0"):
        scheduler.check()


def test_with_lookahead_a_block_is_named_by_the_next_token_too():
    simulation = Simulation(kv_lookahead=1)
    simulation.complete([0] * 9)
    assert simulation.complete([0] * 8 + [1]).num_cached_tokens == 4
    assert simulation.complete([0] * 8 + [1]).num_cached_tokens == 8
