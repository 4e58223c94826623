"""Keys for cached results. A key changes with anything that could change what JAX compiles."""

import hashlib
import os
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

import jax

_ROOT = Path(__file__).parents[2]
_DRIVER = Path("/proc/driver/nvidia/version")
_PACKAGES = ("jaxserve", "pallas_kernels")
_LIBRARIES = ("jax", "flax", "nvidia-", "numpy")
_VARIABLES = ("XLA_FLAGS", "MOSAIC_GPU_", "TRITON_", "NVIDIA_TF32_OVERRIDE")
# JAX sets these to its own folders when Mosaic is imported, which may be in the middle of a start.
_SET_BY_JAX = ("MOSAIC_GPU_CUDA_ROOT", "MOSAIC_GPU_RUNTIME_LIB_PATH", "MOSAIC_GPU_NVSHMEM_")
_BOOKKEEPING = ("cache", "jax_log")  # In the names of JAX's options that change no program.


def fingerprint(device: jax.Device, *facts: object) -> str:
    """A digest of `facts`, the libraries, the kind of device, and JAX's and XLA's flags.

    The facts go in by their `repr`, which must therefore show all that matters of them.
    """
    options = {
        name: value
        for name, value in jax.config.values.items()
        if not any(word in name for word in _BOOKKEEPING)
    }
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(_VARIABLES) and not name.startswith(_SET_BY_JAX)
    )
    surroundings = _library_versions(), _hardware(device), options, variables
    return hashlib.sha256(repr((surroundings, facts)).encode()).hexdigest()[:32]


@cache
def cpu_features() -> str:
    """Machines may share a cache, and one's code may use instructions that another lacks."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = (line for line in lines if line.startswith(("flags", "Features")))
    return platform.machine() + next(features, platform.node())


def source_digest(root: Path) -> str:
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _hardware(device: jax.Device) -> tuple[object, ...]:
    if device.platform == "cpu":
        return (cpu_features(),)
    # A slice of a card has the card's name, and fewer multiprocessors.
    card = device.device_kind, getattr(device, "core_count", None)
    return card, device.client.platform_version, _DRIVER.exists() and _DRIVER.read_text()


@cache
def _library_versions() -> list[tuple[str, str]]:
    """The prefixes take in jaxlib, JAX's CUDA plugin, and NVIDIA's compiler and libraries."""
    installed = ((found.name or "", found.version) for found in metadata.distributions())
    return sorted({entry for entry in installed if entry[0].startswith(_LIBRARIES)})


SOURCE = source_digest(_ROOT)
"""Read at import, so that it is of the code that runs even if the files are edited later."""
