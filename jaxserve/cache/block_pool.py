"""Which KV blocks are in use, and which hold a prefix that may be asked for again."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

STATE_MARK = b"state"
"""Ends the hash of a block that holds a part of a recurrent state."""


class BlockPool:
    """A block that nobody holds is free, but keeps its hash until it is allocated again."""

    def __init__(self, num_blocks: int) -> None:
        self._references = [0] * num_blocks
        self._free = OrderedDict.fromkeys(range(num_blocks))  # First to be reused comes first.
        self.cached: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self.num_state_blocks = 0
        """Among the `cached`."""
        self.on_eviction: Callable[[int, bytes], None] = lambda block, block_hash: None

    @property
    def usage(self) -> float:
        return 1 - len(self._free) / len(self._references)

    def can_allocate(self, count: int, sharing: Sequence[int] = ()) -> bool:
        return count + sum(block in self._free for block in sharing) <= len(self._free)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._free.popitem(last=False)[0] for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
            if block in self._hash_by_block:
                self.on_eviction(block, self._unhash(block))
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._free.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # Last to first, so that a suffix is evicted before the prefix it depends on.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                self._free[block] = None
                if block not in self._hash_by_block:
                    self._free.move_to_end(block, last=False)

    def publish(self, block: int, block_hash: bytes) -> None:
        """It replaces a free copy, which would be evicted before the blocks that follow it."""
        if self.cached.get(block_hash) in self._free:
            self.forget([block_hash])
        if block_hash not in self.cached:
            self.cached[block_hash], self._hash_by_block[block] = block, block_hash
            self.num_state_blocks += block_hash.endswith(STATE_MARK)

    def forget(self, block_hashes: Iterable[bytes]) -> None:
        """Those that are free are then the first to be reused."""
        for block_hash in block_hashes:
            if (block := self.cached.get(block_hash)) is not None:
                self._unhash(block)
                if block in self._free:
                    self._free.move_to_end(block, last=False)

    def forget_hashes(self) -> None:
        self.cached.clear()
        self._hash_by_block.clear()
        self.num_state_blocks = 0

    def check(self, holdings: Iterable[Sequence[int]]) -> None:
        """Assert that the pool agrees with every holder's list of blocks."""
        held = Counter(block for blocks in holdings for block in blocks)
        for block, references in enumerate(self._references):
            assert references == held[block], f"block {block} is miscounted"
            assert (references == 0) == (block in self._free), f"block {block} leaked"
        assert self._hash_by_block == {block: h for h, block in self.cached.items()}
        assert self.num_state_blocks == sum(h.endswith(STATE_MARK) for h in self.cached)

    def _unhash(self, block: int) -> bytes:
        del self.cached[block_hash := self._hash_by_block.pop(block)]
        self.num_state_blocks -= block_hash.endswith(STATE_MARK)
        return block_hash
