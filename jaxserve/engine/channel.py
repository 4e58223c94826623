"""Carries messages between two processes of one server, over a socket that only they hold."""

import copyreg
import io
import pickle
import queue
import socket
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Channel:
    """One end. Sending never waits, so a slow reader can't hold up a step or an event loop."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._reader = end, end.makefile("rb")
        self._backlog: queue.Queue[memoryview] = queue.Queue()
        self._sending = threading.Lock()
        threading.Thread(target=self._send_backlog, name="jaxserve-send", daemon=True).start()

    def send(self, message: Any) -> None:
        """What the socket has no room for goes later, in order.

        The rest goes at once: a thread would first have to win the GIL from a busy step loop.
        """
        pieces = _pickled(message)
        with self._sending:
            for unsent in pieces:
                if not self._backlog.unfinished_tasks:
                    with suppress(OSError):  # It is full, or closed, as the thread will find.
                        unsent = unsent[self._socket.send(unsent, socket.MSG_DONTWAIT) :]
                if unsent:
                    self._backlog.put(unsent)

    def receive(self) -> Any:
        """Waits for the next message. Raises `EOFError` once either end has closed or died."""
        try:
            message = pickle.load(self._reader)
            if not isinstance(message, _ArraysFollow):
                return message
            arrays = [array(typecode, [0]) * length for typecode, length in message]
            for values in arrays:
                self._reader.readinto(values)  # If that falls short, so does what comes next.
            return pickle.load(self._reader, buffers=arrays)
        except (OSError, pickle.UnpicklingError) as error:  # It died in the middle of one.
            raise EOFError from error

    def listen(self, take: Callable[[Any], None], at_end: Callable[[], None]) -> None:
        """From now on a thread hands each message to `take`, and calls `at_end` after the last."""

        def read() -> None:
            try:
                with suppress(EOFError):
                    while True:
                        take(self.receive())
            finally:
                self.close()
                at_end()

        threading.Thread(target=read, name="jaxserve-receive", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send_backlog(self) -> None:
        with suppress(OSError):
            while True:
                self._socket.sendall(self._backlog.get())
                self._backlog.task_done()
        self.close()  # Both ends then know, and neither waits for a message that was lost.


class _ArraysFollow(list[tuple[str, int]]):
    """The type code and length of each. Their bytes come next, and then their message."""


def _pickled(message: Any) -> list[memoryview]:
    """Arrays go beside the pickle. Within it, each end would hold a batch's prompts twice."""
    arrays: list[array] = []

    def stays_within(buffer: pickle.PickleBuffer) -> bool:
        owner = memoryview(buffer).obj
        if isinstance(owner, array):
            arrays.append(owner)
        return not isinstance(owner, array)

    pickler = pickle.Pickler(pickled := io.BytesIO(), 5, buffer_callback=stays_within)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(message)
    if not arrays:
        return [pickled.getbuffer()]
    header = pickle.dumps(_ArraysFollow((values.typecode, len(values)) for values in arrays))
    contents = [memoryview(values).cast("B") for values in arrays]
    return [memoryview(header), *contents, pickled.getbuffer()]


def _same(values: array) -> array:
    return values


_REDUCERS: dict[type, Any] = {
    **copyreg.dispatch_table,
    array: lambda values: (_same, (pickle.PickleBuffer(values),)),
}
