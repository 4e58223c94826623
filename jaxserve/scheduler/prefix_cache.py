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
from jaxserve.scheduler.request import Column, Request


class Prefix(NamedTuple):
    """KV that a request can start from."""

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

    def longest_hit(self, request: Request) -> Prefix:
        count, find = self.hit_length(request, self._pool.names), self._pool.names.__getitem__
        columns: list[Column] = []
        if self._limits.window_groups:
            first = self._limits.first_window_block(count * self._block_size)
            columns += [()] * first
            columns += (tuple(map(find, self._column(request, i))) for i in range(first, count))
        blocks = list(map(find, request.block_hashes[:count]))
        return Prefix(count * self._block_size, blocks, columns)

    def hit_length(self, request: Request, held: Container[bytes]) -> int:
        """In blocks. Of windowed layers, a hit needs only the window before its end."""
        count, most = 0, request.max_reusable // self._block_size if self._enabled else 0
        while count < most and self._hash(request, count) in held:
            count += 1
        index = count if self._limits.window_groups else 0
        while index > self._limits.first_window_block(count * self._block_size):
            index -= 1
            if any(name not in held for name in self._column(request, index)):
                count = index
        return count

    def names(self, request: Request, count: int, first_column: int) -> list[bytes]:
        """Of its first `count` blocks, and of their columns from `first_column` on."""
        columns = (self._column(request, index) for index in range(first_column, count))
        return [*request.block_hashes[:count], *chain.from_iterable(columns)]

    def count(self, queried_tokens: int, hit_tokens: int) -> None:
        if self._enabled:
            self.queried_tokens += queried_tokens
            self.hit_tokens += hit_tokens

    def publish(self, request: Request) -> None:
        """Offer the request's newly full blocks to others.

        Their step need only be planned, not run: each layer writes all its KV before it reads any.
        """
        if request.num_computed < (request.num_published_blocks + 1) * self._block_size:
            return  # As in most steps.
        num_final = min(request.num_computed, len(request.token_ids) - self._lookahead)
        num_full = num_final // self._block_size
        if self._enabled and not request.has_stale_kv and num_full > request.num_published_blocks:
            for index in range(request.num_published_blocks, num_full):
                self._pool.publish(request.blocks[index], self._hash(request, index))
                if request.window_blocks and (column := request.window_blocks[index]):
                    for block, name in zip(column, self._column(request, index), strict=True):
                        self._pool.publish(block, name)
            request.num_published_blocks = num_full

    def _column(self, request: Request, index: int) -> list[bytes]:
        name = request.block_hashes[index]
        return [name + bytes([group]) for group in range(self._limits.window_groups)]

    def _hash(self, request: Request, index: int) -> bytes:
        hashes, size = request.block_hashes, self._block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else _root(request)
            start = len(hashes) * size
            tokens = array("i", request.token_ids[start : start + size + self._lookahead])
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[index]


def _root(request: Request) -> bytes:
    # Another hash function, so that no choice of salt can spell a block's name.
    roots = request.cache_salt, request.adapter and request.adapter.digest
    return hashlib.sha3_256(ascii(roots).encode()).digest()
