"""Recurrent state, which can be resumed from only where a copy of it was kept: a snapshot.

A running sequence's state lies in its row. A snapshot is cut up into blocks of the KV pool, whose
hashes stand for the prefix, so it is evicted and offloaded as pages are. One is taken

- a block before the prompt's last, since a chat's next turn may differ from the reply's opening on;
- where the prompt leaves pages that are cached, since others may branch there too;
- at the prompt's last full block, if it has several samples;
- at each block of the reply, in place of the one before.

A running sequence holds those of its prompt, so that replies' don't evict them. Pages come first.
"""

from collections import abc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from jaxserve.cache.block_pool import STATE_MARK, BlockPool
from jaxserve.requests.sequence import Sequence

if TYPE_CHECKING:
    from jaxserve.config import Limits


class Snapshot(NamedTuple):
    """A sequence's state after `position` tokens, which is a whole number of blocks."""

    sequence: Sequence
    position: int
    blocks: list[int]


@dataclass
class _Taken:
    """By a running sequence."""

    of_prompt: list[int] = field(default_factory=list)
    of_reply: list[int] = field(default_factory=list)
    pending: dict[int, list[int]] = field(default_factory=dict)
    """By position, blocks that a step in flight fills if it gets that far."""


class Snapshots:
    """`chain` gives the hash of a sequence's tokens up to the end of a column."""

    def __init__(
        self,
        pool: BlockPool,
        limits: "Limits",
        chain: abc.Callable[[Sequence, int], bytes],
        caches_prefixes: bool,
    ) -> None:
        self._pool, self._chain, self._caches_prefixes = pool, chain, caches_prefixes
        self._block_size = limits.block_size
        self._suffixes = [b"%d" % n + STATE_MARK for n in range(limits.snapshot_blocks)]
        self._taken: dict[Sequence, _Taken] = {}
        self._promised: dict[Sequence, None] = {}  # Those with `cuts`.
        self._held: dict[tuple[Sequence, int], list[int]] = {}  # By position.
        self._resumes: list[Snapshot] = []
        self._planned: list[Snapshot] = []

    def hashes(self, sequence: Sequence, position: int) -> list[bytes]:
        if not position:
            return []
        prefix = self._chain(sequence, position // self._block_size - 1)
        return [prefix + suffix for suffix in self._suffixes]

    def exists(self, sequence: Sequence, position: int, held: abc.Container[bytes]) -> bool:
        """The empty state at 0 always does."""
        if not position:
            return True
        prefix = self._chain(sequence, position // self._block_size - 1)
        return all(prefix + suffix in held for suffix in self._suffixes)

    def longest_hit(self, sequence: Sequence, most: int, held: abc.Container[bytes]) -> int:
        """In blocks."""
        counts = range(most, -1, -1)
        return next(n for n in counts if self.exists(sequence, n * self._block_size, held))

    def is_promised(self, sequence: Sequence, start: int) -> bool:
        """Whether a running sequence is on its way to a snapshot that beats resuming at `start`."""

        def suits(other: Sequence, cut: int) -> bool:
            column = cut // self._block_size - 1
            return self._chain(other, column) == self._chain(sequence, column)

        return self._caches_prefixes and any(
            start < cut <= sequence.max_reusable and suits(other, cut)
            for other in self._promised
            for cut in other.cuts
        )

    def find(self, sequence: Sequence, position: int) -> Snapshot:
        """One that `exists`. The step reads it before it writes any block, so it needs no hold."""
        blocks = [self._pool.cached[block_hash] for block_hash in self.hashes(sequence, position)]
        self._pool.share(blocks)
        self._pool.release(blocks)  # It is now the most recently used.
        return Snapshot(sequence, position, blocks)

    def admit(self, start: Snapshot, branch: int) -> None:
        """`branch` is the length of its prompt's pages that were cached."""
        sequence, size = start.sequence, self._block_size
        cuts = (
            {branch, sequence.prompt_len // size * size - size} if self._caches_prefixes else set()
        )
        if sequence.siblings:
            cuts.add((sequence.prompt_len - 1) // size * size)
        self._taken[sequence] = _Taken()
        sequence.cuts = sorted(cut for cut in cuts if cut > start.position)
        if sequence.cuts:
            self._promised[sequence] = None
        if start.position:
            self._taken[sequence].of_prompt.append(start.position)
            self._resumes.append(start)

    def take_resumes(self) -> list[Snapshot]:
        resumes, self._resumes = self._resumes, []
        for sequence, position, _ in resumes:
            self._hold(sequence, position)
        return resumes

    def after_prefill(self, sequence: Sequence) -> Snapshot | None:
        """For a chunk that ends at its next cut."""
        position = sequence.cuts.pop(0)
        if not sequence.cuts:
            del self._promised[sequence]
        if blocks := self._allocate(sequence, position):
            self._taken[sequence].of_prompt.append(position)
            self._planned.append(Snapshot(sequence, position, blocks))
        return self._planned[-1] if blocks else None

    def end_step(self) -> None:
        """Offers those to later steps. In this one, an eviction would offload them unwritten."""
        while self._planned:
            sequence, position, blocks = self._planned.pop()
            self._publish(sequence, position, blocks)
            self._hold(sequence, position)

    def after_decode(self, sequence: Sequence, least: int, most: int) -> Snapshot | None:
        """For a chunk that starts at `least` or later, and may get as far as `most`."""
        position = (least // self._block_size + 1) * self._block_size
        if position > most or not self._caches_prefixes or sequence.has_stale_kv:
            return None
        pending = self._taken[sequence].pending
        if position not in pending and self._pool.can_allocate(len(self._suffixes)):
            pending[position] = self._pool.allocate(len(self._suffixes))
        return Snapshot(sequence, position, pending[position]) if position in pending else None

    def commit(self, sequence: Sequence, planned: Snapshot | None) -> None:
        """The step that `planned` was for has given it its latest tokens."""
        if (taken := self._taken.get(sequence)) is None:
            return
        num_computed = len(sequence.token_ids) - 1
        for position in [at for at in taken.pending if at <= num_computed]:
            blocks = taken.pending.pop(position)
            if planned and planned.blocks is blocks and not sequence.has_stale_kv:
                self._publish(sequence, position, blocks)
                taken.of_reply.append(position)
            else:
                self._pool.release(blocks)
        # The one before stays a little longer, since a template may trim the reply's end.
        while (
            len(taken.of_reply) > 1 and 2 * (num_computed - taken.of_reply[1]) >= self._block_size
        ):
            self._pool.forget(self.hashes(sequence, taken.of_reply.pop(0)))

    def give_way(self) -> None:
        """Frees the blocks of those that are pending. None is worth a preemption."""
        for taken in self._taken.values():
            self._drop_pending(taken)

    @property
    def num_held(self) -> int:
        """The most blocks that `make_room` could free."""
        return len(self._held) * len(self._suffixes)

    def make_room(self, count: int, sharing: abc.Sequence[int] = ()) -> None:
        """Lets go of prompts' snapshots until `count` blocks are free, if that can be."""
        if self._pool.can_allocate(count - self.num_held, sharing):
            while self._held and not self._pool.can_allocate(count, sharing):
                self._pool.release(self._held.popitem()[1])

    def release(self, sequence: Sequence) -> None:
        """Its snapshots become as recent as its pages, and are evicted just before those."""
        self._drop_pending(taken := self._taken.pop(sequence))
        self._promised.pop(sequence, None)
        sequence.cuts = []
        for position in taken.of_prompt:
            self._pool.release(self._held.pop((sequence, position), []))
        for position in (*taken.of_reply, *reversed(taken.of_prompt)):
            if self.exists(sequence, position, self._pool.cached):
                self.find(sequence, position)

    def every_hash(self, sequence: Sequence, held: abc.Container[bytes]) -> list[bytes]:
        """Of the whole snapshots along its tokens."""
        ends = (self._block_size * (column + 1) for column in range(len(sequence.block_hashes)))
        return [
            h
            for end in ends
            if self.exists(sequence, end, held)
            for h in self.hashes(sequence, end)
        ]

    def holdings(self) -> list[list[int]]:
        pending = (blocks for taken in self._taken.values() for blocks in taken.pending.values())
        return [*pending, *self._held.values()]

    def _hold(self, sequence: Sequence, position: int) -> None:
        if sequence in self._taken and self.exists(sequence, position, self._pool.cached):
            self._held[sequence, position] = blocks = self.find(sequence, position).blocks
            self._pool.share(blocks)

    def _allocate(self, sequence: Sequence, position: int) -> list[int]:
        is_needless = sequence.has_stale_kv or self.exists(sequence, position, self._pool.cached)
        count = len(self._suffixes)
        return (
            [] if is_needless or not self._pool.can_allocate(count) else self._pool.allocate(count)
        )

    def _publish(self, sequence: Sequence, position: int, blocks: list[int]) -> None:
        hashes = self.hashes(sequence, position)
        self._pool.forget(hashes)  # What is left of an older one may be rounded otherwise.
        for block, block_hash in zip(blocks, hashes, strict=True):
            self._pool.publish(block, block_hash)
        self._pool.release(blocks)

    def _drop_pending(self, taken: _Taken) -> None:
        for blocks in taken.pending.values():
            self._pool.release(blocks)
        taken.pending.clear()
