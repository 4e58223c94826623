import io
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.reference import SMOLLM
from tests.server.servers import ROOT, server_process

SMALL = ["--dtype", "float32", "--max-num-batched-tokens", "1"]
GREEDY = ["--temperature", "0", "--max-tokens", "8"]


def serve_until(number, model, cache):
    """What a server answered, and how it ended when a signal came in the middle of a stream."""
    log, messages = cache / "log", [{"role": "system", "content": "Be brief"}]
    environment = {"JAXSERVE_CACHE_DIR": str(cache), "JAX_LOG_COMPILES": "1"}
    with server_process(log, model, *SMALL, **environment) as (process, api):
        text = api.complete("Once", max_tokens=8).choices[0].text
        for line in ("Hi", "Again"):
            messages.append({"role": "user", "content": line})
            reply = api.chat(messages, max_tokens=8).choices[0].message.content
            messages.append({"role": "assistant", "content": reply})
        stream = api.complete("Once", stream=True, max_tokens=400)
        process.send_signal(number)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.wait(60) == 0
    assert "Traceback" not in log.read_text()
    return SimpleNamespace(
        text=text,
        replies=[message["content"] for message in messages[2::2]],
        cache=cache,
        lowered=log.read_text().count("Compiling jit("),
        programs={path.name for path in (cache / "xla").rglob("*")},
    )


@pytest.fixture(scope="module")
def served(tiny_folder, tmp_path_factory):
    return serve_until(signal.SIGTERM, tiny_folder, tmp_path_factory.mktemp("cache"))


def test_server_drains_on_a_signal_and_restarts_from_its_cache(tiny_folder, served):
    assert any("forward" in name for name in served.programs)
    again = serve_until(signal.SIGINT, tiny_folder, served.cache)
    assert served.lowered > 5
    assert vars(again) == vars(served) | {"lowered": 0}


def test_generate_prints_only_the_text_and_needs_no_server_library(tiny_folder, served):
    script = (
        "import sys; sys.modules.update(fastapi=None, starlette=None, uvicorn=None);"
        "sys.modules.update(llguidance=None);"
        "from jaxserve.cli import main; assert 'pydantic' not in sys.modules; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "generate", tiny_folder, "Once", *GREEDY, *SMALL],
        cwd=ROOT,
        env=os.environ | {"JAXSERVE_CACHE_DIR": str(served.cache)},
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.decode() == served.text + "\n"


def test_a_whole_model_is_downloaded_by_name(tmp_path):
    question = "The capital of France is"
    result = subprocess.run(
        [sys.executable, "-m", "jaxserve", "generate", SMOLLM, question, *GREEDY],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(" Paris")
    (weights,) = tmp_path.glob("*/snapshots/*/*.safetensors")
    assert {path.suffix for path in weights.parent.iterdir()} == {".json", ".txt", ".safetensors"}


def test_chat_remembers_the_conversation(jaxserve, tiny_folder, served, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nAgain\n"))
    result = jaxserve("chat", tiny_folder, "--system-prompt", "Be brief", *GREEDY, *SMALL)
    assert result[:2] == (0, "\n".join(served.replies) + "\n")
