"""Moves weights in host memory onto huge pages. A step reads them all, and misses the TLB less."""

import ctypes
import sys
from typing import Any

import jax

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # Linux 6.1. It keeps the contents, and does nothing where it fails.


def prefer_huge_pages(weights: Any) -> None:
    if sys.platform != "linux":
        return
    pages: set[int] = set()
    for array in jax.tree.leaves(weights):
        for shard in array.addressable_shards:
            if shard.device.platform == "cpu":
                start = shard.data.block_until_ready().unsafe_buffer_pointer()
                pages.update(
                    range(start - start % _HUGE_PAGE, start + shard.data.nbytes, _HUGE_PAGE)
                )
    advise = ctypes.CDLL(None).madvise
    for page in sorted(pages):
        advise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
