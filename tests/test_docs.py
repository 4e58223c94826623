"""Runs each page's Python blocks in order, and the example, with a tiny model for the real one."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.reference import SMOLLM
from tests.server.servers import server_thread
from tests.tiny_smolvlm import IMAGE, write_tiny_smolvlm

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text()) and page.name != "images.md"
]


@pytest.fixture(scope="module")
def url(tiny_folder):
    with server_thread(tiny_folder, max_num_batched_tokens=8) as (_, api, _):
        yield api.url


def run_page(page, model, folder, url):
    names = {}
    for block in BLOCK.findall(page.read_text()):
        code = block.replace(model, str(folder)).replace("http://127.0.0.1:8000", url)
        exec(compile(code, page, "exec"), names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tiny_folder, url, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    run_page(page, SMOLLM, tiny_folder, url)


def test_the_page_on_images_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (40, 30), "red").save("photo.jpg")
    folder, model = write_tiny_smolvlm(tmp_path / "model"), "HuggingFaceTB/SmolVLM-256M-Instruct"
    with server_thread(folder, max_num_batched_tokens=32) as (_, api, _):
        names = run_page(ROOT / "docs/images.md", model, folder, api.url)
    assert IMAGE in names["reply"].prompt_token_ids and IMAGE in names["same"].prompt_token_ids


def test_the_grpo_example_runs(tiny_folder, tmp_path, monkeypatch, capsys):
    flags = f"grpo --model {tiny_folder} --steps 2 --plot {tmp_path / 'plot.png'}"
    monkeypatch.setattr(sys, "argv", flags.split())
    runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")
    assert "step 1: reward" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
