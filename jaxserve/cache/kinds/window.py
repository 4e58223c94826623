"""Layers that see only the latest positions. A sequence takes their blocks as it goes.

block table   [ - ][ - ][ 3 ][ 0 ]
                        '- window -'^ num_computed
"""

from collections.abc import Callable
from dataclasses import dataclass

from jaxserve.cache.kinds.base import CacheKind


@dataclass(frozen=True)
class SlidingWindow(CacheKind):
    window: int

    def first_column(self, position: int) -> int:
        return max(position - self.window + 1, 0) // self.block_size

    def longest_hit(self, most: int, is_cached: Callable[[int], bool]) -> int:
        """A hit needs only the window before its end."""
        count = column = most
        while column > self.first_column(count * self.block_size):
            column -= 1
            if not is_cached(column):
                count = column
        return count

    def reserved_tokens(self, num_tokens: int) -> int:
        return 0

    def peak_tokens(self, num_tokens: int, step_tokens: int) -> int:
        return min(num_tokens, self.window + step_tokens + self.block_size)
