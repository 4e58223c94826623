"""Lets the full and the windowed layers of a hybrid draw on one pool of equal blocks.

The layers are dealt into groups, each with its own page table, and a block holds one group's KV.
The first group has every full layer and keeps its blocks. The others free theirs as they expire.

    layer   0 1 2 3 4 5 6 7      w: windowed
    kind    w w w F w w w F
    group   1 1 2 0 2 3 3 0      whose page table it uses
    pool    0 1 0 0 1 0 1 1      which array it writes
"""

from jaxserve.models.spec import ModelSpec

_MOST_GROUPS = 15


def choose_window_groups(spec: ModelSpec, max_model_len: int) -> int:
    """More groups free more of a long request, but one that is part empty wastes on every token."""
    num_full = spec.num_layers - len(spec.windowed_layers)
    if not (num_full and spec.window and spec.window < max_model_len):
        return 0

    def waste(groups: int) -> float:
        size = group_size(spec, groups)
        return (1 + groups) * size / spec.num_layers + size / num_full

    return min(range(1 + _MOST_GROUPS), key=waste)


def group_size(spec: ModelSpec, window_groups: int) -> int:
    num_full = spec.num_layers - len(spec.windowed_layers)
    return max(num_full, -(-spec.num_layers // (1 + window_groups)))


def place_layers(spec: ModelSpec, window_groups: int) -> list[tuple[int, int]]:
    """Each layer's group and pool."""
    full_first = sorted(range(spec.num_layers), key=spec.windowed_layers.__contains__)
    size = group_size(spec, window_groups)
    return [divmod(full_first.index(layer), size) for layer in range(spec.num_layers)]
