"""The engine's own programs at Llama-3.1-8B's shape, compiled for an H100 without one."""

import dataclasses
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

import pallas_kernels
from benchmarks.gpu.feature_timing import FAMILIES
from benchmarks.gpu.model import LLAMA_8B
from jaxserve.config import EngineConfig, Limits
from jaxserve.models import families
from jaxserve.models.decoder import Decoder
from jaxserve.ops.backend import gpu_backend
from jaxserve.ops.pallas import PallasAttention, PallasChoice, PallasDense
from jaxserve.ops.quantize import FP8
from jaxserve.runner import Runner
from jaxserve.runner.executor import Command, Executor
from jaxserve.runner.footprint import adapter_bytes, working_bytes
from jaxserve.runner.host_pool import HostPool
from jaxserve.runner.mesh import mesh_of
from jaxserve.runner.model import Model
from tests.deviceless import H100, _target_config, require_cuda_compiler
from tests.needs import slow

pytestmark = [pytest.mark.pallas, pytest.mark.optimised]

KERNEL = "mosaic" if pallas_kernels.mosaic_available() else "triton"
LIMITS = Limits(
    max_model_len=131072,
    max_num_batched_tokens=16384,
    max_num_seqs=1024,
    block_size=16,
    num_blocks=25001,
)
POOL_VALUES = LIMITS.num_blocks * LIMITS.block_size * 8 * 128  # One layer's keys, or its values.


class AbstractExecutor(Executor):
    """Its state has shapes and no memory."""

    def allocate(self, name, create, lasts=False):
        self.state |= (shapes := jax.eval_shape(self.allocator(create)))
        self.release(shapes)


class Step(NamedTuple):
    runner: Runner
    text: str
    memory: object
    launches: list[str]
    """The kind of each thing that the host launches. A `kCommandBuffer` is a CUDA graph."""


def h100_runner(layers, config=LLAMA_8B, kv_dtype=None, int8=False, cards=1, **limits):
    require_cuda_compiler()
    target = _target_config(H100)
    topology = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{cards}", target_config=target
    )
    executor = AbstractExecutor(mesh_of(topology.devices))
    spec = families.read_spec(config | {"num_hidden_layers": layers})
    spec, limits = (
        dataclasses.replace(spec, int8_weights=int8, num_shards=cards),
        dataclasses.replace(LIMITS, **limits),
    )
    backend, shapes = (
        gpu_backend(PallasAttention(KERNEL), PallasChoice()),
        spec.share.parameter_shapes(),
    )
    backend = dataclasses.replace(backend, dense=PallasDense(), kv_dtype=kv_dtype)

    def read(name):
        return jnp.zeros(shapes[name], backend.dtype)

    executor.allocate("weights", lambda: {"weights": Decoder.of(spec, backend.dense, read)})
    executor.state["weights"], structure = jax.tree.flatten(executor.state["weights"])
    model = Model(spec, backend, limits, structure, window_groups=limits.window_groups)
    return Runner(executor, model, max_logprobs=20)


@pytest.fixture(scope="module")
def compile_step(tmp_path_factory):
    def compile_step(runner, name, size):
        dump = tmp_path_factory.mktemp("dump")
        command = Command(name, size, runner.executor.programs[name].idle_payloads[size])
        # Triton's lowering asks this mesh for the card, since the machine has none.
        with jax.sharding.use_abstract_mesh(runner.executor.sharding.mesh.abstract_mesh):
            compiled = runner.executor.lower(command).compile({"xla_dump_to": str(dump)})
        thunks = "".join(f.read_text() for f in dump.glob("*thunk_sequence_after_thunk_passes.txt"))
        launches = re.findall(r"^\d+: (\w+)", thunks, re.MULTILINE)
        return Step(runner, compiled.as_text(), compiled.memory_analysis(), launches)

    return compile_step


@pytest.fixture(scope="module")
def decode(compile_step):
    return compile_step(h100_runner(layers=32), "forward", 8)


@pytest.fixture(scope="module")
def prefill(compile_step):
    return compile_step(h100_runner(layers=2), "forward", LIMITS.max_num_batched_tokens)


@pytest.fixture(scope="module")
def sample(compile_step):
    runner, size = h100_runner(layers=1), LIMITS.max_num_seqs
    return compile_step(runner, "sample", size)


