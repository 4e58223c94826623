"""Spends one token budget a step, on prefill and decode alike."""

import itertools
from collections.abc import Sequence

from jaxserve.config import EngineConfig, Limits
from jaxserve.scheduler.block_pool import BlockPool
from jaxserve.scheduler.drafts import Offers, add_drafts
from jaxserve.scheduler.plan import Admission, Grant, Scoring, StepPlan
from jaxserve.scheduler.prefix_cache import PrefixCache
from jaxserve.scheduler.request import FinishReason, Request
from jaxserve.scheduler.waiting_queue import WaitingQueue


class Scheduler:
    """`schedule` may run one step ahead of `commit`.

    The pool holds any one request whole, and the best-ranked running request is never preempted,
    so it always advances: there is no livelock.
    """

    def __init__(self, config: EngineConfig, limits: Limits) -> None:
        self._config = config
        self._limits = limits
        self._max_grant = config.long_prefill_token_threshold or limits.max_num_batched_tokens
        self._arrivals = itertools.count()
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self.pool = BlockPool(limits.num_blocks)
        self.cache = PrefixCache(self.pool, limits, config.enable_prefix_caching)
        self.waiting = WaitingQueue()
        self.running: dict[Request, None] = {}  # An ordered set.
        self.num_preemptions = 0

    def add(self, request: Request) -> None:
        priority = request.priority if self._config.scheduling_policy == "priority" else 0
        request.rank = (priority, next(self._arrivals))
        self.waiting.push(request)

    def schedule(self, offers: Offers | None = None) -> StepPlan:
        preemptions_before = self.num_preemptions
        grants = self._continue_running()
        if offers:
            add_drafts(grants, offers, self._max_grant, self._limits, self.pool)
        budget = self._limits.max_num_batched_tokens
        for grant in grants:
            budget -= grant.length
            self._advance(grant)
        # After a preemption the pool is full, and the victim's last token may still be in flight.
        admissions = []
        if self.num_preemptions == preemptions_before:
            admissions = self._admit_waiting(budget, grants)
        return StepPlan(admissions, grants, _take_scorings(grants))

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
        else:
            self._evict(request)
        if reason == "error":  # A NaN reaches back through its chunk, so no block of it is safe.
            self.pool.forget(request.block_hashes)

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix, unless a request is running."""
        if not self.running:
            self.pool.forget_hashes()
        return not self.running

    def check(self) -> None:
        self.pool.check(request.blocks for request in self.running)
        rows = [request.row for request in self.running] + list(self._free_rows)
        assert len(rows) == len(set(rows)) == self._limits.max_num_seqs

    def _continue_running(self) -> list[Grant]:
        budget, block_size = self._limits.max_num_batched_tokens, self._limits.block_size
        grants: dict[Request, Grant] = {}
        for request in list(self.running):
            start, num_known = request.num_computed, len(request.token_ids) + request.num_pending
            ends_in_flight = request.num_pending and num_known >= request.max_len
            if ends_in_flight or request.row is None:
                continue
            length = 1 if request.is_decoding else min(request.gap(start), self._max_grant, budget)
            if not 0 < length <= budget:
                continue
            # Admission reserved blocks for all the tokens known then, so one more always suffices.
            grows = start + length > len(request.blocks) * block_size
            while grows and request.row is not None and not self.pool.can_allocate(1):
                if refund := grants.pop(self._preempt_worst(), None):
                    budget += refund.length
            if request.row is not None:
                if grows:
                    request.blocks += self.pool.allocate(1)
                grants[request] = Grant(request, start, length, start + length == num_known, grows)
                budget -= length
        return list(grants.values())

    def _admit_waiting(self, budget: int, grants: list[Grant]) -> list[Admission]:
        """Admit in order of rank, appending to `grants`, until a request doesn't fit."""
        block_size = self._limits.block_size
        admissions: list[Admission] = []
        passed_over: list[Request] = []
        granted_from = {grant.request: grant.start for grant in grants} if self.waiting else {}
        while self.waiting and budget and self._free_rows:
            request = self.waiting.pop()
            sibling = _running_sibling(request)
            if sibling and granted_from.get(sibling, sibling.num_computed) < request.max_reusable:
                passed_over.append(request)  # Its prompt is being computed for it.
                continue
            admission = self._admit(request, sibling, budget)
            if admission is None:
                passed_over.append(request)
                break
            start, num_known = admission.num_computed, len(request.token_ids)
            length = min(request.gap(start), self._max_grant, budget)
            grant = Grant(request, start, length, start + length == num_known, grew=False)
            self._advance(grant)
            admissions.append(admission)
            grants.append(grant)
            # Its hits may be filled in this very step: they can be shared, but not yet copied.
            granted_from[request] = min(start, (request.prompt_len - 1) // block_size * block_size)
            budget -= length
        for request in passed_over:
            self.waiting.push(request)
        return admissions

    def _admit(self, request: Request, sibling: Request | None, budget: int) -> Admission | None:
        """Give a request a row, and blocks for all its tokens so that its prefill can't stall."""
        block_size, num_tokens = self._limits.block_size, len(request.token_ids)
        if sibling:
            num_reused = request.max_reusable
            shared = sibling.blocks[: num_reused // block_size]
        else:
            shared = self.cache.longest_hit(request)
            num_reused = len(shared) * block_size
        num_new = self._limits.blocks_for(num_tokens) - len(shared)
        fits_budget = self._config.enable_chunked_prefill or num_tokens - num_reused <= budget
        if not (fits_budget and self.pool.can_allocate(num_new, sharing=shared)):
            return None

        self.pool.share(shared)
        request.blocks = shared + self.pool.allocate(num_new)
        request.row = self._free_rows.pop()
        self.running[request] = None
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_reused
            if not request.siblings or request is request.siblings[0]:
                self.cache.count(num_tokens, num_reused)
        copy_block = None
        if sibling and num_reused % block_size:
            copy_block = sibling.blocks[len(shared)], request.blocks[len(shared)]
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
        self.cache.publish(request)
        self.pool.release(request.blocks)
        self._free_rows.append(request.row)
        del self.running[request]
        request.row, request.blocks, request.is_decoding = None, [], False
        request.num_computed = request.num_published_blocks = 0


def _running_sibling(request: Request) -> Request | None:
    """A sample of the same prompt whose KV this request can start from."""
    if len(request.token_ids) > request.prompt_len:
        return None
    return next((sibling for sibling in request.siblings if sibling.row is not None), None)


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
