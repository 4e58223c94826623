"""The blocks of windowed layers, which a request takes as it goes and frees as they expire.

blocks         [ 7 ][ 2 ][ 9 ][ 4 ][ 1 ][ 8 ]      the layers that see everything
window_blocks   ()   ()  (3,5)(0,6)                a column has a block for each group of layers
                         '-- window --'^ num_computed
"""

from itertools import chain

from jaxserve.config import Limits
from jaxserve.scheduler.block_pool import BlockPool
from jaxserve.scheduler.request import Request


class Windows:
    """With no groups, nothing here does anything."""

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self._pool, self._limits, self.groups = pool, limits, limits.window_groups

    def expire(self, request: Request) -> None:
        """Steps in flight may still read these. Whatever overwrites them is launched later."""
        # Drafts in flight may yet be rejected.
        first = self._limits.first_window_block(request.num_computed - self._limits.max_drafts)
        columns = request.window_blocks
        while first and columns[first - 1]:
            first -= 1
            self._pool.release(columns[first])
            columns[first] = ()

    def lacking(self, request: Request, end: int) -> int:
        """How many more blocks it needs for positions up to `end`."""
        return self.groups * max(self._limits.blocks_for(end) - len(request.window_blocks), 0)

    def cover(self, request: Request, end: int) -> None:
        while self.lacking(request, end):
            request.window_blocks.append(tuple(self._pool.allocate(self.groups)))

    def release(self, request: Request) -> None:
        self._pool.release(list(chain.from_iterable(request.window_blocks)))
        request.window_blocks = []
