"""Real servers on loopback, and ways to talk to them."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.config import EngineConfig
from jaxserve.engine.client import EngineClient
from jaxserve.engine.core import EngineCore
from jaxserve.engine.startup import start_engine
from jaxserve.server.http_server import HttpServer
from jaxserve.server.monitor import Monitor
from jaxserve.server.options import ServerOptions
from jaxserve.server.port import Port
from jaxserve.server.served_model import ServedModel

ROOT = Path(__file__).parents[2]
HI = [{"role": "user", "content": "Hi"}]
FRANCE = "The capital of France is"
FRANCE_IDS = [504, 3575, 282, 4649, 314]


def force(token_id):
    return {"logit_bias": {str(token_id): 100}}


CAT = force(2644)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    value = json.loads(text, parse_constant=refuse)
    json.dumps(value, ensure_ascii=False).encode()  # Fails on a lone surrogate.
    return value


class Api:
    """`complete` and `chat` go through the openai client, and are greedy unless told otherwise."""

    def __init__(self, url, key="none"):
        self.url, self.key = url, key
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.name = self.openai.models.list().data[0].id

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(
            base_url=self.url,
            api_key=self.key,
            max_retries=0,
            timeout=120,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def complete(self, prompt, stream=False, **fields):
        return self.openai.completions.create(
            model=self.name, prompt=prompt, stream=stream, extra_body={"temperature": 0} | fields
        )

    def chat(self, messages=HI, stream=False, **fields):
        return self.openai.chat.completions.create(
            model=self.name,
            messages=messages,
            stream=stream,
            extra_body={"temperature": 0} | fields,
        )

    def post(self, route, body):
        """Sends NaN and lone surrogates too, which the clients won't."""
        content = body if isinstance(body, str | bytes) else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        return self.http.post(f"/v1/{route}", content=content, headers=headers)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = {}
        for sample in (sample for family in families for sample in family.samples):
            labels = dict(sample.labels)
            assert (labels.pop("model_name"), labels.pop("engine")) == (self.name, "0")
            values[":".join([sample.name.removeprefix("vllm:"), *labels.values()])] = sample.value
        return values


@contextmanager
def server_process(log, *arguments, script=None, **environment):
    """Yields the process of `jaxserve serve`, and its API, once it is ready."""
    program = ["-c", script] if script else ["-m", "jaxserve"]
    command = [sys.executable, *program, "serve", "--port", "0", *map(str, arguments)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=output, stderr=output
        )

    def announcement():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving .* on (http://\S+)\n", log.read_text())

    try:
        yield process, Api(wait_until(announcement)[1])
    finally:
        process.kill()
        process.wait()


@contextmanager
def server_thread(folder, options=None, **settings):
    """Yields a server's core and inputs, its API and the server. It compiles on demand."""
    config, options = EngineConfig(model=str(folder), **settings), ServerOptions(**options or {})
    core = EngineCore(started := start_engine(config, favours_latency=True))
    for name, path in options.lora_modules:
        core.adapters.load(name, path)
    monitor = Monitor(core.loop, options, config.block_size)
    model = ServedModel(options, EngineClient(started.inputs, core.connect))
    server, port = HttpServer(model), Port("127.0.0.1", 0)
    port.listen()
    thread = threading.Thread(target=server.run, args=([port.socket],))
    thread.start()
    try:
        parts = SimpleNamespace(core=core, loop=core.loop, inputs=started.inputs)
        yield parts, Api(port.url(), *options.api_keys[:1]), server
    finally:
        server.should_exit = True
        thread.join()
        core.close(timeout=5)
        monitor.close()


@contextmanager
def open_request(api, key="none", **body):
    """Yields the connection of a chat request, and hangs up at the end."""
    content = json.dumps({"messages": HI, "ignore_eos": True} | body)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    head += f"\r\nAuthorization: Bearer {key}"
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
        yield connection
