"""The few sizes that programs are compiled for. A batch is padded to the next one."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[int, ...]

    @staticmethod
    def up_to(largest: int, candidates: Iterable[int]) -> "Buckets":
        return Buckets((*(size for size in candidates if size < largest), largest))

    def fit(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)]


def powers(base: int, start: int = 1) -> list[int]:
    return [start * base**exponent for exponent in range(20)]


def token_buckets(largest: int, is_cpu: bool, skips_padding: bool) -> Buckets:
    """Finer buckets waste less of a step, and take longer to compile."""
    if skips_padding:
        return Buckets.up_to(largest, powers(8, start=8))
    if is_cpu:
        return Buckets.up_to(largest, powers(4))
    # Below about 128 tokens a GPU waits on the weights, so padding there is nearly free.
    halfway = powers(2, start=192)
    return Buckets.up_to(largest, sorted([1, 8, *powers(2, start=32), *halfway]))


def row_buckets(largest: int, is_cpu: bool, skips_padding: bool) -> Buckets:
    return Buckets.up_to(largest, powers(4, start=2 if skips_padding else 1))
