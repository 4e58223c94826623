import io
import os
import signal
import subprocess
import sys

import pytest

from jaxserve import LLM, SamplingParams
from tests.server.servers import ROOT, server_process

SMALL = ["--dtype", "float32", "--max-num-batched-tokens", "1", "--max-num-seqs", "1"]
GREEDY = ["--temperature", "0", "--max-tokens", "8"]


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, dtype="float32", max_num_batched_tokens=1, max_num_seqs=1) as llm:
        yield llm


def greedy(method, prompt):
    [output] = method(prompt, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    return output.outputs[0].text


def test_generate_prints_only_the_text_and_needs_no_server_library(folder, llm, tmp_path):
    # Recent releases of typer use Pydantic themselves, but only once a command runs.
    script = (
        "import sys; sys.modules.update(fastapi=None, starlette=None, uvicorn=None);"
        "from jaxserve.cli import main; assert 'pydantic' not in sys.modules; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "generate", folder, "Once", *GREEDY, *SMALL],
        cwd=ROOT,
        env=os.environ | {"JAXSERVE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.decode() == greedy(llm.generate, "Once") + "\n"


def test_chat_remembers_the_conversation(jaxserve, folder, llm, monkeypatch):
    messages, expected = [{"role": "system", "content": "Be brief"}], ""
    for line in ("Hi", "Again"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": greedy(llm.chat, messages)})
        expected += messages[-1]["content"] + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nAgain\n"))
    status, output, _ = jaxserve("chat", folder, "--system-prompt", "Be brief", *GREEDY, *SMALL)
    assert (status, output) == (0, expected)


def test_server_drains_on_a_signal_and_restarts_from_its_cache(folder, tmp_path):
    log, cached = tmp_path / "log", []
    for number in (signal.SIGTERM, signal.SIGINT):
        with server_process(log, folder, *SMALL, JAXSERVE_CACHE_DIR=str(tmp_path)) as (
            process,
            api,
        ):
            stream = api.complete("Once", stream=True, max_tokens=400)
            process.send_signal(number)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert process.wait(60) == 0
        assert "Traceback" not in log.read_text()
        cached.append({path.name for path in (tmp_path / "xla").iterdir()})
    assert any("forward" in name for name in cached[0])
    assert cached[1] == cached[0]
