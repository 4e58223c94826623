"""A step's tokens in one int32 array, so that they cross to the device in one transfer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from jaxserve.config import Limits
from jaxserve.config.speculative import MOST_DRAFTS
from jaxserve.runner.rows import FIRST_DRAFT, NO_ROW
from jaxserve.scheduler import ScheduledChunk

# An id of -c stands for column c of the tokens in the sequence's row, which the host hasn't seen.
LAST_TOKEN = 1 - FIRST_DRAFT
DEVICE_DRAFTS = range(-FIRST_DRAFT, -FIRST_DRAFT - MOST_DRAFTS, -1)


class Batch(NamedTuple):
    """Views of the array, on the host or the device. It has no positions: the rows hold those."""

    counts: Any
    """Live tokens, and live rows of logits."""
    token_ids: Any
    owners: Any
    """For each token, its sequence's index in this batch."""
    logit_indices: Any
    """The tokens whose logits are sampled."""
    depths: Any
    """For each of those, 0 if it is its sequence's last known token, and n for the n-th draft."""
    query_starts: Any
    rows: Any
    new_blocks: Any
    new_block_columns: Any
    """Where in the page table each sequence's new block goes, or out of range if it has none."""
    window_rows: Any
    window_columns: Any
    window_blocks: Any
    """The newest columns of the tables of windowed layers, flattened."""


class BatchLayout:
    def __init__(self, num_tokens: int, limits: Limits) -> None:
        self._limits, groups = limits, limits.window_groups
        sequences = min(num_tokens, limits.max_num_seqs)
        columns = sequences + num_tokens // limits.block_size if groups else 0
        lengths = [2, *[num_tokens] * 4, sequences + 1, *[sequences] * 3]
        lengths += columns, columns, columns * groups
        ends = list(accumulate(lengths))
        self._slices = list(map(slice, [0, *ends], ends))
        self._idle = np.zeros(ends[-1], np.int32)
        idle = self.view(self._idle)
        idle.rows[:] = idle.new_block_columns[:] = idle.window_rows[:] = NO_ROW

    def view(self, packed: Any) -> Batch:
        return Batch._make(packed[part] for part in self._slices)

    def pack(self, chunks: Sequence[ScheduledChunk]) -> np.ndarray:
        packed = self._idle.copy()
        batch = self.view(packed)
        token_ids: list[int] = []
        rows, starts, logit_indices = [], [0], []
        for index, chunk in enumerate(chunks):
            sequence, start, drafts = chunk.sequence, chunk.start, chunk.drafts
            known = sequence.token_ids[start : start + chunk.length - len(drafts)]
            token_ids += known or (LAST_TOKEN,)
            if chunk.is_sampled:
                logit_indices.append(len(token_ids) - 1)
            if drafts:
                batch.depths[len(logit_indices) : len(logit_indices) + len(drafts)] = range(
                    1, 1 + len(drafts)
                )
                logit_indices += range(len(token_ids), len(token_ids) + len(drafts))
                token_ids += drafts
            rows.append(sequence.row)
            starts.append(len(token_ids))
            if chunk.grew:
                batch.new_blocks[index] = sequence.blocks[-1]
                batch.new_block_columns[index] = len(sequence.blocks) - 1
        batch.counts[:] = len(token_ids), len(logit_indices)
        batch.token_ids[: len(token_ids)] = token_ids
        batch.owners[: len(token_ids)] = np.repeat(np.arange(len(rows)), np.diff(starts))
        batch.logit_indices[: len(logit_indices)] = logit_indices
        batch.query_starts[: len(starts)] = starts
        batch.query_starts[len(starts) :] = len(token_ids)
        batch.rows[: len(rows)] = rows
        if self._limits.window_groups:
            self._pack_columns(chunks, batch)
        return packed

    def _pack_columns(self, chunks: Sequence[ScheduledChunk], batch: Batch) -> None:
        """As many as each chunk can have added. Those that the device has already do no harm."""
        rows, places, blocks = [], [], list[int]()
        for chunk in chunks:
            columns = chunk.sequence.window_blocks
            for place in range(len(columns) - self._limits.blocks_for(chunk.length), len(columns)):
                rows.append(chunk.sequence.row)
                places.append(place)
                blocks.extend(columns[place])
        batch.window_rows[: len(rows)], batch.window_columns[: len(rows)] = rows, places
        batch.window_blocks[: len(blocks)] = blocks
