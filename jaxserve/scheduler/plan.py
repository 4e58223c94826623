"""What the scheduler tells the runner about one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.scheduler.request import Request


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


class StepPlan(NamedTuple):
    admissions: list[Admission]
    grants: list[Grant]
    scorings: list[Scoring]
