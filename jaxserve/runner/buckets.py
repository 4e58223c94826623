"""The few sizes that programs are compiled for. A batch is padded to the next one."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

_TILE = 64  # The rows of a GPU's matrix instruction.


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
    # Below about 128 tokens a GPU waits on the weights, so padding there is nearly free. With one
    # row, XLA would split each scatter and norm into two launches.
    sizes = [8, 64, 128]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] * 3 // 2 // _TILE * _TILE)
    return Buckets.up_to(largest, sizes)


def row_buckets(largest: int, is_cpu: bool, skips_padding: bool) -> Buckets:
    if is_cpu:
        return Buckets.up_to(largest, powers(4, start=2 if skips_padding else 1))
    return Buckets.up_to(largest, [8, *powers(2, start=128)])


def scored_rows(is_cpu: bool) -> int:
    """Prompt logprobs go a few rows at a time, so that their memory is bounded."""
    return 32 if is_cpu else 256
