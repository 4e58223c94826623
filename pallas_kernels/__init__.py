"""The kernels of a language model's step for NVIDIA GPUs, in Pallas. See docs/gpu-kernels.md."""

from pallas_kernels.attention import (
    mosaic_attention,
    mosaic_available,
    triton_attention,
    triton_available,
)
from pallas_kernels.codes import Groups
from pallas_kernels.fused import triton_add_norm, triton_rope_and_write
from pallas_kernels.matmul import triton_expert_matmul, triton_matmul
from pallas_kernels.problem import HEAD_DIMS, MOSAIC_MAX_HEAD_DIM
from pallas_kernels.recurrence import triton_recurrence
from pallas_kernels.sampling import triton_cutoff, triton_summary, triton_verify
from pallas_kernels.tuning import (
    MosaicTuning,
    Tiling,
    TritonTuning,
    default_mosaic_tuning,
    default_triton_tuning,
    mosaic_candidates,
    triton_candidates,
)

__all__ = [
    "HEAD_DIMS",
    "MOSAIC_MAX_HEAD_DIM",
    "Groups",
    "MosaicTuning",
    "Tiling",
    "TritonTuning",
    "default_mosaic_tuning",
    "default_triton_tuning",
    "mosaic_attention",
    "mosaic_available",
    "mosaic_candidates",
    "triton_add_norm",
    "triton_attention",
    "triton_available",
    "triton_candidates",
    "triton_cutoff",
    "triton_expert_matmul",
    "triton_matmul",
    "triton_recurrence",
    "triton_rope_and_write",
    "triton_summary",
    "triton_verify",
]
