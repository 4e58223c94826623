"""Chooses, once, which implementation of each op an engine uses."""

import logging
import os
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels
from jaxserve.errors import StartupError
from jaxserve.ops.attention_case import AttentionCase
from jaxserve.ops.choice_case import ChoiceCase
from jaxserve.ops.dense_case import dense_error
from jaxserve.ops.interface import AttentionOps, ChoiceOps, DenseOps, PageShape
from jaxserve.ops.pallas import PallasAttention, PallasChoice, PallasDense
from jaxserve.ops.xla import XlaAttention, XlaChoice, XlaDense

logger = logging.getLogger(__name__)

_BFLOAT16, _FLOAT32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
_CHECK_TOLERANCE = 0.05  # Rounding to bfloat16 gives about 0.01; a wrong key gives about 1.
_GPU_ITEMS_PER_PASS = 256


@dataclass(frozen=True)
class Backend:
    attention: AttentionOps
    dense: DenseOps
    choice: ChoiceOps
    dtype: np.dtype
    skips_padding: bool = False
    """Whether the rows that pad a batch to its bucket are free."""
    kv_dtype: np.dtype | None = None
    """If KV is quantised."""

    @property
    def is_interpreted(self) -> bool:
        """Its programs may then call back into Python, and can't be stored."""
        return getattr(self.attention, "interpret", False)


class Needs(NamedTuple):
    """What a model asks of the kernels."""

    num_heads: int
    page: PageShape
    window: int | None = None
    kv_dtype: np.dtype | None = None
    matmul_kernel: bool = False
    """For int8 weights or experts."""


def choose_backend(
    device: jax.Device,
    dtype: str,
    name: str,
    needs: Needs,
) -> Backend:
    """`dtype` and `name` are the settings. A backend that was named is never replaced."""
    if dtype == "float32" and name not in ("auto", "xla"):
        raise StartupError(f"attention_backend {name!r} needs bfloat16; float32 runs on 'xla'")
    choose = _choose_for_cpu if device.platform == "cpu" else _choose_for_gpu
    backend = replace(choose(device, dtype, name, needs), kv_dtype=needs.kv_dtype)
    logger.info(
        "Backend: %s attention, %s matmuls and %s sampling, in %s on %s",
        backend.attention.name,
        backend.dense.name,
        backend.choice.name,
        backend.dtype,
        device.device_kind,
    )
    return backend


def gpu_backend(attention: AttentionOps, choice: ChoiceOps, dtype: np.dtype = _BFLOAT16) -> Backend:
    return Backend(attention, XlaDense(float32_products=False), choice, dtype)


def _choose_for_cpu(device: jax.Device, dtype: str, name: str, needs: Needs) -> Backend:
    if name in ("mosaic", "triton"):
        # Its interpreted warpgroups wait for each other on XLA's threads, and would deadlock.
        if name == "mosaic" and int(os.environ.get("PJRT_NPROC") or _usable_cores()) < 4:
            raise StartupError(
                "interpreting 'mosaic' on under 4 cores needs PJRT_NPROC=4 to be set"
            )
        logger.warning("There is no GPU, so the %s kernel is interpreted, very slowly", name)
        kernel = PallasAttention("mosaic" if name == "mosaic" else "triton", interpret=True)
        attention = _first_sound([kernel], device, needs, may_fall_back=False)
        return Backend(attention, XlaDense(), PallasChoice(interpret=True), _BFLOAT16)
    if name != "xla" and dtype != "float32":
        from jaxserve.ops import cpu

        try:
            kernels = cpu.load_kernels()
            attention = cpu.CpuAttention(kernels)
            # This checks the page's shape.
            jax.eval_shape(lambda: attention.allocate(1, needs.page, _BFLOAT16))
            dense, choice = cpu.CpuDense(kernels), cpu.CpuChoice(kernels)
            return Backend(attention, dense, choice, _BFLOAT16, skips_padding=True)
        except (cpu.BuildError, ValueError) as error:
            if name == "cpu":
                raise StartupError(f"attention_backend 'cpu' can't be used: {error}") from error
            logger.warning("Serving on plain XLA, which is slower: %s", error)
    # XLA's own bfloat16 is slower on a CPU than its float32.
    chosen_dtype = _BFLOAT16 if dtype == "bfloat16" else _FLOAT32
    return Backend(XlaAttention(), XlaDense(), XlaChoice(), chosen_dtype)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _choose_for_gpu(device: jax.Device, dtype: str, name: str, needs: Needs) -> Backend:
    if name == "cpu":
        raise StartupError("attention_backend 'cpu' needs JAX on the CPU: set JAX_PLATFORMS=cpu")
    capability = float(getattr(device, "compute_capability", 0))
    choice = _sound_choice(device) if name != "xla" and capability >= 8 else XlaChoice()
    if dtype == "float32" or (dtype == name == "auto" and capability < 8):
        return gpu_backend(XlaAttention(_GPU_ITEMS_PER_PASS), choice, _FLOAT32)
    suits_card = {
        "mosaic": capability == 9 and pallas_kernels.mosaic_available(),
        "triton": capability >= 8,
    }
    kernels = [
        kernel
        for kernel in (PallasAttention("mosaic"), PallasAttention("triton"))
        if name == kernel.name or (name == "auto" and suits_card[kernel.name])
    ]
    attention = _first_sound(kernels, device, needs, may_fall_back=name == "auto")
    backend = gpu_backend(attention, choice)
    if needs.matmul_kernel and name != "xla" and capability >= 8:
        return replace(backend, dense=_sound_dense(device) or backend.dense)
    return backend


