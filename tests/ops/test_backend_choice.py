"""The start-up check, on a pretended card. Its child process is real, and its kernels stand-ins."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import pallas_kernels
from jaxserve.ops import backend
from jaxserve.ops.checks import faults, verdicts
from jaxserve.ops.checks.faults import AttentionNeeds, Needs, find_fault
from jaxserve.ops.checks.verdicts import Verdict
from jaxserve.ops.cuda_driver import CardMemory
from jaxserve.ops.interface import PageShape
from jaxserve.ops.pallas import PallasAttention, PallasChoice
from jaxserve.ops.xla import XlaAttention, XlaChoice
from jaxserve.ops.xla.attention import XlaPages

ROOT = Path(__file__).parents[2]
NEEDS = Needs((AttentionNeeds(2, PageShape(16, 1, 64)),))
EVERY_KERNEL = "mosaic attention, xla matmuls and triton sampling, with fused RoPE and norms"


def card(capability="9.0", kind="cpu"):
    return SimpleNamespace(
        platform="gpu",
        device_kind=kind,
        compute_capability=capability,
        local_hardware_id=0,
        client=SimpleNamespace(platform_version="cuda 13"),
    )


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jax, "default_device", lambda device: nullcontext())
    monkeypatch.setattr(pallas_kernels, "mosaic_available", lambda: True)


@pytest.fixture
def choose(monkeypatch):
    """With no child: the named kernels have those faults."""

    def choose(name="auto", dtype="auto", capability="9.0", needs=NEEDS, **found):
        def judge(device, kernels, needs):
            return {kernel: Verdict(found.get(kernel)) for kernel in kernels}

        monkeypatch.setattr(backend, "judge", judge)
        return str(backend.choose_backend(card(capability), dtype, name, needs))

    return choose


def test_each_card_gets_its_kernels(choose, caplog):
    caplog.set_level("INFO", "jaxserve")
    assert choose() == EVERY_KERNEL and f"Backend: {EVERY_KERNEL}, in bfloat16" in caplog.text
    assert choose(capability="8.9") == EVERY_KERNEL.replace("mosaic", "triton")
    assert choose(dtype="float32") == "xla attention, xla matmuls and triton sampling"
    assert (
        choose(capability="7.5") == choose("xla") == "xla attention, xla matmuls and xla sampling"
    )
    assert "triton matmuls" in choose(needs=NEEDS._replace(matmul_kernel=True))


@pytest.mark.parametrize(
    ("kernel", "before", "after"),
    [
        ("mosaic", "mosaic", "triton"),
        ("sampling", "triton sampling", "xla sampling"),
        ("matmul", "triton matmuls", "xla matmuls"),
        ("rope", "RoPE and ", ""),
        ("norm", " and norms", ""),
    ],
)
def test_a_faulty_kernel_alone_is_replaced_loudly(choose, caplog, kernel, before, after):
    needs = NEEDS._replace(matmul_kernel=True)
    assert choose(needs=needs, **{kernel: "broke"}) == choose(needs=needs).replace(before, after)
    (record,) = caplog.records
    assert record.levelname == "ERROR" and f"{kernel} KERNEL IS OFF" in record.message
    assert record.message.endswith("it broke")


def test_xla_attends_when_both_kernels_fail(choose):
    assert choose(mosaic="broke", triton="broke").startswith("xla attention")


def test_a_named_kernel_is_never_replaced(choose):
    with pytest.raises(ValueError, match="'mosaic' differs"):
        choose("mosaic", mosaic="differs")
    with pytest.raises(ValueError, match="needs bfloat16"):
        choose("triton", dtype="float32")


def sound(self, queries, kv, *rest, **options):
    pages = XlaPages(kv, PageShape(*kv.keys.shape[1:]))
    return XlaAttention().attend(queries, pages, *rest, **options)


def broken(self, *args, **options):
    raise RuntimeError("ptxas\nsaid no")


@pytest.mark.parametrize(
    ("attend", "fault"),
    [
        (sound, "None"),
        (lambda *args, **options: 0.9 * sound(*args, **options), "differs from the reference"),
        (lambda *args, **options: float("nan") * sound(*args, **options), "by nan"),
        (broken, "RuntimeError: ptxas said no"),
    ],
)
def test_a_fault_in_attention_is_found(monkeypatch, attend, fault):
    monkeypatch.setattr(PallasAttention, "attend", attend)
    assert fault in str(find_fault("triton", NEEDS))


def ignores_the_cutoff(logits, temperature, cutoff, *rest):
    return XlaChoice().verify(logits, temperature, cutoff - 100, *rest)


def accepts_nothing(*args):
    tokens, accepted = XlaChoice().verify(*args)
    return tokens, 0 * accepted


@pytest.mark.parametrize("verify", [XlaChoice().verify, ignores_the_cutoff, accepts_nothing])
def test_a_fault_in_verifying_is_found(monkeypatch, verify):
    stand_in = SimpleNamespace(
        verify=verify, cutoff=XlaChoice().cutoff, summarize=XlaChoice().summarize
    )
    monkeypatch.setattr(faults, PallasChoice.__name__, lambda interpret: stand_in)
    fault = find_fault("sampling", NEEDS)
    assert "differs" in fault if verify in (ignores_the_cutoff, accepts_nothing) else fault is None


@pytest.fixture
def with_child(monkeypatch, tmp_path):
    """Each named kernel runs that line of Python. Also gives the kernels that were tried."""
    tried = tmp_path / "tried"

    def with_child(device=None, **lines):
        tried.write_text("")
        script = f"""
