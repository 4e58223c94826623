"""Drives a scheduler as the engine does, against a device that knows what each KV slot holds."""

import zlib
from collections import defaultdict
from dataclasses import dataclass

from jaxserve.config import EngineConfig, Limits
from jaxserve.sampling_params import SamplingParams
from jaxserve.scheduler import Request, Scheduler

VOCABULARY = 3
"""So small that unrelated requests often share a prefix, generated tokens included."""


def next_token(token_ids, seed):
    return zlib.crc32(repr((token_ids, seed)).encode()) % VOCABULARY


def undisturbed_tokens(request):
    """The prompt and output of a request that runs alone."""
    token_ids = request.token_ids[: request.prompt_len]
    while len(token_ids) < request.max_len:
        token_ids.append(next_token(token_ids, request.seed))
        if token_ids[-1] in request.stop_token_ids:
            break
    return token_ids


@dataclass
class Row:
    request: Request
    token_ids: list[int]
    num_computed: int
    blocks: list[int]

    def kv(self, position):
        """Stands for everything that the KV at a position depends on."""
        return self.request.cache_salt, self.token_ids[: position + 1]


class Device:
    """Learns of a request only through plans, and asserts that each reads its own KV."""

    def __init__(self, limits):
        self.block_size = limits.block_size
        self.blocks = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.rows = [None] * limits.max_num_seqs
        self.scored = defaultdict(list)

    def run(self, plan):
        self._admit(plan.admissions)
        batch = [token for grant in plan.grants for token in self._write(grant)]
        for grant in plan.grants:
            self._read(self.rows[grant.request.row])
        for request, start, length, offset in plan.scorings:
            positions = range(start, start + length)
            assert batch[offset : offset + length] == [(request, p - 1) for p in positions]
            self.scored[request] += positions
        return [(g, self._sample(self.rows[g.request.row])) for g in plan.grants if g.samples]

    def _admit(self, admissions):
        copies = [admission.copy_block for admission in admissions if admission.copy_block]
        for target, content in [(target, list(self.blocks[source])) for source, target in copies]:
            self.blocks[target] = content
        for request, num_computed, _ in admissions:
            row = Row(request, list(request.token_ids), num_computed, list(request.blocks))
            self.rows[request.row] = row

    def _write(self, grant):
        row, end = self.rows[grant.request.row], grant.start + grant.length
        assert row.request is grant.request
        assert row.num_computed == grant.start < end <= len(row.token_ids)
        assert end <= row.request.max_len
        assert grant.samples == (end == len(row.token_ids))
        if grant.grew:
            row.blocks.append(grant.request.blocks[-1])
        assert row.blocks == grant.request.blocks
        for position in range(grant.start, end):
            index, offset = divmod(position, self.block_size)
            self.blocks[row.blocks[index]][offset] = row.kv(position)
        row.num_computed = end
        return [(row.request, position) for position in range(grant.start, end)]

    def _read(self, row):
        slots = [slot for block in row.blocks for slot in self.blocks[block]]
        assert slots[: row.num_computed] == list(map(row.kv, range(row.num_computed)))

    def _sample(self, row):
        row.token_ids.append(next_token(row.token_ids, row.request.seed))
        return row.token_ids[-1]


class Simulation:
    def __init__(self, *, budget=64, rows=8, block_size=4, num_blocks=64, **settings):
        self.config = EngineConfig(model="none", **settings)
        self.limits = Limits(
            max_model_len=num_blocks * block_size,
            max_num_batched_tokens=budget,
            max_num_seqs=rows,
            block_size=block_size,
            num_blocks=num_blocks,
        )
        self.scheduler = Scheduler(self.config, self.limits)
        self.device = Device(self.limits)
        self.requests = []
        self.plans = []
        self._in_flight = []

    def add(self, prompt, max_tokens=1, **options):
        return self.add_samples(prompt, [0], max_tokens, **options)[0]

    def add_samples(self, prompt, seeds, max_tokens=1, scores_prompt=False, **options):
        samples = []
        for seed in seeds:
            request = Request(
                token_ids=list(prompt),
                prompt_len=len(prompt),
                max_len=len(prompt) + max_tokens,
                params=SamplingParams(),
                seed=seed,
                siblings=samples if len(seeds) > 1 else (),
                num_unscored=len(prompt) - 1 if scores_prompt and not samples else 0,
                **options,
            )
            samples.append(request)
            self.scheduler.add(request)
        self.requests += samples
        return samples

    @property
    def unfinished(self):
        return [request for request in self.requests if request.finish_reason is None]

    def step(self):
        """Returns how many tokens each request was granted."""
        plan = self.scheduler.schedule()
        self.plans.append(plan)
        assert plan.grants or self._in_flight or not self.unfinished, "stalled"
        granted = {grant.request: grant.length for grant in plan.grants}
        assert len(granted) == len(plan.grants)
        assert sum(granted.values()) <= self.limits.max_num_batched_tokens
        if cap := self.config.long_prefill_token_threshold:
            assert all(length <= cap for length in granted.values())
        sampled = self.device.run(plan)
        if self.config.async_scheduling:
            sampled, self._in_flight = self._in_flight, sampled
        for grant, token_id in sampled:
            if grant.request.finish_reason is None:
                self.scheduler.commit(grant, [token_id])
        self.scheduler.check()
        return granted

    def run(self):
        """Steps until every request has ended, and returns each step's grants."""
        steps = []
        while self.unfinished or self._in_flight:
            steps.append(self.step())
            assert len(steps) < 10_000, "livelock"
        return [granted for granted in steps if granted]

    def complete(self, prompt, max_tokens=1, **options):
        request = self.add(prompt, max_tokens, **options)
        self.run()
        return request
