"""The memory of the devices that `plan` knows."""

import re

from jaxserve.errors import StartupError
from jaxserve.runner.memory import DeviceMemory, allocator_share, measure_devices
from jaxserve.runner.mesh import choose_mesh

_MIB = {  # As nvidia-smi reports them.
    "b200": 183359,
    "h200": 143771,
    "h100": 81559,
    "h100-nvl": 95830,
    "a100": 81920,
    "a100-40gb": 40960,
    "l40s": 46068,
    "l40": 46068,
    "l4": 23034,
    "a10": 23028,
    "a10g": 23028,
    "rtx-a6000": 49140,
    "rtx-pro-6000": 97887,
    "rtx-5090": 32607,
    "rtx-4090": 24564,
    "rtx-3090": 24576,
    "v100": 16384,
    "v100-32gb": 32768,
    "t4": 15360,
}
_DRIVER_MIB = 600
_WITHOUT_BFLOAT16 = ("V100", "T4")


def device_memory(name: str, utilization: float, count: int = 1) -> DeviceMemory:
    """What `jaxserve serve` would find, with the card to itself."""
    if name.lower() == "local":
        return measure_devices(choose_mesh(count).local_devices)
    for card, size in _MIB.items():
        if _letters(card) == _letters(name):
            total = (size - _DRIVER_MIB) * 2**20
            return DeviceMemory(
                card.upper(), False, total, int(total * allocator_share(utilization))
            )
    raise StartupError(f"--device must be local or one of {', '.join(_MIB)}, not {name!r}")


def has_bfloat16(memory: DeviceMemory) -> bool:
    return not any(re.search(rf"\b{card}\b", memory.kind) for card in _WITHOUT_BFLOAT16)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]|nvidia|rtx|80gb|sxm|pcie", "", name.lower())
