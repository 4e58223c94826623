"""Copies a row's recurrent state to blocks of the KV pool and back, bit for bit."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.cache.kinds.state import Snapshot
from jaxserve.ops.interface import RecurrenceOps
from jaxserve.runner.buckets import Buckets
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.recurrent import absorb
from jaxserve.runner.state import NO_ROW, DeviceState, LayerState
from jaxserve.scheduler import StepPlan


class _Copy(NamedTuple):
    row: np.ndarray  # int32
    position: np.ndarray  # int32
    blocks: np.ndarray  # int32[Limits.snapshot_blocks]


class RecurrentStates:
    """Launches what a step does to them beside its forward pass."""

    def __init__(self, executor: Executor, model: Model, logit_buckets: Buckets) -> None:
        self._buckets, ops = logit_buckets, model.backend.recurrence
        idle = {1: _copy(NO_ROW, 0, [NO_ROW] * model.limits.snapshot_blocks)}
        self._resume = executor.add(
            "resume", Program(partial(_resume, ops), idle, ("kv",), updates=("states",))
        )
        self._save = executor.add(
            "snapshot", Program(partial(_save, ops), idle, ("states", "rows"), updates=("kv",))
        )
        if model.limits.max_drafts:
            self._absorb = executor.add(
                "absorb",
                Program(
                    partial(absorb, model),
                    idle_payloads=dict.fromkeys(logit_buckets.sizes, np.array(False)),
                    reads=("activations",),
                    updates=("states", "rows"),
                ),
            )

    def before_forward(self, plan: StepPlan) -> None:
        for snapshot in plan.resumes:
            self._resume(1, _of(snapshot))

    def after_sample(self, plan: StepPlan, num_logits: int) -> None:
        drafting = [chunk for chunk in plan.chunks if chunk.drafts]
        if any(chunk.snapshot for chunk in drafting):
            self._absorb(self._buckets.fit(num_logits), np.array(True))
        for snapshot in plan.snapshots:
            self._save(1, _of(snapshot))
        if drafting:
            self._absorb(self._buckets.fit(num_logits), np.array(False))


def _of(snapshot: Snapshot) -> _Copy:
    assert snapshot.sequence.row is not None
    return _copy(snapshot.sequence.row, snapshot.position, snapshot.blocks)


def _copy(row: int, position: int, blocks: Sequence[int]) -> _Copy:
    return _Copy(np.array(row, np.int32), np.array(position, np.int32), np.array(blocks, np.int32))


def _save(
    ops: RecurrenceOps, size: int, copy: _Copy, state: DeviceState
) -> tuple[DeviceState, None]:
    """Only the device knows if the row's drafts took it to the position."""
    blocks = jnp.where(state.rows.num_absorbed[copy.row] == copy.position, copy.blocks, NO_ROW)
    pools, structure = jax.tree.flatten(state.kv)
    pools = ops.save(pools, jax.tree.leaves(_lasting(state)), jnp.asarray(copy.row), blocks)
    return state._replace(kv=jax.tree.unflatten(structure, pools)), None


def _resume(
    ops: RecurrenceOps, size: int, copy: _Copy, state: DeviceState
) -> tuple[DeviceState, None]:
    leaves, structure = jax.tree.flatten(_lasting(state))
    row, blocks = jnp.asarray(copy.row), jnp.asarray(copy.blocks)
    restored = jax.tree.unflatten(
        structure, ops.restore(leaves, jax.tree.leaves(state.kv), row, blocks)
    )
    pairs = zip(restored, state.states, strict=True)
    return state._replace(states=[new._replace(drafted=old.drafted) for new, old in pairs]), None


def _lasting(state: DeviceState) -> list[LayerState]:
    return [layer._replace(drafted=None) for layer in state.states]
