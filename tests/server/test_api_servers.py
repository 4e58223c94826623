"""`jaxserve serve` as its processes: one core, and several API servers."""

import os
import signal
from contextlib import ExitStack, contextmanager

import httpx
import openai
import psutil
import pytest

from tests.cli.test_processes import wait_for_the_end_of
from tests.needs import slow
from tests.server.servers import Api, force, server_process, wait_until
from tests.tiny_adapters import write_adapter

# A request that opens with token 5 stays open, and gets nowhere.
SCRIPT = """
import time
from jaxserve.cli import main
from jaxserve.engine.engine import Engine
from jaxserve.engine.core import EngineCore
from jaxserve.runner import Runner
from jaxserve.server import serve

def step(self, step=Engine.step):
    is_held = any(sequence.token_ids[0] == 5 for sequence in self._completions)
    return time.sleep(0.01) or [] if is_held else step(self)

def answer(self, call, answer=EngineCore.answer):
    if getattr(call, "name", None) == "break the channel":
        raise MemoryError
    return answer(self, call)

Engine.step, EngineCore.answer, Runner.warm_up = step, answer, lambda self: None
serve._EXITING_SECONDS = 1
main()
"""
FLAGS = "--api-server-count 2 --max-num-seqs 2 --max-num-batched-tokens 8 --max-num-queued-reqs 0"


@contextmanager
def two_servers(folder, tmp_path, *flags):
    """Yields the core's process, the API servers' processes, and a client that stays with each."""
    arguments = tmp_path / "log", folder, *FLAGS.split(), *flags
    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with server_process(*arguments, script=SCRIPT, **environment) as (process, api):
        children = psutil.Process(process.pid).children()
        wait_until(lambda: all(child.status() == psutil.STATUS_SLEEPING for child in children))
        yield process, children, [Pinned(api.url, children, child) for child in children]
    wait_for_the_end_of(children)


def freeze(process):
    """Its threads run on until one of them has taken the signal."""
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


class Pinned:
    """Each of its requests goes to one API server, since the others are stopped as it connects."""

    def __init__(self, url, children, chosen):
        self._url, self._others = url, [child for child in children if child != chosen]

    def __call__(self, use):
        with ExitStack() as stopped:
            for other in self._others:
                freeze(other)
                stopped.callback(other.resume)
            return use(Api(self._url))


@pytest.fixture(scope="module")
def pair(tiny_folder, tmp_path_factory):
    with two_servers(tiny_folder, tmp_path_factory.mktemp("pair"), "--enable-lora") as servers:
        yield servers


def test_api_servers_load_no_jax(pair):
    process, children, _ = pair

    def has_jax(pid):
        return any("jaxlib" in region.path for region in psutil.Process(pid).memory_maps())

    assert [has_jax(each.pid) for each in (process, *children)] == [True, False, False]


def test_each_tells_of_what_all_have_served(pair):
    _, _, (first, second) = pair
    before = first(Api.metrics)["generation_tokens_total"]
    first(lambda api: api.complete([7], max_tokens=3, **force(8)))
    second(lambda api: api.complete([7], max_tokens=4, **force(8)))
    totals = [on(Api.metrics)["generation_tokens_total"] for on in (first, second)]
    assert totals == [before + 7] * 2


def test_limits_hold_over_all(pair):
    _, _, (first, second) = pair
    stream = first(lambda api: api.complete([5], stream=True, n=2))
    assert second(lambda api: api.http.get("/load").json()) == {"server_load": 1}
    assert second(lambda api: api.post("completions", {"prompt": [7]})).status_code == 503
    assert first(Api.metrics)["admission_rejections_total"] == 1
    stream.close()
    wait_until(lambda: second(lambda api: api.http.get("/load").json()) == {"server_load": 0})


def test_an_adapter_that_one_loads_is_served_by_all(pair, tmp_path):
    _, _, (first, second) = pair
    body = {"prompt": [7, 8, 9], "temperature": 0, "max_tokens": 2, "logprobs": 0}

    def ask(**fields):
        return second(lambda api: api.post("completions", body | fields))

    adapter = {"lora_name": "a", "lora_path": str(write_adapter(tmp_path, "every"))}
    first(lambda api: api.post("load_lora_adapter", adapter)).raise_for_status()
    assert second(lambda api: api.post("load_lora_adapter", adapter)).status_code == 400
    plain, adapted = (ask(**fields).json()["choices"][0] for fields in ({}, {"model": "a"}))
    assert plain["logprobs"]["token_logprobs"] != adapted["logprobs"]["token_logprobs"]
    first(lambda api: api.post("unload_lora_adapter", adapter)).raise_for_status()
    assert ask(model="a").status_code == 404


def test_a_grammar_crosses_to_the_core(pair):
    _, _, (first, _) = pair
    reply = first(lambda api: api.complete([7], structured_outputs={"choice": ["abc"]}))
    assert reply.choices[0].text == "abc"


@pytest.mark.parametrize("victim", ["core", slow("api server")])
def test_if_one_process_dies_requests_are_told_and_all_exit(tiny_folder, tmp_path, victim):
    with two_servers(tiny_folder, tmp_path) as (process, children, (first, _)):
        api, stream = first(lambda api: (api, api.complete([5], stream=True)))
        os.kill(process.pid if victim == "core" else children[1].pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match=r"process (has )?ended"):
            list(stream)
        wait_for_the_end_of(children)
        assert process.wait(60) == (-signal.SIGKILL if victim == "core" else 1)
        with pytest.raises(httpx.TransportError):
            api.http.get("/health")


@pytest.mark.slow
def test_a_broken_channel_is_a_failure(tiny_folder, tmp_path):
    with two_servers(tiny_folder, tmp_path) as (process, _, (first, _)):
        body = {"prompt": [7], "model": "break the channel"}
        assert first(lambda api: api.post("completions", body)).status_code == 503
        assert process.wait(60) == 1


@pytest.mark.slow
def test_a_frozen_core_is_not_healthy(pair):
    process, _, (first, _) = pair
    core, api = psutil.Process(process.pid), first(lambda api: api)
    freeze(core)
    try:
        assert api.http.get("/health", timeout=60).status_code == 503
    finally:
        core.resume()
    assert api.http.get("/health").status_code == 200


@pytest.mark.slow
def test_only_a_second_ctrl_c_ends_the_wait_and_a_stuck_server_is_killed(tiny_folder, tmp_path):
    flags = "--shutdown-timeout", "1000"
    with two_servers(tiny_folder, tmp_path, *flags) as (process, (serving, stuck), (first, _)):
        stream = first(lambda api: api.complete([5], stream=True))
        freeze(stuck)
        for each in (process, serving):  # As a supervisor does.
            each.send_signal(signal.SIGINT)
            with pytest.raises(psutil.TimeoutExpired):
                serving.wait(1)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        assert process.wait(60) == 0
