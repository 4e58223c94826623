"""Spends on drafts what the running requests leave of a step's budget."""

from collections.abc import Mapping, Sequence

from jaxserve.config import Limits
from jaxserve.scheduler.blocks import Blocks
from jaxserve.scheduler.plan import Grant
from jaxserve.scheduler.request import Request

Offers = Mapping[Request, Sequence[int]]
"""Drafts for requests that are decoding."""


def add_drafts(
    grants: list[Grant], offers: Offers, max_grant: int, limits: Limits, blocks: Blocks
) -> None:
    """Drafts are cut short, and never preempt. A request gains at most one block in a step."""
    budget = limits.max_num_batched_tokens - sum([grant.length for grant in grants])
    budget = min(budget, limits.max_step_drafts)
    for grant in grants:
        request, end = grant.request, grant.start + 1
        if not (drafts := offers.get(request)):
            continue
        room = len(request.blocks) * limits.block_size - end
        can_grow = not grant.grew and blocks.pool.can_allocate(1 + limits.window_groups)
        spare = limits.block_size if can_grow else 0
        count = min(len(drafts), budget, max_grant - 1, room + spare, request.max_len - end - 1)
        if count > room:
            request.blocks += blocks.pool.allocate(1)
            blocks.windows.cover(request, end + count)
            grant.grew = True
        grant.length, grant.drafts = 1 + count, drafts[:count]
        budget -= count
