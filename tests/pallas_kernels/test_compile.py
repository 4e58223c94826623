"""Compile through ptxas, for cards that aren't here."""

import re
from functools import partial

import pytest

from pallas_kernels import mosaic_attention, triton_attention
from tests import deviceless
from tests.deviceless import A100, H100, compile_for
from tests.ops.backends import require_pallas
from tests.pallas_kernels.shapes import operand_shapes

pytestmark = pytest.mark.pallas


@pytest.fixture(autouse=True)
def _compiler():
    deviceless.require_cuda_compiler()


@pytest.mark.parametrize(
    ("shapes", "window"),
    [(operand_shapes(), None), (operand_shapes(q_heads=9, kv_heads=3, head_dim=64, page=32), 512)],
    ids=["head 128", "head 64 with a window"],
)
def test_mosaic_compiles_without_spills(shapes, window, monkeypatch, capfd):
    require_pallas("mosaic")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compile_for(H100, partial(mosaic_attention, scale=0.1, window=window), shapes)
    log = "".join(capfd.readouterr())
    spills = re.findall(r"properties for mosaic_attention_([a-z]+).*\n.* (\d+) bytes spill st", log)
    assert dict(spills) == {"prefill": "0", "decode": "0", "merge": "0"}
    assert "Performance Loss" not in log  # as when ptxas serializes the matrix instructions


@pytest.mark.parametrize("target", [H100, A100], ids=["H100", "A100"])
def test_triton_compiles(target):
    compiled = compile_for(target, partial(triton_attention, scale=0.1), operand_shapes())
    assert "triton" in compiled.as_text()


@pytest.mark.parametrize(
    ("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)]
)
def test_a_missing_plugin_fails_only_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(deviceless, "_installed_version", lambda package: None)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="plugin") as raised:
        deviceless.require_cuda_compiler()
    assert raised.type is outcome
