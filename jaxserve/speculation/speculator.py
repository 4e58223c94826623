"""Stands between the step loop and a drafter: says who gets how many drafts, and learns."""

from collections.abc import Iterable

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.runner import LaunchedStep, Runner
from jaxserve.runner.results import StepResult
from jaxserve.scheduler import DraftTokens, Sequence, StepPlan
from jaxserve.speculation.draft_length import AdaptiveLength
from jaxserve.speculation.drafter import Drafter


class Speculator:
    def __init__(self, config: SpeculativeConfig, drafter: Drafter, runner: Runner) -> None:
        self.drafter = drafter
        self._config, self._runner = config, runner
        self._length = AdaptiveLength(drafter, config.num_speculative_tokens)
        self._prefill_tokens = 0

    def wanted(self, running: Iterable[Sequence]) -> dict[Sequence, int]:
        """Host tokens may be a step behind here. For a lookup, that is a fair guide."""
        decoding = [sequence for sequence in running if sequence.is_decoding]
        config, most = self._config, self._config.most_drafts(len(decoding))
        # A fixed length must not depend on that guide.
        asks = config.adaptive or not self.drafter.needs_last_token
        sequences = [
            sequence
            for sequence in decoding
            if sequence.takes_drafts
            and len(sequence.token_ids) + 1 < min(sequence.max_len, config.max_model_len or 2**31)
            and (not asks or self.drafter.has_guess(sequence))
        ]
        if not (sequences and most):
            return {}
        if not config.adaptive:
            return dict.fromkeys(sequences, most)
        return self._length.choose(sequences, len(decoding) + self._prefill_tokens, most)

    def draft_tokens(self, wanted: dict[Sequence, int]) -> DraftTokens:
        wanted = {sequence: count for sequence, count in wanted.items() if sequence.is_decoding}
        if any(self.drafter.backlog(sequence) > 2 for sequence in wanted):
            self._runner.timer.disturb()  # Catching up would pass for the step's own cost.
        return self.drafter.offer(wanted)

    def launch(self, plan: StepPlan) -> LaunchedStep:
        self._prefill_tokens = sum([chunk.length for chunk in plan.chunks if not chunk.is_sampled])
        self.drafter.propose(plan)
        step = self._runner.launch(plan)
        self.drafter.observe(plan)
        return step

    def finished(self, step: LaunchedStep, result: StepResult, seconds: float | None) -> None:
        outcomes = result.draft_outcomes
        self._length.record(outcomes)
        if seconds is not None:
            self._length.time(step.num_tokens, [drafted for drafted, _ in outcomes], seconds)
