"""The start-up check, on a pretended card whose kernels are stand-ins."""

from contextlib import nullcontext
from types import SimpleNamespace

import jax
import pytest

import pallas_kernels
from jaxserve.ops import backend
from jaxserve.ops.interface import PageShape
from jaxserve.ops.pallas import PallasAttention, PallasChoice
from jaxserve.ops.xla import XlaAttention, XlaChoice


def sound(self, *args, **options):
    return XlaAttention().attend(*args, **options)


def wrong(self, *args, **options):
    return sound(self, *args, **options) * 0.9


def broken(self, *args, **options):
    raise RuntimeError("ptxas\nsaid no")


def ignores_the_cutoff(self, logits, temperature, cutoff, *rest):
    return XlaChoice().verify(logits, temperature, cutoff - 100, *rest)


def accepts_nothing(self, *args):
    tokens, accepted = XlaChoice().verify(*args)
    return tokens, 0 * accepted


def sound_verify(self, *args):
    return XlaChoice().verify(*args)


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(jax, "default_device", lambda device: nullcontext())
    monkeypatch.setattr(pallas_kernels, "mosaic_available", lambda: True)

    def choose(
        name="auto", dtype="auto", capability="9.0", op="attention", verify=sound_verify, **kernels
    ):
        def attend(self, *args, **options):
            return kernels.get(self.name, sound)(self, *args, **options)

        monkeypatch.setattr(PallasAttention, "attend", attend)
        monkeypatch.setattr(PallasChoice, "verify", verify)
        card = SimpleNamespace(platform="gpu", device_kind="card", compute_capability=capability)
        needs = backend.Needs(2, PageShape(16, 1, 64), matmul_kernel=op == "dense")
        return getattr(backend.choose_backend(card, dtype, name, needs), op).name

    return choose


def test_each_card_gets_its_kernel(choose, caplog):
    caplog.set_level("INFO", "jaxserve")
    assert [choose(capability=c) for c in ("9.0", "8.0", "7.5")] == ["mosaic", "triton", "xla"]
    assert choose(dtype="float32") == "xla"
    assert "Backend: mosaic attention, xla matmuls and triton sampling" in caplog.text


def test_a_faulty_kernel_is_replaced_loudly(choose, caplog):
    assert choose(mosaic=wrong, triton=broken) == "xla"
    assert [record.levelname for record in caplog.records] == ["ERROR", "ERROR"]
    assert "differs from the reference" in caplog.text
    assert "ptxas said no" in caplog.text


def test_a_named_kernel_is_never_replaced(choose):
    with pytest.raises(ValueError, match="'mosaic' differs"):
        choose("mosaic", mosaic=wrong)
    with pytest.raises(ValueError, match="needs bfloat16"):
        choose("triton", dtype="float32")


def test_the_verify_kernel_serves_from_ampere_on_unless_xla_is_named(choose):
    names = [choose(dtype="float32", capability=c, op="choice") for c in ("8.0", "7.5")]
    assert names == ["triton", "xla"]
    assert choose("xla", op="choice") == "xla"


@pytest.mark.parametrize(
    ("verify", "fault"),
    [(ignores_the_cutoff, "differs"), (accepts_nothing, "differs"), (broken, "ptxas said no")],
)
def test_a_faulty_verify_kernel_is_replaced_loudly(choose, caplog, verify, fault):
    assert choose(dtype="float32", op="choice", verify=verify) == "xla"
    (record,) = caplog.records
    assert record.levelname == "ERROR"
    assert "verify KERNEL IS OFF" in record.message and fault in record.message


def test_the_matmul_kernel_serves_unless_it_is_faulty(choose, monkeypatch, caplog):
    for error, name in ((0.01, "triton"), (1.0, "xla")):
        monkeypatch.setattr(backend, "dense_error", lambda ops, error=error: error)
        assert choose(op="dense") == name
    assert caplog.text.count("matmul KERNEL IS OFF") == 1
