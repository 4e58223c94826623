"""Puts a step's decodes and its candidate prompts before the pacer."""

from collections.abc import Collection, Iterable, Iterator

from jaxserve.cache.manager import CacheManager
from jaxserve.config import Limits
from jaxserve.requests.sequence import Sequence
from jaxserve.scheduler.drafts import DraftTokens
from jaxserve.scheduler.pacer import Pacer, Prefill, Quotas
from jaxserve.scheduler.step_cost import Work
from jaxserve.scheduler.waiting_queue import WaitingQueue

MOST_CONSIDERED = 32
"""Of the waiting sequences."""


def choose_quotas(
    pacer: Pacer,
    running: Collection[Sequence],
    waiting: WaitingQueue,
    draft_tokens: DraftTokens,
    cache: CacheManager,
    limits: Limits,
) -> Quotas:
    decoding = [sequence for sequence in running if sequence.is_decoding]
    tokens = len(decoding) + sum(map(len, draft_tokens.values()))
    tokens = max(min(tokens, limits.max_num_batched_tokens - 1), len(decoding))
    decodes = Work(tokens, 1, sum([sequence.num_computed for sequence in decoding]), 0)
    begun = [sequence for sequence in running if not sequence.is_decoding]
    prefills = [Prefill(r, r.num_computed, r.gap(r.num_computed)) for r in begun]
    queued = waiting.first(min(limits.max_num_seqs - len(running), MOST_CONSIDERED))
    quotas = pacer.share(decodes, [*prefills, *_admissible(queued, cache, limits)])
    if begun:  # An admission may yet fail, and the step must not be empty then.
        quotas.setdefault(min(begun, key=lambda sequence: sequence.rank), 1)
    return quotas


def _admissible(
    queued: Iterable[Sequence], cache: CacheManager, limits: Limits
) -> Iterator[Prefill]:
    """Those for which there is room, even once the ones before them have theirs."""
    needed, shared = 0, set[int]()
    for sequence in queued:
        if sibling := sequence.running_sibling():
            if (start := sequence.max_reusable) > sibling.num_computed:
                continue
        else:
            start = cache.hit_length(sequence, cache.host) * limits.block_size
        prefix = cache.best_prefix(sequence, sibling)
        if cache.should_wait(sequence, prefix):
            continue
        shared.update(own := prefix.all_blocks)
        needed += limits.blocks_at_peak(len(sequence.token_ids)) - len(own)
        if not cache.has_room(needed, sharing=list(shared)):
            return
        yield Prefill(sequence, start, sequence.gap(start))
