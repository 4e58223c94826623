"""A second tier of the prefix cache: which evicted blocks the host keeps, and their way back.

A sequence with a hit here waits aside while its blocks are restored. They then rejoin the pool's
cache, and the sequence is admitted like any other.
"""

from collections import OrderedDict
from collections.abc import Iterable

from jaxserve.scheduler.block_pool import BlockPool
from jaxserve.scheduler.plan import Restore
from jaxserve.scheduler.sequence import Sequence
from jaxserve.scheduler.waiting_queue import WaitingQueue


class HostTier:
    def __init__(self, num_slots: int, pool: BlockPool, waiting: WaitingQueue) -> None:
        self._pool, self._waiting, self._num_slots = pool, waiting, num_slots
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # First to be reused comes first.
        self._free_slots = list(reversed(range(num_slots)))
        self._loading: dict[bytes, Restore] = {}
        self._saves: dict[int, int] = {}
        self._begun: list[Restore] = []
        self.restores: list[Restore] = []
        self.queried_tokens = 0
        self.hit_tokens = 0
        if num_slots:
            pool.on_eviction = self._keep

    def __contains__(self, name: object) -> bool:
        """Whether either tier has it."""
        return name in self._pool.names or name in self._slots or name in self._loading

    def restore(self, sequence: Sequence, names: list[bytes], num_blocks: int) -> bool:
        """Park the sequence until the pool has all of `names`. False if there is no room.

        The restore holds `num_blocks`, all that the sequence will need, so that others can't
        take its place meanwhile.
        """
        missing = [name for name in names if name not in self._pool.names]
        restore = next(filter(None, map(self._loading.get, missing)), None)
        if restore is None:
            resident = [self._pool.names[name] for name in names if name in self._pool.names]
            if not self._pool.can_allocate(num_blocks - len(resident), sharing=resident):
                return False
            self._pool.share(resident)
            slots = [self._slots.pop(name) for name in missing]  # Before allocating evicts any.
            fresh = self._pool.allocate(num_blocks - len(resident))
            restore = Restore(missing, slots, fresh[: len(slots)], held=resident + fresh)
            self._loading |= dict.fromkeys(missing, restore)
            self._begun.append(restore)
            self.restores.append(restore)
        restore.sequences.append(sequence)
        self._waiting.park(sequence)
        return True

    def finish_restores(self) -> None:
        for restore in [restore for restore in self.restores if restore.has_landed]:
            self.restores.remove(restore)
            for name, slot, block in zip(restore.names, restore.slots, restore.blocks, strict=True):
                if self._loading.get(name) is restore:  # Or else it has been forgotten.
                    del self._loading[name]
                    self._pool.publish(block, name)
                    self._slots[name] = slot
                else:
                    self._free_slots.append(slot)
            self._pool.release(restore.held)
            self._waiting.unpark(restore.sequences)

    def take_transfers(self) -> tuple[dict[int, int], list[Restore]]:
        """The blocks to save, by slot, and the restores to begin."""
        transfers, self._saves, self._begun = (self._saves, self._begun), {}, []
        return transfers

    def forget(self, names: Iterable[bytes] | None = None) -> None:
        """By default, everything."""
        for name in [*self._slots, *self._loading] if names is None else names:
            self._loading.pop(name, None)
            if name in self._slots:
                self._free_slots.append(self._slots.pop(name))

    def check(self) -> None:
        loading = [slot for restore in self.restores for slot in restore.slots]
        slots = [*self._slots.values(), *self._free_slots, *loading]
        assert sorted(slots) == list(range(self._num_slots)), "a host slot leaked"

    def _keep(self, block: int, name: bytes) -> None:
        if name in self._slots:
            self._slots.move_to_end(name)
        elif name not in self._loading and (self._free_slots or self._slots):
            slot = self._free_slots.pop() if self._free_slots else self._slots.popitem(False)[1]
            self._slots[name], self._saves[slot] = slot, block
