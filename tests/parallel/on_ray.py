"""`test_replicas.py` runs these in a network namespace."""

import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.loopback import attempts_to_leave, require_loopback_alone
from jaxserve import LLM
from jaxserve.replicas.cluster import local_ray
from tests.engine.helpers import generate, greedy, prompt
from tests.server.servers import ROOT, Api, open_request, server_process, wait_until

require_loopback_alone()

SETTINGS = {"max_num_batched_tokens": 8, "max_num_seqs": 4}
BLOCKS = 80
FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()]
LONG = {"max_tokens": 400, "ignore_eos": True, "n": 16, "temperature": 1}


def by_engine(api, name):
    families = list(text_string_to_metric_families(api.http.get("/metrics").text))
    assert len(families) == len({family.name for family in families})
    samples = (s for family in families for s in family.samples if s.name == f"vllm:{name}")
    return {sample.labels["engine"]: sample.value for sample in samples}


def engines_of(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("Engine" in " ".join(child.cmdline()))
    return found


def is_idle(api):
    return not any(by_engine(api, "num_requests_running").values())


def a_prompt_held_by_each_replica(api):
    def counts():
        return by_engine(api, "prompt_tokens_total").items()

    held = {}
    for seed in range(2000, 2200):
        ids, before = prompt(64, seed)["prompt_token_ids"], counts()
        api.complete(ids, max_tokens=1)
        [(engine, _)] = wait_until(lambda before=before: counts() - before)
        held[engine] = ids
        if len(held) == 2:
            return list(held.values())
    pytest.fail("one replica got every new prefix")


class TestALocalRay:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tiny_folder, tmp_path_factory):
        flags = *FLAGS, f"--num-gpu-blocks-override={BLOCKS}", "-dp", 2, "--api-key", "none"
        log = tmp_path_factory.mktemp("log") / "log"
        with server_process(log, tiny_folder, *flags) as (process, api):
            yield process, api
            started = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            assert process.wait(120) == 0
            assert psutil.wait_procs(started, 60)[1] == []
        assert attempts_to_leave() == 0

    def test_it_answers_as_one_engine_does(self, served, tiny_folder):
        _, api = served
        with LLM(tiny_folder, **SETTINGS) as llm:
            expected = generate(llm, "Hi", greedy(max_tokens=20))[0].outputs[0].text
        assert api.complete("Hi", max_tokens=20).choices[0].text == expected
        chunks = [c.choices[0].text for c in api.complete("Hi", stream=True, max_tokens=20)]
        assert "".join(chunks) == expected and len(chunks) > 1
        assert api.chat(max_tokens=2).usage.completion_tokens == 2
        for body, status in (
            ("{", 400),
            ("[]", 400),
            ("[" * 500, 400),
            ({"model": "x", "prompt": "\ud800"}, 404),
        ):
            assert api.post("completions", body).json()["error"]["code"] == status
        assert api.http.get("/nowhere").status_code == 404

    def test_the_key_guards_all_but_health_and_metrics(self, served):
        with httpx.Client(base_url=served[1].url, trust_env=False) as stranger:
            paths = "/v1/models", "/load", "/health", "/metrics"
            assert [stranger.get(path).status_code for path in paths] == [401, 401, 200, 200]
            assert stranger.post("/v1/completions", json={"prompt": "Hi"}).status_code == 401

    def test_everything_listens_on_loopback(self, served):
        family = [parent := psutil.Process(served[0].pid), *parent.children(recursive=True)]
        listening = [c for p in family for c in p.net_connections("tcp") if c.status == "LISTEN"]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} <= {"127.0.0.1", "::1"}
        assert len(listening) > 3

    @pytest.mark.parametrize("stream", [True, False])
    def test_hanging_up_cancels(self, served, stream):
        _, api = served
        before = sum(by_engine(api, "generation_tokens_total").values())
        with open_request(api, stream=stream, **LONG | {"n": 64}):
            wait_until(lambda: not is_idle(api))
        wait_until(lambda: is_idle(api) and api.http.get("/load").json()["server_load"] == 0)
        assert sum(by_engine(api, "generation_tokens_total").values()) - before < 64 * 400 / 2

    def test_two_replicas_keep_the_hit_rate_of_one_engine_with_both_pools(
        self, served, tiny_folder
    ):
        _, api = served
        rng, prefixes = random.Random(0), [prompt(128, n)["prompt_token_ids"] for n in range(12)]
        prompts = [rng.choice(prefixes) + prompt(8, 99 + n)["prompt_token_ids"] for n in range(96)]
        with LLM(tiny_folder, num_gpu_blocks_override=2 * BLOCKS, **SETTINGS) as llm:
            alone = [
                generate(llm, {"prompt_token_ids": p}, greedy(max_tokens=1))[0] for p in prompts
            ]
        usages = [api.complete(one, max_tokens=1).usage for one in prompts]
        hits = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
        assert hits >= 0.9 * sum(output.num_cached_tokens for output in alone) > 0
        assert min(by_engine(api, "prefix_cache_hits_total").values()) > hits / 5

    def test_an_overloaded_replica_shares_its_prefix(self, served):
        _, api = served
        streams, same = [], prompt(64, 1000)["prompt_token_ids"]
        for count in range(1, 9):
            streams.append(api.complete(same, stream=True, **LONG))
            if count == 3:
                next(streams[0])
                assert min(by_engine(api, "num_requests_running").values()) == 0
        wait_until(lambda: all(by_engine(api, "num_requests_running").values()), 30)
        for stream in streams:
            stream.close()
        wait_until(lambda: is_idle(api))

    def test_a_killed_replica_fails_its_own_requests_and_comes_back(self, served):
        process, api = served

        def ask(ids, stream):
            try:
                reply = api.complete(ids, stream=stream, **LONG)
                choices = [c for part in (reply if stream else [reply]) for c in part.choices]
                return stream, str([c.finish_reason for c in choices if c.finish_reason])
            except openai.APIError as error:
                return stream, error.body["message"]

        def each_has_two_requests():
            running, waiting = (by_engine(api, f"num_requests_{s}") for s in ("running", "waiting"))
            return all(running[engine] + waiting[engine] > LONG["n"] for engine in running)

        prompts = a_prompt_held_by_each_replica(api)
        with ThreadPoolExecutor(4) as pool:
            asked = [pool.submit(ask, ids, stream) for ids in prompts for stream in (False, True)]
            wait_until(each_has_two_requests, 60)
            engines_of(process)[0].kill()
            endings = {future.result() for future in asked}
        lost = "the replica that had this request stopped: send it again"
        whole = str(["length"] * LONG["n"])
        assert endings == {(stream, end) for stream in (False, True) for end in (lost, whole)}
        assert api.http.get("/health").status_code == 200
        assert all(api.complete(f"Hi {n}", max_tokens=1).choices for n in range(4))
        wait_until(lambda: by_engine(api, "num_requests_running").keys() == {"0", "1"})


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "give a MODEL"),
        ({"model": "m", "nope": 1}, "unrecognized arguments: --nope"),
        ({"model": "m", "max-num-queued-reqs": "x"}, "--max-num-queued-reqs"),
        ({"model": "m", "help": True}, "unrecognized arguments: --help"),
        ({"model": "m", "port": 1}, "http_options"),
        ({"model": "m", "api-key": 83}, "put quotes"),
        ({"model": "m", "api-key": None}, "can't be empty"),
    ],
)
def test_a_mistake_in_a_config_files_args_is_named(args, cause, monkeypatch):
    from jaxserve.deploy import application

    monkeypatch.setattr("jaxserve.cli.engine_flags.set_up_jax", lambda config: None)
    with pytest.raises(Exception, match=cause):
        application(args)


