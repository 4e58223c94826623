"""Every op as a C++ vector kernel, for bfloat16 models on the CPU. See docs/cpu-kernels.md."""

from jaxserve.ops.cpu.attention import CpuAttention, check_page
from jaxserve.ops.cpu.build import BuildError
from jaxserve.ops.cpu.choice import CpuChoice
from jaxserve.ops.cpu.dense import CpuDense
from jaxserve.ops.cpu.library import load_kernels
from jaxserve.ops.cpu.recurrence import CpuRecurrence

__all__ = [
    "BuildError",
    "CpuAttention",
    "CpuChoice",
    "CpuDense",
    "CpuRecurrence",
    "check_page",
    "load_kernels",
]
