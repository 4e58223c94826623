"""Says when each tile is encoded, and keeps the encoder's output by content."""

from collections import OrderedDict
from typing import NamedTuple

from jaxserve.config import Limits
from jaxserve.requests.images import Tile
from jaxserve.requests.sequence import Sequence
from jaxserve.scheduler.plan import Encoding, ScheduledChunk

_Key = tuple[str | None, bytes]


class _Begun(NamedTuple):
    key: _Key
    tile: Tile
    stages_done: int = 0


class ImageScheduler:
    """A tile is encoded in the step that first reads it.

    A step encodes as many patches as its budget has tokens. Only what the step reads is safe from
    eviction, so the first chunk always advances, and preemption frees nothing.

    A tile beyond the budget takes a few of the tower's stages each step, and its chunks wait.
    There is one such tile at a time, and once begun it goes on into the cache.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._cached: OrderedDict[_Key, list[int]] = OrderedDict()  # Least recently used first.
        self._free = list(range(limits.image_rows))
        self._in_step: dict[_Key, int] = {}
        self._encodings: list[Encoding] = []
        self._begun: _Begun | None = None
        self.num_encoded = 0

    @property
    def is_staging(self) -> bool:
        return self._begun is not None

    def fit(self, sequence: Sequence, start: int, length: int, budget: int) -> int:
        """The length that its images allow a chunk. It grows only to finish a whole span."""
        assert sequence.images
        end, held = start + length, dict(self._in_step)
        patches = sum(encoding.tile.size for encoding in self._encodings)
        for span in sequence.images.overlapping(start, end):
            key, before = _key(sequence, span.tile), max(span.start - start, 0)
            if key not in held and key not in self._cached:
                if self._stages_per_step(span.tile) < self._limits.image_stages:
                    self._begun = self._begun or _Begun(key, span.tile)
                    return before
                if patches and patches + span.tile.size > self._limits.max_num_batched_tokens:
                    return before
                patches += span.tile.size
            held[key] = span.tile.num_tokens
            if sum(held.values()) > self._limits.image_rows:
                return before
            if self._limits.has_whole_spans and end < span.end:
                return before if before or span.end - start > budget else span.end - start
        return length

    def add(self, chunk: ScheduledChunk) -> None:
        """Gives a chunk that fits its rows of the cache."""
        sequence, start, end = chunk.sequence, chunk.start, chunk.start + chunk.length
        assert sequence.images
        spans = [(_key(sequence, s.tile), s) for s in sequence.images.overlapping(start, end)]
        for key, span in spans:  # First, so that none is evicted for another.
            self._in_step[key] = span.tile.num_tokens
            if key in self._cached:
                self._cached.move_to_end(key)
        chunk.image_rows = features = []
        for key, span in spans:
            if key not in self._cached:
                self._cached[key] = self._allocate(span.tile.num_tokens)
                self._encodings.append(Encoding(span.tile, self._cached[key]))
            first = max(span.start, start)
            features.append(
                (first - start, self._cached[key][first - span.start : end - span.start])
            )

    def take_encodings(self) -> list[Encoding]:
        """Ends a step."""
        if self._begun:
            self._take_stages(self._begun)
        encodings, self._encodings, self._in_step = self._encodings, [], {}
        self.num_encoded += sum(bool(encoding.rows) for encoding in encodings)
        return encodings

    def forget(self) -> None:
        self._cached.clear()
        self._begun = None
        self._free = list(range(self._limits.image_rows))

    def _stages_per_step(self, tile: Tile) -> int:
        limits = self._limits
        return max(limits.image_stages * limits.max_num_batched_tokens // tile.size, 1)

    def _take_stages(self, begun: _Begun) -> None:
        key, tile, done = begun
        stages = range(done, min(done + self._stages_per_step(tile), self._limits.image_stages))
        if stages.stop < self._limits.image_stages:
            self._encodings.append(Encoding(tile, [], stages))
            self._begun = begun._replace(stages_done=stages.stop)
        elif sum(self._in_step.values()) + tile.num_tokens <= self._limits.image_rows:
            self._cached[key], self._begun = self._allocate(tile.num_tokens), None
            self._encodings.append(Encoding(tile, self._cached[key], stages))

    def _allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._free += self._cached.popitem(last=False)[1]
        rows, self._free = self._free[:count], self._free[count:]
        return rows


def _key(sequence: Sequence, tile: Tile) -> _Key:
    """A hit is quicker than a miss, which would tell one tenant of another's images."""
    return sequence.cache_salt, tile.digest
