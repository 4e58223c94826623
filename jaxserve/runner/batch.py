"""A step's tokens in one int32 array, so that they cross to the device in one transfer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import Limits
from jaxserve.config.speculative import MOST_DRAFTS
from jaxserve.runner.state import FIRST_DRAFT, NO_ROW, TableUpdates
from jaxserve.scheduler import ScheduledChunk

# An id of -c stands for column c of the tokens in the sequence's row, which the host hasn't seen.
LAST_TOKEN = 1 - FIRST_DRAFT
DEVICE_DRAFTS = range(-FIRST_DRAFT, -FIRST_DRAFT - MOST_DRAFTS, -1)


A = TypeVar("A")


class Batch(NamedTuple, Generic[A]):
    """Views of the array, on the host or the device. It has no positions: the rows hold those.

    All are int32, for T tokens of S sequences, with N new blocks.
    """

    num_tokens: A  # [1]: how many are not padding
    num_logits: A  # [1]
    token_ids: A  # [T]
    owners: A  # [T]: each token's sequence, by its index in this batch
    logit_indices: A  # [T]: the tokens whose logits are sampled
    depths: A  # [T]: for each of those, 0 for its sequence's last known token, n for the nth draft
    image_rows: A  # [T], with a tower: each token's row of the image cache, or -1
    rope_offsets: A  # [T * 3], with M-RoPE: what each axis adds to a token's position
    query_starts: A  # [S + 1]
    rows: A  # [S]
    new_rows: A  # [N]; this and the rest are `new_blocks`
    new_groups: A
    new_columns: A
    new_block_ids: A

    @property
    def new_blocks(self) -> TableUpdates[A]:
        return TableUpdates(self.new_rows, self.new_groups, self.new_columns, self.new_block_ids)


class BatchLayout:
    """Where each field of a `Batch` lies in the array, for one token bucket."""

    def __init__(self, num_tokens: int, limits: Limits) -> None:
        sequences = min(num_tokens, limits.max_num_seqs)
        new = len(limits.groups) * (sequences + num_tokens // limits.block_size)
        lengths = Batch(
            num_tokens=1,
            num_logits=1,
            token_ids=num_tokens,
            owners=num_tokens,
            logit_indices=num_tokens,
            depths=num_tokens,
            image_rows=num_tokens if limits.image_rows else 0,
            rope_offsets=3 * num_tokens if limits.has_image_positions else 0,
            query_starts=sequences + 1,
            rows=sequences,
            new_rows=new,
            new_groups=new,
            new_columns=new,
            new_block_ids=new,
        )
        ends = list(accumulate(lengths))
        self._slices = list(map(slice, [0, *ends], ends))
        self._idle = np.zeros(ends[-1], np.int32)
        idle = self._view(self._idle)
        idle.rows[:] = idle.new_rows[:] = NO_ROW
        idle.image_rows[:] = -1

    def on_device(self, packed: np.ndarray) -> Batch[Array]:
        """Within a program, whose payload is what `pack` gave."""
        return self._view(jnp.asarray(packed))

    def pack(self, chunks: Sequence[ScheduledChunk]) -> np.ndarray:
        packed = self._idle.copy()
        batch = self._view(packed)
        new_blocks = []
        token_ids: list[int] = []
        rows, starts, logit_indices = [], [0], []
        for chunk in chunks:
            sequence, start, drafts = chunk.sequence, chunk.start, chunk.drafts
            for offset, image_rows in chunk.image_rows:
                batch.image_rows[starts[-1] + offset :][: len(image_rows)] = image_rows
            if sequence.images and len(batch.rope_offsets):
                offsets = batch.rope_offsets.reshape(-1, 3)[starts[-1] :][: chunk.length]
                offsets[:] = sequence.images.rope_offsets(start, start + chunk.length)
            if start < len(sequence.token_ids):
                token_ids += sequence.token_ids[start : start + chunk.length - len(drafts)]
            else:
                token_ids.append(LAST_TOKEN)
            if chunk.is_sampled:
                logit_indices.append(len(token_ids) - 1)
            if drafts:
                first = len(logit_indices)
                batch.depths[first : first + len(drafts)] = range(1, 1 + len(drafts))
                logit_indices += range(len(token_ids), len(token_ids) + len(drafts))
                token_ids += drafts
            rows.append(sequence.row)
            starts.append(len(token_ids))
            for new in chunk.new_blocks:
                new_blocks.append((sequence.row, *new))
        batch.num_tokens[0], batch.num_logits[0] = len(token_ids), len(logit_indices)
        batch.token_ids[: len(token_ids)] = token_ids
        batch.owners[: len(token_ids)] = np.repeat(np.arange(len(rows)), np.diff(starts))
        batch.logit_indices[: len(logit_indices)] = logit_indices
        batch.query_starts[: len(starts)] = starts
        batch.query_starts[len(starts) :] = len(token_ids)
        batch.rows[: len(rows)] = rows
        for field, values in zip(batch.new_blocks, zip(*new_blocks, strict=True), strict=False):
            field[: len(values)] = values
        return packed

    def _view(self, packed: Any) -> Batch:
        return Batch._make(packed[part] for part in self._slices)
