"""The process of one API server: HTTP, chat templates and tokenising. It never imports JAX."""

import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from jaxserve.engine.channel import Channel
from jaxserve.engine.client import EngineClient
from jaxserve.engine.inputs import InputProcessor
from jaxserve.engine.messages import FromCore, ToCore
from jaxserve.errors import EngineStoppedError
from jaxserve.server.api_servers import READY, STOP_NOW, Setup
from jaxserve.server.capacity import Ledger
from jaxserve.server.http_server import HttpServer
from jaxserve.server.served_model import ServedModel
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.logs import set_up_logging


def main(channel: Channel) -> None:
    from transformers import AutoTokenizer  # noqa: F401  Slow, so it is done while the model loads.

    setup: Setup = channel.receive()
    folder, config = setup.info.tokenizer_folder, setup.info.config
    tokenizer = Tokenizer(folder, config.allow_control_tokens) if folder else None
    inputs = InputProcessor(setup.info, tokenizer)
    inputs.index_vocabulary()
    receivers = []

    def connect(receive: Callable[[FromCore], None]) -> Callable[[ToCore], None]:
        receivers.append(receive)
        return channel.send

    client = EngineClient(inputs, connect)
    with os.fdopen(setup.ledger_fd, "r+b") as ledger:
        server = HttpServer(ServedModel(setup.options, client, Ledger(ledger)))
        for number in (signal.SIGINT, signal.SIGTERM, STOP_NOW):
            signal.signal(number, server.handle_exit)
        gc.collect()
        gc.freeze()
        channel.send(READY)
        channel.receive()

        is_cut_off = threading.Event()

        def leave() -> None:
            is_cut_off.set()
            client.close(EngineStoppedError("the engine's process has ended"))
            server.should_exit = True

        channel.listen(receivers[0], at_end=leave)
        server.run([socket.socket(fileno=setup.socket_fd)])
    if is_cut_off.is_set():  # If the core lives, it must not take this for a wish to stop.
        sys.exit(1)


if __name__ == "__main__":
    set_up_logging()
    with suppress(EOFError):  # The core didn't start, and has said why.
        main(Channel(socket.socket(fileno=int(sys.argv[1]))))
