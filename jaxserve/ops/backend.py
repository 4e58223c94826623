"""Chooses, once, which implementation of each op an engine uses."""

import importlib
import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels
from jaxserve.errors import StartupError
from jaxserve.ops.checks.faults import Kernel, Needs, find_fault
from jaxserve.ops.checks.verdicts import Verdict, judge
from jaxserve.ops.interface import AttentionOps, ChoiceOps, DenseOps, RecurrenceOps
from jaxserve.ops.pallas import PallasAttention, PallasChoice, PallasDense, PallasRecurrence
from jaxserve.ops.xla import XlaAttention, XlaChoice, XlaDense, XlaRecurrence

logger = logging.getLogger(__name__)

_BFLOAT16, _FLOAT32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
_GPU_ITEMS_PER_PASS = 256
_ATTENTION_KERNELS: tuple[Kernel, ...] = "mosaic", "triton"  # The faster first.
TRITON_HELPERS: tuple[Kernel, ...] = "rope", "norm", "matmul", "sampling", "recurrence"
"""The kernels that serve beside either of those."""


@dataclass(frozen=True)
class Backend:
    attention: AttentionOps
    dense: DenseOps
    choice: ChoiceOps
    recurrence: RecurrenceOps
    dtype: np.dtype
    skips_padding: bool = False
    """Whether the rows that pad a batch to its bucket are free."""
    kv_dtype: np.dtype | None = None
    """If KV is quantised."""

    def __str__(self) -> str:
        names = self.attention.name, self.dense.name, self.choice.name
        is_fused = {
            "RoPE": getattr(self.attention, "fuses_rope", False),
            "norms": getattr(self.dense, "fuses_norm", False),
        }
        fused = " and ".join(name for name in is_fused if is_fused[name])
        return "{} attention, {} matmuls and {} sampling".format(*names) + (
            f", with fused {fused}" if fused else ""
        )

    @property
    def is_interpreted(self) -> bool:
        """Its programs may then call back into Python, and can't be stored."""
        return getattr(self.attention, "interpret", False)


def check_backend_settings(dtype: str, name: str) -> None:
    if dtype == "float32" and name not in ("auto", "xla"):
        raise StartupError(f"attention_backend {name!r} needs bfloat16; float32 runs on 'xla'")


def choose_backend(
    device: jax.Device,
    dtype: str,
    name: str,
    needs: Needs,
) -> Backend:
    """`dtype` and `name` are the settings. A backend that was named is never replaced."""
    check_backend_settings(dtype, name)
    # AMD's cards count as "gpu" too, and have a capability such as gfx942.
    is_nvidia = str(getattr(device, "compute_capability", ""))[:1].isdigit()
    choose = _choose_for_gpu if is_nvidia else _choose_for_other
    if device.platform == "cpu":
        choose = _choose_for_cpu
    backend = replace(choose(device, dtype, name, needs), kv_dtype=needs.kv_dtype)
    logger.info("Backend: %s, in %s on %s", backend, backend.dtype, device.device_kind)
    if needs.recurrences:
        logger.info("Recurrent layers: %s", backend.recurrence.name)
    if isinstance(attention := backend.attention, PallasAttention):
        for size in {layer.page.head_dim for layer in needs.layers}:
            if attention.kernel_for(size) != attention.name:
                logger.info("Heads of size %d take the %s kernel", size, attention.kernel_for(size))
    return backend


def gpu_backend(
    kernels: Collection[Kernel], dtype: np.dtype = _BFLOAT16, interpret: bool = False
) -> Backend:
    """Plain XLA does the work of any kernel that is left out."""
    attention: AttentionOps = XlaAttention(_GPU_ITEMS_PER_PASS)
    if "mosaic" in kernels:
        attention = PallasAttention("mosaic", interpret, fuses_rope="rope" in kernels)
    elif "triton" in kernels:
        attention = PallasAttention("triton", interpret, fuses_rope="rope" in kernels)
    dense = PallasDense(
        name="triton" if "matmul" in kernels else "xla",
        interpret=interpret,
        fuses_norm="norm" in kernels,
        multiplies="matmul" in kernels,
    )
    choice = PallasChoice(interpret=interpret) if "sampling" in kernels else XlaChoice()
    recurrence = (
        PallasRecurrence(interpret=interpret) if "recurrence" in kernels else XlaRecurrence()
    )
    return Backend(attention, dense, choice, recurrence, dtype)


