"""What drafters on the device share: one pass's sequences, and drawing its drafts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.ops.acceptance import NO_DRAFT
from jaxserve.ops.interface import RaggedBatch
from jaxserve.runner.buckets import Buckets
from jaxserve.runner.executor import Command
from jaxserve.runner.forward import PagedAttend, locate_tokens
from jaxserve.runner.model import Model
from jaxserve.runner.rows import FIRST_DRAFT, NO_ROW, Rows
from jaxserve.sampling.choice import choose
from jaxserve.sampling.settings import Settings
from jaxserve.scheduler import ScheduledChunk


class Pass(NamedTuple):
    """Views of one int32 array `[4, size]`, on the host or the device."""

    depth: Any
    """How many drafts each sequence has already."""
    rows: Any
    new_blocks: Any
    new_block_columns: Any
    """Drafting comes before the target's launch, and may reach into the step's new block."""

    @staticmethod
    def pack(chunks: Sequence[ScheduledChunk], size: int, depth: int = 0) -> np.ndarray:
        packed = np.zeros((len(Pass._fields), size), np.int32)
        view = Pass(*packed)
        view.rows[:] = view.new_block_columns[:] = NO_ROW
        view.depth[:] = depth
        for index, chunk in enumerate(chunks):
            view.rows[index] = chunk.sequence.row
            if chunk.grew:
                view.new_blocks[index] = chunk.sequence.blocks[-1]
                view.new_block_columns[index] = len(chunk.sequence.blocks) - 1
        return packed

    @property
    def live(self) -> Array:
        return (self.rows != NO_ROW).sum(dtype=jnp.int32)

    def attend_last(
        self, model: Model, rows: Rows, kv_lens: Array, width: Array | int, most: int
    ) -> tuple[PagedAttend, Array, Array]:
        """Each sequence computes its last `width` positions, in a batch with room for `most` each.

        Also gives each token's position, and its sequence's index.
        """
        size = len(self.rows)
        starts = jnp.minimum(jnp.arange(size + 1, dtype=jnp.int32), self.live) * width
        kv_lens = jnp.where(self.rows != NO_ROW, kv_lens, 0)
        batch = RaggedBatch(rows.page_table[self.rows], kv_lens, starts)
        owners = jnp.minimum(jnp.arange(size * most, dtype=jnp.int32) // width, size - 1)
        positions, slots = locate_tokens(batch, owners, model.limits.block_size)
        return PagedAttend(model.backend.attention, batch, slots), positions, owners


def pass_commands(
    program: str, chunks: Sequence[ScheduledChunk], buckets: Buckets
) -> Iterator[Command]:
    """One launch for each depth, over the sequences that want a draft that deep."""
    depth = 0
    while chunks := [chunk for chunk in chunks if len(chunk.drafts) > depth]:
        size = buckets.fit(len(chunks))
        yield Command(program, size, Pass.pack(chunks, size, depth))
        depth += 1


def draw_drafts(
    model: Model,
    logits: Array,
    row: Array,
    depth: Array,
    live: Array,
    settings: Settings,
    rows: Rows,
) -> Rows:
    """Draws with the noise that the target will use, so that the two agree as often as they can."""
    own = jax.tree.map(lambda column: column[row], settings)
    positions = rows.num_computed[row] + 1 + depth
    drafts, _ = choose(
        model.backend.choice, logits, own, positions, jnp.full_like(row, NO_DRAFT), live
    )
    return rows._replace(tokens=rows.tokens.at[row, FIRST_DRAFT + depth].set(drafts, mode="drop"))
