"""Workloads, a load generator and their statistics. The manual is docs/benchmarking.md."""
