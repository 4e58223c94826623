"""Ray runs only in a network that has loopback and nothing else."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.server.servers import ROOT

UNSHARE = ["unshare", "--map-root-user", "--net"]


@pytest.mark.timeout(1200)
def test_on_a_real_ray():
    if not find_spec("ray"):
        pytest.skip("the ray extra is not installed")
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this machine allows no network namespace")
    command = [*UNSHARE, sys.executable, "-m", "pytest", "-q", "tests/parallel/on_ray.py"]
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    run = subprocess.run(command, cwd=ROOT, env=own, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
