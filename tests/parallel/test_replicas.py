"""Ray runs only in a network that has loopback and nothing else."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.needs import give_up
from tests.server.servers import ROOT

UNSHARE = ["unshare", "--map-root-user", "--net"]
# The first request to a local Ray, and what needs no cluster.
QUICK = "answers_as_one_engine or the_key_guards or listens_on_loopback or mistake or no_cluster"


def run_on_ray(selection):
    if not find_spec("ray"):
        give_up("the ray extra is not installed")
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        give_up("this machine allows no network namespace")
    tests = ["tests/parallel/on_ray.py", "-k", selection]
    command = [*UNSHARE, sys.executable, "-m", "pytest", "-q", *tests]
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    run = subprocess.run(command, cwd=ROOT, env=own, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_replicas_serve():
    run_on_ray(QUICK)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_replicas_share_the_load_recover_and_scale():
    run_on_ray(f"not ({QUICK})")


@pytest.mark.parametrize(
    ("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)]
)
def test_a_machine_without_namespaces_fails_only_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(shutil, "which", lambda command: None)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        run_on_ray(QUICK)
    assert raised.type is outcome
