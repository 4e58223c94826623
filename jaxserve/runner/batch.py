"""A step's tokens in one int32 array, so that they cross to the device in one transfer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from jaxserve.config import Limits
from jaxserve.runner.rows import FIRST_DRAFT, NO_ROW
from jaxserve.scheduler import Grant
from jaxserve.speculative_config import MOST_DRAFTS

# An id of -c stands for column c of the tokens in the request's row, which the host hasn't seen.
LAST_TOKEN = 1 - FIRST_DRAFT
DEVICE_DRAFTS = range(-FIRST_DRAFT, -FIRST_DRAFT - MOST_DRAFTS, -1)


class Batch(NamedTuple):
    """Views of the array, on the host or the device. It has no positions: the rows hold those."""

    counts: Any
    """Live tokens, and live picks."""
    token_ids: Any
    owners: Any
    """For each token, its request's index in this batch."""
    picks: Any
    """The tokens whose logits are sampled."""
    depths: Any
    """For each pick, 0 if it is its request's last known token, and n if it is the n-th draft."""
    query_starts: Any
    rows: Any
    new_blocks: Any
    new_block_columns: Any
    """Where in the page table each request's new block goes, or out of range if it has none."""
    window_rows: Any
    window_columns: Any
    window_blocks: Any
    """The newest columns of the tables of windowed layers, flattened."""


class BatchLayout:
    def __init__(self, num_tokens: int, limits: Limits) -> None:
        self._limits, groups = limits, limits.window_groups
        requests = min(num_tokens, limits.max_num_seqs)
        columns = requests + num_tokens // limits.block_size if groups else 0
        lengths = [2, *[num_tokens] * 4, requests + 1, *[requests] * 3]
        lengths += columns, columns, columns * groups
        ends = list(accumulate(lengths))
        self._slices = list(map(slice, [0, *ends], ends))
        self._idle = np.zeros(ends[-1], np.int32)
        idle = self.view(self._idle)
        idle.rows[:] = idle.new_block_columns[:] = idle.window_rows[:] = NO_ROW

    def view(self, packed: Any) -> Batch:
        return Batch._make(packed[part] for part in self._slices)

    def pack(self, grants: Sequence[Grant]) -> np.ndarray:
        packed = self._idle.copy()
        batch = self.view(packed)
        token_ids: list[int] = []
        rows, starts, picks = [], [0], []
        for index, grant in enumerate(grants):
            request, start, drafts = grant.request, grant.start, grant.drafts
            known = request.token_ids[start : start + grant.length - len(drafts)]
            token_ids += known or (LAST_TOKEN,)
            if grant.samples:
                picks.append(len(token_ids) - 1)
            if drafts:
                batch.depths[len(picks) : len(picks) + len(drafts)] = range(1, 1 + len(drafts))
                picks += range(len(token_ids), len(token_ids) + len(drafts))
                token_ids += drafts
            rows.append(request.row)
            starts.append(len(token_ids))
            if grant.grew:
                batch.new_blocks[index] = request.blocks[-1]
                batch.new_block_columns[index] = len(request.blocks) - 1
        batch.counts[:] = len(token_ids), len(picks)
        batch.token_ids[: len(token_ids)] = token_ids
        batch.owners[: len(token_ids)] = np.repeat(np.arange(len(rows)), np.diff(starts))
        batch.picks[: len(picks)] = picks
        batch.query_starts[: len(starts)] = starts
        batch.query_starts[len(starts) :] = len(token_ids)
        batch.rows[: len(rows)] = rows
        if self._limits.window_groups:
            self._pack_columns(grants, batch)
        return packed

    def _pack_columns(self, grants: Sequence[Grant], batch: Batch) -> None:
        """As many as each grant can have added. Those that the device has already do no harm."""
        rows, places, blocks = [], [], list[int]()
        for grant in grants:
            columns = grant.request.window_blocks
            for place in range(len(columns) - self._limits.blocks_for(grant.length), len(columns)):
                rows.append(grant.request.row)
                places.append(place)
                blocks.extend(columns[place])
        batch.window_rows[: len(rows)], batch.window_columns[: len(rows)] = rows, places
        batch.window_blocks[: len(blocks)] = blocks
