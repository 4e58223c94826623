"""Runs each page's Python blocks in order, and the example, with a tiny model for the real one."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.reference import SMOLLM
from tests.server.servers import server_thread

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.fixture(scope="module")
def url(tiny_folder):
    with server_thread(tiny_folder, max_num_batched_tokens=8) as (_, api, _):
        yield api.url


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tiny_folder, url, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = {}
    for block in BLOCK.findall(page.read_text()):
        code = block.replace(SMOLLM, str(tiny_folder)).replace("http://127.0.0.1:8000", url)
        exec(compile(code, page, "exec"), names)


def test_the_grpo_example_runs(tiny_folder, tmp_path, monkeypatch, capsys):
    flags = f"grpo --model {tiny_folder} --steps 2 --plot {tmp_path / 'plot.png'}"
    monkeypatch.setattr(sys, "argv", flags.split())
    runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")
    assert "step 1: reward" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
