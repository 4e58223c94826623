"""The kinds of cache, one file each. Every group of layers with pages is of one kind."""

from jaxserve.cache.kinds.base import CacheKind
from jaxserve.cache.kinds.full import FullAttention
from jaxserve.cache.kinds.window import SlidingWindow

__all__ = ["CacheKind", "FullAttention", "SlidingWindow"]
