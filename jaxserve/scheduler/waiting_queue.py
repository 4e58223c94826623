"""Requests that wait for a row and for blocks."""

import heapq

from jaxserve.scheduler.request import Request


class WaitingQueue:
    """Ordered by rank. Removal is lazy, so nothing costs more as the queue grows but a log."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int]] = []
        self._by_rank: dict[tuple[int, int], Request] = {}

    def __len__(self) -> int:
        return len(self._by_rank)

    def push(self, request: Request) -> None:
        self._by_rank[request.rank] = request
        heapq.heappush(self._heap, request.rank)

    def pop(self) -> Request:
        while (rank := heapq.heappop(self._heap)) not in self._by_rank:
            pass
        return self._by_rank.pop(rank)

    def remove(self, request: Request) -> None:
        del self._by_rank[request.rank]
