"""How much memory a device has, and how much of it is taken."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from jaxserve.errors import StartupError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_XLA_DEFAULT_FRACTION = 0.75
_HEADROOM = 0.02


class DeviceMemory(NamedTuple):
    kind: str
    is_cpu: bool
    total: int
    free: int
    """What this process may still allocate."""


def allocator_share(utilization: float) -> float:
    """JAX's allocator refuses to pass its share, so that must leave room for fragmentation."""
    return utilization + min(_HEADROOM, (1 - utilization) / 2)


def measure_host() -> DeviceMemory:
    ram = psutil.virtual_memory()
    cap = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    total = min(ram.total, int(cap)) if cap.isdigit() else ram.total
    free = min(ram.available, total - psutil.Process().memory_info().rss)
    return DeviceMemory("cpu", True, total, free)


def measure_devices(devices: Sequence[jax.Device]) -> DeviceMemory:
    """What each can count on. Simulated devices share the host's memory."""
    least = min(map(measure_device, devices), key=lambda memory: memory.free)
    sharers = len(devices) if least.is_cpu else 1
    return least._replace(total=least.total // sharers, free=least.free // sharers)


def measure_device(device: jax.Device) -> DeviceMemory:
    if device.platform == "cpu":
        return measure_host()
    stats = device.memory_stats()
    if not stats:
        raise StartupError("can't measure the GPU's memory: unset XLA_PYTHON_CLIENT_ALLOCATOR")
    # JAX reports only the share of the card that its allocator was given.
    names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    fraction = float(next(filter(None, map(os.environ.get, names)), _XLA_DEFAULT_FRACTION))
    limit = stats["bytes_limit"]
    return DeviceMemory(
        device.device_kind, False, int(limit / fraction), limit - stats["bytes_in_use"]
    )
