"""Paged attention, matmuls and token choice for NVIDIA GPUs, in Pallas. See docs/gpu-kernels.md."""

from pallas_kernels.attention import (
    mosaic_attention,
    mosaic_available,
    triton_attention,
    triton_available,
)
from pallas_kernels.matmul import triton_expert_matmul, triton_matmul
from pallas_kernels.tuning import (
    MosaicTuning,
    Tiling,
    TritonTuning,
    default_mosaic_tuning,
    mosaic_candidates,
    triton_candidates,
)
from pallas_kernels.verify import triton_verify

__all__ = [
    "MosaicTuning",
    "Tiling",
    "TritonTuning",
    "default_mosaic_tuning",
    "mosaic_attention",
    "mosaic_available",
    "mosaic_candidates",
    "triton_attention",
    "triton_available",
    "triton_candidates",
    "triton_expert_matmul",
    "triton_matmul",
    "triton_verify",
]
