"""Lets the full and the windowed layers of a model draw on one pool of equal blocks.

The layers are dealt into groups, each with its own page table, and a block holds one group's KV.
The first group has every full layer and keeps its blocks. The others free theirs as they expire.

    layer   0 1 2 3 4 5 6 7      w: windowed
    kind    w w w F w w w F
    group   1 1 2 0 2 3 3 0      whose page table it uses
    pool    0 1 0 0 1 0 1 1      which array it writes

Where layers differ in width, a pool's page holds one page of the widest, or several of the others.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxserve.cache.kinds import CacheKind, FullAttention, SlidingWindow
from jaxserve.cache.spec import PagedKV

_MOST_GROUPS = 16


class Seat(NamedTuple):
    """Where a layer's KV is. Block b of its group is its page `b * parts + part`."""

    group: int
    pool: int
    part: int
    parts: int


class LayerGroups:
    """For one device's share of each layer that has pages, by its index."""

    def __init__(self, layers: Mapping[int, PagedKV]) -> None:
        self._layers = layers
        self._width = math.lcm(*(layer.width for layer in layers.values()))
        self.head_dim = math.gcd(*(layer.head_dim for layer in layers.values()))
        self.kv_heads = self._width // self.head_dim
        """With `head_dim`, the shape of a token in a pool."""
        # The layers' tokens are laid end to end, the full ones first, and cut into pools.
        self._starts: dict[int, int] = {}
        end = full_end = 0
        for index, layer in sorted(layers.items(), key=lambda pair: pair[1].window is not None):
            if layer.source is None:
                self._starts[index] = end + -end % layer.width
                end = self._starts[index] + layer.width
                full_end = full_end if layer.window else end
        self._num_full, self._num_pools = -(-full_end // self._width), -(-end // self._width)

    def choose(self, max_model_len: int, block_size: int, keeps_all: bool) -> tuple[CacheKind, ...]:
        """More groups free more of a long sequence, but a part-empty one wastes on every token.

        With `keeps_all`, the first has a block for every position even if no layer needs that.
        """
        window = max(layer.window or 0 for layer in self._layers.values())
        full, windowed = FullAttention(block_size), SlidingWindow(block_size, window)
        if not 0 < window < max_model_len:
            return (full,)
        if not self._num_full:
            return (full if keeps_all else windowed,)

        def waste(num_groups: int) -> float:
            size = self.num_pools(num_groups)
            return num_groups * size / self._num_pools + size / self._num_full

        num_groups = min(range(1, 1 + _MOST_GROUPS), key=waste)
        return full, *[windowed] * (num_groups - 1)

    def num_pools(self, num_groups: int = 1) -> int:
        return max(self._num_full, -(-self._num_pools // num_groups))

    def seats(self, num_groups: int) -> dict[int, Seat]:
        """By layer."""
        seats = {}
        for index, layer in self._layers.items():
            start = self._starts[index if layer.source is None else layer.source]
            place, offset = divmod(start, self._width)
            group, pool = divmod(place, self.num_pools(num_groups))
            seats[index] = Seat(group, pool, offset // layer.width, self._width // layer.width)
        return seats
