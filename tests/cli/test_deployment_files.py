"""What can be held of the Dockerfile and the Kubernetes example with no container."""

import re
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def test_the_image_copies_what_exists_and_installs_extras_that_do():
    copied = {w for line in re.findall(r"^COPY (.*) ", DOCKERFILE, re.M) for w in line.split()}
    allowed = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert copied == allowed and all((ROOT / name).exists() for name in copied)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"ARG EXTRAS=(.*)", DOCKERFILE)[1].split(",")
    assert set(extras) <= set(project["optional-dependencies"])


def test_the_pod_agrees_with_its_flags_and_its_image(served):
    _, deployment, _ = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    _, options = served(" ".join(container["args"][2:]))
    assert (options.host, options.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + options.drain_timeout + 10
    volume = container["volumeMounts"][0]["mountPath"]
    assert all(f"{name}={volume}/" in DOCKERFILE for name in ("HF_HOME", "JAXSERVE_CACHE_DIR"))
