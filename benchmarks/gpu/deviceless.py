"""Compile for an NVIDIA GPU on a machine that has none.

This takes `jax-cuda13-plugin` and `jax-cuda13-pjrt` of jaxlib's version, and ptxas, but no driver.
"""

import shutil
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies


class Target(NamedTuple):
    name: str
    compute_capability: str
    multiprocessors: int
    fpus_per_multiprocessor: int
    clock_ghz: float
    shared_memory_per_block: int
    memory: int
    bandwidth: int
    l2_cache: int


H100 = Target(
    name="NVIDIA H100 80GB HBM3",
    compute_capability="major: 9 feature_extension: ACCELERATED_FEATURES",
    multiprocessors=132,
    fpus_per_multiprocessor=128,
    clock_ghz=1.98,
    shared_memory_per_block=227 * 1024,
    memory=84_942_979_072,
    bandwidth=3_352_320_000_000,
    l2_cache=50 * 2**20,
)

A100 = Target(
    name="NVIDIA A100-SXM4-80GB",
    compute_capability="major: 8",
    multiprocessors=108,
    fpus_per_multiprocessor=64,
    clock_ghz=1.41,
    shared_memory_per_block=163 * 1024,
    memory=85_100_068_864,
    bandwidth=2_039_040_000_000,
    l2_cache=40 * 2**20,
)

L4 = Target(
    name="NVIDIA L4",
    compute_capability="major: 8 minor: 9",
    multiprocessors=58,
    fpus_per_multiprocessor=128,
    clock_ghz=2.04,
    shared_memory_per_block=99 * 1024,
    memory=23034 * 2**20,
    bandwidth=300_000_000_000,
    l2_cache=48 * 2**20,
)

B200 = Target(
    name="NVIDIA B200",
    compute_capability="major: 10 feature_extension: ACCELERATED_FEATURES",
    multiprocessors=148,
    fpus_per_multiprocessor=128,
    clock_ghz=1.965,
    shared_memory_per_block=227 * 1024,
    memory=183359 * 2**20,
    bandwidth=7_700_000_000_000,
    l2_cache=126 * 2**20,
)

RTX_5090 = Target(
    # Pallas knows an absent card only by its name, and of this chip's cards only the second.
    name="NVIDIA GeForce RTX 5090, or NVIDIA RTX PRO 6000",
    compute_capability="major: 12 feature_extension: ACCELERATED_FEATURES",
    multiprocessors=170,
    fpus_per_multiprocessor=128,
    clock_ghz=2.41,
    shared_memory_per_block=99 * 1024,
    memory=32607 * 2**20,
    bandwidth=1_792_000_000_000,
    l2_cache=96 * 2**20,
)


def devices_of(target: Target, count: int = 1) -> list[jax.Device]:
    config = _target_config(target)
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", topology=shape, target_config=config
    ).devices


def compile_for(
    target: Target, fn: Callable[..., Any], args: Any, *, devices: int = 1, **jit_options: Any
) -> jax.stages.Compiled:
    """Compile `fn(*args)`. The result can't run: see its `as_text()` and `memory_analysis()`.

    `args` are pytrees of arrays or `ShapeDtypeStruct`s, replicated over a mesh with one axis, "x".
    """
    mesh = jax.sharding.Mesh(np.array(devices_of(target, devices)), ("x",))
    replicated = jax.sharding.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=replicated), args
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(fn, **jit_options).lower(*shapes).compile()


def missing_packages() -> list[str]:
    """What `compile_for` lacks here."""
    jaxlib = metadata.version("jaxlib")
    missing = [
        f"{package}=={jaxlib}"
        for package in ("jax-cuda13-plugin", "jax-cuda13-pjrt")
        if _installed_version(package) != jaxlib
    ]
    if not shutil.which("ptxas") and not _installed_version("nvidia-cuda-nvcc"):
        missing.append("ptxas")
    return missing


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _target_config(target: Target) -> str:
    """XLA's description of a card, as a text protocol buffer."""
    return f"""
    platform_name: "CUDA"
    device_description_str: "{target.name}"
    gpu_device_info {{
      cuda_compute_capability {{ {target.compute_capability} }}
      driver_version: "13.0.0"  runtime_version: "13.0.0"  # Else kernels stay out of CUDA graphs.
      core_count: {target.multiprocessors}
      fpus_per_core: {target.fpus_per_multiprocessor}
      clock_rate_ghz: {target.clock_ghz}
      shared_memory_per_block: 49152
      shared_memory_per_block_optin: {target.shared_memory_per_block}
      shared_memory_per_core: {target.shared_memory_per_block + 1024}
      device_memory_size: {target.memory}
      memory_bandwidth: {target.bandwidth}
      l2_cache_size: {target.l2_cache}
      threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      registers_per_core_limit: 65536  registers_per_block_limit: 65536
    }}
    """
