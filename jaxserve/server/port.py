"""Holds the server's port from before the model loads."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from jaxserve.errors import StartupError


class Port:
    """Clients are refused, not kept waiting, until `listen`."""

    def __init__(self, host: str, number: int) -> None:
        self._host, self._number = host, number
        if not host.strip():
            raise StartupError("an address to listen on can't be empty")
        if not 0 <= number <= 65535:
            raise StartupError(f"port must be from 0 to 65535, not {number}")
        with self._explaining_failure():
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, number, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )[0]
            self.socket = socket.socket(family, kind, protocol)
            # With reuse allowed, a second server could bind too, as long as neither listens.
            try:
                self.socket.bind(address)
            except OSError:  # Perhaps only the closed connections of an earlier server.
                self._allow_reuse()
                self.socket.bind(address)
        self._number = self.socket.getsockname()[1]

    def url(self, scheme: str = "http") -> str:
        host = self.socket.getsockname()[0]
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{self._number}"

    def listen(self) -> None:
        self._allow_reuse()  # Connections inherit it, so that they don't block a restart.
        with self._explaining_failure():
            self.socket.listen()

    def _allow_reuse(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            place = f"{self._host} port {self._number}"
            raise StartupError(f"can't listen on {place}: {reason}") from error
