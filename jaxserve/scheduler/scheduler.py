"""Spends one token budget a step, on prefill and decode alike."""

import itertools
from collections.abc import Sequence

from jaxserve.config import EngineConfig, Limits
from jaxserve.scheduler.adapter_slots import AdapterSlots
from jaxserve.scheduler.blocks import Blocks
from jaxserve.scheduler.drafts import Offers, add_drafts
from jaxserve.scheduler.pacer import Pacer, Quotas
from jaxserve.scheduler.plan import Admission, Grant, Scoring, StepPlan
from jaxserve.scheduler.prefix_cache import Prefix
from jaxserve.scheduler.quotas import MOST_CONSIDERED, choose_quotas
from jaxserve.scheduler.request import FinishReason, Rank, Request
from jaxserve.scheduler.waiting_queue import WaitingQueue

_SAMPLES_PER_TURN = 8


class Scheduler:
    """`schedule` may run one step ahead of `commit`.

    The pool holds any one request whole, and the best-ranked running request is never preempted,
    so it always advances: there is no livelock.
    """

    def __init__(self, config: EngineConfig, limits: Limits, pacer: Pacer | None = None) -> None:
        self._pacer = pacer
        self._config = config
        self._limits = limits
        self._max_grant = config.long_prefill_token_threshold or limits.max_num_batched_tokens
        self._arrivals = itertools.count()
        self._turn = 0  # The latest that has been admitted.
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self.waiting = WaitingQueue()
        self.blocks = Blocks(limits, config.enable_prefix_caching, self.waiting)
        self.pool, self.cache = self.blocks.pool, self.blocks.cache
        self._adapters = AdapterSlots(limits.adapter_slots, self.waiting)
        self.running: dict[Request, None] = {}  # An ordered set.
        self.num_preemptions = 0
        self._held: set[Request] | None = None

    @property
    def has_work(self) -> bool:
        num_unheld = len(self.waiting) - len(self._held or ())
        return bool(self.running or num_unheld or self.blocks.host.restores)

    def add(self, request: Request, is_retry: bool = False, place: int = 0) -> None:
        """`place` is its index among the samples that a caller submitted together."""
        priority = request.priority if self._config.scheduling_policy == "priority" else 0
        turn = self._turn + 1 + place // _SAMPLES_PER_TURN
        request.rank = Rank(priority, turn, next(self._arrivals))
        if self._held is None or is_retry:
            self.waiting.push(request)
        else:
            self._held.add(request)
            self.waiting.park(request)

    def hold(self) -> None:
        """New requests wait from now until `resume`. Those that came before go on."""
        self._held = self._held or set()

    def resume(self) -> None:
        self.waiting.unpark(self._held or ())
        self._held = None

    def schedule(self, offers: Offers | None = None) -> StepPlan:
        preemptions_before = self.num_preemptions
        self.blocks.host.finish_restores()
        self._adapters.review()
        quotas = None
        if self._pacer:
            queues = self.running, self.waiting
            quotas = choose_quotas(self._pacer, *queues, offers or {}, self.blocks, self._limits)
        grants = self._continue_running(quotas)
        if offers:
            add_drafts(grants, offers, self._max_grant, self._limits, self.blocks)
        budget = self._limits.max_num_batched_tokens
        for grant in grants:
            budget -= grant.length
            self._advance(grant)
        # After a preemption the pool is full, and the victim's last token may still be in flight.
        admissions = []
        if self.num_preemptions == preemptions_before:
            admissions = self._admit_waiting(budget, grants, quotas)
        loads, transfers = self._adapters.take_loads(), self.blocks.host.take_transfers()
        return StepPlan(admissions, grants, _take_scorings(grants), loads, *transfers)

    def commit(self, grant: Grant, token_ids: Sequence[int]) -> None:
        """Take the tokens that a step sampled for a request that hasn't finished."""
        request, most = grant.request, 1 + len(grant.drafts)
        request.num_pending -= most
        if request.row is not None:  # The slots of rejected drafts will be written again.
            request.num_computed -= most - len(token_ids)
        for token_id in token_ids:
            if reason := request.append(token_id):
                return self.finish(request, reason)
        self.cache.publish(request)

    def finish(self, request: Request, reason: FinishReason) -> None:
        """Safe while a step is in flight: later steps reuse its row and blocks only after it."""
        request.finish_reason = reason
        if request.row is None:
            self.waiting.remove(request)
            self._adapters.forget(request)
            if self._held:
                self._held.discard(request)
        else:
            self._evict(request)
        if reason == "error":  # A NaN reaches back through its chunk, so no block of it is safe.
            self.blocks.forget(request)

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix, unless a request is running."""
        if not self.running:
            self.blocks.forget_all()
        return not self.running

    def outdate_kv(self) -> None:
        """The weights have changed. Running requests keep their KV, but only for themselves."""
        self.blocks.forget_all()
        for request in self.running:
            request.has_stale_kv = True

    def check(self) -> None:
        self.blocks.check(self.running)
        rows = [request.row for request in self.running] + list(self._free_rows)
        assert len(rows) == len(set(rows)) == self._limits.max_num_seqs

    def _continue_running(self, quotas: Quotas | None) -> list[Grant]:
        budget, block_size = self._limits.max_num_batched_tokens, self._limits.block_size
        grants: dict[Request, Grant] = {}
        windows = self.blocks.windows
        for request in list(self.running):
            start, num_known = request.num_computed, len(request.token_ids) + request.num_pending
            ends_in_flight = request.num_pending and num_known >= request.max_len
            if ends_in_flight or request.row is None:
                continue
            length = 1 if request.is_decoding else min(request.gap(start), self._max_grant, budget)
            if quotas is not None and not request.is_decoding:
                length = min(length, quotas.get(request, 0))
            if not 0 < length <= budget:
                continue
            # Admission reserved blocks for all the tokens known then, so one more always suffices.
            grows = start + length > len(request.blocks) * block_size
            needed = int(grows)
            if windows.groups:
                windows.expire(request)
                needed += windows.lacking(request, start + length)
            while needed and request.row is not None and not self.pool.can_allocate(needed):
                if refund := grants.pop(self._preempt_worst(), None):
                    budget += refund.length
            if request.row is not None:
                if needed:
                    request.blocks += self.pool.allocate(grows)
                    windows.cover(request, start + length)
                grants[request] = Grant(request, start, length, start + length == num_known, grows)
                budget -= length
        return list(grants.values())

    def _admit_waiting(
        self, budget: int, grants: list[Grant], quotas: Quotas | None
    ) -> list[Admission]:
        """Admit in order of rank, appending to `grants`, until a request doesn't fit."""
        block_size, host = self._limits.block_size, self.blocks.host
        admissions: list[Admission] = []
        passed_over: list[Request] = []
        granted_from = {grant.request: grant.start for grant in grants} if self.waiting else {}
        while self.waiting.can_pop and budget and len(self._free_rows) > len(host.restores):
            if quotas is not None and len(passed_over) >= MOST_CONSIDERED:
                break
            request = self.waiting.pop()
            if not (most := budget if quotas is None else min(budget, quotas.get(request, 0))):
                passed_over.append(request)
                continue
            if not self._adapters.has_room(request):
                self._adapters.park(request, next(self._arrivals))
                continue
            sibling = request.running_sibling()
            if sibling and granted_from.get(sibling, sibling.num_computed) < request.max_reusable:
                passed_over.append(request)  # Its prompt is being computed for it.
                continue
            prefix = self.blocks.best_prefix(request, sibling)
            if not sibling and self.blocks.restore(request, prefix):
                continue
            admission = self._admit(request, prefix, sibling, budget)
            if admission is None:
                passed_over.append(request)
                break
            start, num_known = admission.num_computed, len(request.token_ids)
            length = min(request.gap(start), self._max_grant, most)
            grant = Grant(request, start, length, start + length == num_known, grew=False)
            self.blocks.windows.cover(request, start + length)
            self._advance(grant)
            admissions.append(admission)
            grants.append(grant)
            # Its hits may be filled in this very step: they can be shared, but not yet copied.
            granted_from[request] = min(start, (request.prompt_len - 1) // block_size * block_size)
            budget -= length
        for request in passed_over:
            self.waiting.push(request)
        return admissions

    def _admit(
        self, request: Request, prefix: Prefix, sibling: Request | None, budget: int
    ) -> Admission | None:
        num_tokens, num_reused = len(request.token_ids), prefix.num_tokens
        fits_budget = self._config.enable_chunked_prefill or num_tokens - num_reused <= budget
        if not (fits_budget and self.blocks.take(request, prefix)):
            return None
        self._adapters.acquire(request)
        self._turn = max(self._turn, request.rank.turn)
        request.has_stale_kv = bool(sibling and sibling.has_stale_kv)
        request.row = self._free_rows.pop()
        self.running[request] = None
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_reused
            if not request.siblings or request is request.siblings[0]:
                self.blocks.count(request, num_reused)
        copy_block = None
        if sibling and num_reused % self._limits.block_size:
            copy_block = sibling.blocks[len(prefix.blocks)], request.blocks[len(prefix.blocks)]
        return Admission(request, num_reused, copy_block)

    def _advance(self, grant: Grant) -> None:
        request = grant.request
        request.num_computed = grant.start + grant.length
        request.num_pending += grant.samples + len(grant.drafts)
        request.is_decoding = grant.samples
        if grant.length > 1:  # A decode's token may be unknown here; `commit` publishes it.
            self.cache.publish(request)

    def _preempt_worst(self) -> Request:
        victim = max(self.running, key=lambda request: request.rank)
        self._evict(victim)
        self.waiting.push(victim)
        self.num_preemptions += 1
        return victim

    def _evict(self, request: Request) -> None:
        assert request.row is not None
        self.blocks.release(request)
        self._adapters.release(request)
        self._free_rows.append(request.row)
        del self.running[request]
        request.row, request.num_computed, request.is_decoding = None, 0, False


def _take_scorings(grants: list[Grant]) -> list[Scoring]:
    scorings, offset = [], 0
    for grant in grants:
        if (request := grant.request).num_unscored:
            first = request.first_unscored
            count = min(grant.start + grant.length - first, request.num_unscored)
            if count > 0:
                scorings.append(Scoring(request, first + 1, count, offset + first - grant.start))
                request.num_unscored -= count
        offset += grant.length
    return scorings
