import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from jaxserve.bench import exchange
from tests.cli.conftest import jaxserve  # noqa: F401


class ScriptedClock:
    """The client's clock. A mock sets it, sends a chunk, and waits until the client has looked."""

    def __init__(self):
        self.now, self.was_read = 0.0, threading.Event()

    def perf_counter(self):
        now = self.now
        self.was_read.set()
        return now


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock = self.server.mock
        self.send_response(mock.statuses.get(self.path, 200))
        self.end_headers()
        models = json.dumps({"data": [{"id": "served", "root": mock.model}]})
        self.wfile.write(
            (mock.metrics(len(mock.bodies)) if self.path == "/metrics" else models).encode()
        )

    def do_POST(self):
        mock = self.server.mock
        if self.path.endswith("_profile"):
            return self.do_GET()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.bodies.append(body | {"path": self.path})
        script, start = mock.script(len(mock.bodies)), mock.clock.now
        self.send_response(script if isinstance(script, int) else 200)
        self.end_headers()
        for seconds, chunk in [] if isinstance(script, int) else script:
            mock.clock.now = start + seconds
            mock.clock.was_read.clear()
            self.wfile.write(
                f"data: {chunk if chunk == '[DONE]' else json.dumps(chunk)}\r\n\r\n".encode()
            )
            mock.clock.was_read.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock(tiny_folder, monkeypatch):
    """A server whose `script(n)` gives the n-th request's status, or its (seconds, chunk)s."""
    clock = ScriptedClock()
    monkeypatch.setattr(exchange, "time", clock)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.mock = SimpleNamespace(
            url=f"http://127.0.0.1:{server.server_port}",
            model=str(tiny_folder),
            clock=clock,
            bodies=[],
            statuses={},
            metrics=lambda served: "",
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.mock
        server.shutdown()
