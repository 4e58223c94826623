"""Slots of host memory for KV blocks. Each host keeps the shares of its own devices.

The step's thread only launches copies within the device. A second thread does the transfers, in
order, so a restore finds whatever was saved before it.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding

from jaxserve.layers.residual import AXIS
from jaxserve.ops.interface import LayerKV
from jaxserve.runner.buckets import Buckets
from jaxserve.runner.executor import Command, Executor, Program
from jaxserve.runner.state import NO_ROW, DeviceState, Part

STAGING_BYTES = 256 * 2**20
"""Of device memory, for each direction."""
_BATCH_BYTES = 16 * 2**20
_MOST_BLOCKS, _FEW_BLOCKS = 32, 2


class _Store:
    """One leaf of the pools, as `[shares, slots, layers, ...]`."""

    def __init__(self, block: ShapeDtypeStruct, sharding: NamedSharding, num_slots: int) -> None:
        self._sharding, shares = sharding, sharding.mesh.shape[AXIS] if sharding.spec else 1
        # The system commits its pages as they are first written.
        self._kept = np.zeros((shares, num_slots, *block.shape[1:]), block.dtype)

    def write(self, slots: np.ndarray, saved: Array) -> None:
        for shard in saved.addressable_shards:
            blocks = np.asarray(shard.data)
            self._kept[_share(shard.index, len(blocks))][slots] = blocks[: len(slots)]

    def read(self, slots: np.ndarray) -> Array:
        shares, _, *block = self._kept.shape
        return jax.make_array_from_callback(
            (shares * len(slots), *block),
            self._sharding,
            lambda index: self._kept[_share(index, len(slots))][slots],
        )


class HostPool:
    """Its routines are `save`, `stage` and `land`. Each takes one batch of blocks."""

    def __init__(self, executor: Executor, pools: tuple[Part, ...], num_slots: int) -> None:
        """`pools` names the parts of the device's state that a block's number indexes."""
        self._executor, shardings = executor, [executor.sharding_of(name) for name in pools]
        shapes = jax.eval_shape(
            _gather, np.zeros(1, np.int32), [executor.state.part(n) for n in pools]
        )
        block_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        self.batch_size = min(max(_BATCH_BYTES // block_bytes, 1), _MOST_BLOCKS)
        self.most_in_flight = max(STAGING_BYTES // (self.batch_size * block_bytes), 1)
        self._buckets = Buckets.up_to(self.batch_size, [_FEW_BLOCKS])
        by_leaf = jax.tree.broadcast(shardings, shapes)
        self._stores = jax.tree.map(partial(_Store, num_slots=num_slots), shapes, by_leaf)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="jaxserve-offload")
        self._saving: deque[Future[None]] = deque()
        self.staged: deque[Future[Any]] = deque()

        idle = {size: np.full(size, NO_ROW, np.int32) for size in self._buckets.sizes}
        empty = {n: (blocks, self._fetch(np.zeros(n, np.int32))) for n, blocks in idle.items()}
        specs = [sharding.spec for sharding in shardings]
        executor.programs |= {
            "save_blocks": Program(partial(_save, pools), idle, reads=pools, gives=specs),
            "restore_blocks": Program(
                partial(_restore, pools), empty, updates=pools, takes=(jax.P(), specs)
            ),
        }
        executor.routines |= {"save": self._save, "stage": self._stage, "land": self._land}

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._stores = None
        self.staged.clear()

    def _save(self, slots_and_blocks: np.ndarray) -> None:
        while self._saving and (self._saving[0].done() or len(self._saving) >= self.most_in_flight):
            self._saving.popleft().result()
        slots, blocks = slots_and_blocks[0], self._padded(slots_and_blocks[1], NO_ROW)
        saved = self._executor.execute_here(Command("save_blocks", len(blocks), blocks))
        self._saving.append(self._worker.submit(self._store, slots, saved))

    def _stage(self, slots: np.ndarray) -> None:
        self.staged.append(self._worker.submit(self._fetch, self._padded(slots, slots[0])))

    def _land(self, blocks: np.ndarray) -> None:
        """Writes the batch that was staged first."""
        payload = self._padded(blocks, NO_ROW), self.staged.popleft().result()
        self._executor.execute_here(Command("restore_blocks", len(payload[0]), payload))

    def _store(self, slots: np.ndarray, saved: Any) -> None:
        jax.tree.map(lambda store, leaf: store.write(slots, leaf), self._stores, saved)

    def _fetch(self, slots: np.ndarray) -> Any:
        return jax.block_until_ready(jax.tree.map(lambda store: store.read(slots), self._stores))

    def _padded(self, values: np.ndarray, filler: int) -> np.ndarray:
        missing = self._buckets.fit(len(values)) - len(values)
        return np.pad(values, (0, missing), constant_values=filler)


def _share(index: Any, size: int) -> int:
    return (index[0].start or 0) // size


def _gather(blocks: np.ndarray, pools: Sequence[list[LayerKV]]) -> list[LayerKV]:
    """For each pool, its leaves as `[blocks, layers, ...]`."""

    def stack(*layers: Array) -> Array:
        return jnp.stack([pages[blocks] for pages in layers], axis=1)

    return [jax.tree.map(stack, *pool) for pool in pools]


def _save(
    pools: tuple[Part, ...], size: int, blocks: np.ndarray, state: DeviceState
) -> tuple[DeviceState, list[LayerKV]]:
    return state, _gather(blocks, list(map(state.part, pools)))


def _restore(
    pools: tuple[Part, ...],
    size: int,
    payload: tuple[np.ndarray, list[LayerKV]],
    state: DeviceState,
) -> tuple[DeviceState, None]:
    blocks, stacks = payload

    def write(layer: int, kv: LayerKV, stack: LayerKV) -> LayerKV:
        return jax.tree.map(
            lambda old, new: old.at[blocks].set(new[:, layer], mode="drop"), kv, stack
        )

    restored = {
        name: [write(layer, kv, stack) for layer, kv in enumerate(state.part(name))]
        for name, stack in zip(pools, stacks, strict=True)
    }
    return state.with_parts(restored), None
