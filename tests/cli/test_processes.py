"""Signals, forks and children."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.server.servers import ROOT, wait_until


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes)


def wait_for_the_end_of(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        wait_until(lambda: all(map(is_gone, processes)), 60)
    finally:
        for process in processes:
            if not is_gone(process):
                process.kill()


IN_A_GC_CALLBACK = """
import gc, signal, time
from jaxserve.cli.process import exit_on_signals

exit_on_signals()
gc.callbacks.append(lambda phase, details: gc.callbacks.clear() or signal.raise_signal(15))
gc.collect()
time.sleep(60)
"""


def test_a_signal_that_python_discards_still_ends_the_process():
    process = python(IN_A_GC_CALLBACK)
    assert (process.communicate()[1], process.returncode) == ("", 128 + signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_kernel_build_and_its_compilers(tiny_folder, tmp_path, number):
    (compiler := tmp_path / "compiler.sh").write_text(f"sleep 600 & touch {tmp_path}/begun; wait")
    environment = {"CXX": f"sh {compiler}", "JAXSERVE_CACHE_DIR": str(tmp_path)}
    script = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL);"  # Even under nohup.
    script += "from jaxserve.cli import main; main()"
    with python(script, "serve", tiny_folder, "--port", 0, **environment) as process:
        wait_until((tmp_path / "begun").exists)
        everyone = [own := psutil.Process(process.pid), *own.children(recursive=True)]
        process.send_signal(number)
        wait_for_the_end_of(everyone)
    assert process.returncode == 128 + number and len(everyone) > 2


ON_ANOTHER_THREAD = """
import os, signal, sys, threading, time
from jaxserve.cli.process import exit_on_signals
from jaxserve.ops.cpu.build import build_library

def take_a_signal():
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    signal.raise_signal(15)

exit_on_signals()
threading.Thread(target=take_a_signal).start()
build_library(portable=False)
"""


def test_a_signal_that_another_thread_takes_ends_the_build_too(tmp_path):
    (compiler := tmp_path / "compiler.sh").write_text(f"touch {tmp_path}/begun; exec sleep 90")
    environment = {"CXX": f"sh {compiler}", "JAXSERVE_CACHE_DIR": str(tmp_path)}
    with python(ON_ANOTHER_THREAD, tmp_path / "begun", **environment) as process:
        wait_for_the_end_of([psutil.Process(process.pid)])
    assert process.returncode == 128 + signal.SIGTERM


TRIAL = """
import sys, time
from pathlib import Path
from jaxserve.tuning.trial_server import trial_server

settings, deadline = {"max_num_batched_tokens": 1}, time.monotonic() + 600
with trial_server(sys.argv[1], settings, Path(sys.argv[2]), deadline):
    time.sleep(600)
"""


def test_a_trials_server_ends_with_its_parent(tiny_folder, tmp_path):
    with python(TRIAL, tiny_folder, tmp_path / "trial") as process:
        servers = wait_until(psutil.Process(process.pid).children)
        process.kill()
    wait_for_the_end_of(servers)


FORKING = """
import os, signal, sys
from jaxserve import LLM

with LLM(sys.argv[1], skip_tokenizer_init=True, dtype="float32", max_num_batched_tokens=1) as llm:
    if os.fork() == 0:
        signal.alarm(60)
        try:
            llm.generate([[7]], use_tqdm=False)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    print(len(llm.generate([[7]], use_tqdm=False)[0].outputs[0].token_ids))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_why_it_cannot_generate(tiny_folder, tmp_path):
    printed, errors = python(FORKING, tiny_folder, JAXSERVE_CACHE_DIR=str(tmp_path)).communicate()
    told, length = printed.splitlines()
    assert "forked" in told and "spawn" in told and length == "16"
    assert "Compiling " in errors  # The cache is new, and an LLM says what it waits for.
