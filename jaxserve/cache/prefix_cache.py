"""Finds and publishes blocks by their content.

A full block's hash is the SHA-256 of its tokens and of the hash before it, so it stands for the
whole prefix. The chain is rooted in whatever else the KV depends on or is kept apart by.
"""

import hashlib
from array import array
from collections.abc import Container, Iterable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from jaxserve.cache.block_pool import BlockPool
from jaxserve.requests.images import Span
from jaxserve.requests.sequence import NO_BLOCK, Sequence

if TYPE_CHECKING:
    from jaxserve.config import Limits


class Prefix(NamedTuple):
    """KV that a sequence can start from."""

    num_tokens: int
    block_tables: list[list[int]]
    """Its full blocks, as `Sequence` has them."""

    @property
    def all_blocks(self) -> list[int]:
        return [block for table in self.block_tables for block in table if block != NO_BLOCK]


class PrefixCache:
    def __init__(self, pool: BlockPool, limits: "Limits", enabled: bool) -> None:
        self._pool, self._groups = pool, limits.groups
        self._block_size = limits.block_size
        self._lookahead = limits.kv_lookahead
        self._enabled = enabled
        self.queried_tokens = 0
        self.hit_tokens = 0

    def first_columns(self, sequence: Sequence, count: int) -> Prefix:
        """For a hit of that length."""
        cached, tables = self._pool.cached, []
        for group, kind in enumerate(self._groups):
            first = kind.first_column(count * self._block_size)
            found = [cached[self._hash(sequence, group, column)] for column in range(first, count)]
            tables.append([NO_BLOCK] * first + found)
        return Prefix(count * self._block_size, tables)

    def hit_length(self, sequence: Sequence, held: Container[bytes], most: int) -> int:
        """In blocks: the longest, up to `most`, that suits every group."""

        def is_held(group: int, column: int) -> bool:
            return self._hash(sequence, group, column) in held

        count = most if self._enabled else 0
        group = num_agreed = 0
        while num_agreed < len(self._groups):  # A shorter hit may not suit those that had agreed.
            own = self._groups[group].longest_hit(count, partial(is_held, group))
            num_agreed = num_agreed + 1 if own == count else 1
            count, group = own, (group + 1) % len(self._groups)
        return count

    def hashes(self, sequence: Sequence, count: int, position: int) -> list[bytes]:
        """Of the blocks in its first `count` columns that a token at `position` reads."""
        return [
            self._hash(sequence, group, column)
            for group, kind in enumerate(self._groups)
            for column in range(kind.first_column(position), count)
        ]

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
            for group, table in enumerate(sequence.block_tables):
                for column in range(sequence.num_published_blocks, num_full):
                    if table[column] != NO_BLOCK:
                        self._pool.publish(table[column], self._hash(sequence, group, column))
            sequence.num_published_blocks = num_full

    def _hash(self, sequence: Sequence, group: int, column: int) -> bytes:
        own = self.chain(sequence, column)
        return own + bytes([group]) if group else own

    def chain(self, sequence: Sequence, column: int) -> bytes:
        """The hash of its tokens up to the end of that column."""
        hashes, size = sequence.block_hashes, self._block_size
        while len(hashes) <= column:
            parent = hashes[-1] if hashes else _root(sequence)
            start = len(hashes) * size
            tokens = array("i", sequence.token_ids[start : start + size + self._lookahead])
            if sequence.images:
                parent = _with_images(parent, sequence.images.overlapping(start, start + size))
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[column]


def _with_images(parent: bytes, spans: Iterable[Span]) -> bytes:
    """Every image has the same token ids. Blocks before the first hash as text does."""
    for span in spans:
        parent = hashlib.blake2s(parent + span.start.to_bytes(8) + span.tile.digest).digest()
    return parent


def _root(sequence: Sequence) -> bytes:
    # Another hash function, so that no choice of salt can spell a block's hash.
    changes = sequence.adapter and sequence.adapter.digest, sequence.hooks.steering_digest
    roots = sequence.cache_salt, *changes, sequence.is_long
    return hashlib.sha3_256(ascii(roots).encode()).digest()
