"""Moves KV blocks between the device and slots of host memory, a batch at a time.

The step's thread only launches copies within the device. A second thread does the transfers, in
order, so a restore finds whatever was saved before it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.ops.interface import LayerKV
from jaxserve.runner.buckets import Buckets
from jaxserve.runner.executor import Command, Executor, Program
from jaxserve.runner.rows import NO_ROW
from jaxserve.scheduler import Restore, StepPlan

STAGING_BYTES = 256 * 2**20
"""Of device memory, for each direction."""
_BATCH_BYTES = 16 * 2**20
_MOST_BLOCKS, _FEW_BLOCKS = 32, 2


class _Load(NamedTuple):
    slots: list[int]
    blocks: list[int]
    completes: Restore | None


class Offloader:
    def __init__(self, executor: Executor, pools: tuple[str, ...], num_slots: int) -> None:
        """`pools` names the parts of the device's state that a block's number indexes."""
        self._executor = executor
        shapes = jax.eval_shape(_gather, np.zeros(1, np.int32), [executor.state[n] for n in pools])
        block_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        largest = min(max(_BATCH_BYTES // block_bytes, 1), _MOST_BLOCKS)
        self._buckets = Buckets.up_to(largest, [_FEW_BLOCKS])
        self._most_in_flight = max(STAGING_BYTES // (largest * block_bytes), 1)

        def blank(count: int) -> Any:  # The system commits its pages as they are first written.
            return jax.tree.map(lambda one: np.zeros((count, *one.shape[1:]), one.dtype), shapes)

        self._slots = blank(num_slots)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="jaxserve-offload")
        self._saving: deque[Future[None]] = deque()
        self._unstaged: deque[_Load] = deque()
        self._staged: deque[tuple[_Load, Future[Any]]] = deque()
        idle = {size: self._padded([], NO_ROW, size) for size in self._buckets.sizes}
        empty = {n: (blocks, self._to_device(blank(n))) for n, blocks in idle.items()}
        executor.programs |= {
            "save_blocks": Program(_save, idle, reads=pools),
            "restore_blocks": Program(_restore, empty, updates=pools),
        }

    def begin(self, plan: StepPlan) -> None:
        """Call it before anything else of the plan is launched."""
        for restore in plan.restores:
            *first, last = self._batches(restore.slots, restore.blocks)
            self._unstaged += [*(_Load(*batch, None) for batch in first), _Load(*last, restore)]
        if not any(slot in plan.saves for load in self._unstaged for slot in load.slots):
            self._stage()  # Ahead of the saves, which no request waits for.
        for slots, blocks in self._batches(list(plan.saves), list(plan.saves.values())):
            while self._saving and (
                self._saving[0].done() or len(self._saving) >= self._most_in_flight
            ):
                self._saving.popleft().result()
            indices = self._padded(blocks, NO_ROW)
            saved = self._executor.execute(Command("save_blocks", len(indices), indices))
            self._saving.append(self._worker.submit(self._store, slots, saved))
        self._stage()

    def land(self, waits: bool) -> None:
        """Write what has reached the device into its blocks. `waits` for at least one batch."""
        while self._staged and (waits or self._staged[0][1].done()):
            (load, staged), waits = self._staged.popleft(), False
            indices = self._padded(load.blocks, NO_ROW)
            payload = indices, staged.result()
            self._executor.execute(Command("restore_blocks", len(indices), payload))
            if load.completes:
                load.completes.has_landed = True

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._slots = None
        self._staged.clear()

    def _stage(self) -> None:
        while self._unstaged and len(self._staged) < self._most_in_flight:
            load = self._unstaged.popleft()
            self._staged.append((load, self._worker.submit(self._fetch, load.slots)))

    def _store(self, slots: list[int], saved: Any) -> None:
        for kept, new in zip(*map(jax.tree.leaves, (self._slots, saved)), strict=True):
            kept[slots] = np.asarray(new)[: len(slots)]

    def _fetch(self, slots: list[int]) -> Any:
        indices = self._padded(slots, slots[0])
        return self._to_device(jax.tree.map(lambda kept: kept[indices], self._slots))

    def _to_device(self, blocks: Any) -> Any:
        return jax.block_until_ready(jax.device_put(blocks, self._executor.sharding))

    def _batches(
        self, slots: list[int], blocks: list[int]
    ) -> Iterator[tuple[list[int], list[int]]]:
        size = self._buckets.sizes[-1]
        for start in range(0, len(slots), size):
            yield slots[start : start + size], blocks[start : start + size]

    def _padded(self, values: list[int], filler: int, size: int = 0) -> np.ndarray:
        size = size or self._buckets.fit(len(values))
        return np.array(values + [filler] * (size - len(values)), np.int32)


def _gather(blocks: Array, pools: Sequence[list[LayerKV]]) -> list[LayerKV]:
    """For each pool, its leaves as `[blocks, layers, ...]`."""

    def stack(*layers: Array) -> Array:
        return jnp.stack([pages[blocks] for pages in layers], axis=1)

    return [jax.tree.map(stack, *pool) for pool in pools]


def _save(size: int, blocks: Array, *pools: list[LayerKV]) -> tuple:
    return (_gather(blocks, pools),)


def _restore(size: int, payload: tuple, *pools: list[LayerKV]) -> tuple:
    blocks, stacks = payload

    def write(layer: int, kv: LayerKV, stack: LayerKV) -> LayerKV:
        return jax.tree.map(
            lambda old, new: old.at[blocks].set(new[:, layer], mode="drop"), kv, stack
        )

    pairs = zip(pools, stacks, strict=True)
    return *([write(i, kv, stack) for i, kv in enumerate(pool)] for pool, stack in pairs), None
