"""What the scheduler tells the runner about one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.scheduler.request import Adapter, Request


class Admission(NamedTuple):
    """A request takes a row of device state, for the first time or after preemption."""

    request: Request
    num_computed: int
    copy_block: tuple[int, int] | None
    """(source, target): a sibling's part-filled block, to copy before the step."""


@dataclass(slots=True)  # Quicker to make and to read than a named tuple.
class Grant:
    """A request's share of the step: positions `start` to `start + length`."""

    request: Request
    start: int
    length: int
    samples: bool
    """Whether it reaches the last known token, and so yields a new one."""
    grew: bool
    """Whether the request's last block is new to the device."""
    drafts: Sequence[int] = ()
    """The last of its tokens. While earlier drafts are in flight, `start` assumes they all pass."""


class Scoring(NamedTuple):
    """Prompt tokens `start` to `start + length` get logprobs, from batch tokens at `offset` on."""

    request: Request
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
    requests: list[Request] = field(default_factory=list)
    has_landed: bool = False
    """The runner sets it, once the last of its writes is launched."""


class StepPlan(NamedTuple):
    admissions: list[Admission]
    grants: list[Grant]
    scorings: list[Scoring]
    adapter_loads: Mapping[int, Adapter]
    """By slot."""
    saves: Mapping[int, int]
    """By slot of host memory, evicted blocks. They must be read before anything is written."""
    restores: Sequence[Restore]
