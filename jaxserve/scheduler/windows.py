"""The blocks of windowed layers, which a sequence takes as it goes and frees as they expire.

blocks         [ 7 ][ 2 ][ 9 ][ 4 ][ 1 ][ 8 ]      the layers that see everything
window_blocks   ()   ()  (3,5)(0,6)                a column has a block for each group of layers
                         '-- window --'^ num_computed
"""

from itertools import chain

from jaxserve.config import Limits
from jaxserve.scheduler.block_pool import BlockPool
from jaxserve.scheduler.sequence import Sequence


class Windows:
    """With no groups, nothing here does anything."""

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self._pool, self._limits, self.groups = pool, limits, limits.window_groups

    def expire(self, sequence: Sequence) -> None:
        """Steps in flight may still read these. Whatever overwrites them is launched later."""
        # Drafts in flight may yet be rejected.
        first = self._limits.first_window_block(sequence.num_computed - self._limits.max_drafts)
        columns = sequence.window_blocks
        while first and columns[first - 1]:
            first -= 1
            self._pool.release(columns[first])
            columns[first] = ()

    def lacking(self, sequence: Sequence, end: int) -> int:
        """How many more blocks it needs for positions up to `end`."""
        return self.groups * max(self._limits.blocks_for(end) - len(sequence.window_blocks), 0)

    def cover(self, sequence: Sequence, end: int) -> None:
        while self.lacking(sequence, end):
            sequence.window_blocks.append(tuple(self._pool.allocate(self.groups)))

    def release(self, sequence: Sequence) -> None:
        self._pool.release(list(chain.from_iterable(sequence.window_blocks)))
        sequence.window_blocks = []
