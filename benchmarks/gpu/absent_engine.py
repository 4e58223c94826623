"""The engine's own programs, compiled for an H100 that isn't here. Its state has only shapes."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels
from benchmarks.gpu.deviceless import H100, devices_of
from jaxserve.config import EngineConfig, Limits
from jaxserve.layers.decoder import Decoder
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.backend import TRITON_HELPERS, gpu_backend
from jaxserve.ops.checks.faults import Kernel
from jaxserve.runner import Runner
from jaxserve.runner.executor import Command, Executor
from jaxserve.runner.gpu_options import gpu_options
from jaxserve.runner.mesh import mesh_of
from jaxserve.runner.model import Model
from jaxserve.runner.state import Part

HOPPER_KERNEL: Kernel = "mosaic" if pallas_kernels.mosaic_available() else "triton"
_CONTAINERS = {"kCommandBuffer", "kSequential", "kConditional", "kWhile"}


class Step(NamedTuple):
    runner: Runner
    text: str
    memory: Any
    thunks: str
    """XLA's list of what the program launches. What a thunk contains is indented under it."""

    @property
    def host_launches(self) -> list[str]:
        """The kind of each thing that the host launches. A `kCommandBuffer` is a CUDA graph."""
        return re.findall(r"^\d+: (\w+)", self.thunks, re.MULTILINE)

    @property
    def device_launches(self) -> int:
        kinds = re.findall(r"^\s*\d+: (\w+)", self.thunks, re.MULTILINE)
        return sum(kind not in _CONTAINERS for kind in kinds)


def absent_runner(
    spec: ModelSpec,
    limits: Limits,
    kv_dtype: np.dtype | None = None,
    kernels: tuple[Kernel, ...] = (HOPPER_KERNEL, *TRITON_HELPERS),
    reports_as_sampled: bool = False,
    max_logprobs: int = EngineConfig.max_logprobs,
) -> Runner:
    backend = replace(gpu_backend(kernels), kv_dtype=kv_dtype)
    mesh = mesh_of(devices_of(H100, spec.num_shards))
    executor = Executor(mesh, None, gpu_options(backend))
    parameters = {parameter.name: parameter for parameter in spec.device_parameters}

    def create_weights() -> dict[Part, Decoder]:
        def read(name: str) -> jax.Array:
            return jnp.zeros(parameters[name].shape, parameters[name].dtype(backend.dtype))

        return {"weights": spec.load(backend.dense, read)}

    decoder = jax.eval_shape(executor.allocator(create_weights))["weights"]
    weights, structure = jax.tree.flatten(decoder)
    executor.state = executor.state._replace(weights=weights)
    executor.release(["weights"])
    model = Model(spec, backend, limits, structure, num_groups=len(limits.groups))
    return Runner(executor, model, max_logprobs, reports_as_sampled)


def compile_step(runner: Runner, name: str, size: int) -> Step:
    executor = runner.executor
    command = Command(name, size, executor.programs[name].idle_payloads[size])
    # Triton's lowering asks this mesh for the card, since the machine has none.
    with (
        tempfile.TemporaryDirectory() as dump,
        jax.sharding.use_abstract_mesh(executor.mesh.abstract_mesh),
    ):
        compiled = executor.lower(command).compile({"xla_dump_to": dump})
        files = Path(dump).glob("*thunk_sequence_after_thunk_passes.txt")
        thunks = "".join(file.read_text() for file in files)
        return Step(runner, compiled.as_text() or "", compiled.memory_analysis(), thunks)
