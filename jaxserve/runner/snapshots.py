"""Copies a row's recurrent state to blocks of the KV pool and back, bit for bit."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.cache.kinds.state import Snapshot
from jaxserve.runner.buckets import Buckets
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.recurrent import absorb
from jaxserve.runner.state import NO_ROW, DeviceState
from jaxserve.scheduler import StepPlan


class _Copy(NamedTuple):
    row: np.ndarray  # int32
    position: np.ndarray  # int32
    blocks: np.ndarray  # int32[Limits.snapshot_blocks]


class RecurrentStates:
    """Launches what a step does to them beside its forward pass."""

    def __init__(self, executor: Executor, model: Model, logit_buckets: Buckets) -> None:
        self._buckets = logit_buckets
        idle = {1: _copy(NO_ROW, 0, [NO_ROW] * model.limits.snapshot_blocks)}
        self._resume = executor.add("resume", Program(_resume, idle, ("kv",), updates=("states",)))
        self._save = executor.add(
            "snapshot", Program(_save, idle, ("states", "rows"), updates=("kv",))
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


def _save(size: int, copy: _Copy, state: DeviceState) -> tuple[DeviceState, None]:
    """Only the device knows if the row's drafts took it to the position."""
    blocks = jnp.where(state.rows.num_absorbed[copy.row] == copy.position, copy.blocks, NO_ROW)
    pools, structure = jax.tree.flatten(state.kv)
    words = jnp.concatenate([leaf[copy.row].ravel() for leaf in jax.tree.leaves(_lasting(state))])
    ends = list(accumulate(len(blocks) * _page_words(pool) for pool in pools))
    parts = jnp.split(jnp.pad(words.view(jnp.uint32), (0, ends[-1] - len(words))), ends[:-1])

    def write(pool: Array, part: Array) -> Array:
        bits = _bits(pool)
        pages = lax.bitcast_convert_type(part, bits.dtype).reshape(len(blocks), *pool.shape[1:])
        return bits.at[blocks].set(pages, mode="drop").view(pool.dtype)

    return state._replace(kv=jax.tree.unflatten(structure, map(write, pools, parts))), None


def _resume(size: int, copy: _Copy, state: DeviceState) -> tuple[DeviceState, None]:
    def read(pool: Array) -> Array:
        pages = _bits(pool)[copy.blocks]
        pages = pages.ravel() if pool.itemsize == 4 else pages.reshape(-1, 4 // pool.itemsize)
        return lax.bitcast_convert_type(pages, jnp.float32)

    words = jnp.concatenate([read(pool) for pool in jax.tree.leaves(state.kv)])
    leaves, structure = jax.tree.flatten(_lasting(state))
    parts = jnp.split(words, list(accumulate(leaf.size // len(leaf) for leaf in leaves)))
    written = (
        leaf.at[copy.row].set(part.reshape(leaf.shape[1:]), mode="drop")
        for leaf, part in zip(leaves, parts, strict=False)
    )
    pairs = zip(jax.tree.unflatten(structure, written), state.states, strict=True)
    return state._replace(states=[new._replace(drafted=old.drafted) for new, old in pairs]), None


def _lasting(state: DeviceState) -> list[Any]:
    return [layer._replace(drafted=None) for layer in state.states]


def _page_words(pool: Array) -> int:
    return pool.size // len(pool) * pool.itemsize // 4


def _bits(pool: Array) -> Array:
    """XLA may move narrow floats by way of float32, which would change those that are NaN."""
    is_narrow_float = jnp.issubdtype(pool.dtype, jnp.floating) and pool.itemsize < 4
    return pool.view(f"uint{8 * pool.itemsize}") if is_narrow_float else pool
