"""The logs, the spans and the dashboard's series, on a server behind a prefix."""

import json
import logging
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.servers import ROOT, open_request, server_thread, wait_until
from tests.server.test_lora import SIZES
from tests.tiny_adapters import write_adapter

FORGED = "a\n12:00:00 INFO Forged \x1b[2J\u2028"
TRACE, PARENT = "12" * 16, "34" * 8
DASHBOARD = [
    *(f"{name}_bucket" for name in ("request_prompt_tokens", "request_generation_tokens")),
    *(f"request_{part}_time_seconds_sum" for part in ("queue", "prefill", "decode")),
    *("e2e_request_latency_seconds_bucket", "time_to_first_token_seconds_bucket"),
    *("inter_token_latency_seconds_bucket", "request_time_per_output_token_seconds_bucket"),
    *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"),
    "request_max_num_generation_tokens_sum",
]


@pytest.fixture(scope="module")
def collector():
    """Its URL, and the spans that it has been sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    spans.extend(resource.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.fixture(scope="module")
def serving(tiny_folder, tmp_path_factory, collector):
    adapter = str(write_adapter(tmp_path_factory.mktemp("adapter"), "every"))
    options = {"lora_modules": (("first", adapter), ("second", adapter)), "api_keys": ("key",)}
    options |= {"logs_requests": True, "logs_access": True, "unlogged_paths": ("/metrics",)}
    options |= {"root_path": "/llm", "otlp_traces_endpoint": collector[0]}
    compact = {"structured_outputs_config": {"disable_any_whitespace": True}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        patch.setenv("no_proxy", "127.0.0.1")
        with server_thread(tiny_folder, options, **SIZES, **compact) as (parts, api, _):
            yield parts, api


@pytest.fixture
def api(serving):
    return serving[1]


@pytest.fixture
def logged(caplog):
    """Waits for the line of a kind that has these fields, and gives all its fields."""
    caplog.set_level(logging.INFO, "jaxserve")

    def find(kind, **fields):
        lines = (json.loads(m.removeprefix(kind)) for m in caplog.messages if m.startswith(kind))
        return next((line for line in lines if fields.items() <= line.items()), None)

    return lambda kind, **fields: wait_until(lambda: find(kind, **fields), seconds=60)


def span_of(collector, request_id):
    def find():
        for span in collector[1]:
            values = {
                a.key.removeprefix("gen_ai."): a.value.ListFields()[0][1] for a in span.attributes
            }
            if values["request.id"] == request_id:
                return span, values

    return wait_until(find, seconds=60)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_told_by_its_numbers_and_never_its_text(
    api, logged, caplog, collector, stream
):
    name = f"{FORGED} {stream}"
    body = {"prompt": "secret words", "stop": ["secret"], "cache_salt": "secret", "n": 2}
    body |= {"max_tokens": 3, "ignore_eos": True, "top_p": 0.5, "request_id": name, "seed": 2**63}
    assert api.post("completions", body | {"stream": stream, "model": "first"}).status_code == 200
    length = api.http.post("/tokenize", json={"prompt": "secret words"}).json()["count"]
    logged("Received", id=name, model="first", prompt_tokens=length, top_p=0.5, num_stop=1)
    end = logged("Finished", id=name, finish_reasons=["length"], completion_tokens=6)
    assert 0 < end["time_to_first_token"] <= end["e2e"]
    assert logged("HTTP", path="/v1/completions", method="POST", status=200)["bytes"] > 0
    assert all(re.fullmatch("[ -~]*", line) and "secret" not in line for line in caplog.messages)

    span, values = span_of(collector, name)
    assert (span.name, span.parent_span_id) == ("llm_request", b"") and "secret" not in str(span)
    assert (values["usage.prompt_tokens"], values["usage.completion_tokens"]) == (length, 6)
    assert values["request.seed"] == str(2**63)
    assert (values["request.top_p"], values["latency.e2e"]) == (0.5, end["e2e"])


def test_a_span_joins_its_callers_trace(api, collector):
    for name, header in (("joined", f"00-{TRACE}-{PARENT}-01"), ("alone", "00-nonsense")):
        body = {"prompt": "a", "max_tokens": 1, "request_id": name, "stream": True}
        api.http.post("/v1/completions", json=body, headers={"traceparent": header})
    joined, alone = span_of(collector, "joined")[0], span_of(collector, "alone")[0]
    assert (joined.trace_id.hex(), joined.parent_span_id.hex()) == (TRACE, PARENT)
    assert alone.trace_id.hex() != TRACE and not alone.parent_span_id


def test_spans_go_by_grpc_unless_told_otherwise():
    """In a process of its own, since gRPC's threads don't suit the tests that fork."""
    command = [sys.executable, "-m", "tests.server.grpc_collector"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert printed.stdout.split() == ["jaxserve", "llm_request"], printed.stderr


def test_the_access_log_has_refusals_but_no_query_and_no_forged_line(api, logged, caplog):
    assert api.http.get("/llm/metrics").status_code == 200
    httpx.get(f"{api.url}/a%0AForged%1B?key=secret", trust_env=False)
    logged("HTTP", path="/a\nForged\x1b", status=401, client="127.0.0.1")
    ours = [record.message for record in caplog.records if record.name.startswith("jaxserve")]
    assert not any(word in line for line in ours for word in ("\n", "secret", "/metrics"))


def test_the_prefix_is_optional_and_opens_no_route(api):
    with httpx.Client(base_url=api.url, trust_env=False) as stranger:
        for prefix in ("", "/llm"):
            assert stranger.get(f"{prefix}/health").status_code == 200
            assert stranger.get(f"{prefix}/v1/models").status_code == 401
            assert api.http.get(f"{prefix}/v1/models").status_code == 200
    assert api.http.get("/llmhealth").status_code == 404
    assert "/llm/openapi.json" in api.http.get("/docs").text


def test_the_dashboards_series_are_there_and_the_longest_sample_counts_once(api):
    before = api.metrics()
    assert set(DASHBOARD) <= {name.partition(":")[0] for name in before}
    fields = {"temperature": 1, "seed": 0, "allowed_token_ids": [5, 6, 7], "stop_token_ids": [5]}
    reply = api.complete("a", n=4, max_tokens=20, return_token_ids=True, **fields)
    lengths, after = [len(choice.token_ids) for choice in reply.choices], api.metrics()
    names = [f"request_max_num_generation_tokens_{part}" for part in ("sum", "count")]
    assert [after[name] - before[name] for name in names] == [max(lengths), 1]
    assert len(set(lengths)) > 1


def test_adapters_in_use_are_named_and_a_client_that_leaves_is_logged(serving, logged, monkeypatch):
    parts, api = serving

    def adapters():
        families = text_string_to_metric_families(api.http.get("/metrics").text)
        [[sample]] = (f.samples for f in families if f.name == "vllm:lora_requests_info")
        return [sample.labels[f"{state}_lora_adapters"] for state in ("running", "waiting")]

    # Steps stop once a request runs, so none can end by itself.
    engine = parts.core.engine
    monkeypatch.setattr(
        engine, "step", lambda step=engine.step: [] if engine.scheduler.running else step()
    )
    with open_request(api, "key", model="first", request_id="left"):
        wait_until(lambda: adapters() == ["first", ""], seconds=60)
        with open_request(api, "key", model="second"):
            wait_until(lambda: adapters() == ["first", "second"], seconds=60)
    wait_until(lambda: adapters() == ["", ""], seconds=60)
    logged("Finished", id="left", finish_reasons=["abort"])


def test_the_servers_setting_makes_json_compact(api, serving):
    [newline] = serving[0].inputs.encode("\n", add_special_tokens=False)
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    fields = {"max_tokens": 12, "logit_bias": {str(newline): 100}}
    assert (
        api.complete("a", structured_outputs={"json": schema}, **fields).choices[0].text == "[1, 1]"
    )
    own = {"json": schema, "whitespace_pattern": "\n"}
    assert "\n" in api.complete("a", structured_outputs=own, **fields).choices[0].text


def test_nothing_is_logged_unless_asked_for(tiny, caplog):
    caplog.set_level(logging.INFO, "jaxserve")
    tiny.complete("a", max_tokens=1)
    assert not [line for line in caplog.messages if line.startswith(("Received", "HTTP {"))]
