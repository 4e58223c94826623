"""Builds each backend by name, so that one suite tests them all."""

import pytest

from jaxserve.ops.xla import XlaAttention, XlaChoice, XlaDense, XlaRecurrence
from tests.needs import give_up

HOST_BACKENDS = ["xla", "cpu", "portable"]
PALLAS_BACKENDS = [pytest.param(name, marks=pytest.mark.pallas) for name in ("triton", "mosaic")]
DENSE_BACKENDS = CHOICE_BACKENDS = [
    *HOST_BACKENDS,
    pytest.param("triton", marks=pytest.mark.pallas),
]


def cpu_kernels(name="cpu"):
    from jaxserve.ops import cpu

    try:
        return cpu.load_kernels(portable=name == "portable")
    except cpu.BuildError as error:
        give_up(str(error))


def require_pallas(name):
    import pallas_kernels

    if name == "mosaic" and not pallas_kernels.mosaic_available():
        pytest.skip("the Mosaic kernel needs jax 0.11.2")


def attention_backend(name):
    if name == "xla":
        return XlaAttention()
    if name in ("triton", "mosaic"):
        from jaxserve.ops.pallas import PallasAttention

        require_pallas(name)
        return PallasAttention(name, interpret=True)
    from jaxserve.ops import cpu

    return cpu.CpuAttention(cpu_kernels(name))


def dense_backend(name):
    if name == "xla":
        return XlaDense()
    if name == "triton":
        from jaxserve.ops.pallas import PallasDense

        return PallasDense(interpret=True)
    from jaxserve.ops import cpu

    return cpu.CpuDense(cpu_kernels(name))


def recurrence_backend(name):
    if name == "xla":
        return XlaRecurrence()
    if name == "triton":
        from jaxserve.ops.pallas import PallasRecurrence

        return PallasRecurrence(interpret=True)
    from jaxserve.ops import cpu

    return cpu.CpuRecurrence(cpu_kernels(name))


def choice_backend(name):
    if name == "xla":
        return XlaChoice()
    if name == "triton":
        from jaxserve.ops.pallas import PallasChoice

        return PallasChoice(interpret=True)
    from jaxserve.ops import cpu

    return cpu.CpuChoice(cpu_kernels(name))
