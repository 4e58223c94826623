"""Where a hybrid resumes. The simulator checks the state that it finds there."""

import random

import pytest

from tests.scheduler.simulation import Simulation

BLOCK = 16


def hybrid(**settings):
    return Simulation(**{"block_size": BLOCK, "snapshot_blocks": 3, "spare_blocks": 200} | settings)


def text(length, seed):
    return random.Random(seed).choices(range(10, 99), k=length)


def computed(simulation):
    return sum(chunk.length for plan in simulation.plans for chunk in plan.chunks)


@pytest.mark.parametrize("max_drafts", [0, 5])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_next_turn_resumes_within_two_blocks_of_where_it_differs(overlaps, max_drafts):
    for seed in range(48):
        simulation = hybrid(async_scheduling=overlaps, max_drafts=max_drafts, kv_lookahead=seed % 2)
        first = simulation.complete(text(100 + seed, seed), max_tokens=40 + seed * 7 % 31)
        end = len(first.token_ids)
        # A template may drop the reply's opening and its thought, trim its end, or keep it all.
        for differs_at in (first.prompt_len - seed % 15, end - seed % 8, end):
            again = simulation.complete(first.token_ids[:differs_at] + text(9, -1))
            assert 0 <= differs_at - again.num_cached_tokens <= 2 * BLOCK


@pytest.mark.parametrize("together", [False, True])
def test_a_shared_system_prompt_hits_from_the_third_request(together):
    simulation, system = hybrid(budget=512), text(100, 0)
    add = simulation.add if together else simulation.complete
    requests = [add(system + text(70, seed)) for seed in range(1, 6)]
    simulation.run()
    assert [request.num_cached_tokens for request in requests] == [0, 0, 96, 96, 96]


@pytest.mark.parametrize("caches", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 3])
def test_samples_compute_their_prompt_once(caches, max_tokens):
    simulation = hybrid(enable_prefix_caching=caches)
    simulation.add_samples(text(200, 0), seeds=range(5), max_tokens=max_tokens)
    simulation.run()
    assert computed(simulation) == 192 + 5 * (8 + max_tokens - 1)


def test_a_long_reply_leaves_no_trail_of_snapshots():
    simulation = hybrid()
    simulation.complete(text(40, 0), max_tokens=500)
    assert simulation.scheduler.cache.pool.num_state_blocks == 2 * 3


def test_a_snapshot_is_evicted_just_before_its_pages_and_after_older_ones():
    simulation = hybrid(num_blocks=24, spare_blocks=0)  # Each of these takes 7 blocks, and 3.
    for seed in range(3):
        simulation.complete(text(100, seed))
    assert simulation.complete(text(100, 1)).num_cached_tokens == 80
    assert simulation.complete(text(100, 0)).num_cached_tokens == 0


def test_no_snapshot_outlives_its_weights():
    simulation, prompt = hybrid(), text(100, 0)
    running = simulation.add(prompt, max_tokens=60)
    simulation.step()
    simulation.scheduler.outdate_kv()
    simulation.run()
    assert simulation.scheduler.cache.pool.num_state_blocks == 0
    assert simulation.complete(running.token_ids).num_cached_tokens == 0


def test_replies_snapshots_do_not_evict_those_of_running_prompts():
    simulation = hybrid(snapshot_blocks=20, spare_blocks=240, rows=8)
    turns = [simulation.add(text(64, seed), max_tokens=64) for seed in range(8)]
    simulation.run()
    cache = simulation.scheduler.cache
    assert all(cache.snapshots.exists(turn, 48, cache.pool.cached) for turn in turns)


def test_no_snapshot_keeps_a_request_waiting():
    simulation = hybrid(num_blocks=26, spare_blocks=0, snapshot_blocks=14)
    simulation.add(text(100, 0), max_tokens=12)
    for _ in range(4):
        simulation.step()
    second = simulation.add(text(100, 1))
    simulation.step()
    assert second.row is not None


def test_pages_that_a_turn_computes_again_are_as_recent_as_that_turn():
    simulation = hybrid(spare_blocks=100)
    first = simulation.complete(text(100, 0), max_tokens=5)
    for seed in range(50, 54):
        simulation.complete(text(100, seed))
    prompt = first.token_ids[:98] + text(300, 1)
    simulation.add(prompt, max_tokens=200)
    for number in range(40):
        simulation.step()
        if number % 4 == 0:
            simulation.add(text(100, 100 + number))
    simulation.run()
    assert simulation.complete(prompt[:396] + text(20, 2)).num_cached_tokens == 368


def test_a_request_that_waits_for_a_snapshot_leaves_the_pacers_quota_to_its_maker():
    simulation = hybrid(budget=64, scheduling_policy="priority", target_seconds=1.0)
    simulation.add(text(600, 0), priority=5)
    simulation.step()
    simulation.add(text(600, 0) + text(5, 1), priority=0)
    assert len(simulation.run()) < 25
