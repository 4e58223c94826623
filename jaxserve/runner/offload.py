"""Says when a plan's KV blocks move between the device and host memory, a batch at a time."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxserve.cache.host_tier import Restore
from jaxserve.runner.executor import Command, Executor
from jaxserve.runner.host_pool import HostPool
from jaxserve.runner.state import Part
from jaxserve.scheduler import StepPlan


class _Load(NamedTuple):
    slots: list[int]
    blocks: list[int]
    completes: Restore | None


class Offloader:
    def __init__(self, executor: Executor, pools: tuple[Part, ...], num_slots: int) -> None:
        self._executor, self._pool = executor, HostPool(executor, pools, num_slots)
        self._unstaged: deque[_Load] = deque()
        self._staged: deque[_Load] = deque()

    def begin(self, plan: StepPlan) -> None:
        """Call it before anything else of the plan is launched."""
        for restore in plan.restores:
            *first, last = self._batches(restore.slots, restore.blocks)
            self._unstaged += [*(_Load(*batch, None) for batch in first), _Load(*last, restore)]
        if not any(slot in plan.saves for load in self._unstaged for slot in load.slots):
            self._stage()  # Ahead of the saves, which no request waits for.
        for batch in self._batches(list(plan.saves), list(plan.saves.values())):
            self._order("save", batch)
        self._stage()

    def land(self, waits: bool) -> None:
        """Write what has reached the device into its blocks. `waits` for at least one batch."""
        while self._staged and (waits or self._pool.staged[0].done()):
            load, waits = self._staged.popleft(), False
            self._order("land", load.blocks)
            if load.completes:
                load.completes.has_landed = True

    def close(self) -> None:
        self._pool.close()

    def _stage(self) -> None:
        while self._unstaged and len(self._staged) < self._pool.most_in_flight:
            self._staged.append(load := self._unstaged.popleft())
            self._order("stage", load.slots)

    def _order(self, routine: str, numbers: object) -> None:
        self._executor.execute(Command(routine, 1, np.array(numbers, np.int32)))

    def _batches(
        self, slots: list[int], blocks: list[int]
    ) -> Iterator[tuple[list[int], list[int]]]:
        size = self._pool.batch_size
        for start in range(0, len(slots), size):
            yield slots[start : start + size], blocks[start : start + size]
