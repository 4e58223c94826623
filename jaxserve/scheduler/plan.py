"""What the scheduler tells the runner about one step."""

from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.cache.host_tier import Restore
from jaxserve.cache.kinds.state import Snapshot
from jaxserve.cache.manager import NewBlock
from jaxserve.requests.images import Tile
from jaxserve.requests.sequence import Adapter, Sequence


class Admission(NamedTuple):
    """A sequence takes a row of device state, for the first time or after preemption."""

    sequence: Sequence
    num_computed: int
    copy_block: tuple[int, int] | None
    """(source, target): a sibling's part-filled block, to copy before the step."""


@dataclass(slots=True)  # Quicker to make and to read than a named tuple.
class ScheduledChunk:
    """A sequence's share of the step: positions `start` to `start + length`."""

    sequence: Sequence
    start: int
    length: int
    is_sampled: bool
    """Whether it reaches the last known token, and so yields a new one."""
    new_blocks: abc.Sequence[NewBlock] = ()
    drafts: abc.Sequence[int] = ()
    """The last of its tokens. While earlier drafts are in flight, `start` assumes they all pass."""
    snapshot: Snapshot | None = None
    image_rows: abc.Sequence[tuple[int, list[int]]] = ()
    """For each run of image tokens, its offset in the chunk and its rows of the image cache."""

    @property
    def grew(self) -> bool:
        """Whether the last of `sequence.blocks` is new. The first group gains at most one."""
        return bool(self.new_blocks) and self.new_blocks[0].group == 0


class Scoring(NamedTuple):
    """Prompt tokens `start` to `start + length` get logprobs, from batch tokens at `offset` on."""

    sequence: Sequence
    start: int
    length: int
    offset: int


class Encoding(NamedTuple):
    """The tower runs on a tile, and its output goes to these rows of the image cache."""

    tile: Tile
    rows: list[int]
    stages: range | None = None
    """If not all of them. Only the last has output, and so rows."""


class StepPlan(NamedTuple):
    admissions: list[Admission]
    chunks: list[ScheduledChunk]
    scorings: list[Scoring]
    adapter_loads: Mapping[int, Adapter]
    """By slot."""
    saves: Mapping[int, int]
    """By slot of host memory, evicted blocks. They must be read before anything is written."""
    restores: abc.Sequence[Restore]
    resumes: abc.Sequence[Snapshot] = ()
    """Recurrent states to read into the admitted sequences' rows, before the step."""
    snapshots: abc.Sequence[Snapshot] = ()
    """Those to write after it. One is skipped if its sequence doesn't pass its position."""
    encodings: abc.Sequence[Encoding] = ()
    """They come before the step, and even if it has no chunks."""
