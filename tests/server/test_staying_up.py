import logging
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import openai
import pytest

from jaxserve.engine import engine as engine_module
from jaxserve.runner import relay
from jaxserve.runner.executor import Command
from jaxserve.server import http_server
from jaxserve.server.monitor import StatsLog
from jaxserve.server.several_hosts import stop_on_failure
from tests.needs import slow
from tests.server.servers import force, open_request, server_process, server_thread, wait_until
from tests.tiny_model import poison, write_tiny_model

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 8}


@contextmanager
def stuck(folder, **options):
    """A server with an open stream, on an engine whose steps get nowhere."""
    with server_thread(folder, {"drain_timeout": 0} | options, **SMALL) as (model, api, server):
        model.loop.call(lambda engine: setattr(engine, "step", lambda: time.sleep(0.01) or []))
        yield model, api, server, api.complete([7], stream=True)


@pytest.mark.parametrize("fault", ["failed", "hung"])
def test_a_stopped_step_loop_is_reported_to_everyone(tiny_folder, monkeypatch, fault):
    monkeypatch.setattr(http_server, "FAILING_SECONDS", 1000)
    release = threading.Event()
    with stuck(tiny_folder, step_timeout=1) as (model, api, _, stream):
        model.loop.observer = lambda stats: release.wait() if fault == "hung" else 1 / 0
        with pytest.raises(openai.APIError, match=f"the step loop {fault}"):
            list(stream)
        assert api.http.get("/health").status_code == 503
        for streams in (False, True):
            assert api.post("completions", {"prompt": "a", "stream": streams}).status_code == 503
        release.set()


@pytest.mark.parametrize("step", ["1 / 0", slow("time.sleep(1000)")])
def test_the_process_then_exits_with_a_failure(tiny_folder, tmp_path, step):
    script = (
        "import time; from jaxserve.cli import main; from jaxserve.engine.engine import Engine;"
        "from jaxserve.runner import Runner; Runner.warm_up = lambda self: None;"
        f"Engine.step = lambda self: {step}; main()"
    )
    log = tmp_path / "log"
    with server_process(log, tiny_folder, "--step-timeout", 1, script=script) as (process, api):
        assert api.post("completions", {"prompt": "a private matter"}).status_code == 503
        assert process.wait(60) == 1
    assert "step loop" in log.read_text() and "private" not in log.read_text()


def test_a_request_that_outlasts_shutdown_gets_an_error(tiny_folder):
    with stuck(tiny_folder) as (_, _, server, stream):
        server.should_exit = True
        with pytest.raises(openai.APIError, match="the server is closed"):
            list(stream)


def test_a_full_queue_says_to_retry_until_there_is_room(tiny_folder):
    with stuck(tiny_folder, max_queued_sequences=1) as (_, api, _, first):
        body = {"prompt": [7], "stream": True}
        assert api.post("completions", body | {"n": 3}).status_code == 503
        second = api.complete([7], stream=True, n=2)
        refusal = api.post("completions", body)
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        assert api.http.get("/load").json() == {"server_load": 2}
        assert api.metrics()["admission_rejections_total"] == 2
        first.close()
        wait_until(lambda: api.http.get("/load").json() == {"server_load": 1})
        assert api.complete([7], stream=True).response.status_code == 200
        second.close()


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    poison(folder := write_tiny_model(tmp_path_factory.mktemp("poisoned"), tokenizer=True), 9)
    with server_thread(folder, **SMALL) as (model, api, _):
        yield model, api


def test_nan_logits_fail_one_request(poisoned):
    _, api = poisoned
    with pytest.raises(openai.InternalServerError, match="NaN"):
        api.complete([7, 9])
    with pytest.raises(openai.APIError, match="NaN"):
        list(api.complete([7], stream=True, **force(9)))
    assert api.complete([7], **force(8)).choices[0].finish_reason == "length"


def test_a_request_that_cannot_enter_the_engine_fails_alone(poisoned, monkeypatch):
    model, api = poisoned

    def fail_for_one(request, *rest, make=engine_module.Completion):
        return 1 / 0 if request.prompt_token_ids[0] == 5 else make(request, *rest)

    monkeypatch.setattr(engine_module, "Completion", fail_for_one)
    model.loop.call(lambda engine: engine.scheduler.hold())
    stream = api.complete([7], stream=True, max_tokens=3, **force(8))
    assert api.post("completions", {"prompt": [[7], [5]]}).status_code == 500
    assert model.loop.call(lambda engine: len(engine._unfinished)).result() == 1
    model.loop.call(lambda engine: engine.scheduler.resume())
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_a_command_that_cannot_reach_another_host_stops_the_loop(tiny_folder, monkeypatch):
    store = Mock(**{"key_value_set_bytes.side_effect": OSError("the link is down")})
    monkeypatch.setattr(relay, "shared_store", lambda: store)
    with stuck(tiny_folder) as (model, _, _, stream):
        stop_on_failure(model.loop, sender := relay.Relay(SimpleNamespace(count=2)))
        sender(Command("step", 1, 0))
        with pytest.raises(openai.APIError, match="the link is down"):
            list(stream)


def test_a_client_that_never_reads_holds_up_no_one(poisoned):
    _, api = poisoned
    before = api.metrics()["request_success_total:length"]
    # Its reply runs to megabytes, which no socket buffer holds.
    wordy = {"n": 12, "logprobs": True, "top_logprobs": 20, "stream": True, **force(8)}
    with open_request(api, **wordy) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        wait_until(lambda: api.metrics()["request_success_total:length"] == before + 12)
        assert api.complete([7], **force(8)).choices[0].finish_reason == "length"
        assert api.http.get("/load").json() == {"server_load": 1}
    wait_until(lambda: api.http.get("/load").json() == {"server_load": 0})


def test_other_requests_are_served_while_a_large_prompt_is_tokenised(poisoned, monkeypatch):
    model, api = poisoned
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(
        model.inputs.tokenizer,
        "encode",
        lambda *_, **__: has_begun.set() or (may_end.wait() and [7]),
    )
    large = [{"role": "user", "content": "a " * 2000}]
    with open_request(api, messages=large, max_tokens=1) as connection:
        has_begun.wait()
        try:
            api.http.post("/v1/completions", json={"prompt": [7], **force(8)}).raise_for_status()
        finally:
            may_end.set()
        assert connection.recv(99).startswith(b"HTTP/1.1 200")


def test_the_log_line_tells_of_work_and_not_of_idleness(poisoned, caplog):
    model, api = poisoned
    wait_until(lambda: api.http.get("/load").json() == {"server_load": 0})
    log = StatsLog(model.loop)
    for _ in range(2):
        api.complete([100] * 20, **force(8))
    with caplog.at_level(logging.INFO, "jaxserve"):
        log.write()
        assert "running 0, waiting 0, KV use 0.0%, prefix hit rate 40.0%" in caplog.messages[-1]
        caplog.clear()
        log.write()
    assert not [r for r in caplog.records if r.thread == threading.get_ident()]


def test_a_large_body_is_refused_whether_or_not_it_says_its_length(poisoned):
    _, api = poisoned
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port)) as connection:
        connection.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert api.http.post("/tokenize", content=[b" " * 2**20] * 33).status_code == 413
