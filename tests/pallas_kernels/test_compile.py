"""Compile through ptxas, for cards that aren't here."""

import re
from functools import partial

import pytest
from jax import ShapeDtypeStruct

from benchmarks.gpu import deviceless
from benchmarks.gpu.deviceless import A100, B200, H100, L4, RTX_5090, compile_for
from pallas_kernels import (
    mosaic_attention,
    triton_add_norm,
    triton_attention,
    triton_cutoff,
    triton_rope_and_write,
    triton_summary,
)
from tests.deviceless import require_cuda_compiler
from tests.needs import slow
from tests.ops.backends import require_pallas
from tests.pallas_kernels.shapes import operand_shapes

pytestmark = [pytest.mark.pallas, pytest.mark.optimised]

CARDS = H100, A100, L4, B200, RTX_5090


@pytest.fixture(autouse=True)
def _compiler():
    require_cuda_compiler()


@pytest.fixture
def mosaic_log(monkeypatch, capfd):
    """Compiles the kernel, and gives its PTX and what ptxas said of it."""
    require_pallas("mosaic")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def mosaic_log(shapes, window):
        compile_for(H100, partial(mosaic_attention, scale=0.1, window=window), shapes)
        log = "".join(capfd.readouterr())
        assert "Performance Loss" not in log  # as when ptxas serializes the matrix instructions
        return log

    return mosaic_log


def spilled_bytes(log):
    spills = re.findall(r"properties for mosaic_attention_([a-z]+).*\n.* (\d+) bytes spill st", log)
    return {launch: int(size) for launch, size in spills}


@pytest.mark.parametrize(
    ("shapes", "window"),
    [(operand_shapes(), None), (operand_shapes(q_heads=9, kv_heads=3, head_dim=64, page=32), 512)],
    ids=["head 128", "head 64 with a window"],
)
def test_mosaic_compiles_without_spills(shapes, window, mosaic_log):
    assert spilled_bytes(mosaic_log(shapes, window)) == {"prefill": 0, "decode": 0, "merge": 0}


def test_mosaic_compiles_for_int8_pages(mosaic_log):
    log = mosaic_log(operand_shapes(dtype="int8"), None)
    spills = spilled_bytes(log)
    assert spills["prefill"] == spills["decode"] == 0
    # Scales must not take a tensor copy, whose alignment they lack.
    assert "cp.async.bulk.shared" in log
    # The registers that warpgroups trade must all be there at launch.
    registers = re.findall(r"attention_(prefill|decode).*\n.*\n.*Used (\d+) registers", log)
    assert dict(registers) == {"prefill": "128", "decode": "168"}


def test_mosaic_compiles_for_fp8_pages_at_head_size_256(mosaic_log):
    decodes = operand_shapes(tokens=8, head_dim=256, dtype="float8_e4m3fn")
    assert spilled_bytes(mosaic_log(decodes, 512))["decode"] < 512


@pytest.mark.parametrize(
    ("target", "dtype", "head_dim", "window"),
    [
        *((card, "bfloat16", 128, None) for card in CARDS),
        *(slow(card, "bfloat16", size, None) for card in CARDS for size in (64, 256)),
        (H100, "int8", 64, None),
        (A100, "float8_e4m3fn", 256, 512),
        slow(L4, "int8", 256, 512),
        slow(RTX_5090, "float8_e4m3fn", 256, 512),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_triton_compiles_with_no_copy_of_the_pages(target, dtype, head_dim, window):
    shapes = operand_shapes(head_dim=head_dim, dtype=dtype)
    compiled = compile_for(target, partial(triton_attention, scale=0.1, window=window), shapes)
    assert "triton_attention_merge" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < shapes.k_pages.size // 2


@pytest.mark.parametrize("target", CARDS, ids=lambda card: card.name)
def test_the_other_kernels_of_a_step_compile(target):
    def step(heads, pages, angles, stream, logits, per_row):
        counts = per_row.astype("int32")
        return (
            triton_rope_and_write(heads, heads, heads, angles, angles, pages, pages, counts),
            triton_add_norm(stream, stream, stream[0], epsilon=1e-5),
            triton_cutoff(logits, per_row, per_row, counts, per_row, counts[0]),
            triton_summary(logits, counts, per_row > 0, span=128),
        )

    wide = [ShapeDtypeStruct(shape, "bfloat16") for shape in ((8, 3, 256), (9, 16, 3, 256))]
    rest = [ShapeDtypeStruct(shape, "float32") for shape in ((8, 128), (8, 5376), (8, 50257), (8,))]
    text = compile_for(target, step, (*wide, *rest)).as_text()
    assert all(f"triton_{name}" in text for name in ("rope", "add_norm", "cutoff", "summary"))


@pytest.mark.parametrize(
    ("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)]
)
def test_a_missing_plugin_fails_only_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(deviceless, "_installed_version", lambda package: None)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="plugin") as raised:
        require_cuda_compiler()
    assert raised.type is outcome
