"""A second tier of the prefix cache: which evicted blocks the host keeps, and their way back.

A sequence with a hit here waits aside while its blocks are restored. They then rejoin the pool's
cache, and the sequence is admitted like any other.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from jaxserve.cache.block_pool import BlockPool
from jaxserve.requests.sequence import Sequence


@dataclass(eq=False)
class Restore:
    """Blocks on their way back from slots of host memory. It may take several steps."""

    hashes: list[bytes]
    slots: list[int]
    blocks: list[int]
    held: list[int]
    sequences: list[Sequence] = field(default_factory=list)
    has_landed: bool = False
    """The runner sets it, once the last of its writes is launched."""


class HostTier:
    def __init__(self, num_slots: int, pool: BlockPool) -> None:
        self._pool, self._num_slots = pool, num_slots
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

    def __contains__(self, block_hash: object) -> bool:
        """Whether either tier has it."""
        return (
            block_hash in self._pool.cached
            or block_hash in self._slots
            or block_hash in self._loading
        )

    def restore(self, sequence: Sequence, hashes: list[bytes], num_blocks: int) -> bool:
        """The sequence waits until the pool has all of `hashes`. False if there is no room.

        The restore holds `num_blocks`, all that the sequence will need, so that others can't
        take its place meanwhile.
        """
        missing = [block_hash for block_hash in hashes if block_hash not in self._pool.cached]
        restore = next(filter(None, map(self._loading.get, missing)), None)
        if restore is None:
            resident = [
                self._pool.cached[block_hash]
                for block_hash in hashes
                if block_hash in self._pool.cached
            ]
            if not self._pool.can_allocate(num_blocks - len(resident), sharing=resident):
                return False
            self._pool.share(resident)
            slots = [
                self._slots.pop(block_hash) for block_hash in missing
            ]  # Before allocating evicts any.
            fresh = self._pool.allocate(num_blocks - len(resident))
            restore = Restore(missing, slots, fresh[: len(slots)], held=resident + fresh)
            self._loading |= dict.fromkeys(missing, restore)
            self._begun.append(restore)
            self.restores.append(restore)
        restore.sequences.append(sequence)
        return True

    def finish_restores(self) -> list[Sequence]:
        """Returns the sequences that were waiting for those that have landed."""
        released = []
        for restore in [restore for restore in self.restores if restore.has_landed]:
            self.restores.remove(restore)
            for block_hash, slot, block in zip(
                restore.hashes, restore.slots, restore.blocks, strict=True
            ):
                if self._loading.get(block_hash) is restore:  # Or else it has been forgotten.
                    del self._loading[block_hash]
                    self._pool.publish(block, block_hash)
                    self._slots[block_hash] = slot
                else:
                    self._free_slots.append(slot)
            self._pool.release(restore.held)
            released += restore.sequences
        return released

    def take_transfers(self) -> tuple[dict[int, int], list[Restore]]:
        """The blocks to save, by slot, and the restores to begin."""
        transfers, self._saves, self._begun = (self._saves, self._begun), {}, []
        return transfers

    def forget(self, hashes: Iterable[bytes] | None = None) -> None:
        """By default, everything."""
        for block_hash in [*self._slots, *self._loading] if hashes is None else hashes:
            self._loading.pop(block_hash, None)
            if block_hash in self._slots:
                self._free_slots.append(self._slots.pop(block_hash))

    def check(self) -> None:
        loading = [slot for restore in self.restores for slot in restore.slots]
        slots = [*self._slots.values(), *self._free_slots, *loading]
        assert sorted(slots) == list(range(self._num_slots)), "a host slot leaked"

    def _keep(self, block: int, block_hash: bytes) -> None:
        if block_hash in self._slots:
            self._slots.move_to_end(block_hash)
        elif block_hash not in self._loading and (self._free_slots or self._slots):
            slot = self._free_slots.pop() if self._free_slots else self._slots.popitem(False)[1]
            self._slots[block_hash], self._saves[slot] = slot, block
