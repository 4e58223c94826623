"""On a made-up device, whose steps cost exactly what `seconds` says."""

import pytest

from jaxserve.scheduler.step_cost import Work
from tests.scheduler.simulation import Simulation

TARGET = 0.05


def seconds(plan, pacer):
    work = Work.of(plan.chunks, pacer.padded(sum(chunk.length for chunk in plan.chunks)))
    return work, 0.01 + 0.001 * work.tokens + 4e-6 * work.prefill_pairs + 1e-5 * work.decode_keys


class Paced(Simulation):
    def __init__(self, **options):
        sizes = {"budget": 128, "num_blocks": 400, "async_scheduling": False}
        super().__init__(target_seconds=TARGET, **sizes | options)
        self.times = []

    def step(self):
        granted = super().step()
        self.pacer.cost.record(*(measured := seconds(self.plans[-1], self.pacer)))
        self.times.append(measured[1])
        return granted


def streaming(**options):
    """One stream is running, and two prompts have shown what prefill costs."""
    simulation = Paced(**options)
    simulation.add([0], 300)
    for salt in "ab":
        earlier = simulation.add([1] * 200, cache_salt=salt)
        while not earlier.finish_reason:
            simulation.step()
    simulation.times.clear()
    return simulation


def test_steps_fill_the_gap_however_deep_the_prompt():
    simulation = streaming()
    long, sizes = simulation.add([2] * 500), []
    while not long.finish_reason:
        sizes.append(simulation.step()[long])
    assert all(0.85 * TARGET < time < 1.05 * TARGET for time in simulation.times[:-1])
    assert sizes[0] > 2 * sizes[-2]


def test_a_step_is_cut_to_a_bucket_where_padding_takes_time():
    simulation = streaming(padded_sizes=(1, 8, 16, 64, 128))
    long = simulation.add([2] * 200)
    assert {sum(simulation.step().values()) for _ in range(8)} == {16} and not long.finish_reason


def test_the_whole_budget_is_used_when_nobody_decodes():
    simulation = Paced()
    long = simulation.add([2] * 300)
    assert simulation.run() == [{long: 128}, {long: 128}, {long: 44}]


@pytest.mark.parametrize("has_stream", [False, True])
def test_a_short_prompt_passes_long_ones(has_stream):
    simulation = streaming() if has_stream else Paced()
    first, second = (simulation.add([2] * 400, cache_salt=salt) for salt in "xy")
    simulation.step()
    short = simulation.add([1] * 12)
    simulation.step()
    assert short.finish_reason and first.num_computed < 400 and second.num_computed == 0


def test_a_flood_of_short_prompts_does_not_starve_a_long_one():
    simulation = streaming()
    long = simulation.add([2] * 100)
    for index in range(20):
        for copy in range(3):
            simulation.add([1] * 15, cache_salt=f"{index} {copy}")
        simulation.step()
    assert long.finish_reason and len(simulation.scheduler.waiting) > 10
