"""What the engine asks of a drafter."""

from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from jaxserve.config import EngineConfig
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.models.files import ModelFiles
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.backend import Backend
from jaxserve.runner import Runner
from jaxserve.runner.batch import DEVICE_DRAFTS
from jaxserve.runner.sizing import DrafterRequirements
from jaxserve.runner.state import Part
from jaxserve.scheduler import DraftTokens, Sequence, StepPlan


class Drafter:
    """A step calls `offer`, then the scheduler, `propose`, the target's launches, and `observe`.

    The defaults suit a drafter that writes its drafts into the sequences' rows on the device.
    """

    needs_last_token = False
    """Whether the step in flight must come back before `offer`."""
    cached_pools: tuple[Part, ...] = ()
    """Its KV, if a prefix hit serves that too. It is then offloaded with the target's."""

    def has_guess(self, sequence: Sequence) -> bool:
        return True

    def cost(self, num_drafts: int) -> float:
        """Its work for that many drafts, as a share of the target's for one token."""
        return 0

    def backlog(self, sequence: Sequence) -> int:
        """Tokens that it must compute before it can draft for a sequence."""
        return 0

    def offer(self, wanted: Mapping[Sequence, int]) -> DraftTokens:
        return {sequence: DEVICE_DRAFTS[:count] for sequence, count in wanted.items()}

    def propose(self, plan: StepPlan) -> None:
        """Make the drafts that were scheduled."""

    def observe(self, plan: StepPlan) -> None:
        """Take in what the target's launches have left on the device."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has ended."""

    def forget(self, blocks: abc.Sequence[int]) -> None:
        """These blocks are being filled from host memory."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """What is known of the engine before any weights are read."""

    config: EngineConfig
    speculation: SpeculativeConfig
    spec: ModelSpec
    files: ModelFiles
    backend_for: Callable[[ModelSpec], Backend]
    """Chooses and checks kernels for a drafter's own heads."""


@dataclass(frozen=True, kw_only=True)
class DrafterFactory:
    """A drafter that suits its target, and what it needs. `build` loads it."""

    build: Callable[[Runner], Drafter]
    requirements: DrafterRequirements
    facts: object = None
    """What its programs depend on, beside the settings and the target. See `ProgramCache`."""
