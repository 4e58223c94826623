import resource
import socket
from contextlib import ExitStack

import httpx
import pytest

from jaxserve.cli.process import allow_many_sockets
from jaxserve.server import connections
from tests.server.servers import open_request, server_thread, wait_until
from tests.server.test_staying_up import SMALL, stuck


def connect(api):
    return socket.create_connection(("127.0.0.1", httpx.URL(api.url).port), timeout=60)


@pytest.fixture
def few_files(monkeypatch):
    """The server then holds 8 connections."""
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (16, 16))


def test_silent_sockets_give_way_to_a_request(tiny_folder, few_files, caplog):
    with server_thread(tiny_folder, **SMALL) as (_, api, _), ExitStack() as held:
        silent = [held.enter_context(connect(api)) for _ in range(30)]
        assert silent[0].recv(99).startswith(b"HTTP/1.1 503")
        assert api.http.get("/health").status_code == 200
    assert caplog.text.count("ulimit -n") == 1


def test_a_connection_beyond_the_limit_gets_a_503(tiny_folder, few_files):
    with stuck(tiny_folder) as (model, api, _, _), ExitStack() as held:
        for count in range(2, 9):
            held.enter_context(open_request(api))
            wait_until(lambda count=count: len(model.core.engine._unfinished) == count)
        refusal = api.http.get("/health")
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
    assert "too many connections" in refusal.json()["error"]["message"]


def test_silence_times_out_but_waiting_for_a_reply_does_not(tiny_folder, monkeypatch):
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 0.5)
    with stuck(tiny_folder) as (_, api, _, _), open_request(api):
        for sent in (
            b"",
            b"POST /tokenize HT",
            b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n",
        ):
            with connect(api) as connection:
                connection.sendall(sent)
                assert connection.recv(99) == b""
        assert api.http.get("/load").json() == {"server_load": 2}


def test_the_soft_limit_on_files_is_raised():
    _, hard = before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, hard))
        allow_many_sockets()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def status(api, origin):
    headers = {"Host": "page.example:8000"} | ({"Origin": origin} if origin else {})
    return api.http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code


def test_a_web_page_cannot_reach_a_server_that_has_no_key(tiny):
    for origin in ("http://page.example:8000", "null", "http://localhost.example", "http://[", "x"):
        assert status(tiny, origin) == 403
    for origin in (None, "http://localhost:3000", "http://127.0.0.1", "https://[::1]:1"):
        assert status(tiny, origin) == 200


@pytest.mark.parametrize(
    "options", [{"api_keys": ("k",)}, {"allowed_origins": ("http://a.example",)}]
)
def test_a_key_or_an_allowed_origin_lets_a_page_in(tiny_folder, options):
    with server_thread(tiny_folder, options, **SMALL) as (_, api, _):
        assert status(api, "http://a.example") == 200
