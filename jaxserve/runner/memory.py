"""How much memory a device has, and how much of it is taken."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import psutil

from jaxserve.errors import StartupError
from jaxserve.ops.cuda_driver import CardMemory, card_memory
from jaxserve.utils.container import memory_limit

_HEADROOM = 0.02
_SHARE, _OUR_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION", "_JAXSERVE_MEM_FRACTION"

OUTSIDE_POOL = 768 * 2**20
"""For cuBLAS, CUDA graphs and the programs' code, which take a card's memory past JAX."""


class DeviceMemory(NamedTuple):
    kind: str
    is_cpu: bool
    total: int
    free: int
    """What this process may still allocate."""


def allocator_share(utilization: float, card: CardMemory | None = None) -> float:
    """The share of a card that JAX should reserve, which it takes at once and never passes.

    It has room for fragmentation, and leaves what other processes hold and `OUTSIDE_POOL`.
    """
    share = utilization + min(_HEADROOM, (1 - utilization) / 2)
    if card is None:
        return share
    return max((min(share * card.total, card.free) - OUTSIDE_POOL) / card.total, _HEADROOM)


def set_allocator_share(utilization: float, num_cards: int = 1) -> None:
    """Before JAX touches a card. The user's own setting wins, but not a parent process's."""
    if os.environ.get(_OUR_SHARE, "") == os.environ.get(_SHARE):
        del os.environ[_SHARE]
    # It has two names, and JAX refuses to have both.
    if not {"XLA_CLIENT_MEM_FRACTION", _SHARE} & os.environ.keys():
        is_on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
        cards = [None] if is_on_cpu else map(card_memory, range(num_cards))
        share = min(allocator_share(utilization, card) for card in cards)
        os.environ[_SHARE] = os.environ[_OUR_SHARE] = f"{share:.4g}"


def measure_host() -> DeviceMemory:
    ram = psutil.virtual_memory()
    total = min(ram.total, memory_limit() or ram.total)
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
    jax.device_put(0, device).block_until_ready()  # JAX takes its pool at the first array.
    stats, card = device.memory_stats(), card_memory(device.local_hardware_id)
    if not stats:
        raise StartupError("can't measure the GPU's memory: unset XLA_PYTHON_CLIENT_ALLOCATOR")
    if card is None:  # Not NVIDIA's, so JAX's share is all that is known of it.
        limit = stats["bytes_limit"]
        return DeviceMemory(device.device_kind, False, limit, limit - stats["bytes_in_use"])
    pool = stats.get("pool_bytes", stats["bytes_limit"])
    beyond_pool = min(card.free, stats["bytes_limit"] - pool + OUTSIDE_POOL)
    free = pool - stats["bytes_in_use"] + beyond_pool
    return DeviceMemory(device.device_kind, False, card.total, free)
