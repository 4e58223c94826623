"""What the scheduler tells the runner about one step."""

from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.scheduler.sequence import Adapter, Sequence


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
    grew: bool
    """Whether the sequence's last block is new to the device."""
    drafts: abc.Sequence[int] = ()
    """The last of its tokens. While earlier drafts are in flight, `start` assumes they all pass."""


class Scoring(NamedTuple):
    """Prompt tokens `start` to `start + length` get logprobs, from batch tokens at `offset` on."""

    sequence: Sequence
    start: int
    length: int
    offset: int


@dataclass(eq=False)
class Restore:
    """Blocks on their way back from slots of host memory. It may take several steps."""

    names: list[bytes]
    slots: list[int]
    blocks: list[int]
    held: list[int]
    sequences: list[Sequence] = field(default_factory=list)
    has_landed: bool = False
    """The runner sets it, once the last of its writes is launched."""


class StepPlan(NamedTuple):
    admissions: list[Admission]
    chunks: list[ScheduledChunk]
    scorings: list[Scoring]
    adapter_loads: Mapping[int, Adapter]
    """By slot."""
    saves: Mapping[int, int]
    """By slot of host memory, evicted blocks. They must be read before anything is written."""
    restores: abc.Sequence[Restore]
