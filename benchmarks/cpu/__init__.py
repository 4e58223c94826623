"""Benchmarks on the CPU. docs/performance.md has their commands and results."""
