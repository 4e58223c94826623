"""Spends on drafts what the running sequences leave of a step's budget."""

from collections import abc
from collections.abc import Mapping

from jaxserve.cache.manager import CacheManager
from jaxserve.config import Limits
from jaxserve.requests.sequence import Sequence
from jaxserve.scheduler.plan import ScheduledChunk

DraftTokens = Mapping[Sequence, abc.Sequence[int]]
"""Drafts for sequences that are decoding."""


def add_drafts(
    chunks: list[ScheduledChunk],
    draft_tokens: DraftTokens,
    max_chunk: int,
    limits: Limits,
    cache: CacheManager,
) -> None:
    """Drafts are cut short, and never preempt. A sequence gains at most one block in a step."""
    budget = limits.max_num_batched_tokens - sum([chunk.length for chunk in chunks])
    budget = min(budget, limits.max_step_drafts)
    for chunk in chunks:
        sequence, end = chunk.sequence, chunk.start + 1
        if not (drafts := draft_tokens.get(sequence)):
            continue
        room = sequence.num_covered - end
        count = min(len(drafts), budget, max_chunk - 1, sequence.max_len - end - 1)
        if limits.short_context and not sequence.is_long:
            count = min(count, limits.short_context - end)
        if count > room and not chunk.grew and cache.can_grow(sequence, sequence.num_covered + 1):
            chunk.new_blocks = cache.grow(sequence, sequence.num_covered + 1)
        count = min(count, sequence.num_covered - end)
        chunk.length, chunk.drafts = 1 + count, drafts[:count]
        budget -= count