def pool_copies(step):
    shapes = re.findall(r"= \(?\w+\[([\d,]+)\]\S* (?:copy|transpose|convert)\(", step.text)
    return sum(math.prod(map(int, shape.split(","))) == POOL_VALUES for shape in shapes)


def size_of(tree):
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", ["decode", "prefill"])
def test_kv_is_updated_in_place(name, request):
    step = request.getfixturevalue(name)
    assert f"{KERNEL}_attention" in step.text
    assert step.memory.alias_size_in_bytes >= size_of(step.runner.executor.state["kv"])
    assert pool_copies(step) == 0


def test_kv_is_copied_unless_donated(compile_step):
    runner = h100_runner(layers=1)
    programs = runner.executor.programs
    forward = programs["forward"].function

    def returning_kv(*arguments):
        kv, rows, trace, _ = forward(*arguments)
        return rows, trace, kv

    programs["forward"] = dataclasses.replace(
        programs["forward"],
        function=returning_kv,
        reads=("weights", "adapters", "kv"),
        updates=("rows", "trace"),
    )
    step = compile_step(runner, "forward", 8)
    assert step.memory.alias_size_in_bytes < size_of(runner.executor.state["kv"])
    assert pool_copies(step) == 2


def test_a_decode_has_no_room_for_a_hidden_copy_of_kv(decode):
    assert decode.memory.temp_size_in_bytes < POOL_VALUES // 10


@pytest.mark.parametrize("name", ["prefill", "sample"])
def test_the_largest_buckets_fit_in_the_working_space(name, request):
    step = request.getfixturevalue(name)
    model, state = step.runner.model, step.runner.executor.state
    resident = size_of([part for key, part in state.items() if key not in ("weights", "kv")])
    sizes = LIMITS.max_num_batched_tokens, LIMITS.max_num_seqs
    allowed = working_bytes(model.spec, model.backend.dtype, *sizes)
    assert 0 < step.memory.temp_size_in_bytes <= allowed - resident


@pytest.mark.parametrize("name", ["decode", "prefill", "sample"])
def test_a_program_is_one_cuda_graph(name, request):
    assert request.getfixturevalue(name).launches == ["kCommandBuffer"]


def test_sampling_goes_through_the_verify_kernel(sample):
    assert "triton_verify_scan" in sample.text


GEMMA, MIXTURE = FAMILIES.values()
EIGHT_ADAPTERS = {"adapter_slots": 8, "adapter_rank": 16}
FEATURES = {
    "hybrid": (2, GEMMA | {"sliding_window_pattern": 2}, jnp.dtype("int8"), False, 256),
    "experts": (1, MIXTURE, jnp.dtype(FP8), True, LIMITS.max_num_batched_tokens),
}


@pytest.mark.parametrize("name", ["hybrid", slow("experts")])
def test_a_step_with_every_feature_is_one_graph_within_its_memory(compile_step, name):
    *model, size = FEATURES[name]
    windows = {"window_groups": 1, "window": 1024} if name == "hybrid" else {}
    step = compile_step(runner := h100_runner(*model, **EIGHT_ADAPTERS | windows), "forward", size)
    spec, dtype = runner.model.spec, runner.model.backend.dtype
    lora = EngineConfig(model="m", enable_lora=True, max_loras=8)
    allowed = working_bytes(spec, dtype, size, 0) + adapter_bytes(lora, spec, dtype, size)
    (pool,) = runner.executor.state["kv"]
    assert step.launches == ["kCommandBuffer"] and f"{KERNEL}_attention" in step.text
    assert step.memory.alias_size_in_bytes >= size_of(pool)
    assert step.memory.temp_size_in_bytes <= allowed
    assert name == "experts" or allowed < size_of(pool.keys)  # No room for a copy.


@pytest.mark.parametrize("program", ["save_blocks", "restore_blocks", "load_adapter"])
def test_moving_blocks_or_an_adapter_copies_no_pool(compile_step, monkeypatch, program):
    monkeypatch.setattr(jax, "make_array_from_callback", lambda shape, _, read: read([slice(0)]))
    runner = h100_runner(layers=2, **EIGHT_ADAPTERS)
    HostPool(runner.executor, ("kv",), num_slots=1)
    step = compile_step(runner, program, max(runner.executor.programs[program].idle_payloads))
    assert pool_copies(step) == 0 and step.memory.temp_size_in_bytes < POOL_VALUES // 10
