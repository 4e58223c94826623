"""Spends one token budget a step, on prefill and decode alike."""

import itertools
from collections import abc

from jaxserve.cache.kinds.state import Snapshot, Snapshots
from jaxserve.cache.manager import CacheManager
from jaxserve.cache.prefix_cache import Prefix
from jaxserve.config import EngineConfig, Limits
from jaxserve.requests.sequence import FinishReason, Rank, Sequence
from jaxserve.scheduler.adapter_slots import AdapterSlots
from jaxserve.scheduler.drafts import DraftTokens, add_drafts
from jaxserve.scheduler.images import ImageScheduler
from jaxserve.scheduler.pacer import Pacer, Quotas
from jaxserve.scheduler.plan import Admission, ScheduledChunk, Scoring, StepPlan
from jaxserve.scheduler.quotas import MOST_CONSIDERED, choose_quotas
from jaxserve.scheduler.waiting_queue import WaitingQueue

_SEQUENCES_PER_TURN = 8


class Scheduler:
    """`schedule` may run one step ahead of `commit`.

    The pool holds any one sequence whole, and the best-ranked running sequence is never preempted,
    so it always advances: there is no livelock.
    """

    def __init__(self, config: EngineConfig, limits: Limits, pacer: Pacer | None = None) -> None:
        self._pacer = pacer
        self._config = config
        self._limits = limits
        self._max_chunk = config.long_prefill_token_threshold or limits.max_num_batched_tokens
        self._arrivals = itertools.count()
        self._turn = 0  # The latest that has been admitted.
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self.waiting = WaitingQueue()
        self.cache = CacheManager(limits, config.enable_prefix_caching)
        self._adapters = AdapterSlots(limits.adapter_slots, self.waiting)
        self.images = ImageScheduler(limits)
        self.running: dict[Sequence, None] = {}  # An ordered set.
        self.num_preemptions = 0
        self._held: set[Sequence] | None = None

    @property
    def has_work(self) -> bool:
        num_unheld = len(self.waiting) - len(self._held or ())
        return bool(self.running or num_unheld or self.cache.host.restores)

    def add(self, sequence: Sequence, is_retry: bool = False, place: int = 0) -> None:
        """`place` is its index among the sequences that a caller submitted together."""
        priority = sequence.priority if self._config.scheduling_policy == "priority" else 0
        turn = self._turn + 1 + place // _SEQUENCES_PER_TURN
        sequence.rank = Rank(priority, turn, next(self._arrivals))
        if self._held is None or is_retry:
            self.waiting.push(sequence)
        else:
            self._held.add(sequence)
            self.waiting.park(sequence)

    def hold(self) -> None:
        """New sequences wait from now until `resume`. Those that came before go on."""
        self._held = self._held or set()

    def resume(self) -> None:
        self.waiting.unpark(self._held or ())
        self._held = None

    def schedule(self, draft_tokens: DraftTokens | None = None) -> StepPlan:
        preemptions_before = self.num_preemptions
        self.waiting.unpark(self.cache.host.finish_restores())
        if self._limits.short_context:
            self._restart_outgrown()
        self._adapters.review()
        quotas = None
        if self._pacer:
            queues = self.running, self.waiting
            quotas = choose_quotas(
                self._pacer, *queues, draft_tokens or {}, self.cache, self._limits
            )
        chunks = self._continue_running(quotas)
        if draft_tokens:
            add_drafts(chunks, draft_tokens, self._max_chunk, self._limits, self.cache)
        budget = self._limits.max_num_batched_tokens
        for chunk in chunks:
            budget -= chunk.length
            self._advance(chunk)
        # After a preemption the pool is full, and the victim's last token may still be in flight.
        admissions = []
        if self.num_preemptions == preemptions_before:
            admissions = self._admit_waiting(budget, chunks, quotas)
        resumes = self.cache.snapshots.take_resumes() if self.cache.snapshots else ()
        snapshots = _plan_snapshots(self.cache.snapshots, chunks) if self.cache.snapshots else ()
        loads, transfers = self._adapters.take_loads(), self.cache.host.take_transfers()
        scorings, encodings = _take_scorings(chunks), self.images.take_encodings()
        return StepPlan(
            admissions, chunks, scorings, loads, *transfers, resumes, snapshots, encodings
        )

    def commit(self, chunk: ScheduledChunk, token_ids: abc.Sequence[int]) -> None:
        """Take the tokens that a step sampled for a sequence that hasn't finished."""
        sequence, most = chunk.sequence, 1 + len(chunk.drafts)
        sequence.num_pending -= most
        if sequence.row is not None:  # The slots of rejected drafts will be written again.
            sequence.num_computed -= most - len(token_ids)
        reason = None
        for token_id in token_ids:
            if reason := sequence.append(token_id):
                break
        if self.cache.snapshots:
            self.cache.snapshots.commit(sequence, chunk.snapshot)
        if reason:
            return self.finish(sequence, reason)
        self.cache.prefixes.publish(sequence)

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        """Safe while a step is in flight: later steps reuse its row and blocks only after it."""
        sequence.finish_reason = reason
        if sequence.row is None:
            self.waiting.remove(sequence)
            self._adapters.forget(sequence)
            if self._held:
                self._held.discard(sequence)
        else:
            self._evict(sequence)
        if reason == "error":  # A NaN reaches back through its chunk, so no block of it is safe.
            self.cache.forget(sequence)

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix, unless a sequence is running."""
        if not self.running:
            self.cache.forget_all()
            self.images.forget()
        return not self.running

    def outdate_kv(self) -> None:
        """The weights have changed. Running sequences keep their KV, but only for themselves."""
        self.cache.forget_all()
        for sequence in self.running:
            sequence.has_stale_kv = True

    def check(self) -> None:
        self.cache.check(self.running)
        rows = [sequence.row for sequence in self.running] + list(self._free_rows)
        assert len(rows) == len(set(rows)) == self._limits.max_num_seqs

    def _restart_outgrown(self) -> None:
        """A sequence that has passed the short context is computed anew, as a long one."""
        for sequence in list(self.running):
            is_long = self._limits.is_long(len(sequence.token_ids))
            if is_long != sequence.is_long and not sequence.num_pending:
                self._evict(sequence)
                self.waiting.push(sequence)

    def _continue_running(self, quotas: Quotas | None) -> list[ScheduledChunk]:
        budget, short_context = self._limits.max_num_batched_tokens, self._limits.short_context
        chunks: dict[Sequence, ScheduledChunk] = {}
        for sequence in list(self.running):
            start, num_known = sequence.num_computed, len(sequence.token_ids) + sequence.num_pending
            ends_in_flight = sequence.num_pending and num_known >= sequence.max_len
            if ends_in_flight or sequence.row is None:
                continue
            if short_context and num_known > short_context and not sequence.is_long:
                continue  # The step in flight may take it past the short context.
            length = 1
            if not sequence.is_decoding:
                length = min(sequence.gap(start), self._max_chunk, budget)
                if quotas is not None:
                    length = min(length, quotas.get(sequence, 0))
                if sequence.images and length:
                    # Streams that began while it waited for the tower come after it here.
                    owed = sum(own.is_decoding and own not in chunks for own in self.running)
                    spare = max(budget - owed, 1)
                    length = self.images.fit(sequence, start, min(length, spare), spare)
            if not 0 < length <= budget:
                continue
            end = start + length
            chunk = ScheduledChunk(sequence, start, length, end == num_known)
            if end > sequence.num_covered:
                budget += self._make_room(sequence, end, chunks)
                if sequence.row is None:  # It was the worst itself.
                    continue
                chunk.new_blocks = self.cache.grow(sequence, end)
            if sequence.images and not sequence.is_decoding:
                self.images.add(chunk)
            chunks[sequence] = chunk
            budget -= length
        return list(chunks.values())

    def _make_room(
        self, sequence: Sequence, end: int, chunks: dict[Sequence, ScheduledChunk]
    ) -> int:
        """Preempts until the sequence can grow. Returns the tokens withdrawn from `chunks`."""
        refund = 0
        while sequence.row is not None and not self.cache.can_grow(sequence, end):
            if withdrawn := chunks.pop(self._preempt_worst(), None):
                refund += withdrawn.length
        return refund

    def _admit_waiting(
        self, budget: int, chunks: list[ScheduledChunk], quotas: Quotas | None
    ) -> list[Admission]:
        """Admit in order of rank, appending to `chunks`, until a sequence doesn't fit."""
        block_size, host = self._limits.block_size, self.cache.host
        admissions: list[Admission] = []
        passed_over: list[Sequence] = []
        chunk_starts = {chunk.sequence: chunk.start for chunk in chunks} if self.waiting else {}
        only_text = False  # It may pass one that waits for the tower. Images could starve that one.
        while self.waiting.can_pop and budget and len(self._free_rows) > len(host.restores):
            if (quotas is not None or only_text) and len(passed_over) >= MOST_CONSIDERED:
                break
            sequence = self.waiting.pop()
            most = budget if quotas is None else min(budget, quotas.get(sequence, 0))
            if not most or (only_text and sequence.images):
                passed_over.append(sequence)
                continue
            if not self._adapters.has_room(sequence):
                self._adapters.park(sequence, next(self._arrivals))
                continue
            if self._limits.is_long(len(sequence.token_ids)) != sequence.is_long:
                sequence.is_long, sequence.block_hashes = True, []
            sibling = sequence.running_sibling()
            if sibling and chunk_starts.get(sibling, sibling.num_computed) < sequence.max_reusable:
                passed_over.append(sequence)  # Its prompt is being computed for it.
                continue
            prefix = self.cache.best_prefix(sequence, sibling)
            if self.cache.should_wait(sequence, prefix):
                passed_over.append(sequence)
                continue
            if not sibling and self.cache.restore(sequence, prefix):
                self.waiting.park(sequence)
                continue
            can_start = not sequence.images or self.images.fit(
                sequence, prefix.num_tokens, 1, budget
            )
            admission = self._admit(sequence, prefix, sibling, budget) if can_start else None
            if admission is None:
                passed_over.append(sequence)
                if only_text := not can_start and self.images.is_staging:
                    continue
                break
            start, num_known = admission.num_computed, len(sequence.token_ids)
            length = min(sequence.gap(start), self._max_chunk, most)
            if sequence.images:
                length = self.images.fit(sequence, start, length, budget)
            chunk = ScheduledChunk(sequence, start, length, start + length == num_known)
            if sequence.images:
                self.images.add(chunk)
            self.cache.grow(sequence, start + length)  # Its admission carries these blocks.
            self._advance(chunk)
            admissions.append(admission)
            chunks.append(chunk)
            # Its hits may be filled in this very step: they can be shared, but not yet copied.
            chunk_starts[sequence] = min(
                start, (sequence.prompt_len - 1) // block_size * block_size
            )
            budget -= length
        for sequence in passed_over:
            self.waiting.push(sequence)
        return admissions

    def _admit(
        self, sequence: Sequence, prefix: Prefix, sibling: Sequence | None, budget: int
    ) -> Admission | None:
        num_tokens, num_reused = len(sequence.token_ids), prefix.num_tokens
        fits_budget = self._config.enable_chunked_prefill or num_tokens - num_reused <= budget
        if not (fits_budget and self.cache.admit(sequence, prefix)):
            return None
        self._adapters.acquire(sequence)
        self._turn = max(self._turn, sequence.rank.turn)
        sequence.has_stale_kv = bool(sibling and sibling.has_stale_kv)
        sequence.row = self._free_rows.pop()
        self.running[sequence] = None
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = num_reused
            if not sequence.siblings or sequence is sequence.siblings[0]:
                self.cache.count(sequence, num_reused)
        copy_block = None
        if sibling and num_reused % self._limits.block_size:
            column = num_reused // self._limits.block_size
            copy_block = sibling.blocks[column], sequence.blocks[column]
        return Admission(sequence, num_reused, copy_block)

    def _advance(self, chunk: ScheduledChunk) -> None:
        sequence = chunk.sequence
        sequence.num_computed = chunk.start + chunk.length
        sequence.num_pending += chunk.is_sampled + len(chunk.drafts)
        sequence.is_decoding = chunk.is_sampled
        if chunk.length > 1:  # A decode's token may be unknown here; `commit` publishes it.
            self.cache.prefixes.publish(sequence)

    def _preempt_worst(self) -> Sequence:
        victim = max(self.running, key=lambda sequence: sequence.rank)
        self._evict(victim)
        self.waiting.push(victim)
        self.num_preemptions += 1
        return victim

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        self.cache.release(sequence)
        self._adapters.release(sequence)
        self._free_rows.append(sequence.row)
        del self.running[sequence]
        sequence.row, sequence.num_computed, sequence.is_decoding = None, 0, False


def _plan_snapshots(snapshots: Snapshots, chunks: list[ScheduledChunk]) -> list[Snapshot]:
    for chunk in chunks:
        sequence, end = chunk.sequence, chunk.start + chunk.length
        if sequence.cuts and end == sequence.cuts[0]:
            chunk.snapshot = snapshots.after_prefill(sequence)
        elif chunk.is_sampled and chunk.start >= (last := len(sequence.token_ids) - 1):
            is_ahead = chunk.start > last  # Of a step in flight, which keeps at least one token.
            chunk.snapshot = snapshots.after_decode(sequence, last + is_ahead, end)
    snapshots.end_step()
    return [chunk.snapshot for chunk in chunks if chunk.snapshot]


def _take_scorings(chunks: list[ScheduledChunk]) -> list[Scoring]:
    scorings, offset = [], 0
    for chunk in chunks:
        if (sequence := chunk.sequence).num_unscored:
            first = sequence.first_unscored
            count = min(chunk.start + chunk.length - first, sequence.num_unscored)
            if count > 0:
                scorings.append(Scoring(sequence, first + 1, count, offset + first - chunk.start))
                sequence.num_unscored -= count
        offset += chunk.length
    return scorings
