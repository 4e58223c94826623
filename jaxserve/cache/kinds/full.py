"""Layers that see every position, and so keep every block."""

from collections.abc import Callable

from jaxserve.cache.kinds.base import CacheKind


class FullAttention(CacheKind):
    def first_column(self, position: int) -> int:
        return 0

    def longest_hit(self, most: int, is_cached: Callable[[int], bool]) -> int:
        count = 0
        while count < most and is_cached(count):
            count += 1
        return count

    def reserved_tokens(self, num_tokens: int) -> int:
        """All of them, so that a prefill never stalls half done."""
        return num_tokens

    def peak_tokens(self, num_tokens: int, step_tokens: int) -> int:
        return num_tokens
