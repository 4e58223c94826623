"""Which adapters are on the device, and which requests wait for one to leave."""

from collections import Counter, OrderedDict

from jaxserve.scheduler.request import NO_ADAPTER, Adapter, Request
from jaxserve.scheduler.waiting_queue import WaitingQueue


class AdapterSlots:
    """Requests that were waiting already may pass one that lacks a slot, and so share batches.

    Later arrivals with an adapter may not. So a slot always drains, and nobody starves.
    """

    def __init__(self, count: int, waiting: WaitingQueue) -> None:
        self._count, self._waiting = count, waiting
        self._slots: dict[bytes, int] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # Least recently used first.
        self._users: Counter[bytes] = Counter()
        self._parked: list[Request] = []
        self._gate: tuple[int, int] | None = None
        self._loads: dict[int, Adapter] = {}

    def has_room(self, request: Request) -> bool:
        if request.adapter is None:
            return True
        if self._gate and request.rank >= self._gate:
            return False
        return request.adapter.digest in self._slots or len(self._users) < self._count

    def park(self, request: Request, next_arrival: int) -> None:
        """Until a slot drains."""
        gate = request.rank[0], next_arrival
        self._gate = min(self._gate or gate, gate)
        self._parked.append(request)
        self._waiting.park(request)

    def acquire(self, request: Request) -> None:
        if request.adapter is None:
            return
        if (digest := request.adapter.digest) not in self._slots:
            is_full = len(self._slots) == self._count
            slot = self._slots.pop(self._idle.popitem(False)[0]) if is_full else len(self._slots)
            self._slots[digest], self._loads[slot] = slot, request.adapter
        self._idle.pop(digest, None)
        self._users[digest] += 1
        request.adapter_slot = self._slots[digest]

    def release(self, request: Request) -> None:
        if request.adapter is None:
            return
        request.adapter_slot = NO_ADAPTER
        self._users[digest := request.adapter.digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
            self._idle[digest] = None
            self._waiting.unpark(self._parked)
            self._parked, self._gate = [], None

    def take_loads(self) -> dict[int, Adapter]:
        loads, self._loads = self._loads, {}
        return loads
