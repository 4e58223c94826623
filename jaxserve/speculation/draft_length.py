"""Picks each step's draft length: the one that promises the most tokens a second."""

import itertools
from collections import abc

from jaxserve.scheduler import Sequence
from jaxserve.speculation.drafter import Drafter
from jaxserve.speculation.estimates import Acceptance, StepCosts

_LEAST_GAIN = 1.03  # Below this, a promised gain is within the estimates' noise.
_STEPS_BETWEEN_PROBES = 24
_STEPS_BETWEEN_IDLE_PROBES = 8
_PROBING_SHARE = 0.01
_CATCHING_UP_SHARE = 0.025  # An idle drafter falls behind, and even a probe needs it to catch up.
_HORIZON = 256  # The most tokens that a sequence is expected to go on for.


class AdaptiveLength:
    def __init__(self, drafter: Drafter, max_drafts: int) -> None:
        self._drafter = drafter
        self._acceptance, self._costs = Acceptance(max_drafts), StepCosts()
        self._steps_since_probe = 0
        self._probes = itertools.cycle((1, -max_drafts, -1))
        self._probing_credit = self._catching_up_credit = 0.0
        self._probe_seconds: float | None = None  # What an idle probe in flight was paid for.
        self._first_tries_left = 6  # Steps near a compilation aren't timed.

    def choose(
        self, sequences: abc.Sequence[Sequence], num_tokens: int, most: int
    ) -> dict[Sequence, int]:
        """Drafts for some of `sequences`, in a step that has `num_tokens` without them."""
        if not self._costs.knows(num_tokens):
            return {}  # A plain step is what any other must beat, so that is measured first.
        if self._first_tries_left and not self._costs.knows_beyond(num_tokens):
            self._first_tries_left -= 1  # Until a larger step is timed, no draft looks worthwhile.
            return dict.fromkeys(sequences, most)
        gains, count = self._acceptance.expected(), len(sequences)
        catching_up = sum(self._catch_up_seconds(r) / _tokens_left(r) for r in sequences)

        def rate(drafts: int) -> float:
            seconds = self._seconds(num_tokens, count, drafts) + catching_up * (1 + gains[drafts])
            return (num_tokens + count * gains[drafts]) / seconds

        best = max(range(1, most + 1), key=rate)
        self._steps_since_probe += 1
        if rate(best) < _LEAST_GAIN * num_tokens / self._costs.seconds(num_tokens):
            return self._idle_probe(sequences, num_tokens)
        if self._steps_since_probe >= _STEPS_BETWEEN_PROBES:
            self._steps_since_probe = 0
            best = min(best + next(self._probes), most)  # One more, none, or one fewer.
        return dict.fromkeys(sequences, best) if best > 0 else {}

    def record(self, outcomes: abc.Sequence[tuple[int, int]]) -> None:
        if outcomes:
            self._acceptance.record(outcomes)

    def time(self, num_tokens: int, draft_counts: abc.Sequence[int], seconds: float) -> None:
        """The drafter's part is an estimate. What that misses lands in the target's part."""
        drafting = self._drafting_seconds(len(draft_counts), max(draft_counts, default=0))
        self._costs.record(num_tokens, max(seconds - drafting, seconds / 4))
        if draft_counts and self._probe_seconds is not None:
            self._probing_credit -= max(seconds - self._probe_seconds, 0)
            self._probe_seconds = None
        self._probing_credit += _PROBING_SHARE * seconds
        self._catching_up_credit += _CATCHING_UP_SHARE * seconds

    def _idle_probe(
        self, sequences: abc.Sequence[Sequence], num_tokens: int
    ) -> dict[Sequence, int]:
        """One draft each, for as many sequences as a small share of the time spent pays for."""
        if self._steps_since_probe < _STEPS_BETWEEN_IDLE_PROBES:
            return {}
        chosen: dict[Sequence, int] = {}
        nearest = sorted(sequences, key=self._drafter.backlog)[:8]
        prepaid = min(self._catch_up_seconds(nearest[0]), self._catching_up_credit)
        plain, catching_up, cost = self._costs.seconds(num_tokens), -prepaid, 0.0
        for sequence in nearest:
            catching_up += self._catch_up_seconds(sequence)
            with_it = self._seconds(num_tokens, len(chosen) + 1, 1) - plain + catching_up
            if with_it > self._probing_credit:
                break
            chosen[sequence], cost = 1, with_it
        if chosen:
            self._steps_since_probe = 0
            self._probing_credit -= cost
            self._probe_seconds = self._seconds(num_tokens, len(chosen), 1)
            self._catching_up_credit -= prepaid
        return chosen

    def _seconds(self, num_tokens: int, count: int, drafts: int) -> float:
        verifying = self._costs.seconds(num_tokens + count * drafts)
        return verifying + self._drafting_seconds(count, drafts)

    def _drafting_seconds(self, count: int, drafts: int) -> float:
        return self._drafter.cost(drafts) * self._costs.seconds(count) if drafts else 0

    def _catch_up_seconds(self, sequence: Sequence) -> float:
        backlog = self._drafter.backlog(sequence)
        return backlog and backlog * self._drafter.cost(1) * self._costs.seconds_per_token


def _tokens_left(sequence: Sequence) -> int:
    return min(max(sequence.max_len - len(sequence.token_ids), 1), _HORIZON)
