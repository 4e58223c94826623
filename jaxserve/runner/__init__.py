"""Turns a plan into launches of pure programs of fixed shape, and owns the device's state."""

from jaxserve.runner.runner import LaunchedStep, Runner

__all__ = ["LaunchedStep", "Runner"]
