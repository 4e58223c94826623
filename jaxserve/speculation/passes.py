"""What drafters on the device share: one pass's sequences, and drawing its drafts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.ops.acceptance import NO_DRAFT
from jaxserve.ops.interface import RaggedBatch
from jaxserve.runner.buckets import Buckets
from jaxserve.runner.forward import PagedAttend, locate_tokens
from jaxserve.runner.model import Model
from jaxserve.runner.state import FIRST_DRAFT, NO_ROW, Rows, TableUpdates, with_new_blocks
from jaxserve.sampling.choice import choose
from jaxserve.sampling.settings import Settings
from jaxserve.scheduler import ScheduledChunk


class Pass(NamedTuple):
    """The S sequences that draft one more token. It crosses to the device as one array `[4, S]`."""

    depth: Array  # int32[S]: how many drafts each has already
    rows: Array  # int32[S]
    new_blocks: Array  # int32[S]: drafting may reach into the step's new block
    new_block_columns: Array  # int32[S]

    @staticmethod
    def pack(chunks: Sequence[ScheduledChunk], size: int, depth: int = 0) -> np.ndarray:
        rows, blocks, columns = np.full((3, size), NO_ROW, np.int32)
        for index, chunk in enumerate(chunks):
            assert chunk.sequence.row is not None
            rows[index] = chunk.sequence.row
            if chunk.grew:
                _, columns[index], blocks[index] = chunk.new_blocks[0]
        return np.stack([np.full(size, depth, np.int32), rows, blocks, columns])

    @staticmethod
    def on_device(packed: np.ndarray) -> "Pass":
        return Pass(*jnp.asarray(packed))

    def with_its_blocks(self, rows: Rows[Array]) -> Rows[Array]:
        groups = jnp.zeros_like(self.rows)
        return with_new_blocks(
            rows, TableUpdates(self.rows, groups, self.new_block_columns, self.new_blocks)
        )

    @property
    def live(self) -> Array:
        return (self.rows != NO_ROW).sum(dtype=jnp.int32)

    def attend_last(
        self,
        model: Model,
        rows: Rows[Array],
        kv_lens: Array,
        width: Array | int,
        most: int,
    ) -> tuple[PagedAttend, Array, Array]:
        """Each sequence computes its last `width` positions, in a batch with room for `most` each.

        Also gives each token's position, and its sequence's index.
        """
        size = len(self.rows)
        starts = jnp.minimum(jnp.arange(size + 1, dtype=jnp.int32), self.live) * width
        kv_lens = jnp.where(self.rows != NO_ROW, kv_lens, 0)
        batch = RaggedBatch(rows.block_tables[self.rows, 0], kv_lens, starts)
        owners = jnp.minimum(jnp.arange(size * most, dtype=jnp.int32) // width, size - 1)
        positions, slots = locate_tokens(batch, owners, model.limits.block_size)
        return PagedAttend(model.backend.attention, batch, slots), positions, owners


def passes(chunks: Sequence[ScheduledChunk], buckets: Buckets) -> Iterator[tuple[int, np.ndarray]]:
    """The size and payload of a launch for each depth, over those that draft that deep."""
    depth = 0
    while chunks := [chunk for chunk in chunks if len(chunk.drafts) > depth]:
        size = buckets.fit(len(chunks))
        yield size, Pass.pack(chunks, size, depth)
        depth += 1


def draw_drafts(
    model: Model,
    logits: Array,
    row: Array,
    depth: Array,
    live: Array,
    settings: Settings[Array],
    rows: Rows[Array],
) -> Rows[Array]:
    """Draws with the noise that the target will use, so that the two agree as often as they can."""
    own = jax.tree.map(lambda column: column[row], settings)
    positions = rows.num_computed[row] + 1 + depth
    drafts, _ = choose(
        model.backend.choice, logits, own, positions, jnp.full_like(row, NO_DRAFT), live
    )
    return rows._replace(tokens=rows.tokens.at[row, FIRST_DRAFT + depth].set(drafts, mode="drop"))
