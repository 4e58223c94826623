"""Carries messages between two processes of one server, over a socket that only they hold."""

import pickle
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Channel:
    """One end. Sending never waits, so a slow reader can't hold up a step or an event loop."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._reader = end, end.makefile("rb")
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="jaxserve-send", daemon=True).start()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def receive(self) -> Any:
        """Waits for the next message. Raises `EOFError` once either end has closed or died."""
        try:
            return pickle.load(self._reader)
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

    def _write(self) -> None:
        try:
            with suppress(OSError), self._socket.makefile("wb") as writer:
                while True:
                    pickle.dump(self._outbox.get(), writer, pickle.HIGHEST_PROTOCOL)
                    writer.flush()
        finally:
            self.close()  # Both ends then know, and neither waits for a message that was lost.
