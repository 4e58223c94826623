"""Puts a step's decodes and its candidate prompts before the pacer."""

from collections.abc import Collection, Iterable, Iterator

from jaxserve.config import Limits
from jaxserve.scheduler.blocks import Blocks
from jaxserve.scheduler.drafts import Offers
from jaxserve.scheduler.pacer import Pacer, Prefill, Quotas
from jaxserve.scheduler.request import Request
from jaxserve.scheduler.step_cost import Work
from jaxserve.scheduler.waiting_queue import WaitingQueue

MOST_CONSIDERED = 32
"""Of the waiting requests."""


def choose_quotas(
    pacer: Pacer,
    running: Collection[Request],
    waiting: WaitingQueue,
    offers: Offers,
    blocks: Blocks,
    limits: Limits,
) -> Quotas:
    decoding = [request for request in running if request.is_decoding]
    tokens = len(decoding) + sum(map(len, offers.values()))
    tokens = max(min(tokens, limits.max_num_batched_tokens - 1), len(decoding))
    decodes = Work(tokens, 1, sum([request.num_computed for request in decoding]), 0)
    begun = [request for request in running if not request.is_decoding]
    prefills = [Prefill(r, r.num_computed, r.gap(r.num_computed)) for r in begun]
    queued = waiting.first(min(limits.max_num_seqs - len(running), MOST_CONSIDERED))
    quotas = pacer.share(decodes, [*prefills, *_admissible(queued, blocks, limits)])
    if begun:  # An admission may yet fail, and the step must not be empty then.
        quotas.setdefault(min(begun, key=lambda request: request.rank), 1)
    return quotas


def _admissible(queued: Iterable[Request], blocks: Blocks, limits: Limits) -> Iterator[Prefill]:
    """Those for which there is room, even once the ones before them have theirs."""
    needed, shared = 0, set[int]()
    for request in queued:
        if sibling := request.running_sibling():
            if (start := request.max_reusable) > sibling.num_computed:
                continue
        else:
            start = blocks.cache.hit_length(request, blocks.host) * limits.block_size
        shared.update(own := blocks.best_prefix(request, sibling).all_blocks)
        needed += limits.blocks_at_peak(len(request.token_ids)) - len(own)
        if not blocks.pool.can_allocate(needed, sharing=list(shared)):
            return
        yield Prefill(request, start, request.gap(start))
