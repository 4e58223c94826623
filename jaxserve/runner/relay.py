"""Rank 0's commands, replayed on the other hosts.

They go through the runtime's store. A collective would queue behind the step in flight, and would
time out while the server is idle. A message is arrays and names, never code.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count

import jax
from flax.serialization import msgpack_restore, msgpack_serialize

from jaxserve.runner.executor import Command, Executor
from jaxserve.runner.hosts import Hosts, shared_store

_STOP = b"stop"
_A_YEAR_IN_MS = 365 * 24 * 3600 * 1000


class Relay:
    def __init__(self, hosts: Hosts) -> None:
        self._ranks, self._numbers = range(1, hosts.count), count()
        self.failure: Future[Exception] = Future()
        """Resolves if a command can't be sent. No later one is, and the step will never end."""
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="jaxserve-relay")

    def __call__(self, command: Command) -> None:
        message = msgpack_serialize([*command[:2], jax.tree.leaves(command.payload)])
        self._sender.submit(self._send, message)

    def close(self) -> None:
        self._sender.submit(self._send, _STOP)
        self._sender.shutdown()

    def _send(self, message: bytes) -> None:
        if self.failure.done():
            return
        number = next(self._numbers)
        try:
            for rank in self._ranks:
                shared_store().key_value_set_bytes(_key(rank, number), message)
        except Exception as error:
            self.failure.set_result(error)


def replay(executor: Executor, rank: int) -> None:
    """Returns when rank 0 says to stop."""
    store = shared_store()
    for number in count():
        message = store.blocking_key_value_get_bytes(_key(rank, number), _A_YEAR_IN_MS)
        if message == _STOP:
            return
        name, size, leaves = msgpack_restore(message)
        like = 0 if name in executor.routines else executor.programs[name].idle_payloads[size]
        executor.execute(Command(name, size, jax.tree.unflatten(jax.tree.structure(like), leaves)))
        store.key_value_delete(_key(rank, number))


def _key(rank: int, number: int) -> str:
    return f"jaxserve/command/{rank}/{number}"
