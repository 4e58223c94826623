"""A sequence's blocks from admission to eviction, over the pool, the caches and the windows."""

from collections.abc import Iterable
from itertools import chain

from jaxserve.config import Limits
from jaxserve.scheduler.block_pool import BlockPool
from jaxserve.scheduler.host_tier import HostTier
from jaxserve.scheduler.prefix_cache import Prefix, PrefixCache
from jaxserve.scheduler.sequence import Sequence
from jaxserve.scheduler.waiting_queue import WaitingQueue
from jaxserve.scheduler.windows import Windows


class Blocks:
    def __init__(self, limits: Limits, caches_prefixes: bool, waiting: WaitingQueue) -> None:
        self._limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.cache = PrefixCache(self.pool, limits, caches_prefixes)
        self.windows = Windows(self.pool, limits)
        self.host = HostTier(limits.num_host_blocks, self.pool, waiting)

    def best_prefix(self, sequence: Sequence, sibling: Sequence | None) -> Prefix:
        """From a sample of the same prompt, if that has kept it, or else from the cache."""
        if sibling is None:
            return self.cache.longest_hit(sequence)
        limits, num_tokens = self._limits, sequence.max_reusable
        count = num_tokens // limits.block_size
        if not limits.window_groups:
            return Prefix(num_tokens, sibling.blocks[:count], [])
        num_tokens = count * limits.block_size  # Recomputing the rest saves copying a column.
        first = limits.first_window_block(num_tokens)
        columns = sibling.window_blocks[first:count]
        if not all(columns):
            return self.cache.longest_hit(sequence)
        return Prefix(num_tokens, sibling.blocks[:count], [*[()] * first, *columns])

    def restore(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether the host has more than `prefix`, and the sequence now waits for it."""
        limits = self._limits
        count = self.cache.hit_length(sequence, self.host) if limits.num_host_blocks else 0
        if (gain := count * limits.block_size - prefix.num_tokens) <= 0:
            return False
        first = limits.first_window_block(count * limits.block_size)
        names = self.cache.names(sequence, count, first)
        if not self.host.restore(sequence, names, limits.blocks_at_peak(len(sequence.token_ids))):
            return False
        sequence.num_restored = gain
        return True

    def count(self, sequence: Sequence, num_reused: int) -> None:
        """Call it once for a prompt. The host is asked for what the device lacks."""
        num_tokens, restored = len(sequence.token_ids), min(sequence.num_restored, num_reused)
        self.cache.count(num_tokens, num_reused)
        self.host.queried_tokens += num_tokens - num_reused + restored
        self.host.hit_tokens += restored

    def take(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Blocks for all its tokens, so that its prefill can't stall. False if there is no room.

        Those of windowed layers come later, and there need only be room for them now.
        """
        shared, num_tokens = prefix.all_blocks, len(sequence.token_ids)
        peak = self._limits.blocks_at_peak(num_tokens)
        if not self.pool.can_allocate(peak - len(shared), sharing=shared):
            return False
        self.pool.share(shared)
        num_new = self._limits.blocks_for(num_tokens) - len(prefix.blocks)
        sequence.blocks = prefix.blocks + self.pool.allocate(num_new)
        sequence.window_blocks = prefix.window_blocks
        return True

    def release(self, sequence: Sequence) -> None:
        self.cache.publish(sequence)
        self.windows.release(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_published_blocks = [], 0

    def forget(self, sequence: Sequence) -> None:
        names = self.cache.names(sequence, len(sequence.block_hashes), first_column=0)
        self.pool.forget(names)
        self.host.forget(names)

    def forget_all(self) -> None:
        self.pool.forget_hashes()
        self.host.forget()

    def check(self, running: Iterable[Sequence]) -> None:
        holdings = ([sequence.blocks, *sequence.window_blocks] for sequence in running)
        self.pool.check([*chain.from_iterable(holdings), *(r.held for r in self.host.restores)])
        self.host.check()
