"""A sequence's blocks from admission to eviction, in every group of layers."""

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, NamedTuple

from jaxserve.cache.block_pool import BlockPool
from jaxserve.cache.host_tier import HostTier
from jaxserve.cache.kinds import FullAttention
from jaxserve.cache.kinds.state import Snapshots
from jaxserve.cache.prefix_cache import Prefix, PrefixCache
from jaxserve.requests.sequence import NO_BLOCK, Sequence

if TYPE_CHECKING:
    from jaxserve.config import Limits


class NewBlock(NamedTuple):
    """An entry of a sequence's block tables that the device has yet to learn."""

    group: int
    column: int
    block: int


class CacheManager:
    """Joins the pool, the prefix cache and its host tier. It treats every `CacheKind` alike."""

    def __init__(self, limits: "Limits", caches_prefixes: bool) -> None:
        self._limits, self._groups = limits, limits.groups
        self.pool = BlockPool(limits.num_blocks)
        self.prefixes = PrefixCache(self.pool, limits, caches_prefixes)
        self.host = HostTier(limits.num_host_blocks, self.pool)
        self.snapshots = None
        if limits.snapshot_blocks:
            self.snapshots = Snapshots(self.pool, limits, self.prefixes.chain, caches_prefixes)

    def hit_length(self, sequence: Sequence, held: Container[bytes]) -> int:
        """In blocks: the longest that suits its pages, and its recurrent state."""
        count = sequence.max_reusable // self._limits.block_size
        while True:
            count = self.prefixes.hit_length(sequence, held, count)
            count, of_pages = self._outside_spans(sequence, count), count
            if self.snapshots:
                count = self.snapshots.longest_hit(sequence, count, held)
            if count == of_pages:
                return count

    def best_prefix(self, sequence: Sequence, sibling: Sequence | None) -> Prefix:
        """From a sequence of the same prompt, if that has kept it, or else from the cache."""
        shared = sibling and self._prefix_of(sibling, sequence)
        return shared or self.prefixes.first_columns(
            sequence, self.hit_length(sequence, self.pool.cached)
        )

    def should_wait(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether another is about to leave it a better start than that."""
        return bool(self.snapshots and self.snapshots.is_promised(sequence, prefix.num_tokens))

    def restore(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether the host has more than `prefix`, and the sequence must now wait for it."""
        limits = self._limits
        count = self.hit_length(sequence, self.host) if limits.num_host_blocks else 0
        num_tokens = count * limits.block_size
        if num_tokens <= prefix.num_tokens:
            return False
        hashes = self.prefixes.hashes(sequence, count, position=num_tokens)
        hashes += self.snapshots.hashes(sequence, num_tokens) if self.snapshots else []
        num_blocks = limits.blocks_at_peak(len(sequence.token_ids)) + limits.snapshot_blocks
        if self.snapshots:
            self.snapshots.make_room(num_blocks)
        if not self.host.restore(sequence, hashes, num_blocks):
            return False
        sequence.num_restored = num_tokens - prefix.num_tokens
        return True

    def count(self, sequence: Sequence, num_reused: int) -> None:
        """Call it once for a prompt. The host is asked for what the device lacks."""
        num_tokens, restored = len(sequence.token_ids), min(sequence.num_restored, num_reused)
        self.prefixes.count(num_tokens, num_reused)
        self.host.queried_tokens += num_tokens - num_reused + restored
        self.host.hit_tokens += restored

    def has_room(self, count: int, sharing: list[int]) -> bool:
        """For an admission, which snapshots give way to."""
        yielding = self.snapshots.num_held if self.snapshots else 0
        return self.pool.can_allocate(count - yielding, sharing)

    def admit(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Gives it the prefix, and what each kind reserves. False if its peak has no room now."""
        shared, num_tokens = prefix.all_blocks, len(sequence.token_ids)
        peak = self._limits.blocks_at_peak(num_tokens)
        if self.snapshots:
            self.snapshots.make_room(peak - len(shared), sharing=shared)
        if not self.pool.can_allocate(peak - len(shared), sharing=shared):
            return False
        if self.snapshots:
            size = self._limits.block_size
            branch = self.prefixes.hit_length(sequence, self.host, sequence.max_reusable // size)
            self.snapshots.admit(self.snapshots.find(sequence, prefix.num_tokens), branch * size)
        self.pool.share(shared)
        sequence.block_tables = prefix.block_tables
        for kind, table in zip(self._groups, sequence.block_tables, strict=True):
            reserved = self._limits.blocks_for(kind.reserved_tokens(num_tokens))
            table += self.pool.allocate(max(reserved - len(table), 0))
        return True

    def can_grow(self, sequence: Sequence, end: int) -> bool:
        """Frees what it has left behind, and says if the pool can cover its positions to `end`."""
        self._free_passed(sequence)
        columns = self._limits.blocks_for(end)
        missing = sum(max(columns - len(table), 0) for table in sequence.block_tables)
        if self.snapshots and not self.pool.can_allocate(missing):
            self.snapshots.give_way()
            self.snapshots.make_room(missing)
        return self.pool.can_allocate(missing)

    def grow(self, sequence: Sequence, end: int) -> list[NewBlock]:
        columns, new = self._limits.blocks_for(end), []
        for group, table in enumerate(sequence.block_tables):
            for block in self.pool.allocate(max(columns - len(table), 0)):
                new.append(NewBlock(group, len(table), block))
                table.append(block)
        sequence.num_covered = min(map(len, sequence.block_tables)) * self._limits.block_size
        return new

    def release(self, sequence: Sequence) -> None:
        self.prefixes.publish(sequence)
        if self.snapshots:
            self.snapshots.release(sequence)
        for table in reversed(sequence.block_tables):  # Every hit needs the first group's.
            self.pool.release(_held(table))
        sequence.block_tables, sequence.num_covered, sequence.num_published_blocks = [], 0, 0

    def forget(self, sequence: Sequence) -> None:
        hashes = self.prefixes.hashes(sequence, len(sequence.block_hashes), position=0)
        hashes += self.snapshots.every_hash(sequence, self.host) if self.snapshots else []
        self.pool.forget(hashes)
        self.host.forget(hashes)

    def forget_all(self) -> None:
        self.pool.forget_hashes()
        self.host.forget()

    def check(self, running: Iterable[Sequence]) -> None:
        holdings = [_held(table) for sequence in running for table in sequence.block_tables]
        holdings += self.snapshots.holdings() if self.snapshots else []
        self.pool.check([*holdings, *(restore.held for restore in self.host.restores)])
        self.host.check()

    def _outside_spans(self, sequence: Sequence, count: int) -> int:
        """The most blocks, up to `count`, that don't end within a span which must be whole."""
        size = self._limits.block_size
        if sequence.images and self._limits.has_whole_spans:
            for span in reversed(sequence.images.spans):
                if span.start < count * size < span.end:
                    count = span.start // size
        return count

    def _prefix_of(self, sibling: Sequence, sequence: Sequence) -> Prefix | None:
        num_tokens, block_size = sequence.max_reusable, self._limits.block_size
        count, tables = self._outside_spans(sequence, num_tokens // block_size), []
        # A part-filled block is copied only where it is all that there is to copy.
        is_plain = self._groups == (FullAttention(block_size),) and not self.snapshots
        if not is_plain or (sequence.images and self._limits.has_whole_spans):
            num_tokens = count * block_size
        if self.snapshots and not self.snapshots.exists(sequence, num_tokens, self.pool.cached):
            return None
        for kind, table in zip(self._groups, sibling.block_tables, strict=True):
            first = kind.first_column(num_tokens)
            if NO_BLOCK in table[first:count]:
                return None
            tables.append([NO_BLOCK] * first + table[first:count])
        return Prefix(num_tokens, tables)

    def _free_passed(self, sequence: Sequence) -> None:
        """Steps in flight may still read these. Whatever overwrites them is launched later."""
        position = sequence.num_computed - self._limits.max_drafts  # Drafts may yet be rejected.
        for kind, table in zip(self._groups, sequence.block_tables, strict=True):
            column = kind.first_column(position)
            while column and table[column - 1] != NO_BLOCK:
                column -= 1
                self.pool.release([table[column]])
                table[column] = NO_BLOCK


def _held(table: list[int]) -> list[int]:
    return [block for block in table if block != NO_BLOCK]
