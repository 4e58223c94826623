"""Two real processes, which meet on loopback."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from jaxserve import LLM, LoRARequest
from tests.engine.helpers import completion, greedy, prompt
from tests.server.servers import ROOT, server_process, wait_until
from tests.tiny_adapters import write_adapter

SIZES = {"max_num_batched_tokens": 4, "max_num_seqs": 2, "num_gpu_blocks_override": 32}
BOUND = 60  # Seconds. It tells a hang from an exit, and is no measure of speed.


def rank_flags(folder, size=2, **settings):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = [f"--{name}={value}" for name, value in (SIZES | settings).items()]
    return [str(folder), *flags, f"-tp={size}", "--nnodes=2", f"--master-port={port}"]


@contextmanager
def rank(number, log, flags, **environment):
    command = [sys.executable, "-m", "jaxserve", "serve", f"--node-rank={number}", *flags]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def two_hosts(tmp_path, flags, **environment):
    with (
        rank(1, tmp_path / "1.log", flags, **environment) as follower,
        server_process(tmp_path / "0.log", *flags, **environment) as (leader, api),
    ):
        yield leader, follower, api


def test_two_hosts_give_one_devices_output_and_stop_together(tiny_folder, tmp_path):
    adapter, prompts = write_adapter(tmp_path / "a", "every"), [prompt(280, n) for n in (0, 1, 0)]
    params, request = greedy(max_tokens=8), LoRARequest("a", 1, adapter)
    with LLM(tiny_folder, enable_lora=True, dtype="float32", **SIZES) as llm:
        expected = [completion(llm, one, params).text for one in prompts]
        tuned = llm.generate("Hi", params, lora_request=request)[0].outputs[0].text
    flags = rank_flags(tiny_folder, 4, kv_offloading_size=0.01, lora_modules=f"a={adapter}")
    flags += "--enable-lora", "--headless", "--dtype=float32"
    with two_hosts(tmp_path, flags, JAX_NUM_CPU_DEVICES="2") as (leader, follower, api):
        replies = [api.complete(one["prompt_token_ids"], max_tokens=8) for one in prompts]
        assert [reply.choices[0].text for reply in replies] == expected
        assert api.metrics()["external_prefix_cache_hits_total"] > 0
        assert api.complete("Hi", max_tokens=8, model="a").choices[0].text == tuned
        assert api.complete("Hi", structured_outputs={"choice": ["yes"]}).choices[0].text == "yes"
        leader.terminate()
        assert (leader.wait(BOUND), follower.wait(BOUND)) == (0, 0)


# A host that is stopped leaves a collective hanging, as a dead one does between GPUs.
@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_when_a_host_dies_open_requests_get_errors_and_rank_0_exits(tiny_folder, tmp_path, fate):
    flags = rank_flags(tiny_folder, step_timeout=3, max_num_batched_tokens=2)
    with two_hosts(tmp_path, flags) as (leader, follower, api), ThreadPoolExecutor() as pool:
        long = {"max_tokens": 400, "ignore_eos": True, "n": 32, "temperature": 1}
        stream = api.complete("Hi", stream=True, **long)
        next(stream)
        whole = pool.submit(api.complete, "Hi", **long)
        wait_until(lambda: api.http.get("/load").json()["server_load"] == 2)
        follower.send_signal(fate)
        with pytest.raises(openai.APIError, match="the step loop"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="the step loop"):
            whole.result(BOUND)
        assert leader.wait(BOUND) != 0


@pytest.mark.slow
@pytest.mark.parametrize("dead", [0, 1])
def test_when_a_host_dies_while_idle_the_other_exits(tiny_folder, tmp_path, dead):
    flags = rank_flags(tiny_folder, step_timeout=3, max_num_batched_tokens=2)
    with two_hosts(tmp_path, flags) as ranks:
        ranks[dead].kill()
        assert ranks[1 - dead].wait(BOUND) != 0


def test_rank_0_can_be_stopped_while_it_waits_for_the_others(tiny_folder, tmp_path):
    flags, log = rank_flags(tiny_folder), tmp_path / "0.log"
    meeting = "127.0.0.1", int(flags[-1].partition("=")[2])

    def is_waiting():
        with socket.socket() as probe:
            return probe.connect_ex(meeting) == 0

    with rank(0, log, [*flags, "--port=0"]) as leader:
        wait_until(is_waiting)
        leader.terminate()
        assert leader.wait(BOUND) == -signal.SIGTERM


def test_hosts_that_differ_say_how(tiny_folder, tmp_path):
    flags, logs = rank_flags(tiny_folder), [tmp_path / "0.log", tmp_path / "1.log"]
    with (
        rank(0, logs[0], [*flags, "--port=0"]) as first,
        rank(1, logs[1], [*flags, "--seed=7"]) as second,
    ):
        assert (first.wait(300), second.wait(BOUND)) == (1, 1)
    for log in logs:
        assert "Error: the hosts differ in seed: rank 0 has None, and rank 1 7" in log.read_text()
