import random
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve.engine.metrics import Histogram
from jaxserve.errors import StartupError
from jaxserve.server.port import Port
from tests.server.servers import CAT, open_request, wait_until


def test_model_is_listed_and_healthy(api):
    [card] = api.openai.models.list().data
    assert (card.id, card.max_model_len) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 256)
    assert api.http.get("/health").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_aborts_its_request_queued_or_running(api, stream):
    before = api.metrics()["request_success_total:abort"]

    def wait_for(running, waiting, aborted):
        names = ("num_requests_running", "num_requests_waiting", "request_success_total:abort")
        expected = [running, waiting, before + aborted]
        wait_until(lambda: list(map(api.metrics().get, names)) == expected, seconds=30)

    with open_request(api, stream=stream, n=8):
        wait_for(8, 0, 0)
        with open_request(api, stream=stream) as queued:
            wait_for(8, 1, 0)
            if stream:  # Not even the role comes before the first token.
                assert b"data:" not in queued.recv(9999)
        wait_for(8, 0, 1)
    wait_for(0, 0, 9)
    assert api.metrics()["kv_cache_usage_perc"] == 0


def test_metrics_count_what_was_served(api):
    before, salt = api.metrics(), uuid.uuid4().hex
    api.complete([100] * 20, max_tokens=3, cache_salt=salt, **CAT)
    api.complete([100] * 20, max_tokens=9, cache_salt=salt, stop=" cat cat", **CAT)
    change = {name: value - before[name] for name, value in api.metrics().items()}
    expected = {
        "prompt_tokens_total": 40,
        "prompt_tokens_cached_total": 16,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 16,
        "generation_tokens_total": 5,
        "request_success_total:length": 1,
        "request_success_total:stop": 1,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 3,
        "e2e_request_latency_seconds_count": 2,
        "request_generation_tokens_bucket:2.0": 1,
        "request_generation_tokens_bucket:5.0": 2,
        "request_params_max_tokens_sum": 12,
    }
    assert {name: change[name] for name in expected} == expected
    parts = change["time_to_first_token_seconds_sum"] + change["inter_token_latency_seconds_sum"]
    assert change["e2e_request_latency_seconds_sum"] == pytest.approx(parts)


def test_histogram_buckets_are_cumulative_and_hold_their_bound():
    histogram = Histogram("", [1, 2])
    histogram.observe(1, times=3)
    histogram.observe(7)
    assert (histogram.buckets(), histogram.sum) == ([("1.0", 3), ("2.0", 3), ("+Inf", 4)], 10)


def test_nothing_compiles_once_ready(api, log):
    options = {"logprobs": 5, "prompt_logprobs": 2, "echo": True, "n": 3, "temperature": 1}
    options |= {"top_k": 9, "top_p": 0.9, "min_p": 0.1, "seed": 1, "min_tokens": 1, **CAT}
    options |= {"presence_penalty": 1, "repetition_penalty": 1.1, "allowed_token_ids": [5, 2644]}
    options |= {"structured_outputs": {"regex": "( cat)+"}, "bad_words": ["dog"]}

    def send(seed):
        draw = random.Random(seed)
        prompt = draw.choices(range(1000), k=draw.choice([1, 2, 7, 17, 40, 70]))
        api.complete(prompt, max_tokens=3, **dict(draw.sample(list(options.items()), 4)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, range(24)))
    send(24)
    starting, serving = log.read_text().split(f" on {api.url}\n")
    assert "Compiling jit(" in starting  # Or the log could not show it later.
    usual = "tokens/s, running", "unknown and ignored"
    assert all(any(words in line for words in usual) for line in serving.splitlines())


def test_port_is_held_but_refuses_clients_until_it_listens():
    port = Port("127.0.0.1", 0)
    with port.socket:
        address = port.socket.getsockname()
        with pytest.raises(StartupError, match=f"port {address[1]}: Address already in use"):
            Port(*address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        port.listen()
        with socket.create_connection(address):
            port.socket.accept()[0].close()
    Port(*address).socket.close()  # The closed connection doesn't stand in the way of a restart.
