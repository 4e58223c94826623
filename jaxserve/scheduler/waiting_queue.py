"""Requests that wait for a row and for blocks."""

import heapq
from collections.abc import Iterable

from jaxserve.scheduler.request import Rank, Request


class WaitingQueue:
    """Ordered by rank. Removal is lazy, so nothing costs more as the queue grows but a log.

    A parked request waits for something else first, and holds up no other.
    """

    def __init__(self) -> None:
        self._heap: list[Rank] = []
        self._by_rank: dict[Rank, Request] = {}
        self._parked: set[Request] = set()

    def __len__(self) -> int:
        return len(self._by_rank) + len(self._parked)

    @property
    def can_pop(self) -> bool:
        return bool(self._by_rank)

    def push(self, request: Request) -> None:
        self._by_rank[request.rank] = request
        heapq.heappush(self._heap, request.rank)

    def pop(self) -> Request:
        while (rank := heapq.heappop(self._heap)) not in self._by_rank:
            pass
        return self._by_rank.pop(rank)

    def first(self, count: int) -> list[Request]:
        requests = [self.pop() for _ in range(min(count, len(self._by_rank)))]
        for request in requests:
            self.push(request)
        return requests

    def park(self, request: Request) -> None:
        self._parked.add(request)

    def unpark(self, requests: Iterable[Request]) -> None:
        for request in self._parked.intersection(requests):
            self._parked.remove(request)
            self.push(request)

    def remove(self, request: Request) -> None:
        if self._by_rank.pop(request.rank, None) is None:
            self._parked.remove(request)