def _choose_for_cpu(device: jax.Device, dtype: str, name: str, needs: Needs) -> Backend:
    if name in _ATTENTION_KERNELS:
        # Its interpreted warpgroups wait for each other on XLA's threads, and would deadlock.
        if name == "mosaic" and int(os.environ.get("PJRT_NPROC") or _xla_threads()) < 4:
            raise StartupError(
                "interpreting 'mosaic' on under 4 cores needs PJRT_NPROC=4 to be set"
            )
        logger.warning("There is no GPU, so the %s backend is interpreted, very slowly", name)
        kernel: Kernel = "mosaic" if name == "mosaic" else "triton"
        if fault := find_fault(kernel, needs, interpret=True):
            raise StartupError(f"attention_backend {name!r} {fault}")
        return gpu_backend([kernel, *_helpers(needs)], interpret=True)
    if name != "xla" and dtype != "float32":
        from jaxserve.ops import cpu

        try:
            kernels = cpu.load_kernels()
            attention = cpu.CpuAttention(kernels)
            for layer in needs.layers:
                cpu.check_page(layer.page)
            dense, choice = cpu.CpuDense(kernels), cpu.CpuChoice(kernels)
            return Backend(
                attention, dense, choice, cpu.CpuRecurrence(kernels), _BFLOAT16, skips_padding=True
            )
        except (cpu.BuildError, ValueError) as error:
            if name == "cpu":
                raise StartupError(f"attention_backend 'cpu' can't be used: {error}") from error
            logger.warning("Serving on plain XLA, which is slower: %s", error)
    # XLA's own bfloat16 is slower on a CPU than its float32.
    chosen_dtype = _BFLOAT16 if dtype == "bfloat16" else _FLOAT32
    return Backend(XlaAttention(), XlaDense(), XlaChoice(), XlaRecurrence(), chosen_dtype)


def _xla_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _choose_for_other(device: jax.Device, dtype: str, name: str, needs: Needs) -> Backend:
    if name not in ("auto", "xla"):
        raise StartupError(f"attention_backend {name!r} can't run on a {device.device_kind}")
    return gpu_backend(kernels=(), dtype=_FLOAT32 if dtype == "float32" else _BFLOAT16)


def _choose_for_gpu(device: jax.Device, dtype: str, name: str, needs: Needs) -> Backend:
    if name == "cpu":
        raise StartupError("attention_backend 'cpu' needs JAX on the CPU: set JAX_PLATFORMS=cpu")
    capability = float(getattr(device, "compute_capability", 0))
    is_float32 = dtype == "float32" or (dtype == name == "auto" and capability < 8)
    suits_card = {
        "mosaic": capability == 9 and pallas_kernels.mosaic_available(),
        "triton": capability >= 8,
    }
    candidates = [
        kernel
        for kernel in _ATTENTION_KERNELS
        if name == kernel or (name == "auto" and not is_float32 and suits_card[kernel])
    ]
    helpers = _helpers(needs) if name != "xla" and capability >= 8 else []
    if is_float32:
        helpers = [kernel for kernel in helpers if kernel == "sampling"]

    verdicts = judge(device, candidates[:1] + helpers, needs)
    if name in _ATTENTION_KERNELS:
        verdicts[candidates[0]] = _insist_on(candidates[0], verdicts[candidates[0]], device, needs)
    if len(candidates) > 1 and verdicts[candidates[0]].fault:
        verdicts |= judge(device, candidates[1:], needs)
    for kernel, verdict in verdicts.items():
        if verdict.fault:
            again = "" if verdict.is_clear else ". The next start tries it again"
            message = "THE %s KERNEL IS OFF, and a slower way serves: it %s%s"
            logger.error(message, kernel, verdict.fault, again)
    sound = [kernel for kernel, verdict in verdicts.items() if not verdict.fault]
    if "mosaic" in sound:
        # This tells XLA where Mosaic's runtime is. A stored program needs it, and traces nothing.
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    return gpu_backend(sound, _FLOAT32 if is_float32 else _BFLOAT16)


def _helpers(needs: Needs) -> list[Kernel]:
    is_useless = {
        "matmul": not needs.matmul_kernel,
        "rope": needs.kv_dtype is not None,
        "recurrence": not needs.recurrences,
    }
    return [kernel for kernel in TRITON_HELPERS if not is_useless.get(kernel)]


def _insist_on(kernel: Kernel, verdict: Verdict, device: jax.Device, needs: Needs) -> Verdict:
    """A card may admit no second process. A kernel that was named is then tried in this one."""
    if not verdict.was_tried:
        with jax.default_device(device):
            verdict = Verdict(find_fault(kernel, needs))
    if verdict.fault:
        raise StartupError(f"attention_backend {kernel!r} {verdict.fault}")
    return verdict
