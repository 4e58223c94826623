"""Spends on drafts what the running sequences leave of a step's budget."""

from collections import abc
from collections.abc import Mapping

from jaxserve.config import Limits
from jaxserve.scheduler.blocks import Blocks
from jaxserve.scheduler.plan import ScheduledChunk
from jaxserve.scheduler.sequence import Sequence

DraftTokens = Mapping[Sequence, abc.Sequence[int]]
"""Drafts for sequences that are decoding."""


def add_drafts(
    chunks: list[ScheduledChunk],
    draft_tokens: DraftTokens,
    max_chunk: int,
    limits: Limits,
    blocks: Blocks,
) -> None:
    """Drafts are cut short, and never preempt. A sequence gains at most one block in a step."""
    budget = limits.max_num_batched_tokens - sum([chunk.length for chunk in chunks])
    budget = min(budget, limits.max_step_drafts)
    for chunk in chunks:
        sequence, end = chunk.sequence, chunk.start + 1
        if not (drafts := draft_tokens.get(sequence)):
            continue
        room = len(sequence.blocks) * limits.block_size - end
        can_grow = not chunk.grew and blocks.pool.can_allocate(1 + limits.window_groups)
        spare = limits.block_size if can_grow else 0
        count = min(len(drafts), budget, max_chunk - 1, room + spare, sequence.max_len - end - 1)
        if count > room:
            sequence.blocks += blocks.pool.allocate(1)
            blocks.windows.cover(sequence, end + count)
            chunk.grew = True
        chunk.length, chunk.drafts = 1 + count, drafts[:count]
        budget -= count
