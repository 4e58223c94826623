"""Drives a scheduler as the engine does, against a device that knows what each KV slot holds."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

from jaxserve.cache.kinds import FullAttention, SlidingWindow
from jaxserve.config import EngineConfig, Limits
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.scheduler import Scheduler, Sequence
from jaxserve.scheduler.pacer import Pacer

VOCABULARY = 3
"""So small that unrelated requests often share a prefix, generated tokens included."""


def next_token(token_ids, seed):
    return zlib.crc32(repr((token_ids, seed)).encode()) % VOCABULARY


def undisturbed_tokens(sequence):
    """The prompt and output of a request that runs alone."""
    token_ids = sequence.token_ids[: sequence.prompt_len]
    while len(token_ids) < sequence.max_len:
        token_ids.append(next_token(token_ids, sequence.seed))
        if token_ids[-1] in sequence.stop_token_ids:
            break
    return token_ids


@dataclass
class Row:
    sequence: Sequence
    token_ids: list[int]
    num_computed: int
    tables: list[dict[int, int]]
    adapter_slot: int
    is_long: bool
    state: object = None
    drafts: list[int] = field(default_factory=list)

    def kv(self, position, table):
        """Stands for everything that the KV at a position depends on."""
        text = (self.token_ids + self.drafts)[: position + 1]
        return self.sequence.cache_salt, self.sequence.adapter, self.is_long, table, text

    def state_at(self, position):
        """Likewise for the recurrent state after so many tokens."""
        return self.kv(position - 1, "state") if position else None

    def block(self, index, table):
        return self.tables[table][index]


class Adapter(NamedTuple):
    digest: bytes


class Device:
    """Learns of a request only through plans, and asserts that each reads its own KV."""

    def __init__(self, limits):
        self.block_size, self.max_drafts = limits.block_size, limits.max_drafts
        self.blocks = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.rows = [None] * limits.max_num_seqs
        self.scored = defaultdict(list)
        self.limits, self.tables = limits, range(len(limits.groups))
        self.host = [None] * limits.num_host_blocks
        self.adapters = [None] * limits.adapter_slots
        self.loads = []

    def land(self):
        """Restores take a while: two blocks a step."""
        for restore, index in self.loads[:2]:
            self.blocks[restore.blocks[index]] = list(self.host[restore.slots[index]])
            restore.has_landed = index == len(restore.blocks) - 1
        del self.loads[:2]

    def run(self, plan):
        for slot, block in plan.saves.items():
            self.host[slot] = list(self.blocks[block])
        self.loads += [(r, index) for r in plan.restores for index in range(len(r.blocks))]
        for slot, adapter in plan.adapter_loads.items():
            self.adapters[slot] = adapter
        self._admit(plan.admissions)
        for sequence, _, blocks in plan.resumes:
            parts = [self.blocks[block][0] for block in blocks]
            assert parts == [(n, parts[0][1]) for n in range(self.limits.snapshot_blocks)]
            self.rows[sequence.row].state = parts[0][1]
        starts = {
            chunk.sequence: self.rows[chunk.sequence.row].num_computed for chunk in plan.chunks
        }
        for sequence, start in starts.items() if self.limits.snapshot_blocks else ():
            assert self.rows[sequence.row].state == self.rows[sequence.row].state_at(start)
        batch = [token for chunk in plan.chunks for token in self._write(chunk)]
        for chunk in plan.chunks:
            self._read(self.rows[chunk.sequence.row], chunk.length)
        for sequence, start, length, offset in plan.scorings:
            positions = range(start, start + length)
            assert batch[offset : offset + length] == [(sequence, p - 1) for p in positions]
            self.scored[sequence] += positions
        drawn = [(g, self._sample(self.rows[g.sequence.row])) for g in plan.chunks if g.is_sampled]
        for sequence, position, blocks in plan.snapshots:
            row = self.rows[sequence.row]
            first_end = (starts[sequence] // self.block_size + 1) * self.block_size
            stored = min(first_end, row.num_computed) if sequence.is_decoding else row.num_computed
            for n, block in enumerate(blocks if stored == position else ()):
                self.blocks[block] = [(n, row.state_at(position))] * self.block_size
        for row in (self.rows[sequence.row] for sequence in starts):
            row.state = row.state_at(row.num_computed)
        return drawn

    def _admit(self, admissions):
        copies = [admission.copy_block for admission in admissions if admission.copy_block]
        for target, content in [(target, list(self.blocks[source])) for source, target in copies]:
            self.blocks[target] = content
        for sequence, num_computed, _ in admissions:
            tables = [dict(enumerate(table)) for table in sequence.block_tables]
            self.rows[sequence.row] = Row(
                sequence,
                list(sequence.token_ids),
                num_computed,
                tables,
                sequence.adapter_slot,
                sequence.is_long,
            )

    def _write(self, chunk):
        row = self.rows[chunk.sequence.row]
        assert row.sequence is chunk.sequence
        start, row.drafts = row.num_computed, list(chunk.drafts)
        end, num_known = start + chunk.length, len(row.token_ids) + len(row.drafts)
        # The host's start is too far on while rejected drafts are in flight.
        assert start <= chunk.start <= start + self.max_drafts
        assert start < end <= min(num_known, row.sequence.max_len)
        assert chunk.is_sampled == (end == num_known)
        for group, column, block in chunk.new_blocks:
            row.tables[group][column] = block
        assert row.is_long == self.limits.is_long(num_known)
        if isinstance(self.limits.groups[0], FullAttention):  # Drafters rely on these.
            assert list(row.tables[0].values()) == chunk.sequence.blocks
            assert sum(group == 0 for group, _, _ in chunk.new_blocks) == chunk.grew
        assert len(chunk.new_blocks) <= self.limits.blocks_for(chunk.length) * len(self.tables)
        assert row.sequence.adapter == [*self.adapters, None][row.adapter_slot]
        for position, table in product(range(start, end), self.tables):
            index, offset = divmod(position, self.block_size)
            self.blocks[row.block(index, table)][offset] = row.kv(position, table)
        row.num_computed = end
        return [(row.sequence, position) for position in range(start, end)]

    def _read(self, row, length):
        for table, kind in enumerate(self.limits.groups):
            window = getattr(kind, "window", row.num_computed)
            oldest = max(row.num_computed - length - window + 1, 0)
            for position in range(oldest, row.num_computed):
                index, offset = divmod(position, self.block_size)
                assert row.block(index, table) >= 0
                assert self.blocks[row.block(index, table)][offset] == row.kv(position, table)

    def _sample(self, row):
        first = len(row.token_ids)
        for draft in [*row.drafts, None]:
            row.token_ids.append(next_token(row.token_ids, row.sequence.seed))
            if row.token_ids[-1] != draft:
                break
        row.num_computed, row.drafts = len(row.token_ids) - 1, []
        return row.token_ids[first:]


class Simulation:
    def __init__(
        self,
        *,
        budget=64,
        rows=8,
        block_size=4,
        num_blocks=64,
        max_drafts=0,
        kv_lookahead=0,
        window=0,
        window_groups=0,
        has_full_group=True,
        short_context=None,
        snapshot_blocks=0,
        spare_blocks=0,
        num_host_blocks=0,
        adapter_slots=0,
        target_seconds=None,
        padded_sizes=(),
        **settings,
    ):
        self.config = EngineConfig(model="none", **settings)
        self.limits = Limits(
            max_model_len=num_blocks * block_size,
            max_num_batched_tokens=budget,
            max_num_seqs=rows,
            block_size=block_size,
            num_blocks=num_blocks,
            max_drafts=max_drafts,
            kv_lookahead=kv_lookahead,
            max_step_drafts=2 * max_drafts,
            kinds=(FullAttention(block_size),) * has_full_group
            + (SlidingWindow(block_size, window),) * window_groups,
            short_context=short_context,
            snapshot_blocks=snapshot_blocks,
            num_host_blocks=num_host_blocks,
            adapter_slots=adapter_slots,
        )
        # The least that holds one request of the longest kind.
        num_blocks = self.limits.blocks_at_peak(self.limits.max_model_len)
        self.limits = replace(self.limits, num_blocks=num_blocks + spare_blocks)
        self.pacer = target_seconds and Pacer(target_seconds, self.limits, padded_sizes)
        self.scheduler = Scheduler(self.config, self.limits, self.pacer)
        self.device = Device(self.limits)
        self.sequences = []
        self.plans = []
        self._in_flight = []

    def add(self, prompt, max_tokens=1, **options):
        return self.add_samples(prompt, [0], max_tokens, **options)[0]

    def add_samples(self, prompt, seeds, max_tokens=1, scores_prompt=False, **options):
        samples = []
        for place, seed in enumerate(seeds):
            sequence = Sequence(
                token_ids=list(prompt),
                prompt_len=len(prompt),
                max_len=len(prompt) + max_tokens,
                params=SamplingParams(),
                seed=seed,
                siblings=samples if len(seeds) > 1 else (),
                num_unscored=len(prompt) - 1 if scores_prompt and not samples else 0,
                **options,
            )
            samples.append(sequence)
            self.scheduler.add(sequence, place=place)
        self.sequences += samples
        return samples

    @property
    def unfinished(self):
        return [sequence for sequence in self.sequences if sequence.finish_reason is None]

    def step(self):
        """Returns how many tokens each request was granted."""
        was_restoring = bool(self.scheduler.cache.host.restores)
        self.device.land()
        decoding = [sequence for sequence in self.scheduler.running if sequence.is_decoding]
        plan = self.scheduler.schedule(
            {r: self._guess(r) for r in decoding if self.limits.max_drafts}
        )
        assert sum(len(chunk.drafts) for chunk in plan.chunks) <= self.limits.max_step_drafts
        self.plans.append(plan)
        self._check_that_no_one_is_parked_for_nothing()
        is_busy = (
            plan.chunks or plan.encodings or self._in_flight or self.scheduler.cache.host.restores
        )
        assert is_busy or was_restoring or not self.unfinished, "stalled"
        granted = {chunk.sequence: chunk.length for chunk in plan.chunks}
        assert len(granted) == len(plan.chunks)
        assert sum(granted.values()) <= self.limits.max_num_batched_tokens
        if cap := self.config.long_prefill_token_threshold:
            assert all(length <= cap for length in granted.values())
        sampled = self.device.run(plan)
        if self.config.async_scheduling:
            sampled, self._in_flight = self._in_flight, sampled
        for chunk, token_ids in sampled:
            if chunk.sequence.finish_reason is None:
                self.scheduler.commit(chunk, token_ids)
        self.scheduler.check()
        return granted

    def _check_that_no_one_is_parked_for_nothing(self):
        """A request is set aside only while it, or another that waits, lacks an adapter slot."""
        in_use = {sequence.adapter for sequence in self.scheduler.running} - {None}
        waiting = [sequence for sequence in self.unfinished if sequence.row is None]
        lacks_a_slot = len(in_use) == self.limits.adapter_slots and any(
            sequence.adapter not in (None, *in_use) for sequence in waiting
        )
        assert lacks_a_slot or not self.scheduler._adapters._parked, "held up by no one"

    def _guess(self, sequence):
        """Drafts from the device's own tokens, about one in four of them wrong."""
        token_ids = list(self.device.rows[sequence.row].token_ids)
        for _ in range(self.limits.max_drafts):
            is_wrong = zlib.crc32(repr((token_ids, len(self.plans))).encode()) % 4 == 0
            token_ids.append((next_token(token_ids, sequence.seed) + is_wrong) % VOCABULARY)
        return token_ids[-self.limits.max_drafts :]

    def run(self):
        """Steps until every request has ended, and returns each step's chunks."""
        steps = []
        while self.unfinished or self._in_flight or self.scheduler.cache.host.restores:
            steps.append(self.step())
            assert len(steps) < 10_000, "livelock"
        return [granted for granted in steps if granted]

    def complete(self, prompt, max_tokens=1, **options):
        sequence = self.add(prompt, max_tokens, **options)
        self.run()
        return sequence