import ctypes, os, resource, signal, time
from jaxserve.ops.checks import child, faults
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def find_fault(kernel, needs):
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    with open({str(tried)!r}, "a") as file:
        print(kernel, file=file)
    return eval({json.dumps(lines)}.get(kernel, "None"))

faults.find_fault = find_fault
child.main()
"""
        monkeypatch.setattr(verdicts, "_CHILD", script)
        chosen = backend.choose_backend(device or card(), "auto", "auto", NEEDS)
        return str(chosen), tried.read_text().split()

    return with_child


def test_an_abort_or_a_wild_address_costs_that_kernel_and_is_remembered(with_child, caplog):
    lines = {
        "mosaic": "print('bad swizzle', flush=True) or os.abort()",
        "norm": "ctypes.string_at(8)",
    }
    serving = "triton attention, xla matmuls and triton sampling, with fused RoPE"
    assert with_child(**lines) == (serving, ["mosaic", "rope", "norm", "sampling", "triton"])
    aborted, faulted = (record.message for record in caplog.records)
    assert "mosaic KERNEL IS OFF" in aborted and "signal 6" in aborted and "bad swizzle" in aborted
    assert "norm KERNEL IS OFF" in faulted and "signal 11" in faulted
    assert with_child() == (serving, [])
    assert "bad swizzle (to try it again, delete" in caplog.text


@pytest.mark.parametrize(
    ("line", "free", "cause"),
    [
        ("signal.getitimer(0)[0] and signal.alarm(1) and time.sleep(99)", 9, "not done after"),
        ("'failed: RESOURCE_EXHAUSTED: 64 MiB'", 9, "RESOURCE_EXHAUSTED"),
        ("print('CUDA_ERROR_OUT_OF_MEMORY', flush=True) or os.abort()", 9, "signal 6"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 9, "signal 9"),
        ("'failed: no BLAS support for stream'", 1, "no BLAS"),
    ],
)
def test_a_timeout_or_a_lack_of_memory_is_not_remembered(
    with_child, caplog, monkeypatch, tmp_path, line, free, cause
):
    monkeypatch.setattr(verdicts, "card_memory", lambda _: CardMemory(80 * 2**30, free * 2**30))
    assert "xla sampling" in with_child(sampling=line)[0]
    assert cause in caplog.text and "The next start tries it again" in caplog.text
    remembered = {file.name.partition("-")[0] for file in (tmp_path / "verdicts").iterdir()}
    assert remembered == {"mosaic", "rope", "norm"}


def test_a_child_that_cannot_reach_the_card_decides_nothing(
    with_child, caplog, monkeypatch, tmp_path
):
    unreachable = card(capability="8.0", kind="NVIDIA A100")
    assert with_child(unreachable) == ("xla attention, xla matmuls and xla sampling", [])
    assert "JAX found cpu, and not NVIDIA A100" in caplog.text
    assert not (tmp_path / "verdicts").exists()
    monkeypatch.setattr(PallasAttention, "attend", sound)
    assert backend.choose_backend(unreachable, "auto", "triton", NEEDS).attention.name == "triton"


def test_a_tpu_gets_bfloat16_on_xla():
    tpu = SimpleNamespace(platform="tpu", device_kind="TPU v5e")
    chosen = backend.choose_backend(tpu, "auto", "auto", NEEDS)
    assert (str(chosen), chosen.dtype) == (
        "xla attention, xla matmuls and xla sampling",
        "bfloat16",
    )


CHOOSING_MOSAIC = """
import sys, jax
from jaxserve.compilation.fingerprint import fingerprint
from tests.ops.test_backend_choice import NEEDS, Verdict, backend, card, pallas_kernels

pallas_kernels.mosaic_available = lambda: True
backend.judge = lambda device, kernels, needs: dict.fromkeys(kernels, Verdict(None))
before = fingerprint(jax.devices()[0])
assert "jax.experimental.mosaic.gpu" not in sys.modules
backend.choose_backend(card(), "auto", "auto", NEEDS)
assert "jax.experimental.mosaic.gpu" in sys.modules
assert fingerprint(jax.devices()[0]) == before
"""


def test_mosaic_is_imported_before_a_stored_program_needs_it_and_changes_no_key():
    clean = {name: value for name, value in os.environ.items() if "MOSAIC" not in name}
    subprocess.run([sys.executable, "-c", CHOOSING_MOSAIC], env=clean, cwd=ROOT, check=True)
