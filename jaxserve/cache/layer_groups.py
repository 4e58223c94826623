"""Lets the full and the windowed layers of a model draw on one pool of equal blocks.

The layers are dealt into groups, each with its own page table, and a block holds one group's KV.
The first group has every full layer and keeps its blocks. The others free theirs as they expire.

    layer   0 1 2 3 4 5 6 7      w: windowed
    kind    w w w F w w w F
    group   1 1 2 0 2 3 3 0      whose page table it uses
    pool    0 1 0 0 1 0 1 1      which array it writes
"""

from collections.abc import Sequence

from jaxserve.cache.kinds import CacheKind, SlidingWindow
from jaxserve.cache.spec import PagedKV

_MOST_GROUPS = 16


def choose_more_groups(
    layers: Sequence[PagedKV], max_model_len: int, block_size: int
) -> tuple[CacheKind, ...]:
    """Those after the first. More free more of a long sequence, but one that is part empty wastes
    on every token."""
    num_full, window = _num_full(layers), max(layer.window or 0 for layer in layers)
    if not (num_full and 0 < window < max_model_len):
        return ()

    def waste(num_groups: int) -> float:
        size = group_size(layers, num_groups)
        return num_groups * size / len(layers) + size / num_full

    num_groups = min(range(1, 1 + _MOST_GROUPS), key=waste)
    return (SlidingWindow(block_size, window),) * (num_groups - 1)


def group_size(layers: Sequence[PagedKV], num_groups: int) -> int:
    return max(_num_full(layers), -(-len(layers) // num_groups))


def place_layers(layers: Sequence[PagedKV], num_groups: int) -> list[tuple[int, int]]:
    """Each layer's group and pool."""
    full_first = sorted(range(len(layers)), key=lambda index: layers[index].window is not None)
    size = group_size(layers, num_groups)
    return [divmod(full_first.index(index), size) for index in range(len(layers))]


def _num_full(layers: Sequence[PagedKV]) -> int:
    return sum(layer.window is None for layer in layers)
