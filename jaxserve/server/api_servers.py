"""Starts the API servers' processes, and joins each to the core.

They share the listening socket and the ledger. Over its channel, each is sent a `Setup`, says that
it is ready, is told to serve, and from then on is one of the core's clients.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

from jaxserve.engine.channel import Channel
from jaxserve.engine.messages import EngineInfo, Failure, FromCore
from jaxserve.errors import EngineStoppedError, InputFileError, RequestError, StartupError
from jaxserve.server.capacity import Ledger
from jaxserve.server.options import ServerOptions
from jaxserve.server.port import Port

if TYPE_CHECKING:
    from jaxserve.engine.core import EngineCore

logger = logging.getLogger(__name__)

READY, SERVE = "ready", "serve"
STOP_NOW = signal.SIGUSR1
"""Ends the wait for open requests. A second SIGINT can't: a supervisor may send all one."""
_PARTING_SECONDS = 2


class Setup(NamedTuple):
    options: ServerOptions
    info: EngineInfo
    socket_fd: int
    ledger_fd: int


class ApiServers:
    """They start at once, so that their imports overlap the model's loading."""

    def __init__(self, options: ServerOptions, port: Port) -> None:
        self._options, self._port, self._ledger = options, port, Ledger.new()
        self._shared = port.socket.fileno(), self._ledger.file.fileno()
        self._processes: list[subprocess.Popen] = []
        self._channels: list[Channel] = []
        self._is_open = False
        for _ in range(options.api_server_count):
            self._start()

    def prepare(self, info: EngineInfo) -> None:
        for channel in self._channels:
            channel.send(Setup(self._options, info, *self._shared))

    def open(self, core: "EngineCore") -> str:
        """Waits until all are ready, and lets clients in. Returns the server's URL."""
        try:
            for channel in self._channels:
                channel.receive()
        except EOFError:
            raise StartupError("an API server's process ended before it was ready") from None
        self._port.listen()
        url = self._port.url("https" if self._options.ssl_certfile else "http")
        self._port.socket.close()  # Or it would go on queueing clients after they have stopped.
        self._is_open = True
        for channel in self._channels:
            channel.send(SERVE)
            channel.listen(core.connect(partial(_send, channel)), at_end=lambda: None)
        return url

    def signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def exit_statuses(self) -> list[int]:
        """Of those that have ended."""
        statuses = (process.poll() for process in self._processes)
        return [status for status in statuses if status is not None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for channel in self._channels:
            channel.close()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):  # To tell the requests that are open.
                process.wait(_PARTING_SECONDS if self._is_open else 0)
            process.kill()
            process.wait()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "jaxserve.server.api_server", str(theirs.fileno())]
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=(theirs.fileno(), *self._shared),
                start_new_session=True,  # So that a Ctrl-C reaches it once, through this process.
            )
        self._processes.append(process)
        self._channels.append(Channel(ours))


def _send(channel: Channel, message: FromCore) -> None:
    """An error that nobody expected may not survive pickling, and its traceback never does."""
    expected = RequestError, EngineStoppedError, StartupError, InputFileError
    if isinstance(message, Failure) and not isinstance(message.error, expected):
        logger.error("The core failed to do what it was asked", exc_info=message.error)
        message = replace(message, error=RuntimeError(repr(message.error)))
    channel.send(message)
