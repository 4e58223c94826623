"""Finds and publishes blocks by their content.

A full block's name is the SHA-256 of its tokens and of the name before it, so it stands for the
whole prefix. The chain is rooted in whatever else the KV depends on or is kept apart by.
"""

import hashlib
from array import array

from jaxserve.config import Limits
from jaxserve.scheduler.block_pool import BlockPool
from jaxserve.scheduler.request import Request


class PrefixCache:
    def __init__(self, pool: BlockPool, limits: Limits, enabled: bool) -> None:
        self._pool = pool
        self._block_size = limits.block_size
        self._lookahead = limits.kv_lookahead
        self._enabled = enabled
        self.queried_tokens = 0
        self.hit_tokens = 0

    def longest_hit(self, request: Request) -> list[int]:
        blocks = []
        for index in range(request.max_reusable // self._block_size if self._enabled else 0):
            block = self._pool.find(self._hash(request, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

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
        if self._enabled and num_full > request.num_published_blocks:
            for index in range(request.num_published_blocks, num_full):
                self._pool.publish(request.blocks[index], self._hash(request, index))
            request.num_published_blocks = num_full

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
    return hashlib.sha3_256(ascii(request.cache_salt).encode()).digest()
