"""The start-up check, on a pretended card whose kernels are stand-ins."""

from contextlib import nullcontext
from types import SimpleNamespace

import jax
import pytest

import pallas_kernels
from jaxserve.ops import backend
from jaxserve.ops.interface import PageShape
from jaxserve.ops.pallas import PallasAttention
from jaxserve.ops.xla import XlaAttention


def sound(self, *args, **options):
    return XlaAttention().attend(*args, **options)


def wrong(self, *args, **options):
    return sound(self, *args, **options) * 0.9


def broken(self, *args, **options):
    raise RuntimeError("ptxas\nsaid no")


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(jax, "default_device", lambda device: nullcontext())
    monkeypatch.setattr(pallas_kernels, "mosaic_available", lambda: True)

    def choose(name="auto", dtype="auto", capability="9.0", **kernels):
        def attend(self, *args, **options):
            return kernels.get(self.name, sound)(self, *args, **options)

        monkeypatch.setattr(PallasAttention, "attend", attend)
        card = SimpleNamespace(platform="gpu", device_kind="card", compute_capability=capability)
        return backend.choose_backend(card, dtype, name, 2, PageShape(16, 1, 64)).attention.name

    return choose


def test_each_card_gets_its_kernel(choose, caplog):
    caplog.set_level("INFO", "jaxserve")
    assert [choose(capability=c) for c in ("9.0", "8.0", "7.5")] == ["mosaic", "triton", "xla"]
    assert choose(dtype="float32") == "xla"
    assert "Backend: mosaic attention" in caplog.text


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
