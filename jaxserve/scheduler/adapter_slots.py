"""Which adapters are on the device, and which sequences wait for one to leave."""

from collections import Counter, OrderedDict
from operator import attrgetter

from jaxserve.requests.sequence import NO_ADAPTER, Adapter, Rank, Sequence
from jaxserve.scheduler.waiting_queue import WaitingQueue

_ARRIVAL = attrgetter("arrival")

Gate = tuple[int, int]
"""A priority and an arrival. No sequence with an adapter is admitted from there on."""


class AdapterSlots:
    """Requests that were waiting already may pass one that lacks a slot, and so share batches.

    Later arrivals with an adapter may not. So a slot always drains, and nobody starves.
    """

    def __init__(self, count: int, waiting: WaitingQueue) -> None:
        self._count, self._waiting = count, waiting
        self._slots: dict[bytes, int] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # Least recently used first.
        self._users: Counter[bytes] = Counter()
        self._parked: dict[Sequence, Gate | None] = {}
        """Those that lack a slot have a gate. The others are only behind one."""
        self._gate: Gate | None = None
        self._newest: Rank | None = None
        """Of the last to arrive among those that have a gate."""
        self._has_lost_a_gate = False
        self._loads: dict[int, Adapter] = {}

    def has_room(self, sequence: Sequence) -> bool:
        if sequence.adapter is None:
            return True
        if self._is_behind_gate(sequence):
            return False
        return sequence.adapter.digest in self._slots or len(self._users) < self._count

    def park(self, sequence: Sequence, next_arrival: int) -> None:
        """Until a slot drains, or whoever it is behind has left."""
        self._parked[sequence] = None
        if not self._is_behind_gate(sequence):
            self._parked[sequence] = gate = sequence.rank.priority, next_arrival
            self._gate = min(self._gate or gate, gate)
            self._newest = max(self._newest or sequence.rank, sequence.rank, key=_ARRIVAL)
        self._waiting.park(sequence)

    def forget(self, sequence: Sequence) -> None:
        """It has ended while it waited."""
        self._has_lost_a_gate |= bool(self._parked.pop(sequence, None))

    def review(self) -> None:
        """Before each step, so that a thousand aborts cost no more than one."""
        if self._has_lost_a_gate:
            self._waiting.unpark(sequence for sequence, gate in self._parked.items() if not gate)
            self._parked = {sequence: gate for sequence, gate in self._parked.items() if gate}
            self._gate = min(filter(None, self._parked.values()), default=None)
            self._newest = max((r.rank for r in self._parked), key=_ARRIVAL, default=None)
            self._has_lost_a_gate = False

    def acquire(self, sequence: Sequence) -> None:
        if sequence.adapter is None:
            return
        if (digest := sequence.adapter.digest) not in self._slots:
            is_full = len(self._slots) == self._count
            slot = self._slots.pop(self._idle.popitem(False)[0]) if is_full else len(self._slots)
            self._slots[digest], self._loads[slot] = slot, sequence.adapter
        self._idle.pop(digest, None)
        self._users[digest] += 1
        sequence.adapter_slot = self._slots[digest]

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter is None:
            return
        sequence.adapter_slot = NO_ADAPTER
        self._users[digest := sequence.adapter.digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
            self._idle[digest] = None
            self._waiting.unpark(self._parked)
            self._parked, self._gate, self._newest = {}, None, None

    def take_loads(self) -> dict[int, Adapter]:
        loads, self._loads = self._loads, {}
        return loads

    def _is_behind_gate(self, sequence: Sequence) -> bool:
        rank = sequence.rank
        if self._gate is None or self._newest is None:
            return False
        # An earlier sequence's later turns wait too. Those of the waiter's own batch may pass it.
        is_later_turn = rank.arrival < self._newest.arrival and rank > self._newest
        return is_later_turn or (rank.priority, rank.arrival) >= self._gate
