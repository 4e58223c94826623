"""The adaptive length, on simulated devices whose best length is known."""

import random

import pytest

from jaxserve import SamplingParams
from jaxserve.scheduler import Sequence
from jaxserve.speculation.draft_length import AdaptiveLength
from jaxserve.speculation.drafter import Drafter

MOST = 8


class Simulation:
    """A step takes 1 second for up to `free_tokens`, and in proportion beyond that."""

    def __init__(self, users, free_tokens=10, draft_share=0.08, has_seen_prefill=True):
        self.free_tokens, self.rng = free_tokens, random.Random(0)
        self.drafter = Drafter()
        self.drafter.cost = lambda drafts: drafts * draft_share
        self.backlog = 0
        self.length = AdaptiveLength(self.drafter, MOST)
        self.hidden_cost = 0  # Of any step with drafts, unknown to the drafter.
        if has_seen_prefill:
            self.length.time(256, [], self.seconds(256))
        self.sequences = [
            Sequence(token_ids=[1], prompt_len=1, max_len=10**6, params=SamplingParams())
            for _ in range(users)
        ]

    def seconds(self, tokens, drafts=0, drafting=0):
        return max(1, tokens / self.free_tokens) + self.drafter.cost(drafts) * max(
            1, drafting / self.free_tokens
        )

    def speed_up(self, acceptance, steps=300):
        users, tokens, elapsed = len(self.sequences), 0, 0
        for _ in range(steps):
            counts = list(self.length.choose(self.sequences, users, MOST).values())
            self.backlog = 0 if counts else self.backlog + 1
            passed = [[self.rng.random() < acceptance for _ in range(n)] + [False] for n in counts]
            outcomes = [(n, draws.index(False)) for n, draws in zip(counts, passed, strict=True)]
            seconds = self.seconds(users + sum(counts), max(counts, default=0), len(counts))
            seconds += self.hidden_cost * bool(counts)
            self.length.record(outcomes)
            self.length.time(users + sum(counts), counts, seconds * self.rng.uniform(0.9, 1.1))
            tokens += users + sum(accepted for _, accepted in outcomes)
            elapsed += seconds
        return tokens / elapsed / (users / self.seconds(users))

    def best_speed_up(self, acceptance):
        users = len(self.sequences)
        return self.seconds(users) * max(
            sum(acceptance**depth for depth in range(k + 1))
            / self.seconds(users * (k + 1), k, users)
            for k in range(MOST + 1)
        )


@pytest.mark.parametrize("users", [1, 3, 32])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.77, 0.95])
def test_it_comes_near_the_best_fixed_length_and_never_loses_much(users, acceptance):
    simulation = Simulation(users)
    speed_up = simulation.speed_up(acceptance)
    assert speed_up > max(0.85 * simulation.best_speed_up(acceptance), 0.96)


def test_it_keeps_probing_and_follows_a_change():
    simulation = Simulation(users=1)
    simulation.speed_up(0)
    simulation.speed_up(0.9, steps=100)
    assert simulation.speed_up(0.9) > 3
    simulation.speed_up(0, steps=50)
    assert simulation.speed_up(0) > 0.97


@pytest.mark.parametrize("free_tokens", [4, 8])
def test_it_probes_though_an_idle_drafter_falls_behind(free_tokens):
    simulation = Simulation(users=1, free_tokens=free_tokens)
    simulation.drafter.backlog = lambda sequence: simulation.backlog
    simulation.speed_up(0, steps=100)
    assert simulation.speed_up(0.9, steps=1000) > 2


def test_it_drafts_from_the_start_though_no_large_step_was_timed():
    assert Simulation(users=1, has_seen_prefill=False).speed_up(0.9, steps=30) > 2


def test_probes_are_charged_what_they_turn_out_to_cost():
    simulation = Simulation(users=32)
    simulation.hidden_cost = 2
    assert simulation.speed_up(0, steps=1000) > 0.975