def _sound_dense(device: jax.Device) -> DenseOps | None:
    with jax.default_device(device):
        try:
            if (error := dense_error(kernel := PallasDense())) <= _CHECK_TOLERANCE:
                return kernel
            fault = f"differs from the reference by {error:.3g}"
        except Exception as failure:
            fault = _describe(failure)
    logger.error("THE matmul KERNEL IS OFF, and plain XLA multiplies: it %s", fault)
    return None


def _sound_choice(device: jax.Device) -> ChoiceOps:
    kernel = PallasChoice()
    with jax.default_device(device):
        # Large enough that a row is several pieces, and a piece several steps.
        case = ChoiceCase.random(live=120, vocab_size=9001, padding=8)
        try:
            if not (wrong := case.wrong_rows(kernel)):
                return kernel
            fault = f"differs from the reference in {wrong} rows"
        except Exception as failure:
            fault = _describe(failure)
    logger.error("THE verify KERNEL IS OFF, and plain XLA samples: it %s", fault)
    return XlaChoice()


def _first_sound(
    kernels: list[PallasAttention],
    device: jax.Device,
    needs: Needs,
    may_fall_back: bool,
) -> AttentionOps:
    for kernel in kernels:
        with jax.default_device(device):
            fault = _find_fault(kernel, needs)
        if fault is None:
            return kernel
        if not may_fall_back:
            raise StartupError(f"attention_backend {kernel.name!r} {fault}")
        logger.error("THE %s KERNEL IS OFF, and a slower one serves: it %s", kernel.name, fault)
    return XlaAttention(_GPU_ITEMS_PER_PASS)


def _find_fault(kernel: AttentionOps, needs: Needs) -> str | None:
    """Decodes alone, then mixed with prefills: a kernel may tile the two differently."""
    # The interpreter is slow, and would only repeat the tests.
    is_interpreted = getattr(kernel, "interpret", False)
    cases = [([1], [3])] if is_interpreted else [([1, 1], [1500, 3]), ([1, 150, 9], [77, 300, 9])]
    for lengths, window in product(cases, {None, needs.window}):
        case = AttentionCase.random(*lengths, needs.num_heads, needs.page, stored_as=needs.kv_dtype)
        try:
            error = np.abs(case.run(kernel, window) - case.expected(window)).max()
        except Exception as failure:  # Lowering, ptxas and the driver each raise their own.
            return _describe(failure)
        if not error <= _CHECK_TOLERANCE:
            return f"differs from the reference by {error:.3g}"
    return None


def _describe(failure: Exception) -> str:
    return f"failed to compile or run: {' '.join(str(failure).split())[:500]}"
