"""Random traffic on tiny pools. The simulation checks budget, blocks and KV at every step."""

import random
from collections import Counter

import pytest

from jaxserve.scheduler.step_cost import Work
from tests.scheduler.simulation import VOCABULARY, Adapter, Simulation, undisturbed_tokens

ADAPTERS = [None, *map(Adapter, (b"a", b"b", b"c"))]


def random_simulation(rng, **settings):
    block_size, num_blocks = rng.choice([1, 2, 4, 5]), rng.randint(3, 12)
    is_chunked = rng.random() < 0.8
    return Simulation(
        budget=rng.choice([1, 3, 8, 16, 64]) if is_chunked else block_size * num_blocks,
        rows=rng.randint(1, 8),
        block_size=block_size,
        num_blocks=num_blocks,
        enable_chunked_prefill=is_chunked,
        long_prefill_token_threshold=rng.choice([0, 0, 1, 5]) if is_chunked else 0,
        max_drafts=rng.choice([0, 0, 1, 6]),
        enable_prefix_caching=rng.random() < 0.8,
        window=rng.choice([1, 2, 4, 7]),
        window_groups=rng.choice([0, 0, 1, 2]),
        has_full_group=rng.random() < 0.7,
        short_context=rng.choice([None, None, 4, 9]),
        num_host_blocks=rng.choice([0, 2, 40]),
        adapter_slots=rng.choice([0, 0, 1, 2]),
        target_seconds=rng.choice([None, None, 2, 6]) if is_chunked else None,
        **settings,
    )


def add_random_job(rng, simulation):
    """Returns the request that scores its prompt, if one does."""
    max_model_len = simulation.limits.max_model_len
    length = rng.randint(1, rng.choice([max_model_len, max_model_len // 3]))
    prompt = rng.choices(range(VOCABULARY), k=length)
    if simulation.sequences and rng.random() < 0.7:
        earlier = rng.choice(simulation.sequences[-4:])
        prompt = rng.choice([earlier.token_ids + prompt, earlier.token_ids[: earlier.prompt_len]])
        prompt = prompt[: rng.choice([length, max_model_len])]
    room = max_model_len - len(prompt)
    scores_prompt = room == 0 or rng.random() < 0.2
    samples = simulation.add_samples(
        prompt,
        seeds=rng.choices(range(2), k=rng.choice([1, 1, 2, 5])),
        max_tokens=min(room, rng.choice([1 - scores_prompt, rng.randint(1, 8), room])),
        scores_prompt=scores_prompt,
        stop_token_ids=frozenset(rng.choice([(), (), (0,)])),
        priority=rng.randint(-1, 1),
        cache_salt=rng.choice([None, None, None, "None", "a"]),
        adapter=rng.choice(ADAPTERS) if simulation.limits.adapter_slots else None,
    )
    return samples[:1] if scores_prompt else []


def play(seed, **settings):
    rng = random.Random(seed)
    simulation = random_simulation(rng, **settings)
    if simulation.pacer:
        simulation.pacer.cost.rates = Work(1, 0, 0, 0.1)
    scheduler, scoring, aborted = simulation.scheduler, [], set()
    for _ in range(40):
        while rng.random() < 0.2:
            scoring += add_random_job(rng, simulation)
        if simulation.unfinished and rng.random() < 0.08:
            aborted.add(sequence := rng.choice(simulation.unfinished))
            scheduler.finish(sequence, "abort")
        if rng.random() < 0.02:
            scheduler.reset_prefix_cache()
        simulation.step()
    simulation.run()

    assert (len(scheduler.waiting), len(scheduler.running), scheduler.cache.pool.usage) == (0, 0, 0)
    for sequence in simulation.sequences:
        tokens = undisturbed_tokens(sequence)
        scored = list(range(1, sequence.prompt_len)) if sequence in scoring else []
        if sequence in aborted:
            assert sequence.finish_reason == "abort"
            tokens = tokens[: len(sequence.token_ids)]
            scored = scored[: len(simulation.device.scored[sequence])]
        else:
            stopped = len(tokens) > sequence.prompt_len and tokens[-1] in sequence.stop_token_ids
            assert sequence.finish_reason == ("stop" if stopped else "length")
        assert sequence.token_ids == tokens
        assert simulation.device.scored[sequence] == scored
    return Counter(
        aborts=len(aborted),
        preemptions=scheduler.num_preemptions,
        hits=scheduler.cache.prefixes.hit_tokens,
        copies=sum(bool(a.copy_block) for plan in simulation.plans for a in plan.admissions),
        drafts=sum(len(chunk.drafts) for plan in simulation.plans for chunk in plan.chunks),
        restores=scheduler.cache.host.hit_tokens,
        adapter_loads=sum(len(plan.adapter_loads) for plan in simulation.plans),
        hits_past_a_window=sum(
            admission.num_computed
            > simulation.limits.groups[-1].window + simulation.limits.block_size
            for plan in simulation.plans
            for admission in plan.admissions
            if hasattr(simulation.limits.groups[-1], "window")
        ),
        long_ones=sum(sequence.is_long for sequence in simulation.sequences),
        **(
            {"resumes": sum(len(plan.resumes) for plan in simulation.plans)}
            if scheduler.cache.snapshots
            else {}
        ),
        scorings=sum(len(plan.scorings) for plan in simulation.plans),
    )


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("overlaps", [False, True], ids=["sync", "async"])
def test_every_request_ends_as_it_would_alone(overlaps, policy):
    events = Counter()
    for seed in range(200):
        try:
            events.update(play(seed, async_scheduling=overlaps, scheduling_policy=policy))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(events.values()) > 50, f"the traffic is too gentle to prove much: {events}"


@pytest.mark.parametrize("overlaps", [False, True], ids=["sync", "async"])
def test_every_resume_finds_its_own_recurrent_state(overlaps):
    events = Counter()
    for seed in range(300):
        sizes = {"snapshot_blocks": 1 + seed % 3, "spare_blocks": seed % 5 * 6}
        try:
            events.update(play(seed, async_scheduling=overlaps, kv_lookahead=seed % 2, **sizes))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(events[name] for name in ("resumes", "restores", "preemptions", "drafts")) > 50
