"""Finds and publishes blocks by their content.

A full block's name is the SHA-256 of its tokens and of the name before it, so it stands for the
whole prefix. The chain is rooted in whatever else the KV depends on or is kept apart by.
"""

import hashlib
from array import array
from collections.abc import Container
from itertools import chain
from typing import NamedTuple

from jaxserve.config import Limits
from jaxserve.scheduler.block_pool import BlockPool
from jaxserve.scheduler.sequence import Column, Sequence


class Prefix(NamedTuple):
    """KV that a sequence can start from."""

    num_tokens: int
    blocks: list[int]
    window_blocks: list[Column]

    @property
    def all_blocks(self) -> list[int]:
        return [*self.blocks, *chain.from_iterable(self.window_blocks)]


class PrefixCache:
    def __init__(self, pool: BlockPool, limits: Limits, enabled: bool) -> None:
        self._pool, self._limits = pool, limits
        self._block_size = limits.block_size
        self._lookahead = limits.kv_lookahead
        self._enabled = enabled
        self.queried_tokens = 0
        self.hit_tokens = 0

    def longest_hit(self, sequence: Sequence) -> Prefix:
        count, find = self.hit_length(sequence, self._pool.names), self._pool.names.__getitem__
        columns: list[Column] = []
        if self._limits.window_groups:
            first = self._limits.first_window_block(count * self._block_size)
            columns += [()] * first
            columns += (tuple(map(find, self._column(sequence, i))) for i in range(first, count))
        blocks = list(map(find, sequence.block_hashes[:count]))
        return Prefix(count * self._block_size, blocks, columns)

    def hit_length(self, sequence: Sequence, held: Container[bytes]) -> int:
        """In blocks. Of windowed layers, a hit needs only the window before its end."""
        count, most = 0, sequence.max_reusable // self._block_size if self._enabled else 0
        while count < most and self._hash(sequence, count) in held:
            count += 1
        index = count if self._limits.window_groups else 0
        while index > self._limits.first_window_block(count * self._block_size):
            index -= 1
            if any(name not in held for name in self._column(sequence, index)):
                count = index
        return count

    def names(self, sequence: Sequence, count: int, first_column: int) -> list[bytes]:
        """Of its first `count` blocks, and of their columns from `first_column` on."""
        columns = (self._column(sequence, index) for index in range(first_column, count))
        return [*sequence.block_hashes[:count], *chain.from_iterable(columns)]

    def count(self, queried_tokens: int, hit_tokens: int) -> None:
        if self._enabled:
            self.queried_tokens += queried_tokens
            self.hit_tokens += hit_tokens

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's newly full blocks to others.

        Their step need only be planned, not run: each layer writes all its KV before it reads any.
        """
        if sequence.num_computed < (sequence.num_published_blocks + 1) * self._block_size:
            return  # As in most steps.
        num_final = min(sequence.num_computed, len(sequence.token_ids) - self._lookahead)
        num_full = num_final // self._block_size
        if self._enabled and not sequence.has_stale_kv and num_full > sequence.num_published_blocks:
            for index in range(sequence.num_published_blocks, num_full):
                self._pool.publish(sequence.blocks[index], self._hash(sequence, index))
                if sequence.window_blocks and (column := sequence.window_blocks[index]):
                    for block, name in zip(column, self._column(sequence, index), strict=True):
                        self._pool.publish(block, name)
            sequence.num_published_blocks = num_full

    def _column(self, sequence: Sequence, index: int) -> list[bytes]:
        name = sequence.block_hashes[index]
        return [name + bytes([group]) for group in range(self._limits.window_groups)]

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes, size = sequence.block_hashes, self._block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else _root(sequence)
            start = len(hashes) * size
            tokens = array("i", sequence.token_ids[start : start + size + self._lookahead])
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[index]


def _root(sequence: Sequence) -> bytes:
    # Another hash function, so that no choice of salt can spell a block's name.
    roots = sequence.cache_salt, sequence.adapter and sequence.adapter.digest
    return hashlib.sha3_256(ascii(roots).encode()).digest()
