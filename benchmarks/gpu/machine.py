"""What this machine has, and so what ought to run on it."""

import platform
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

import jax

import pallas_kernels
from benchmarks.gpu.harness import Kernel, Row, Setup


def describe(setup: Setup) -> Iterator[Row]:
    device = jax.local_devices()[0]
    packages = ["jax", "flax", "transformers", *(["torch"] if has_torch() else [])]
    row: Row = {"name": device.device_kind, "python": platform.python_version()}
    row |= {package: metadata.version(package) for package in packages}
    row |= {"runtime": device.client.platform_version, "kernels": kernels(setup)}
    if not setup.toy and device.platform != "gpu":
        row["fault"] = "JAX sees no GPU. Install jax[cuda13], or pass --toy to run on the CPU"
    elif not kernels(setup):
        row["fault"] = "no Pallas kernel suits this card and this JAX"
    yield row


def kernels(setup: Setup) -> list[Kernel]:
    """Those that were asked for, or else those that should work here, the engine's choice first."""
    capability = 9 if setup.toy else float(getattr(jax.local_devices()[0], "compute_capability", 0))
    suits: dict[Kernel, bool] = {
        "mosaic": capability == 9 and pallas_kernels.mosaic_available(),
        "triton": capability >= 8 and pallas_kernels.triton_available(),
    }
    return list(setup.kernels) or [kernel for kernel, is_suited in suits.items() if is_suited]


def backend_setting(backend: str, setup: Setup) -> str:
    """The card's best kernel is reached as a user reaches it, so that a fallback shows."""
    is_default = not setup.toy and not setup.kernels and backend == kernels(setup)[0]
    return "auto" if is_default else backend


def feature_backend(setup: Setup) -> str:
    """The card's best kernel. The toy takes XLA, since interpreted ones start slowly."""
    return "xla" if setup.toy else kernels(setup)[0]


def has_torch() -> bool:
    return find_spec("torch") is not None


def against_target(figure: float, target: float, *, lower_is_better: bool = False) -> Row:
    """The targets are an H100's, so other devices get no verdict."""
    if "H100" not in jax.local_devices()[0].device_kind:
        return {}
    return {"target": target, "met": figure <= target if lower_is_better else figure >= target}
