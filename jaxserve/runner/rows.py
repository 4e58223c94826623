"""Each running sequence's row of device state, and the programs that set one up.

A step reads its sequences' lengths and last tokens from here. So the host can launch it before it
has seen the step before.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.config import Limits
from jaxserve.ops.interface import LayerKV
from jaxserve.sampling.adjustments import TokenTables
from jaxserve.sampling.settings import Settings
from jaxserve.scheduler import Admission

NO_ROW = 2**30
"""Out of range, so a write to it is dropped."""
FIRST_DRAFT = 2
"""Its column in `Rows.tokens`."""


class Rows(NamedTuple):
    page_table: Any
    num_computed: Any
    tokens: Any
    """The last two tokens, then the drafts that a drafter on the device has made."""
    window_tables: Any
    """`[rows, groups, pages]`. Entries that have expired are left as they were."""
    adapter_slots: Any

    @staticmethod
    def blank(count: int, limits: Limits, zeros: Any = np.zeros) -> "Rows":
        max_pages = limits.blocks_for(limits.max_model_len)
        shapes: tuple = (count, max_pages), count, (count, FIRST_DRAFT + limits.max_drafts)
        shapes += (count, limits.window_groups, max_pages), count
        return Rows._make(zeros(shape, np.int32) for shape in shapes)

    def with_new_blocks(self, rows: jax.Array, columns: jax.Array, blocks: jax.Array) -> "Rows":
        return self._replace(page_table=self.page_table.at[rows, columns].set(blocks, mode="drop"))

    def with_new_columns(self, rows: jax.Array, columns: jax.Array, blocks: jax.Array) -> "Rows":
        at = self.window_tables.at[rows, :, columns]
        return self._replace(window_tables=at.set(blocks.reshape(len(rows), -1), mode="drop"))


def pack_admissions(
    admissions: Sequence[Admission], size: int, limits: Limits
) -> tuple[np.ndarray, Rows, Settings]:
    targets, rows = np.full(size, NO_ROW, np.int32), Rows.blank(size, limits)
    for index, (sequence, num_computed, _) in enumerate(admissions):
        assert sequence.row is not None
        targets[index] = sequence.row
        rows.page_table[index, : len(sequence.blocks)] = sequence.blocks
        rows.num_computed[index], rows.adapter_slots[index] = num_computed, sequence.adapter_slot
        for place, column in enumerate(sequence.window_blocks):
            if column:
                rows.window_tables[index, :, place] = column
    return targets, rows, Settings.of([admission.sequence for admission in admissions], size)


def admit(size: int, payload: tuple, rows: Rows, settings: Settings) -> tuple:
    targets, *new = payload
    return *_write(targets, new, [rows, settings]), None


def load_tables(size: int, payload: tuple, tables: TokenTables) -> tuple:
    row, new = payload
    return _write(row, new, tables), None


def copy_block(size: int, blocks: jax.Array, kv: list[LayerKV]) -> tuple:
    source, target = blocks
    return jax.tree.map(lambda pages: _copy_page(pages, source, target), kv), None


def _copy_page(pages: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
    page = jax.lax.dynamic_index_in_dim(pages, source)
    return jax.lax.dynamic_update_index_in_dim(pages, page, target, axis=0)


def _write(targets: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda new, old: old.at[targets].set(new, mode="drop"), new, old)


def blank_settings(count: int) -> Settings:
    return jax.tree.map(jnp.zeros_like, Settings.blank(count))