def test_the_application_builds_with_no_cluster(monkeypatch):
    import ray

    from jaxserve.deploy import application

    monkeypatch.setattr("jaxserve.cli.engine_flags.set_up_jax", lambda config: None)
    monkeypatch.delenv("JAX_PLATFORMS")
    engines, _ = application({"model": "m", "tensor-parallel-size": 2})._bound_deployment.init_args
    assert engines._bound_deployment.ray_actor_options["num_gpus"] == 2
    assert not ray.is_initialized()


def test_the_ingress_refuses_new_weights_with_no_cluster(monkeypatch):
    from fastapi.testclient import TestClient

    from jaxserve.replicas import ingress
    from jaxserve.server.options import ServerOptions

    monkeypatch.setattr(ingress, "keep_to_loopback", lambda: None)
    app = ingress.Ingress(None, ServerOptions(has_dev_routes=True)).__serve_build_asgi_app__()
    reply = TestClient(app).post("/collective_rpc", json={"method": "reload_weights"})
    assert reply.status_code == 501 and "not on replicas" in reply.text


def answers(url):
    with suppress(openai.APIError):
        return Api(url)


def test_a_cluster_takes_the_command_and_a_config_file_that_scales(tiny_folder, tmp_path):
    config = yaml.safe_load((ROOT / "examples/serve.yaml").read_text())
    config["http_options"]["host"], (application,) = "127.0.0.1", config["applications"]
    application["args"] = SETTINGS | {"model": str(tiny_folder), "served-model-name": "scaled"}
    (engine,) = [entry for entry in application["deployments"] if entry["name"] == "Engine"]
    engine["ray_actor_options"]["num_gpus"] = 0
    engine["autoscaling_config"] |= {"min_replicas": 1, "max_replicas": 2, "upscale_delay_s": 0}
    engine["autoscaling_config"] |= {
        "target_ongoing_requests": 1,
        "look_back_period_s": 2,
        "metrics_interval_s": 1,
    }
    (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    with local_ray():
        import ray
        from ray import serve

        address = ray.get_runtime_context().gcs_address
        flags = *FLAGS, "--ray-address", address, "--port", 8000
        too_small = *flags, "--max-model-len=512", "--num-gpu-blocks-override=1"
        with (
            pytest.raises(AssertionError, match="\nError: max_model_len is 512, but the KV pool"),
            server_process(tmp_path / "log", tiny_folder, *too_small),
        ):
            pass
        with server_process(tmp_path / "log", tiny_folder, *flags) as (process, api):
            assert api.complete("Hi", max_tokens=2).usage.completion_tokens == 2
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0 and not serve.status().applications

        command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run"]
        subprocess.run(
            [*command, "--address", address, "--non-blocking", file], check=True, cwd=ROOT
        )
        api = wait_until(lambda: answers("http://127.0.0.1:8000"))
        assert (api.name, len(by_engine(api, "num_requests_running"))) == ("scaled", 1)
        streams = [api.complete("Hi", stream=True, **LONG | {"n": 128}) for _ in range(4)]
        wait_until(lambda: len(by_engine(api, "num_requests_running")) == 2)
        for stream in streams:
            stream.close()
    assert attempts_to_leave() == 0
