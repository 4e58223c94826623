"""Prompt lookup: drafts what followed the last few tokens when they occurred before."""

from collections import abc, defaultdict
from collections.abc import Mapping
from itertools import count, cycle, islice

from jaxserve.runner.sizing import DrafterRequirements
from jaxserve.scheduler import DraftTokens, Sequence, StepPlan
from jaxserve.speculation.drafter import Drafter, DrafterFactory, Target

_MOST_WORK = 2**14  # Tokens hashed at once: about a millisecond.


def open_ngram(target: Target) -> DrafterFactory:
    bounds = target.speculation.prompt_lookup_min, target.speculation.prompt_lookup_max
    return DrafterFactory(
        build=lambda runner: NgramDrafter(*bounds), requirements=DrafterRequirements()
    )


class NgramIndex:
    """Where each n-gram last ended. A token is indexed once, so a lookup's cost doesn't grow."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._ends: dict[int, int] = {}  # By hash: a collision costs only a bad draft.
        self._next_end = 0

    def extend(self, token_ids: abc.Sequence[int]) -> None:
        """By a bounded number of tokens, since every sequence waits meanwhile."""
        stop = min(len(token_ids), self._next_end + max(_MOST_WORK // sum(self._sizes), 64))
        for size in self._sizes:
            first_end = max(self._next_end, size)
            fresh = token_ids[first_end - size : stop - 1]
            ngrams = zip(*[fresh[shift:] for shift in range(size)], strict=False)
            self._ends.update(zip(map(hash, ngrams), count(first_end)))
        self._next_end = stop

    def find(self, token_ids: abc.Sequence[int]) -> int | None:
        """What follows the latest earlier occurrence of the longest suffix starts here."""
        self.extend(token_ids)
        for size in self._sizes:
            if end := self._ends.get(hash(tuple(token_ids[-size:]))):
                return end
        return None


class NgramDrafter(Drafter):
    needs_last_token = True

    def __init__(self, shortest: int, longest: int) -> None:
        self._indexes = defaultdict[Sequence, NgramIndex](lambda: NgramIndex(shortest, longest))

    def has_guess(self, sequence: Sequence) -> bool:
        return self._find(sequence) is not None

    def offer(self, wanted: Mapping[Sequence, int]) -> DraftTokens:
        # A match near the end is a repeating pattern, so it is continued round and round.
        return {
            sequence: list(islice(cycle(sequence.token_ids[start : start + most]), most))
            for sequence, most in wanted.items()
            if (start := self._find(sequence))
        }

    def observe(self, plan: StepPlan) -> None:
        for chunk in plan.chunks:
            if not chunk.is_sampled:
                self._indexes[chunk.sequence].extend(chunk.sequence.token_ids)

    def release(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def _find(self, sequence: Sequence) -> int | None:
        return self._indexes[sequence].find(sequence.token_ids)
