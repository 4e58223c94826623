"""Sets up a row of device state for each sequence that a step admits."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxserve.ops.interface import LayerKV
from jaxserve.requests.sequence import NO_BLOCK
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.state import NO_ROW, DeviceState, Rows
from jaxserve.sampling.adjustments import TokenTables
from jaxserve.sampling.settings import Settings, is_adjusted
from jaxserve.scheduler import Admission

_PER_LAUNCH = 16


class _NewRows(NamedTuple):
    targets: np.ndarray  # int32[_PER_LAUNCH]
    rows: Rows[np.ndarray]
    settings: Settings[np.ndarray]


class _NewTables(NamedTuple):
    target: np.ndarray  # int32
    tables: TokenTables[np.ndarray]


class Admitter:
    def __init__(self, executor: Executor, model: Model) -> None:
        self._limits, self._vocab_size = model.limits, model.spec.vocab_size
        no_tables = _NewTables(np.array(NO_ROW, np.int32), TokenTables.blank(self._vocab_size))
        self._admit = executor.add(
            "admit", Program(_admit, {_PER_LAUNCH: self._pack([])}, updates=("rows", "settings"))
        )
        self._load_tables = executor.add(
            "load_tables", Program(_load_tables, {1: no_tables}, updates=("tables",))
        )
        self._copy_block = executor.add(
            "copy_block", Program(_copy_block, {1: np.zeros(2, np.int32)}, updates=("kv",))
        )

    def admit(self, admissions: list[Admission]) -> None:
        for start in range(0, len(admissions), _PER_LAUNCH):
            self._admit(_PER_LAUNCH, self._pack(admissions[start : start + _PER_LAUNCH]))
        for sequence, _, blocks in admissions:
            if is_adjusted(sequence.params):
                tables = TokenTables.of(sequence, self._vocab_size)
                self._load_tables(1, _NewTables(np.array(sequence.row, np.int32), tables))
            if blocks:
                self._copy_block(1, np.array(blocks, np.int32))

    def _pack(self, admissions: list[Admission]) -> _NewRows:
        targets, rows = (
            np.full(_PER_LAUNCH, NO_ROW, np.int32),
            Rows.blank(_PER_LAUNCH, self._limits),
        )
        for index, (sequence, num_computed, _) in enumerate(admissions):
            assert sequence.row is not None
            targets[index] = sequence.row
            rows.num_computed[index] = num_computed
            rows.adapter_slots[index] = sequence.adapter_slot
            rows.is_long[index] = sequence.is_long
            for group, table in enumerate(sequence.block_tables):
                entries = rows.block_tables[index, group, : len(table)]
                entries[:] = table
                entries[entries == NO_BLOCK] = 0  # No index on the device is out of range.
        sequences = [admission.sequence for admission in admissions]
        return _NewRows(targets, rows, Settings.of(sequences, _PER_LAUNCH))


def with_block_copied(kv: list[LayerKV], source_and_target: np.ndarray) -> list[LayerKV]:
    source, target = source_and_target

    def copy_page(pages: Array) -> Array:
        page = jax.lax.dynamic_index_in_dim(pages, source)
        return jax.lax.dynamic_update_index_in_dim(pages, page, target, axis=0)

    return jax.tree.map(copy_page, kv)


def _admit(size: int, new: _NewRows, state: DeviceState) -> tuple[DeviceState, None]:
    rows = _written(state.rows, new.targets, new.rows)
    settings = _written(state.settings, new.targets, new.settings)
    return state._replace(rows=rows, settings=settings), None


def _load_tables(size: int, new: _NewTables, state: DeviceState) -> tuple[DeviceState, None]:
    return state._replace(tables=_written(state.tables, new.target, new.tables)), None


def _copy_block(size: int, blocks: np.ndarray, state: DeviceState) -> tuple[DeviceState, None]:
    return state._replace(kv=with_block_copied(state.kv, blocks)), None


def _written(old: Any, targets: np.ndarray, new: Any) -> Any:
    return jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop"), old, new)
