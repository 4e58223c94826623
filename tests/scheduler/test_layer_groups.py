import random

from jaxserve.cache.kinds import FullAttention, SlidingWindow
from jaxserve.cache.layer_groups import LayerGroups
from jaxserve.cache.spec import PagedKV


def test_no_two_layers_share_memory_and_no_full_layer_is_freed():
    for seed in range(200):
        rng = random.Random(seed)
        kinds = [
            PagedKV(16, rng.choice([1, 2, 3, 8]), rng.choice([64, 128]), window)
            for window in (None, 32)
        ]
        layers = rng.choices(kinds, k=rng.randint(1, 30))
        groups, taken = LayerGroups(dict(enumerate(layers))), set()
        chosen = groups.choose(1000, 16, keeps_all=False)
        for layer, seat in zip(layers, groups.seats(len(chosen)).values(), strict=True):
            assert seat.parts * layer.width == groups.kv_heads * groups.head_dim
            assert seat.pool < groups.num_pools(len(chosen)) and seat.part < seat.parts
            assert layer.window or isinstance(chosen[seat.group], FullAttention)
            span = range(seat.part * layer.width, (seat.part + 1) * layer.width, 64)
            own = {(seat.group, seat.pool, at) for at in span}
            assert taken.isdisjoint(own)
            taken |= own


def test_narrow_full_layers_go_two_to_a_pool():
    """As in Gemma 4 31B."""
    layers = ([PagedKV(32, 16, 256, 1024)] * 5 + [PagedKV(32, 4, 512)]) * 10
    groups = LayerGroups(dict(enumerate(layers)))
    assert (len(groups.choose(2**18, 16, keeps_all=False)), groups.num_pools(11)) == (11, 5)


def test_layers_that_are_all_windowed_keep_every_block_only_for_a_drafter():
    groups = LayerGroups(dict.fromkeys(range(3), PagedKV(4, 2, 64, 32)))
    assert groups.choose(1000, 16, keeps_all=False) == (SlidingWindow(16, 32),)
    assert groups.choose(1000, 16, keeps_all=True) == (FullAttention(16),)
