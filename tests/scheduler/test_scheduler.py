import pytest

from tests.scheduler.simulation import Simulation, undisturbed_tokens

sync_and_async = pytest.mark.parametrize("overlaps", [False, True], ids=["sync", "async"])


def tokens_computed(steps):
    return sum(sum(granted.values()) for granted in steps)


def test_decodes_ride_along_with_a_chunked_prefill():
    simulation = Simulation(budget=8)
    short, long = simulation.add([9, 9], 4), simulation.add(range(20))
    assert simulation.run() == [
        {short: 2, long: 6},
        {short: 1, long: 7},
        {short: 1, long: 7},
        {short: 1},
    ]


def test_the_long_prefill_cap_leaves_room_for_others():
    simulation = Simulation(budget=8, long_prefill_token_threshold=5)
    long, short = simulation.add(range(12)), simulation.add([9] * 4)
    assert simulation.run() == [{long: 5, short: 3}, {long: 5, short: 1}, {long: 2}]


def test_without_chunking_a_prompt_waits_whole_and_is_not_overtaken():
    simulation = Simulation(budget=8, enable_chunked_prefill=False)
    first, second, third = simulation.add([7] * 5), simulation.add([8] * 5), simulation.add([9])
    assert simulation.run() == [{first: 5}, {second: 5, third: 1}]


def test_without_chunking_only_the_uncached_part_must_fit():
    simulation = Simulation(budget=12, enable_chunked_prefill=False)
    first, second = simulation.add(range(9)), simulation.add(range(11))
    assert simulation.run() == [{first: 9, second: 3}]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [3, 1, 2, 0])])
def test_order_of_admission(policy, order):
    simulation = Simulation(rows=1, scheduling_policy=policy)
    sequences = [simulation.add([9], priority=priority) for priority in (5, 0, 0, -1)]
    assert simulation.run() == [{sequences[index]: 1} for index in order]


@sync_and_async
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_the_worst_ranked_request_is_preempted(policy, overlaps):
    simulation = Simulation(num_blocks=4, scheduling_policy=policy, async_scheduling=overlaps)
    early = simulation.add([7] * 4, 12, priority=1)
    simulation.step()
    urgent = simulation.add([8] * 4, 12, priority=0)
    simulation.run()
    admitted = [admission.sequence for plan in simulation.plans for admission in plan.admissions]
    assert admitted == [early, urgent, early if policy == "priority" else urgent]
    assert simulation.scheduler.num_preemptions == 1
    assert all(sequence.token_ids == undisturbed_tokens(sequence) for sequence in (early, urgent))


def test_a_prompt_waits_until_the_pool_holds_all_of_it():
    simulation = Simulation(budget=8, num_blocks=4)
    first, second = simulation.add([7] * 5, 2), simulation.add([8] * 12)
    assert simulation.run() == [{first: 5}, {first: 1}, {second: 8}, {second: 4}]


def test_one_step_ahead_no_step_is_spent_past_max_tokens():
    simulation = Simulation(async_scheduling=True)
    sequence = simulation.add([7, 8], 3)
    assert simulation.run() == [{sequence: 2}, {sequence: 1}, {sequence: 1}]


def test_a_stop_token_in_the_last_place_is_a_stop():
    sequence = Simulation().complete([7], 1, stop_token_ids=frozenset({0, 1, 2}))
    assert sequence.finish_reason == "stop"


def test_a_step_may_yield_several_tokens_and_those_past_a_stop_are_dropped():
    simulation = Simulation(max_drafts=2, async_scheduling=False)
    sequence = simulation.add([0], 10, stop_token_ids=frozenset([5]))
    simulation.step()
    [chunk] = simulation.scheduler.schedule({sequence: [4, 5]}).chunks
    simulation.scheduler.commit(chunk, [4, 5, 6])
    assert (sequence.token_ids[2:], sequence.finish_reason) == ([4, 5], "stop")


def test_an_abort_frees_the_row_while_a_step_is_in_flight():
    simulation = Simulation(rows=1, async_scheduling=True)
    running, waiting, last = (simulation.add([token], 2) for token in (7, 8, 9))
    simulation.step()
    for sequence in (running, waiting):
        simulation.scheduler.finish(sequence, "abort")
    assert simulation.run() == [{last: 1}, {last: 1}]


@sync_and_async
@pytest.mark.parametrize("caches", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("max_tokens", [1, 3])
@pytest.mark.parametrize("prompt_len", [1, 4, 20, 21, 23])
def test_samples_compute_their_prompt_once(prompt_len, max_tokens, caches, overlaps):
    simulation = Simulation(budget=8, enable_prefix_caching=caches, async_scheduling=overlaps)
    samples = simulation.add_samples(range(prompt_len), range(4), max_tokens)
    assert tokens_computed(simulation.run()) == prompt_len - 1 + 4 * max_tokens
    assert all(sample.token_ids == undisturbed_tokens(sample) for sample in samples)


def test_samples_waiting_for_their_prompt_hold_up_nobody():
    simulation = Simulation()
    first, _ = simulation.add_samples(range(10), [0, 1], 2)
    other = simulation.add([9])
    assert simulation.step() == {first: 10, other: 1}


def test_samples_outlive_the_one_that_was_computing_their_prompt():
    simulation = Simulation(budget=4)
    first, *others = simulation.add_samples(range(10), range(3), 2)
    simulation.step()
    simulation.scheduler.finish(first, "abort")
    simulation.run()
    assert all(sample.token_ids == undisturbed_tokens(sample) for sample in others)


def test_a_sample_never_copies_a_block_that_the_same_step_fills():
    """A resumed sample can hit blocks that are only planned, and its sibling starts from it."""
    simulation = Simulation(async_scheduling=False)
    twin = simulation.add([7, 7, 7, 0, 0])
    resumed, fresh = simulation.add_samples([7, 7, 7], [0, 1], 5)
    resumed.token_ids += [0, 0]
    assert simulation.step() == {twin: 5, resumed: 1}
    simulation.run()
    assert fresh.token_ids == undisturbed_tokens(fresh)


def test_a_victims_share_of_the_budget_goes_to_those_after_it():
    simulation = Simulation(budget=6, num_blocks=8, scheduling_policy="priority")
    victim = simulation.add([7] * 3, 9, priority=1)
    simulation.step()
    growing, long = simulation.add([8] * 4, 9), simulation.add([9] * 20)
    assert simulation.step() == {victim: 1, growing: 4, long: 1}
    assert simulation.step() == {growing: 1, long: 5}


def test_a_newcomer_waits_for_one_turn_of_a_request_of_many_samples():
    simulation = Simulation(rows=4)
    many = simulation.add_samples([0], range(200), max_tokens=2)
    for _ in range(20):
        simulation.step()
    started = sum(sequence.finish_reason is not None for sequence in many)
    newcomer = simulation.add([1])
    while newcomer not in simulation.step():
        pass
    assert sum(sequence.finish_reason is not None for sequence in many) <= started + 20
    simulation.run()
