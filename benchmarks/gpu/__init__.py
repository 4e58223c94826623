"""Checks and timings for a machine with an NVIDIA card. The manual is docs/gpu-check.md."""
