import dataclasses
import os
import re
import socket

import jax
import pytest

from jaxserve.cli.process import set_up_jax
from jaxserve.config import EngineConfig
from jaxserve.server.options import ServerOptions
from tests.server.servers import ROOT


def test_defaults_are_the_engines_on_loopback(served):
    assert served("") == (EngineConfig(model="name"), ServerOptions(host="127.0.0.1", port=8000))


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--max-model-len 1k", {"max_model_len": 1000}),
        ("--max_model_len=1K", {"max_model_len": 1024}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len -1", {"max_model_len": -1}),
        ("--kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2**31}),
        ("--gpu-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--no-async-scheduling --async-scheduling", {"async_scheduling": True}),
        ("--dtype float32 --tokenizer my_1k", {"dtype": "float32", "tokenizer": "my_1k"}),
    ],
)
def test_flags_are_read_as_vllm_reads_them(served, flags, settings):
    assert served(flags)[0] == EngineConfig(model="name", **settings)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate ./no/such/model Hi", "./no/such/model"),
        ("generate {} Hi --temperature -1", "temperature"),
        ("chat {} --max-tokens 0", "max_tokens"),
        ("serve {} --dtype float8", "dtype must be one of auto, bfloat16, float32"),
        ("serve {} --max-model-len 1.5", "max_model_len"),
        ("serve {} --gpu-memory-utilization most", "gpu_memory_utilization"),
        ("serve {} --port 70000", "port"),
        ("generate {} Hi --kv-cache-memory-bytes 999T --dtype float32", "too little memory"),
    ],
)
def test_mistake_gets_one_line(jaxserve, tiny_folder, arguments, cause):
    status, output, errors = jaxserve(*arguments.format(tiny_folder).split())
    [line] = errors.splitlines()
    assert (status, output) == (1, "")
    assert line.startswith("Error: ") and cause in line


def test_taken_port_is_found_before_the_model_is_read(jaxserve):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = jaxserve("serve", "./no/such/model", "--port", port)
    assert result == (
        1,
        "",
        f"Error: can't listen on 127.0.0.1 port {port}: Address already in use\n",
    )


def test_failed_allocation_gets_one_line(jaxserve, tiny_folder, monkeypatch):
    def start_engine(*arguments, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room for 9 GiB\nmany\nlines")

    monkeypatch.setattr("jaxserve.engine.base_llm.start_engine", start_engine)
    status, _, errors = jaxserve("generate", str(tiny_folder), "Hi")
    assert (status, errors.count("\n")) == (1, 1)
    assert "out of memory" in errors and "9 GiB" in errors


@pytest.mark.parametrize(
    ("users", "utilization", "fraction"),
    [
        ({}, 0.9, "0.92"),
        ({}, 0.98, "0.99"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3", "_JAXSERVE_MEM_FRACTION": "0.3"}, 0.9, "0.92"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}, 0.9, "0.3"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.3", "JAX_COMPILATION_CACHE_DIR": "theirs"}, 0.9, None),
    ],
)
def test_users_jax_variables_win(monkeypatch, users, utilization, fraction):
    changed = {}
    monkeypatch.setattr(os, "environ", users | {"JAXSERVE_CACHE_DIR": "ours"})
    monkeypatch.setattr(jax.config, "update", changed.__setitem__)
    set_up_jax(EngineConfig(model="name", gpu_memory_utilization=utilization))
    assert os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") == fraction
    cache = None if "JAX_COMPILATION_CACHE_DIR" in users else "ours/xla"
    assert changed.get("jax_compilation_cache_dir") == cache


def test_docs_list_every_setting_with_its_default_and_help():
    text = (ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `--(?:\[no-\])?([a-z-]+)` \| (.*?) \| (.*) \|$", text, re.MULTILINE)
    _, *settings = dataclasses.fields(EngineConfig)
    assert [row[0] for row in rows] == [field.name.replace("_", "-") for field in settings]
    for (_, default, meaning), field in zip(rows, settings, strict=True):
        assert default == f"`{field.default}`" or (field.default is None and "`" not in default)
        assert meaning.replace("`", "").startswith(field.metadata["help"])
