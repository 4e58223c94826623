"""Requests that wait for a row and for blocks."""

import heapq
from collections.abc import Iterable

from jaxserve.requests.sequence import Rank, Sequence


class WaitingQueue:
    """Ordered by rank. Removal is lazy, so nothing costs more as the queue grows but a log.

    A parked sequence waits for something else first, and holds up no other.
    """

    def __init__(self) -> None:
        self._heap: list[Rank] = []
        self._by_rank: dict[Rank, Sequence] = {}
        self._parked: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._by_rank) + len(self._parked)

    @property
    def can_pop(self) -> bool:
        return bool(self._by_rank)

    def push(self, sequence: Sequence) -> None:
        self._by_rank[sequence.rank] = sequence
        heapq.heappush(self._heap, sequence.rank)

    def pop(self) -> Sequence:
        while (rank := heapq.heappop(self._heap)) not in self._by_rank:
            pass
        return self._by_rank.pop(rank)

    def first(self, count: int) -> list[Sequence]:
        sequences = [self.pop() for _ in range(min(count, len(self._by_rank)))]
        for sequence in sequences:
            self.push(sequence)
        return sequences

    def park(self, sequence: Sequence) -> None:
        self._parked.add(sequence)

    def unpark(self, sequences: Iterable[Sequence]) -> None:
        for sequence in self._parked.intersection(sequences):
            self._parked.remove(sequence)
            self.push(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self._by_rank.pop(sequence.rank, None) is None:
            self._parked.remove(sequence)
